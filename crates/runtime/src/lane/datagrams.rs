//! A UDP socket in a lane: its steered peers, its queue, and its order with what the kernel still delivers.
//!
//! When the ingress program passes one of the socket's datagrams to the kernel, it closes the socket's latch, and passes
//! and counts all that follow. What is in the ring is then older than what the kernel has. The latch is opened
//! again once the ring is read and the kernel has given up as many datagrams as were counted.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use hashbrown::HashMap;
use sidelane_flow::{Flow, Options, Path, Reason, Time};
use sidelane_linux::socket::drops;
use sidelane_sheet::Counters;
use sidelane_stack::{Datagrams, Expected};

use super::queue::Queue;
use super::{Stamp, Watch};
use crate::os::sys;
use crate::socket::{Party, Socket, ready};
use crate::{Recent, crowd};

/// How long the latch waits for datagrams that were counted and that the kernel may have dropped.
const PATIENCE: Duration = Duration::from_millis(2);

/// From this many counted datagrams on, reading them is worth a system call to learn that they were not dropped.
const BACKLOG: u32 = 32;

/// One steered flow of the socket.
pub(crate) struct Peer {
    pub(crate) flow: Flow,
    pub(crate) path: Path,
    /// Present once the kernel has sent to this peer, so that the firewall has had its say.
    pub(crate) headers: Option<Datagrams>,
    pub(crate) inbound: bool,
    /// Whether the kernel has yet to deliver a datagram that is known to be of this very flow.
    pub(crate) is_unconfirmed: bool,
    /// A group's own, in place of the socket's.
    pub(crate) hop_limit: Option<u8>,
    pub(crate) last_used: Time,
}

/// What one source sends to a group that the socket has joined. Its flow has the group as its local address.
pub(crate) struct Feed {
    /// What `IP_PKTINFO` gives for a reply.
    pub(crate) reply_from: IpAddr,
    pub(crate) last_used: Time,
}

pub(crate) struct Udp {
    pub(crate) fd: RawFd,
    /// The latch of the peers, while there are any.
    pub(crate) latch: Option<u32>,
    pub(crate) connected: Option<SocketAddr>,
    pub(crate) peers: Recent<SocketAddr, Peer>,
    pub(crate) feeds: HashMap<Flow, Feed>,
    pub(crate) queue: Queue,
    /// The flow of the last datagram, for as long as it is steered.
    pub(super) expected: Option<(Flow, Expected)>,
    /// When the last datagram arrived, if the socket wants to know.
    pub(crate) latest: Option<Stamp>,
    /// Whether the kernel has sent for this socket since the lane did, and may still hold those datagrams.
    pub(crate) kernel_has_sent: bool,
    pub(crate) used: bool,
    pub(crate) counters: Counters,
    pub(crate) kernel_readable: bool,
    /// Set when a peer is let go: what the queue has of it is older than what the kernel gets.
    queue_first: bool,
    /// The steered peers' datagrams that were read from the kernel since the latch closed.
    accounted: u32,
    /// The kernel's count of drops when the latch was last open.
    drops: u32,
    /// How many more datagrams may be read from the kernel without asking it whether it has another.
    assured: u32,
    /// Since when the kernel has had fewer datagrams than the latch counts.
    short_since: Time,
    /// Set when the latch opens: one of its datagrams may have been on its way to the kernel's queue.
    straggler: bool,
}

impl Udp {
    pub(crate) fn new(fd: RawFd, connected: Option<SocketAddr>, options: &Options) -> Self {
        let mut udp = Self {
            fd,
            latch: None,
            connected,
            peers: Recent::default(),
            feeds: HashMap::new(),
            queue: Queue::default(),
            expected: None,
            latest: None,
            kernel_has_sent: true,
            used: false,
            counters: Counters::default(),
            kernel_readable: false,
            queue_first: false,
            accounted: 0,
            drops: drops(sys::borrow(fd)),
            assured: 0,
            short_since: Time::NEVER,
            straggler: false,
        };
        udp.queue.resize(options.receive_buffer as usize);
        udp
    }

    /// A dual-stack socket has separate options for each kind of peer.
    pub(crate) fn set_options(&mut self, ipv4: &Options, ipv6: &Options) {
        self.queue.resize(ipv4.receive_buffer as usize);
        for peer in self.peers.values_mut().filter(|peer| peer.headers.is_some()) {
            let options = if peer.flow.remote().is_ipv4() { ipv4 } else { ipv6 };
            let options = Options { hop_limit: peer.hop_limit.unwrap_or(options.hop_limit), ..*options };
            peer.headers = Some(Datagrams::new(peer.flow, &peer.path, &options));
        }
    }

