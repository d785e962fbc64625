//! A TCP connection.

pub(super) mod halves;

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use tokio::net::ToSocketAddrs;

use self::halves::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, WriteHalf};
use super::common::{each_address, forward, into_buf_mut, into_read_buf, registered_socket};
use crate::net::options::tcp_options;
use crate::net::{self, SocketBuilder};
use crate::tokio::registered::{Registered, Registration, Way};

/// As [`tokio::net::TcpStream`].
pub struct TcpStream {
    socket: net::TcpStream,
    registration: Registration,
}

registered_socket!(TcpStream);

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    pub async fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        Self::connect_with(&SocketBuilder::new(), addr).await
    }

    /// [`connect`](Self::connect), with the options and the local address of `builder`. Its timeout does not apply:
    /// use tokio's.
    pub async fn connect_with<A: ToSocketAddrs>(builder: &SocketBuilder, addr: A) -> io::Result<Self> {
        let builder = &builder.clone().nonblocking(true);
        each_address(addr, |remote| async move { Self::once_connected(builder.connect(remote)?).await }).await
    }

    /// Waits for the end of a handshake.
    pub(super) async fn once_connected(socket: net::TcpStream) -> io::Result<Self> {
        let stream = Self::register(socket)?;
        stream.writable().await?;
        stream.take_error()?.map_or(Ok(stream), Err)
    }

    forward! { TcpStream:
        fn accelerate() -> Result<crate::Mode, crate::Error>;
    }

    /// [`readable`](Self::readable) as a poll. Of all polls in one direction, only the waker of the latest is woken.
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_ready(cx, Way::Read)
    }

    /// [`writable`](Self::writable) as a poll.
    pub fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_ready(cx, Way::Write)
    }

    /// Reads what has come, or fails with [`io::ErrorKind::WouldBlock`].
    #[inline]
    pub fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.try_read_vectored(&mut [IoSliceMut::new(buf)])
    }

    /// [`try_read`](Self::try_read) into several buffers.
    #[inline]
    pub fn try_read_vectored(&self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.io().try_call(Way::Read, || (&self.socket).read_vectored(bufs))
    }

    /// [`try_read`](Self::try_read) that appends to `buf`.
    pub fn try_read_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
        into_buf_mut(buf, |room| self.try_read(room))
    }

    /// Writes what there is room for, or fails with [`io::ErrorKind::WouldBlock`].
    #[inline]
    pub fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
        self.try_write_vectored(&[IoSlice::new(buf)])
    }

    /// [`try_write`](Self::try_write) from several buffers.
    #[inline]
    pub fn try_write_vectored(&self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        self.io().try_call(Way::Write, || (&self.socket).write_vectored(bufs))
    }

    /// Reads without removing the bytes, so that the next read gives them again.
    pub async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.io().call(Way::Read, || self.socket.peek(buf)).await
    }

    /// [`peek`](Self::peek) as a poll.
    pub fn poll_peek(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<usize>> {
        self.io().poll_call(cx, Way::Read, || into_read_buf(buf, |room| self.socket.peek(room)))
    }

    /// As [`net::TcpStream::read_timestamped`].
    pub async fn read_timestamped(&self, buf: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
        self.io().call(Way::Read, || self.socket.read_timestamped(buf)).await
    }

    /// Its two directions, for use side by side in one task.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        halves::split(self)
    }

    /// Its two directions, for two tasks. Dropping the one that writes shuts that direction down.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        halves::into_split(self)
    }

    tcp_options!();

    #[inline]
    fn poll_receive(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        self.io().poll_read(cx, room, || into_read_buf(buf, |room| (&self.socket).read(room))).map_ok(drop)
    }

    #[inline]
    fn poll_send(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        self.io().poll_call(cx, Way::Write, || (&self.socket).write_vectored(bufs))
    }

    /// Sends the end of the stream. That a reset has ended it already is no error.
    fn finish(&self) -> io::Result<()> {
        match self.socket.shutdown(Shutdown::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            outcome => outcome,
        }
    }
}

impl AsRef<Self> for TcpStream {
    #[inline]
    fn as_ref(&self) -> &Self {
        self
    }
}

/// `AsyncRead` and `AsyncWrite` for types that are `AsRef<TcpStream>`.
macro_rules! async_traits {
    (read: $($reader:ty),*; write: $($writer:ty),*) => {
        $(impl AsyncRead for $reader {
            #[inline]
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                (*self).as_ref().poll_receive(cx, buf)
            }
        })*

        $(impl AsyncWrite for $writer {
            #[inline]
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(cx, &[IoSlice::new(buf)])
            }

            #[inline]
            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                (*self).as_ref().poll_send(cx, bufs)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            #[inline]
            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready((*self).as_ref().finish())
            }
        })*
    };
}

use async_traits;

async_traits!(read: TcpStream; write: TcpStream);
