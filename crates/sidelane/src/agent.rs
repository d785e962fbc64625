//! Reaching an agent.

use std::env;
use std::os::fd::OwnedFd;

use sidelane_control::{Refusal, launch};
use sidelane_flow::Reason;
use sidelane_flow::settings::Tuning;

/// A stream on which to say hello: to the namespace's agent, to one that the command starts, or to a private one.
pub(crate) fn connect() -> Result<OwnedFd, Refusal> {
    let tuning = Tuning::read(|row| Some(env::var_os(row.variable)?.to_string_lossy().into_owned()));
    let tuning = tuning.map_err(|bad| Refusal { reason: Reason::Fault, detail: bad.to_string() })?;
    match launch::connect_or_start(env::current_exe().ok().as_deref()) {
        // The command may also be there and fail, as when it does not inherit this program's file capabilities.
        Err(refusal) if refusal.reason != Reason::UntrustedAgent => start_private(tuning).unwrap_or(Err(refusal)),
        outcome => outcome,
    }
}

#[cfg(not(feature = "private-agent"))]
fn start_private(_: Tuning) -> Option<Result<OwnedFd, Refusal>> {
    None
}

#[cfg(feature = "private-agent")]
fn start_private(tuning: Tuning) -> Option<Result<OwnedFd, Refusal>> {
    Some(sidelane_agent::spawn_private(tuning).map_err(explain))
}

#[cfg(feature = "private-agent")]
fn explain(error: sidelane_agent::Error) -> Refusal {
    use sidelane_agent::Error::{NoPrivilege, OldKernel};
    let reason = error.reason().unwrap_or(Reason::Fault);
    let detail = match error {
        NoPrivilege(capability) => format!("it lacks {capability}"),
        OldKernel(feature) => format!("it has no {feature}"),
        error => error.to_string(),
    };
    Refusal { reason, detail }
}
