//! What the socket types have in common.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;

use bytes::BufMut;
use tokio::io::ReadBuf;
use tokio::net::{ToSocketAddrs, lookup_host};

use crate::net::no_address;

/// Tries each address in turn, and gives the first success or the last error.
pub(super) async fn each_address<T, F: Future<Output = io::Result<T>>>(
    addr: impl ToSocketAddrs,
    attempt: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let mut last = None;
    for address in lookup_host(addr).await? {
        match attempt(address).await {
            Err(error) => last = Some(error),
            success => return success,
        }
    }
    Err(last.unwrap_or_else(no_address))
}

/// What a receive gives: a length, and perhaps more.
pub(super) trait Length {
    fn length(&self) -> usize;
}

impl Length for usize {
    #[inline]
    fn length(&self) -> usize {
        *self
    }
}

impl Length for (usize, SocketAddr) {
    #[inline]
    fn length(&self) -> usize {
        self.0
    }
}

/// Has `receive`, which must be one of this crate's, append to `buf`.
#[inline]
pub(super) fn into_read_buf<R: Length>(
    buf: &mut ReadBuf<'_>,
    receive: impl FnOnce(&mut [u8]) -> io::Result<R>,
) -> io::Result<R> {
    // SAFETY: a receive only writes to its buffer, and has written as many bytes as it says.
    let received = unsafe {
        let received = receive(writable(buf.unfilled_mut()))?;
        buf.assume_init(received.length());
        received
    };
    buf.advance(received.length());
    Ok(received)
}

/// As [`into_read_buf`].
#[inline]
pub(super) fn into_buf_mut<R: Length>(
    buf: &mut impl BufMut,
    receive: impl FnOnce(&mut [u8]) -> io::Result<R>,
) -> io::Result<R> {
    // SAFETY: a receive only writes to its buffer, and has written as many bytes as it says.
    unsafe {
        let received = receive(writable(buf.chunk_mut().as_uninit_slice_mut()))?;
        buf.advance_mut(received.length());
        Ok(received)
    }
}

/// Zeroing the room would cost more than a small message does.
///
/// # Safety
/// No byte may be read before it is written.
#[inline]
unsafe fn writable(room: &mut [MaybeUninit<u8>]) -> &mut [u8] {
    // SAFETY: the layouts are the same, and the caller reads nothing that is not initialised.
    unsafe { std::slice::from_raw_parts_mut(room.as_mut_ptr().cast(), room.len()) }
}

/// Methods that are those of the blocking socket, `self.socket`.
macro_rules! forward {
    ($name:ident: $(fn $method:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`net::", stringify!($name), "::", stringify!($method), "`].")]
        pub fn $method(&self, $($argument: $kind),*) -> $result {
            self.socket.$method($($argument),*)
        }
    )*};
}

/// What `TcpStream` and `UdpSocket` share. Each is a `socket` and its `registration`.
macro_rules! registered_socket {
    ($name:ident) => {
        impl $name {
            /// Takes over a socket of std's, and makes it non-blocking.
            ///
            /// # Panics
            /// Outside a runtime that has I/O enabled.
            #[track_caller]
            pub fn from_std(socket: std::net::$name) -> io::Result<Self> {
                net::$name::from(socket).try_into()
            }

            /// Hands the socket to the kernel, and gives it as std's. It stays non-blocking.
            pub fn into_std(self) -> io::Result<std::net::$name> {
                self.registration.end(self.socket.handle()).map(|()| self.socket.into())
            }

            /// Waits until it may be ready in one of these ways. A call may then still find that it would block.
            pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
                self.io().ready(interest).await
            }

            /// Waits until there may be something to read.
            pub async fn readable(&self) -> io::Result<()> {
                self.ready(Interest::READABLE).await.map(drop)
            }

            /// Waits until there may be room to write.
            pub async fn writable(&self) -> io::Result<()> {
                self.ready(Interest::WRITABLE).await.map(drop)
            }

            /// Calls `f` if the socket may be ready. If that gives `WouldBlock`, it no longer counts as ready.
            pub fn try_io<R>(&self, interest: Interest, f: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
                self.io().try_io(interest, f)
            }

            /// Calls `f` whenever the socket may be ready, until it gives something other than `WouldBlock`.
            pub async fn async_io<R>(&self, interest: Interest, f: impl FnMut() -> io::Result<R>) -> io::Result<R> {
                self.io().async_io(interest, f).await
            }

            forward! { $name:
                fn peer_addr() -> io::Result<SocketAddr>;
                fn acceleration() -> Result<$crate::Mode, $crate::Error>;
            }

            $crate::net::options::socket_options!();

            /// `socket` must not block.
            #[track_caller]
            pub(super) fn register(socket: net::$name) -> io::Result<Self> {
                Ok(Self { registration: Registration::new(socket.handle())?, socket })
            }

            #[inline]
            fn handle(&self) -> &$crate::net::handle::Handle {
                self.socket.handle()
            }

            #[inline]
            fn io(&self) -> Registered<'_> {
                self.registration.with(self.socket.handle())
            }
        }

        $crate::tokio::net::common::conversions!($name);
    };
}

/// The traits of a type that has `register` and a `socket`.
macro_rules! conversions {
    ($name:ident) => {
        /// Makes the socket non-blocking. It panics outside a runtime that has I/O enabled.
        impl TryFrom<net::$name> for $name {
            type Error = io::Error;

            #[track_caller]
            fn try_from(socket: net::$name) -> io::Result<Self> {
                socket.set_nonblocking(true)?;
                Self::register(socket)
            }
        }

        impl TryFrom<std::net::$name> for $name {
            type Error = io::Error;

            #[track_caller]
            fn try_from(socket: std::net::$name) -> io::Result<Self> {
                Self::from_std(socket)
            }
        }

        impl std::os::fd::AsFd for $name {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.socket.as_fd()
            }
        }

        impl std::os::fd::AsRawFd for $name {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                self.socket.as_raw_fd()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.socket.fmt(f)
            }
        }
    };
}

pub(super) use {conversions, forward, registered_socket};
