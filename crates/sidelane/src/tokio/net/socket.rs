//! A TCP socket that has yet to connect or listen.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;
use std::{fmt, io};

use sidelane_flow::Protocol;

use super::listener::TcpListener;
use super::stream::TcpStream;
use crate::net;
use crate::net::handle::Handle;
use crate::net::options::{socket_options, tcp_options};

/// As [`tokio::net::TcpSocket`].
pub struct TcpSocket(Handle);

impl TcpSocket {
    /// One for IPv4.
    pub fn new_v4() -> io::Result<Self> {
        Self::like((Ipv4Addr::UNSPECIFIED, 0).into())
    }

    /// One for IPv6.
    pub fn new_v6() -> io::Result<Self> {
        Self::like((Ipv6Addr::UNSPECIFIED, 0).into())
    }

    /// Takes over a socket that is not connected, and that the caller has made non-blocking.
    pub fn from_std_stream(std_stream: std::net::TcpStream) -> Self {
        Self(Handle::adopt(std_stream.into(), Protocol::Tcp))
    }

    /// Gives it the address of this end.
    pub fn bind(&self, addr: SocketAddr) -> io::Result<()> {
        self.0.bind(addr)
    }

    /// Connects to `addr`.
    pub async fn connect(self, addr: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::once_connected(net::TcpStream::dial(self.0, addr, None)?).await
    }

    /// Listens, with room for `backlog` connections that wait to be accepted.
    #[track_caller]
    pub fn listen(self, backlog: u32) -> io::Result<TcpListener> {
        TcpListener::register(net::TcpListener::listen(self.0, backlog)?)
    }

    socket_options!();
    tcp_options!();

    fn like(address: SocketAddr) -> io::Result<Self> {
        let handle = Handle::open(address, Protocol::Tcp)?;
        handle.set_nonblocking(true).map(|()| Self(handle))
    }

    fn handle(&self) -> &Handle {
        &self.0
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.lend()
    }
}

impl AsRawFd for TcpSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for TcpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.show(f.debug_struct("TcpSocket"), None)
    }
}
