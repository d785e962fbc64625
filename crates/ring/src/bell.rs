//! What wakes the reader of a mapped ring: a BPF ring buffer, which is readable while it has a record.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::io::Result;
use rustix::mm::ProtFlags;

use crate::shared::Mapping;

/// The two positions of the ring buffer. Its records say nothing, and are never read.
pub(crate) struct Bell {
    consumer: NonNull<AtomicUsize>,
    producer: NonNull<AtomicUsize>,
    _pages: [Mapping; 2],
}

// SAFETY: the pointers lead to atomics in mappings that move with them.
unsafe impl Send for Bell {}
// SAFETY: as above.
unsafe impl Sync for Bell {}

impl Bell {
    pub fn map(fd: BorrowedFd<'_>) -> Result<Self> {
        let page = rustix::param::page_size();
        Self::over([Mapping::new(fd, 0, page)?, Mapping::with_access(fd, page as u64, page, ProtFlags::READ)?])
    }

    pub fn over(pages: [Mapping; 2]) -> Result<Self> {
        Ok(Self { consumer: pages[0].place(0, 1)?, producer: pages[1].place(0, 1)?, _pages: pages })
    }

    /// Makes the descriptor unreadable until the next ring.
    pub fn silence(&self) {
        // SAFETY: `place` checked both. The page that cannot be written is only loaded from, by a plain instruction.
        let (consumer, producer) = unsafe { (self.consumer.as_ref(), self.producer.as_ref()) };
        consumer.store(producer.load(Acquire), Release);
    }
}
