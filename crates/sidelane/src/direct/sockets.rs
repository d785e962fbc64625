//! The table of a stack's sockets, and the ways in which a stream leaves it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::hash::RandomState;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;

use hashbrown::HashMap;
use sidelane_control::{Packet, Request};
use sidelane_flow::{BadFrames, Flow, Mode, Options, Path, Protocol, Time};
use sidelane_lane::Recent;
use sidelane_ring::Transmitter;
use sidelane_runtime::now;
use sidelane_sheet::{Counters, Entry, Ledger, Level};
use sidelane_stack::{Checksums, Closing, Connection, Expected, Handshake, Info, TIME_WAIT, TimeWait};
use slotmap::{DefaultKey as Key, SlotMap};

use super::input::Recipient;
use super::{Event, Stream, datagrams, opening};
use crate::lease::Lease;
use crate::outlet::Outlet;

/// The sockets of a [`Stack`](super::Stack). A poll lends them to its handler, so that it can answer at once.
///
/// No call waits for the network. Those that open or end a socket wait for the agent, for some tens of microseconds.
pub struct Sockets {
    pub(super) lease: Lease,
    pub(super) wire: Outlet,
    pub(super) checksums: Checksums,
    /// When the clock was last read.
    pub(super) now: Time,
    /// Whether there is work that was put off.
    pub(super) is_unsettled: bool,
    pub(super) streams: SlotMap<Key, Tcp>,
    pub(super) flows: HashMap<Flow, Key>,
    pub(super) last_flow: Option<(Expected, Recipient)>,
    pub(super) ports: HashMap<SocketAddr, opening::Port>,
    pub(super) udp: Recent<SocketAddr, datagrams::Port>,
    /// Streams that must be polled.
    pub(super) dirty: Vec<Key>,
    /// An entry that differs from its stream's `armed` is stale.
    pub(super) timers: BinaryHeap<Reverse<(Time, Key)>>,
    /// Streams that may have an event.
    pub(super) eventful: VecDeque<Key>,
    /// Events of listeners, and of streams that have left.
    pub(super) events: VecDeque<Event<'static>>,
    /// UDP ports whose kernel socket may hold datagrams.
    pub(super) kernel_due: Vec<SocketAddr>,
    /// The streams in TIME-WAIT, oldest first.
    pub(super) remains: VecDeque<Key>,
    /// Packets that only the kernel can deal with.
    pub(super) strays: Vec<Packet>,
    pub(super) missed: u32,
    pub(super) secret: RandomState,
}

pub(super) struct Tcp {
    pub(super) state: State,
    pub(super) holder: Holder,
    pub(super) is_dirty: bool,
    pub(super) is_paused: bool,
    /// Whether [`Event::Connected`] is still to come.
    pub(super) is_new: bool,
    /// Whether [`Event::Finished`] has been given.
    pub(super) has_finished: bool,
    pub(super) wants_room: bool,
    /// Present once nothing more may be sent.
    pub(super) closing: Option<Closing>,
    /// When its timer fires.
    pub(super) armed: Time,
    /// When it is given up.
    pub(super) expiry: Time,
    /// When to ask the agent for its path.
    pub(super) route_at: Time,
    pub(super) bad_frames: BadFrames,
    pub(super) origin: Origin,
    pub(super) flow: Flow,
    pub(super) path: Path,
    pub(super) options: Options,
    /// Present while it is open.
    pub(super) entry: Option<Entry>,
}

pub(super) enum State {
    /// The next hop's address is being sought.
    Resolving,
    Opening(Box<Handshake>),
    Open(Box<Connection>),
    TimeWait(Box<TimeWait>),
}

/// Who knows of a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Application,
    Listener,
    /// It has been closed, and is seeing its last segments out.
    Nobody,
}

pub(super) enum Origin {
    Connected,
    Accepted,
    Adopted { socket: TcpStream, latch: u32 },
}

