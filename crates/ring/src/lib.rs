//! The data path: a lane's rings and frames, over file descriptors that the agent made.
//!
//! Frames arrive in a mapped ring, and in the native modes also in an AF_XDP socket for each queue. One AF_XDP socket
//! sends them. The crate knows nothing of TCP, needs no privilege, and makes its system calls without the C library, so
//! that the shim never sees them.

mod bell;
mod checkpoints;
mod error;
mod grant;
mod group;
mod lane;
mod mapped;
mod open;
pub mod pipe;
mod port;
mod queues;
mod receive;
pub mod shared;
mod transmit;
mod watch;
mod withheld;

pub use checkpoints::open_store;
pub use error::Error;
pub use grant::{Class, Grant};
pub use group::GROUP_RING_BYTES;
pub use mapped::{Control, MAPPED_RING_BYTES, Sleep, Wakeups};
pub use open::{Descriptors, Rings, map, open};
pub use queues::{is_lane_epoll, new_epoll};
pub use receive::{Lent, Peeked, Receiver};
pub use sidelane_flow::port::Frame;
pub use transmit::Transmitter;
pub use watch::Watch;
pub use withheld::Withheld;

/// The longest frame that [`Transmitter::push`] takes, Ethernet header included.
pub const MAX_TRANSMIT: usize = shared::FRAME;

/// The longest frame that [`Receiver::receive`] gives: Ethernet and IPv6 headers and the largest payload.
pub const MAX_RECEIVE: usize = 14 + 40 + 65_535;

/// The unit of a mapped ring and of the group ring.
const LINE: usize = 64;
/// How many of those a spin asks for.
const SPIN_LINES: usize = 3;
