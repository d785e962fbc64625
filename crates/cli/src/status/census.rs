//! The state of this network namespace at one moment. It is also the shape of the JSON.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Instant;
use std::{fmt, io};

use serde::Serialize;
use sidelane_control::Attached;
use sidelane_flow::{Flow, Profile, Protocol, Reason};
use sidelane_linux::netdev::is_attached;
use sidelane_linux::routing::{Link, Routing};
use sidelane_stats::{Counters, LANES, Level, Mode, Port, SocketState};

use super::endpoints::{self, Endpoints};
use super::unlisted;
use super::why::Why;
use crate::inquiry;
use crate::writers::{self, Found, Owner, Resident, Unseen, printable};

#[derive(Serialize)]
pub struct Census {
    pub interfaces: Vec<Interface>,
    pub processes: Vec<Process>,
    pub unseen: Unseen,
    #[serde(skip)]
    taken: Instant,
}

#[derive(Serialize)]
pub struct Interface {
    pub name: String,
    /// `native`, or `none` in `tc` mode.
    pub xdp: Option<&'static str>,
    /// Unknown only for an interface without a lane whose agent cannot be asked.
    pub mode: Option<&'static str>,
    /// Why that is not a faster one.
    pub why: Option<String>,
    pub lanes: usize,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub command: String,
    /// `none` if the runtime has not started, as in a program that uses only the direct or frame level.
    pub profile: &'static str,
    /// Why it accelerates nothing.
    pub obstacle: Option<Why>,
    /// Over its sockets, open and closed.
    pub counters: Counters,
    /// What the counters gained a second, since the report before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rates: Option<Counters>,
    pub sockets: Vec<Socket>,
}

#[derive(Serialize)]
pub struct Socket {
    /// At the direct and frame levels, that of the lane's AF_XDP socket.
    pub fd: RawFd,
    pub level: Level,
    /// `tcp`, `udp`, or `raw` for a port of the frame level.
    pub protocol: &'static str,
    pub local: Option<SocketAddr>,
    pub peer: Option<SocketAddr>,
    pub accelerated: bool,
    /// The interface of its lane.
    pub interface: Option<String>,
    /// Why it is in the kernel.
    pub reason: Option<Why>,
    pub counters: Counters,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rates: Option<Counters>,
    /// The inode of its stats file, and its own inode or serial.
    #[serde(skip)]
    identity: (u64, u64),
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.detail.as_ref().map_or(Ok(()), |detail| write!(f, " ({detail})"))?;
        self.remedy.map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}

impl Census {
    /// Of the processes with these ids, or of all if there are none.
    pub fn take(pids: &[u32]) -> io::Result<Self> {
        let Found { owners, others, unseen } = writers::find(pids)?;
        let links = Routing::open().map_err(io::Error::other)?.links().map_err(io::Error::other)?;
        let ports: Vec<_> =
            owners.iter().flat_map(|owner| (0..LANES).filter_map(|lane| owner.stats.port(lane))).collect();
        let (endpoints, taken) = (Endpoints::read(), Instant::now());
        let by_process = owners.chunk_by(|first, second| first.process.pid == second.process.pid);
        let mut processes: Vec<_> = by_process.map(|owners| Process::read(owners, &links, &endpoints)).collect();
        processes.extend(others.iter().filter_map(|other| Some(Process::new(other, Some(unlisted::explain(other)?)))));
        processes.sort_by_key(|process| process.pid);
        name_rules(processes.iter_mut().flat_map(|process| &mut process.sockets));
        // An agent that a program has started would never end while a watch kept calling on it.
        let is_laneless =
            |link: &Link| ports.iter().all(|port| port.interface != link.index) && is_attached(link.index);
        let attached = links.iter().any(is_laneless).then(inquiry::attached).and_then(Result::ok).unwrap_or_default();
        let interfaces = links.iter().filter_map(|link| Interface::read(link, &ports, &attached)).collect();
        Ok(Self { interfaces, processes, unseen, taken })
    }

    pub fn with_rates_since(mut self, earlier: &Self) -> Self {
        let span = self.taken - earlier.taken;
        for process in &mut self.processes {
            let before = earlier.processes.iter().find(|before| before.pid == process.pid);
            process.rates =
                Some(process.counters.rates(before.map(|before| before.counters).unwrap_or_default(), span));
            let before: HashMap<_, _> = before
                .iter()
                .flat_map(|before| &before.sockets)
                .map(|socket| (socket.identity, socket.counters))
                .collect();
            for socket in &mut process.sockets {
                socket.rates =
                    Some(socket.counters.rates(before.get(&socket.identity).copied().unwrap_or_default(), span));
            }
        }
        self
    }
}

