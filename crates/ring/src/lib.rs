//! The data path: AF_XDP rings and frames over file descriptors that the agent made.
//!
//! It knows nothing of TCP and needs no privilege.

mod grant;

pub use grant::{Grant, Mode};
