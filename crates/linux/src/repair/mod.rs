//! Takes a connection out of a kernel socket and puts it back, with `TCP_REPAIR`.
//!
//! The socket's open file is the application's too, so nothing here changes its flags or waits on it. From before
//! [`Repair::freeze`] until [`Repair::thaw`] says so, the caller must drop whatever the kernel sends on the flow:
//! else a late packet is acknowledged after the snapshot, or draws a reset while the socket is rebuilt.

mod freeze;
mod rebuild;
mod rescue;
mod room;
mod saved;
mod thaw;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use linux_raw_sys::net;
use rustix::net::Shutdown;
use sidelane_flow::Snapshot;

use crate::foreign::Foreign;
use crate::inject::Injector;
use crate::sockopt::*;
use crate::{Error, filters};
pub use room::lower_limits;
pub use saved::{SavedOptions, SavedSocket};

// Values of `TCP_REPAIR_QUEUE`.
const NO_QUEUE: i32 = 0;
const RECEIVE_QUEUE: i32 = 1;
const SEND_QUEUE: i32 = 2;

// Values of `TCP_REPAIR`.
const ON: i32 = net::TCP_REPAIR_ON as i32;
const OFF_WITH_PROBE: i32 = net::TCP_REPAIR_OFF as i32;
const OFF: i32 = net::TCP_REPAIR_OFF_NO_WP;

/// Freezes and thaws the sockets of one namespace.
pub struct Repair {
    /// A socket filter that drops all that comes from a wire. A classic one would be compiled anew for each socket.
    drop_all: OwnedFd,
    injector: Injector,
    /// The range of ephemeral ports, which is read anew for each connection.
    port_range: Option<File>,
}

impl Repair {
    /// Prepares for the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        let port_range = File::open("/proc/sys/net/ipv4/ip_local_port_range").ok();
        Ok(Self { drop_all: filters::drop_all()?, injector: Injector::open()?, port_range })
    }

    /// The injector that thawing uses.
    pub fn injector(&self) -> &Injector {
        &self.injector
    }
}

/// A freeze that did not happen.
#[derive(Debug)]
pub struct FreezeError {
    /// Why not.
    pub cause: Error,
    /// The connection, if it could not be put back either. The socket is then left with an error.
    pub lost: Option<Box<Snapshot>>,
}

/// A socket whose connection is elsewhere. It keeps its addresses and port, runs no timers, fails reads and writes,
/// and closes silently.
#[must_use = "only a thaw or an end makes the socket usable again"]
pub struct Frozen {
    socket: Foreign,
    saved: SavedSocket,
}

impl Frozen {
    /// What it takes to rebuild it.
    pub fn saved(&self) -> SavedSocket {
        self.saved
    }

    /// Ends the connection without a word to the peer. The next call on the socket fails with `ECONNABORTED`, and
    /// none ever reports a clean end of the stream.
    pub fn abort(self) {
        end(self.socket.as_fd());
    }

    /// Ends the connection without a word to the peer, as after an error that the application has been told of.
    pub fn abandon(self) {
        let fd = self.socket.as_fd();
        end(fd);
        let _ = SO_ERROR.read(fd);
        // It reports `ENOTCONN`, and takes effect all the same.
        let _ = rustix::net::shutdown(fd, Shutdown::Both);
    }
}

/// Sends all of `bytes` on a live connection, however small its buffer. It needs privilege.
pub fn force_send(fd: BorrowedFd<'_>, bytes: &[u8]) -> Result<(), Error> {
    let mut room = room::Room::save(fd)?;
    let outcome = room.write(bytes);
    outcome.and(room.restore(0))
}

/// Whether a socket has a filter, which the first step of a freeze gives it.
pub fn is_filtered(fd: BorrowedFd<'_>) -> bool {
    // An eBPF filter cannot be read back, and gives an error.
    SO_GET_FILTER.exchange(fd, &mut []) != Ok(0)
}

/// Whether a socket is in repair mode. Asking needs no privilege.
pub fn is_on(fd: BorrowedFd<'_>) -> bool {
    TCP_REPAIR.read(fd).is_ok_and(|mode| mode != 0)
}

/// Whether a connection that was frozen has yet to be thawed. A thaw may leave repair mode for a moment before its end.
pub fn is_unfinished(fd: BorrowedFd<'_>) -> bool {
    is_filtered(fd) || is_on(fd)
}

/// Ends a connection at any stage of a freeze or a thaw, without a word to the peer. Only leaving repair mode needs
/// privilege, and reads and writes fail either way.
///
/// Each step is tried whatever became of the one before: nothing is left to fall back on.
pub fn end(fd: BorrowedFd<'_>) {
    let reuse = SO_REUSEADDR.read(fd).unwrap_or(0);
    let _ = TCP_REPAIR.set(fd, ON);
    let _ = rustix::net::connect_unspec(fd);
    let _ = leave_repair(fd, OFF, reuse);
}

/// Repair mode overwrites `SO_REUSEADDR`, both on the way in and on the way out.
fn leave_repair(fd: BorrowedFd<'_>, how: i32, reuse: i32) -> Result<(), Error> {
    let (off, unfiltered) = (TCP_REPAIR.set(fd, how), SO_DETACH_FILTER.set(fd, 0));
    SO_REUSEADDR.set(fd, reuse).and(off).and(unfiltered)
}
