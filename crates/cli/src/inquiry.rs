//! What the tools ask the agent that runs.

use std::os::fd::OwnedFd;
use std::time::Duration;

use sidelane_control::{Attached, Client, Hello, Owner, Refusal, Reply, Request, launch};
use sidelane_flow::Reason;

struct Tool;

impl Owner for Tool {
    type Fd = OwnedFd;

    const PATIENCE: Duration = Duration::from_secs(2);
    const GREETING_PATIENCE: Duration = Self::PATIENCE;

    fn keep(fd: OwnedFd) -> OwnedFd {
        fd
    }
}

/// The interfaces that it has attached, or why it does not say. A hello that names no interface attaches none.
pub fn attached() -> Result<Vec<Attached>, Reason> {
    let ask = || -> Result<Reply, Refusal> {
        let (mut client, _) = Client::greet(launch::connect()?, &Hello::default(), Tool)?;
        Ok(client.call(&Request::Interfaces, &[])?.0)
    };
    match ask().map_err(|refusal| refusal.reason)? {
        Reply::Interfaces(interfaces) => Ok(interfaces),
        _ => Err(Reason::AgentVersion),
    }
}
