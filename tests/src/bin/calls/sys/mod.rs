//! The C library's calls, made safe and no more: each wrapper is one call that the shim can see.

pub mod descriptor;
pub mod message;
pub mod process;
pub mod signal;
mod socket;
pub mod unsound;
pub mod uring;
pub mod wait;

use std::ffi::c_int;

use crate::transcript::{Bytes, Errno, Outcome};

/// A descriptor that is closed only on demand, since cases also use closed ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fd(pub c_int);

/// Its number is left out: sidelane's own descriptors may shift it.
impl std::fmt::Debug for Fd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("fd")
    }
}

fn count(result: impl TryInto<usize>) -> Outcome<usize> {
    result.try_into().map_err(|_| Errno::last())
}

fn done(result: impl TryInto<usize>) -> Outcome<()> {
    count(result).map(drop)
}

fn opened(result: c_int) -> Outcome<Fd> {
    done(result).map(|()| Fd(result))
}

/// What `call` stores in a buffer of `len` bytes.
fn filled(len: usize, call: impl FnOnce(*mut libc::c_void) -> isize) -> Outcome<Bytes> {
    let mut buffer = vec![0; len];
    count(call(buffer.as_mut_ptr().cast())).map(|len| Bytes::first(buffer, len))
}

/// C data in which every pattern of bits is a value.
///
/// # Safety
/// That must be so.
pub unsafe trait Plain: Copy {
    fn zeroed() -> Self {
        // SAFETY: the trait's promise.
        unsafe { std::mem::zeroed() }
    }
}

macro_rules! plain {
    ($($name:ty),*) => {
        // SAFETY: each is made of integers, raw pointers and optional function pointers.
        $(unsafe impl Plain for $name {})*
    };
}

plain!([u32; 9], [u32; 58], libc::sock_fprog);
plain!(c_int, libc::linger, libc::timeval, libc::tcp_info, libc::msghdr, libc::sigaction, libc::sigset_t, libc::fd_set);
