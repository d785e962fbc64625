//! An agent for one program. It is a process of its own, so that it can finish the program's connections.
//!
//! It has no address. The program keeps a socket on which it passes the agent each new client, since an interface takes
//! only one agent.

use std::os::fd::{AsFd, OwnedFd};
use std::process;
use std::sync::{Mutex, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use sidelane_control::Channel;
use sidelane_flow::settings::Tuning;

use crate::client::socket_pair;
use crate::config::Config;
use crate::error::{Doing, Error};
use crate::event_loop::{Entrance, EventLoop, Life};
use crate::host::Host;
use crate::process::{Log, fork_apart, raise_limits};

/// One agent may be just leaving, and the start of the next may hang.
const ATTEMPTS: usize = 4;
/// An agent that is detaching from its interfaces admits a client after that.
const ADMISSION_PATIENCE: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };

/// The socket to each agent, by process and network namespace. A forked child inherits the list.
static AGENTS: Mutex<Vec<((u32, u64), Channel)>> = Mutex::new(Vec::new());

/// Forks an agent for this process and its forked children alone.
///
/// Returns the socket on which to say hello. The agent ends with its last client, and prints nothing. It is nobody's
/// child, and takes no signal but `SIGKILL`. A later call in the same network namespace joins the agent that runs, whose
/// tuning stays as it is.
pub fn spawn_private(tuning: Tuning) -> Result<OwnedFd, Error> {
    let (owner, mut agents) =
        ((process::id(), Host::open()?.namespace), AGENTS.lock().unwrap_or_else(PoisonError::into_inner));
    // A socket keeps its namespace alive.
    agents.retain(|(_, agent)| !is_readable(agent, Timespec::default()));
    for _ in 0..ATTEMPTS {
        let (client, passed) = socket_pair().doing("make a socket pair")?;
        let (mut agent, unborn) = match agents.iter().position(|(other, _)| *other == owner) {
            Some(at) => (agents.swap_remove(at).1, None),
            None => socket_pair().map(|(ours, its)| (Channel::new(ours), Some(its))).doing("make a socket pair")?,
        };
        // If this fails, the client finds its socket closed.
        let _ = agent.send(&(), &[passed.as_fd()]);
        drop(passed);
        if let Some(entrance) = unborn {
            fork_apart(c"sidelane-agent", entrance, |entrance| _ = serve(entrance, owner.0, tuning))
                .doing("fork the agent")?;
        }
        if is_readable(&client, ADMISSION_PATIENCE) && rustix::io::read(&client, &mut [0]) == Ok(1) {
            agents.push((owner, agent));
            return Ok(client);
        }
    }
    Err(Errno::TIMEDOUT).doing("start the agent")
}

fn is_readable(socket: &impl AsFd, patience: Timespec) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&patience))) == Ok(1)
}

fn serve(entrance: OwnedFd, owner: u32, tuning: Tuning) -> Result<(), Error> {
    raise_limits();
    let (config, entrance) = (Config { tuning, ..Config::default() }, Entrance::Private(Channel::new(entrance), owner));
    EventLoop::new(Host::open()?, config, Life::Private, entrance, Log::Nowhere)?.run()
}
