//! Calls that take a socket.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, socklen_t};
use socket2::SockAddr;

use super::{Fd, Plain, count, done, filled, opened};
use crate::transcript::{Address, Bytes, Errno, Outcome};

unsafe extern "C" {
    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, capacity: usize, flags: c_int) -> isize;
    fn __recvfrom_chk(
        fd: c_int,
        buffer: *mut c_void,
        len: usize,
        capacity: usize,
        flags: c_int,
        from: *mut sockaddr,
        from_len: *mut socklen_t,
    ) -> isize;
}

/// Lends `call` room for an address, and returns the address if it stored one.
pub(super) fn with_address<T>(
    call: impl FnOnce(*mut sockaddr, *mut socklen_t) -> Outcome<T>,
) -> Outcome<(T, Option<Address>)> {
    // SAFETY: the storage starts as zeros, and a call stores only an address and its length there.
    let (outcome, address) = unsafe { SockAddr::try_init(|storage, len| Ok(call(storage.cast(), len))) }.unwrap();
    Ok((outcome?, address.as_socket().map(Address)))
}

impl Fd {
    pub fn socket(family: c_int, kind: c_int) -> Outcome<Fd> {
        // SAFETY: no memory is passed.
        opened(unsafe { libc::socket(family, kind, 0) })
    }

    pub fn unix_pair() -> (Fd, Fd) {
        let mut ends = [0; 2];
        // SAFETY: there is room for two descriptors.
        done(unsafe { libc::socketpair(libc::AF_UNIX, libc::SOCK_STREAM, 0, ends.as_mut_ptr()) }).unwrap();
        (Fd(ends[0]), Fd(ends[1]))
    }

    pub fn bind(self, address: Address) -> Outcome<()> {
        let address = SockAddr::from(address.0);
        // SAFETY: the pointer and the length are an address's.
        done(unsafe { libc::bind(self.0, address.as_ptr().cast(), address.len()) })
    }

    pub fn connect(self, address: Address) -> Outcome<()> {
        let address = SockAddr::from(address.0);
        // SAFETY: the pointer and the length are an address's.
        done(unsafe { libc::connect(self.0, address.as_ptr().cast(), address.len()) })
    }

    pub fn disconnect(self) -> Outcome<()> {
        let nobody = sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
        // SAFETY: the pointer and the length are an address's.
        done(unsafe { libc::connect(self.0, &nobody, size_of::<sockaddr>() as socklen_t) })
    }

    pub fn listen(self) -> Outcome<()> {
        // SAFETY: no memory is passed.
        done(unsafe { libc::listen(self.0, 64) })
    }

    /// `accept`, or `accept4` if there are flags.
    pub fn accept(self, flags: c_int) -> Outcome<(Fd, Option<Address>)> {
        // SAFETY: there is room for an address.
        with_address(|from, len| unsafe {
            opened(if flags == 0 { libc::accept(self.0, from, len) } else { libc::accept4(self.0, from, len, flags) })
        })
    }

    pub fn local(self) -> Outcome<Address> {
        // SAFETY: there is room for an address.
        Ok(with_address(|address, len| done(unsafe { libc::getsockname(self.0, address, len) }))?.1.unwrap())
    }

    pub fn remote(self) -> Outcome<Address> {
        // SAFETY: there is room for an address.
        Ok(with_address(|address, len| done(unsafe { libc::getpeername(self.0, address, len) }))?.1.unwrap())
    }

    pub fn shutdown(self, how: c_int) -> Outcome<()> {
        // SAFETY: no memory is passed.
        done(unsafe { libc::shutdown(self.0, how) })
    }

    pub fn set<T: Plain>(self, level: c_int, name: c_int, value: T) -> Outcome<()> {
        // SAFETY: the pointer and the length are the value's.
        done(unsafe { libc::setsockopt(self.0, level, name, (&raw const value).cast(), size_of::<T>() as socklen_t) })
    }

    pub fn set_bytes(self, level: c_int, name: c_int, value: &[u8]) -> Outcome<()> {
        // SAFETY: the pointer and the length are a slice's.
        done(unsafe { libc::setsockopt(self.0, level, name, value.as_ptr().cast(), value.len() as socklen_t) })
    }

    pub fn get_as<T: Plain>(self, level: c_int, name: c_int) -> Outcome<T> {
        let (mut value, mut len) = (T::zeroed(), size_of::<T>() as socklen_t);
        // SAFETY: the pointer and the length are the value's, and any bits are valid there.
        done(unsafe { libc::getsockopt(self.0, level, name, (&raw mut value).cast(), &mut len) }).map(|()| value)
    }

    pub fn get(self, level: c_int, name: c_int) -> Outcome<c_int> {
        self.get_as(level, name)
    }

    /// Takes `SO_ERROR`.
    pub fn error(self) -> Outcome<Errno> {
        self.get(libc::SOL_SOCKET, libc::SO_ERROR).map(Errno)
    }

    /// Sets `SO_RCVTIMEO` or `SO_SNDTIMEO`.
    pub fn set_timeout(self, name: c_int, milliseconds: i64) -> Outcome<()> {
        self.set(libc::SOL_SOCKET, name, super::wait::timeval(milliseconds))
    }

    pub fn send(self, bytes: &[u8], flags: c_int) -> Outcome<usize> {
        // SAFETY: the pointer and the length are a slice's.
        count(unsafe { libc::send(self.0, bytes.as_ptr().cast(), bytes.len(), flags) })
    }

    pub fn send_to(self, bytes: &[u8], flags: c_int, to: Address) -> Outcome<usize> {
        let to = SockAddr::from(to.0);
        // SAFETY: the pointers and the lengths are a slice's and an address's.
        count(unsafe { libc::sendto(self.0, bytes.as_ptr().cast(), bytes.len(), flags, to.as_ptr().cast(), to.len()) })
    }

    pub fn recv(self, len: usize, flags: c_int) -> Outcome<Bytes> {
        // SAFETY: the buffer has `len` bytes.
        filled(len, |buffer| unsafe { libc::recv(self.0, buffer, len, flags) })
    }

    pub fn recv_chk(self, len: usize, capacity: usize, flags: c_int) -> Outcome<Bytes> {
        // SAFETY: the buffer has `len` bytes.
        filled(len, |buffer| unsafe { __recv_chk(self.0, buffer, len, capacity, flags) })
    }

    /// Returns the call's own result too, which `MSG_TRUNC` sets apart from the bytes.
    pub fn recv_from(self, len: usize, flags: c_int) -> Outcome<(usize, Bytes, Option<Address>)> {
        let mut buffer = vec![b'.'; len];
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: the buffer has `len` bytes, and there is room for an address.
        let (got, from) =
            with_address(|from, room| count(unsafe { libc::recvfrom(self.0, start, len, flags, from, room) }))?;
        Ok((got, Bytes::first(buffer, got), from))
    }

    pub fn recv_from_chk(self, len: usize, capacity: usize) -> Outcome<(Bytes, Option<Address>)> {
        with_address(|from, room| {
            // SAFETY: the buffer has `len` bytes, and there is room for an address.
            filled(len, |buffer| unsafe { __recvfrom_chk(self.0, buffer, len, capacity, 0, from, room) })
        })
    }
}
