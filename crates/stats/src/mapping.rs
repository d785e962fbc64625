//! The memfd. The stats file is at its start. A reader that captures makes it longer, and the taps lie there.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use crate::{LANES, Stats, Tap};

/// What `/proc/PID/fd` shows for a stats file, after `/memfd:` and before ` (deleted)`.
pub const NAME: &str = "sidelane-stats";

/// A multiple of every page size.
const ALIGNMENT: usize = 64 << 10;
const STATS_LEN: usize = size_of::<Stats>().next_multiple_of(ALIGNMENT);
const TAP_LEN: usize = size_of::<Tap>().next_multiple_of(ALIGNMENT);
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A zeroed stats file.
pub fn create() -> Result<OwnedFd> {
    let file = memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    lengthen(file.as_fd(), STATS_LEN)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

fn lengthen(file: BorrowedFd<'_>, len: usize) -> Result<()> {
    // Going beyond the limit raises a fatal signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(Errno::FBIG);
    }
    ftruncate(file, len as u64)
}

/// A [`Stats`] or a [`Tap`] in shared memory.
pub struct Mapped<T>(NonNull<T>);

// SAFETY: both types are made of atomics, and a mapping belongs to no thread.
unsafe impl<T: Sync> Send for Mapped<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T> Mapped<T> {
    fn at(file: BorrowedFd<'_>, offset: usize) -> Result<Self> {
        // Touching a page beyond the end of the file would raise a fatal signal.
        let is_whole = fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            && fstat(file)?.st_size as usize >= offset + size_of::<T>();
        is_whole.then_some(()).ok_or(Errno::INVAL)?;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap(ptr::null_mut(), size_of::<T>(), ACCESS, MapFlags::SHARED, file, offset as u64) }?;
        NonNull::new(start.cast()).map(Self).ok_or(Errno::NOMEM)
    }
}

impl Mapped<Stats> {
    /// Maps the stats file in `file`, which must be open for reading and writing.
    pub fn stats(file: BorrowedFd<'_>) -> Result<Self> {
        Self::at(file, 0)
    }
}

/// Puts the stats file in `file`, or else private zeros, in the place of `stats`. The child of a fork does this, so that
/// what points into its parent's stats file points into its own.
pub fn map_fresh_over(stats: &Mapped<Stats>, file: Option<BorrowedFd<'_>>) {
    let (start, len) = (stats.0.as_ptr().cast(), size_of::<Stats>());
    // SAFETY: the range is this mapping, and zeros are as valid there as what it held.
    unsafe {
        if file.is_none_or(|file| mmap(start, len, ACCESS, MapFlags::SHARED | MapFlags::FIXED, file, 0).is_err()) {
            let _ = mmap_anonymous(start, len, ACCESS, MapFlags::PRIVATE | MapFlags::FIXED);
        }
    }
}

/// The part of a stats file that holds a [`Tap`] for each lane.
pub struct Taps;

impl Taps {
    /// Makes room for the taps. Pages are only used as frames are copied.
    pub fn make_room(file: BorrowedFd<'_>) -> Result<()> {
        lengthen(file, STATS_LEN + LANES * TAP_LEN)
    }

    /// Maps the tap of `lane`, if there is room for it.
    pub fn map(file: BorrowedFd<'_>, lane: usize) -> Result<Mapped<Tap>> {
        Mapped::at(file, STATS_LEN + lane.min(LANES) * TAP_LEN)
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is whole and page-aligned, and it is only made for types in which any bits are valid.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and every borrow of it has ended.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
