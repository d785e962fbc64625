//! [`mio::net`], accelerated. Each type is its namesake of [`crate::net`] made non-blocking, and dereferences to that.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use mio::event::Source;
pub use mio::net::{UnixDatagram, UnixListener, UnixStream};
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use rustix::net::SocketFlags;
use sidelane_runtime::{Event, Operation, thread};

use super::poll::set_of;
use crate::net::{self, SocketBuilder};

macro_rules! wrappers {
    ($($name:ident)*) => {$(
        #[doc = concat!("As [`mio::net::", stringify!($name), "`].")]
        #[derive(Debug)]
        pub struct $name(net::$name);

        impl $name {
            /// Takes over a socket, which the caller has made non-blocking.
            pub fn from_std(socket: std::net::$name) -> Self {
                Self(socket.into())
            }
        }

        /// The caller has made it non-blocking, as [`SocketBuilder::nonblocking`] does.
        impl From<net::$name> for $name {
            fn from(socket: net::$name) -> Self {
                Self(socket)
            }
        }

        impl From<$name> for std::net::$name {
            fn from(socket: $name) -> Self {
                socket.0.into()
            }
        }

        impl From<$name> for OwnedFd {
            fn from(socket: $name) -> Self {
                socket.0.into()
            }
        }

        impl Deref for $name {
            type Target = net::$name;

            #[inline]
            fn deref(&self) -> &net::$name {
                &self.0
            }
        }

        impl AsFd for $name {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.as_fd()
            }
        }

        impl AsRawFd for $name {
            fn as_raw_fd(&self) -> RawFd {
                self.0.as_raw_fd()
            }
        }

        impl Source for $name {
            fn register(&mut self, registry: &Registry, token: Token, interests: Interest) -> io::Result<()> {
                self.control(registry, Operation::Add(event(token, interests)))
                    .unwrap_or_else(|| SourceFd(&self.as_raw_fd()).register(registry, token, interests))
            }

            fn reregister(&mut self, registry: &Registry, token: Token, interests: Interest) -> io::Result<()> {
                self.control(registry, Operation::Modify(event(token, interests)))
                    .unwrap_or_else(|| SourceFd(&self.as_raw_fd()).reregister(registry, token, interests))
            }

            fn deregister(&mut self, registry: &Registry) -> io::Result<()> {
                self.control(registry, Operation::Delete)
                    .unwrap_or_else(|| SourceFd(&self.as_raw_fd()).deregister(registry))
            }
        }
    )*};
}

wrappers!(TcpListener TcpStream UdpSocket);

fn event(token: Token, interests: Interest) -> Event {
    let flags = (i32::from(interests.is_readable()) * (libc::EPOLLIN | libc::EPOLLRDHUP))
        | (i32::from(interests.is_writable()) * libc::EPOLLOUT)
        | (i32::from(interests.is_priority()) * libc::EPOLLPRI);
    Event { events: (flags | libc::EPOLLET) as u32, data: token.0 as u64 }
}

fn nonblocking() -> SocketBuilder {
    SocketBuilder::new().nonblocking(true)
}

impl TcpListener {
    /// Listens on `addr`.
    pub fn bind(addr: SocketAddr) -> io::Result<Self> {
        nonblocking().listen(addr).map(Self)
    }

    /// Takes a connection that waits, and gives it with its peer's address.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.0.accept_with(SocketFlags::NONBLOCK).map(|(stream, peer)| (TcpStream(stream), peer))
    }

    /// A listener is the kernel's, so mio registers it.
    fn control(&self, _: &Registry, _: Operation) -> Option<io::Result<()>> {
        thread::current().touch_kernel();
        None
    }
}

impl TcpStream {
    /// Begins to connect. That has ended once the stream is writable, and `take_error` tells how.
    pub fn connect(addr: SocketAddr) -> io::Result<Self> {
        nonblocking().connect(addr).map(Self)
    }

    /// `None` if the registry is not one of ours.
    fn control(&self, registry: &Registry, operation: Operation) -> Option<io::Result<()>> {
        set_of(registry).map(|epoll| self.0.handle().control(&epoll, operation))
    }
}

impl UdpSocket {
    /// Binds to `addr`.
    pub fn bind(addr: SocketAddr) -> io::Result<Self> {
        nonblocking().bind_udp(addr).map(Self)
    }

    /// `None` if the registry is not one of ours.
    fn control(&self, registry: &Registry, operation: Operation) -> Option<io::Result<()>> {
        set_of(registry).map(|epoll| self.0.handle().control(&epoll, operation))
    }
}

net::stream::read_and_write!(TcpStream, &TcpStream);
