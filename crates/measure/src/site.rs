//! One host's part in a turn: its end's process, its link and its counters.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use rustix::process::{Signal, getuid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity};
use sidelane_flow::{Flow, Mode, Path};
use sidelane_linux::netdev::is_attached;
use sidelane_linux::routing::{Link, Query, Routing};
use sidelane_linux::topology::{Root, Topology};
use sidelane_testbed::{Counters, eventually};

use crate::control::{Lines, PATIENCE};
use crate::orders::Orders;
use crate::plan::Level;
use crate::{Error, Step};

/// The agent detaches within three seconds of its last client.
const DETACHING: Duration = Duration::from_secs(5);

/// How this host runs its ends.
#[derive(Clone, Debug)]
pub struct Site {
    /// The `sidelane` command, whose `bench end` calls [`crate::orders::main`].
    pub command: PathBuf,
    /// The CPU to pin them to.
    pub cpu: usize,
    /// The mode that they ask for, in place of `SIDELANE_MODE`.
    pub mode: Option<Mode>,
}

impl Site {
    /// The CPUs that this thread may use, in order.
    pub fn cpus() -> Vec<usize> {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
    }

    /// The last CPU, and the nearest to it that is on another core.
    pub fn two_cpus() -> Option<[usize; 2]> {
        let (mut cpus, topology) = (Self::cpus(), Topology::read(&Root::default()));
        let last = cpus.pop()?;
        let merit = |id: &usize| {
            let (cpu, last) = (topology.cpu(*id)?, topology.cpu(last)?);
            Some((!last.siblings.contains(id), cpu.l3 == last.l3, cpu.node == last.node))
        };
        Some([cpus.into_iter().max_by_key(merit)?, last])
    }

    /// Starts an end, and waits until it is ready. It dies with the calling thread.
    pub(crate) fn start(&self, orders: &Orders) -> Result<End, Error> {
        if orders.turn.level.is_kernel() {
            await_detach(orders.local, orders.peer);
        }
        let mut command = Command::new(&self.command);
        if orders.turn.level == Level::Shim {
            command.args(["run", "--profile", "latency", "--"]).arg(&self.command);
        }
        let (ours, theirs) = UnixStream::pair().step("make a socket pair")?;
        command.args(["bench", "end"]).stdin(OwnedFd::from(theirs));
        for variable in ["SIDELANE_CPU", "SIDELANE_PROFILE", "SIDELANE_SPIN"] {
            command.env_remove(variable);
        }
        command.envs(self.mode.map(|mode| ("SIDELANE_MODE", mode.name())));
        // SAFETY: it is one system call.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child = command.spawn().step(format!("run {}", self.command.display()))?;
        drop(command);

        let mut end = End { child, lines: ours.into() };
        end.lines.send(&(orders, self.cpu)).and_then(|()| end.lines.answer::<()>(PATIENCE)).step("start")?;
        Ok(end)
    }
}

/// A running end, which is killed when dropped.
pub(crate) struct End {
    child: Child,
    pub lines: Lines,
}

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The TCP segments and UDP datagrams that the kernel has received in the calling thread's namespace.
pub(crate) fn kernel_packets() -> Result<u64, Error> {
    Ok(Counters::read("lo").step("read the kernel's counters")?.kernel_packets())
}

/// The link by which `local` reaches `peer`, and the Ethernet addresses on it.
pub(crate) fn way(local: SocketAddr, peer: SocketAddr) -> io::Result<(Link, Path)> {
    let mut routing = Routing::open()?;
    let flow = Flow::new(sidelane_flow::Protocol::Udp, local, peer);
    let route = routing.route(&Query { flow, user: getuid().as_raw(), mark: 0, traffic_class: 0, device: 0 });
    let path = route.and_then(|route| routing.path(&route)).map_err(io::Error::other)?;
    Ok((routing.link(path.interface).ok_or(io::ErrorKind::NotFound)?.clone(), path))
}

/// Native XDP slows the kernel's own path, so the kernel's turn waits for an earlier turn's agent to go.
fn await_detach(local: SocketAddr, peer: SocketAddr) {
    // Nothing is attached to a link that cannot be accelerated.
    let Ok((link, _)) = way(local, peer) else { return };
    if !eventually(DETACHING, || !is_attached(link.index)) {
        eprintln!("sidelane: an agent stays attached to {}, and may slow the kernel's turn", link.name);
    }
}
