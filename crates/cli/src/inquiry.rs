//! What the tools ask the agent that runs.

use std::os::fd::OwnedFd;
use std::time::Duration;

use sidelane_control::{Attached, Client, Hello, Owner, Refusal, Reply, Request, launch};
use sidelane_flow::{Flow, Reason};

struct Tool;

impl Owner for Tool {
    type Fd = OwnedFd;

    const PATIENCE: Duration = Duration::from_secs(2);
    const GREETING_PATIENCE: Duration = Self::PATIENCE;

    fn keep(fd: OwnedFd) -> OwnedFd {
        fd
    }
}

/// The interfaces that it has attached, or why it does not say.
pub fn attached() -> Result<Vec<Attached>, Reason> {
    match ask(&Request::Interfaces).map_err(|refusal| refusal.reason)? {
        Reply::Interfaces(interfaces) => Ok(interfaces),
        _ => Err(Reason::AgentVersion),
    }
}

/// The flows that the host's policy has lately kept in the kernel, each with what is in its way.
pub fn objections() -> Vec<(Flow, String)> {
    if let Ok(Reply::Objections(objections)) = ask(&Request::Objections) { objections } else { Vec::new() }
}

/// A hello that names no interface attaches none.
fn ask(request: &Request) -> Result<Reply, Refusal> {
    let (mut client, _) = Client::greet(launch::connect()?, &Hello::default(), Tool)?;
    Ok(client.call(request, &[])?.0)
}
