//! The group ring: the driver's `group_ring.h` writes a datagram there once, and every lane that is owed it reads it.
//!
//! A *pointer* in a lane's own ring leads it to a record. From there it *follows* to each next one that names its seat.
//! The writer names it only while nothing has happened in its own ring, and else points anew. So such a record is older
//! than all that is unread there, and a sleeper is woken as for any frame.
//!
//! The ring is made of blocks. A lane *pins* the last three that it was pointed into, and the writer goes round those. One
//! that has yet to leave the oldest gets copies in its own ring. So a slow lane loses nothing, and holds up nobody.

use std::cell::UnsafeCell;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use rustix::io::Result;
use rustix::mm::ProtFlags;
use sidelane_flow::note::{self, Note};

use crate::shared::Mapping;
use crate::{LINE, SPIN_LINES};

const LINES: u64 = 32_768;
/// Where the first line is.
const START: usize = 512;
/// The longest frame in it, with its note.
const LONGEST: usize = 2048 + note::LEN;
/// Lanes that keep up share a handful of blocks.
const WARM_BYTES: usize = 96 << 10;
/// In the place of a pointer's latch.
const FOLLOWING: u64 = u64::MAX;

/// The size of `struct group_ring`.
pub const GROUP_RING_BYTES: usize = START + LINES as usize * LINE + 4096;

#[repr(C)]
struct Head {
    /// It is odd while a record is being written.
    sequence: AtomicU64,
}

/// The frame and its note follow, and then a latch for each of the `seats`.
#[repr(C)]
struct Header {
    /// Its position. The writer clears it before the record ahead is whole.
    tag: AtomicU64,
    seats: AtomicU32,
    len: AtomicU16,
    lines: AtomicU8,
    flags: AtomicU8,
}

/// `struct pointer`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Pointer {
    position: u64,
    /// Counts the blocks that the lane has been pointed into.
    pub pin: u64,
    seat: u32,
    latch: u32,
}

/// One lane's place in the ring. Any thread may look, and only the lane's receiver moves it.
pub(crate) struct GroupRing {
    /// The position of the next record, or zero before the first pointer.
    cursor: AtomicU64,
    /// The bit of the lane's seat.
    seat: AtomicU32,
    /// The latch that a pointer has given for the next record.
    latch: AtomicU64,
    /// Whether the receiver has been shown that.
    is_shown: AtomicBool,
    head: NonNull<Head>,
    /// Where it is shown, with this lane's own note.
    shown: Box<UnsafeCell<[u8; LONGEST]>>,
    mapping: Mapping,
}

impl GroupRing {
    pub fn map(ring: BorrowedFd<'_>) -> Result<Self> {
        let mapping = Mapping::with_access(ring, 0, GROUP_RING_BYTES, ProtFlags::READ)?;
        mapping.populate(0..WARM_BYTES);
        mapping.place::<u8>(0, GROUP_RING_BYTES)?;
        let ((cursor, seat, is_shown), latch) = (Default::default(), FOLLOWING.into());
        let (head, shown) = (mapping.place(0, 1)?, Box::new([0; LONGEST].into()));
        Ok(Self { cursor, seat, latch, is_shown, head, shown, mapping })
    }

    fn head(&self) -> &Head {
        // SAFETY: `place` checked the bounds and the alignment. The mapping is only loaded from, by plain instructions.
        unsafe { self.head.as_ref() }
    }

    #[inline(always)]
    fn offset(position: u64) -> usize {
        START + (position % LINES) as usize * LINE
    }

    #[inline(always)]
    fn record(&self, position: u64) -> NonNull<Header> {
        // SAFETY: every line is within the mapping, whose size `map` checked.
        unsafe { self.head.byte_add(Self::offset(position)).cast() }
    }

    #[inline(always)]
    fn header(&self, position: u64) -> &Header {
        // SAFETY: a line is aligned, and any bits are valid atomics. They are only loaded from.
        unsafe { self.record(position).as_ref() }
    }

    /// Whether the next record is whole, and for this lane. A spin also fetches ahead.
    #[inline(always)]
    pub fn has_frame(&self, is_spin: bool) -> bool {
        let cursor @ 1.. = self.cursor.load(Relaxed) else { return false };
        if is_spin {
            (1..SPIN_LINES).for_each(|line| self.mapping.prefetch(Self::offset(cursor) + line * LINE));
        }
        let header = self.header(cursor);
        header.tag.load(Acquire) == cursor
            && (header.seats.load(Relaxed) & self.seat.load(Relaxed) != 0 || self.latch.load(Relaxed) != FOLLOWING)
    }

    /// Asks for the lines that a spin looks at.
    #[inline(always)]
    pub fn fetch_ahead(&self) {
        let cursor @ 1.. = self.cursor.load(Relaxed) else { return };
        (0..SPIN_LINES).for_each(|line| self.mapping.prefetch(Self::offset(cursor) + line * LINE));
    }

    /// The write that is under way, if that may be of a record that this lane follows to.
    pub fn write_under_way(&self) -> Option<u64> {
        (self.cursor.load(Relaxed) != 0).then(|| self.head().sequence.load(SeqCst)).filter(|count| count % 2 == 1)
    }

    /// Makes the record that is pointed to the next.
    pub fn go_to(&self, pointer: Pointer) {
        self.seat.store(1u32.wrapping_shl(pointer.seat), Relaxed);
        self.latch.store(pointer.latch.into(), Relaxed);
        self.cursor.store(pointer.position, Relaxed);
    }

    /// The frame of the next record, which must be whole, and its flags.
    ///
    /// # Safety
    /// No other thread calls this, and the bytes that it last gave are no longer in use.
    #[inline(never)]
    pub unsafe fn frame(&self) -> (NonNull<[u8]>, u32) {
        let cursor = self.cursor.load(Relaxed);
        let header = self.header(cursor);
        let len = usize::from(header.len.load(Relaxed)).min(LONGEST);
        let rank = (header.seats.load(Relaxed) & self.seat.load(Relaxed).wrapping_sub(1)).count_ones() as usize;
        // SAFETY: the mapping has room for the longest frame and 32 latches after its last line. A whole record stays as
        // it is while its block is pinned. The caller vouches for the other buffer.
        let (shown, listed) = unsafe {
            let (bytes, shown) = (self.record(cursor).add(1).cast::<u8>(), &mut (&mut *self.shown.get())[..len]);
            shown.copy_from_slice(NonNull::slice_from_raw_parts(bytes, len).as_ref());
            (shown, bytes.add(len).cast::<u16>().add(rank).read_unaligned())
        };
        Note::address(shown, self.latch.load(Relaxed).try_into().unwrap_or(listed.into()));
        self.is_shown.store(true, Relaxed);
        (shown.into(), header.flags.load(Relaxed).into())
    }

    /// Steps over the next record if it has been shown. Returns whether it had.
    #[inline(always)]
    pub fn step(&self) -> bool {
        let is_shown = self.is_shown.load(Relaxed);
        if is_shown {
            let cursor = self.cursor.load(Relaxed);
            self.is_shown.store(false, Relaxed);
            self.latch.store(FOLLOWING, Relaxed);
            self.cursor.store(cursor + u64::from(self.header(cursor).lines.load(Relaxed)), Relaxed);
        }
        is_shown
    }
}
