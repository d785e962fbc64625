//! The words that the BPF programs, the agent and the clients of one interface share.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{Atomics, LANES, LATCHES, QUEUES};

/// A bit for each queue.
type QueueSet = [AtomicU64; QUEUES as usize / 64];

/// The one value of a BPF array. `struct board` in the driver's `board.h` mirrors it.
#[repr(C)]
pub struct Board {
    /// By lane.
    pub lanes: [LaneWords; LANES as usize],
    /// Each counts the packets that were passed to the kernel. Zero is open.
    pub latches: [AtomicU32; LATCHES as usize],
    /// By latch.
    pub copies: [Copies; LATCHES as usize],
    /// Counts the host's joins and the changes of its routes.
    pub changes: AtomicU32,
}

/// What becomes in the kernel of the datagrams that a group's member has had copies of.
#[repr(C)]
pub struct Copies {
    /// Those that may yet reach its socket's filter.
    pub pending: AtomicU32,
    /// Those that the filter has dropped. The kernel counts them among the socket's drops.
    pub filtered: AtomicU32,
}

/// The words of a lane, all of them seldom written.
#[repr(C, align(128))]
pub struct LaneWords {
    /// Counts the TCP packets that were passed to the kernel.
    pub missed: AtomicU32,
    /// Set when a [`Gauge`] refused a frame, so that the client checks the gauges for drift.
    pub refused: AtomicU32,
    /// Changes when the lane is closed.
    pub tenancy: AtomicU32,
    /// Counts the frames that the lane had no room for, and that the kernel could not be given.
    pub dropped: AtomicU32,
    /// The XDP program sets a queue's bit at each frame for this lane.
    pub(crate) busy: QueueSet,
    /// The queues that were busy, or had frames unread, when the agent last cleared that set.
    recent: QueueSet,
}

impl LaneWords {
    /// Readies them for a new holder, and gives its tenancy.
    pub fn reset(&self) -> u32 {
        [&self.missed, &self.refused, &self.dropped].iter().for_each(|word| word.store(0, Release));
        self.busy.iter().chain(&self.recent).for_each(|word| word.store(0, Release));
        self.tenancy.fetch_add(1, AcqRel).wrapping_add(1)
    }

    /// Those of the queues from `64 * word` that may have frames. A spin looks at no others.
    #[inline(always)]
    pub fn watched(&self, word: usize) -> u64 {
        self.busy[word].load(Acquire) | self.recent[word].load(Acquire)
    }

    /// Lets the queues drop out of [`Self::watched`] that have had no frame since the last call, and have none unread.
    pub fn forget_idle(&self, has_unread: impl Fn(usize) -> bool) {
        for ((busy, recent), first) in self.busy.iter().zip(&self.recent).zip((0..).step_by(64)) {
            let seen = busy.load(Acquire);
            // In this order, no busy queue is ever in neither set.
            recent.store((0..64).filter(|bit| has_unread(first + bit)).fold(seen, |set, bit| set | 1 << bit), Release);
            busy.fetch_and(!seen, Release);
        }
    }
}

/// The gauges of one lane, by queue.
#[repr(C)]
pub struct Gauges(pub [Gauge; QUEUES as usize]);

/// Tells the XDP program, which cannot see an RX ring, whether that ring has room.
///
/// The words have different writers, and are two cache lines apart because lines are fetched in pairs.
#[repr(C, align(128))]
pub struct Gauge {
    /// How many frames the program has redirected, including those that the kernel then dropped.
    pub redirected: AtomicU32,
    apart: [AtomicU32; 31],
    /// The count that a frame may not take `redirected` beyond. The client moves it.
    pub limit: AtomicU32,
}

impl Gauge {
    /// How much of a ring may be filled. The rest covers frames that are counted but not yet in the ring.
    #[inline]
    pub fn room(ring: u32) -> u32 {
        ring - ring / 4
    }
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Board {}
// SAFETY: as above.
unsafe impl Atomics for Gauges {}
