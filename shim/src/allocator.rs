//! The library's own heap. The program's `malloc` may be the very caller of a hook, or be interrupted by one.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ptr;

use dlmalloc::Dlmalloc;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use sidelane_runtime::RawLock;

/// From this size on a block has pages of its own, which cost nothing until they are touched.
const LARGE: usize = 64 << 10;
const PAGE: usize = 4096;

pub static LOCK: RawLock = RawLock::new();

#[global_allocator]
static HEAP: Heap = Heap(UnsafeCell::new(Dlmalloc::new()));

struct Heap(UnsafeCell<Dlmalloc>);

// SAFETY: the heap is only reached under `LOCK`.
unsafe impl Sync for Heap {}

impl Heap {
    #[inline]
    fn locked<R>(&self, act: impl FnOnce(&mut Dlmalloc) -> R) -> R {
        LOCK.acquire();
        // SAFETY: the lock is held. Signals are put off wherever this library allocates, so it is not held twice.
        let result = act(unsafe { &mut *self.0.get() });
        // SAFETY: it was taken above.
        unsafe { LOCK.release() };
        result
    }
}

fn is_large(layout: Layout) -> bool {
    layout.size() >= LARGE && layout.align() <= PAGE
}

fn map(size: usize) -> *mut u8 {
    let (access, kind) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    unsafe { mmap_anonymous(ptr::null_mut(), size, access, kind) }.map_or(ptr::null_mut(), |pages| pages.cast())
}

// SAFETY: a block's layout says which of the two sources it came from, and each keeps the trait's contract.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_large(layout) {
            return map(layout.size());
        }
        // SAFETY: the layout is valid.
        self.locked(|heap| unsafe { heap.malloc(layout.size(), layout.align()) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        if is_large(layout) {
            return map(layout.size());
        }
        // SAFETY: the layout is valid.
        self.locked(|heap| unsafe { heap.calloc(layout.size(), layout.align()) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from this source with this layout, and is no longer used.
        unsafe {
            if is_large(layout) {
                let _ = munmap(block.cast(), layout.size());
            } else {
                self.locked(|heap| heap.free(block, layout.size(), layout.align()));
            }
        }
    }
}
