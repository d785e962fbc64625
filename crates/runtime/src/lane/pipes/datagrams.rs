//! The pipes of a UDP socket, one for each local peer. Its [latch](Latch) keeps their order with what the kernel delivers.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use sidelane_flow::{Flow, Reason, Time};
use sidelane_lane::{Marks, Recent};
use sidelane_ring::pipe::{Head, Header, Inbox, Latch, Outbox};

use super::end::{End, OwnLatch, PipeBell};
use crate::os::clock::now;
use crate::policy::{Pacing, PipeShare};

/// A reader tells of more room in such steps.
const ROOM_STEP: usize = 8 << 10;

/// The pipe to one peer.
pub(crate) struct PeerPipe {
    pub(crate) flow: Flow,
    pub(super) end: Arc<End>,
    pub(crate) bell: PipeBell,
    /// Tells its bell from the socket's others.
    pub(crate) serial: u16,
    /// When it was last seen to be of use, and how many datagrams it had sent by then.
    used: (Time, u32),
    /// The interface that has its local address.
    pub(crate) interface: u32,
    /// If not, all the peer's datagrams come by the kernel.
    reads: bool,
    /// The peer's.
    latch: Latch,
    outbox: Outbox,
    inbox: Inbox,
    /// The incoming head as of the first and the second look of a [`PipedUdp::collect`].
    heads: [Head; 2],
    has_peer: bool,
    pacing: Pacing,
}

impl PeerPipe {
    /// For how long it has had no peer, or could only send and has not.
    pub(crate) fn useless_for(&mut self, now: Time) -> Duration {
        if self.has_peer() && (self.reads || self.outbox.count() != self.used.1) {
            self.used = (now, self.outbox.count());
        }
        now.since(self.used.0)
    }

    fn has_peer(&mut self) -> bool {
        self.has_peer = self.has_peer || self.end.incoming().head().has_joined();
        self.has_peer
    }

    /// Sends datagrams in this traffic `class`, each as its parts and its length. Returns false if they must all go by
    /// the kernel.
    #[inline(always)]
    pub(crate) fn send<'a>(
        &mut self,
        class: u8,
        datagrams: impl IntoIterator<Item = (impl AsRef<[IoSlice<'a>]>, usize)>,
    ) -> bool {
        if !(self.is_open() || self.awaits_turn()) {
            return false;
        }
        let way = self.end.outgoing();
        for (parts, len) in datagrams {
            self.outbox.stage(way, &self.latch, class, parts.as_ref(), len as u16);
        }
        self.pacing.note_send();
        self.outbox.publish(way).map(|rings| rings.then(|| self.bell.ring())).is_ok()
    }

    #[inline(always)]
    fn is_open(&mut self) -> bool {
        self.has_peer && self.latch.count().load(SeqCst) == 0 && self.outbox.has_room(self.end.outgoing())
    }

    /// Returns whether the pipe takes the send after all.
    #[cold]
    fn awaits_turn(&mut self) -> bool {
        if !self.is_in_use() {
            return false;
        }
        let patience = self.pacing.patience(self.outbox.count(), self.latch.count().load(SeqCst) != 0);
        if !patience.is_zero() {
            let start = now();
            while !self.is_open() && now().since(start) < patience {
                // Each look takes a line from the reader's cache.
                (0..16).for_each(|_| std::hint::spin_loop());
            }
            self.pacing.spend(now().since(start));
        }
        self.is_open()
    }

    /// Whether the peer takes datagrams from it.
    fn is_in_use(&mut self) -> bool {
        let head = self.end.incoming().head();
        self.has_peer() && head.has_started() && !head.is_closed()
    }

    /// Precedes a send by the kernel. Another CPU may be the one to deliver that, so the filter's count could come too late
    /// for the next send.
    pub(crate) fn close_latch(&mut self) {
        self.is_in_use().then(|| self.latch.count().fetch_add(1, SeqCst));
    }

    /// Follows a ring of the bell, and asks for the next.
    pub(crate) fn answer_bell(&self) {
        (!self.bell.silence()).then(|| self.close());
        self.end.incoming().await_bytes();
    }

    /// Has both ends send by the kernel from now on.
    pub(crate) fn close(&self) {
        _ = [self.end.incoming(), self.end.outgoing()].map(|way| way.close());
    }

    #[inline(always)]
    fn next(&self, head: Head) -> Option<Header> {
        self.inbox.next(self.end.incoming(), head)
    }

    #[inline(always)]
    fn take(&mut self, header: &Header, buffer: &mut [u8]) -> Marks {
        self.inbox.take(self.end.incoming(), header, buffer);
        Marks { traffic_class: header.class, interface: self.interface, ..Marks::default() }
    }
}

/// A socket's pipes.
pub(crate) struct PipedUdp {
    latch: Arc<OwnLatch>,
    pub(crate) peers: Recent<SocketAddr, PeerPipe>,
    serial: u16,
    /// The room that its writers were last told of.
    shown: usize,
    /// Those that have datagrams, by index.
    active: Vec<usize>,
    payload: Vec<u8>,
    share: PipeShare,
}

impl PipedUdp {
    pub(crate) fn new(latch: Arc<OwnLatch>) -> Self {
        let (peers, serial, shown, active, share) = Default::default();
        Self { latch, peers, serial, shown, active, share, payload: Vec::with_capacity(u16::MAX.into()) }
    }

