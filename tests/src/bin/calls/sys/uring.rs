//! The least of io_uring: one request on a ring of its own, set up through `syscall` as Node does.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::{Fd, done, opened};
use crate::transcript::{Errno, Outcome};

const OP_WRITE: u64 = 23;
const ENTER_GETEVENTS: u32 = 1;
const OFF_SQES: i64 = 0x1000_0000;
const PAGE: usize = 4096;
// Fields of `io_uring_params`, counted in 32-bit words.
const SQ_TAIL: usize = 11;
const CQ_CQES: usize = 25;

/// Writes `bytes` through a ring. Gives `None` where there is no io_uring.
pub fn write(fd: Fd, bytes: &[u8]) -> Option<Outcome<usize>> {
    let mut params = [0u32; 30];
    // SAFETY: the array has the size of `io_uring_params`.
    let ring = opened(unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, params.as_mut_ptr()) } as i32).ok()?;
    let map = |offset| {
        // SAFETY: a new mapping disturbs nothing.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), PAGE, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, ring.0, offset)
        };
        assert_ne!(start, libc::MAP_FAILED);
        start
    };
    let (rings, entries) = (map(0), map(OFF_SQES));
    let entry = [OP_WRITE | (fd.0 as u64) << 32, 0, bytes.as_ptr() as u64, bytes.len() as u64].map(u64::to_le);
    // SAFETY: the kernel gave the offsets, a ring of one entry fits a page, and the bytes outlive the request.
    let result = unsafe {
        entries.cast::<[u64; 4]>().write(entry);
        AtomicU32::from_ptr(rings.byte_add(params[SQ_TAIL] as usize).cast()).store(1, SeqCst);
        done(libc::syscall(libc::SYS_io_uring_enter, ring.0, 1, 1, ENTER_GETEVENTS, 0usize, 0usize)).unwrap();
        let result = rings.byte_add(params[CQ_CQES] as usize + 8).cast::<i32>().read_volatile();
        libc::munmap(rings, PAGE);
        libc::munmap(entries, PAGE);
        result
    };
    ring.close().unwrap();
    Some(usize::try_from(result).map_err(|_| Errno(-result)))
}
