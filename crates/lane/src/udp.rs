//! A UDP socket in a lane: its steered peers, its queue, and its order with what the kernel still delivers.
//!
//! When the ingress program passes one of the socket's datagrams to the kernel, it closes the socket's latch, and passes
//! and counts all that follow. What is in the ring is then older than what the kernel has. The latch is opened
//! again once the ring is read and the kernel has given up as many datagrams as were counted.
//!
//! A *member* also gets copies of its groups' datagrams. Its latch counts all that the kernel gives it. So does that of a
//! socket whose peers write to pipes, and those count what they send by the kernel as the ingress program would.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_flow::note::Note;
use sidelane_flow::port::{Frame, Latches};
use sidelane_flow::{Counters, Flow, Options, Path, Reason, Time};
use sidelane_stack::{Checksums, Datagrams, Expected};

use crate::driver::{Socket, ready};
use crate::queue::{Marks, Queue};
use crate::recent::Recent;

/// How long the latch waits for datagrams that were counted and that the kernel may have dropped.
const PATIENCE: Duration = Duration::from_millis(2);

/// From this many counted datagrams on, reading them is worth a system call to learn that they were not dropped.
const BACKLOG: u32 = 32;

/// A member that gets datagrams of groups from the kernel learns the destination of one in this many.
const BLIND_READS: u8 = 16;

/// One steered flow of the socket.
pub struct Peer {
    /// The flow.
    pub flow: Flow,
    /// Its way out.
    pub path: Path,
    /// Present once the kernel has sent to this peer, so that the firewall has had its say.
    pub headers: Option<Datagrams>,
    /// Whether its arriving datagrams are steered.
    pub inbound: bool,
    /// Whether the kernel has yet to deliver a datagram that is known to be of this very flow.
    pub is_unconfirmed: bool,
    /// A group's own, in place of the socket's.
    pub hop_limit: Option<u8>,
    /// For a group that loops back: the host's count of changes at which it was known to have no member.
    pub guard: Option<u32>,
    /// When it last carried a datagram. That is kept up only among several flows.
    pub last_used: Time,
}

/// The frames that are like the last.
pub(crate) struct Alike {
    pub flow: Flow,
    headers: Expected,
    /// For a group's, the interface and the latch in their notes.
    copy: Option<(u32, u32)>,
}

impl Alike {
    #[inline(always)]
    pub(crate) fn payload<'a>(&self, frame: Frame<'a>) -> Option<&'a [u8]> {
        let is_ours = |copy| Note::of(frame.bytes).is_some_and(|note| (note.interface, note.latch) == copy);
        self.headers.datagram(frame.bytes, frame.is_verified).filter(|_| self.copy.is_none_or(is_ours))
    }
}

/// A UDP socket.
pub struct Udp {
    /// Its address, if all datagrams to that are steered, from whichever peer.
    port: Option<SocketAddr>,
    /// Its latch, while it has peers or is a member.
    pub latch: Option<u32>,
    /// The same if its peers write to pipes.
    own_latch: Option<Arc<dyn AsRef<AtomicU32> + Send + Sync>>,
    /// Keeps the latch closed while a further peer is steered. Until then its datagrams go to the kernel uncounted.
    pub is_steering: bool,
    /// Since when a member has kept it closed, because another process may be reading the socket.
    pub paused_since: Option<Time>,
    /// Whether the options have changed meanwhile, so that those which come with that peer may be out of date.
    pub has_newer_options: bool,
    /// Why flows last left it. Once none remains, the socket follows for that reason.
    pub parting: Option<Reason>,
    /// The peer of a send that names none.
    pub connected: Option<SocketAddr>,
    /// Its unicast flows, and those that it sends to groups.
    pub peers: Recent<SocketAddr, Peer>,
    is_member: bool,
    /// How many more of the kernel's datagrams a member reads without learning their destination.
    blind_reads: u8,
    /// `UDP_SEGMENT`, or zero.
    pub segment_size: u16,
    /// `SO_RXQ_OVFL`.
    tells_drops: bool,
    /// What to add to the kernel's count of drops, for what happened before this stay in a lane or this membership.
    pub drop_offset: u32,
    /// What has come by the rings and is unread.
    pub queue: Queue,
    /// The flow of the last datagram, for as long as it is steered.
    pub(crate) expected: Option<Alike>,
    /// Those of the last datagram, if the socket wants to know.
    pub(crate) latest: Marks,
    /// Whether any peer [is unconfirmed](Peer::is_unconfirmed).
    pub has_unconfirmed: bool,
    /// Whether the kernel has sent for this socket since the lane did, and may still hold those datagrams.
    pub kernel_has_sent: bool,
    /// The datagrams that it has carried since the last settling, by the rings or by the kernel.
    pub transfers: u32,
    /// What it has carried by the rings.
    pub counters: Counters,
    /// Whether the kernel had a datagram when it was last asked.
    pub kernel_readable: bool,
    /// Set when a peer is let go: what the queue has of it is older than what the kernel gets.
    queue_first: bool,
    /// The steered peers' datagrams that were read from the kernel since the latch closed.
    accounted: u32,
    /// Those of other peers that were read while one was being steered. The latch may have counted them.
    in_doubt: u32,
    /// The kernel's [losses](Udp::kernel_losses) when the latch was last open.
    drops: u32,
    /// How many more datagrams may be read from the kernel without asking it whether it has another.
    assured: u32,
    /// Since when the kernel has had fewer datagrams than the latch counts.
    short_since: Time,
    /// Set when the latch opens: one of its datagrams may have been on its way to the kernel's queue.
    straggler: bool,
}

