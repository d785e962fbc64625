//! The privileged side of sidelane: one agent for each network namespace.
//!
//! It attaches interfaces, opens lanes, moves flows out of the kernel and back, follows the host's changes, and finishes
//! the connections of clients that die. It is never on the data path, and knows nothing of smoltcp. One thread decides
//! everything and waits for no client; what is slow runs on helpers. `docs/contributing/agent.md` has the details.

mod attachment;
mod checkpoints;
mod chores;
mod client;
mod config;
mod error;
mod event_loop;
mod flows;
mod groups;
mod holders;
mod host;
mod interfaces;
mod journal;
mod listener;
pub mod modes;
pub mod needs;
mod news;
mod oversight;
mod pairs;
mod prepend;
mod private;
mod process;
mod recent;
mod rules;
mod service;
mod standby;
mod watcher;

pub use config::Config;
pub use error::Error;
pub use private::spawn_private;

use crate::error::Doing;
use crate::event_loop::{Entrance, EventLoop, Life};
use crate::host::Host;
use crate::listener::Listener;
use crate::process::{Log, StopSignals};

/// An agent that holds its namespace's address. Clients can connect, and are served once it [runs](Agent::run).
pub struct Agent(EventLoop);

impl Agent {
    /// Takes the address of the calling thread's network namespace.
    ///
    /// It raises the process's limit on open files, and blocks `SIGTERM`, `SIGINT` and `SIGHUP` in this thread, on
    /// which [`Agent::run`] should follow.
    pub fn bind(config: Config) -> Result<Self, Error> {
        let mut host = Host::open()?;
        let links = host.routing.links().map_err(Error::Host)?;
        if let Some(name) = config.interfaces.iter().find(|name| links.iter().all(|link| link.name != **name)) {
            return Err(Error::UnknownInterface(name.clone()));
        }
        process::raise_limits();
        let signals = StopSignals::block().doing("take over the signals")?;
        let listener = Listener::open(config.allowed_users.clone(), config.allowed_groups.clone())?;
        let life = if config.on_demand { Life::OnDemand } else { Life::Service };
        EventLoop::new(host, config, life, Entrance::Public(listener, signals), Log::Stderr).map(Self)
    }

    /// Serves until one of those signals comes or, on demand, the last client has gone. It leaves nothing attached.
    pub fn run(self) -> Result<(), Error> {
        self.0.run()
    }
}
