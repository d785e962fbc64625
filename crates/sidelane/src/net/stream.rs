//! A TCP connection.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant, SystemTime};

use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::calls;

use super::common::{handle_conversions, socket_methods};
use super::each_address;
use super::handle::Handle;
use super::options::tcp_options;
use crate::{Error, Mode, process};

/// How long [`TcpStream::accelerate`] waits for a cause that passes by itself.
const PATIENCE: Duration = Duration::from_secs(2);

/// A TCP connection, as [`std::net::TcpStream`].
///
/// Under the default profile it is promoted as soon as it is established, and a call that waits spins.
///
/// ```no_run
/// use std::io::Write;
/// use sidelane::net::TcpStream;
///
/// let mut stream = TcpStream::connect("192.0.2.7:7000")?;
/// stream.set_nodelay(true)?;
/// if let Err(why) = stream.acceleration() {
///     eprintln!("{why}");
/// }
/// stream.write_all(b"hello")?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct TcpStream(pub(crate) Handle);

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    pub fn connect<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        each_address(addr, |address| Self::dial(Handle::open(address, Protocol::Tcp)?, address, None))
    }

    /// Connects to `addr`, or fails with [`io::ErrorKind::TimedOut`] after `timeout`. Zero is an error.
    pub fn connect_timeout(addr: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        Self::dial(Handle::open(*addr, Protocol::Tcp)?, *addr, Some(timeout))
    }

    /// Connects a new socket. One that does not block may still be shaking hands afterwards.
    pub(crate) fn dial(handle: Handle, address: SocketAddr, timeout: Option<Duration>) -> io::Result<Self> {
        if handle.shake_hands(address, timeout)? {
            handle.established();
        }
        Ok(Self(handle))
    }

    /// Demands acceleration: promotes the connection now, whatever the profile, or says why that cannot be.
    ///
    /// It waits up to two seconds for a cause that passes by itself, such as a recent fork, and a quarter of a
    /// second for a peer on this host to ask too. After an error the connection works on the kernel.
    /// After a success it may still be handed back later, as when its route changes.
    ///
    /// After [`as_fd`](AsFd::as_fd) or `as_raw_fd`, the call says that the descriptor which they gave is no longer used.
    pub fn accelerate(&self) -> Result<Mode, Error> {
        self.0.reclaim()?;
        let Some(socket) = self.0.socket() else { return self.acceleration() };
        let started = Instant::now();
        loop {
            match calls::promote(socket) {
                Ok(()) => return self.acceleration(),
                Err(Reason::Forked | Reason::InUse | Reason::Attaching | Reason::NoNeighbour)
                    if started.elapsed() < PATIENCE =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Err(Reason::PlainPeer) if started.elapsed() < PATIENCE / 8 => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                Err(reason) => return Err(process::in_kernel(reason)),
            }
        }
    }

    /// Closes one or both directions. The kernel carries the connection from then on.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }

    /// Reads without removing the bytes, so that the next read gives them again.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.receive(&mut [IoSliceMut::new(buf)], true).map(|(len, _)| len)
    }

    /// Reads, and tells when the last of the bytes arrived if [timestamps](Self::set_timestamps) were on by then.
    #[inline]
    pub fn read_timestamped(&self, buf: &mut [u8]) -> io::Result<(usize, Option<SystemTime>)> {
        let received = self.0.receive_with(&mut [IoSliceMut::new(buf)], 0)?;
        Ok((received.len, received.time.map(Into::into)))
    }

    socket_methods!();
    tcp_options!();
}

/// `Read` and `Write` for types that have `handle`.
macro_rules! read_and_write {
    ($($stream:ty),*) => {$(
        impl Read for $stream {
            #[inline]
            fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(buf)])
            }

            #[inline]
            fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                self.handle().receive(bufs, false).map(|(len, _)| len)
            }
        }

        impl Write for $stream {
            #[inline]
            fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
                self.write_vectored(&[IoSlice::new(buf)])
            }

            #[inline]
            fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
                self.handle().send(bufs, None)
            }

            #[inline]
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
    )*};
}

#[cfg(feature = "mio")]
pub(crate) use read_and_write;

read_and_write!(TcpStream, &TcpStream);
handle_conversions!(TcpStream, Protocol::Tcp);

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.show(f.debug_struct("TcpStream"), self.peer_addr().ok())
    }
}
