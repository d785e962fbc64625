//! Lanes: a set of rings and the flows steered to them, driven by whichever thread calls.

mod all;
mod batch;
mod egress;
mod engine;
mod lock;
mod pipes;
mod replies;
mod requests;
mod side;
mod stamp;
mod watchdog;

pub(crate) use all::Lanes;
pub(crate) use engine::{Engine, Slot, Watch};
pub(crate) use lock::{Driver, Lane};
pub(crate) use pipes::{End, Ends, PipeBell, Piped};
pub(crate) use side::Side;
pub(crate) use sidelane_lane::express::{Miss, Spin};
pub(crate) use sidelane_lane::{Kind, Marks, Peer, Sink, SlotKey, Tcp, Times, Udp, scatter};
