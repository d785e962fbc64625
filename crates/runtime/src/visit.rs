//! A system call on a socket that the runtime follows. Its end is where promotion is tried.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use sidelane_flow::Protocol;
use sidelane_lane::Direction;

use crate::promotion::{established, try_promotion};
use crate::state::candidates::canonical;
use crate::state::socket::Socket;
use sidelane_linux::received::Received;

/// Keeps a socket in the kernel. One that is leaked, as by a cancellation, keeps it there for good.
pub struct Visit {
    socket: Arc<Socket>,
    /// False beside a lane, where a UDP socket's kernel half still works.
    counted: bool,
    ripe: bool,
    peer: Option<SocketAddr>,
}

impl std::fmt::Debug for Visit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Visit").field("fd", &self.socket.fd()).finish_non_exhaustive()
    }
}

impl Visit {
    #[inline]
    pub(crate) fn counted(socket: Arc<Socket>) -> Self {
        Self { socket, counted: true, ripe: false, peer: None }
    }

    pub(crate) fn aside(socket: &Arc<Socket>) -> Self {
        Self { socket: socket.clone(), counted: false, ripe: false, peer: None }
    }

    /// Whether the socket is a UDP socket. It takes no lock.
    #[inline]
    pub fn is_for_datagrams(&self) -> bool {
        self.socket.protocol() == Protocol::Udp
    }

    /// Whether [`Visit::count`] needs to be told who sent a datagram.
    #[inline]
    pub fn wants_sender(&self) -> bool {
        self.is_for_datagrams()
            && !(self.socket.is_pinned() || self.socket.has_joined())
            && self.socket.record.lock().connected.is_none()
    }

    /// Counts bytes that the call has moved, with the peer if the call named one.
    #[inline(always)]
    pub fn count(&mut self, direction: Direction, bytes: usize, peer: Option<SocketAddr>) {
        if self.socket.is_pinned() {
            return;
        }
        match self.socket.protocol() {
            Protocol::Tcp => self.ripe |= bytes > 0 && self.socket.record.lock().count_stream(direction, bytes),
            Protocol::Udp => self.count_datagram(direction, bytes, peer),
        }
    }

    #[inline(never)]
    fn count_datagram(&mut self, direction: Direction, bytes: usize, peer: Option<SocketAddr>) {
        let mut record = self.socket.record.lock();
        // It may have been sent to a group, so it says nothing of its sender's flow.
        if direction == Direction::Receive && self.socket.has_joined() {
            return self.ripe |= !self.socket.is_queued();
        }
        let peer = peer.map(canonical).or(record.connected);
        if peer.is_some_and(|peer| record.count_datagram(direction, bytes, peer, None)) {
            (self.ripe, self.peer) = (true, peer);
        }
    }

    /// Counts a datagram that was read beside a lane, where the socket `is_member` or not, and ends the visit.
    pub(crate) fn finish_with(mut self, received: &Received, is_member: bool) {
        let to = received.arrival.map(|arrival| arrival.to);
        let is_unicast = to.map_or(!self.socket.has_joined(), |to| !to.is_multicast());
        let count =
            |peer: &SocketAddr| self.socket.record.lock().count_datagram(Direction::Receive, received.len, *peer, to);
        self.peer = received.from.map(canonical).filter(|_| is_unicast).filter(count);
        self.ripe = self.peer.is_some() || (self.socket.has_joined() && !is_member && !self.socket.is_queued());
        self.finish();
    }

    /// Ends the visit, and promotes the socket if it has earned that.
    #[inline(always)]
    pub fn finish(self) {
        if self.ripe {
            let (socket, peer) = (self.socket.clone(), self.peer);
            drop(self);
            try_promotion(&socket, peer);
        }
    }

    /// Gives the result of a `connect` as it would have been without promotion. A connection that was begun and not
    /// waited for is reported once more, which a rebuilt socket has forgotten.
    pub fn amend_connect(&self, result: Result<(), Errno>) -> Result<(), Errno> {
        let mut record = self.socket.record.lock();
        let is_begun = matches!(result, Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR));
        let was_begun = std::mem::replace(&mut record.connect_unreported, is_begun);
        if !was_begun && (is_begun || result.is_ok()) {
            record.start_over();
            self.socket.pinned.store(record.pinned, SeqCst);
        }
        if was_begun && result == Err(Errno::ISCONN) { Ok(()) } else { result }
    }

    /// Ends the visit of a `connect`, whatever its result.
    pub fn connected(self) {
        let socket = self.socket.clone();
        socket.note_peer();
        drop(self);
        established(&socket);
    }
}

impl Drop for Visit {
    #[inline]
    fn drop(&mut self) {
        if self.counted {
            self.socket.place.depart();
        }
    }
}
