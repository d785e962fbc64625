//! The shape of a flow's traffic, for whoever decides where it belongs.

use sidelane_flow::Time;

/// The way that bytes move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

/// The application's reads or its writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Way {
    /// How many there were.
    pub calls: u32,
    /// The bytes that they moved.
    pub bytes: u64,
}

/// The application's reads and writes on one flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// When the count began.
    pub since: Time,
    /// By [`Direction`].
    pub ways: [Way; 2],
}

impl Tally {
    /// An empty one.
    pub fn starting(now: Time) -> Self {
        Self { since: now, ..Self::default() }
    }

    /// Counts a read or a write.
    #[inline(always)]
    pub fn count(&mut self, direction: Direction, bytes: usize) {
        let way = &mut self.ways[direction as usize];
        (way.calls, way.bytes) = (way.calls.wrapping_add(1), way.bytes + bytes as u64);
    }

    /// How many there were.
    #[inline]
    pub fn transfers(&self) -> u32 {
        self.ways[0].calls.wrapping_add(self.ways[1].calls)
    }

    /// The bytes that they moved.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.ways[0].bytes + self.ways[1].bytes
    }
}