    /// Notes the latch of a flow that is being taken on.
    pub(crate) fn set_latch(&mut self, latch: u32) {
        if self.latch.replace(latch).is_none() {
            // A new latch is closed with a count of one.
            (self.accounted, self.short_since) = (1, Time::NEVER);
        }
    }

    /// Forgets a flow that is no longer steered.
    pub(crate) fn dismiss(&mut self, flow: &Flow) {
        if self.feeds.remove(flow).is_none() {
            self.peers.swap_remove(&flow.remote());
        }
        self.expected = None;
        self.read_queue_first();
        self.latch = self.latch.filter(|_| self.flow_count() > 0);
    }

    /// The local address for a reply to a datagram of `flow`.
    pub(crate) fn reply_from(&self, flow: Flow) -> IpAddr {
        self.feeds.get(&flow).map_or(flow.local().ip(), |feed| feed.reply_from)
    }

    pub(crate) fn read_queue_first(&mut self) {
        self.queue_first = true;
    }

    fn latch<'a>(&self, watch: &'a Watch) -> Option<&'a AtomicU32> {
        watch.latch(self.latch?)
    }

    pub(crate) fn flows(&self) -> impl Iterator<Item = Flow> {
        self.last_uses().map(|(flow, _)| flow)
    }

    pub(crate) fn last_uses(&self) -> impl Iterator<Item = (Flow, Time)> {
        let feeds = self.feeds.iter().map(|(flow, feed)| (*flow, feed.last_used));
        self.peers.values().map(|peer| (peer.flow, peer.last_used)).chain(feeds)
    }

    #[inline]
    pub(crate) fn flow_count(&self) -> usize {
        self.peers.len() + self.feeds.len()
    }

    fn note_use(&mut self, flow: Flow, now: Time) {
        if flow.local().ip().is_multicast() {
            self.feeds.entry(flow).and_modify(|feed| feed.last_used = now);
        } else if let Some(peer) = self.peers.find(flow.remote()) {
            peer.last_used = now;
        }
    }

    /// Counts a datagram of `flow` that has arrived.
    #[inline(always)]
    pub(super) fn count_in(&mut self, flow: &Flow, len: usize, now: Time) {
        self.used = true;
        crowd::count_transfer();
        self.counters.packets_in += 1;
        self.counters.bytes_in += len as u64;
        // A sole flow never expires, which saves this lookup.
        if self.flow_count() > 1 {
            self.note_use(*flow, now);
        }
    }

    #[inline]
    pub(crate) fn count_out(&mut self, len: usize) {
        self.used = true;
        crowd::count_transfer();
        self.counters.packets_out += 1;
        self.counters.bytes_out += len as u64;
    }

    /// Whether the kernel is known to hold nothing that is older than the lane's next datagram.
    #[inline(always)]
    pub(super) fn is_lanes_turn(&self) -> bool {
        !(self.straggler || self.kernel_readable)
    }

    /// Returns the length of the payload if it went to `buffer`.
    #[inline]
    pub(super) fn input(
        &mut self,
        socket: &Socket,
        watch: &Watch,
        flow: &Flow,
        payload: &[u8],
        buffer: Option<&mut [u8]>,
        now: Time,
    ) -> Option<usize> {
        self.count_in(flow, payload.len(), now);
        if let Some(buffer) = buffer.and_then(|buffer| buffer.get_mut(..payload.len()))
            && self.queue.is_empty()
            && self.is_lanes_turn()
        {
            buffer.copy_from_slice(payload);
            return Some(payload.len());
        }
        // Behind a closed latch at most a ringful is left to come, and the kernel already holds later ones.
        if !self.queue.is_full() || self.is_latched(watch) {
            self.queue.push(flow, payload, self.latest);
            self.show(socket, ready::IN);
        } else {
            self.counters.drops += 1;
        }
        None
    }

    /// The prepared headers for a datagram, if it may go through the lane.
    #[inline(always)]
    pub(crate) fn headers(
        &mut self,
        to: SocketAddr,
        parts: &[IoSlice<'_>],
        now: Time,
    ) -> Option<(&Flow, &mut Datagrams)> {
        // Our frames skip the queueing discipline, so they must not set out while the kernel's are in it.
        if self.kernel_has_sent && sys::output_queue(self.fd) > 0 {
            return None;
        }
        self.kernel_has_sent = false;
        let peer = self.peers.find(to)?;
        peer.last_used = now;
        let headers = peer.headers.as_mut()?;
        let len = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        (len <= headers.max_payload()).then_some((&peer.flow, headers))
    }

    #[inline]
    pub(crate) fn is_latched(&self, watch: &Watch) -> bool {
        self.latch(watch).is_some_and(|latch| latch.load(SeqCst) != 0)
    }

    /// Sends the socket's datagrams to the kernel until those that it already has are read.
    pub(crate) fn close_latch(&mut self, watch: &Watch) {
        if let Some(latch) = self.latch(watch) {
            latch.fetch_add(1, SeqCst);
            self.accounted = self.accounted.wrapping_add(1);
        }
    }

    /// Whether the kernel's datagram is the next to read, if it has one. The rings must have been driven since
    /// the kernel was last asked.
    pub(crate) fn is_kernels_turn(&self, watch: &Watch) -> bool {
        self.kernel_readable && (self.queue.is_empty() || !(self.queue_first || self.is_latched(watch)))
    }

    /// Whether the kernel must be asked before the queue is read.
    #[inline]
    pub(crate) fn take_straggler(&mut self) -> bool {
        !self.queue.is_empty() && std::mem::take(&mut self.straggler)
    }

    /// Notes that a datagram was read from the kernel.
    pub(crate) fn account(&mut self, from: Party, watch: &Watch) {
        let is_steered = match (from.group, self.feeds.keys().next()) {
            (None, _) => self.peers.get(&from.remote).is_some_and(|peer| peer.inbound),
            (Some(_), None) => false,
            (Some(group), Some(any)) => {
                self.feeds.contains_key(&Flow::new(any.protocol(), (group, any.local().port()).into(), from.remote))
            }
        };
        if is_steered && self.is_latched(watch) {
            self.accounted = self.accounted.wrapping_add(1);
        }
    }

    /// Follows a read from the kernel. Returns whether it surely has another datagram, which spares the reader of a
    /// backlog every second system call: with those, it would fall behind a sender that a plain reader keeps up with.
    pub(crate) fn is_assured_of_more(&mut self, watch: &Watch) -> bool {
        let backlog = self.latch(watch).map_or(0, |latch| latch.load(SeqCst)).saturating_sub(self.accounted);
        if self.assured == 0 && backlog >= BACKLOG {
            // Some of them may be on their way still.
            self.assured = backlog.saturating_sub(drops(sys::borrow(self.fd)).wrapping_sub(self.drops)) / 2;
        }
        self.assured.checked_sub(1).map(|left| self.assured = left).is_some()
    }

    /// Looks at the kernel's socket, and opens the latch if it can. `is_news` says that something has just come.
    pub(crate) fn ask_kernel(
        &mut self,
        socket: &Socket,
        watch: &Watch,
        now: Time,
        is_news: bool,
    ) -> Result<(), Reason> {
        let latch = self.latch(watch);
        let counted = latch.map_or(0, |latch| latch.load(SeqCst));
        self.queue_first &= !self.queue.is_empty();
        let events = sys::events(self.fd);
        (self.kernel_readable, self.assured) = (events & ready::IN != 0, 0);
        if counted != 0 && !self.kernel_readable && self.queue.is_empty() && !watch.has_backlog() {
            self.short_since = self.short_since.min(now);
            if (self.accounted >= counted || now >= self.short_since + PATIENCE)
                && latch.is_some_and(|latch| latch.compare_exchange(counted, 0, SeqCst, SeqCst).is_ok())
            {
                (self.accounted, self.short_since, self.straggler) = (0, Time::NEVER, true);
                self.drops = drops(sys::borrow(self.fd));
            }
        }
        self.show(socket, u32::from(is_news && self.kernel_readable) * ready::IN);
        if events & ready::ALWAYS != 0 { Err(Reason::IcmpError) } else { Ok(()) }
    }

    #[inline]
    pub(crate) fn show(&self, socket: &Socket, happened: u32) {
        let readable = self.kernel_readable || !self.queue.is_empty();
        socket.publish(ready::OUT | libc::EPOLLWRBAND as u32 | (u32::from(readable) * ready::IN), happened);
    }
}
