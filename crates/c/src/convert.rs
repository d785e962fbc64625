//! From C's pointers to references, slices and addresses, and back.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use socket2::{SockAddr, SockAddrStorage};

use crate::failure::invalid;

/// Where a call leaves its result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[inline]
pub(crate) fn given<T>(pointer: Option<T>) -> io::Result<T> {
    pointer.ok_or_else(|| invalid("an argument is null"))
}

/// # Safety
/// Unless `start` is null, it must lead to `len` bytes that last for `'a`.
#[inline]
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> io::Result<&'a [u8]> {
    if len == 0 {
        return Ok(&[]);
    }
    isize::try_from(len).map_err(|_| invalid("a length is negative"))?;
    // SAFETY: the caller says so.
    given((!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start.cast(), len) }))
}

/// # Safety
/// As for [`bytes`].
#[inline]
pub(crate) unsafe fn address(start: *const sockaddr, len: socklen_t) -> io::Result<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = len.min(storage.size_of());
    // SAFETY: the caller says so. Any bytes make a `sockaddr_storage`, and socket2 reads one by its family.
    let address = unsafe {
        let from = bytes(start.cast(), len as usize)?;
        storage.view_as::<[u8; size_of::<sockaddr_storage>()]>()[..from.len()].copy_from_slice(from);
        SockAddr::new(storage, len)
    };
    let least = if address.is_ipv4() { size_of::<sockaddr_in>() } else { size_of::<sockaddr_in6>() };
    let whole = address.as_socket().filter(|_| len as usize >= least);
    whole.ok_or_else(|| invalid("the address is no whole `sockaddr_in` or `sockaddr_in6`"))
}

pub(crate) fn stored(address: SocketAddr) -> sockaddr_storage {
    // SAFETY: that is the type of the storage.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}
