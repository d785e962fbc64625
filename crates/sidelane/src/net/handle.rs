//! A descriptor that the runtime follows. Each call finishes in the runtime or becomes a system call here.
//!
//! The system calls are raw, so a shim that is preloaded into the same program never hears of these sockets.

use std::ffi::c_long;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, fcntl_dupfd_cloexec, ioctl_fionbio, retry_on_intr};
use rustix::net::sockopt::{Timeout, socket_error, socket_timeout};
use rustix::net::{AddressFamily, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType};
use sidelane_flow::Mode;
use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::process::Epoch;
use sidelane_runtime::{Destination, Direction, Epoll, Operation, Received, Socket, Status, Stop, Visit, calls};

use super::followed::Followed;
use super::{ZERO_TIMEOUT, invalid};
use crate::{Error, process};

/// The kernel's `UIO_MAXIOV`. Like std, we leave out the buffers beyond it.
const MOST_PARTS: usize = 1024;

pub(crate) struct Handle {
    /// Absent if sidelane could not start, so that there is only the kernel. It is dropped before `fd` is closed.
    followed: Option<Followed>,
    fd: OwnedFd,
}

impl Handle {
    /// Opens a socket of the family of `address`.
    pub(crate) fn open(address: SocketAddr, protocol: Protocol) -> io::Result<Self> {
        process::ensure_started()?;
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let kind = if protocol == Protocol::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
        let born = sidelane_runtime::process::epoch();
        Ok(Self::new(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?, protocol, address, born))
    }

    /// Follows a socket that has carried nothing. It is this process's alone for as long as the epoch lasts.
    pub(super) fn new(fd: OwnedFd, protocol: Protocol, address: SocketAddr, born: Epoch) -> Self {
        let socket = Socket::new(fd.as_raw_fd(), protocol, address.is_ipv6(), born);
        Self::following(fd, Some(socket))
    }

    /// Promotes a connection that has just been established, if the profile says so.
    pub(super) fn established(&self) {
        self.socket().into_iter().for_each(calls::established);
    }

    /// Follows a socket of unknown history.
    pub(crate) fn adopt(fd: OwnedFd, protocol: Protocol) -> Self {
        // A preloaded shim may have the socket in a lane of its own. It lets go when it sees its descriptor closed.
        let fd = fcntl_dupfd_cloexec(&fd, 3).unwrap_or(fd);
        let socket = process::ensure_started().ok().and_then(|()| calls::adopt(fd.as_raw_fd()));
        let handle = Self::following(fd, socket.filter(|socket| socket.protocol() == protocol));
        match handle.socket() {
            Some(socket) if handle.has_stranger() => calls::hand_back(socket, Reason::DescriptorTaken),
            Some(socket) => calls::established(socket),
            None => {}
        }
        handle
    }

    fn following(fd: OwnedFd, socket: Option<Arc<Socket>>) -> Self {
        Self { followed: socket.map(|socket| Followed::new(socket, fd.as_raw_fd())), fd }
    }

    #[inline]
    pub(crate) fn socket(&self) -> Option<&Arc<Socket>> {
        self.followed.as_ref().map(|followed| &followed.socket)
    }

    pub(super) fn try_clone(&self) -> io::Result<Self> {
        let fd = fcntl_dupfd_cloexec(&self.fd, 3)?;
        self.socket().inspect(|socket| socket.duplicated(fd.as_raw_fd()));
        Ok(Self::following(fd, self.socket().cloned()))
    }