impl Udp {
    /// A promoted socket, as yet without flows.
    pub fn new(socket: &impl Socket, connected: Option<SocketAddr>, options: &Options) -> Self {
        Self {
            port: None,
            latch: None,
            own_latch: None,
            is_steering: false,
            paused_since: None,
            has_newer_options: false,
            parting: None,
            connected,
            peers: Recent::default(),
            is_member: false,
            blind_reads: 0,
            segment_size: options.segment_size,
            tells_drops: options.tells_drops,
            drop_offset: 0,
            queue: Queue::new(options.receive_buffer as usize),
            expected: None,
            latest: Marks::default(),
            has_unconfirmed: false,
            kernel_has_sent: true,
            transfers: 0,
            counters: Counters::default(),
            kernel_readable: false,
            queue_first: false,
            accounted: 0,
            in_doubt: 0,
            drops: socket.kernel_drops(),
            assured: 0,
            short_since: Time::NEVER,
            straggler: false,
        }
    }

    /// A socket to which all datagrams for `local` are steered, under a latch that is open. It has no way back to the
    /// kernel, and its peers are only those that it sends to. One for a group has no latch until it is a member.
    pub fn on_port(socket: &impl Socket, local: SocketAddr, latch: Option<u32>, options: &Options) -> Self {
        Self { port: Some(local), latch, kernel_has_sent: false, ..Self::new(socket, None, options) }
    }

    /// The address that was given to [`Self::on_port`].
    #[inline]
    pub fn port(&self) -> Option<SocketAddr> {
        self.port
    }

    /// A dual-stack socket has separate options for each kind of peer.
    pub fn set_options(&mut self, ipv4: &Options, ipv6: &Options) {
        self.has_newer_options |= self.is_steering;
        self.queue.set_limit(ipv4.receive_buffer as usize);
        (self.segment_size, self.tells_drops) = (ipv4.segment_size, ipv4.tells_drops);
        for peer in self.peers.values_mut().filter(|peer| peer.headers.is_some()) {
            let options = if peer.flow.remote().is_ipv4() { ipv4 } else { ipv6 };
            let options = Options { hop_limit: peer.hop_limit.unwrap_or(options.hop_limit), ..*options };
            peer.headers = Some(Datagrams::new(peer.flow, &peer.path, &options));
        }
    }

    /// Notes the latch of a flow that is being taken on.
    pub fn set_latch(&mut self, latch: u32) {
        if self.latch.replace(latch).is_none() {
            // A new latch is closed with a count of one.
            (self.accounted, self.short_since) = (1, Time::NEVER);
        }
    }

    /// The same for the first flow that has a pipe.
    pub fn set_own_latch(&mut self, latch: Arc<dyn AsRef<AtomicU32> + Send + Sync>) {
        (*latch).as_ref().store(1, SeqCst);
        (self.own_latch, self.accounted, self.short_since) = (Some(latch), 1, Time::NEVER);
    }

    /// Takes on a peer, or changes what is known of it.
    pub fn admit(&mut self, peer: Peer) {
        let is_unconfirmed = peer.is_unconfirmed;
        let was_unconfirmed = self.peers.insert(peer.flow.remote(), peer).is_some_and(|old| old.is_unconfirmed);
        self.has_unconfirmed |= is_unconfirmed;
        if was_unconfirmed {
            self.has_unconfirmed = self.peers.values().any(|peer| peer.is_unconfirmed);
        }
    }

    /// Forgets a flow that is no longer steered.
    pub fn dismiss(&mut self, flow: &Flow) {
        self.peers.swap_remove(&flow.remote());
        self.forget_way();
    }

