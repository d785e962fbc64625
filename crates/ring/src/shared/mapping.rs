//! Memory that is mapped from a descriptor.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Pid, getpid};

/// A shared, prefaulted mapping that a forked child does not inherit.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    owner: Pid,
}

// SAFETY: a mapping belongs to no thread, and this type only hands out raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, fd, offset) }?;
        let mapping = Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len, owner: getpid() };
        // SAFETY: the range is the mapping just made, and this advice leaves its contents alone.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    /// The `len` bytes at `offset`, if all of them are inside.
    #[inline]
    pub fn bytes(&self, offset: u64, len: usize) -> Option<NonNull<[u8]>> {
        let offset = usize::try_from(offset).ok().filter(|&offset| offset <= self.len && len <= self.len - offset)?;
        // SAFETY: `offset` is within the mapping.
        Some(NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, len))
    }

    /// The place of `count` values at `offset`, if they are inside and aligned.
    pub fn place<T>(&self, offset: u64, count: usize) -> Result<NonNull<T>> {
        let bytes = self.bytes(offset, size_of::<T>() * count);
        bytes.map(NonNull::cast).filter(|place| place.is_aligned()).ok_or(Errno::INVAL)
    }

    /// Starts to load the cache line at `offset`, which need not be valid.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        prefetch(self.start.as_ptr().wrapping_add(offset));
    }

    /// Zeroed memory that the kernel does not use. A forked child keeps an unused copy.
    pub fn anonymous(len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address. This is the one kind of mapping that Miri has too.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len, owner: getpid() })
    }

    #[cfg(test)]
    pub fn plain(len: usize) -> Self {
        Self::anonymous(len).unwrap()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the range is vacant, or by now holds something else.
        if getpid() == self.owner {
            // SAFETY: the range is this mapping, and whatever points into it is owned together with it.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// Starts to load the cache line at `address`.
#[inline]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
