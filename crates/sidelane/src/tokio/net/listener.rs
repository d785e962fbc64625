//! Listening, which is the kernel's, and so waits in tokio's own reactor.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::task::{Context, Poll, ready};

use rustix::net::SocketFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::ToSocketAddrs;

use super::common::{conversions, each_address, forward};
use super::stream::TcpStream;
use crate::net::{self, SocketBuilder};

/// As [`tokio::net::TcpListener`]. The connections that it accepts are accelerated.
pub struct TcpListener {
    /// It is dropped before the socket is closed.
    readiness: AsyncFd<RawFd>,
    socket: net::TcpListener,
}

impl TcpListener {
    /// Listens on the first of the addresses that can be bound. Port 0 lets the kernel choose.
    pub async fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        each_address(addr, |local| async move { Self::register(SocketBuilder::new().nonblocking(true).listen(local)?) })
            .await
    }

    /// Waits for a connection, and gives it with its peer's address.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.readiness.async_io(Interest::READABLE, |_| self.take()).await
    }

    /// [`accept`](Self::accept) as a poll. Only the waker of the latest is woken.
    pub fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        loop {
            if let Ok(outcome) = ready!(self.readiness.poll_read_ready(cx))?.try_io(|_| self.take()) {
                return Poll::Ready(outcome);
            }
        }
    }

    /// Takes over a listener of std's, and makes it non-blocking.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    #[track_caller]
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        net::TcpListener::from(listener).try_into()
    }

    /// Gives it as std's. It stays non-blocking.
    pub fn into_std(self) -> io::Result<std::net::TcpListener> {
        drop(self.readiness);
        Ok(self.socket.into())
    }

    forward! { TcpListener:
        fn local_addr() -> io::Result<SocketAddr>;
        fn ttl() -> io::Result<u32>;
        fn set_ttl(ttl: u32) -> io::Result<()>;
        fn take_error() -> io::Result<Option<io::Error>>;
    }

    #[track_caller]
    pub(super) fn register(socket: net::TcpListener) -> io::Result<Self> {
        // SAFETY: the listener holds the descriptor's owner, and drops it later.
        let readiness = unsafe { AsyncFd::register_with_interest(socket.as_raw_fd(), Interest::READABLE) }?;
        Ok(Self { readiness, socket })
    }

    fn take(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.socket.accept_with(SocketFlags::NONBLOCK)?;
        Ok((TcpStream::register(stream)?, peer))
    }
}

conversions!(TcpListener);
