//! The short way between a frame and a caller's buffer, for the message that a socket is expected to get or send next.
//!
//! Each function here either does all that the general path would, or changes nothing and says so.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;

use sidelane_flow::port::{Frame, Latches, Peek, Source};
use sidelane_flow::{Ending, Flow};
use sidelane_stack::Wire;

use crate::driver::{Port, Socket};
use crate::lane::Lane;
use crate::queue::Marks;
use crate::slot::{Kind, Slot};
use crate::table::SlotKey;
use crate::tally::Direction;

/// Why a read got nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The socket and the rings are empty.
    Nothing,
    /// The next frame is not the expected one.
    Other,
    /// Only the general path can tell what the read gives.
    Unusual,
}

/// How long a read may spin.
#[derive(Clone, Copy)]
pub struct Spin<F> {
    /// For this many looks at the rings.
    pub looks: u32,
    /// And only while this holds.
    pub goes_on: F,
}

/// Reads at least `least` bytes of a connection from the next frame. What that queues waits for a kick.
#[inline(always)]
pub fn read(
    lane: &mut Lane<impl Socket, impl Port, impl Latches>,
    rx: &mut impl Source,
    key: SlotKey,
    buffer: &mut [u8],
    least: usize,
    spin: Spin<impl Fn() -> bool>,
) -> Result<usize, Miss> {
    let tcp = lane.slots[key].kind.tcp();
    // Only a socket that was not writable can have news for other waiters.
    if tcp.connection.unread() > 0 || tcp.connection.ending() != Ending::Open || !tcp.has_shown_room() || tcp.is_shut()
    {
        return Err(Miss::Unusual);
    }
    let Some(next) = rx.peek(spin.looks, spin.goes_on) else { return Err(Miss::Nothing) };
    let Frame { bytes: frame, is_verified } = next.frame();
    let Some(segment) = tcp.expected.segment(frame, is_verified) else { return Err(Miss::Other) };
    let len = segment.payload.len();
    // The kernel would give all that has arrived.
    let is_enough = len == buffer.len() || (len >= least && next.is_last());
    if !(is_enough && tcp.connection.input_at_once(&segment, buffer, lane.now, &mut lane.wire)) {
        return Err(Miss::Other);
    }
    lane.wire.capture_received(frame);
    next.take();
    tcp.count(Direction::Receive, len);
    lane.touch(key);
    Ok(len)
}

/// Reads at least `least` of the bytes that a connection already holds. Also returns whether that has opened its
/// window, so that the lane must be settled now.
#[inline(always)]
pub fn read_waiting(
    lane: &mut Lane<impl Socket, impl Port, impl Latches>,
    rx: &impl Source,
    key: SlotKey,
    buffer: &mut [u8],
    least: usize,
) -> Option<(usize, bool)> {
    let slot = &mut lane.slots[key];
    let tcp = slot.kind.tcp();
    let unread = tcp.connection.unread();
    if unread < least || (unread < buffer.len() && rx.has_frame()) {
        return None;
    }
    let len = tcp.connection.recv(&mut [IoSliceMut::new(buffer)], false);
    tcp.count(Direction::Receive, len);
    tcp.show(&slot.socket, 0);
    let owes_update = tcp.connection.wants_poll();
    lane.touch(key);
    Some((len, owes_update))
}

/// Receives a datagram from the next frame, if it is of the flow that the socket had its last one from.
#[inline(always)]
pub fn receive(
    lane: &mut Lane<impl Socket, impl Port, impl Latches>,
    rx: &mut impl Source,
    key: SlotKey,
    buffer: &mut [u8],
    spin: Spin<impl Fn() -> bool>,
) -> Result<(usize, Flow, Marks), Miss> {
    let udp = lane.slots[key].kind.udp();
    let Some(expected) = udp.expected.as_ref().filter(|_| udp.is_rings_turn()) else {
        return Err(Miss::Unusual);
    };
    let Some(next) = rx.peek(spin.looks, spin.goes_on) else { return Err(Miss::Nothing) };
    let frame = next.frame();
    let Some(payload) = expected.payload(frame) else { return Err(Miss::Other) };
    let (len, flow) = (payload.len(), expected.flow);
    let Some(room) = buffer.get_mut(..len) else { return Err(Miss::Other) };
    room.copy_from_slice(payload);
    lane.wire.capture_received(frame.bytes);
    next.take();
    udp.count_in(&flow, len, lane.now);
    let marks = udp.marks();
    lane.touch(key);
    Ok((len, flow, marks))
}

/// Receives the first of a socket's queued datagrams, if it fits and the kernel has no part in their order.
#[inline(always)]
pub fn receive_waiting(
    lane: &mut Lane<impl Socket, impl Port, impl Latches>,
    key: SlotKey,
    buffer: &mut [u8],
) -> Option<(usize, Flow, Marks)> {
    let slot = &mut lane.slots[key];
    let udp = slot.kind.udp();
    if !udp.is_lanes_turn() || udp.is_latched(&lane.watch) || udp.queue.next_len()? > buffer.len() {
        return None;
    }
    let taken = udp.queue.read(&mut [IoSliceMut::new(buffer)], false)?;
    udp.show(&slot.socket, 0);
    Some(taken)
}

/// Sends `bytes` as one segment, or as a datagram `to` a peer or the connected one. If it `kicks`, the frame leaves
/// before any bookkeeping. The slot must then be [touched](Lane::touch).
#[inline(always)]
pub fn send(
    lane: &mut Lane<impl Socket, impl Port, impl Latches>,
    key: SlotKey,
    bytes: &[u8],
    to: Option<SocketAddr>,
    kicks: bool,
) -> bool {
    let (Slot { socket, kind, .. }, wire) = (&mut lane.slots[key], &mut Kicking { port: &mut lane.wire, kicks });
    match kind {
        Kind::Tcp(tcp) => {
            let is_sent = !(tcp.wants_room || tcp.is_shut()) && tcp.connection.send_at_once(bytes, lane.now, wire);
            (is_sent && !wire.is_rehearsal()).then(|| tcp.count(Direction::Send, bytes.len()));
            is_sent
        }
        Kind::Udp(udp) => {
            let to = to.or(udp.connected).filter(|_| udp.segment_size == 0 || bytes.len() <= udp.segment_size.into());
            let headers = to.and_then(|to| udp.headers(socket, &lane.watch, to, bytes.len(), lane.now));
            let is_sent = headers.is_some_and(|(_, headers)| headers.send(&[IoSlice::new(bytes)], wire));
            (is_sent && !wire.is_rehearsal()).then(|| udp.count_out(1, bytes.len()));
            is_sent
        }
        Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => false,
    }
}

struct Kicking<'a, P> {
    port: &'a mut P,
    kicks: bool,
}

impl<P: Port> Wire for Kicking<'_, P> {
    #[inline(always)]
    fn is_rehearsal(&self) -> bool {
        self.port.is_rehearsal()
    }

    #[inline(always)]
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let is_queued = self.port.transmit(len, fill);
        if self.kicks {
            self.port.kick();
        }
        is_queued
    }
}
