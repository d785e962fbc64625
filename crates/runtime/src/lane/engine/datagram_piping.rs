//! What an engine does for the pipes of its UDP sockets.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix::io::Errno;
use sidelane_flow::{Counters, Flow, Time};
use sidelane_lane::express::{Miss, Spin};
use sidelane_lane::{Marks, SlotKey, ready};
use sidelane_ring::pipe::Latch;

use super::piping::{BELL, LONELY, SERIAL_SHIFT, spin_for};
use super::{Engine, Slot};
use crate::lane::pipes::{End, OwnLatch, PeerPipe, PipeBell, PipedUdp};

impl Engine {
    /// Gives the socket at `key` a pipe for a flow, whose local address is an interface's, and which it may read or not.
    /// The latches are its own and its peer's.
    pub(crate) fn add_datagram_pipe(
        &mut self,
        key: SlotKey,
        (end, bell): (End, PipeBell),
        [own, peers]: [Latch; 2],
        way: (Flow, u32, bool),
    ) -> Result<(), Errno> {
        let (serial, now) = (self.pipes.of_udp(key).map_or(0, PipedUdp::next_serial), self.core.now);
        self.bells().add(bell.number(), ready::IN, key | BELL | usize::from(serial) << SERIAL_SHIFT, now)?;
        let udp = self.core.slots[key].kind.udp();
        self.pipes.edit(key, |_, pipes| {
            let pipes = pipes.get_or_insert_with(|| {
                let latch = Arc::new(OwnLatch::new(own));
                udp.set_own_latch(latch.clone());
                Box::new(PipedUdp::new(latch))
            });
            pipes.add((end, bell), peers, way);
            pipes.show_room(udp.queue.room());
        });
        Ok(())
    }

    /// Ends the pipes of these flows, if they have any. The socket's queue then has all that came through them. Returns
    /// whether that was its last.
    pub(crate) fn remove_datagram_pipes(&mut self, key: SlotKey, flows: &[Flow], now: Time) -> bool {
        let Some(pipes) = self.pipes.of_udp(key) else { return false };
        flows.iter().filter_map(|flow| pipes.peers.get(&flow.remote())).for_each(|pipe| pipe.close());
        self.collect_datagrams(key, now);
        let (gone, was_last) = self.pipes.edit(key, |_, pipes| {
            let gone =
                Vec::from_iter(flows.iter().filter_map(|flow| pipes.as_mut()?.peers.swap_remove(&flow.remote())));
            (gone, pipes.take_if(|pipes| pipes.peers.is_empty()).is_some())
        });
        gone.iter().for_each(|pipe| self.bells().remove(pipe.bell.number()));
        was_last
    }

    /// The flows of the socket at `key` whose pipes have been of no use for a while.
    pub(crate) fn lonely_flows(&mut self, key: SlotKey, now: Time) -> Vec<Flow> {
        let pipes = self.pipes.of_udp(key).into_iter().flat_map(|pipes| pipes.peers.values_mut());
        pipes.filter_map(|pipe| (pipe.useless_for(now) > LONELY).then_some(pipe.flow)).collect()
    }

    /// Queues all that the pipes of the socket at `key` hold, if it has any.
    pub(super) fn collect_datagrams(&mut self, key: SlotKey, now: Time) {
        let Some(pipes) = self.pipes.of_udp(key) else { return };
        let has_kernel_news = pipes.take_kernel_news();
        let Slot { socket, kind, .. } = &mut self.core.slots[key];
        let udp = kind.udp();
        pipes.collect(|flow, payload, marks| udp.input_piped(socket, flow, payload, marks, now));
        pipes.show_room(udp.queue.room());
        self.core.touch(key);
        // The datagram is counted before it is there.
        if has_kernel_news && !self.note_delivery(key, now) {
            self.side.hasten(now);
        }
    }

    /// Follows a read from the kernel's half of the socket at `key`.
    pub(crate) fn judge_pipes(&mut self, key: SlotKey) {
        let Counters { packets_in, packets_out, .. } = self.core.slots[key].counters();
        if let Some(reason) = self.pipes.of_udp(key).and_then(|pipes| pipes.judge(packets_in + packets_out)) {
            self.evict(key, reason);
        }
    }

