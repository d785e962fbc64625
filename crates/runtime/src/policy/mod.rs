//! Where a flow belongs and how a thread waits: pure functions of what has been counted.

mod batching;
mod placement;
#[cfg(test)]
mod simulation;
mod spinning;

pub(crate) use batching::Batching;
pub(crate) use placement::{
    Backoff, IDLE, PipeShare, Purse, is_bulk_send, is_bulk_write, judge_distance, judge_in_kernel, judge_in_lane,
    moment_to_switch,
};
pub(crate) use sidelane_lane::Tally;
pub(crate) use spinning::{Spinning, Usage, kernel_interval};
