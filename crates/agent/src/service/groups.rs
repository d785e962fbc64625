//! Lets a group's datagrams use a lane for as long as no other socket of this host would miss them.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use sidelane_control::{LaneId, Reply};
use sidelane_flow::{Flow, Reason};
use sidelane_linux::foreign::Foreign;
use sidelane_linux::multicast::{Publication, Subscription};
use sidelane_linux::subscribers::Census;

use super::Service;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Way};

/// How often the host's sockets are listed. A new subscriber misses datagrams for this long at most.
const CENSUS: Duration = Duration::from_millis(25);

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

    /// Refuses a flow that another socket would miss, and keeps an eye on one that another might.
    pub(super) fn check_group(&mut self, flow: &Flow, way: &Way, inode: u64) -> Result<(), Refused> {
        let Some(group) = contested(flow, way) else { return Ok(()) };
        if is_shared(&self.host.subscribers.census(&HashSet::from([group.port()]))?, group, way, inode) {
            return Err(Reason::SharedGroup.into());
        }
        self.chores.census.get_or_insert_with(|| Instant::now() + CENSUS);
        Ok(())
    }

    /// Recalls the flows that another socket has begun to miss.
    pub(super) fn check_groups(&mut self) {
        let flows = self.flows.iter_mut().filter(|(_, promoted)| !promoted.recalled);
        let ports: HashSet<_> = flows.filter_map(|(flow, at)| Some(contested(flow, &at.way)?.port())).collect();
        let census = self.host.subscribers.census(&ports);
        self.recall(|_, flow, promoted| {
            let (group, Kind::Udp { inode, .. }) = (contested(flow, &promoted.way)?, &promoted.kind) else {
                return None;
            };
            let is_alone = census.as_ref().is_ok_and(|census| !is_shared(census, group, &promoted.way, *inode));
            (!is_alone).then_some(Reason::SharedGroup)
        });
        self.chores.census = (!ports.is_empty()).then(|| Instant::now() + CENSUS);
    }
}

/// The group and port at which this host's sockets would get the flow's datagrams from the kernel.
fn contested(flow: &Flow, way: &Way) -> Option<SocketAddr> {
    match way.cast {
        Cast::Subscribed { .. } => Some(flow.local()),
        Cast::Published { loops: true, .. } => Some(flow.remote()),
        Cast::Published { loops: false, .. } | Cast::Unicast => None,
    }
}

/// A sender is owed its own looped-back copy like any other subscriber.
fn is_shared(census: &Census, group: SocketAddr, way: &Way, inode: u64) -> bool {
    census.has_receiver(group, way.path.interface, matches!(way.cast, Cast::Subscribed { .. }).then_some(inode))
}
