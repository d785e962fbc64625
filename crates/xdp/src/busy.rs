//! Preferred busy polling, on the agent's side: the socket options need `CAP_NET_ADMIN`, which clients lack.

use std::io;
use std::os::fd::BorrowedFd;

use libc::{SO_BUSY_POLL, SO_BUSY_POLL_BUDGET, SO_INCOMING_NAPI_ID, SO_PREFER_BUSY_POLL, SOL_SOCKET, c_int};

use crate::error::{Doing, Error};
use crate::sockopt;

/// Whether a bound socket knows its NAPI. Some kernels tell it only with its first frame, and some drivers never.
pub(crate) fn has_napi(socket: BorrowedFd<'_>) -> Result<bool, Error> {
    let napi = sockopt::get(socket, SOL_SOCKET, SO_INCOMING_NAPI_ID);
    napi.doing("read a queue's NAPI, which needs CONFIG_NET_RX_BUSY_POLL").map(|napi| napi != 0)
}

/// Has each system call on the socket run the driver for up to `budget` frames.
pub(crate) fn prefer(socket: BorrowedFd<'_>, budget: u16) -> Result<(), Error> {
    // A call that does not block runs the driver once, however many microseconds are allowed. The preference comes
    // last, so that a failure leaves a socket that still wakes the driver.
    let options = [(SO_BUSY_POLL_BUDGET, budget.into()), (SO_BUSY_POLL, 1), (SO_PREFER_BUSY_POLL, 1)];
    options.into_iter().try_for_each(|(name, value)| set(socket, name, value)).doing("turn on busy polling")
}

/// Has a send on the socket wake the driver again.
pub(crate) fn end(socket: BorrowedFd<'_>) {
    // It fails only on a kernel without busy polling.
    let _ = set(socket, SO_PREFER_BUSY_POLL, 0);
}

fn set(socket: BorrowedFd<'_>, name: c_int, value: c_int) -> io::Result<()> {
    sockopt::set(socket, SOL_SOCKET, name, &value)
}
