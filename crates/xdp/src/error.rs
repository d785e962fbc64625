//! What can go wrong, and what the operator is told.

use std::{io, iter};

use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_ring::shared::{LATCHES, QUEUES};

type Cause = dyn std::error::Error + 'static;

/// A failure of the driver.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel refused a step.
    #[error("cannot {action}: {cause}")]
    System {
        /// The step.
        action: &'static str,
        /// The error number, if there was one.
        errno: Option<Errno>,
        /// The refusal in words.
        cause: String,
    },
    /// Shared memory could not be mapped.
    #[error(transparent)]
    Memory(#[from] sidelane_ring::Error),
    /// The interface has too many queues.
    #[error("the interface has {0} queues and at most {QUEUES} can be used; lower that with `ethtool -L`")]
    Queues(u32),
    /// Every lane is open or still closing.
    #[error("all lanes are in use")]
    NoLane,
    /// Every latch is in use.
    #[error("all {LATCHES} latches are in use")]
    NoLatch,
    /// The steering map has no room.
    #[error("the steering map is full")]
    MapFull,
    /// The caller named a lane or a latch that is not open.
    #[error("there is no {0} {1}")]
    Unknown(&'static str, u32),
    /// The interface's frames would not fit the UMEM's.
    #[error("an MTU of {0} is too large for native XDP")]
    Mtu(u32),
    /// Busy polling would run nothing.
    #[error("only the `zero-copy` and `copy` modes run the driver")]
    NotNative,
}

impl Error {
    /// Why a flow stays in the kernel after this error.
    pub fn reason(&self) -> Reason {
        match self {
            Self::System { errno: Some(errno), .. } => match *errno {
                Errno::PERM => Reason::NoPrivilege,
                Errno::BUSY | Errno::EXIST => Reason::OtherXdpProgram,
                Errno::NOMEM | Errno::NOBUFS => Reason::NoMemory,
                Errno::MFILE | Errno::NFILE => Reason::NoDescriptors,
                Errno::NODEV | Errno::NXIO | Errno::NETDOWN => Reason::NoInterface,
                Errno::AFNOSUPPORT | Errno::NOSYS => Reason::OldKernel,
                _ => Reason::DriverRefused,
            },
            Self::System { .. } | Self::Queues(_) | Self::Mtu(_) | Self::NotNative => Reason::DriverRefused,
            Self::Memory(error) => error.reason(),
            Self::NoLane => Reason::TooManyLanes,
            Self::NoLatch | Self::MapFull => Reason::TooManyFlows,
            Self::Unknown(..) => Reason::Fault,
        }
    }

    pub(crate) fn errno(&self) -> Option<Errno> {
        if let Self::System { errno, .. } = self { *errno } else { None }
    }
}

/// Names the step that failed.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: std::error::Error + 'static> Doing<T> for Result<T, E> {
    /// aya keeps the error number at the end of a chain of sources.
    fn doing(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|error| {
            let chain = || iter::successors(Some(&error as &Cause), |cause| (*cause).source());
            let errno = chain().find_map(|cause| {
                cause.downcast_ref().copied().or_else(|| Errno::from_io_error(cause.downcast_ref::<io::Error>()?))
            });
            Error::System { action, errno, cause: chain().map(Cause::to_string).collect::<Vec<_>>().join(": ") }
        })
    }
}
