//! The kernel's side of moving a flow: socket state, TCP repair, routes, neighbours, conntrack and re-injection.
//!
//! It knows nothing of smoltcp or AF_XDP.

pub mod socket;
mod sockopt;
