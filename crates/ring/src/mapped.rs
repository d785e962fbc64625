//! A lane's mapped ring, which the driver's `ring.h` writes from any CPU, and only this lane reads.
//!
//! The ring is made of 64-byte lines. A writer takes lines by compare-and-swap on the state, fills them with a header and
//! the frame, and writes the header's tag last. The reader spins on that tag, so a small frame costs it two cache lines
//! and no index. The tag is the record's position, mixed with a secret so that no old payload can pass for a header.
//!
//! Whenever the reader finds the ring empty some way in, it moves the writers back to the start. So a lane that keeps
//! up touches few pages, and they stay in the cache.
//!
//! What its lane has to read in [the group ring](crate::group) comes out as if it were here.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::io::Result;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::bell::Bell;
use crate::group::{GroupRing, Pointer};
use crate::shared::{Atomics, Mapping};
use crate::{LINE, MAX_RECEIVE, SPIN_LINES};

const LINES: u64 = 16_384;
/// How far the reader goes before it frees lines, and tries to go back to the start. Four times as far costs
/// a small message 4% in the caches, and at half of it the going back would be in the 99th percentile.
const WARM_LINES: u64 = 256;
/// Up to how many lines are asked for at once when a record has come.
const FETCHED_LINES: usize = 24;

/// The size of `struct ring`: the control words, the lines, and room for a record that starts in the last of them.
pub const MAPPED_RING_BYTES: usize = size_of::<Control>() + LINES as usize * LINE + 65_536 + 2 * LINE;

// The state has the count of lines in use, how the reader sleeps, and then the next free position.
const ASLEEP: u64 = Sleep::InEpoll as u64 | Sleep::InPoll as u64;
const HEAD_SHIFT: u32 = 17;
const POSITIONS: u64 = u64::MAX >> HEAD_SHIFT;

/// The flag of a frame whose TCP or UDP checksum the kernel would not add up.
const VERIFIED: u32 = 1;
/// That of a record which has a [`Pointer`] in the place of a frame.
const POINTER: u32 = 2;
/// Above the flags is the size of the segments in a merged packet.
const SIZE_SHIFT: u32 = 16;

/// How often to look for a record that has been begun. Its writer cannot sleep, but its virtual CPU may be preempted.
const PATIENCE: u32 = 1 << 22;

/// How a reader sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleep {
    /// On an epoll set that has its lane's [wakers](crate::Watch::wakers).
    InEpoll = 0x8000,
    /// In a `poll` of them, which can be ended more cheaply.
    InPoll = 0x10000,
}

/// The start of a mapped ring.
#[repr(C, align(128))]
pub struct Control {
    state: AtomicU64,
    salt: AtomicU64,
    /// They are the agent's and the writers'.
    pub wakeups: Wakeups,
    /// Whether the lane has the group ring.
    is_seated: AtomicU64,
    /// The writers' own.
    _seat: [AtomicU64; 3],
    /// The [pin](Pointer::pin) of the last pointer that was read. Earlier blocks may be written anew.
    pin_in_use: AtomicU64,
}

/// Which packets a lane's wake-up socket takes, and how many.
#[repr(C)]
pub struct Wakeups {
    /// Where they arrive.
    pub interface: AtomicU32,
    /// The bit that they have in their marks.
    pub mark: AtomicU32,
    /// Counts them.
    pub sent: AtomicU32,
    /// The count at which the socket has no more room.
    pub limit: AtomicU32,
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Control {}

#[repr(C)]
struct Header {
    tag: AtomicU64,
    len: AtomicU32,
    flags: AtomicU32,
}

pub(crate) struct MappedRing {
    control: NonNull<Control>,
    /// The position of the next record to read.
    cursor: AtomicU64,
    /// The position up to which the writers have their lines back.
    freed: AtomicU64,
    salt: u64,
    group: Option<GroupRing>,
    bell: Bell,
    mapping: Mapping,
}

// SAFETY: the pointers lead to atomics in mappings that move with it. All else is touched only by [`MappedRing::frame`].
unsafe impl Send for MappedRing {}
// SAFETY: as above.
unsafe impl Sync for MappedRing {}

impl MappedRing {
    /// Maps a ring that nothing is steered to yet.
    pub fn map(ring: BorrowedFd<'_>, bell: BorrowedFd<'_>) -> Result<Self> {
        let mapping = Mapping::new(ring, 0, MAPPED_RING_BYTES)?;
        mapping.populate(0..4 * WARM_LINES as usize * LINE);
        Self::over(mapping, Bell::map(bell)?)
    }

