//! A descriptor that the runtime follows. Each call finishes in the runtime or becomes a system call here.
//!
//! The system calls are raw, so a shim that is preloaded into the same program never hears of these sockets.

use std::ffi::c_long;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::net::{AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, SocketFlags, SocketType};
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

/// Opens a socket for `address`. It is this process's alone for as long as the epoch lasts.
pub(super) fn open(address: SocketAddr, kind: SocketType) -> io::Result<(OwnedFd, Epoch)> {
    process::ensure_started()?;
    let (family, born) = (
        if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 },
        sidelane_runtime::process::epoch(),
    );
    Ok((rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?, born))
}

impl Handle {
    /// Follows a socket that has carried nothing, and promotes it if the profile says so.
    pub(super) fn new(fd: OwnedFd, protocol: Protocol, address: SocketAddr, born: Epoch) -> Self {
        let socket = Socket::new(fd.as_raw_fd(), protocol, address.is_ipv6(), born);
        let handle = Self::following(fd, Some(socket.clone()));
        calls::established(&socket);
        handle
    }

    /// Follows a socket of unknown history.
    pub(super) fn adopt(fd: OwnedFd, protocol: Protocol) -> Self {
        // A preloaded shim may have the socket in a lane of its own. It lets go when it sees its descriptor closed.
        let fd = fcntl_dupfd_cloexec(&fd, 3).unwrap_or(fd);
        let socket = process::ensure_started().ok().and_then(|()| calls::adopt(fd.as_raw_fd()));
        let handle = Self::following(fd, socket.filter(|socket| socket.protocol() == protocol));
        match handle.socket() {
            Some(socket) if has_sibling(handle.fd.as_fd()) => calls::hand_back(socket, Reason::UnseenUse),
            Some(socket) => calls::established(socket),
            None => {}
        }
        handle
    }

    fn following(fd: OwnedFd, socket: Option<Arc<Socket>>) -> Self {
        Self { followed: socket.map(|socket| Followed::new(socket, fd.as_raw_fd())), fd }
    }

    #[inline]
    pub(super) fn socket(&self) -> Option<&Arc<Socket>> {
        self.followed.as_ref().map(|followed| &followed.socket)
    }

    pub(super) fn try_clone(&self) -> io::Result<Self> {
        let fd = fcntl_dupfd_cloexec(&self.fd, 3)?;
        self.socket().inspect(|socket| socket.duplicated(fd.as_raw_fd()));
        Ok(Self::following(fd, self.socket().cloned()))
    }

    /// The descriptor, for calls that the runtime will not see.
    pub(super) fn lend(&self) -> BorrowedFd<'_> {
        self.socket().inspect(|socket| calls::hand_back(socket, Reason::UnseenUse));
        self.fd.as_fd()
    }

    pub(super) fn into_fd(self) -> OwnedFd {
        self.lend();
        drop(self.followed);
        self.fd
    }

    pub(super) fn acceleration(&self) -> Result<Mode, Error> {
        match self.socket().map(calls::status) {
            Some(Status::Accelerated(mode)) => Ok(mode),
            Some(Status::InKernel(reason)) => Err(process::in_kernel(reason)),
            None => process::ensure_started().and_then(|()| Err(process::in_kernel(Reason::UnseenUse))),
        }
    }

    /// Returns the length, and the sender of a datagram.
    #[inline]
    pub(super) fn receive(&self, parts: &mut [IoSliceMut<'_>], peek: bool) -> io::Result<(usize, Option<SocketAddr>)> {
        self.receive_all(parts, peek).map(|received| (received.len, received.from))
    }

    /// As [`Handle::receive`], with all that is known of what came.
    #[inline]
    pub(super) fn receive_all(&self, parts: &mut [IoSliceMut<'_>], peek: bool) -> io::Result<Received> {
        let (count, flags) = (parts.len().min(MOST_PARTS), if peek { RecvFlags::PEEK } else { RecvFlags::empty() });
        let parts = &mut parts[..count];
        let visit = match self.socket().map(|socket| calls::receive(socket, parts, flags.bits() as i32)).transpose() {
            Ok(Some(received)) => return Ok(received),
            Ok(None) => None,
            Err(stop) => Some(visit_after(stop)?),
        };
        let received = sidelane_runtime::receive_from_kernel(self.fd.as_fd(), parts, flags.bits() as i32)?;
        if let Some(mut visit) = visit.filter(|_| !peek) {
            visit.count(Direction::Receive, received.len, received.from);
            visit.finish();
        }
        Ok(received)
    }

    #[inline]
    pub(super) fn send(&self, parts: &[IoSlice<'_>], to: Option<SocketAddr>) -> io::Result<usize> {
        let (parts, flags) = (&parts[..parts.len().min(MOST_PARTS)], SendFlags::NOSIGNAL);
        let destination = Destination { to, ..Destination::default() };
        let visit =
            match self.socket().map(|socket| calls::send(socket, parts, &destination, flags.bits() as i32)).transpose()
            {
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

    pub(super) fn connect(&self, address: SocketAddr) -> io::Result<()> {
        let visit = self.socket().map(calls::connecting);
        let outcome = rustix::io::retry_on_intr(|| rustix::net::connect(&self.fd, &address));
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

    pub(super) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.steadily(|fd| rustix::net::getsockname(fd)?.try_into())
    }

    pub(super) fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.steadily(|fd| rustix::net::getpeername(fd)?.ok_or(Errno::NOTCONN)?.try_into())
    }

    pub(super) fn set_nonblocking(&self, on: bool) -> io::Result<()> {
        self.steadily(|fd| {
            rustix::io::ioctl_fionbio(fd, on)?;
            self.socket().inspect(|socket| socket.habits.set_non_blocking(on));
            Ok(())
        })
    }

    /// `name` must not be an option whose value holds a pointer.
    pub(super) fn set_option(&self, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
        if let Some(socket) = self.socket() {
            return Ok(calls::set_option(socket, level, name, value)?);
        }
        // SAFETY: the kernel reads at most the slice.
        checked(unsafe { libc::setsockopt(self.fd.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) })
    }

    pub(super) fn int_option(&self, level: i32, name: i32) -> io::Result<i32> {
        let (mut value, mut len) = ([0; 4], 4);
        match self.socket() {
            Some(socket) => _ = calls::option(socket, level, name, &mut value)?,
            // SAFETY: the kernel writes at most `len` bytes.
            None => checked(unsafe {
                libc::getsockopt(self.fd.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &raw mut len)
            })?,
        }
        Ok(i32::from_ne_bytes(value))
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
    pub(super) fn show(&self, mut fields: fmt::DebugStruct<'_, '_>, peer: Option<SocketAddr>) -> fmt::Result {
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

/// Whether this process may have another descriptor for the same socket. The agent looks only at other processes.
fn has_sibling(fd: BorrowedFd<'_>) -> bool {
    let own = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
    let (Ok(target), Ok(all)) = (fs::read_link(own), fs::read_dir("/proc/thread-self/fd")) else { return true };
    all.flatten().filter(|entry| fs::read_link(entry.path()).is_ok_and(|other| other == target)).count() > 1
}
