//! Lets a group's datagrams use a lane for as long as no other socket of this host would miss them.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use sidelane_control::{LaneId, Reply};
use sidelane_flow::{Flow, Reason};
use sidelane_linux::foreign::Foreign;
use sidelane_linux::multicast::{Publication, Subscription};

use super::Service;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Way};
use crate::sentinel::Stake;

impl Service {
    pub(super) fn subscribe(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        source: SocketAddr,
        group: IpAddr,
        latch: Option<u32>,
        offered: &[LaneId],
    ) -> Result<Reply, Refused> {
        let Subscription { association, interface } =
            Subscription::examine(socket.as_fd(), source, group, self.host.namespace, &mut self.host.routing)?;
        self.take_on(id, association, Cast::Subscribed { interface }, latch, offered)
    }

    pub(super) fn publish(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        group: SocketAddr,
        index: Option<u32>,
        latch: Option<u32>,
        offered: &[LaneId],
    ) -> Result<Reply, Refused> {
        let Publication { association, interface, loops } =
            Publication::examine(socket.as_fd(), group, index, self.host.namespace, &mut self.host.routing)?;
        self.take_on(id, association, Cast::Published { interface, loops }, latch, offered)
    }

    /// Refuses a flow that another socket would miss. For one that another might, it gives what to watch.
    pub(super) fn check_group(&mut self, flow: &Flow, way: &Way, inode: u64) -> Result<Option<Stake>, Refused> {
        let (group, member) = match way.cast {
            Cast::Subscribed { .. } => (flow.local(), Some(inode)),
            Cast::Published { loops: true, .. } => (flow.remote(), None),
            Cast::Published { loops: false, .. } | Cast::Unicast => return Ok(None),
        };
        let stake = Stake { group, interface: way.path.interface, member };
        if stake.is_shared(&self.host.subscribers.census(&HashSet::from([group.port()]))?) {
            return Err(Reason::SharedGroup.into());
        }
        self.sentinel.start().map_err(|error| Refused::new(Reason::NoMemory, error))?;
        Ok(Some(stake))
    }

    pub(super) fn recall_shared(&mut self, flows: Vec<Flow>) {
        let flows: HashSet<_> = flows.into_iter().collect();
        self.recall(|_, _, flow, _| flows.contains(flow).then_some(Reason::SharedGroup));
    }
}
