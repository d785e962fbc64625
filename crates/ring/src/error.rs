//! Why a lane could not be opened.

use rustix::io::Errno;
use sidelane_flow::Reason;

/// Why a lane's memory could not be mapped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The grant contradicts itself or its descriptors.
    #[error("the lane's grant is unusable: {0}")]
    Grant(&'static str),
    /// The kernel refused a mapping.
    #[error("cannot map {0}: {1}")]
    Map(&'static str, Errno),
    /// It refused the epoll set of the lane's sockets.
    #[error("cannot watch the lane's sockets: {0}")]
    Epoll(Errno),
}

impl Error {
    /// What to tell the operator.
    pub fn reason(&self) -> Reason {
        match self {
            Self::Map(_, Errno::NOMEM | Errno::AGAIN) | Self::Epoll(Errno::NOMEM) => Reason::NoMemory,
            Self::Epoll(_) => Reason::NoDescriptors,
            _ => Reason::Fault,
        }
    }
}
