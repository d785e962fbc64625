//! One of the kernel's four rings, seen as atomics.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use rustix::io::Result as SystemResult;
use rustix::net::sockopt::xdp_mmap_offsets;
use rustix::net::xdp::{self, XdpMmapOffsets, XdpRingFlags, XdpRingOffset};

use super::mapping::{Mapping, prefetch};
use crate::Error;

/// A slot of an RX or TX ring: the kernel's `struct xdp_desc`.
#[repr(C)]
pub struct Descriptor {
    /// Where in the UMEM the bytes start.
    pub address: AtomicU64,
    /// How many there are.
    pub len: AtomicU32,
    /// Whether the packet goes on in the next descriptor.
    pub options: AtomicU32,
}

/// A mapped ring. Its indices run freely and wrap; the entries are those from the consumer up to the producer.
pub struct Ring<T> {
    producer: NonNull<AtomicU32>,
    consumer: NonNull<AtomicU32>,
    flags: NonNull<AtomicU32>,
    slots: NonNull<T>,
    mask: u32,
    _mapping: Mapping,
}

// SAFETY: the pointers lead to atomics in a mapping that moves with them.
unsafe impl<T: Sync> Send for Ring<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Ring<T> {}

impl Ring<Descriptor> {
    /// Maps a socket's RX ring.
    pub fn rx(socket: BorrowedFd<'_>, size: u32) -> Result<Self, Error> {
        Self::map(socket, "an RX ring", xdp::XDP_PGOFF_RX_RING, |all| all.rx, size)
    }

    /// Maps a socket's TX ring.
    pub fn tx(socket: BorrowedFd<'_>, size: u32) -> Result<Self, Error> {
        Self::map(socket, "a TX ring", xdp::XDP_PGOFF_TX_RING, |all| all.tx, size)
    }

    /// Takes the entry at `index` off an RX ring, and gives its address. The agent empties the ring of a closed lane
    /// whose client may still be running: only one of them gets each frame.
    #[inline]
    pub fn take(&self, index: u32) -> Option<u64> {
        let address = self.slot(index).address.load(Relaxed);
        self.consumer().compare_exchange(index, index.wrapping_add(1), AcqRel, Relaxed).ok().map(|_| address)
    }
}

impl Ring<AtomicU64> {
    pub(super) fn fill(socket: BorrowedFd<'_>, size: u32) -> Result<Self, Error> {
        Self::map(socket, "a fill ring", xdp::XDP_UMEM_PGOFF_FILL_RING, |all| all.fr, size)
    }

    pub(super) fn completion(socket: BorrowedFd<'_>, size: u32) -> Result<Self, Error> {
        Self::map(socket, "a completion ring", xdp::XDP_UMEM_PGOFF_COMPLETION_RING, |all| all.cr, size)
    }
}

impl<T> Ring<T> {
    fn map(
        socket: BorrowedFd<'_>,
        name: &'static str,
        page: u64,
        choose: fn(XdpMmapOffsets) -> XdpRingOffset,
        size: u32,
    ) -> Result<Self, Error> {
        if !size.is_power_of_two() {
            return Err(Error::Grant("a ring's size is not a power of two"));
        }
        let ring = xdp_mmap_offsets(socket).map(choose).and_then(|offsets| {
            let len = offsets.desc as usize + size as usize * size_of::<T>();
            Self::over(Mapping::new(socket, page, len)?, offsets, size)
        });
        ring.map_err(|errno| Error::Map(name, errno))
    }

    fn over(mapping: Mapping, offsets: XdpRingOffset, size: u32) -> SystemResult<Self> {
        Ok(Self {
            producer: mapping.place(offsets.producer, 1)?,
            consumer: mapping.place(offsets.consumer, 1)?,
            flags: mapping.place(offsets.flags.unwrap_or(u64::MAX), 1)?,
            slots: mapping.place(offsets.desc, size as usize)?,
            mask: size - 1,
            _mapping: mapping,
        })
    }

    /// An empty ring that no socket is behind.
    pub(crate) fn anonymous(size: u32) -> SystemResult<Self> {
        let offsets = XdpRingOffset { producer: 0, consumer: 64, flags: Some(128), desc: 192 };
        Self::over(Mapping::anonymous(192 + size as usize * size_of::<T>())?, offsets, size)
    }

    /// A ring in plain memory, whose indices start at `start`.
    #[cfg(test)]
    pub(crate) fn plain(size: u32, start: u32) -> Self {
        let ring = Self::anonymous(size).unwrap();
        ring.producer().store(start, Relaxed);
        ring.consumer().store(start, Relaxed);
        ring
    }

    /// How many slots it has.
    #[inline]
    pub fn size(&self) -> u32 {
        self.mask + 1
    }

    /// The index of the next entry to be written.
    #[inline]
    pub fn producer(&self) -> &AtomicU32 {
        // SAFETY: `place` checked the bounds and the alignment.
        unsafe { self.producer.as_ref() }
    }

    /// The index of the next entry to be read.
    #[inline]
    pub fn consumer(&self) -> &AtomicU32 {
        // SAFETY: `place` checked the bounds and the alignment.
        unsafe { self.consumer.as_ref() }
    }

    /// The slot of `index`.
    #[inline]
    pub fn slot(&self, index: u32) -> &T {
        // SAFETY: the mask keeps to the slots that `place` checked, and `T` is one of two types made of atomics.
        unsafe { self.slots.add((index & self.mask) as usize).as_ref() }
    }

    /// The indices of the present entries; never more than the ring has slots.
    #[inline]
    pub fn entries(&self) -> impl ExactSizeIterator<Item = u32> + use<T> {
        let first = self.consumer().load(Acquire);
        let count = self.producer().load(Acquire).wrapping_sub(first).min(self.size());
        (0..count).map(move |step| first.wrapping_add(step))
    }

    #[inline]
    pub(crate) fn prefetch(&self, index: u32) {
        prefetch(self.slot(index));
    }

    /// Whether the driver waits for a system call before it looks at the entries just written.
    #[inline]
    pub(crate) fn needs_wakeup(&self) -> bool {
        // The driver sets the flag and then looks at the producer once more; we do the reverse.
        fence(SeqCst);
        // SAFETY: `place` checked the bounds and the alignment.
        unsafe { self.flags.as_ref() }.load(Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits() != 0
    }
}
