//! The calls on a stack's sockets.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use hashbrown::HashMap;
use sidelane_flow::{Flow, Mode, Options, Protocol, Reason};
use sidelane_lane::{Backlog, Direction, Kind, SlotKey};
use sidelane_runtime::now;
use sidelane_stack::Sum;
use sidelane_stats::Entry;

use super::adoption::{self, AdoptError};
use super::driver::{Driver, SWEEP_EVERY};
use super::event::{Event, Listener, Stream, Udp};
use super::prepared::Prepared;
use super::record::{Origin, Record};
use super::{datagrams, groups};

/// How long the next hop gets to answer, as on Linux.
const RESOLVE_WITHIN: Duration = Duration::from_secs(3);
/// About as long as Linux retransmits for.
const USER_TIMEOUT: Duration = Duration::from_secs(900);

/// The sockets of a [`Stack`](super::Stack). A poll lends them to its handler, so that it can answer at once.
///
/// No call waits for the network. Those that open or end a socket wait for the agent, for some tens of microseconds.
pub struct Sockets {
    pub(super) driver: Driver,
    listeners: HashMap<SocketAddr, Entry>,
}

impl Sockets {
    pub(super) fn new(driver: Driver) -> Self {
        Self { driver, listeners: HashMap::new() }
    }

    /// How frames get between the interface and the rings.
    pub fn mode(&self) -> Mode {
        self.driver.lease.grant.mode
    }

    /// This host's end of a stream.
    pub fn local_addr(&self, stream: Stream) -> io::Result<SocketAddr> {
        self.flow(stream).map(|flow| flow.local())
    }

