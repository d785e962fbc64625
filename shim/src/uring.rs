//! Lets a program keep both its lanes and its io_uring, for as long as that is used for files alone.
//!
//! Without a polling thread, the kernel takes entries only in `io_uring_enter`. So each is read just before, through a
//! mapping of our own. At the first that may concern a socket, the whole process goes back to the kernel.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::{ptr, slice};

use linux_raw_sys::io_uring::*;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::table;

/// The most rings in a process's life that are watched. Their places are never used again, so looking takes no lock.
const MOST: usize = 256;
static RINGS: [OnceLock<Ring>; MOST] = [const { OnceLock::new() }; MOST];
static USED: AtomicUsize = AtomicUsize::new(0);

/// The flags that leave the submission queue as it is read here.
const KNOWN_FLAGS: u32 = IORING_SETUP_IOPOLL
    | IORING_SETUP_CQSIZE
    | IORING_SETUP_CLAMP
    | IORING_SETUP_ATTACH_WQ
    | IORING_SETUP_R_DISABLED
    | IORING_SETUP_SUBMIT_ALL
    | IORING_SETUP_COOP_TASKRUN
    | IORING_SETUP_TASKRUN_FLAG
    | IORING_SETUP_CQE32
    | IORING_SETUP_SINGLE_ISSUER
    | IORING_SETUP_DEFER_TASKRUN
    | IORING_SETUP_NO_SQARRAY;

/// The operations that touch no descriptor but the entry's own, and make no socket.
const PLAIN: &[io_uring_op] = {
    use io_uring_op::*;
    &[
        IORING_OP_NOP,
        IORING_OP_READV,
        IORING_OP_WRITEV,
        IORING_OP_READ,
        IORING_OP_WRITE,
        IORING_OP_READ_FIXED,
        IORING_OP_WRITE_FIXED,
        IORING_OP_FSYNC,
        IORING_OP_SYNC_FILE_RANGE,
        IORING_OP_FALLOCATE,
        IORING_OP_FTRUNCATE,
        IORING_OP_FADVISE,
        IORING_OP_MADVISE,
        IORING_OP_OPENAT,
        IORING_OP_OPENAT2,
        IORING_OP_CLOSE,
        IORING_OP_STATX,
        IORING_OP_RENAMEAT,
        IORING_OP_UNLINKAT,
        IORING_OP_MKDIRAT,
        IORING_OP_POLL_ADD,
        IORING_OP_POLL_REMOVE,
        IORING_OP_TIMEOUT,
        IORING_OP_TIMEOUT_REMOVE,
        IORING_OP_LINK_TIMEOUT,
        IORING_OP_ASYNC_CANCEL,
    ]
};

/// The words of `struct io_uring_sqe`. The first begins with the operation and the flags, and the second is the descriptor.
const ENTRY_WORDS: usize = 16;

struct Ring {
    /// -1 once it is closed.
    fd: AtomicI32,
    words: &'static [AtomicU32],
    entries: &'static [AtomicU32],
    /// Where among the words these are.
    head: usize,
    tail: usize,
    order: Option<usize>,
}

fn find(fd: c_int) -> Option<&'static Ring> {
    RINGS.iter().take(USED.load(Acquire)).filter_map(OnceLock::get).find(|ring| fd >= 0 && ring.fd.load(Acquire) == fd)
}

pub fn is_watched(fd: c_int) -> bool {
    find(fd).is_some()
}

