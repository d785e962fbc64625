//! Opens and closes lanes, and finds the one for a flow.

use std::os::fd::{AsFd, OwnedFd};

use sidelane_control::{Channel, LaneId, Reply};
use sidelane_flow::{Flow, Mode, Reason};
use sidelane_linux::foreign::Foreign;
use sidelane_linux::routing::{Link, Query};
use sidelane_ring::Grant;

use super::Service;
use crate::checkpoints::Checkpoints;
use crate::client::{ClientId, is_unix_stream};
use crate::error::Refused;
use crate::flows::{Cast, Tracked, Way};
use crate::modes::Wish;
use crate::process::has_room_for;

/// A flow that may be promoted.
pub(super) struct Clearance {
    /// With its local address filled in.
    pub flow: Flow,
    pub way: Way,
    pub tracked: Option<Tracked>,
    /// `None` if the client offered no lane on the flow's interface.
    pub lane: Option<LaneId>,
}

impl Service {
    /// Checks all that a flow needs of the host, and begins to attach its interface if that is the first.
    pub(super) fn clear(
        &mut self,
        id: ClientId,
        query: Query,
        cast: Cast,
        udp_inode: Option<u64>,
        offered: &[LaneId],
    ) -> Result<Clearance, Refused> {
        self.check_capacity()?;
        let (route, path) = self.host.way(&query, cast)?;
        let link = self.link_for(id, path.interface)?;
        let tracked = self.track(&route.flow)?;
        self.interfaces.demand(&link, self.wish(Some(id), &link))?;
        // Only now can the agent's own programs on the interface be told from others'.
        let cgroup = self.host.policy.cgroup_of(&route.flow, udp_inode);
        let way = Way { query, cast, neighbour: route.neighbour, path, cgroup };
        self.oversight.check(&mut self.host, &route.flow, &way, tracked)?;
        // A lane that went with its interface is no fault of the client's, which may not have heard yet.
        let is_open = |lane: &&LaneId| lane.interface == path.interface && self.clients[id].lanes.contains(lane);
        Ok(Clearance { flow: route.flow, way, tracked, lane: offered.iter().find(is_open).copied() })
    }

    /// Checks that it takes one more flow.
    pub(super) fn check_capacity(&self) -> Result<(), Refused> {
        if self.stopping {
            return Err(Reason::AgentGone.into());
        }
        if self.flows.is_full() { Err(Reason::TooManyFlows.into()) } else { Ok(()) }
    }

    /// A flow's conntrack entry, once what is known of the policy is up to date.
    pub(super) fn track(&mut self, flow: &Flow) -> Result<Option<Tracked>, Refused> {
        if !self.has_flows() {
            self.oversight.poll(&mut self.host, 0);
        }
        self.note_policy_change();
        Ok(self.host.conntrack.find(flow)?.map(Tracked::found))
    }

    pub(super) fn link_for(&mut self, id: ClientId, index: u32) -> Result<Link, Refused> {
        let link = self.host.routing.link(index).ok_or(Reason::NoInterface)?.clone();
        self.may_use(id, &link).map(|()| link)
    }

    pub(super) fn may_use(&self, id: ClientId, link: &Link) -> Result<(), Refused> {
        if self.clients[id].may_use(link, &self.named) {
            Ok(())
        } else {
            Err(Refused::new(Reason::InterfaceExcluded, &link.name))
        }
    }

    /// What has been asked for a link. The agent's own word goes before its client's.
    pub(super) fn wish(&self, client: Option<ClientId>, link: &Link) -> Wish {
        match client.map(|id| &self.clients[id]).filter(|_| !self.named.contains(&link.name)) {
            Some(client) => Wish {
                mode: self.mode.or(client.mode.filter(|mode| Mode::ALL.contains(mode))),
                is_named: client.interfaces.contains(&link.name),
            },
            None => Wish { mode: self.mode, is_named: true },
        }
    }

    pub(super) fn open_lane(&mut self, id: ClientId, index: u32, granted: &mut Vec<OwnedFd>) -> Result<Reply, Refused> {
        if self.stopping {
            return Err(Reason::AgentGone.into());
        }
        self.link_for(id, index)?;
        let interface = self.interfaces.ready(index)?;
        let group_ring = self.driver.ring()?;
        // A process's threads can share a lane, but a process without one is not accelerated.
        if interface.is_short_of_lanes() && self.clients[id].lanes.iter().any(|lane| lane.interface == index) {
            return Err(Reason::TooManyLanes.into());
        }
        let checkpoints = Checkpoints::create()?;
        let file = rustix::io::fcntl_dupfd_cloexec(checkpoints.as_fd(), 0)?;
        let standby = self.standby.entrance(Some(&checkpoints))?;
        let (grant, mut fds) = interface.open_lane()?;
        fds.extend([group_ring, file, standby]);
        if !fds.iter().all(has_room_for) {
            interface.close_lane(grant.lane);
            return Err(Reason::NoDescriptors.into());
        }
        let (client, lane) = (&mut self.clients[id], LaneId { interface: index, number: grant.lane });
        // Some lanes may have gone with their interfaces.
        client.checkpoints.retain(|lane, _| client.lanes.contains(lane));
        client.checkpoints.insert(lane, checkpoints);
        client.lanes.push(lane);
        *granted = fds;
        Ok(Reply::Lane(Grant { is_unguarded: self.standby.is_confined, ..grant }))
    }

    /// As [`Service::open_lane`], with the descriptors sent to `socket`.
    pub(super) fn send_lane(&mut self, id: ClientId, index: u32, socket: Foreign) -> Result<Reply, Refused> {
        if !is_unix_stream(&socket) {
            return Err(Refused::misuse("the descriptor is not a Unix stream socket"));
        }
        let (mut channel, mut fds) = (Channel::new(socket), Vec::new());
        let reply = self.open_lane(id, index, &mut fds)?;
        let sent = channel.send(&(), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        match reply {
            Reply::Lane(grant) if sent.is_err() || channel.backlog() > 0 => {
                self.close_lane(id, LaneId { interface: index, number: grant.lane })?;
                Err(Reason::NoDescriptors.into())
            }
            reply => Ok(reply),
        }
    }

    pub(super) fn close_lane(&mut self, id: ClientId, lane: LaneId) -> Result<Reply, Refused> {
        // One that is not the client's may have gone with its interface.
        let Some(position) = self.clients[id].lanes.iter().position(|own| *own == lane) else { return Ok(Reply::Done) };
        if !self.flows.select(|promoted| promoted.place.is_some_and(|place| place.lane == lane)).is_empty() {
            return Err(Refused::misuse("the lane has flows"));
        }
        self.clients[id].lanes.swap_remove(position);
        self.clients[id].checkpoints.remove(&lane);
        self.release_lanes(|other| other == lane);
        if let Some(interface) = self.interfaces.get(lane.interface) {
            interface.close_lane(lane.number);
        }
        Ok(Reply::Done)
    }
}