/// The agent is asked only if the host's policy keeps a socket in the kernel.
fn name_rules<'a>(sockets: impl Iterator<Item = &'a mut Socket>) {
    let (policy, objections) = (Why::from(Reason::Policy).name, LazyCell::new(inquiry::objections));
    for Socket { protocol, local, peer, reason, .. } in sockets {
        let (Some(why), Some(local)) = (reason.as_mut().filter(|why| why.name == policy), local) else { continue };
        let is_its = |flow: &Flow| {
            let own = Flow::new(flow.protocol(), *local, peer.unwrap_or(flow.remote()));
            (own.local().port(), own.remote()) == (flow.local().port(), flow.remote())
                && flow.protocol().to_string() == *protocol
        };
        let named = objections.iter().find(|(flow, _)| is_its(flow)).map(|(_, detail)| printable(detail));
        why.detail = named.or(why.detail.take());
    }
}

impl Interface {
    /// `None` if sidelane is not attached to it.
    fn read(link: &Link, ports: &[Port], attached: &[Attached]) -> Option<Self> {
        let lanes: Vec<_> = ports.iter().filter(|port| port.interface == link.index).collect();
        let of_agent = attached.iter().find(|attached| attached.interface == link.index);
        let known = lanes.first().map(|port| (port.mode, port.why)).or(of_agent.map(|it| (it.mode, it.why)));
        if known.is_none() && !is_attached(link.index) {
            return None;
        }
        let (mode, why) = known.unzip();
        Some(Self {
            name: link.name.clone(),
            xdp: mode.map(|mode| if matches!(mode, Mode::Tc | Mode::Pipe) { "none" } else { "native" }),
            mode: mode.map(Mode::name),
            why: why.flatten().map(|why| why.to_string()),
            lanes: lanes.len(),
        })
    }
}

impl Process {
    fn new(process: &Resident, obstacle: Option<Why>) -> Self {
        let (pid, command, counters) = (process.pid, process.command(), Counters::default());
        Self { pid, command, profile: "none", obstacle, counters, rates: None, sockets: Vec::new() }
    }

    /// From all the stats files of one process.
    fn read(owners: &[Owner], links: &[Link], endpoints: &Endpoints) -> Self {
        // It accelerates nothing only if that holds of each.
        let obstacles: Option<Vec<_>> = owners.iter().map(|owner| owner.stats.obstacle()).collect();
        let mut process =
            Self::new(&owners[0].process, obstacles.map(|obstacles| Why::of(&owners[0].stats, obstacles[0])));
        for owner @ Owner { stats, .. } in owners {
            if stats.level() == Level::Sockets {
                process.profile = if stats.profile() == Profile::Latency { "latency" } else { "auto" };
                process.sockets.extend(stats.sockets().filter_map(|(state, counters)| {
                    let inode = endpoints::inode(&owner.process.folder, state.fd)?;
                    let (local, peer) = endpoints.get(inode).unzip();
                    // Another process that holds the socket may have made it listen.
                    let is_stale = state.reason == Reason::NotConnected && endpoints.listens(inode);
                    let state =
                        SocketState { reason: if is_stale { Reason::Listening } else { state.reason }, ..state };
                    Some(Socket { local, peer: peer.flatten(), ..Socket::new(owner, inode, state, counters, links) })
                }));
            } else if stats.obstacle().is_none() {
                process.sockets.extend(stats.labelled_sockets().map(|(state, counters, label)| {
                    let socket = Socket::new(owner, label.serial.into(), state, counters, links);
                    Socket { local: label.local, peer: label.peer, ..socket }
                }));
            }
            // Last, so that the sum is never less than its rows.
            process.counters += stats.totals().counters;
        }
        process.sockets.sort_by_key(|socket| (socket.fd, socket.identity));
        // The crate and the preload library both know of a listener that the crate has made under `sidelane run`.
        process.sockets.dedup_by(|next, last| next.fd == last.fd && next.reason.is_some() && last.reason.is_some());
        process
    }
}

impl Socket {
    /// A socket without its addresses.
    fn new(owner: &Owner, number: u64, state: SocketState, counters: Counters, links: &[Link]) -> Self {
        let SocketState { fd, protocol, lane, reason, .. } = state;
        let port = lane.and_then(|lane| owner.stats.port(lane));
        let link = port.and_then(|port| links.iter().find(|link| link.index == port.interface));
        Self {
            fd,
            level: owner.stats.level(),
            protocol: match protocol {
                Some(Protocol::Tcp) => "tcp",
                Some(Protocol::Udp) => "udp",
                None => "raw",
            },
            local: None,
            peer: None,
            accelerated: lane.is_some(),
            interface: link.map(|link| link.name.clone()),
            reason: lane.is_none().then(|| Why::of(&owner.stats, reason)),
            counters,
            rates: None,
            identity: (owner.inode, number),
        }
    }

    /// What carries it.
    pub fn path(&self) -> &'static str {
        match self.level {
            _ if !self.accelerated => "kernel",
            Level::Sockets => "lane",
            Level::Direct => "direct",
            Level::Frames => "frames",
        }
    }
}
