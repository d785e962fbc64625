//! Where a flow belongs and how a thread waits: pure functions of what has been counted.

mod batching;
mod piping;
mod placement;
#[cfg(test)]
mod simulation;
mod spinning;

pub(crate) use batching::{Batching, Punctuality};
pub(crate) use piping::{Futility, Pacing, PipeShare};
pub(crate) use placement::{
    Backoff, IDLE, Purse, is_bulk_send, is_bulk_write, judge_distance, judge_in_kernel, judge_in_lane, moment_to_switch,
};
pub(crate) use sidelane_lane::Tally;
pub(crate) use spinning::{Spinning, Usage, kernel_interval};
