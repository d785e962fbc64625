//! The data path: AF_XDP rings and frames over file descriptors that the agent made.
//!
//! It knows nothing of TCP, needs no privilege, and makes its system calls without the C library, so that the shim
//! never sees them.

mod busy;
mod error;
mod grant;
mod lane;
mod receive;
pub mod shared;
mod transmit;

pub use error::Error;
pub use grant::{Class, Grant, Mode};
pub use lane::{Rings, Watch, open};
pub use receive::{Lent, Peeked, Receiver};
pub use transmit::Transmitter;

/// The longest frame that [`Transmitter::push`] takes, Ethernet header included.
pub const MAX_TRANSMIT: usize = shared::FRAME;

/// The longest frame that [`Receiver::receive`] gives: Ethernet and IPv6 headers and the largest payload.
pub const MAX_RECEIVE: usize = 14 + 40 + 65_535;
