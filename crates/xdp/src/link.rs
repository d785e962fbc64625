//! BPF links. aya would fall back to a netlink attachment, which outlives the process, so they are made here.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

const LINK_CREATE: u32 = 28;
const LINK_UPDATE: u32 = 29;
const LINK_DETACH: u32 = 34;

/// Where a program is attached.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    GenericXdp,
    NativeXdp,
    /// Before any other tcx program, which might end the chain.
    Egress,
}

impl Hook {
    /// The kernel's attach type and flags.
    fn words(self) -> (u32, u32) {
        const XDP: u32 = 37;
        const TCX_EGRESS: u32 = 47;
        const SKB_MODE: u32 = 1 << 1;
        const DRV_MODE: u32 = 1 << 2;
        const BEFORE: u32 = 1 << 3;
        match self {
            Self::GenericXdp => (XDP, SKB_MODE),
            Self::NativeXdp => (XDP, DRV_MODE),
            Self::Egress => (TCX_EGRESS, BEFORE),
        }
    }
}

/// An attachment that ends when it is dropped or the process dies.
pub(crate) struct Link(OwnedFd);

impl Link {
    pub fn new(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> io::Result<Self> {
        let (attach_type, flags) = hook.words();
        let fd = bpf(LINK_CREATE, &[program.as_raw_fd().cast_unsigned(), interface, attach_type, flags])?;
        // SAFETY: the kernel has just opened it for us.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Puts another program in its place, in one step.
    pub fn replace(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        bpf(LINK_UPDATE, &[self.0.as_raw_fd(), program.as_raw_fd()].map(RawFd::cast_unsigned)).map(drop)
    }
}

impl Drop for Link {
    /// Closing would not be enough while a forked child holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = bpf(LINK_DETACH, &[self.0.as_raw_fd().cast_unsigned()]);
    }
}

/// Runs a command with the first words of its attributes. The kernel takes the others to be zero.
fn bpf(command: u32, attributes: &[u32]) -> io::Result<RawFd> {
    // SAFETY: these commands only read the attributes, which hold no pointers.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}