    fn forget_way(&mut self) {
        self.expected = None;
        self.read_queue_first();
        if !self.is_steered() {
            (self.latch, self.own_latch) = (None, None);
        }
    }

    pub(crate) fn join(&mut self, latch: u32) {
        self.set_latch(latch);
        self.is_member = true;
    }

    /// Notes that any of the datagrams which the latch has counted so far may have been read without [`Self::account`].
    pub fn doubt_latch(&mut self, watch: &impl Latches) {
        self.in_doubt = self.latch(watch).map_or(0, |latch| latch.load(SeqCst));
    }

    /// Returns the latch that it was a member with.
    pub(crate) fn leave(&mut self, watch: &impl Latches) -> Option<u32> {
        let (latch, filtered) = (self.latch.filter(|_| self.is_member)?, self.filtered(watch));
        (self.drops, self.drop_offset) = (self.drops.wrapping_add(filtered), self.drop_offset.wrapping_sub(filtered));
        (self.is_member, self.paused_since) = (false, None);
        self.forget_way();
        Some(latch)
    }

    /// Whether it gets copies of its groups' datagrams.
    #[inline]
    pub fn is_member(&self) -> bool {
        self.is_member
    }

    /// Whether the lane carries anything for it.
    pub fn is_steered(&self) -> bool {
        self.is_member || !self.peers.is_empty()
    }

    fn filtered(&self, watch: &impl Latches) -> u32 {
        self.latch.filter(|_| self.is_member).map_or(0, |latch| watch.filtered(latch))
    }

    /// The kernel's count of drops, without the datagrams that this member had copies of.
    pub fn kernel_losses(&self, socket: &impl Socket, watch: &impl Latches) -> u32 {
        // The filter counts first, so this may fall short for a moment.
        let losses = socket.kernel_drops().wrapping_sub(self.filtered(watch));
        if losses.wrapping_sub(self.drops).cast_signed() < 0 { self.drops } else { losses }
    }

    /// The count of drops that the socket would have without a lane, when the kernel has had so many `losses`.
    #[inline]
    pub fn drop_count(&self, losses: u32) -> u32 {
        losses.wrapping_add(self.drop_offset).wrapping_add(self.counters.drops as u32)
    }

    /// The same, for the count that the kernel gives with one of its datagrams.
    pub fn amend_drops(&self, count: u32, watch: &impl Latches) -> u32 {
        self.drop_count(count.wrapping_sub(self.filtered(watch)))
    }

    /// Those of the last datagram.
    #[inline(always)]
    pub fn marks(&self) -> Marks {
        Marks { drops: self.drop_count(self.drops), ..self.latest }
    }

    /// Notes that what is in the queue is older than all that the kernel gets from now on.
    pub fn read_queue_first(&mut self) {
        self.queue_first = true;
    }

    #[inline(always)]
    fn latch<'a>(&'a self, watch: &'a impl Latches) -> Option<&'a AtomicU32> {
        match self.latch {
            Some(index) => watch.latch(index),
            None => self.own_latch.as_deref().map(AsRef::as_ref),
        }
    }

    /// Its flows.
    pub fn flows(&self) -> impl Iterator<Item = Flow> {
        self.last_uses().map(|(flow, _)| flow)
    }

    /// Its flows, and when each last carried a datagram.
    pub fn last_uses(&self) -> impl Iterator<Item = (Flow, Time)> {
        self.peers.values().map(|peer| (peer.flow, peer.last_used))
    }

    fn note_use(&mut self, flow: &Flow, now: Time) {
        if let Some(peer) = self.peers.find(flow.remote()).filter(|peer| peer.flow == *flow) {
            peer.last_used = now;
        }
    }

    /// Counts a datagram of `flow` that has arrived.
    #[inline(always)]
    pub fn count_in(&mut self, flow: &Flow, len: usize, now: Time) {
        self.transfers = self.transfers.wrapping_add(1);
        self.counters.packets_in += 1;
        self.counters.bytes_in += len as u64;
        // Neither a sole flow nor a peer of a port ever expires, which saves this lookup.
        if self.peers.len() > usize::from(!self.is_member) && self.port.is_none() {
            self.note_use(flow, now);
        }
    }

    /// Counts so many datagrams that were sent, with `len` bytes in all.
    #[inline(always)]
    pub fn count_out(&mut self, count: u32, len: usize) {
        self.transfers = self.transfers.wrapping_add(count);
        self.counters.packets_out += u64::from(count);
        self.counters.bytes_out += len as u64;
    }

