//! What is known of sockets and epoll sets. Nothing here drives a lane, asks the agent or waits for a frame.

pub(crate) mod candidates;
pub(crate) mod habits;
pub(crate) mod head_start;
pub(crate) mod history;
pub(crate) mod kernel_set;
pub(crate) mod lane_set;
pub(crate) mod membership;
pub(crate) mod place;
pub(crate) mod record;
pub(crate) mod registration;
pub(crate) mod set;
pub(crate) mod socket;
