//! What the runtime needs of the system. All of it works in a signal handler and survives a fork.

pub(crate) mod bell;
pub(crate) mod clock;
mod futex;
#[cfg(test)]
mod futex_model;
pub(crate) mod lock;
pub mod private;
pub(crate) mod proc;
pub(crate) mod sys;
