//! Connecting and listening in user space, on ports that the agent holds in the kernel.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;

use sidelane_control::{Reply, Request};
use sidelane_flow::{Flow, Options, Path, Protocol, Reason, Time};
use sidelane_runtime::now;
use sidelane_sheet::Entry;
use sidelane_stack::{Handshake, Opening, Packet, refuse};
use slotmap::DefaultKey as Key;

use super::sockets::{Holder, Origin, State, Tcp};
use super::{Event, Listener, Sockets, Stream};
use crate::lease::{fault, reason_of, refused};

/// How long the next hop gets to answer, as on Linux, and how often the agent is asked meanwhile.
const RESOLVE_WITHIN: Duration = Duration::from_secs(3);
const RESOLVE_EVERY: Duration = Duration::from_millis(1);
/// How often a connection that has lost its route looks for one.
const REROUTE_EVERY: Duration = Duration::from_millis(100);
/// About as long as Linux retransmits for.
const USER_TIMEOUT: Duration = Duration::from_secs(900);

/// How many connections a listener holds that the application does not have yet. Each is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// Established ones. While there are so many, no handshake begins or ends, and the peers try again.
    pub established: usize,
    /// Those in their handshake. One more displaces the oldest, so that a flood of SYNs cannot shut the port for long.
    pub half_open: usize,
}

impl Default for Backlog {
    /// 128 established and 1,024 half-open.
    fn default() -> Self {
        Self { established: 128, half_open: 1024 }
    }
}

/// A reserved TCP port. It is given up with its listener and its last stream.
#[derive(Default)]
pub(super) struct Port {
    pub(super) streams: usize,
    /// Present while it listens.
    limits: Option<Backlog>,
    entry: Option<Entry>,
    half_open: VecDeque<Key>,
    established: VecDeque<Key>,
}

impl Port {
    fn is_full(&self) -> bool {
        self.limits.is_some_and(|limits| self.established.len() >= limits.established.max(1))
    }
}

fn options() -> Options {
    Options { no_delay: true, user_timeout: Some(USER_TIMEOUT), ..Options::default() }
}

impl Sockets {
    /// Begins to connect in user space, **past the host's firewall**. [`Event::Connected`] or [`Event::Failed`]
    /// follows, within 63 s. The stream has `TCP_NODELAY`.
    ///
    /// # Errors
    /// If the route to `remote` does not leave by this stack's interface.
    pub fn connect(&mut self, remote: SocketAddr) -> io::Result<Stream> {
        let remote = SocketAddr::new(remote.ip().to_canonical(), remote.port());
        // Connecting a UDP socket sends nothing, and has the kernel choose the source address.
        let any = if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let probe = UdpSocket::bind(SocketAddr::new(any, 0))?;
        probe.connect(remote)?;
        let (local, ..) = self.reserve(Protocol::Tcp, SocketAddr::new(probe.local_addr()?.ip(), 0))?;
        self.ports.insert(local, Port::default());
        let flow = Flow::new(Protocol::Tcp, local, remote);
        self.now = now();
        let tcp = Tcp::new(flow, self.lease.link, options(), Origin::Connected, State::Resolving);
        let key = self.insert(Tcp { expiry: self.now + RESOLVE_WITHIN, ..tcp });
        self.route(key).inspect_err(|_| self.discard(key))?;
        Ok(Stream(key))
    }

    /// Listens in user space, **past the host's firewall**, on one of this host's addresses. Port 0 chooses a free one.
    /// Its streams have `TCP_NODELAY`, and answer by the Ethernet address that their SYN came from.
    ///
    /// # Errors
    /// `AddrInUse`, `AddrNotAvailable` for a wildcard or a foreign address, and `PermissionDenied` below port 1024 for
    /// a user who is neither root nor the agent's own.
    pub fn listen(&mut self, local: SocketAddr, backlog: Backlog) -> io::Result<Listener> {
        let mut local = SocketAddr::new(local.ip().to_canonical(), local.port());
        // An earlier listener's streams may still hold the port.
        if self.ports.get(&local).is_none_or(|port| port.limits.is_some()) {
            (local, ..) = self.reserve(Protocol::Tcp, local)?;
        }
        let port = self.ports.entry(local).or_default();
        port.limits = Some(backlog);
        port.entry = Some(self.wire.ledger.enter(Some(Protocol::Tcp), Some(local), None));
        Ok(Listener(local))
    }

    /// The oldest established connection of a listener. What it has received comes with the next poll.
    pub fn accept(&mut self, listener: Listener) -> Option<Stream> {
        let key = self.ports.get_mut(&listener.0)?.established.pop_front()?;
        self.streams[key].holder = Holder::Application;
        self.touch(key);
        Some(Stream(key))
    }

    /// Stops listening, and resets the connections that were not accepted.
    pub fn unlisten(&mut self, listener: Listener) {
        let Some(port) = self.ports.get_mut(&listener.0) else { return };
        port.limits = None;
        if let Some(entry) = port.entry.take() {
            self.wire.ledger.retire(entry);
        }
        let waiting: Vec<_> = port.half_open.drain(..).chain(port.established.drain(..)).collect();
        waiting.into_iter().for_each(|key| self.discard(key));
        self.release_if_unused(listener.0);
    }

