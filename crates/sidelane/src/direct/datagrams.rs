//! UDP ports. The kernel's socket for each stays in use for what the lane cannot carry.
//!
//! When the ingress program passes a datagram to that socket, as it must a fragmented one, it closes the port's latch and
//! passes all that follow. The rings then hold the older datagrams, so they are read first.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_control::Request;
use sidelane_flow::{Flow, Options, Protocol, Reason, Time};
use sidelane_lane::Recent;
use sidelane_runtime::now;
use sidelane_sheet::{Counters, Entry, Ledger};
use sidelane_stack::{Datagrams, Packet, Sum};

use super::{Event, Sockets, Udp};
use crate::lease::{fault, reason_of};

/// The most peers whose paths a port remembers. One more makes it start over.
const PEERS: usize = 1024;
/// How long the kernel sends to a peer whose next hop is being sought, and to one that the lane cannot reach.
const RESOLVING: Duration = Duration::from_millis(1);
const UNREACHABLE: Duration = Duration::from_secs(1);
const MAX_DATAGRAM: usize = u16::MAX as usize;

pub(super) struct Port {
    kernel: UdpSocket,
    latch: u32,
    pub(super) entry: Entry,
    /// The kernel socket's count of drops when it was last looked at, and how many datagrams it has given since.
    drops: u32,
    reads: u8,
    /// Each peer's prepared headers, or when to ask for its path again.
    peers: Recent<SocketAddr, Result<Datagrams, Time>>,
}

impl Port {
    pub(super) fn kernel_fd(&self) -> BorrowedFd<'_> {
        self.kernel.as_fd()
    }

    fn count_drops(&mut self, ledger: &Ledger) {
        let drops = sidelane_linux::socket::drops(self.kernel_fd());
        ledger.add(&self.entry, Counters { drops: drops.wrapping_sub(self.drops).into(), ..Counters::default() });
        (self.drops, self.reads) = (drops, 0);
    }
}

impl Sockets {
    /// Takes a UDP port on one of this host's addresses, **past the host's firewall**. Port 0 chooses a free one.
    ///
    /// # Errors
    /// As [`listen`](Self::listen).
    pub fn bind(&mut self, local: SocketAddr) -> io::Result<Udp> {
        let (local, latch, socket) = self.reserve(Protocol::Udp, local)?;
        let kernel = socket.ok_or_else(fault)?.into();
        let entry = self.wire.ledger.enter(Some(Protocol::Udp), Some(local), None);
        self.udp.insert(local, Port { kernel, latch, entry, drops: 0, reads: 0, peers: Recent::default() });
        Ok(Udp(local))
    }

    /// Gives a UDP port up.
    pub fn unbind(&mut self, socket: Udp) {
        self.forget_peers(socket);
        self.last_flow = None;
        if let Some(port) = self.udp.swap_remove(&socket.0) {
            self.wire.ledger.retire(port.entry);
            // It fails only with the agent, which then forgets everything.
            let _ = self.lease.call(&Request::Release(Protocol::Udp, socket.0), &[]);
        }
    }

    /// Forgets every port, once the agent has.
    pub(super) fn forget_udp(&mut self) {
        self.last_flow = None;
        self.udp.drain(..).for_each(|(_, port)| self.wire.ledger.retire(port.entry));
    }

    /// Counts a datagram that came by the rings.
    #[inline]
    pub(super) fn count_datagram(&mut self, socket: Udp, len: usize) {
        if let Some(port) = self.udp.find(socket.0) {
            self.wire.ledger.add(&port.entry, Counters::received(len));
        }
    }

    /// Sends a datagram. The first to each peer waits for the agent to find its path. The kernel sends those that
    /// need fragmenting, or have no path by this interface yet.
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

    #[inline]
    fn send_datagram(
        &mut self,
        socket: Udp,
        len: usize,
        to: SocketAddr,
        fill: impl FnOnce(&mut [u8]) -> Sum,
    ) -> io::Result<()> {
        loop {
            let port = self.udp.find(socket.0).ok_or(io::ErrorKind::NotConnected)?;
            match port.peers.find(to) {
                Some(Ok(headers)) if len <= headers.max_payload() => {
                    let is_sent = headers.send_in_place(len, fill, &mut self.wire);
                    self.wire.kick();
                    self.is_unsettled = true;
                    if !is_sent {
                        return Err(io::ErrorKind::WouldBlock.into());
                    }
                    self.wire.ledger.add(&port.entry, Counters::sent(len));
                    return Ok(());
                }
                Some(&mut Err(retry_at)) if retry_at <= now() => self.find_peer(socket, to),
                None => self.find_peer(socket, to),
                Some(_) if len > MAX_DATAGRAM => return Err(rustix::io::Errno::MSGSIZE.into()),
                Some(_) => {
                    let mut bytes = vec![0; len];
                    fill(&mut bytes);
                    return port.kernel.send_to(&bytes, to).map(drop);
                }
            }
        }
    }

