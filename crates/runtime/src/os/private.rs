//! The runtime's own descriptors, kept out of the application's way.
//!
//! They sit at high numbers, and move when the application claims a number with `dup2`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

use super::lock::Mutex;

/// A higher number would make the kernel's table larger than an `fd_set`, which a careless `select` relies on.
const CEILING: u64 = 1024;
/// Never open, so that a call on a descriptor that a fork has closed fails with `EBADF`.
const CLOSED: RawFd = RawFd::MAX;

pub(crate) static NUMBERS: Mutex<Vec<Arc<AtomicI32>>> = Mutex::new(Vec::new());
static LOWEST: AtomicI32 = AtomicI32::new(CLOSED);

pub(crate) struct PrivateFd(Arc<AtomicI32>);

impl PrivateFd {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        Self::kept_in(Arc::default(), fd)
    }

    /// One whose number others can follow in `number`.
    pub(crate) fn kept_in(number: Arc<AtomicI32>, fd: OwnedFd) -> Self {
        let mut numbers = NUMBERS.lock();
        let (kept, spare) = match copy_high(fd.as_fd()) {
            Ok(copy) => (copy, Some(fd)),
            Err(_) => (fd, None),
        };
        number.store(noted(kept), SeqCst);
        numbers.push(number.clone());
        drop((numbers, spare));
        Self(number)
    }

    pub(crate) fn number(&self) -> RawFd {
        self.0.load(Relaxed)
    }

    /// Whether it was the parent's, and a fork has closed it.
    pub(crate) fn is_closed(&self) -> bool {
        self.number() == CLOSED
    }
}

impl AsFd for PrivateFd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        super::sys::borrow(self.number())
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        NUMBERS.lock().retain(|number| !Arc::ptr_eq(number, &self.0));
        close(&self.0);
    }
}

fn close(number: &AtomicI32) {
    let fd = number.swap(CLOSED, Relaxed);
    if fd != CLOSED {
        // SAFETY: the number was ours, and has just been forgotten.
        unsafe { rustix::io::close(fd) }
    }
}

fn noted(fd: OwnedFd) -> RawFd {
    LOWEST.fetch_min(fd.as_raw_fd(), Relaxed);
    fd.into_raw_fd()
}

fn copy_high(fd: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    let top = getrlimit(Resource::Nofile).current.unwrap_or(CEILING).min(CEILING) as RawFd;
    let from = |lowest: RawFd| fcntl_dupfd_cloexec(fd, lowest.max(3));
    from(top - top / 8).or_else(|_| from(top / 2)).or_else(|_| from(3))
}

/// Our descriptors count against the program's limit. Under a very low one, they could take those that it needs.
pub(crate) fn has_files_to_spare() -> bool {
    const LEAST_FILES: u64 = 64;
    getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= LEAST_FILES)
}

/// Whether `fd` could be one of the runtime's. It takes no lock.
#[inline]
pub fn may_be(fd: RawFd) -> bool {
    fd >= LOWEST.load(Relaxed)
}

/// Whether the epoll set at `fd` is that of a lane which the native crate has opened in this process.
pub fn is_lane_epoll(fd: RawFd) -> bool {
    sidelane_ring::is_lane_epoll(super::sys::borrow(fd))
}

/// The runtime's descriptors from `first` to `last`, in order.
pub fn within(first: RawFd, last: RawFd) -> Vec<RawFd> {
    let wanted = |fd: &RawFd| (first..=last).contains(fd) && *fd != CLOSED;
    let mut found: Vec<_> = NUMBERS.lock().iter().map(|number| number.load(Relaxed)).filter(wanted).collect();
    found.sort_unstable();
    found
}

/// The lowest number from `first` on that is not open. It is taken for a moment, so the program must not have begun.
pub fn next_free(first: RawFd) -> Option<RawFd> {
    // Closing a copy of one of the program's descriptors would release the locks on its file.
    let ours = NUMBERS.lock().first()?.load(Relaxed);
    fcntl_dupfd_cloexec(super::sys::borrow(ours), first).ok().map(|copy| copy.as_raw_fd())
}

/// Gives the runtime's descriptor at `fd` another number, and returns whether there was one. `fd` stays open.
pub(crate) fn renumber(fd: RawFd) -> Result<bool, Errno> {
    let numbers = NUMBERS.lock();
    let Some(number) = numbers.iter().find(|number| number.load(Relaxed) == fd) else { return Ok(false) };
    number.store(noted(copy_high(super::sys::borrow(fd))?), Relaxed);
    Ok(true)
}

/// Closes every descriptor but `kept`, in the child of a fork.
pub(crate) fn close_inherited(kept: &[RawFd]) {
    NUMBERS.lock().retain(|number| {
        let keep = kept.contains(&number.load(Relaxed));
        if !keep {
            close(number);
        }
        keep
    });
}
