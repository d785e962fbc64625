//! BPF links. aya would fall back to a netlink attachment, which outlives the process, so they are made here.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use crate::bpf::{LINK_CREATE, LINK_DETACH, create, run};

/// Where a program is attached.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    NativeXdp,
    /// Both tcx programs go before any other, which might end the chain.
    Ingress,
    Egress,
}

impl Hook {
    /// The kernel's attach type and flags.
    fn words(self) -> (u32, u32) {
        const XDP: u32 = 37;
        const TCX_INGRESS: u32 = 46;
        const TCX_EGRESS: u32 = 47;
        const DRV_MODE: u32 = 1 << 2;
        const BEFORE: u32 = 1 << 3;
        match self {
            Self::NativeXdp => (XDP, DRV_MODE),
            Self::Ingress => (TCX_INGRESS, BEFORE),
            Self::Egress => (TCX_EGRESS, BEFORE),
        }
    }
}

/// An attachment that ends when it is dropped or the process dies.
pub(crate) struct Link(pub OwnedFd);

impl Link {
    /// Attaches for as long as any process has the descriptor.
    pub fn create(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> io::Result<OwnedFd> {
        let (attach_type, flags) = hook.words();
        create(LINK_CREATE, &[program.as_raw_fd().cast_unsigned(), interface, attach_type, flags])
    }
}

impl Drop for Link {
    /// Closing would not be enough while a forked child holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = run(LINK_DETACH, &[self.0.as_raw_fd().cast_unsigned()]);
    }
}