    #[cold]
    fn find_peer(&mut self, socket: Udp, to: SocketAddr) {
        if self.udp[&socket.0].peers.len() >= PEERS {
            self.forget_peers(socket);
        }
        let flow = Flow::new(Protocol::Udp, socket.0, to);
        // The kernel has the right error for an address that makes no sense.
        let is_plain = flow.remote() == to && to.is_ipv4() == socket.0.is_ipv4() && to.port() != 0;
        let peer = match is_plain.then(|| self.ask_path(flow)) {
            Some(Ok(path)) => Ok(Datagrams::new(flow, &path, &Options::default())),
            Some(Err(error)) if reason_of(&error) == Some(Reason::NoNeighbour) => Err(now() + RESOLVING),
            _ => Err(now() + UNREACHABLE),
        };
        if let Some(port) = self.udp.get_mut(&socket.0) {
            port.peers.insert(to, peer);
        }
    }

    fn forget_peers(&mut self, socket: Udp) {
        let Some(port) = self.udp.get_mut(&socket.0) else { return };
        let flows = port.peers.drain(..).map(|(peer, _)| Flow::new(Protocol::Udp, socket.0, peer)).collect();
        let _ = self.lease.call(&Request::Unroute(flows), &[]);
    }

    /// Has the next datagram of a flow ask for its path. Returns whether it had one.
    pub(super) fn doubt_peer(&mut self, flow: &Flow) -> bool {
        let peer = self.udp.get_mut(&flow.local()).and_then(|port| port.peers.get_mut(&flow.remote()));
        peer.is_some_and(|peer| std::mem::replace(peer, Err(Time(0))).is_ok())
    }

    /// The kernel keeps the path MTU, so it gets the errors about that. An unconnected socket ignores the others.
    pub(super) fn input_udp_error(&mut self, packet: &Packet<'_>) {
        if matches!(packet.complaint(), Some((_, Some(_)))) && self.doubt_peer(&packet.flow) {
            let _ = self.lease.call(&Request::Reinject(vec![packet.ip.to_vec().into()]), &[]);
        }
    }

    /// Notes the ports whose kernel socket is to be read: those with a closed latch, or `all`.
    #[inline]
    pub(super) fn look_aside(&mut self, all: bool) {
        if self.kernel_due.is_empty() && !self.udp.is_empty() {
            let is_closed =
                |port: &Port| self.lease.watch.latch(port.latch).is_some_and(|latch| latch.load(SeqCst) != 0);
            self.kernel_due.extend(self.udp.iter().filter(|(_, port)| all || is_closed(port)).map(|(local, _)| *local));
        }
    }

    /// The next datagram that the kernel got. The latch of a socket that has no more is opened.
    fn read_kernel(&mut self, scratch: &mut [u8]) -> Option<(Udp, SocketAddr, usize)> {
        while let Some(&local) = self.kernel_due.last() {
            if let Some(port) = self.udp.get_mut(&local)
                && let Some(latch) = self.lease.watch.latch(port.latch)
            {
                let counted = latch.load(SeqCst);
                if counted != 0 && self.lease.watch.has_backlog() {
                    return None;
                }
                let outcome = port.kernel.recv_from(scratch);
                // A reader that stays behind never finds the socket empty.
                if port.reads == u8::MAX || (outcome.is_err() && port.reads > 0) {
                    port.count_drops(&self.wire.ledger);
                }
                if let Ok((len, from)) = outcome {
                    port.reads += 1;
                    return Some((Udp(local), from, len));
                }
                let _ = latch.compare_exchange(counted, 0, SeqCst, SeqCst);
            }
            self.kernel_due.pop();
        }
        None
    }

    pub(super) fn kernel_event<'a>(&mut self, scratch: &'a mut [u8]) -> Option<Event<'a>> {
        self.read_kernel(scratch).map(|(socket, from, len)| Event::Datagram { socket, from, bytes: &scratch[..len] })
    }
}