    /// Gives the port's address, its latch, and for UDP its socket.
    pub(super) fn reserve(
        &mut self,
        protocol: Protocol,
        local: SocketAddr,
    ) -> io::Result<(SocketAddr, u32, Option<OwnedFd>)> {
        self.lease.check()?;
        match self.lease.call(&Request::Reserve { lane: self.lease.lane, protocol, local, raw: false }, &[])? {
            (Reply::Reserved { local, latch }, mut fds) => Ok((local, latch, fds.pop())),
            _ => Err(fault()),
        }
    }

    pub(super) fn leave_port(&mut self, local: SocketAddr, key: Key) {
        let Some(port) = self.ports.get_mut(&local) else { return };
        port.streams -= 1;
        forget(&mut port.half_open, key);
        forget(&mut port.established, key);
        self.release_if_unused(local);
    }

    fn release_if_unused(&mut self, local: SocketAddr) {
        if self.ports.get(&local).is_some_and(|port| port.streams == 0 && port.limits.is_none()) {
            self.ports.remove(&local);
            // It fails only with the agent, which then forgets everything.
            let _ = self.lease.call(&Request::Release(Protocol::Tcp, local), &[]);
        }
    }

    pub(super) fn ask_path(&mut self, flow: Flow) -> io::Result<Path> {
        match self.lease.call(&Request::Route(flow), &[])? {
            (Reply::Path(path), _) => Ok(path),
            _ => Err(fault()),
        }
    }

    /// Asks for a connected stream's path. One that has begun keeps its old path until there is a new one.
    #[cold]
    pub(super) fn route(&mut self, key: Key) -> io::Result<()> {
        let answer = self.ask_path(self.streams[key].flow);
        let (tcp, now) = (&mut self.streams[key], self.now);
        tcp.route_at = Time::NEVER;
        match (answer, &mut tcp.state) {
            (Ok(path), State::Resolving) => {
                let handshake = Handshake::connect(tcp.flow, &path, self.secret.hash_one(tcp.flow), now);
                (tcp.path, tcp.expiry, tcp.state) = (path, Time::NEVER, State::Opening(Box::new(handshake)));
            }
            (Ok(path), state) => {
                tcp.path = path;
                if let State::Open(connection) = state {
                    connection.set_path(tcp.flow, &path, &tcp.options);
                }
            }
            (Err(error), State::Resolving) if reason_of(&error) != Some(Reason::NoNeighbour) => return Err(error),
            (Err(_), State::Resolving) => tcp.route_at = now + RESOLVE_EVERY,
            (Err(_), _) => tcp.route_at = now + REROUTE_EVERY,
        }
        Ok(())
    }

    /// Takes a segment that came from `next_hop` to a reserved port, and belongs to no connection.
    pub(super) fn answer(&mut self, packet: &Packet<'_>, next_hop: [u8; 6]) {
        let (flow, path) = (packet.flow, Path { next_hop, ..self.lease.link });
        let Some(port) = self.ports.get(&flow.local()) else { return };
        let handshake = Handshake::accept(packet, &path, self.secret.hash_one(flow), self.now);
        let (Some(limits), Some(handshake)) = (port.limits, handshake) else {
            return refuse(packet, &path, &mut self.wire);
        };
        if port.is_full() {
            return;
        }
        if let Some(&oldest) = port.half_open.front().filter(|_| port.half_open.len() >= limits.half_open) {
            self.discard(oldest);
        }
        let key = self.insert(Tcp::new(flow, path, options(), Origin::Accepted, State::Opening(Box::new(handshake))));
        self.ports.entry(flow.local()).or_default().half_open.push_back(key);
    }

    /// Takes a segment of a stream that is opening. Returns whether it is open now.
    pub(super) fn shake_hands(&mut self, key: Key, packet: &Packet<'_>) -> bool {
        let (tcp, local) = (&mut self.streams[key], packet.flow.local());
        let (State::Opening(handshake), Some(port)) = (&mut tcp.state, self.ports.get_mut(&local)) else {
            return false;
        };
        if tcp.holder == Holder::Listener && port.is_full() {
            return false;
        }
        match handshake.input(packet, &tcp.options, self.now, &mut self.wire) {
            Opening::Pending => {}
            Opening::Refused => self.fail(key, io::ErrorKind::ConnectionRefused),
            Opening::Failed(reason) => self.fail(key, refused(reason)),
            Opening::Established(mut connection) => {
                if tcp.holder == Holder::Listener {
                    forget(&mut port.half_open, key);
                    port.established.push_back(key);
                    self.events.push_back(Event::Acceptable(Listener(local)));
                } else {
                    // The path may have changed since the SYN.
                    connection.set_path(tcp.flow, &tcp.path, &tcp.options);
                }
                tcp.state = State::Open(connection);
                return true;
            }
        }
        false
    }
}

fn forget(queue: &mut VecDeque<Key>, key: Key) {
    if let Some(at) = queue.iter().position(|other| *other == key) {
        queue.remove(at);
    }
}
