//! The board: the words that the XDP program, the agent and the clients of one interface share.

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::{LANES, LATCHES, Ledger, Mapping, QUEUES};
use crate::Error;

/// The one value of a BPF array. `struct board` in the driver's `maps.h` mirrors it.
#[repr(C)]
pub struct Board {
    /// By lane.
    pub lanes: [LaneWords; LANES as usize],
    /// By lane and queue.
    pub gauges: [[Gauge; QUEUES as usize]; LANES as usize],
    /// Each counts the packets that were passed to the kernel. Zero is open.
    pub latches: [AtomicU32; LATCHES as usize],
    /// The agent counts it up after each edit of the flow maps, which ends what the XDP program remembers of them.
    pub edition: Apart<AtomicU64>,
    /// The XDP program sets it at a packet of over 4 KiB, and the agent clears it.
    pub has_seen_large: Apart<AtomicU32>,
    /// By queue. The XDP program does not use them.
    pub ledgers: [Ledger; QUEUES as usize],
}

/// A word in cache lines of its own.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// The words of a lane, all of them seldom written.
#[repr(C, align(128))]
pub struct LaneWords {
    /// Counts the TCP packets that could not be redirected.
    pub missed: AtomicU32,
    /// Set when a datagram was passed because of a [`Gauge`], so that the client checks the gauges for drift.
    pub refused: AtomicU32,
    /// Changes when the lane is closed.
    pub tenancy: AtomicU32,
}

/// Tells the XDP program, which cannot see an RX ring, whether that ring has room.
///
/// The words have different writers, and are two cache lines apart because lines are fetched in pairs.
#[repr(C, align(128))]
pub struct Gauge {
    /// How many descriptors the program has redirected, including those that the kernel then dropped.
    pub redirected: AtomicU32,
    apart: [AtomicU32; 31],
    /// The count that a datagram may not take `redirected` beyond. The client moves it.
    pub limit: AtomicU32,
}

impl Gauge {
    /// How much of a ring datagrams may fill. The rest covers packets that are counted but not yet in the ring.
    #[inline]
    pub fn room(ring: u32) -> u32 {
        ring - ring / 4
    }
}

/// A mapping of the [`Board`].
pub struct SharedBoard {
    board: NonNull<Board>,
    _mapping: Mapping,
}

// SAFETY: the board is made of atomics, and its mapping moves with the pointer.
unsafe impl Send for SharedBoard {}
// SAFETY: as above.
unsafe impl Sync for SharedBoard {}

impl SharedBoard {
    /// Maps the BPF array.
    pub fn map(array: BorrowedFd<'_>) -> Result<Self, Error> {
        Mapping::new(array, 0, size_of::<Board>()).and_then(Self::over).map_err(|errno| Error::Map("the board", errno))
    }

    pub(crate) fn over(mapping: Mapping) -> rustix::io::Result<Self> {
        Ok(Self { board: mapping.place(0, 1)?, _mapping: mapping })
    }
}

impl Deref for SharedBoard {
    type Target = Board;

    #[inline]
    fn deref(&self) -> &Board {
        // SAFETY: `place` checked the bounds and the alignment, and any bits are valid atomics.
        unsafe { self.board.as_ref() }
    }
}
