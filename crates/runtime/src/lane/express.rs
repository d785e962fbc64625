//! The short way between a frame and a caller's buffer, for the message that a socket is expected to get or send next.
//!
//! Each function here either does all that the general path would, or changes nothing and says so.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;

use sidelane_flow::{Ending, Flow, Time};
use sidelane_ring::Frame;

use super::{Engine, Kind, SlotKey};
use crate::socket::{Direction, ready};

/// Why a read got nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Miss {
    /// The socket and the rings are empty.
    Nothing,
    /// The next frame is not the expected one.
    Other,
    /// Only the general path can tell what the read gives.
    Unusual,
}

/// How long a read may spin: for this many looks at the rings, and only while `goes_on`.
#[derive(Clone, Copy)]
pub(crate) struct Spin<F> {
    pub(crate) looks: u32,
    pub(crate) goes_on: F,
}

impl Engine {
    /// Reads at least `least` bytes of a connection.
    #[inline(always)]
    pub(crate) fn read_at_once(
        &mut self,
        key: SlotKey,
        buffer: &mut [u8],
        least: usize,
        spin: Spin<impl Fn() -> bool>,
    ) -> Result<usize, Miss> {
        let slot = &mut self.slots[key];
        let tcp = slot.kind.tcp();
        // Only a socket that was not writable can have news for other waiters.
        let may_have_news = tcp.wants_room || slot.socket.readiness() & ready::OUT == 0;
        if tcp.connection.unread() > 0 || tcp.connection.ending() != Ending::Open || may_have_news {
            return Err(Miss::Unusual);
        }
        let Some(next) = self.rx.peek(spin.looks, spin.goes_on) else { return Err(Miss::Nothing) };
        let Frame { bytes: frame, is_verified } = next.frame();
        let Some(segment) = tcp.expected.segment(frame, is_verified) else { return Err(Miss::Other) };
        let len = segment.payload.len();
        // The kernel would give all that has arrived.
        let is_enough = len == buffer.len() || (len >= least && next.is_last());
        if !(is_enough && tcp.connection.input_at_once(&segment, buffer, self.now, &mut self.wire)) {
            return Err(Miss::Other);
        }
        self.wire.capture_received(frame);
        next.take();
        tcp.count(Direction::Receive, len);
        slot.touch(key, &mut self.dirty);
        self.unsettled_since = self.unsettled_since.min(self.now);
        self.kick_unless_batching();
        Ok(len)
    }

    /// Reads at least `least` of the bytes that a connection already holds.
    #[inline(always)]
    pub(crate) fn read_waiting(&mut self, key: SlotKey, buffer: &mut [u8], least: usize) -> Option<usize> {
        let slot = &mut self.slots[key];
        let tcp = slot.kind.tcp();
        let unread = tcp.connection.unread();
        if unread < least || (unread < buffer.len() && self.rx.has_frame()) {
            return None;
        }
        let len = tcp.connection.recv(&mut [IoSliceMut::new(buffer)], false);
        tcp.count(Direction::Receive, len);
        tcp.show(&slot.socket, 0);
        let owes_update = tcp.connection.wants_poll();
        self.touch(key);
        if owes_update {
            self.settle(crate::now());
        }
        Some(len)
    }

    /// Receives a datagram of the flow that the socket had its last one from.
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        key: SlotKey,
        buffer: &mut [u8],
        spin: Spin<impl Fn() -> bool>,
    ) -> Result<(usize, Flow), Miss> {
        let slot = &mut self.slots[key];
        let udp = slot.kind.udp();
        let Some((flow, expected)) = udp.expected.as_ref().filter(|_| udp.queue.is_empty() && udp.is_lanes_turn())
        else {
            return Err(Miss::Unusual);
        };
        let Some(next) = self.rx.peek(spin.looks, spin.goes_on) else { return Err(Miss::Nothing) };
        let Frame { bytes: frame, is_verified } = next.frame();
        let Some(payload) = expected.datagram(frame, is_verified) else { return Err(Miss::Other) };
        let (len, flow) = (payload.len(), *flow);
        let Some(room) = buffer.get_mut(..len) else { return Err(Miss::Other) };
        room.copy_from_slice(payload);
        self.wire.capture_received(frame);
        next.take();
        udp.count_in(&flow, len, self.now);
        slot.touch(key, &mut self.dirty);
        self.unsettled_since = self.unsettled_since.min(self.now);
        Ok((len, flow))
    }

    /// Receives the first of a socket's queued datagrams, if it fits and the kernel has no part in their order.
    #[inline(always)]
    pub(crate) fn receive_waiting(&mut self, key: SlotKey, buffer: &mut [u8]) -> Option<(usize, Flow)> {
        let slot = &mut self.slots[key];
        let udp = slot.kind.udp();
        if !udp.is_lanes_turn() || udp.is_latched(&self.watch) || udp.queue.next_len()? > buffer.len() {
            return None;
        }
        let (len, flow, _) = udp.queue.read(&mut [IoSliceMut::new(buffer)], false)?;
        udp.show(&slot.socket, 0);
        Some((len, flow))
    }

    /// Takes in the next frame if it is a plain one of the flow that had the last.
    #[inline(always)]
    pub(super) fn take_in_expected(&mut self, now: Time) -> bool {
        let Some((flow, key)) = &self.last_flow else { return false };
        let slot = &mut self.slots[*key];
        let is_plain = !slot.is_stamped && slot.eviction.is_none();
        let Some(next) = self.rx.peek(1, || false).filter(|_| is_plain) else { return false };
        let Frame { bytes: frame, is_verified } = next.frame();
        match &mut slot.kind {
            Kind::Tcp(tcp) => {
                let Some(segment) = tcp.expected.segment(frame, is_verified).filter(|segment| !segment.is_urgent())
                else {
                    return false;
                };
                self.wire.capture_received(frame);
                tcp.input(&slot.socket, &segment, None, now, &mut self.wire);
            }
            Kind::Udp(udp) => {
                let expected = udp.expected.as_ref().filter(|(last, _)| last == flow);
                let Some(payload) = expected.and_then(|(_, expected)| expected.datagram(frame, is_verified)) else {
                    return false;
                };
                self.wire.capture_received(frame);
                udp.input(&slot.socket, &self.watch, flow, payload, None, now);
            }
        }
        next.take();
        slot.touch(*key, &mut self.dirty);
        true
    }

    /// Sends `bytes` as one segment, or as a datagram `to` a peer or the connected one. [`Engine::after_send`] must follow.
    #[inline(always)]
    pub(crate) fn send_at_once(&mut self, key: SlotKey, bytes: &[u8], to: Option<SocketAddr>) -> bool {
        let kicks = !self.may_batch();
        let wire = &mut self.wire.kicking(kicks);
        match &mut self.slots[key].kind {
            Kind::Tcp(tcp) => {
                let is_sent = !tcp.wants_room && tcp.connection.send_at_once(bytes, self.now, wire);
                is_sent.then(|| tcp.count(Direction::Send, bytes.len())).is_some()
            }
            Kind::Udp(udp) => {
                let parts = &[IoSlice::new(bytes)];
                let headers = to.or(udp.connected).and_then(|to| udp.headers(to, parts, self.now));
                let is_sent = headers.is_some_and(|(_, headers)| headers.send(parts, wire));
                is_sent.then(|| udp.count_out(bytes.len())).is_some()
            }
        }
    }
}
