//! Memory that is mapped from a descriptor.

use std::ops::{Deref, Range};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Pid, getpid};

use crate::Error;

/// A shared mapping that a forked child does not inherit.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    owner: Pid,
    is_writable: bool,
}

// SAFETY: a mapping belongs to no thread, and this type only hands out raw pointers into it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        Self::with_access(fd, offset, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// One of which little is ever touched. In a program that locks its future memory, the kernel would fill all of a mapping
    /// that is accessible from the start.
    pub fn sparse(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let mut mapping = Self::with_access(fd, offset, len, ProtFlags::empty())?;
        // SAFETY: the range is the mapping just made.
        unsafe { mm::mprotect(mapping.start.as_ptr().cast(), len, MprotectFlags::READ | MprotectFlags::WRITE) }?;
        mapping.is_writable = true;
        Ok(mapping)
    }

    pub fn with_access(fd: BorrowedFd<'_>, offset: u64, len: usize, access: ProtFlags) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, offset) }?;
        let is_writable = access.contains(ProtFlags::WRITE);
        let mapping =
            Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len, owner: getpid(), is_writable };
        // SAFETY: the range is the mapping just made, and this advice leaves its contents alone.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    /// Makes the pages of `range` present, so that the first frames there meet no fault. Others come as they are touched.
    pub fn populate(&self, range: Range<usize>) {
        let start = range.start - range.start % rustix::param::page_size();
        if let Some(bytes) = self.bytes(start as u64, range.end - start) {
            let advice = if self.is_writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
            // SAFETY: the range is within the mapping, and this advice leaves its contents alone.
            let _ = unsafe { mm::madvise(bytes.as_ptr().cast(), bytes.len(), advice) };
        }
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
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len, owner: getpid(), is_writable: true })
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

/// A type that another process may write at any time.
///
/// # Safety
/// It must be made of atomics alone, so that any bits are valid.
pub unsafe trait Atomics: Sync {}

/// A mapping of one value.
pub struct Shared<T> {
    value: NonNull<T>,
    _mapping: Mapping,
}

// SAFETY: the value is made of atomics, and its mapping moves with the pointer.
unsafe impl<T: Atomics> Send for Shared<T> {}
// SAFETY: as above.
unsafe impl<T: Atomics> Sync for Shared<T> {}

impl<T: Atomics> Shared<T> {
    /// The bytes from one value of a file to the next: whole pages, of any size that Linux has.
    pub const STRIDE: usize = size_of::<T>().next_multiple_of(64 << 10);

    /// Maps the value at `index` of a file.
    pub fn map(fd: BorrowedFd<'_>, index: u32, name: &'static str) -> std::result::Result<Self, Error> {
        let mapping = Mapping::new(fd, u64::from(index) * Self::STRIDE as u64, size_of::<T>());
        mapping.and_then(Self::over).map_err(|errno| Error::Map(name, errno))
    }

    fn over(mapping: Mapping) -> Result<Self> {
        Ok(Self { value: mapping.place(0, 1)?, _mapping: mapping })
    }

    /// Zeros that no other process has.
    pub(crate) fn anonymous() -> Result<Self> {
        Mapping::anonymous(size_of::<T>()).and_then(Self::over)
    }

    #[cfg(test)]
    pub(crate) fn plain() -> Self {
        Self::over(Mapping::plain(size_of::<T>())).unwrap()
    }
}

impl<T: Atomics> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: `place` checked the bounds and the alignment, and any bits are valid.
        unsafe { self.value.as_ref() }
    }
}

/// Starts to load the cache line at `address`.
#[inline]
pub(crate) fn prefetch<T>(address: *const T) {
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
