//! What the tools ask the agent that runs.

use std::time::Duration;

use sidelane_control::{Attached, Channel, Error, Hello, Reply, Request};
use sidelane_flow::Reason;
use sidelane_runtime::launch;

const PATIENCE: Duration = Duration::from_secs(2);

/// The interfaces that it has attached, or why it does not say. A hello that names no interface attaches none.
pub fn attached() -> Result<Vec<Attached>, Reason> {
    let mut channel = Channel::new(launch::connect().map_err(|refusal| refusal.reason)?);
    // An agent that refuses may hang up before it has read, and its refusal is still there to be read.
    let _ = channel.send(&Hello::default(), &[]).and_then(|()| channel.send(&Request::Interfaces, &[]));
    loop {
        match channel.wait(PATIENCE) {
            Ok((Reply::Welcome { .. }, _)) => {}
            Ok((Reply::Interfaces(interfaces), _)) => return Ok(interfaces),
            Ok((Reply::Refused(refusal), _)) => return Err(refusal.reason),
            Ok(_) | Err(Error::Malformed) => return Err(Reason::AgentVersion),
            Err(_) => return Err(Reason::AgentGone),
        }
    }
}
