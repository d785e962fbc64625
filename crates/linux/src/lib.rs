//! The kernel's side of moving a flow: socket state, TCP repair, routes, neighbours, conntrack, policy and re-injection.
//!
//! It knows nothing of smoltcp or AF_XDP. All but [`socket`], [`options`], [`received`], [`seccomp`] and [`stderr`] is for the agent and the
//! tools, and works on the network namespace of the thread that opens it.

pub mod backlog;
mod bpf;
pub mod candidate;
pub mod cgroup;
pub mod conntrack;
mod diag;
mod ethtool;
pub mod filters;
pub mod foreign;
pub mod inject;
pub mod ipsec;
pub mod multicast;
pub mod netdev;
mod netlink;
pub mod ntuple;
pub mod options;
pub mod packet;
pub mod policy;
pub mod received;
pub mod repair;
pub mod routing;
pub mod scheduler;
pub mod seccomp;
pub mod socket;
mod sockopt;
pub mod stderr;
pub mod subscribers;
pub mod topology;

use rustix::io::Errno;
use sidelane_flow::Reason;

/// Why a flow cannot move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// It belongs in the kernel. The text, which may be empty, names the option or the like.
    #[error("{0}")]
    Stay(Reason, &'static str),
    /// A step failed that should not have.
    #[error("{0}: {1}")]
    Fault(&'static str, Errno),
}

impl From<Reason> for Error {
    fn from(reason: Reason) -> Self {
        Self::Stay(reason, "")
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Fault(_, errno) => Self::new(Self::from(errno).kind(), error),
            Error::Stay(..) => Self::other(error),
        }
    }
}

/// Names the step that a system call belongs to.
trait Step<T> {
    fn step(self, name: &'static str) -> Result<T, Error>;
}

impl<T> Step<T> for Result<T, Errno> {
    fn step(self, name: &'static str) -> Result<T, Error> {
        self.map_err(|errno| Error::Fault(name, errno))
    }
}
