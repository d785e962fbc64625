//! The driver of sidelane: UMEMs, sockets, mapped rings and BPF programs.
//!
//! It runs in the agent, needs privilege and is never on the data path. It knows nothing of TCP beyond its ports, and
//! attaches in the mode that it is told.

mod bound;
mod bpf;
mod busy;
mod device;
mod error;
mod filters;
pub mod groups;
mod hold;
mod interface;
mod lane;
mod latches;
mod link;
mod mapped;
mod memory;
mod muter;
mod owners;
mod plan;
mod programs;
mod queue;
mod sockopt;
mod steering;
mod wakeup;

pub use error::Error;
pub use groups::Groups;
pub use hold::{Held, Hold};
pub use interface::{Frames, Health, Interface, Setup};
pub use mapped::{group_ring, shared_array};
pub use memory::{Placement, sealed_file};
pub use muter::Muter;
pub use plan::{LARGEST_XDP_MTU, locked_bytes};
