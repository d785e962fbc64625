//! The protocol of the agent, and the one client of it. It carries requests and decides nothing.
#![forbid(unsafe_code)]

mod channel;
mod client;
pub mod launch;
mod message;
mod rescue;

pub use channel::{Channel, Error, MAX_FDS, MAX_MESSAGE};
pub use client::{
    Client, Failure, FreezeError, Frozen, Owner, Placed, Promotion, ThawError, end_without_agent, say_hello,
};
pub use message::{
    ADDRESS, Attached, Denial, Hello, LaneId, Notice, Packet, Refusal, Reply, Request, Rescue, Stranded, Unread,
    VERSION,
};

/// The most groups that a request names.
pub const MOST_GROUPS: usize = 16_384;
