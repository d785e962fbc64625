//! Why an agent cannot start or go on, and why a request is refused.

use std::io;

use rustix::io::Errno;
use sidelane_control::Refusal;
use sidelane_flow::Reason;

/// Why an agent cannot start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process lacks the named capability.
    #[error("the agent needs {0}; run it as root")]
    NoPrivilege(&'static str),
    /// The kernel lacks the named feature.
    #[error("{reason} (this one has no {0})", reason = Reason::OldKernel)]
    OldKernel(&'static str),
    /// The address is taken.
    #[error("an agent is already running in this network namespace")]
    AlreadyRunning,
    /// A configured interface does not exist.
    #[error("there is no interface {0}; check `--interface` against `ip link`")]
    UnknownInterface(String),
    /// The host's state could not be read.
    #[error("cannot read the host's state: {0}")]
    Host(sidelane_linux::Error),
    /// The kernel refused a step.
    #[error("cannot {action}: {cause}")]
    System {
        /// The step.
        action: &'static str,
        /// The refusal.
        cause: io::Error,
    },
}

impl Error {
    /// Why sockets stay in the kernel after this error, if a reason fits.
    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::NoPrivilege(_) => Some(Reason::NoPrivilege),
            Self::OldKernel(_) => Some(Reason::OldKernel),
            Self::UnknownInterface(_) => Some(Reason::UnknownInterface),
            Self::AlreadyRunning | Self::Host(_) => None,
            Self::System { cause, .. } => match Errno::from_io_error(cause)? {
                Errno::PERM | Errno::ACCESS => Some(Reason::NoPrivilege),
                errno => shortage(errno),
            },
        }
    }

    /// Whether another process holds the agent's address.
    pub fn is_already_running(&self) -> bool {
        matches!(self, Self::AlreadyRunning)
    }
}

/// Names the step that failed.
pub(crate) trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}

/// A refusal on its way to the client. The other crates' errors convert to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refused(pub Refusal);

impl Refused {
    pub fn new(reason: Reason, detail: impl ToString) -> Self {
        Self(Refusal { reason, detail: detail.to_string() })
    }

    /// A request that no sound client makes.
    pub fn misuse(what: &str) -> Self {
        Self::new(Reason::Fault, what)
    }
}

impl From<Reason> for Refused {
    fn from(reason: Reason) -> Self {
        Self(reason.into())
    }
}

impl From<Errno> for Refused {
    fn from(errno: Errno) -> Self {
        Self::new(shortage(errno).unwrap_or(Reason::Fault), errno)
    }
}

impl From<sidelane_linux::Error> for Refused {
    fn from(error: sidelane_linux::Error) -> Self {
        match error {
            sidelane_linux::Error::Stay(reason, detail) => Self::new(reason, detail),
            sidelane_linux::Error::Fault(_, errno) => Self::new(shortage(errno).unwrap_or(Reason::Fault), error),
        }
    }
}

impl From<sidelane_xdp::Error> for Refused {
    fn from(error: sidelane_xdp::Error) -> Self {
        Self::new(error.reason(), error)
    }
}

fn shortage(errno: Errno) -> Option<Reason> {
    match errno {
        Errno::MFILE | Errno::NFILE => Some(Reason::NoDescriptors),
        Errno::NOMEM | Errno::NOBUFS => Some(Reason::NoMemory),
        _ => None,
    }
}
