//! What a switch changes of a socket, kept so that another process can finish the switch.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use serde::{Deserialize, Serialize};
use sidelane_flow::{Flow, Protocol};

use crate::Error;
use crate::sockopt::*;

/// Options that a disconnect resets and newer kernels have.
pub(super) const TIMERS: [Opt; 2] = [TCP_RTO_MIN_US, TCP_DELACK_MAX_US];

/// What a socket loses when it is frozen, beside its connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedSocket {
    /// Its ends as it names them, which for IPv4 may be v4-mapped.
    pub(super) local: SocketAddr,
    pub(super) remote: SocketAddr,
    /// Whether its port is one that `connect` may have chosen.
    pub(super) is_ephemeral: bool,
    pub(super) window_clamp: i32,
    pub(super) max_window: u32,
    pub(super) timers: [Option<i32>; TIMERS.len()],
}

impl SavedSocket {
    /// Its connection.
    pub fn flow(&self) -> Flow {
        Flow::new(Protocol::Tcp, self.local, self.remote)
    }
}

/// The options that a switch changes and puts back. Reading them needs no privilege.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedOptions {
    reuse: i32,
    urgent_inline: i32,
    send_buffer: i32,
    receive_buffer: i32,
    locks: i32,
    low_water: i32,
    ports: Option<u32>,
}

impl SavedOptions {
    /// Reads them before a switch.
    pub fn read(fd: BorrowedFd<'_>) -> Result<Self, Error> {
        Ok(Self {
            reuse: SO_REUSEADDR.get(fd)?,
            urgent_inline: SO_OOBINLINE.get(fd)?,
            send_buffer: SO_SNDBUF.get(fd)?,
            receive_buffer: SO_RCVBUF.get(fd)?,
            locks: SO_BUF_LOCK.get(fd)?,
            low_water: TCP_NOTSENT_LOWAT.get(fd)?,
            ports: IP_LOCAL_PORT_RANGE.read(fd).ok(),
        })
    }

    /// Undoes all that a freeze does to a socket outside repair mode. That needs no privilege either.
    pub fn unfilter(&self, fd: BorrowedFd<'_>) -> Result<(), Error> {
        // It fails if there is none.
        let _ = SO_DETACH_FILTER.set(fd, 0);
        SO_REUSEADDR.set(fd, self.reuse)
    }

    pub(super) fn write(&self, fd: BorrowedFd<'_>) -> Result<(), Error> {
        SO_REUSEADDR.set(fd, self.reuse)?;
        SO_OOBINLINE.set(fd, self.urgent_inline)?;
        SO_SNDBUFFORCE.set(fd, self.send_buffer / 2)?;
        SO_RCVBUFFORCE.set(fd, self.receive_buffer / 2)?;
        SO_BUF_LOCK.set(fd, self.locks)?;
        TCP_NOTSENT_LOWAT.set(fd, self.low_water)?;
        self.ports.map_or(Ok(()), |ports| IP_LOCAL_PORT_RANGE.set(fd, ports))
    }
}