    /// Whether the kernel is known to hold nothing that is older than the lane's next datagram.
    #[inline(always)]
    pub(crate) fn is_lanes_turn(&self) -> bool {
        !(self.straggler || self.kernel_readable)
    }

    /// Whether the next datagram to read is the one in the next frame.
    #[inline(always)]
    pub fn is_rings_turn(&self) -> bool {
        self.queue.is_empty() && self.is_lanes_turn()
    }

    /// Expects more frames of `flow`, with this note if they are a group's.
    #[inline]
    pub(crate) fn expect(&mut self, flow: &Flow, note: Option<Note>, checksums: Checksums) {
        let copy = note.map(|note| (note.interface, note.latch));
        self.latest.interface = copy.map_or(0, |(interface, _)| interface);
        if self.expected.as_ref().is_none_or(|last| (last.flow, last.copy) != (*flow, copy)) {
            self.expected = Some(Alike { flow: *flow, headers: Expected::new(flow, checksums), copy });
        }
    }

    /// The payload of `frame`, if that is a plain one of `flow` and was expected.
    #[inline(always)]
    pub(crate) fn recognise<'a>(&self, flow: &Flow, frame: Frame<'a>) -> Option<&'a [u8]> {
        self.expected.as_ref().filter(|last| last.flow == *flow)?.payload(frame)
    }

    /// Returns the length of the payload if it went to `buffer`.
    #[inline]
    pub(crate) fn input(
        &mut self,
        socket: &impl Socket,
        watch: &impl Latches,
        flow: &Flow,
        payload: &[u8],
        buffer: Option<&mut [u8]>,
        now: Time,
    ) -> Option<usize> {
        self.count_in(flow, payload.len(), now);
        if let Some(buffer) = buffer.and_then(|buffer| buffer.get_mut(..payload.len()))
            && self.is_rings_turn()
        {
            buffer.copy_from_slice(payload);
            return Some(payload.len());
        }
        // Behind a closed latch at most a ringful is left to come, and the kernel already holds later ones.
        if self.queue.room() > 0 || self.is_latched(watch) {
            self.queue.push(flow, payload, self.marks());
            self.show(socket, ready::IN);
        } else {
            self.counters.drops += 1;
        }
        None
    }

    /// Queues a datagram that has come through a pipe. Its writer turns to the kernel when there is no room.
    #[inline]
    pub fn input_piped(&mut self, socket: &impl Socket, flow: &Flow, payload: &[u8], marks: Marks, now: Time) {
        self.count_in(flow, payload.len(), now);
        if self.queue.is_overrun(self.peers.len()) {
            self.counters.drops += 1;
        } else {
            self.queue.push(flow, payload, Marks { drops: self.marks().drops, ..marks });
            self.show(socket, ready::IN);
        }
    }

    /// The prepared headers for a datagram, if it may go through the lane.
    #[inline(always)]
    pub fn headers(
        &mut self,
        socket: &impl Socket,
        watch: &impl Latches,
        to: SocketAddr,
        len: usize,
        now: Time,
    ) -> Option<(&Flow, &mut Datagrams)> {
        // Our frames skip the queueing discipline, so they must not set out while the kernel's are in it.
        if self.kernel_has_sent && self.own_latch.is_none() && socket.is_kernel_sending() {
            return None;
        }
        self.kernel_has_sent = false;
        let peer = self.peers.find(to)?;
        peer.last_used = now;
        peer.headers.take_if(|_| peer.guard.is_some_and(|guard| guard != watch.changes()));
        let headers = peer.headers.as_mut()?;
        (len <= headers.max_payload()).then_some((&peer.flow, headers))
    }

    /// Whether the way to a group has just been closed, since this host may have joined that.
    pub fn take_outdated(&mut self, to: SocketAddr) -> bool {
        self.peers.find(to).is_some_and(|peer| peer.headers.is_none() && peer.guard.take().is_some())
    }

    /// Whether the socket's datagrams go to the kernel just now.
    #[inline]
    pub fn is_latched(&self, watch: &impl Latches) -> bool {
        self.latch(watch).is_some_and(|latch| latch.load(SeqCst) != 0)
    }

    /// Sends the socket's datagrams to the kernel until those that it already has are read.
    pub fn close_latch(&mut self, watch: &impl Latches) {
        if let Some(latch) = self.latch(watch) {
            latch.fetch_add(1, SeqCst);
            self.accounted = self.accounted.wrapping_add(1);
        }
    }

    /// Whether the kernel's datagram is the next to read, if it has one. The rings must have been driven since
    /// the kernel was last asked.
    pub fn is_kernels_turn(&self, watch: &impl Latches) -> bool {
        self.kernel_readable && (self.queue.is_empty() || !(self.queue_first || self.is_latched(watch)))
    }

    /// Whether the kernel must be asked before the queue is read.
    #[inline]
    pub fn take_straggler(&mut self) -> bool {
        !self.queue.is_empty() && std::mem::take(&mut self.straggler)
    }

    /// Whether the next read from the kernel should learn its datagram's destination.
    pub fn wants_destination(&self) -> bool {
        self.has_unconfirmed || (self.is_member && self.blind_reads == 0)
    }

    /// Notes that `count` datagrams from `remote` were read from the kernel as one, and where they were sent `to` if that
    /// is known.
    pub fn account(&mut self, remote: SocketAddr, to: Option<IpAddr>, count: u32, watch: &impl Latches) {
        let is_unicast = to.map_or(!self.is_member, |to| !to.is_multicast());
        self.blind_reads =
            if to.is_none() { self.blind_reads.saturating_sub(1) } else { BLIND_READS * u8::from(!is_unicast) };
        let is_steered =
            is_unicast && (self.port.is_some() || self.peers.get(&remote).is_some_and(|peer| peer.inbound));
        // The ingress program has counted those of a steered peer, and a member's filter all.
        let times = u32::from(is_steered) + u32::from(self.is_member || self.own_latch.is_some());
        if times > 0 && self.is_latched(watch) {
            self.accounted = self.accounted.wrapping_add(times * count);
        } else if self.is_steering {
            self.in_doubt = self.in_doubt.saturating_add(count);
        }
    }

    /// Follows a read from the kernel. Returns whether it surely has another datagram, which spares the reader of a
    /// backlog every second system call: with those, it would fall behind a sender that a plain reader keeps up with.
    pub fn is_assured_of_more(&mut self, socket: &impl Socket, watch: &impl Latches) -> bool {
        let counted = self.latch(watch).map_or(0, |latch| latch.load(SeqCst));
        let backlog = counted.saturating_sub(self.accounted).saturating_sub(self.in_doubt);
        if self.assured == 0 && backlog >= BACKLOG {
            // Each may have been counted twice, and some may be on their way still.
            self.assured = backlog
                .saturating_sub(2u32.saturating_mul(self.kernel_losses(socket, watch).wrapping_sub(self.drops)))
                / 3;
        }
        self.assured.checked_sub(1).map(|left| self.assured = left).is_some()
    }

    /// Looks at the kernel's socket, and opens the latch if it can. `is_news` says that something has just come.
    pub(crate) fn ask_kernel(
        &mut self,
        socket: &impl Socket,
        watch: &impl Latches,
        now: Time,
        is_news: bool,
    ) -> Result<(), Reason> {
        let counted = self.latch(watch).map_or(0, |latch| latch.load(SeqCst));
        self.queue_first &= !self.queue.is_empty();
        let events = socket.kernel_readiness();
        let was_readable = std::mem::replace(&mut self.kernel_readable, events & ready::IN != 0);
        self.assured = 0;
        if counted == 0 && self.tells_drops && was_readable && !self.kernel_readable {
            self.drops = self.kernel_losses(socket, watch);
        }
        let is_held = self.is_steering || self.paused_since.is_some();
        if counted != 0 && !is_held && !self.kernel_readable && self.queue.is_empty() && !watch.has_backlog() {
            self.short_since = self.short_since.min(now);
            if (self.accounted >= counted || now >= self.short_since + PATIENCE)
                && self.latch(watch).is_some_and(|latch| latch.compare_exchange(counted, 0, SeqCst, SeqCst).is_ok())
            {
                // A filter counts those too that the kernel then drops.
                if self.own_latch.is_none() || self.accounted != counted {
                    self.drops = self.kernel_losses(socket, watch);
                }
                (self.accounted, self.in_doubt, self.short_since, self.straggler) = (0, 0, Time::NEVER, true);
            }
        }
        self.show(socket, u32::from(is_news && self.kernel_readable) * ready::IN);
        if events & ready::ALWAYS != 0 { Err(Reason::IcmpError) } else { Ok(()) }
    }

    /// Brings the socket's readiness up to date. `happened` has the events that are news even if they held before.
    #[inline]
    pub fn show(&self, socket: &impl Socket, happened: u32) {
        let readable = self.kernel_readable || !self.queue.is_empty();
        socket.publish(ready::OUT | ready::OUT_BAND | (u32::from(readable) * ready::IN), happened);
    }
}
