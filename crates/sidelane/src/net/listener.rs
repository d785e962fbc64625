//! Listening, which is the kernel's.

use std::iter::FusedIterator;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SocketFlags, acceptfrom_with};
use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::calls;

use super::TcpStream;
use super::common::conversions;
use super::followed::Followed;
use super::handle::Handle;
use crate::process;

/// A TCP socket that listens, as [`std::net::TcpListener`]. The connections that it accepts are accelerated.
///
/// The listener itself stays in the kernel, so its descriptor is free to use.
///
/// ```no_run
/// use sidelane::net::TcpListener;
///
/// for stream in TcpListener::bind("0.0.0.0:7000")?.incoming() {
///     let stream = stream?;
///     std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct TcpListener {
    /// The runtime only lists it, and knows which options its connections inherit.
    followed: Option<Followed>,
    socket: std::net::TcpListener,
}

impl TcpListener {
    /// A conversion does not start sidelane, since the program may have yet to give its settings.
    fn new(socket: std::net::TcpListener) -> Self {
        let fd = socket.as_raw_fd();
        let followed = process::has_started().then(|| calls::adopt(fd)).flatten();
        Self { followed: followed.map(|followed| Followed::new(followed, fd)), socket }
    }

    /// Makes a new socket that is bound listen.
    pub(crate) fn listen(handle: Handle, backlog: u32) -> io::Result<Self> {
        let (followed, fd) = handle.into_parts();
        let listener = Self { followed, socket: fd.into() };
        rustix::net::listen(&listener.socket, backlog.try_into().unwrap_or(i32::MAX))?;
        listener.followed.iter().for_each(|followed| calls::hand_back(&followed.socket, Reason::Listening));
        Ok(listener)
    }

    /// Listens on the first of the addresses that can be bound. Port 0 lets the kernel choose.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        process::ensure_started()?;
        std::net::TcpListener::bind(addr).map(Self::new)
    }

    /// Waits for a connection, and gives it with its peer's address.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.accept_with(SocketFlags::empty())
    }

    pub(crate) fn accept_with(&self, flags: SocketFlags) -> io::Result<(TcpStream, SocketAddr)> {
        process::ensure_started()?;
        let born = sidelane_runtime::process::epoch();
        let (fd, peer) = retry_on_intr(|| acceptfrom_with(&self.socket, flags | SocketFlags::CLOEXEC))?;
        let peer = peer.ok_or(Errno::INVAL)?.try_into()?;
        let handle = Handle::new(fd, Protocol::Tcp, peer, born);
        if let (Some(socket), Some(listener)) = (handle.socket(), &self.followed) {
            calls::inherit_options(socket, &listener.socket);
        }
        handle.established();
        Ok((TcpStream(handle), peer))
    }

    /// An endless iterator that calls [`accept`](Self::accept).
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// The address on which it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Another handle to the same socket.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.socket.try_clone().map(Self::new)
    }

    /// Makes [`accept`](Self::accept) fail with [`io::ErrorKind::WouldBlock`] rather than wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.socket.set_nonblocking(nonblocking)
    }

    /// Sets `IP_TTL`, the time to live of the packets that it sends.
    pub fn set_ttl(&self, ttl: u32) -> io::Result<()> {
        self.socket.set_ttl(ttl)
    }

    /// Reads `IP_TTL`.
    pub fn ttl(&self) -> io::Result<u32> {
        self.socket.ttl()
    }

    /// Takes `SO_ERROR`, the error that the next call would give.
    pub fn take_error(&self) -> io::Result<Option<io::Error>> {
        self.socket.take_error()
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.socket.fmt(f)
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl From<OwnedFd> for TcpListener {
    fn from(fd: OwnedFd) -> Self {
        Self::new(fd.into())
    }
}

impl From<TcpListener> for OwnedFd {
    fn from(listener: TcpListener) -> Self {
        listener.socket.into()
    }
}

conversions!(TcpListener);

/// The connections of a [`TcpListener`], from [`TcpListener::incoming`].
#[derive(Debug)]
#[must_use = "iterators are lazy and do nothing unless consumed"]
pub struct Incoming<'a>(&'a TcpListener);

impl Iterator for Incoming<'_> {
    type Item = io::Result<TcpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

impl FusedIterator for Incoming<'_> {}
