//! What lies where in a lane's file. Sequence numbers are those on the wire.

use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use sidelane_flow::{Ending, Options};

/// The length of the file. Only the pages that have been written cost memory.
pub const FILE_LEN: u64 = 1 << 38;
/// The most connections of one lane.
pub const RECORDS: u32 = 65_536;
/// Where the blocks begin.
pub const TABLE_LEN: usize = size_of::<Table>().next_multiple_of(LARGEST_PAGE);
/// The length of every block is a power of two from this on.
pub const SMALLEST_BLOCK: usize = 4096;

pub(crate) const LARGEST_PAGE: usize = 64 << 10;
/// The bits of a [`Place`] that hold the logarithm of the block's length.
pub(crate) const ORDER_BITS: u32 = 5;
/// Set in a record's serial once its connection cannot go on.
pub(crate) const LOST: u64 = 1 << 63;

const ENDINGS: [Ending; 4] =
    [Ending::Open, Ending::Closed, Ending::Reset { closed: false }, Ending::Reset { closed: true }];

/// The start of the file.
#[repr(C)]
pub(crate) struct Table {
    /// Not zero once a program that lives on has hung up, so that these connections are not for the agent to finish.
    pub is_disowned: AtomicU32,
    pub records: [Record; RECORDS as usize],
}

/// The record that the agent has given to a connection that it froze.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// Which one.
    pub record: u32,
    /// Tells the connection from those that had the record before. It is never zero.
    pub serial: u64,
}

/// What changes of a connection while it is in a lane. Each word is right by itself, whatever the others hold.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Record {
    /// The ticket's, stored after all else has been for the first time.
    pub serial: AtomicU64,
    /// The bytes that are not acknowledged, sent or not.
    pub outgoing: Queue,
    /// The bytes that are not read.
    pub incoming: Queue,
    /// The number after the last byte that may have left.
    pub sent: AtomicU32,
    /// The number after the peer's window.
    pub send_edge: AtomicU32,
    /// The number after any window that the peer may have been offered.
    pub receive_edge: AtomicU32,
    /// No earlier than any timestamp that may have left.
    pub timestamp: AtomicU32,
    /// See [`ending_word`].
    pub ending: AtomicU32,
    /// See [`switches_word`].
    pub switches: AtomicU32,
}

/// A queue of bytes in a ring.
#[derive(Default)]
#[repr(C)]
pub struct Queue {
    /// The number of its first byte, and above that its length.
    pub span: AtomicU64,
    /// A [`Place`]. It means nothing while the queue is empty.
    pub place: AtomicU64,
}

/// Where a queue's bytes are. It is one word, so that a queue moves to another block at one stroke.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Where the block is in the file, in units of the smallest, and below that its order.
    pub(crate) block: u32,
    /// The number of a byte that would lie at the start of the block.
    pub(crate) origin: u32,
}

impl Place {
    /// As a record holds it.
    #[inline(always)]
    pub fn word(self) -> u64 {
        u64::from(self.block) << 32 | u64::from(self.origin)
    }

    pub(crate) fn from_word(word: u64) -> Self {
        Self { block: (word >> 32) as u32, origin: word as u32 }
    }

    pub(crate) fn new(offset: u64, len: usize) -> Self {
        Self { block: ((offset / SMALLEST_BLOCK as u64) as u32) << ORDER_BITS | len.ilog2(), origin: 0 }
    }

    pub(crate) fn offset(self) -> u64 {
        u64::from(self.block >> ORDER_BITS) * SMALLEST_BLOCK as u64
    }

    pub(crate) fn order(self) -> usize {
        (self.block % (1 << ORDER_BITS)) as usize
    }
}

/// How the peer has ended its side, as a record holds it.
pub fn ending_word(ending: Ending) -> u32 {
    ENDINGS.iter().take_while(|&&other| other != ending).count() as u32
}

pub(crate) fn ending_from(word: u32) -> Option<Ending> {
    ENDINGS.get(word as usize).copied()
}

/// The options that a lane keeps from its frozen socket, as a record holds them.
pub fn switches_word(options: &Options) -> u32 {
    u32::from(options.no_delay) | u32::from(options.cork) << 1 | u32::from(options.keep_alive.enabled) << 2
}

pub(crate) fn set_switches(options: &mut Options, word: u32) {
    [options.no_delay, options.cork, options.keep_alive.enabled] = [1, 2, 4].map(|bit| word & bit != 0);
}
