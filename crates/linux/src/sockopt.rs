//! Socket options and queue lengths as typed constants. All of this crate's `getsockopt`, `setsockopt` and
//! socket `ioctl` calls are here; none is a cancellation point.

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET, c_int};
use linux_raw_sys::net::{self, tcp_info};
use rustix::io::{Errno, Result};

/// A type that the kernel may fill.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub unsafe trait Plain: Copy {}

// SAFETY: integers.
unsafe impl Plain for i32 {}
// SAFETY: integers.
unsafe impl Plain for u32 {}
// SAFETY: integers.
unsafe impl Plain for u64 {}
// SAFETY: a structure of integers.
unsafe impl Plain for tcp_info {}
// SAFETY: an array of plain values.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A socket option whose value is a `T`.
#[derive(Clone, Copy)]
pub struct Opt<T = i32> {
    /// Its name in the manual.
    pub name: &'static str,
    level: c_int,
    number: c_int,
    value: PhantomData<T>,
}

impl<T: Plain> Opt<T> {
    pub const fn new(name: &'static str, level: c_int, number: u32) -> Self {
        Self { name, level, number: number as c_int, value: PhantomData }
    }

    /// The value, with zeros where the kernel's is shorter.
    pub fn get(self, fd: BorrowedFd<'_>) -> Result<T> {
        // SAFETY: `T` is `Plain`.
        let mut value: T = unsafe { std::mem::zeroed() };
        let mut length = size_of::<T>() as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes to `value`.
        check(unsafe {
            libc::getsockopt(fd.as_raw_fd(), self.level, self.number, (&raw mut value).cast(), &mut length)
        })?;
        Ok(value)
    }
}

/// Declares options under the kernel's names.
macro_rules! options {
    ($($level:ident { $($name:ident $(: $value:ty)?),* $(,)? })*) => {
        $($(pub const $name: Opt$(<$value>)? = Opt::new(stringify!($name), $level, net::$name);)*)*
    };
}

options! {
    SOL_SOCKET { SO_KEEPALIVE, SO_RCVBUF, SO_SNDBUF }
    IPPROTO_IP { IP_TOS, IP_TTL }
    IPPROTO_IPV6 { IPV6_TCLASS, IPV6_UNICAST_HOPS }
    IPPROTO_TCP { TCP_CORK, TCP_INFO: tcp_info, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_NODELAY, TCP_USER_TIMEOUT }
}

/// A length that a TCP socket reports.
#[derive(Clone, Copy)]
pub enum Length {
    /// Received and not read.
    Unread = libc::FIONREAD as isize,
    /// Written and not acknowledged, whether sent or not.
    Queued = libc::TIOCOUTQ as isize,
}

impl Length {
    pub fn of(self, fd: BorrowedFd<'_>) -> Result<u32> {
        let mut bytes = 0u32;
        // SAFETY: each of these requests writes one `int`.
        check(unsafe { libc::ioctl(fd.as_raw_fd(), self as _, &mut bytes) })?;
        Ok(bytes)
    }
}

fn check(result: c_int) -> Result<()> {
    if result < 0 { Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)) } else { Ok(()) }
}