    fn over(mapping: Mapping, bell: Bell) -> Result<Self> {
        let mut secret = [0; 8];
        getrandom(&mut secret, GetRandomFlags::INSECURE)?;
        // With its top bit set, no tag is zero.
        let salt = u64::from_ne_bytes(secret) | 1 << 63;
        mapping.place::<u8>(0, MAPPED_RING_BYTES)?;
        let (control, cursor, freed) = (mapping.place(0, 1)?, 0.into(), 0.into());
        let ring = Self { control, cursor, freed, salt, group: None, bell, mapping };
        ring.control().salt.store(salt, SeqCst);
        Ok(ring)
    }

    /// Lets the writers use the group ring for this lane.
    pub fn join(&mut self, group: BorrowedFd<'_>) -> Result<()> {
        self.group = Some(GroupRing::map(group)?);
        self.control().is_seated.store(1, SeqCst);
        Ok(())
    }

    #[inline(always)]
    fn has_group_frame(&self, is_spin: bool) -> bool {
        matches!(&self.group, Some(group) if group.has_frame(is_spin))
    }

    fn group_write(&self) -> Option<u64> {
        self.group.as_ref()?.write_under_way()
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: `place` checked the bounds and the alignment.
        unsafe { self.control.as_ref() }
    }

    #[inline(always)]
    fn offset(position: u64) -> usize {
        size_of::<Control>() + (position % LINES) as usize * LINE
    }

    #[inline(always)]
    fn record(&self, position: u64) -> NonNull<Header> {
        // SAFETY: every line is within the mapping, whose size `over` checked.
        unsafe { self.control.byte_add(Self::offset(position)).cast() }
    }

    #[inline(always)]
    fn header(&self, position: u64) -> &Header {
        // SAFETY: a line is aligned, and any bits are valid atomics.
        unsafe { self.record(position).as_ref() }
    }

    #[inline(always)]
    fn is_written(&self, position: u64) -> bool {
        self.header(position).tag.load(Acquire) == position ^ self.salt
    }

    #[inline(always)]
    fn lines(len: usize) -> usize {
        (size_of::<Header>() + len).div_ceil(LINE)
    }

    #[inline(always)]
    fn prefetch(&self, position: u64, lines: Range<usize>) {
        lines.for_each(|line| self.mapping.prefetch(Self::offset(position) + line * LINE));
    }

    /// Whether the next record is whole.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.is_written(self.cursor.load(Relaxed)) || self.has_group_frame(false)
    }

    /// The same for a spin. Another core has the lines of a small record and the header behind it, so they are asked
    /// for together.
    #[inline(always)]
    pub fn awaits_frame(&self) -> bool {
        let cursor = self.cursor.load(Relaxed);
        self.prefetch(cursor, 1..SPIN_LINES);
        self.is_written(cursor) || self.has_group_frame(true)
    }

    /// Asks for the lines that a spin looks at.
    #[inline(always)]
    pub fn fetch_ahead(&self) {
        self.prefetch(self.cursor.load(Relaxed), 0..SPIN_LINES);
        self.group.iter().for_each(GroupRing::fetch_ahead);
    }

    /// Whether any record has been begun. It waits for the next one, behind which other CPUs may have finished theirs.
    pub fn has_backlog(&self) -> bool {
        let write = self.group_write();
        let is_begun = || {
            self.control().state.load(Acquire) >> HEAD_SHIFT != self.cursor.load(Relaxed)
                || (write.is_some() && self.group_write() == write)
        };
        (0..PATIENCE).find(|_| self.has_frame() || !is_begun()).is_some() && self.has_frame()
    }

