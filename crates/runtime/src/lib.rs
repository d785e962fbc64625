//! Lanes, promotion, hand-back and waiting: all that runs inside the application, short of the C ABI.
//!
//! A [`Socket`] follows one kernel socket. Its calls either finish here, or answer [`Stop::Kernel`] and leave the
//! caller to make the system call itself. The runtime owns none of the application's descriptors.
//!
//! Locks are taken in this order, and none is held across a sleep, or across a spin once another thread asks for it:
//! the agent's link, a lane, a socket's record, an epoll set, the sheet's free rows, the list of private descriptors, the allocator.

mod background;
mod crowd;
mod lane;
mod os;
mod policy;
pub mod process;
mod report;
mod socket;
mod switch;
mod wait;

pub use lane::Stamp;
pub use os::lock::RawLock;
pub use os::sys::receive_from_kernel;
pub use os::{clock::now, private, thread};
pub use socket::{
    Arrival, Destination, Direction, Hint, MOST_MESSAGES, PacketInfo, QueueLength, Received, Socket, Status, Visit,
    receive_many, send_many,
};
pub use switch::launch;
pub use wait::epoll::{Epoll, Event, Operation};
pub use wait::poll::{Pollable, poll};
pub use wait::{Interrupted, Limit};

use rustix::io::Errno;

/// Why a call did not finish in the runtime.
#[derive(Debug)]
pub enum Stop {
    /// It failed, as the system call would have.
    Errno(Errno),
    /// A signal or a cancellation came first.
    Interrupted(Interrupted),
    /// The caller is to make the system call, and then finish the visit.
    Kernel(Visit),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}
