//! The runtime's knowledge of one descriptor.

use std::os::fd::RawFd;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use sidelane_runtime::Socket;

use crate::process::{Member, Membership};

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
        Self { _membership: Membership::new(Member::Socket(socket.clone())), socket, fd }
    }
}

impl Drop for Followed {
    fn drop(&mut self) {
        self.socket.closing(self.fd);
    }
}
