//! The work between frames: settling the lane, the agent's notices, and the events that are not lent from a frame.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use sidelane_control::Request;
use sidelane_flow::{Ending, Flow, Protocol, Reason, Time};
use sidelane_lane::{Failure, Handle, Kind, Notice, Recent, SlotKey};
use sidelane_ring::Transmitter;
use sidelane_runtime::now;
use sidelane_stack::{Checksums, Trouble};
use sidelane_stats::Level;

use super::event::{Event, Listener, Stream, Udp};
use super::record::{self, Lane, Origin, Slot};
use super::{adoption, datagrams};
use crate::egress::Egress;
use crate::lease::{Lease, reason_of, refused};

/// How often the agent is asked while a connection's first next hop is sought, and once it has lost its route.
const RESOLVE_EVERY: Duration = Duration::from_millis(1);
const REROUTE_EVERY: Duration = Duration::from_millis(100);
/// How often silent adopted streams are looked at, and how many each time.
pub(super) const SWEEP_EVERY: Duration = Duration::from_millis(100);
const SWEEP_STEP: usize = 32;

pub(super) struct Driver {
    pub(super) lease: Lease,
    pub(super) lane: Lane,
    /// The UDP ports.
    pub(super) ports: Recent<SocketAddr, SlotKey>,
    /// Events of listeners, and of streams that have left.
    pub(super) events: VecDeque<Event<'static>>,
    /// Sockets that may have an event.
    eventful: VecDeque<Handle>,
    searches: Vec<Search>,
    /// When the next sweep is due, and the key that it begins with.
    pub(super) sweep: (Time, SlotKey),
    /// Whether every socket has been let go, because the lease has ended.
    is_over: bool,
}

/// A connection whose path must be asked for.
struct Search {
    stream: Handle,
    due: Time,
    /// Present until it has had a path.
    deadline: Option<Time>,
}

impl Driver {
    pub(super) fn new(lease: Lease, tx: Transmitter<OwnedFd>) -> Self {
        let checksums = if lease.grant.unfinished_checksums { Checksums::MaybeUnfinished } else { Checksums::Finished };
        let mut lane = Lane::new(Egress::new(Level::Direct, &lease, tx), lease.watch.clone(), checksums, now());
        let keys = RandomState::new();
        lane.endpoint().set_secret(u128::from(keys.hash_one(0)) << 64 | u128::from(keys.hash_one(1)));
        let (ports, events, eventful, searches) = Default::default();
        Self { lease, lane, ports, events, eventful, searches, sweep: (Time::NEVER, 0), is_over: false }
    }

    #[inline]
    pub(super) fn is_unsettled(&self) -> bool {
        self.lane.unsettled_since() != Time::NEVER
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        !(self.eventful.is_empty() && self.events.is_empty())
    }

    /// Fails once the lease has ended and every socket has had its last event.
    #[inline]
    pub(super) fn check(&self) -> io::Result<()> {
        if self.is_over && !self.has_news() { self.lease.check() } else { Ok(()) }
    }

    /// When a settling is next due, if nothing comes.
    pub(super) fn next_duty(&self) -> Time {
        self.searches.iter().map(|search| search.due).fold(self.lane.next_timer().min(self.sweep.0), Time::min)
    }

    /// Does all that was put off, and runs the timers.
    pub(super) fn settle(&mut self, now: Time) {
        self.lane.advance(now);
        let is_turn = self.lease.take_turn(now);
        if is_turn {
            self.obey();
        }
        if !self.searches.is_empty() || self.sweep.0 <= now {
            self.look_after_paths(now);
        }
        for &key in self.ports.values() {
            if is_turn || self.lane.slots[key].kind.udp().is_latched(&self.lane.watch) {
                self.lane.ask_kernel(key, now, false);
                self.lane.touch(key);
            }
        }
        self.lane.settle(now, |handle, slot, _, wire| {
            record::report(slot, &mut wire.ledger);
            if may_have_event(slot) && !std::mem::replace(&mut slot.socket.is_listed, true) {
                self.eventful.push_back(handle);
            }
            None
        });
        self.lane.wire.tidy();
        self.heed_lane();
        if self.lane.take_has_requests() {
            self.hand_over();
        }
    }

