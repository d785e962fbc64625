//! The standby: a process beside the agent, which gives connections back to the kernel once the agent has gone.
//!
//! It holds no address and no queue, so it is in no successor's way. It ends when neither the agent nor a client with a
//! lane or a pipe can reach it any more. This is the agent's side.

mod rescuer;
mod server;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sidelane_control::Channel;
use sidelane_flow::Reason;

use crate::checkpoints::Checkpoints;
use crate::client::socket_pair;
use crate::error::Refused;
use crate::process::fork_apart;

/// How long the agent waits for its standby to start, or to take over.
const PATIENCE: Duration = Duration::from_secs(5);

/// What the agent tells its standby.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Carries the descriptors of an interface's egress program, or none when that is detached.
    Interface(u32),
    /// Carries a socket on which a client may ask for rescues, and then the checkpoints of its lane, if it has one.
    Client,
}

/// The agent's hold on its standby.
pub(crate) struct Standby {
    orders: Channel,
    /// What it has been given of each interface, for the one that may replace it.
    entrusted: HashMap<u32, Vec<OwnedFd>>,
    /// Whether it may be killed at once with the agent and a client, as all in a PID namespace or a cgroup can be.
    pub is_confined: bool,
}

impl Standby {
    /// An agent that a program has started `shares_cgroup` with it.
    pub fn start(shares_cgroup: bool) -> io::Result<Self> {
        /// The inode of the first one, on every kernel.
        const HOSTS_NAMESPACE: u64 = 0xefff_fffc;
        let is_confined = !rustix::fs::stat("/proc/self/ns/pid").is_ok_and(|it| it.st_ino == HOSTS_NAMESPACE)
            || (shares_cgroup && sidelane_linux::cgroup::is_held_below());
        Ok(Self { orders: spawn()?, entrusted: HashMap::new(), is_confined })
    }

    /// A way to it, for one client. One that has been killed or takes no orders is replaced first.
    pub fn entrance(&mut self, lane: Option<&Checkpoints>) -> Result<OwnedFd, Refused> {
        let (clients, its) = socket_pair()?;
        let its = Vec::from_iter([its.as_fd()].into_iter().chain(lane.into_iter().flat_map(Checkpoints::fds)));
        if !order(&mut self.orders, &Order::Client, &its) {
            self.orders = spawn().map_err(|error| Refused::new(Reason::NoMemory, error))?;
            for (&index, fds) in &self.entrusted {
                order(&mut self.orders, &Order::Interface(index), fds);
            }
            order(&mut self.orders, &Order::Client, &its);
        }
        Ok(clients)
    }

    /// Has it keep an interface's flows muted past the agent's death: one may be in the middle of a rebuild just then.
    /// Without descriptors, it forgets the interface.
    pub fn entrust(&mut self, index: u32, fds: Vec<OwnedFd>) {
        order(&mut self.orders, &Order::Interface(index), &fds);
        self.entrusted.insert(index, fds);
        self.entrusted.retain(|_, fds| !fds.is_empty());
    }

    /// Tells it that the agent is done, and waits until it has taken over.
    pub fn hand_over(&mut self) {
        let _ = rustix::net::shutdown(&self.orders, rustix::net::Shutdown::Write);
        let _ = self.orders.wait::<()>(PATIENCE);
    }
}

fn spawn() -> io::Result<Channel> {
    let (ours, its) = socket_pair()?;
    fork_apart(c"sidelane-standby", its, |agent| _ = server::stand_by(Channel::new(agent)))?;
    let mut orders = Channel::new(ours);
    orders.wait::<()>(PATIENCE).map_err(io::Error::other)?;
    Ok(orders)
}

/// Returns whether it went out.
fn order(to: &mut Channel, order: &Order, fds: &[impl AsFd]) -> bool {
    to.send(order, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()).and_then(|()| to.flush()) == Ok(true)
}
