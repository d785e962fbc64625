//! Opening and closing the lane's own connections, which the kernel never sees.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;

use hashbrown::HashMap;
use sidelane_flow::{Ending, Flow, Options, Path, Reason, Time};
use sidelane_stack::{Body, Checksums, Closing, Handshake, Opening as Step, Packet, TIME_WAIT, Trouble, refuse};

use crate::driver::{Port, Socket};
use crate::listener::{Backlog, Waiting};
use crate::slot::{Holder, Kind, Opening, Remains, Slot};
use crate::table::{Handle, SlotKey, Table};
use crate::tcp::Tcp;

/// The most connections in TIME-WAIT. Each that connected holds a port.
const MOST_REMAINS: usize = 512;

/// What a driver must hear about the lane's own connections.
pub enum Notice<S> {
    /// One more connection can be [accepted](Endpoint::accept) on this port.
    Acceptable(SocketAddr),
    /// A connection is no longer in the lane.
    Ended {
        /// Its name until now.
        handle: Handle,
        /// All that is left of it.
        slot: Slot<S>,
        /// Why, if the application had it and did not end it.
        failure: Option<Failure>,
    },
    /// This port has lost its listener and its last connection.
    Unused(SocketAddr),
}

/// Why one of the lane's own connections has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The peer answered the SYN with a reset.
    Refused,
    /// A router answered it with an error.
    Unreachable,
    /// The peer has been silent for too long.
    TimedOut,
    /// A lane cannot carry it.
    Unfit(Reason),
}

/// What an [`Endpoint`] keeps between its uses.
pub(crate) struct Ports<S> {
    ports: HashMap<SocketAddr, LocalPort<S>>,
    /// The connections in TIME-WAIT, oldest first.
    remains: VecDeque<Handle>,
    pub(crate) notices: VecDeque<Notice<S>>,
    secret: u128,
}

impl<S> Ports<S> {
    pub(crate) fn new() -> Self {
        Self { ports: HashMap::new(), remains: VecDeque::new(), notices: VecDeque::new(), secret: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    pub(crate) fn has(&self, local: SocketAddr) -> bool {
        self.ports.contains_key(&local)
    }

    /// RFC 6528.
    fn secret_of(&self, flow: Flow) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.secret, flow))
    }
}

struct LocalPort<S> {
    /// The interface's address and MTU, for answers.
    link: Path,
    connections: usize,
    listener: Option<Listener<S>>,
}

struct Listener<S> {
    waiting: Waiting,
    options: Options,
    new_socket: fn() -> S,
}

/// A lane, borrowed to open and close its own connections. All packets to their ports must be steered to it.
pub struct Endpoint<'a, S, P> {
    pub(crate) ports: &'a mut Ports<S>,
    pub(crate) slots: &'a mut Table<S>,
    pub(crate) wire: &'a mut P,
    pub(crate) checksums: Checksums,
    pub(crate) now: Time,
}