    /// The peer's end of a stream.
    pub fn peer_addr(&self, stream: Stream) -> io::Result<SocketAddr> {
        self.flow(stream).map(|flow| flow.remote())
    }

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
        let Driver { lane, lease, .. } = &mut self.driver;
        let (local, ..) = lease.reserve(Protocol::Tcp, SocketAddr::new(probe.local_addr()?.ip(), 0))?;
        lane.advance(now());
        let (flow, deadline) = (Flow::new(Protocol::Tcp, local, remote), lane.now + RESOLVE_WITHIN);
        let key = lane.endpoint().connect(Record::new(Origin::Connected), flow, options(), lease.link);
        self.driver.route(key, Some(deadline)).inspect_err(|_| self.driver.discard(key))?;
        Ok(self.name(key))
    }

    /// Listens in user space, **past the host's firewall**, on one of this host's addresses. Port 0 chooses a free one.
    /// Its streams have `TCP_NODELAY`, and answer by the Ethernet address that their SYN came from.
    ///
    /// # Errors
    /// `AddrInUse`, `AddrNotAvailable` for a wildcard or a foreign address, and `PermissionDenied` below port 1024 for
    /// a user who is neither root nor the agent's own.
    pub fn listen(&mut self, local: SocketAddr, backlog: Backlog) -> io::Result<Listener> {
        let mut local = SocketAddr::new(local.ip().to_canonical(), local.port());
        self.driver.heed_lane();
        let Driver { lane, lease, .. } = &mut self.driver;
        // An earlier listener's streams may still hold the port.
        if !lane.endpoint().is_draining(local) {
            (local, ..) = lease.reserve(Protocol::Tcp, local)?;
        }
        lane.endpoint().listen(local, backlog, options(), lease.link);
        self.listeners.insert(local, lane.wire.ledger.enter(Some(Protocol::Tcp), Some(local), None));
        Ok(Listener(local))
    }

    /// The oldest established connection of a listener. What it has received comes with the next poll.
    pub fn accept(&mut self, listener: Listener) -> Option<Stream> {
        self.driver.lane.endpoint().accept(listener.0).map(|key| self.name(key))
    }

    /// Stops listening, and resets the connections that were not accepted.
    pub fn unlisten(&mut self, listener: Listener) {
        let Some(entry) = self.listeners.remove(&listener.0) else { return };
        self.driver.lane.wire.ledger.retire(entry);
        self.driver.lane.endpoint().unlisten(listener.0);
        self.driver.heed_lane();
    }

    /// Takes over a connection that the kernel has made, with its options and its unread and unsent bytes. Nothing
    /// else may use the socket meanwhile. Set `TCP_NODELAY` first.
    ///
    /// It is [handed back](Event::HandedBack) when the route or the firewall changes, on lasting loss or an ICMP
    /// error, when the peer's packets arrive by another interface, and when the agent stops.
    pub fn adopt(&mut self, socket: TcpStream) -> Result<Stream, AdoptError> {
        let Driver { lane, lease, sweep, .. } = &mut self.driver;
        let key = adoption::adopt(lane, lease, socket)?;
        sweep.0 = sweep.0.min(lane.now + SWEEP_EVERY);
        Ok(self.name(key))
    }

    /// Gives an adopted stream back to the kernel, with its unread and unsent bytes. The next poll passes on the
    /// segments that were still in the rings.
    ///
    /// # Errors
    /// `Unsupported` if the stream was not adopted. After any other error it has been reset.
    pub fn hand_back(&mut self, stream: Stream) -> io::Result<TcpStream> {
        let key = self.held(stream)?;
        if !self.driver.lane.slots[key].is_promoted() {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "only an adopted stream can go to the kernel"));
        }
        adoption::hand_back(&mut self.driver.lane, &mut self.driver.lease, key)
    }

    /// Holds back a stream's [`Event::Data`], or lets it come again. The peer stops once the window is full.
    pub fn set_paused(&mut self, stream: Stream, is_paused: bool) -> io::Result<()> {
        let key = self.held(stream)?;
        self.driver.lane.slots[key].socket.is_paused = is_paused;
        self.driver.lane.touch(key);
        Ok(())
    }

    /// Sends the end of the stream behind what is queued. It can still receive.
    ///
    /// Closing an adopted stream is the kernel's job, so that one is [handed back](Event::HandedBack) to be read.
    pub fn shutdown(&mut self, stream: Stream) -> io::Result<()> {
        let key = self.held(stream)?;
        if !self.driver.lane.slots[key].is_promoted() {
            self.driver.lane.endpoint().shutdown(key);
            return Ok(());
        }
        let socket = self.hand_back(stream)?;
        let outcome = socket.shutdown(Shutdown::Write);
        self.driver.events.push_back(Event::HandedBack { stream, socket, reason: Reason::Closing });
        outcome
    }

    /// Ends a stream. Later polls deliver what is queued, for up to a minute, and the kernel does that for an adopted
    /// stream. As on Linux, data that the peer still sends resets the connection.
    pub fn close(&mut self, stream: Stream) {
        let Ok(key) = self.held(stream) else { return };
        if self.driver.lane.slots[key].is_promoted() {
            return drop(self.hand_back(stream));
        }
        self.driver.lane.advance(now());
        self.driver.lane.endpoint().close(key);
        self.driver.heed_lane();
    }

    /// Ends a stream with a reset. What is queued is lost.
    pub fn abort(&mut self, stream: Stream) {
        let Ok(key) = self.held(stream) else { return };
        if self.driver.lane.slots[key].is_promoted() {
            return self.driver.discard(key);
        }
        self.driver.lane.endpoint().abort(key);
        self.driver.heed_lane();
    }

    /// Sends as much of `bytes` as the stream's buffer takes, and returns how much. If that is not all,
    /// [`Event::Writable`] follows. What the windows allow has left when it returns.
    ///
    /// # Errors
    /// `NotConnected` before the stream is open and after it has ended, and `BrokenPipe` after a shutdown or a reset.
    #[inline]
    pub fn send(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<usize> {
        let mut copy = |payload: &mut [u8]| Sum::copying(bytes, payload);
        if self.send_at_once(stream, bytes.len(), &mut copy) { Ok(bytes.len()) } else { self.queue(stream, bytes) }
    }

    /// Sends `len` bytes, all of which `fill` must write. If they can leave now as one segment, it writes them in the
    /// frame itself.
    ///
    /// # Errors
    /// As [`send`](Self::send). `WouldBlock`, without a call of `fill`, if the buffer has no room for all of them,
    /// and `InvalidInput` if it never will.
    #[inline]
    pub fn send_with(&mut self, stream: Stream, len: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let mut fill = Some(fill);
        self.send_whole(stream, len, &mut |payload| {
            if let Some(fill) = fill.take() {
                fill(payload);
            }
            Sum::of(payload)
        })
    }

    /// Sends all of a prepared message, or fails as [`send_with`](Self::send_with) does.
    #[inline]
    pub fn send_prepared(&mut self, stream: Stream, message: &Prepared) -> io::Result<()> {
        self.send_whole(stream, message.len(), &mut |payload| {
            payload.copy_from_slice(message);
            message.sum
        })
    }

    /// Goes through a send of `len` bytes and sends nothing, so that the code, the connection and the next frame are
    /// in the caches for a real one. Returns whether such a send would leave at once, as one segment.
    pub fn warm(&mut self, stream: Stream, len: usize) -> bool {
        self.driver.lane.wire.is_rehearsal = true;
        let is_clear = self.send_at_once(stream, len, &mut |payload| {
            payload.fill(0);
            Sum::of(payload)
        });
        self.driver.lane.wire.is_rehearsal = false;
        is_clear
    }

    /// Takes a UDP port on one of this host's addresses, **past the host's firewall**. Port 0 chooses a free one.
    ///
    /// # Errors
    /// As [`listen`](Self::listen).
    pub fn bind(&mut self, local: SocketAddr) -> io::Result<Udp> {
        let (local, key) = datagrams::bind(&mut self.driver.lane, &mut self.driver.lease, local)?;
        self.driver.ports.insert(local, key);
        Ok(Udp(local))
    }

    /// Joins a multicast group on the stack's interface, and takes what is sent to this port of it. If `sources` names any,
    /// it takes only theirs. Other sockets and stacks, in any process, may join it too.
    ///
    /// The host's firewall has its say: what that may act on comes through the kernel. The agent's first join takes
    /// some tenths of a second. [`unbind`](Self::unbind) leaves the group.
    ///
    /// # Errors
    /// `InvalidInput` if the address is no group's, has no port, or is of another family than a source. `AddrInUse` if this
    /// stack has joined it, or a socket without `SO_REUSEADDR` has the port. The calling thread must be in the stack's
    /// network namespace.
    pub fn join(&mut self, group: SocketAddr, sources: &[IpAddr]) -> io::Result<Udp> {
        let group = SocketAddr::new(group.ip().to_canonical(), group.port());
        if !group.ip().is_multicast() || group.port() == 0 || sources.iter().any(|it| it.is_ipv4() != group.is_ipv4()) {
            let cause = format!("{group} must be a multicast group with a port, and its sources of the same family");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        if self.driver.ports.contains_key(&group) {
            return Err(io::Error::new(io::ErrorKind::AddrInUse, format!("this stack has joined {group} already")));
        }
        let key = groups::join(&mut self.driver.lane, &mut self.driver.lease, group, sources)?;
        self.driver.ports.insert(group, key);
        Ok(Udp(group))
    }

    /// Sets how many hops a port's datagrams to groups may take. At first that is 1, so they stay on the link.
    ///
    /// # Errors
    /// `InvalidInput` for 0, and `NotConnected` if the port was given up.
    pub fn set_multicast_hops(&mut self, socket: Udp, hops: u8) -> io::Result<()> {
        if hops == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a datagram needs a hop to leave the host"));
        }
        let Driver { lane, lease, ports, .. } = &mut self.driver;
        let slot = &mut lane.slots[*ports.find(socket.0).ok_or(io::ErrorKind::NotConnected)?];
        datagrams::forget_peers(slot, lease, socket.0);
        datagrams::prepare_for_groups(slot.socket.binding(), lease.lane.interface, hops)
    }

    /// Gives a UDP port up, or leaves a group.
    pub fn unbind(&mut self, socket: Udp) {
        if let Some(key) = self.driver.ports.swap_remove(&socket.0) {
            datagrams::unbind(&mut self.driver.lane, &mut self.driver.lease, socket.0, key);
        }
    }

    /// Sends a datagram. The first to each peer waits for the agent to find its path. The kernel sends those that
    /// need fragmenting, or have no path by this interface yet, and those to a group that this host has joined.
    ///
    /// # Errors
    /// `WouldBlock` if the ring is full, `NotConnected` if the port was given up, or what the kernel says.
    #[inline]
    pub fn send_to(&mut self, socket: Udp, bytes: &[u8], to: SocketAddr) -> io::Result<()> {
        self.send_datagram(
            socket,
            bytes.len(),
            to,
            #[inline(always)]
            |payload| Sum::copying(bytes, payload),
        )
    }

    /// As [`send_to`](Self::send_to), for `len` bytes, all of which `fill` must write, in the frame itself.
    #[inline]
    pub fn send_to_with(
        &mut self,
        socket: Udp,
        len: usize,
        to: SocketAddr,
        fill: impl FnOnce(&mut [u8]),
    ) -> io::Result<()> {
        self.send_datagram(socket, len, to, |payload| {
            fill(payload);
            Sum::of(payload)
        })
    }

    pub(super) fn close_all(&mut self) {
        self.listeners.keys().copied().collect::<Vec<_>>().into_iter().for_each(|local| self.unlisten(Listener(local)));
        self.driver.streams().into_iter().for_each(|key| self.close(self.name(key)));
    }

    fn name(&self, key: SlotKey) -> Stream {
        Stream(self.driver.lane.slots.handle(key))
    }

    fn held(&self, stream: Stream) -> io::Result<SlotKey> {
        let slots = &self.driver.lane.slots;
        // A name from another stack may be that of a UDP port here.
        let is_held = |key: &SlotKey| slots[*key].is_held() && !matches!(slots[*key].kind, Kind::Udp(_));
        slots.resolve(stream.0).filter(is_held).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    fn flow(&self, stream: Stream) -> io::Result<Flow> {
        self.driver.lane.slots[self.held(stream)?].kind.flow().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// One copy of this code serves every kind of send, so that a rehearsal warms them all.
    #[inline(never)]
    fn send_at_once(&mut self, stream: Stream, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> Sum) -> bool {
        let lane = &mut self.driver.lane;
        let in_earnest = !lane.wire.is_rehearsal;
        if let Some(key) = lane.slots.resolve(stream.0)
            && let Kind::Tcp(tcp) = &mut lane.slots[key].kind
            && !tcp.is_shut()
            && tcp.connection.send_in_place(len, fill, &mut lane.wire)
        {
            lane.wire.kick();
            if in_earnest {
                tcp.count(Direction::Send, len);
            }
            lane.touch(key);
            return true;
        }
        false
    }

    #[inline]
    fn send_whole(&mut self, stream: Stream, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> Sum) -> io::Result<()> {
        if self.send_at_once(stream, len, fill) { Ok(()) } else { self.queue_whole(stream, len, fill) }
    }

    fn queue_whole(&mut self, stream: Stream, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> Sum) -> io::Result<()> {
        self.queue(stream, &[])?;
        let tcp = self.driver.lane.slots[stream.0.key()].kind.tcp();
        if tcp.connection.room() < len {
            if tcp.connection.room() + tcp.connection.queued() < len {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, "the message exceeds the buffer; use `send`"));
            }
            tcp.wants_room = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let mut bytes = vec![0; len];
        fill(&mut bytes);
        self.queue(stream, &bytes).map(drop)
    }

    fn queue(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<usize> {
        let (key, lane) = (self.held(stream)?, &mut self.driver.lane);
        let Kind::Tcp(tcp) = &mut lane.slots[key].kind else { return Err(io::ErrorKind::NotConnected.into()) };
        if tcp.is_shut() || tcp.is_reset() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let taken = tcp.connection.send(&[IoSlice::new(bytes)], false, lane.now, &mut lane.wire);
        lane.wire.kick();
        tcp.wants_room |= taken < bytes.len();
        tcp.count(Direction::Send, taken);
        lane.touch(key);
        Ok(taken)
    }

    #[inline]
    fn send_datagram(
        &mut self,
        socket: Udp,
        len: usize,
        to: SocketAddr,
        fill: impl FnOnce(&mut [u8]) -> Sum,
    ) -> io::Result<()> {
        let Driver { lane, lease, ports, .. } = &mut self.driver;
        let key = *ports.find(socket.0).ok_or(io::ErrorKind::NotConnected)?;
        datagrams::send(lane, lease, (socket.0, key), len, to, fill)
    }
}

fn options() -> Options {
    Options { no_delay: true, user_timeout: Some(USER_TIMEOUT), ..Options::default() }
}
