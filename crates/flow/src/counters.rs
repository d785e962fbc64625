//! What a socket has carried.

use std::ops::AddAssign;
use std::time::Duration;

use serde::Serialize;

/// What a socket has carried in lanes. The kernel counts the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Segments or datagrams received.
    pub packets_in: u64,
    /// Segments or datagrams sent.
    pub packets_out: u64,
    /// Bytes of payload received.
    pub bytes_in: u64,
    /// Bytes of payload sent, each counted once.
    pub bytes_out: u64,
    /// Segments sent again.
    pub retransmits: u64,
    /// Datagrams dropped because the receive buffer was full.
    pub drops: u64,
    /// How often it was promoted.
    pub promotions: u64,
}

type Words = [u64; 7];

impl Counters {
    /// One packet received, with so many bytes.
    #[inline]
    pub fn received(bytes: usize) -> Self {
        Self { packets_in: 1, bytes_in: bytes as u64, ..Self::default() }
    }

    /// One packet sent.
    #[inline]
    pub fn sent(bytes: usize) -> Self {
        Self { packets_out: 1, bytes_out: bytes as u64, ..Self::default() }
    }

    /// What each counter has gained a second, in the `span` since it stood at `earlier`.
    pub fn rates(self, earlier: Self, span: Duration) -> Self {
        let (now, then) = (self.words(), earlier.words());
        let rate = |at: usize| now[at].saturating_sub(then[at]) as f64 / span.as_secs_f64();
        // Rounded up, so that a rare event does not show as none.
        Self::of(std::array::from_fn(|at| rate(at).ceil() as u64))
    }

    /// The counters, in the order of the fields.
    #[inline]
    pub fn words(self) -> Words {
        [
            self.packets_in,
            self.packets_out,
            self.bytes_in,
            self.bytes_out,
            self.retransmits,
            self.drops,
            self.promotions,
        ]
    }

    /// The reverse of [`Self::words`].
    #[inline]
    pub fn of([packets_in, packets_out, bytes_in, bytes_out, retransmits, drops, promotions]: Words) -> Self {
        Self { packets_in, packets_out, bytes_in, bytes_out, retransmits, drops, promotions }
    }
}

impl AddAssign for Counters {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        let (ours, theirs) = (self.words(), other.words());
        *self = Self::of(std::array::from_fn(|at| ours[at].wrapping_add(theirs[at])));
    }
}
