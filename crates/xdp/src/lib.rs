//! The AF_XDP driver of sidelane: UMEMs, sockets and BPF programs.
//!
//! It runs in the agent, needs privilege and is never on the data path. It knows nothing of TCP beyond its ports.

mod busy;
mod device;
mod error;
mod filters;
mod interface;
mod lane;
mod latches;
mod link;
mod memory;
mod plan;
mod programs;
mod queue;
mod release;
mod steering;
mod variants;

pub use error::Error;
pub use interface::{Frames, Health, Interface, Kind};
pub use memory::Placement;
pub use plan::locked_bytes;
pub use release::Release;
pub use steering::Diverter;
