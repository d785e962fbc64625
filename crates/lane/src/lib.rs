//! Many flows over one port: the table, the timers, TCP from the handshake to TIME-WAIT, and UDP.
//!
//! A [`Lane`] is a plain value. Its driver gives it frames and the time. Frames leave by a [`Port`], readiness goes to
//! each [`Socket`], and what the lane cannot do by itself waits in queues for the driver: sockets that must leave,
//! packets for the kernel, and [`Notice`]s.
//!
//! It knows nothing of Linux, the agent, clocks, locks or threads.
#![forbid(unsafe_code)]

mod arrivals;
mod driver;
mod endpoint;
pub mod express;
mod lane;
mod listener;
mod queue;
mod recent;
mod slot;
mod strays;
mod table;
mod tally;
mod tcp;
mod timers;
mod udp;

pub use arrivals::Times;
pub use driver::{Port, Socket, ready};
pub use endpoint::{Endpoint, Failure, Notice};
pub use lane::{BUDGET, Lane, Lent, Sink};
pub use listener::Backlog;
pub use queue::{Marks, Queue, scatter};
pub use recent::Recent;
pub use sidelane_flow::Stamp;
pub use slot::{Kind, Opening, Remains, Slot};
pub use table::{Handle, SlotKey, Table};
pub use tally::{Direction, Tally, Way};
pub use tcp::Tcp;
pub use udp::{Peer, Udp};
