//! The protocol between the agent and its clients. It carries requests and decides nothing.

mod message;

pub use message::{ADDRESS, Hello, LaneId, Notice, Packet, Refusal, Reply, Request, VERSION};