impl<S: Socket, P: Port> Endpoint<'_, S, P> {
    /// Sets what initial sequence numbers are made from. Nobody else must be able to guess it.
    pub fn set_secret(&mut self, secret: u128) {
        self.ports.secret = secret;
    }

    /// Whether `local` has connections and no listener, so that it can be listened on without being reserved anew.
    pub fn is_draining(&self, local: SocketAddr) -> bool {
        self.ports.ports.get(&local).is_some_and(|port| port.listener.is_none())
    }

    /// Listens on `local`. Each connection gets `options`, and answers over `link` to where its SYN came from.
    pub fn listen(&mut self, local: SocketAddr, backlog: Backlog, options: Options, link: Path)
    where
        S: Default,
    {
        let listener = Listener { waiting: Waiting::new(backlog), options, new_socket: S::default };
        self.port(local, link).listener.get_or_insert(listener);
    }

    /// The oldest established connection that waits on `local`.
    pub fn accept(&mut self, local: SocketAddr) -> Option<SlotKey> {
        let key = self.waiting(local)?.accept()?;
        self.slots[key].holder = Holder::Application;
        self.slots.touch(key);
        Some(key)
    }

    /// Stops listening, and resets the connections that were not accepted.
    pub fn unlisten(&mut self, local: SocketAddr) {
        let Some(listener) = self.ports.ports.get_mut(&local).and_then(|port| port.listener.take()) else { return };
        listener.waiting.into_keys().for_each(|key| self.discard(key, None));
        self.release_if_unused(local);
    }

    /// Adds a connection, whose SYN waits for [`Self::set_path`].
    pub fn connect(&mut self, socket: S, flow: Flow, options: Options, link: Path) -> SlotKey {
        self.insert(socket, Opening { flow, options, handshake: None, is_shut: false }, link)
    }

    /// Has a connection send by `path` from now on.
    pub fn set_path(&mut self, key: SlotKey, path: Path) {
        match &mut self.slots[key].kind {
            Kind::Opening(opening) => match &mut opening.handshake {
                Some((_, known)) => *known = path,
                None => {
                    let secret = self.ports.secret_of(opening.flow);
                    opening.handshake = Some((Handshake::connect(opening.flow, &path, secret, self.now), path));
                }
            },
            Kind::Tcp(tcp) => tcp.set_path(path),
            Kind::Udp(_) | Kind::Piped(_) | Kind::TimeWait(_) => {}
        }
        self.slots.touch(key);
    }

    /// Sends the end of the stream behind what is queued.
    pub fn shutdown(&mut self, key: SlotKey) {
        match &mut self.slots[key].kind {
            Kind::Opening(opening) => opening.is_shut = true,
            Kind::Tcp(tcp) => _ = tcp.closing.get_or_insert_default(),
            Kind::Udp(_) | Kind::Piped(_) | Kind::TimeWait(_) => {}
        }
        self.slots.touch(key);
    }

    /// Takes a connection from the application, and delivers what is queued for up to a minute.
    pub fn close(&mut self, key: SlotKey) {
        let slot = &mut self.slots[key];
        if !matches!(slot.kind, Kind::Tcp(_)) {
            return self.discard(key, None);
        }
        (slot.holder, slot.expiry) = (Holder::Nobody, self.now + TIME_WAIT);
        self.shutdown(key);
    }

    /// Ends a connection with a reset, even if the peer has had all of it.
    pub fn abort(&mut self, key: SlotKey) {
        if let Kind::Tcp(tcp) = &mut self.slots[key].kind {
            tcp.closing = None;
        }
        self.discard(key, None);
    }

    /// Forgets a connection, and resets its peer unless that knows of the end.
    pub fn discard(&mut self, key: SlotKey, failure: Option<Failure>) {
        let Some(local) = self.slots[key].kind.flow().map(|flow| flow.local()) else { return };
        let (handle, mut slot) = (self.slots.handle(key), self.slots.remove(key));
        if let Kind::Tcp(tcp) = &mut slot.kind
            && !(tcp.is_reset() || tcp.is_delivered())
        {
            tcp.connection.reset(self.wire);
            self.wire.kick();
        }
        if let Some(waiting) = self.waiting(local).filter(|_| slot.holder == Holder::Listener) {
            waiting.forget(key);
        }
        self.ports.notices.push_back(Notice::Ended { handle, failure: failure.filter(|_| slot.is_held()), slot });
        self.ports.ports.entry(local).and_modify(|port| port.connections -= 1);
        self.release_if_unused(local);
    }

    fn port(&mut self, local: SocketAddr, link: Path) -> &mut LocalPort<S> {
        self.ports.ports.entry(local).or_insert(LocalPort { link, connections: 0, listener: None })
    }

    fn waiting(&mut self, local: SocketAddr) -> Option<&mut Waiting> {
        self.ports.ports.get_mut(&local)?.listener.as_mut().map(|listener| &mut listener.waiting)
    }

    fn insert(&mut self, socket: S, opening: Opening, link: Path) -> SlotKey {
        let flow = opening.flow;
        self.port(flow.local(), link).connections += 1;
        let key = self.slots.insert(socket, Kind::Opening(Box::new(opening)), self.now);
        self.slots.route(flow, key);
        key
    }

    fn release_if_unused(&mut self, local: SocketAddr) {
        if self.ports.ports.get(&local).is_some_and(|port| port.connections == 0 && port.listener.is_none()) {
            self.ports.ports.remove(&local);
            self.ports.notices.push_back(Notice::Unused(local));
        }
    }

    /// Takes a packet that came in `frame` to one of the ports, for the connection at `key` if there is one.
    pub(crate) fn input(&mut self, key: Option<SlotKey>, packet: &Packet<'_>, frame: &[u8]) {
        let Some(key) = key else { return self.answer(packet, frame) };
        let Body::Tcp(segment) = &packet.body else { return self.input_error(key, packet) };
        if matches!(self.slots[key].kind, Kind::Opening(_)) && (!self.shake_hands(key, packet) || segment.is_syn()) {
            return;
        }
        let Slot { socket, kind, .. } = &mut self.slots[key];
        match kind {
            Kind::Tcp(tcp) => _ = tcp.input(socket, segment, None, self.now, self.wire),
            Kind::TimeWait(remains) => {
                if remains.time_wait.input(segment, self.now, self.wire) {
                    self.discard(key, None);
                    self.answer(packet, frame);
                }
            }
            Kind::Udp(_) | Kind::Piped(_) | Kind::Opening(_) => {}
        }
    }

    /// Takes a packet that belongs to no connection.
    fn answer(&mut self, packet: &Packet<'_>, frame: &[u8]) {
        let (flow, sender) = (packet.flow, frame.get(6..).and_then(<[u8]>::first_chunk));
        let (Some(port), Some(&next_hop)) = (self.ports.ports.get(&flow.local()), sender) else { return };
        let path = Path { next_hop, ..port.link };
        let handshake = Handshake::accept(packet, &path, self.ports.secret_of(flow), self.now);
        let (Some(listener), Some(handshake)) = (&port.listener, handshake) else {
            return refuse(packet, &path, self.wire);
        };
        if listener.waiting.is_full() {
            return;
        }
        let opening = Opening { flow, options: listener.options, handshake: Some((handshake, path)), is_shut: false };
        let key = self.insert((listener.new_socket)(), opening, path);
        self.slots[key].holder = Holder::Listener;
        if let Some(oldest) = self.waiting(flow.local()).and_then(|waiting| waiting.begin(key)) {
            self.discard(oldest, None);
        }
    }

    /// Takes a segment of a connection that is opening. Returns whether it is open now.
    fn shake_hands(&mut self, key: SlotKey, packet: &Packet<'_>) -> bool {
        let (flow, is_passive) = (packet.flow, self.slots[key].holder == Holder::Listener);
        if is_passive && self.waiting(flow.local()).is_some_and(|waiting| waiting.is_full()) {
            return false;
        }
        let kind = &mut self.slots[key].kind;
        let Kind::Opening(opening) = kind else { return false };
        let Opening { handshake: Some((handshake, path)), options, is_shut, .. } = &mut **opening else { return false };
        match handshake.input(packet, options, self.now, self.wire) {
            Step::Pending => {}
            Step::Refused => self.discard(key, Some(Failure::Refused)),
            Step::Failed(reason) => self.discard(key, Some(Failure::Unfit(reason))),
            Step::Established(connection) => {
                let mut tcp = Box::new(Tcp::own(flow, *connection, *path, *options, self.checksums, self.now));
                tcp.closing = is_shut.then(Closing::default);
                if !is_passive {
                    // The path may have changed since the SYN.
                    tcp.set_path(*path);
                }
                *kind = Kind::Tcp(tcp);
                if let Some(waiting) = self.waiting(flow.local()).filter(|_| is_passive) {
                    waiting.establish(key);
                    self.ports.notices.push_back(Notice::Acceptable(flow.local()));
                }
                return true;
            }
        }
        false
    }

    /// RFC 5927: an error counts only if it quotes a segment in flight, and never ends an established connection.
    fn input_error(&mut self, key: SlotKey, packet: &Packet<'_>) {
        match (&mut self.slots[key].kind, packet.complaint()) {
            (Kind::Opening(opening), Some((sequence, None)))
                if opening.handshake.as_ref().is_some_and(|(handshake, _)| handshake.has_sent(sequence)) =>
            {
                self.discard(key, Some(Failure::Unreachable));
            }
            (Kind::Tcp(tcp), Some((sequence, Some(mtu)))) if tcp.connection.has_sent(sequence) => {
                tcp.set_path(Path { mtu: tcp.path.mtu.min(mtu), ..tcp.path });
            }
            _ => {}
        }
    }

    /// Polls a connection. Returns its next deadline, unless it has ended.
    #[inline]
    pub(crate) fn poll(&mut self, key: SlotKey) -> Option<Time> {
        let Slot { socket, kind, holder, expiry, .. } = &mut self.slots[key];
        let outcome = match kind {
            _ if *expiry <= self.now => Err(None),
            Kind::Udp(_) | Kind::Piped(_) | Kind::TimeWait(_) => Ok(*expiry),
            Kind::Opening(opening) => match &mut opening.handshake {
                Some((handshake, _)) => handshake.poll(self.now, self.wire).ok_or(Some(Failure::TimedOut)),
                None => Ok(Time::NEVER),
            },
            Kind::Tcp(tcp) => {
                let deadline = tcp.poll(socket, self.now, self.wire).min(*expiry);
                match (tcp.connection.trouble(), *holder) {
                    (Some(Trouble::TimedOut), _) => Err(Some(Failure::TimedOut)),
                    (Some(Trouble::Urgent), _) => Err(Some(Failure::Unfit(Reason::UrgentData))),
                    (_, Holder::Application) => Ok(deadline),
                    _ if tcp.is_reset() => Err(None),
                    // RFC 2525, section 2.17: the peer must learn that its data was not read.
                    (_, Holder::Nobody) if tcp.connection.unread() > 0 => {
                        tcp.closing = None;
                        Err(None)
                    }
                    (_, Holder::Nobody) if tcp.is_delivered() && tcp.connection.ending() == Ending::Closed => {
                        self.enter_time_wait(key).ok_or(None)
                    }
                    _ => Ok(deadline),
                }
            }
        };
        outcome.map_err(|failure| self.discard(key, failure)).ok()
    }

    /// Returns when TIME-WAIT ends, unless it falls to the peer.
    #[cold]
    fn enter_time_wait(&mut self, key: SlotKey) -> Option<Time> {
        let (slot, expiry) = (&mut self.slots[key], self.now + TIME_WAIT);
        let tcp = slot.kind.tcp();
        let time_wait = tcp.closing.as_ref()?.time_wait(&tcp.connection)?;
        let remains = Remains { flow: tcp.flow, time_wait, counters: tcp.counters() };
        (slot.kind, slot.expiry) = (Kind::TimeWait(Box::new(remains)), expiry);
        self.ports.remains.push_back(self.slots.handle(key));
        if self.ports.remains.len() > MOST_REMAINS
            && let Some(oldest) = self.ports.remains.pop_front().and_then(|oldest| self.slots.resolve(oldest))
        {
            self.discard(oldest, None);
        }
        Some(expiry)
    }
}
