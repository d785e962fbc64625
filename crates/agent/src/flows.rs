//! The flows that are in lanes, and the latches that they use. It does no I/O.

use std::collections::{HashMap, hash_map};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sidelane_control::LaneId;
use sidelane_flow::{Flow, Path};
use sidelane_linux::conntrack;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::repair::Frozen;
use sidelane_linux::routing::{Neighbour, Query};

use crate::checkpoints::State;
use crate::client::ClientId;

/// The most flows of all clients. Those that only send take no place in a steering map, so this is their only limit.
const MOST_FLOWS: usize = 1 << 18;

/// The longest that a conntrack entry goes unchecked. One that was deleted gives the firewall a new say.
const LONGEST_REST: Duration = Duration::from_secs(10);

/// A flow that is in a lane.
pub(crate) struct Promoted {
    pub client: ClientId,
    /// `None` once its interface is detached.
    pub place: Option<Place>,
    pub way: Way,
    pub tracked: Option<Tracked>,
    /// Whether its client has been told to hand it back.
    pub recalled: bool,
    pub kind: Kind,
}

pub(crate) enum Kind {
    Tcp(Frozen, Box<State>),
    Udp {
        inode: u64,
        inbound: bool,
    },
    /// It is one end of a [pair](crate::pairs), and has no place.
    Piped {
        inode: u64,
        /// That of a UDP socket, which stays the same for as long as it has a flow here.
        _latch: Option<Arc<OwnedFd>>,
    },
    /// It is from a reserved port, and only its path is followed.
    Routed,
}

/// A port whose packets go to a lane.
pub(crate) struct Reservation {
    pub lane: LaneId,
    pub latch: u32,
    /// Keeps the kernel from giving the port to anyone else.
    pub _socket: Foreign,
}

/// Where a flow's packets go.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub lane: LaneId,
    pub latch: u32,
}

/// How a flow's packets leave, and the question that this was the answer to.
#[derive(Clone, Copy)]
pub(crate) struct Way {
    pub query: Query,
    pub cast: Cast,
    pub neighbour: Neighbour,
    pub path: Path,
    /// The id of its socket's cgroup, if that is known.
    pub cgroup: Option<u64>,
}

/// Whether a flow goes to a group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cast {
    Unicast,
    /// Its datagrams go to a group, by this interface unless that is zero.
    Published {
        interface: u32,
        loops: bool,
    },
}

/// A conntrack entry, and when to renew it.
#[derive(Clone, Copy)]
pub(crate) struct Tracked {
    pub entry: conntrack::Entry,
    pub due: Instant,
}

impl Tracked {
    pub fn found(entry: conntrack::Entry) -> Self {
        Self { entry, due: Instant::now() + (entry.remaining / 2).min(LONGEST_REST) }
    }

    pub fn renewed(&mut self, now: Instant) {
        self.due = now + (self.entry.lifetime / 2).min(LONGEST_REST);
    }
}

#[derive(Default)]
pub(crate) struct Flows {
    table: HashMap<Flow, Promoted>,
    /// The latches of UDP flows, by interface and number.
    latches: HashMap<(u32, u32), SharedLatch>,
}

struct SharedLatch {
    socket: (ClientId, u64),
    flows: usize,
}

impl Flows {
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    pub fn is_full(&self) -> bool {
        self.table.len() >= MOST_FLOWS
    }

    pub fn get(&self, flow: &Flow) -> Option<&Promoted> {
        self.table.get(flow)
    }

    pub fn iter_mut(&mut self) -> hash_map::IterMut<'_, Flow, Promoted> {
        self.table.iter_mut()
    }

    pub fn select(&self, wanted: impl Fn(&Promoted) -> bool) -> Vec<Flow> {
        self.select_some(usize::MAX, wanted)
    }

    pub fn select_some(&self, most: usize, wanted: impl Fn(&Promoted) -> bool) -> Vec<Flow> {
        self.table.iter().filter(|(_, promoted)| wanted(promoted)).map(|(flow, _)| *flow).take(most).collect()
    }

    /// Whether flows of this client's UDP socket use the latch.
    pub fn has_latch(&self, interface: u32, latch: u32, socket: (ClientId, u64)) -> bool {
        self.latches.get(&(interface, latch)).is_some_and(|shared| shared.socket == socket)
    }

    /// Returns what it replaces, which must be [released](Flows::release).
    pub fn insert(&mut self, flow: Flow, promoted: Promoted) -> Option<Promoted> {
        if let (Kind::Udp { inode, .. }, Some(place)) = (&promoted.kind, promoted.place) {
            self.occupy(place, (promoted.client, *inode));
        }
        self.table.insert(flow, promoted)
    }

    /// Notes one more use of a UDP socket's latch, until it is [released](Flows::release).
    pub fn occupy(&mut self, place: Place, socket: (ClientId, u64)) {
        self.latches.entry((place.lane.interface, place.latch)).or_insert(SharedLatch { socket, flows: 0 }).flows += 1;
    }

    /// Takes out a flow of this client. Its place must be [released](Flows::release).
    pub fn remove(&mut self, flow: &Flow, client: ClientId) -> Option<Promoted> {
        self.get(flow).filter(|promoted| promoted.client == client)?;
        self.table.remove(flow)
    }

    /// Notes that a flow has left its place. Returns whether it was its latch's last.
    pub fn release(&mut self, place: Place) -> bool {
        let hash_map::Entry::Occupied(mut shared) = self.latches.entry((place.lane.interface, place.latch)) else {
            return true;
        };
        shared.get_mut().flows -= 1;
        shared.get().flows == 0 && shared.remove().flows == 0
    }

    /// Forgets every place on an interface, whose lanes and latches have gone with it.
    pub fn displace(&mut self, interface: u32) {
        self.latches.retain(|(index, _), _| *index != interface);
        for promoted in self.table.values_mut() {
            promoted.place.take_if(|place| place.lane.interface == interface);
        }
    }
}
