//! Promotion and hand-back.
//!
//! One lock, that of the link to the agent, is held through every switch. Nothing asks the agent while it holds a
//! lane.

pub(crate) mod chores;
mod datagram_pipes;
pub(crate) mod delivery;
pub(crate) mod grants;
pub(crate) mod groups;
pub(crate) mod lending;
pub(crate) mod link;
pub(crate) mod moves;
mod parting;
pub(crate) mod pausing;
mod pipes;
pub(crate) mod queue;
mod salvage;
mod tcp;
pub(crate) mod timers;
pub(crate) mod udp;
