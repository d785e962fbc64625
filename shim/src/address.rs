//! Socket addresses between C and Rust.

use std::net::SocketAddr;

use libc::{sockaddr, sockaddr_storage, socklen_t};
use rustix::net::SocketAddrAny;

/// Room for an address that the kernel is to fill in.
pub struct Room {
    storage: std::mem::MaybeUninit<sockaddr_storage>,
    pub length: socklen_t,
}

impl Room {
    pub fn new() -> Self {
        Self { storage: std::mem::MaybeUninit::uninit(), length: size_of::<sockaddr_storage>() as socklen_t }
    }

    pub fn pointer(&mut self) -> *mut sockaddr {
        self.storage.as_mut_ptr().cast()
    }
}

/// An IPv4 or IPv6 address, if that is what these bytes are.
///
/// # Safety
/// `address` is null or points to `length` bytes.
#[inline(always)]
pub unsafe fn read(address: *const sockaddr, length: socklen_t) -> Option<SocketAddr> {
    let length = length as usize;
    if address.is_null() || !(size_of::<libc::sockaddr_in>()..=size_of::<sockaddr_storage>()).contains(&length) {
        return None;
    }
    // SAFETY: each read is within `length`.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((address.sin_addr.s_addr.to_ne_bytes(), u16::from_be(address.sin_port)).into())
            }
            libc::AF_INET6 if length >= size_of::<libc::sockaddr_in6>() => {
                let address = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((address.sin6_addr.s6_addr, u16::from_be(address.sin6_port)).into())
            }
            _ => None,
        }
    }
}

/// Stores `address` as the kernel does: cut to the room in `length`, which then gives its whole size.
///
/// # Safety
/// `target` is null, or `length` is valid and `target` points to that many bytes.
#[inline(always)]
pub unsafe fn write(address: Option<SocketAddr>, target: *mut sockaddr, length: *mut socklen_t) {
    if target.is_null() {
        return;
    }
    // SAFETY: no more is written than `length` allows.
    unsafe {
        match address {
            None => length.write(0),
            Some(SocketAddr::V4(address)) if *length as usize >= size_of::<libc::sockaddr_in>() => {
                let sin_addr = libc::in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) };
                let (sin_family, sin_port) = (libc::AF_INET as _, address.port().to_be());
                target.cast::<libc::sockaddr_in>().write_unaligned(libc::sockaddr_in {
                    sin_family,
                    sin_port,
                    sin_addr,
                    sin_zero: [0; 8],
                });
                length.write(size_of::<libc::sockaddr_in>() as socklen_t);
            }
            Some(address) => {
                let encoded = SocketAddrAny::from(address);
                let len = encoded.addr_len().min(length.replace(encoded.addr_len()));
                target.cast::<u8>().copy_from_nonoverlapping(encoded.as_ptr().cast(), len as usize);
            }
        }
    }
}
