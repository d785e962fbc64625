//! The calling thread's `errno`.

use std::cell::Cell;
use std::ffi::c_int;

use rustix::io::Errno;

#[inline]
pub fn errno() -> &'static Cell<c_int> {
    // SAFETY: the location lives as long as the thread, and a `Cell` does not leave its thread.
    unsafe { &*libc::__errno_location().cast() }
}

/// Sets `errno` and gives -1.
pub fn fail<R: From<i8>>(error: Errno) -> R {
    errno().set(error.raw_os_error());
    R::from(-1)
}
