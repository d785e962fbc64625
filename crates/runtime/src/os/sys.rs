//! System calls that rustix lacks, or does not offer with a signal mask.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use rustix::io::Errno;
use rustix::net::SendAncillaryBuffer;
use syscalls::{Sysno, syscall};

/// The kernel's `struct epoll_event`.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(target_arch = "x86_64", repr(C, packed))]
#[cfg_attr(not(target_arch = "x86_64"), repr(C))]
pub struct Event {
    /// `EPOLLIN` and the like.
    pub events: u32,
    /// The application's own.
    pub data: u64,
}

/// A set of signals as the kernel takes it: signal `n` is bit `n - 1`.
pub(crate) type Signals = u64;

pub(super) fn errno(error: syscalls::Errno) -> Errno {
    Errno::from_raw_os_error(error.into_raw())
}

fn pointer(mask: Option<&Signals>) -> *const Signals {
    mask.map_or(std::ptr::null(), std::ptr::from_ref)
}

/// Lends a number that the application or [`super::private`] owns, for one system call.
#[inline]
pub(crate) fn borrow<'a>(fd: RawFd) -> BorrowedFd<'a> {
    // SAFETY: the number is not -1. If its owner closes it meanwhile, the call fails as the owner's own would.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

pub(crate) const NO_TIME: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 0 };

pub(crate) fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// The timeout is a cell because a signal handler may zero it up to the moment that the kernel reads it.
pub(crate) fn ppoll(
    fds: &mut [libc::pollfd],
    timeout: &std::cell::Cell<libc::timespec>,
    mask: Option<&Signals>,
) -> Result<usize, Errno> {
    // SAFETY: the pointers are to live values of the types and lengths that the call takes.
    unsafe { syscall!(Sysno::ppoll, fds.as_mut_ptr(), fds.len(), timeout.as_ptr(), pointer(mask), 8) }.map_err(errno)
}

/// The events that `fd` has now.
pub(crate) fn events(fd: RawFd) -> u32 {
    events_among(fd, libc::POLLIN | libc::POLLRDNORM | libc::POLLRDHUP)
}

pub(crate) fn events_among(fd: RawFd, events: i16) -> u32 {
    let mut fds = [libc::pollfd { fd, events, revents: 0 }];
    let _ = ppoll(&mut fds, &NO_TIME.into(), None);
    fds[0].revents as u32
}

/// Waits until `timeout` has run out, or not at all without one.
pub(crate) fn epoll_wait(
    fd: RawFd,
    events: &mut [MaybeUninit<Event>],
    timeout: Option<(&std::cell::Cell<libc::timespec>, Option<&Signals>)>,
) -> Result<usize, Errno> {
    let (list, room) = (events.as_mut_ptr(), events.len());
    // SAFETY: the pointers are to live values of the types and lengths that the calls take.
    unsafe {
        match timeout {
            Some((timeout, mask)) => syscall!(Sysno::epoll_pwait2, fd, list, room, timeout.as_ptr(), pointer(mask), 8),
            None => syscall!(Sysno::epoll_pwait, fd, list, room, 0, 0, 8),
        }
    }
    .map_err(errno)
}

pub(crate) fn epoll_ctl(epoll: RawFd, operation: i32, fd: RawFd, event: Event) -> Result<(), Errno> {
    // SAFETY: `Event` has the kernel's layout, and outlives the call.
    unsafe { syscall!(Sysno::epoll_ctl, epoll, operation, fd, &raw const event) }.map(drop).map_err(errno)
}

pub(crate) fn int_option(fd: RawFd, level: i32, name: i32) -> Result<i32, Errno> {
    let (mut value, mut length) = (0i32, 4u32);
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    unsafe { syscall!(Sysno::getsockopt, fd, level, name, &raw mut value, &raw mut length) }.map_err(errno)?;
    Ok(value)
}

/// Returns how much of `value` was written.
pub(crate) fn option(fd: RawFd, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
    let mut length = value.len() as u32;
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    unsafe { syscall!(Sysno::getsockopt, fd, level, name, value.as_mut_ptr(), &raw mut length) }.map_err(errno)?;
    Ok(length as usize)
}

pub(crate) fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
    // SAFETY: the kernel reads at most the slice.
    unsafe { syscall!(Sysno::setsockopt, fd, level, name, value.as_ptr(), value.len()) }.map(drop).map_err(errno)
}

/// Sends `SIGPIPE` to this thread, as the kernel does for a write to a broken connection.
pub(crate) fn raise_broken_pipe() {
    let (process, thread) = (rustix::process::getpid().as_raw_pid(), rustix::thread::gettid().as_raw_pid());
    // SAFETY: the call takes no pointers.
    let _ = unsafe { syscall!(Sysno::tgkill, process, thread, libc::SIGPIPE) };
}

/// `sendmsg` that does not wait.
pub(crate) fn send(fd: RawFd, parts: &[IoSlice<'_>], to: Option<SocketAddr>, flags: i32) -> Result<usize, Errno> {
    let flags = rustix::net::SendFlags::from_bits_retain((flags | libc::MSG_DONTWAIT) as u32);
    let control = &mut SendAncillaryBuffer::default();
    match to {
        Some(to) => rustix::net::sendmsg_addr(borrow(fd), &to, parts, control, flags),
        None => rustix::net::sendmsg(borrow(fd), parts, control, flags),
    }
}

/// The bytes that the kernel has yet to send on a socket.
pub(crate) fn output_queue(fd: RawFd) -> i32 {
    let mut bytes = 0i32;
    // SAFETY: the request writes one `int`.
    let _ = unsafe { syscall!(Sysno::ioctl, fd, libc::TIOCOUTQ, &raw mut bytes) };
    bytes
}