    /// Follows a read from the queue of the socket at `key`, for which the writers of its pipes may be waiting.
    #[inline(always)]
    pub(crate) fn show_more_room(&mut self, key: SlotKey) {
        if let Some(pipes) = self.pipes.of_udp(key) {
            let queue = &self.core.slots[key].kind.udp().queue;
            (queue.is_empty() || pipes.has_much_more_room(queue.room())).then(|| pipes.show_room(queue.room()));
        }
    }

    /// As [`express::receive`](sidelane_lane::express::receive).
    #[inline(never)]
    pub(crate) fn receive_piped_at_once(
        &mut self,
        key: SlotKey,
        buffer: &mut [u8],
        spin: Spin<impl Fn() -> bool>,
    ) -> Result<(usize, Flow, Marks), Miss> {
        let own = self.core.slots[key].kind.udp().peers.len();
        let (nothing, now, udp) = (self.miss_beside(own), self.core.now, self.core.slots[key].kind.udp());
        let pipes = self.pipes.of_udp(key).filter(|_| udp.is_rings_turn()).ok_or(Miss::Unusual)?;
        spin_for(&spin, || pipes.has_news()).then_some(()).ok_or(nothing)?;
        let Some((len, flow, marks)) = pipes.receive_alone(buffer, udp.queue.room()) else {
            self.collect_datagrams(key, now);
            return self.receive_waiting(key, buffer).ok_or(Miss::Other);
        };
        udp.count_in(&flow, len, now);
        let drops = udp.marks().drops;
        self.core.touch(key);
        Ok((len, flow, Marks { drops, ..marks }))
    }

    /// Sends `count` datagrams of `len` bytes in all, each as its parts and its length, if their flow `is_wanted` and the pipe
    /// takes them. They may ask for a traffic `class`.
    #[inline(always)]
    pub(crate) fn send_piped<'a>(
        &mut self,
        key: SlotKey,
        (to, class, is_wanted): (SocketAddr, Option<u8>, impl FnOnce(&Flow, u32) -> bool),
        (count, len): (u32, usize),
        datagrams: impl IntoIterator<Item = (impl AsRef<[IoSlice<'a>]>, usize)> + Clone,
    ) -> bool {
        let (core, pipe) = (&mut self.core, self.pipes.of_udp(key).and_then(|pipes| pipes.peers.find(to)));
        let Slot { socket, kind, .. } = &mut core.slots[key];
        let udp = kind.udp();
        let class = udp.headers(socket, &core.watch, to, len, core.now).and_then(|(_, headers)| headers.class(class));
        let Some((pipe, class)) = pipe.filter(|pipe| is_wanted(&pipe.flow, pipe.interface)).zip(class) else {
            return false;
        };
        if !pipe.send(class, datagrams.clone()) {
            return false;
        }
        udp.count_out(count, len);
        core.wire.follow_capture(self.index, core.now);
        datagrams.into_iter().for_each(|(parts, _)| core.wire.capture_datagram(&pipe.flow, class, parts.as_ref()));
        core.touch(key);
        true
    }

    /// Precedes a send by the kernel `to` a peer of the socket at `key`, or to any.
    pub(crate) fn close_peers_latches(&mut self, key: SlotKey, to: Option<SocketAddr>) {
        let Some(pipes) = self.pipes.of_udp(key) else { return };
        match to {
            Some(to) => pipes.peers.find(to).into_iter().for_each(PeerPipe::close_latch),
            None => pipes.peers.values_mut().for_each(PeerPipe::close_latch),
        }
    }

    /// As [`express::send`](sidelane_lane::express::send), with all that must follow.
    #[inline(never)]
    pub(crate) fn send_piped_at_once(&mut self, key: SlotKey, bytes: &[u8], to: Option<SocketAddr>) -> bool {
        let (udp, len) = (self.core.slots[key].kind.udp(), bytes.len());
        let to = to.or(udp.connected).filter(|_| udp.segment_size == 0 || len <= udp.segment_size.into());
        to.is_some_and(|to| self.send_piped(key, (to, None, |_: &_, _| true), (1, len), [([IoSlice::new(bytes)], len)]))
    }
}
