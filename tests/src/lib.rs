//! What the end-to-end tests share. They run the release build of sidelane, and real programs, between two hosts.
//!
//! `cargo xtask test` builds it and runs them as root. `PRODUCT_DIR` names another folder to take it from.

mod agent;
mod bpf;
mod cgroup;
mod duplex;
mod echo;
mod footprint;
pub mod http;
mod pair;
mod rig;
mod share;
mod stat;
mod tools;
mod tracer;

pub use agent::{agent_pid, standby_pids, start_agent};
pub use bpf::{attach_bpf, attach_to_netfilter};
pub use cgroup::Cgroup;
pub use duplex::duplex;
pub use echo::{EchoClient, connect, random_bytes};
pub use footprint::{Footprint, Frames};
pub use pair::{EAGER, Echoes, PATIENCE, Pair, UdpClient};
pub use rig::{AS_NOBODY, AUTO, KEEP_BULK, LATENCY, LIMIT, NOBODY, PORT, Rig, assert_explained};
pub use share::Share;
pub use sidelane_testbed::{Fate, Middle};
pub use stat::Stat;
pub use tools::stop_dump;
pub use tracer::Tracer;
