//! The protocol between the agent and its clients. It carries requests and decides nothing.
#![forbid(unsafe_code)]

mod channel;
mod message;

pub use channel::{Channel, Error, MAX_FDS, MAX_MESSAGE};
pub use message::{ADDRESS, Attached, Denial, Hello, LaneId, Notice, Packet, Refusal, Reply, Request, VERSION};
