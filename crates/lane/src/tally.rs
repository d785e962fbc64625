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

/// The application's reads and writes on one flow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// When the count began.
    pub since: Time,
    /// The bytes that they moved.
    pub bytes: u64,
    /// How many there were.
    pub transfers: u32,
    /// How often the direction changed.
    pub turns: u32,
    last: Option<Direction>,
}

impl Tally {
    /// An empty one.
    pub fn starting(now: Time) -> Self {
        Self { since: now, ..Self::default() }
    }

    /// Counts a read or a write.
    #[inline(always)]
    pub fn count(&mut self, direction: Direction, bytes: usize) {
        self.bytes += bytes as u64;
        self.transfers = self.transfers.wrapping_add(1);
        self.turns = self.turns.wrapping_add(u32::from(self.last.is_some_and(|last| last != direction)));
        self.last = Some(direction);
    }
}