impl Tcp {
    pub(super) fn new(flow: Flow, path: Path, options: Options, origin: Origin, state: State) -> Self {
        Self {
            state,
            holder: if matches!(origin, Origin::Accepted) { Holder::Listener } else { Holder::Application },
            is_dirty: false,
            is_paused: false,
            is_new: matches!(origin, Origin::Connected),
            has_finished: false,
            wants_room: false,
            closing: None,
            armed: Time::NEVER,
            expiry: Time::NEVER,
            route_at: Time::NEVER,
            origin,
            flow,
            path,
            options,
            entry: None,
            bad_frames: BadFrames::default(),
        }
    }

    #[inline]
    pub(super) fn is_adopted(&self) -> bool {
        matches!(self.origin, Origin::Adopted { .. })
    }

    /// Brings an open stream's counters on the sheet up to date.
    #[inline]
    pub(super) fn report(&mut self, ledger: &mut Ledger) {
        let State::Open(connection) = &self.state else { return };
        let Info { segments_in, segments_out, bytes_received, bytes_acked, unacknowledged, retransmits, .. } =
            connection.info();
        let counters = Counters {
            packets_in: segments_in,
            packets_out: segments_out,
            bytes_in: bytes_received,
            drops: self.bad_frames.total,
            bytes_out: bytes_acked + u64::from(unacknowledged),
            retransmits: retransmits.into(),
            ..Counters::default()
        };
        let enter = || ledger.enter(Some(Protocol::Tcp), Some(self.flow.local()), Some(self.flow.remote()));
        let entry = self.entry.get_or_insert_with(enter);
        ledger.set(entry, counters);
    }

    /// Takes the stream off the sheet, with its last counts.
    pub(super) fn retire(&mut self, ledger: &mut Ledger) {
        self.report(ledger);
        if let Some(entry) = self.entry.take() {
            ledger.retire(entry);
        }
    }

    /// Has the next settling poll this stream, whose key is `key`.
    #[inline]
    pub(super) fn touch(&mut self, key: Key, dirty: &mut Vec<Key>) {
        if !std::mem::replace(&mut self.is_dirty, true) {
            dirty.push(key);
        }
    }
}

impl Sockets {
    pub(super) fn new(lease: Lease, tx: Transmitter<OwnedFd>) -> Self {
        Self {
            wire: Outlet::new(Level::Direct, &lease, tx),
            checksums: if lease.grant.unfinished_checksums { Checksums::MaybeUnfinished } else { Checksums::Finished },
            now: now(),
            is_unsettled: false,
            streams: SlotMap::new(),
            flows: HashMap::new(),
            last_flow: None,
            ports: HashMap::new(),
            udp: Recent::default(),
            dirty: Vec::new(),
            timers: BinaryHeap::new(),
            eventful: VecDeque::new(),
            events: VecDeque::new(),
            kernel_due: Vec::new(),
            remains: VecDeque::new(),
            strays: Vec::new(),
            missed: lease.watch.missed(),
            secret: RandomState::new(),
            lease,
        }
    }

    /// How frames get between the interface and the rings.
    pub fn mode(&self) -> Mode {
        self.lease.grant.mode
    }

    /// This host's end of a stream.
    pub fn local_addr(&self, stream: Stream) -> io::Result<SocketAddr> {
        self.held(stream).map(|tcp| tcp.flow.local())
    }

    /// The peer's end of a stream.
    pub fn peer_addr(&self, stream: Stream) -> io::Result<SocketAddr> {
        self.held(stream).map(|tcp| tcp.flow.remote())
    }

    /// Holds back a stream's [`Event::Data`], or lets it come again. The peer stops once the window is full.
    pub fn set_paused(&mut self, stream: Stream, is_paused: bool) -> io::Result<()> {
        self.held(stream)?;
        self.streams[stream.0].is_paused = is_paused;
        self.touch(stream.0);
        Ok(())
    }

    /// Sends the end of the stream behind what is queued. It can still receive.
    ///
    /// Closing an adopted stream is the kernel's job, so that one is [handed back](Event::HandedBack) to be read.
    pub fn shutdown(&mut self, stream: Stream) -> io::Result<()> {
        if self.held(stream)?.is_adopted() {
            return self.shut_down_in_kernel(stream);
        }
        self.streams[stream.0].closing.get_or_insert_default();
        self.touch(stream.0);
        Ok(())
    }