/// Watches the ring that `io_uring_setup` has just made. Returns whether that can be done.
pub fn watch(fd: c_int, params: &io_uring_params) -> bool {
    closing(fd);
    let (count, offsets) = (params.sq_entries as usize, params.sq_off);
    let [head, tail, order] = [offsets.head, offsets.tail, offsets.array].map(|offset| offset as usize / 4);
    let order = (params.flags & IORING_SETUP_NO_SQARRAY == 0).then_some(order);
    let map = |offset: u32, words: usize| {
        // SAFETY: the descriptor is open, the kernel chooses the address, and the range stays mapped for good.
        unsafe {
            let start = mmap(
                ptr::null_mut(),
                4 * words,
                ProtFlags::READ,
                MapFlags::SHARED,
                BorrowedFd::borrow_raw(fd),
                offset.into(),
            );
            Some(slice::from_raw_parts(start.ok()?.cast(), words))
        }
    };
    let enter = || {
        let place = RINGS.get(USED.fetch_add(1, Release))?;
        let words = map(IORING_OFF_SQ_RING, order.map_or(head.max(tail) + 1, |order| order + count))?;
        place
            .set(Ring { fd: fd.into(), words, entries: map(IORING_OFF_SQES, count * ENTRY_WORDS)?, head, tail, order })
            .ok()
    };
    params.flags & !KNOWN_FLAGS == 0 && enter().is_some()
}

/// Lets go of the ring at `fd`, if there is one. Our mappings would keep it alive.
#[inline]
pub fn closing(fd: c_int) {
    let Some(ring) = find(fd).filter(|ring| ring.fd.swap(-1, Release) == fd) else { return };
    for words in [ring.words, ring.entries] {
        let (start, flags) = (words.as_ptr() as *mut c_void, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the range is ours. A thread that is reading it finds zeros, which are an empty queue.
        let _ = unsafe { mmap_anonymous(start, size_of_val(words), ProtFlags::READ, flags) };
    }
}

/// Whether `io_uring_enter` with these arguments leaves every socket alone.
pub fn may_enter(fd: c_int, to_submit: u32, flags: u32) -> bool {
    let ring = find(fd).filter(|_| flags & IORING_ENTER_REGISTERED_RING == 0);
    to_submit == 0 || ring.is_some_and(Ring::is_for_files)
}

/// The same for `io_uring_register`.
///
/// # Safety
/// The system call's own contract is kept.
pub unsafe fn may_register(operation: u32, argument: usize, count: u32) -> bool {
    use io_uring_register_op::*;
    let is = |operations: &[io_uring_register_op]| operations.iter().any(|known| *known as u32 == operation);
    let fds = if is(&[IORING_REGISTER_FILES]) {
        argument as *const c_int
    } else if is(&[IORING_REGISTER_FILES_UPDATE]) {
        // SAFETY: the caller vouches for it.
        unsafe { (argument as *const io_uring_files_update).as_ref() }.map_or(ptr::null(), |update| update.fds as _)
    } else {
        // Those up to the probe are about buffers and an eventfd.
        return operation <= IORING_REGISTER_PROBE as u32
            || is(&[IORING_REGISTER_ENABLE_RINGS, IORING_REGISTER_BUFFERS2, IORING_REGISTER_IOWQ_MAX_WORKERS]);
    };
    // SAFETY: the caller vouches for so many descriptors.
    fds.is_null()
        || !unsafe { slice::from_raw_parts(fds, count as usize) }.iter().any(|fd| table::is_followed_in_fact(*fd))
}

impl Ring {
    fn is_for_files(&self) -> bool {
        let (head, tail) = (self.words[self.head].load(Relaxed), self.words[self.tail].load(Relaxed));
        std::sync::atomic::fence(Acquire);
        let count = self.entries.len() / ENTRY_WORDS;
        (0..tail.wrapping_sub(head).min(count as u32)).all(|step| {
            let slot = head.wrapping_add(step) as usize % count;
            let index = self.order.map_or(slot, |order| self.words[order + slot].load(Relaxed) as usize);
            // The kernel drops an index that is out of range.
            let Some([first, fd, ..]) = self.entries.get(index * ENTRY_WORDS..) else { return true };
            let [operation, flags, ..] = first.load(Relaxed).to_ne_bytes();
            let is_registered = flags & 1 << io_uring_sqe_flags_bit::IOSQE_FIXED_FILE_BIT as u8 != 0;
            PLAIN.iter().any(|plain| *plain as u8 == operation)
                && (is_registered || !table::is_followed_in_fact(fd.load(Relaxed).cast_signed()))
        })
    }
}
