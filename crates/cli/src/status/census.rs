//! The state of this network namespace at one moment. It is also the shape of the JSON.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Instant;

use serde::Serialize;
use sidelane_flow::{Profile, Protocol, Reason};
use sidelane_linux::netdev::Device;
use sidelane_linux::routing::{Link, LinkKind, Routing};
use sidelane_sheet::{Counters, LANES, Mode, Port, SocketState};

use super::endpoints::{self, Endpoints};
use crate::sheets::{self, Owner, Unseen};

const OUR_PROGRAM: &str = "sidelane_steer";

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
    /// `native` or `generic`. Only a lane tells this and the next.
    pub xdp: Option<&'static str>,
    /// `zero-copy` or `copy`.
    pub mode: Option<&'static str>,
    pub lanes: usize,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub command: String,
    pub profile: &'static str,
    /// Why it accelerates nothing.
    pub obstacle: Option<Why>,
    /// Over its sockets, open and closed.
    pub counters: Counters,
    /// What the counters gained a second, since the report before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rates: Option<Counters>,
    pub sockets: Vec<Socket>,
    #[serde(skip)]
    inode: u64,
}

#[derive(Serialize)]
pub struct Socket {
    pub fd: RawFd,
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
    #[serde(skip)]
    inode: u64,
}

/// A [`Reason`], spelt out.
#[derive(Clone, Copy, Serialize)]
pub struct Why {
    pub name: Reason,
    cause: &'static str,
    remedy: Option<&'static str>,
}

impl From<Reason> for Why {
    fn from(name: Reason) -> Self {
        Self { name, cause: name.cause(), remedy: name.remedy() }
    }
}

impl Census {
    /// Of the processes with these ids, or of all if there are none.
    pub fn take(pids: &[u32]) -> io::Result<Self> {
        let (owners, unseen) = sheets::find(|pid| pids.is_empty() || pids.contains(&pid))?;
        let links = Routing::open().map_err(io::Error::other)?.links().map_err(io::Error::other)?;
        let ports: Vec<_> =
            owners.iter().flat_map(|owner| (0..LANES).filter_map(|lane| owner.sheet.port(lane))).collect();
        let (endpoints, taken) = (Endpoints::read(), Instant::now());
        let processes = owners.iter().map(|owner| Process::read(owner, &links, &endpoints)).collect();
        let interfaces = links.iter().filter_map(|link| Interface::read(link, &ports)).collect();
        Ok(Self { interfaces, processes, unseen, taken })
    }

    pub fn with_rates_since(mut self, earlier: &Self) -> Self {
        let span = self.taken - earlier.taken;
        for process in &mut self.processes {
            let before = earlier.processes.iter().find(|before| before.inode == process.inode);
            process.rates =
                Some(process.counters.rates(before.map(|before| before.counters).unwrap_or_default(), span));
            let before: HashMap<_, _> = before
                .iter()
                .flat_map(|before| &before.sockets)
                .map(|socket| (socket.inode, socket.counters))
                .collect();
            for socket in &mut process.sockets {
                socket.rates =
                    Some(socket.counters.rates(before.get(&socket.inode).copied().unwrap_or_default(), span));
            }
        }
        self
    }
}

impl Interface {
    /// `None` if sidelane is not attached to it.
    fn read(link: &Link, ports: &[Port]) -> Option<Self> {
        let modes: Vec<_> = ports.iter().filter(|port| port.interface == link.index).map(|port| port.mode).collect();
        let program = || Device::read(link).program?.name;
        let is_attached =
            !modes.is_empty() || link.kind != LinkKind::Other && program().as_deref() == Some(OUR_PROGRAM);
        let words = modes.first().map(|mode| match mode {
            Mode::ZeroCopy => ("native", "zero-copy"),
            Mode::Copy => ("native", "copy"),
            Mode::Generic => ("generic", "copy"),
        });
        let (xdp, mode) = words.unzip();
        is_attached.then(|| Self { name: link.name.clone(), xdp, mode, lanes: modes.len() })
    }
}

impl Process {
    fn read(owner: &Owner, links: &[Link], endpoints: &Endpoints) -> Self {
        let socket = |(SocketState { fd, protocol, lane, reason, .. }, counters)| {
            let inode = endpoints::inode(&owner.folder, fd)?;
            let (local, peer) = endpoints.get(inode).unzip();
            let port = lane.and_then(|lane| owner.sheet.port(lane));
            let link = port.and_then(|port| links.iter().find(|link| link.index == port.interface));
            Some(Socket {
                fd,
                protocol: if protocol == Protocol::Tcp { "tcp" } else { "udp" },
                local,
                peer: peer.flatten(),
                accelerated: lane.is_some(),
                interface: link.map(|link| link.name.clone()),
                reason: lane.is_none().then(|| Why::from(reason)),
                counters,
                rates: None,
                inode,
            })
        };
        let mut sockets: Vec<_> = owner.sheet.sockets().filter_map(socket).collect();
        sockets.sort_by_key(|socket| socket.fd);
        Self {
            pid: owner.pid,
            command: owner.command(),
            profile: if owner.sheet.profile() == Profile::Latency { "latency" } else { "auto" },
            obstacle: owner.sheet.obstacle().map(Why::from),
            counters: owner.sheet.totals().counters,
            rates: None,
            sockets,
            inode: owner.inode,
        }
    }
}