    #[cold]
    fn obey(&mut self) {
        while let Some(notice) = self.lease.notice() {
            let sidelane_control::Notice::HandBack { flows, reason } = notice else { continue };
            flows.into_iter().for_each(|flow| self.recall(flow, reason));
        }
        let Some(reason) = self.lease.ended.filter(|_| !self.is_over) else { return };
        for key in self.streams() {
            if self.lane.slots[key].is_promoted() { self.evict(key, reason) } else { self.fail(key, refused(reason)) }
        }
        for (local, key) in self.ports.drain(..) {
            datagrams::unbind(&mut self.lane, &mut self.lease, local, key);
        }
        self.lane.wire.ledger.end(reason);
        self.lease.hang_up();
        self.is_over = true;
    }

    /// Follows the agent's word that something about a flow's way has changed.
    fn recall(&mut self, flow: Flow, reason: Reason) {
        let Some(key) = self.lane.find(&flow) else { return };
        if flow.protocol() == Protocol::Udp {
            datagrams::doubt_peer(&mut self.lane.slots[key], flow.remote());
        } else if self.lane.slots[key].is_promoted() {
            self.evict(key, reason);
        } else {
            let stream = self.lane.slots.handle(key);
            self.searches.retain(|search| search.stream != stream);
            self.searches.push(Search { stream, due: self.lane.now, deadline: None });
        }
    }

    #[cold]
    fn look_after_paths(&mut self, now: Time) {
        for search in self.searches.extract_if(.., |search| search.due <= now).collect::<Vec<_>>() {
            if let Some(key) = self.lane.slots.resolve(search.stream)
                && let Err(error) = self.route(key, search.deadline)
            {
                self.fail(key, error);
            }
        }
        if self.sweep.0 <= now {
            self.sweep(now);
        }
    }

    /// Asks for a connected stream's path. One that has no `deadline` keeps its old path until there is a new one.
    pub(super) fn route(&mut self, key: SlotKey, deadline: Option<Time>) -> io::Result<()> {
        let Some(flow) = self.lane.slots[key].kind.flow() else { return Ok(()) };
        let pause = match (self.lease.path(flow), deadline) {
            (Ok((path, _)), _) => {
                self.lane.endpoint().set_path(key, path);
                return Ok(());
            }
            (Err(error), Some(_)) if reason_of(&error) != Some(Reason::NoNeighbour) => return Err(error),
            (Err(_), Some(end)) if end <= self.lane.now => return Err(io::ErrorKind::HostUnreachable.into()),
            (Err(_), Some(_)) => RESOLVE_EVERY,
            (Err(_), None) => REROUTE_EVERY,
        };
        self.searches.push(Search { stream: self.lane.slots.handle(key), due: self.lane.now + pause, deadline });
        Ok(())
    }

    /// A stream that only receives has no timer to tell it that its peer's packets arrive by another interface.
    fn sweep(&mut self, now: Time) {
        let (first, mut left) = (std::mem::take(&mut self.sweep.1), SWEEP_STEP);
        for key in first..self.lane.slots.capacity() {
            let Some(Slot { socket, kind: Kind::Tcp(tcp), last_used, .. }) = self.lane.slots.get(key) else { continue };
            left -= usize::from(tcp.is_promoted());
            if now.since(*last_used) >= SWEEP_EVERY && tcp.is_missing_packets(socket) {
                self.lane.evict(key, Reason::Asymmetric);
            }
            if left == 0 {
                self.sweep.1 = key + 1;
                break;
            }
        }
        self.sweep.0 = if first == 0 && left == SWEEP_STEP { Time::NEVER } else { now + SWEEP_EVERY };
    }

    /// Tells the agent and the application what has become of the lane's own connections.
    #[inline]
    pub(super) fn heed_lane(&mut self) {
        while let Some(notice) = self.lane.next_notice() {
            self.heed(notice);
        }
    }

    #[cold]
    fn heed(&mut self, notice: Notice<record::Record>) {
        match notice {
            Notice::Acceptable(local) => self.events.push_back(Event::Acceptable(Listener(local))),
            Notice::Unused(local) => self.lease.tell(&Request::Release(Protocol::Tcp, local)),
            Notice::Ended { handle, mut slot, failure } => {
                record::retire(&mut slot, &mut self.lane.wire.ledger);
                if let Origin::Connected = slot.socket.origin {
                    self.lease.tell(&Request::Unroute(slot.kind.flow().into_iter().collect()));
                }
                self.events
                    .extend(failure.map(|cause| Event::Failed { stream: Stream(handle), error: error_of(cause) }));
            }
        }
    }