    /// The serial of the next pipe.
    pub(crate) fn next_serial(&mut self) -> u16 {
        while self.peers.values().any(|pipe| pipe.serial == self.serial) {
            self.serial = self.serial.wrapping_add(1);
        }
        self.serial
    }

    /// Takes on a pipe to the peer that has `latch`, who may write to it once it has been [told of room](Self::show_room).
    pub(crate) fn add(
        &mut self,
        (mut end, bell): (End, PipeBell),
        latch: Latch,
        (flow, interface, reads): (Flow, u32, bool),
    ) {
        end.latch = Some(self.latch.clone());
        reads.then(|| end.outgoing().begin(0));
        end.join();
        let (end, serial, used) = (Arc::new(end), self.next_serial(), (now(), 0));
        let (outbox, inbox, heads, has_peer, pacing) = Default::default();
        let pipe =
            PeerPipe { flow, end, bell, serial, used, interface, reads, latch, outbox, inbox, heads, has_peer, pacing };
        self.peers.insert(flow.remote(), pipe);
        self.active.reserve(self.peers.len());
    }

    /// See [`PipeShare::judge`].
    pub(crate) fn judge(&mut self, piped: u64) -> Option<Reason> {
        self.share.judge(piped, || !self.peers.values_mut().all(PeerPipe::has_peer))
    }

    pub(crate) fn are_closed(&self) -> bool {
        self.peers.values().all(|pipe| pipe.end.outgoing().head().is_closed())
    }

    /// Whether a pipe or the latch has news. It starts to load the next datagram too.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        self.peers.values().any(|pipe| {
            pipe.end.incoming().prefetch(pipe.inbox.tail());
            pipe.end.has_news()
        })
    }

    /// See [`OwnLatch::take_news`].
    #[inline]
    pub(crate) fn take_kernel_news(&self) -> bool {
        self.latch.take_news()
    }

    /// Takes the next datagram of a sole peer, if it fits. The socket's buffer has this much `room`.
    #[inline(always)]
    pub(crate) fn receive_alone(&mut self, buffer: &mut [u8], room: usize) -> Option<(usize, Flow, Marks)> {
        let is_alone = self.peers.len() == 1;
        let (_, pipe) = self.peers.first_mut().filter(|(_, pipe)| is_alone && pipe.reads)?;
        let head = pipe.end.incoming().head();
        let header = pipe.next(head).filter(|header| header.len <= buffer.len())?;
        let marks = pipe.take(&header, buffer);
        pipe.inbox.show(pipe.end.incoming(), room);
        (pipe.inbox.tail() == head.position()).then(|| pipe.end.seen.store(head.0, Relaxed));
        Some((header.len, pipe.flow, marks))
    }

    /// Gives `take` all that the pipes hold, in the order of sending. [`Self::show_room`] must follow.
    ///
    /// Whatever was sent before a datagram of the first look is seen by the second.
    pub(crate) fn collect(&mut self, mut take: impl FnMut(&Flow, &[u8], Marks)) {
        self.peers.values_mut().for_each(|pipe| pipe.heads[0] = pipe.end.incoming().head());
        self.active.clear();
        let is_alone = self.peers.len() == 1;
        for (index, pipe) in self.peers.values_mut().enumerate() {
            pipe.heads[1] = if is_alone { pipe.heads[0] } else { pipe.end.incoming().head() };
            pipe.end.seen.store(pipe.heads[0].0, Relaxed);
            (pipe.reads && pipe.heads[1].position() != pipe.inbox.tail()).then(|| self.active.push(index));
        }
        loop {
            let (mut first, mut is_owed) = (None::<(usize, Header)>, false);
            for (index, pipe) in self.active.iter().map(|index| (*index, &self.peers[*index])) {
                let Some(header) = pipe.next(pipe.heads[1]) else { continue };
                is_owed |= pipe.inbox.tail() < pipe.heads[0].position();
                first = first.filter(|(_, first)| !header.precedes(first)).or(Some((index, header)));
            }
            let Some((index, header)) = first.filter(|_| is_owed) else { return };
            self.payload.resize(self.payload.len().max(header.len), 0);
            let (pipe, payload) = (&mut self.peers[index], &mut self.payload[..header.len]);
            let marks = pipe.take(&header, payload);
            take(&pipe.flow, payload, marks);
        }
    }

    #[inline]
    pub(crate) fn has_much_more_room(&self, room: usize) -> bool {
        room >= self.shown + ROOM_STEP
    }

    /// Tells the writers how much `room` the socket's buffer has.
    pub(crate) fn show_room(&mut self, room: usize) {
        self.shown = room;
        let heard = self.peers.values().filter(|pipe| pipe.reads);
        heard.for_each(|pipe| pipe.inbox.show(pipe.end.incoming(), room));
    }
}