    /// The bytes of the next record, which must be whole, and whether their checksum is verified.
    ///
    /// # Safety
    /// No other thread calls this, and the bytes that it last gave are no longer in use.
    #[inline(always)]
    pub unsafe fn frame(&self) -> (NonNull<[u8]>, bool) {
        let cursor = self.cursor.load(Relaxed);
        let header = self.header(cursor);
        // What is followed to in the group ring is older than any record here.
        if let Some(group) = &self.group
            && (group.has_frame(false) || self.take_pointer(group, header))
        {
            // SAFETY: the caller vouches for it.
            let (bytes, flags) = unsafe { group.frame() };
            return (bytes, flags & VERIFIED != 0);
        }
        let len = (header.len.load(Relaxed) as usize).min(MAX_RECEIVE);
        self.prefetch(cursor, SPIN_LINES..Self::lines(len).min(FETCHED_LINES) + 1);
        // SAFETY: the mapping has room for the longest frame after the last line's header.
        let bytes = unsafe { self.record(cursor).add(1) }.cast();
        (NonNull::slice_from_raw_parts(bytes, len), header.flags.load(Relaxed) & VERIFIED != 0)
    }

    /// Goes where the next record points, if it does.
    #[inline(always)]
    fn take_pointer(&self, group: &GroupRing, header: &Header) -> bool {
        let is_pointer = header.flags.load(Relaxed) & POINTER != 0;
        is_pointer.then(|| self.follow_pointer(group));
        is_pointer
    }

    #[inline(never)]
    fn follow_pointer(&self, group: &GroupRing) {
        // SAFETY: it is in the header's line, and any bits are valid.
        let pointer = unsafe { self.record(self.cursor.load(Relaxed)).add(1).cast::<Pointer>().read() };
        group.go_to(pointer);
        // A store would take the line from the writers' cache.
        if self.control().pin_in_use.load(Relaxed) != pointer.pin {
            self.control().pin_in_use.store(pointer.pin, Release);
        }
        self.step(size_of::<Pointer>());
    }

    /// The payload of each segment that is merged in the next record, or zero.
    #[inline]
    pub fn segment_size(&self) -> usize {
        (self.header(self.cursor.load(Relaxed)).flags.load(Relaxed) >> SIZE_SHIFT) as usize
    }

    #[inline(always)]
    fn after(&self, len: usize) -> u64 {
        (self.cursor.load(Relaxed) + Self::lines(len) as u64) & POSITIONS
    }

    /// Whether nothing is behind the next record, which has `len` bytes.
    #[inline(always)]
    pub fn is_last(&self, len: usize) -> bool {
        !self.is_written(self.after(len))
    }

    /// Steps over the next record, whose `len` bytes stay as they are until the next step or [`Self::recycle`].
    #[inline(always)]
    pub fn step(&self, len: usize) {
        if matches!(&self.group, Some(group) if group.step()) {
            return;
        }
        if self.owed() >= 2 * WARM_LINES {
            self.free();
        }
        self.cursor.store(self.after(len), Relaxed);
    }

    #[inline(always)]
    fn owed(&self) -> u64 {
        self.cursor.load(Relaxed).wrapping_sub(self.freed.load(Relaxed)) & POSITIONS
    }

    #[cold]
    fn free(&self) {
        self.control().state.fetch_sub(self.owed(), AcqRel);
        self.freed.store(self.cursor.load(Relaxed), Relaxed);
    }

    /// Frees the lines that were read, if they are enough to be worth taking the state from the writers' cache.
    #[inline]
    pub fn recycle(&self) {
        if self.owed() >= WARM_LINES {
            self.rewind();
        }
    }

    #[cold]
    fn rewind(&self) {
        let cursor = self.cursor.load(Relaxed);
        let start = cursor.next_multiple_of(LINES) & POSITIONS;
        let empty = |state: u64| (state >> HEAD_SHIFT == cursor).then_some(start << HEAD_SHIFT | state & ASLEEP);
        if self.control().state.fetch_update(AcqRel, Acquire, empty).is_err() {
            return self.free();
        }
        self.cursor.store(start, Relaxed);
        self.freed.store(start, Relaxed);
    }

    /// Has the next writer ring the bell. Returns false if a record has been begun, whose writer may not.
    pub fn arm(&self, sleep: Sleep) -> bool {
        // Another sleeper may yet have to see the last ring.
        if self.has_frame() {
            return false;
        }
        self.bell.silence();
        self.control().state.fetch_or(sleep as u64, SeqCst) >> HEAD_SHIFT == self.cursor.load(Relaxed)
            && self.group_write().is_none()
            && !self.has_group_frame(false)
    }
}

#[cfg(test)]
mod tests;
