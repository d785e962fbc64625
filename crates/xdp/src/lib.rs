//! The AF_XDP driver of sidelane: UMEMs, sockets and BPF programs.
//!
//! It runs in the agent, needs privilege and is never on the data path. It knows nothing of TCP beyond its ports.

mod device;
mod error;
mod filters;
mod interface;
mod lane;
mod latches;
mod link;
mod plan;
mod programs;
mod queue;
mod steering;

pub use error::Error;
pub use interface::{Frames, Health, Interface, Kind};