    /// The descriptor, for calls that the runtime will not see.
    pub(crate) fn lend(&self) -> BorrowedFd<'_> {
        self.socket().inspect(|socket| calls::hand_back(socket, Reason::DescriptorTaken));
        self.fd.as_fd()
    }

    /// The same, for the length of `work`.
    pub(crate) fn with_fd<R>(&self, work: impl FnOnce(BorrowedFd<'_>) -> R) -> R {
        match self.socket() {
            Some(socket) => calls::lend(socket, || (work(self.fd.as_fd()), self.has_stranger())),
            None => work(self.fd.as_fd()),
        }
    }

    /// Undoes [`Handle::lend`], unless the descriptor has a duplicate.
    pub(super) fn reclaim(&self) -> Result<(), Error> {
        match self.socket().filter(|socket| calls::is_taken(socket)) {
            Some(_) if self.has_stranger() => return Err(process::in_kernel(Reason::DescriptorTaken)),
            Some(socket) => calls::reclaim(socket),
            None => {}
        }
        Ok(())
    }

    /// Whether this process may have a descriptor for the socket that is no clone of ours. The agent looks only at other
    /// processes.
    fn has_stranger(&self) -> bool {
        let own = format!("/proc/thread-self/fd/{}", self.fd.as_raw_fd());
        let (Ok(target), Ok(all)) = (fs::read_link(own), fs::read_dir("/proc/thread-self/fd")) else { return true };
        let found = all.flatten().filter(|entry| fs::read_link(entry.path()).is_ok_and(|other| other == target));
        found.count() > self.socket().map_or(1, |socket| calls::descriptors(socket))
    }

    pub(super) fn into_fd(self) -> OwnedFd {
        self.lend();
        self.into_parts().1
    }

    pub(super) fn into_parts(self) -> (Option<Followed>, OwnedFd) {
        (self.followed, self.fd)
    }

    pub(super) fn acceleration(&self) -> Result<Mode, Error> {
        let status = || self.socket().map(calls::status);
        // Nothing may have told the runtime yet that a non-blocking connect has ended.
        if status() == Some(Status::InKernel(Reason::NotConnected)) {
            self.established();
        }
        match status() {
            Some(Status::Accelerated(mode)) => Ok(mode),
            Some(Status::InKernel(reason)) => Err(process::in_kernel(reason)),
            None => process::ensure_started().and_then(|()| Err(process::in_kernel(Reason::UnseenUse))),
        }
    }

    /// Returns the length, and the sender of a datagram.
    #[inline]
    pub(crate) fn receive(&self, parts: &mut [IoSliceMut<'_>], peek: bool) -> io::Result<(usize, Option<SocketAddr>)> {
        self.receive_with(parts, if peek { libc::MSG_PEEK } else { 0 }).map(|received| (received.len, received.from))
    }

    /// As [`Handle::receive`] with these `MSG_*` flags, and with all that is known of what came.
    #[inline]
    pub(super) fn receive_with(&self, parts: &mut [IoSliceMut<'_>], flags: i32) -> io::Result<Received> {
        let (count, peek) = (parts.len().min(MOST_PARTS), flags & libc::MSG_PEEK != 0);
        let parts = &mut parts[..count];
        let visit = match self.socket().map(|socket| calls::receive(socket, parts, flags)).transpose() {
            Ok(Some(received)) => return Ok(received),
            Ok(None) => None,
            Err(stop) => Some(visit_after(stop)?),
        };
        let received = sidelane_runtime::receive_from_kernel(self.fd.as_fd(), parts, flags)?;
        if let Some(mut visit) = visit.filter(|_| !peek) {
            visit.count(Direction::Receive, received.len, received.from);
            visit.finish();
        }
        Ok(received)
    }

    #[inline]
    pub(crate) fn send(&self, parts: &[IoSlice<'_>], to: Option<SocketAddr>) -> io::Result<usize> {
        self.send_with(parts, to, 0)
    }

    /// `hints` are `MSG_*` flags for the runtime alone.
    #[inline]
    pub(super) fn send_with(&self, parts: &[IoSlice<'_>], to: Option<SocketAddr>, hints: i32) -> io::Result<usize> {
        let (parts, flags) = (&parts[..parts.len().min(MOST_PARTS)], SendFlags::NOSIGNAL);
        let destination = Destination { to, ..Destination::default() };
        let send = |socket| calls::send(socket, parts, &destination, flags.bits() as i32 | hints);
        let visit = match self.socket().map(send).transpose() {
            Ok(Some(len)) => return Ok(len),
            Ok(None) => None,
            Err(stop) => Some(visit_after(stop)?),
        };
        let control = &mut SendAncillaryBuffer::default();
        let len = match to {
            Some(to) => rustix::net::sendmsg_addr(&self.fd, &to, parts, control, flags)?,
            None => rustix::net::sendmsg(&self.fd, parts, control, flags)?,
        };
        if let Some(mut visit) = visit {
            visit.count(Direction::Send, len, to);
            visit.finish();
        }
        Ok(len)
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<()> {
        Ok(rustix::net::bind(&self.fd, &address)?)
    }

    /// Connects a new TCP socket, and says whether the handshake has ended. One that blocks waits for that, for up to
    /// `timeout`.
    pub(super) fn shake_hands(&self, address: SocketAddr, timeout: Option<Duration>) -> io::Result<bool> {
        let (fd, started) = (&self.fd, Instant::now());
        let connect = || match retry_on_intr(|| rustix::net::connect(fd, &address)) {
            Ok(()) | Err(Errno::ISCONN) => Ok(true),
            Err(Errno::INPROGRESS) => Ok(false),
            Err(errno) => Err(errno.into()),
        };
        let Some(timeout) = timeout else { return connect() };
        if timeout.is_zero() {
            return Err(invalid(ZERO_TIMEOUT));
        }
        let wait = || {
            let left = Timespec::try_from(timeout.saturating_sub(started.elapsed())).ok();
            poll(&mut [PollFd::new(fd, PollFlags::OUT)], left.as_ref())
        };
        ioctl_fionbio(fd, true)?;
        if !connect()? && retry_on_intr(wait)? == 0 {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "connection timed out"));
        }
        socket_error(fd)??;
        ioctl_fionbio(fd, false)?;
        Ok(true)
    }

    /// Connects a UDP socket.
    pub(super) fn connect(&self, address: SocketAddr) -> io::Result<()> {
        let visit = self.socket().map(calls::connecting);
        let outcome = retry_on_intr(|| rustix::net::connect(&self.fd, &address));
        visit.into_iter().for_each(Visit::connected);
        Ok(outcome?)
    }

    pub(super) fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let how = match how {
            Shutdown::Read => rustix::net::Shutdown::Read,
            Shutdown::Write => rustix::net::Shutdown::Write,
            Shutdown::Both => rustix::net::Shutdown::Both,
        };
        let call = || rustix::net::shutdown(&self.fd, how);
        Ok(self.socket().map_or_else(call, |socket| calls::shut_down(socket, call))?)
    }

    pub(crate) fn control(&self, epoll: &Arc<Epoll>, operation: Operation) -> io::Result<()> {
        let socket = self.socket().ok_or_else(|| invalid("the descriptor is not a TCP or UDP socket of this type"))?;
        Ok(calls::control(socket, epoll, self.fd.as_raw_fd(), operation)?)
    }

    /// Makes a system call that does not wait, and that a frozen socket answers rightly.
    fn steadily<R>(&self, call: impl FnOnce(&OwnedFd) -> Result<R, Errno>) -> io::Result<R> {
        Ok(match self.socket() {
            Some(socket) => calls::steadily(socket, || call(&self.fd))?,
            None => call(&self.fd)?,
        })
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.steadily(|fd| rustix::net::getsockname(fd)?.try_into())
    }

    pub(super) fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.steadily(|fd| rustix::net::getpeername(fd)?.ok_or(Errno::NOTCONN)?.try_into())
    }

    pub(crate) fn set_nonblocking(&self, on: bool) -> io::Result<()> {
        self.steadily(|fd| {
            ioctl_fionbio(fd, on)?;
            self.socket().inspect(|socket| socket.habits.set_non_blocking(on));
            Ok(())
        })
    }

    /// `name` must not be an option whose value holds a pointer.
    pub(crate) fn set_option(&self, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
        if let Some(socket) = self.socket() {
            return Ok(calls::set_option(socket, level, name, value)?);
        }
        // SAFETY: the kernel reads at most the slice.
        checked(unsafe { libc::setsockopt(self.fd.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) })
    }

    /// Returns the length of the value.
    pub(crate) fn option(&self, level: i32, name: i32, value: &mut [u8]) -> io::Result<usize> {
        if let Some(socket) = self.socket() {
            return Ok(calls::option(socket, level, name, value)?);
        }
        let mut len = value.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes.
        checked(unsafe {
            libc::getsockopt(self.fd.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &raw mut len)
        })?;
        Ok(len as usize)
    }

    pub(crate) fn int_option(&self, level: i32, name: i32) -> io::Result<i32> {
        let mut value = [0; 4];
        self.option(level, name, &mut value).map(|_| i32::from_ne_bytes(value))
    }

    pub(super) fn set_timeout(&self, name: i32, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = match timeout {
            Some(Duration::ZERO) => return Err(invalid(ZERO_TIMEOUT)),
            // The kernel takes zero for no limit.
            Some(timeout) => timeout.max(Duration::from_micros(1)),
            None => Duration::ZERO,
        };
        let timeval = [timeout.as_secs().try_into().unwrap_or(c_long::MAX), timeout.subsec_micros() as c_long];
        self.set_option(libc::SOL_SOCKET, name, timeval.map(c_long::to_ne_bytes).as_flattened())
    }

    pub(super) fn timeout(&self, which: Timeout) -> io::Result<Option<Duration>> {
        self.steadily(|fd| socket_timeout(fd, which))
    }

    /// As std shows a socket.
    pub(crate) fn show(&self, mut fields: fmt::DebugStruct<'_, '_>, peer: Option<SocketAddr>) -> fmt::Result {
        for (name, address) in [("addr", self.local_addr().ok()), ("peer", peer)] {
            address.inspect(|address| _ = fields.field(name, address));
        }
        fields.field("fd", &self.fd.as_raw_fd()).finish()
    }
}

#[inline]
fn visit_after(stop: Stop) -> io::Result<Visit> {
    match stop {
        Stop::Kernel(visit) => Ok(visit),
        Stop::Errno(errno) => Err(errno.into()),
        Stop::Interrupted(_) => Err(Errno::INTR.into()),
    }
}

fn checked(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