    /// Ends a stream. Later polls deliver what is queued, for up to a minute, and the kernel does that for an adopted
    /// stream. As on Linux, data that the peer still sends resets the connection.
    pub fn close(&mut self, stream: Stream) {
        match self.held(stream) {
            Ok(tcp) if tcp.is_adopted() => drop(self.hand_back(stream)),
            Ok(Tcp { state: State::Open(_), .. }) => {
                let tcp = &mut self.streams[stream.0];
                (tcp.holder, tcp.expiry) = (Holder::Nobody, now() + TIME_WAIT);
                tcp.closing.get_or_insert_default();
                self.touch(stream.0);
            }
            Ok(_) => self.discard(stream.0),
            Err(_) => {}
        }
    }

    /// Ends a stream with a reset. What is queued is lost.
    pub fn abort(&mut self, stream: Stream) {
        if self.held(stream).is_ok() {
            self.streams[stream.0].closing = None;
            self.discard(stream.0);
        }
    }

    pub(super) fn held(&self, stream: Stream) -> io::Result<&Tcp> {
        let tcp = self.streams.get(stream.0).filter(|tcp| tcp.holder == Holder::Application);
        tcp.ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    pub(super) fn touch(&mut self, key: Key) {
        self.streams[key].touch(key, &mut self.dirty);
        self.is_unsettled = true;
    }

    pub(super) fn insert(&mut self, tcp: Tcp) -> Key {
        let flow = tcp.flow;
        if let Some(port) = self.ports.get_mut(&flow.local()).filter(|_| !tcp.is_adopted()) {
            port.streams += 1;
        }
        let key = self.streams.insert(tcp);
        self.flows.insert(flow, key);
        self.last_flow = None;
        self.touch(key);
        key
    }

    pub(super) fn take(&mut self, key: Key) -> Option<Tcp> {
        let mut tcp = self.streams.remove(key)?;
        tcp.retire(&mut self.wire.ledger);
        self.flows.remove(&tcp.flow);
        (self.last_flow, self.is_unsettled) = (None, true);
        Some(tcp)
    }

    /// Forgets a stream, and resets its peer unless that knows of the end.
    pub(super) fn discard(&mut self, key: Key) {
        let Some(mut tcp) = self.take(key) else { return };
        if let State::Open(connection) = &mut tcp.state
            && !matches!(connection.ending(), sidelane_flow::Ending::Reset { .. })
            && !tcp.closing.as_ref().is_some_and(Closing::is_acknowledged)
        {
            connection.reset(&mut self.wire);
            self.wire.kick();
        }
        // These fail only with the agent, which then forgets everything.
        let _ = match tcp.origin {
            Origin::Adopted { .. } => return drop(self.lease.call(&Request::Abandon(tcp.flow), &[])),
            Origin::Connected => self.lease.call(&Request::Unroute(vec![tcp.flow]), &[]).map(drop),
            Origin::Accepted => Ok(()),
        };
        self.leave_port(tcp.flow.local(), key);
    }

    /// Discards a stream, and tells the application if it knows of it.
    pub(super) fn fail(&mut self, key: Key, error: impl Into<io::Error>) {
        if self.held(Stream(key)).is_ok() {
            self.events.push_back(Event::Failed { stream: Stream(key), error: error.into() });
        }
        self.discard(key);
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.streams.keys().collect()
    }

    pub(super) fn close_all(&mut self) {
        for local in self.ports.keys().copied().collect::<Vec<_>>() {
            self.unlisten(super::Listener(local));
        }
        self.keys().into_iter().for_each(|key| self.close(Stream(key)));
    }

    /// Whether a peer has yet to acknowledge the end of a stream.
    pub(super) fn is_lingering(&self) -> bool {
        self.streams.values().any(|tcp| tcp.closing.as_ref().is_some_and(|closing| !closing.is_acknowledged()))
    }

    pub(super) fn abort_all(&mut self) {
        // The ACK of a FIN that came with the last poll is still owed.
        self.settle(now());
        self.keys().into_iter().for_each(|key| self.discard(key));
    }
}
