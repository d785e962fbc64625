//! The runtime's knowledge of one descriptor.

use std::os::fd::RawFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use sidelane_runtime::{Pollable, Socket, calls};

use crate::process::Membership;

/// It must be dropped before its descriptor is closed.
pub(super) struct Followed {
    pub(super) socket: Arc<Socket>,
    fd: RawFd,
    _membership: Membership,
}

impl UnwindSafe for Followed {}
impl RefUnwindSafe for Followed {}

impl Followed {
    pub(super) fn new(socket: Arc<Socket>, fd: RawFd) -> Self {
        Self { _membership: Membership::new(Pollable::Socket(socket.clone())), socket, fd }
    }
}

impl Drop for Followed {
    fn drop(&mut self) {
        calls::closing(&self.socket, self.fd);
    }
}
