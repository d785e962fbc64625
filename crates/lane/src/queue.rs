//! The receive queue of a UDP socket in a lane.

use std::collections::VecDeque;
use std::io::IoSliceMut;

use sidelane_flow::{Flow, Stamp};
use sidelane_stack::udp_packet;

use crate::arrivals::Times;

/// What a datagram costs of `SO_RCVBUF` beside its payload. The kernel charges more, so it would drop first.
const OVERHEAD: usize = 512;

/// What a socket may want to know of a datagram beside its flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Marks {
    /// When it arrived.
    pub times: Times,
    /// The traffic class in its IP header.
    pub traffic_class: u8,
    /// The index of the interface that it came by, or zero for the lane's own.
    pub interface: u32,
    /// The socket's count of drops by then.
    pub drops: u32,
}

impl Marks {
    /// The index of the interface that it came by, to a lane that is on its `own`.
    #[inline(always)]
    pub fn interface_or(&self, own: u32) -> u32 {
        if self.interface == 0 { own } else { self.interface }
    }
}

/// Datagrams that the application has yet to read.
pub struct Queue {
    headers: VecDeque<(Flow, u16, Marks)>,
    bytes: VecDeque<u8>,
    limit: usize,
}

impl Queue {
    /// It starts small, and doubles as a backlog needs. Setting all of `limit` aside would cost that much memory in a program
    /// that locks its pages, and huge pages where those are the default.
    pub(crate) fn new(limit: usize) -> Self {
        Self { headers: VecDeque::with_capacity(16), bytes: VecDeque::with_capacity(2048), limit }
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    /// The length of the next.
    #[inline]
    pub fn next_len(&self) -> Option<usize> {
        self.headers.front().map(|(_, len, _)| usize::from(*len))
    }

    /// How much of `SO_RCVBUF` they take.
    pub fn charge(&self) -> usize {
        self.bytes.len() + self.headers.len() * OVERHEAD
    }

    /// How much of it is left.
    #[inline]
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.charge())
    }

    /// Whether it holds more than so many `writers` could add, who each keep to the room that they were last told of.
    pub(crate) fn is_overrun(&self, writers: usize) -> bool {
        self.charge() > (writers + 1) * (self.limit + 2 * usize::from(u16::MAX))
    }

    pub(crate) fn push(&mut self, flow: &Flow, payload: &[u8], marks: Marks) {
        self.headers.push_back((*flow, payload.len() as u16, marks));
        self.bytes.extend(payload);
    }

    /// Copies what fits of the next datagram, and returns its whole length.
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>], peek: bool) -> Option<(usize, Flow, Marks)> {
        let (flow, len, marks) = self.headers.front().map(|(flow, len, marks)| (*flow, usize::from(*len), *marks))?;
        let (front, back) = self.bytes.as_slices();
        let front = &front[..len.min(front.len())];
        scatter([front, &back[..len - front.len()]], parts);
        if !peek {
            self.headers.pop_front();
            self.bytes.drain(..len);
            if self.is_empty() {
                // Back to the start, where the cache is warm.
                self.headers.clear();
                self.bytes.clear();
            }
        }
        Some((len, flow, marks))
    }

    /// Takes out each datagram, as its interface, its time and its packet. The lane is on its `own`.
    pub fn take_packets<T: From<Vec<u8>>>(&mut self, own: u32) -> Vec<(u32, Option<Stamp>, T)> {
        let mut bytes = self.bytes.drain(..);
        let mut payload = |len: u16| bytes.by_ref().take(len.into()).collect::<Vec<_>>();
        let packet = |(flow, len, marks): (_, _, Marks)| {
            let packet = udp_packet(flow, marks.traffic_class, &payload(len));
            (marks.interface_or(own), marks.times.software, packet.into())
        };
        self.headers.drain(..).map(packet).collect()
    }
}

/// Copies what fits of two pieces into `parts`, and returns how much that was.
pub fn scatter(mut pieces: [&[u8]; 2], parts: &mut [IoSliceMut<'_>]) -> usize {
    let mut copied = 0;
    for part in parts {
        let mut room = &mut **part;
        for piece in &mut pieces {
            let count = std::io::Read::read(piece, room).unwrap_or(0);
            (room, copied) = (&mut room[count..], copied + count);
        }
    }
    copied
}
