//! Lifts a socket's limits while its queues are refilled, and puts them back.

use std::os::fd::BorrowedFd;

use linux_raw_sys::net::{SOCK_RCVBUF_LOCK, SOCK_SNDBUF_LOCK};
use rustix::net::{SendFlags, send};
use sidelane_flow::Options;

use crate::sockopt::*;
use crate::{Error, Step};

/// More than any queue needs. The kernel doubles it.
const UNLIMITED: i32 = 1 << 29;

/// A socket's limits as the application left them.
pub struct Room<'a> {
    fd: BorrowedFd<'a>,
    send: i32,
    receive: i32,
    locks: i32,
    low_water: i32,
    lifted: bool,
}

impl<'a> Room<'a> {
    pub fn save(fd: BorrowedFd<'a>) -> Result<Self, Error> {
        let (send, receive, locks) = (SO_SNDBUF.get(fd)?, SO_RCVBUF.get(fd)?, SO_BUF_LOCK.get(fd)?);
        Ok(Self { fd, send, receive, locks, low_water: TCP_NOTSENT_LOWAT.get(fd)?, lifted: false })
    }

    /// Lets the socket take any amount, until [`Room::restore`].
    pub fn lift(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.lifted, true) {
            SO_SNDBUFFORCE.set(self.fd, UNLIMITED)?;
            SO_RCVBUFFORCE.set(self.fd, UNLIMITED)?;
            TCP_NOTSENT_LOWAT.set(self.fd, i32::MAX)?;
        }
        Ok(())
    }

    /// Writes all of `bytes` to the selected queue, or outside repair mode to the peer.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Error> {
        if !bytes.is_empty() {
            self.lift()?;
        }
        while !bytes.is_empty() {
            let taken = send(self.fd, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).step("refilling a queue")?;
            bytes =
                bytes.get(taken..).filter(|_| taken > 0).ok_or(rustix::io::Errno::NOMEM).step("refilling a queue")?;
        }
        Ok(())
    }

    /// Puts the limits back. `owed` is what the receive buffer holds plus what the peer has been told it may send.
    pub fn restore(self, owed: usize) -> Result<(), Error> {
        // The kernel's own promises come close to its buffer, and a larger buffer begets larger promises. So only a
        // promise well beyond it makes it grow, and never one whose size the application chose.
        let tuned = self.locks as u32 & SOCK_RCVBUF_LOCK == 0;
        let outgrown = tuned && owed > self.receive as usize * 9 / 8;
        let receive = if outgrown { owed.min(UNLIMITED as usize) as i32 * 2 } else { self.receive };
        // Connecting may have grown the send buffer.
        if self.lifted || outgrown || SO_SNDBUF.get(self.fd)? != self.send {
            SO_SNDBUFFORCE.set(self.fd, self.send / 2)?;
            SO_RCVBUFFORCE.set(self.fd, receive / 2)?;
            SO_BUF_LOCK.set(self.fd, self.locks)?;
            TCP_NOTSENT_LOWAT.set(self.fd, self.low_water)?;
        }
        Ok(())
    }
}

/// Puts back the limits that these `options` have, after an agent has died with them lifted. Without privilege a buffer gets no
/// more than the application could have asked for.
pub fn lower_limits(fd: BorrowedFd<'_>, options: &Options) -> Result<(), Error> {
    let (send, receive) = (options.send_buffer as i32 / 2, options.receive_buffer as i32 / 2);
    SO_SNDBUFFORCE.set(fd, send).or_else(|_| SO_SNDBUF.set(fd, send))?;
    SO_RCVBUFFORCE.set(fd, receive).or_else(|_| SO_RCVBUF.set(fd, receive))?;
    let locks = (SOCK_SNDBUF_LOCK * u32::from(options.is_send_buffer_locked))
        | (SOCK_RCVBUF_LOCK * u32::from(options.is_receive_buffer_locked));
    SO_BUF_LOCK.set(fd, locks as i32)?;
    TCP_NOTSENT_LOWAT.set(fd, options.unsent_limit.unwrap_or(0) as i32)
}
