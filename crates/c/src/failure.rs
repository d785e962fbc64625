//! Errors as C has them: a negative errno, and a text to ask for.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::io::{self, ErrorKind};

use sidelane::Reason;

thread_local! {
    static LATEST: RefCell<CString> = RefCell::default();
}

pub(crate) fn invalid(message: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn errno(error: &io::Error) -> c_int {
    let reason = error.get_ref().and_then(|cause| cause.downcast_ref::<sidelane::Error>()?.reason());
    error.raw_os_error().unwrap_or(match (reason, error.kind()) {
        (Some(Reason::UnknownInterface), _) => libc::ENODEV,
        (Some(Reason::AgentGone), _) => libc::ENETDOWN,
        (Some(Reason::NoRoute), _) | (_, ErrorKind::NetworkUnreachable) => libc::ENETUNREACH,
        (_, ErrorKind::AddrInUse) => libc::EADDRINUSE,
        (_, ErrorKind::AddrNotAvailable) => libc::EADDRNOTAVAIL,
        (_, ErrorKind::BrokenPipe) => libc::EPIPE,
        (_, ErrorKind::ConnectionAborted) => libc::ECONNABORTED,
        (_, ErrorKind::ConnectionRefused) => libc::ECONNREFUSED,
        (_, ErrorKind::ConnectionReset) => libc::ECONNRESET,
        (_, ErrorKind::HostUnreachable) => libc::EHOSTUNREACH,
        (_, ErrorKind::InvalidInput) => libc::EINVAL,
        (_, ErrorKind::NotConnected) => libc::ENOTCONN,
        (_, ErrorKind::PermissionDenied) => libc::EACCES,
        (_, ErrorKind::ResourceBusy) => libc::EBUSY,
        (_, ErrorKind::TimedOut) => libc::ETIMEDOUT,
        (_, ErrorKind::Unsupported) => libc::EOPNOTSUPP,
        (_, ErrorKind::WouldBlock) => libc::EAGAIN,
        _ => libc::EIO,
    })
}

/// Keeps the error's text, and returns what the call does.
#[cold]
pub(crate) fn note(error: &io::Error) -> c_int {
    // The thread's storage has gone if the call comes from a destructor, as at the exit.
    let _ = LATEST.try_with(|latest| latest.replace(text(error)));
    -errno(error)
}

pub(crate) fn latest() -> *const c_char {
    LATEST.try_with(|latest| latest.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) fn text(message: &impl ToString) -> CString {
    CString::new(message.to_string().replace('\0', " ")).unwrap_or_default()
}