    /// Gives the kernel the streams that cannot stay, and then the packets that only it can deal with.
    #[cold]
    fn hand_over(&mut self) {
        for (key, reason) in self.lane.take_evicted() {
            match self.lane.slots[key].kind.tcp().connection.trouble() {
                Some(Trouble::TimedOut) => self.fail(key, io::ErrorKind::TimedOut.into()),
                _ => self.evict(key, reason),
            }
        }
        let strays: Vec<_> = self.lane.take_strays().into_iter().map(|(_, packet)| packet).collect();
        if !strays.is_empty() {
            self.lease.tell(&Request::Reinject(strays));
        }
    }

    /// Hands back an adopted stream, and tells the application.
    fn evict(&mut self, key: SlotKey, reason: Reason) {
        let stream = Stream(self.lane.slots.handle(key));
        self.events.push_back(match adoption::hand_back(&mut self.lane, &mut self.lease, key) {
            Ok(socket) => Event::HandedBack { stream, socket, reason },
            Err(error) => Event::Failed { stream, error },
        });
    }

    /// Discards a stream, and tells the application if it knows of it.
    fn fail(&mut self, key: SlotKey, error: io::Error) {
        if self.lane.slots[key].is_held() {
            self.events.push_back(Event::Failed { stream: Stream(self.lane.slots.handle(key)), error });
        }
        self.discard(key);
    }

    /// Forgets a stream, and resets its peer unless that knows of the end.
    pub(super) fn discard(&mut self, key: SlotKey) {
        if self.lane.slots[key].is_promoted() {
            return adoption::abandon(&mut self.lane, &mut self.lease, key);
        }
        self.lane.endpoint().discard(key, None);
        self.heed_lane();
    }

    pub(super) fn streams(&self) -> Vec<SlotKey> {
        self.lane.slots.select(|slot| slot.kind.flow().is_some())
    }

    /// The next event that is not lent from a frame. Its bytes are put in `scratch`.
    pub(super) fn next_event<'a>(&mut self, scratch: &'a mut [u8]) -> Option<Event<'a>> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        while let Some(handle) = self.eventful.pop_front() {
            let Some(key) = self.lane.slots.resolve(handle) else { continue };
            let (stream, slot) = (Stream(handle), &mut self.lane.slots[key]);
            slot.socket.is_listed = false;
            let (is_held, record) = (slot.is_held(), &mut slot.socket);
            let tcp = match &mut slot.kind {
                Kind::Tcp(tcp) if is_held => tcp,
                Kind::Udp(udp) => {
                    let Some(socket) = udp.port().map(Udp) else { continue };
                    let Some((len, from)) = datagrams::read(&mut self.lane, key, scratch) else { continue };
                    self.lane.slots[key].socket.is_listed = true;
                    self.eventful.push_back(handle);
                    return Some(Event::Datagram { socket, from, bytes: &scratch[..len] });
                }
                _ => continue,
            };
            let unread = tcp.connection.unread();
            let is_closed = matches!(tcp.connection.ending(), Ending::Closed | Ending::Reset { closed: true });
            let event = if std::mem::take(&mut record.is_new) {
                Event::Connected(stream)
            } else if unread > 0 && !record.is_paused {
                let len = tcp.connection.recv(&mut [IoSliceMut::new(scratch)], false);
                tcp.count(sidelane_lane::Direction::Receive, len);
                Event::Data { stream, bytes: &scratch[..len] }
            } else if is_closed && unread == 0 && !std::mem::replace(&mut record.has_finished, true) {
                Event::Finished(stream)
            } else if tcp.is_reset() {
                self.discard(key);
                return Some(Event::Failed { stream, error: io::ErrorKind::ConnectionReset.into() });
            } else if record.has_room.take() {
                Event::Writable(stream)
            } else {
                continue;
            };
            // It may have more to tell, and reading may have opened its window.
            self.lane.touch(key);
            return Some(event);
        }
        None
    }
}

#[inline]
fn may_have_event(slot: &Slot) -> bool {
    slot.has_unread()
        || match &slot.kind {
            Kind::Tcp(tcp) => {
                tcp.connection.ending() != Ending::Open || slot.socket.is_new || slot.socket.has_room.get()
            }
            Kind::Udp(udp) => udp.kernel_readable,
            Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => false,
        }
}

fn error_of(failure: Failure) -> io::Error {
    match failure {
        Failure::Refused => io::ErrorKind::ConnectionRefused.into(),
        Failure::Unreachable => io::ErrorKind::HostUnreachable.into(),
        Failure::TimedOut => io::ErrorKind::TimedOut.into(),
        Failure::Unfit(reason) => refused(reason),
    }
}
