//! Waiting, for one socket or for many.

pub mod epoll;
pub mod hosted;
pub(crate) mod pause;
pub(crate) mod poll;
