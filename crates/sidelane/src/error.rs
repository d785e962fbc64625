//! The crate's own errors. A socket call fails with the `io::Error` that it has on `std::net`.

use std::io;

use sidelane_flow::Reason;
use sidelane_flow::settings::BadEnvironment;
use sidelane_linux::topology::PinError;
use sidelane_runtime::process::Refusal;

/// Why a socket is not accelerated, or sidelane could not be set up. Its message has the cause and the remedy.
///
/// It converts to an [`io::Error`], so `?` works beside socket calls.
#[derive(thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] Cause);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("not accelerated: {0}")]
    InKernel(Refusal),
    #[error(transparent)]
    Setting(BadEnvironment),
    #[error(transparent)]
    Placement(PinError),
    #[error("sidelane has already started; call `Config::start` once, before the first socket")]
    Started,
    #[error("CPU {0} is absent, offline or outside this process's cpuset; choose one that `sidelane doctor` lists")]
    Cpu(usize),
}

impl Error {
    /// Why the kernel carries the traffic, if that is what the error is about.
    pub fn reason(&self) -> Option<Reason> {
        match &self.0 {
            Cause::InKernel(refusal) => Some(refusal.reason),
            _ => None,
        }
    }
}

/// The message, since this is what `unwrap` and a failed `main` show.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.reason() {
            Some(Reason::NoPrivilege | Reason::NotAdmitted) => io::ErrorKind::PermissionDenied,
            Some(_) => io::ErrorKind::Unsupported,
            None => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}
