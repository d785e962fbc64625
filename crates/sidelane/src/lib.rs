//! Kernel-bypass TCP and UDP for Linux, over AF_XDP.
//!
//! [`net`] mirrors [`std::net`], so porting a program changes an import:
//!
//! ```no_run
//! use std::io::{Read, Write};
//! use sidelane::net::TcpStream;
//!
//! let mut stream = TcpStream::connect("192.0.2.7:7000")?;
//! stream.accelerate()?; // Optional: fail, with the cause and the remedy, rather than run on the kernel.
//! stream.write_all(b"ping")?;
//! stream.read_exact(&mut [0; 4])?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Every socket is a real kernel socket. The kernel binds, listens, shakes hands and applies the firewall, and an
//! established flow is then *promoted* to a *lane*: rings that the calling thread polls. A flow that cannot be
//! promoted works as it would on `std::net`, and its `acceleration` method says why.
//!
//! A program that runs as root needs nothing but this crate. Any other needs `sidelane agent` to admit its user.
//!
//! - [`Poller`] waits for many sockets, and for other descriptors.
//! - [`Config`] sets the profile and the interfaces.
//! - [`pin_thread`] keeps a spinning thread on one core.
//!
//! | feature | gives |
//! |---|---|
//! | `tokio` | `sidelane::tokio::net`, which mirrors `tokio::net` |
//! | `mio` | `sidelane::mio`, which mirrors `mio` |
//! | `smoltcp` | `smoltcp::phy::Device` for [`frames::Port`] |
//! | `private-agent`, a default | the agent's code, so that root needs no `sidelane` command. Building it needs clang |
//!
//! This crate knows nothing of the C ABI, and wraps no function of the C library.

mod affinity;
mod agent;
mod config;
pub mod direct;
mod egress;
mod error;
pub mod frames;
mod lease;
#[cfg(feature = "mio")]
pub mod mio;
pub mod net;
mod poller;
mod process;
mod set;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use affinity::pin_thread;
pub use config::Config;
pub use error::Error;
pub use poller::{Event, Events, Interest, Poller, Source, Waker};
pub use process::hand_back_all;
pub use sidelane_flow::Mode;
pub use sidelane_flow::{Profile, Reason};
