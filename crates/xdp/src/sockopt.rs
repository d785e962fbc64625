//! The socket options that rustix lacks.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::c_int;

/// `value` must hold no pointer.
pub(crate) fn set<T>(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the pointer and the length are those of `value`.
    outcome(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, std::ptr::from_ref(value).cast(), len) })
}

pub(crate) fn get(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> io::Result<u32> {
    let (mut value, mut len) = (0u32, size_of::<u32>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes.
    outcome(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}

fn outcome(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
