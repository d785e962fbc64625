//! Steers UDP flows, and gives the kernel the packets that a ring caught.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use sidelane_checkpoint::is_disowned;
use sidelane_control::{LaneId, Packet, Reply, Unread};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::backlog::Arrived;
use sidelane_linux::candidate::Association;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::packet;

use super::Service;
use super::lanes::Clearance;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Place, Promoted};
use crate::prepend::Courier;

impl Service {
    pub(super) fn steer(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        remote: SocketAddr,
        inbound: bool,
        shared_latch: Option<u32>,
        offered: &[LaneId],
    ) -> Result<Reply, Refused> {
        let mut association = Association::examine(self.bound(socket)?, remote)?;
        association.receives &= inbound;
        self.take_on(id, association, Cast::Unicast, shared_latch, offered)
    }

    /// Notes a UDP flow, and steers it if the socket receives it.
    pub(super) fn take_on(
        &mut self,
        id: ClientId,
        Association { query, options, inode, receives, shares_port }: Association,
        cast: Cast,
        shared_latch: Option<u32>,
        offered: &[LaneId],
    ) -> Result<Reply, Refused> {
        let Clearance { flow, way, tracked, lane } = self.clear(id, query, cast, Some(inode), offered)?;
        let guard = match cast {
            Cast::Published { loops: true, .. } => self.guard(flow.remote().ip(), way.path.interface, lane)?,
            _ => None,
        };
        let was_inbound = match self.flows.get(&flow) {
            None => false,
            Some(&Promoted { client, kind: Kind::Udp { inode: known, inbound }, place, .. })
                if (client, known) == (id, inode) =>
            {
                if place.is_some_and(|place| place.lane.interface != way.path.interface) {
                    return Err(Reason::PathChanged.into());
                }
                inbound
            }
            Some(&Promoted { kind: Kind::Udp { inode: known, .. }, .. }) if known == inode => {
                return Err(Reason::InUse.into());
            }
            Some(&Promoted { recalled, .. }) => {
                if !recalled
                    && cast == Cast::Unicast
                    && self.host.subscribers.receiver_of(&flow, way.path.interface) == Some(inode)
                {
                    self.recall(|_, _, other, _| (*other == flow).then_some(Reason::SharedPort));
                }
                return Err(Reason::SharedPort.into());
            }
        };
        let Some(lane) = lane else { return Ok(Reply::NeedLane { interface: way.path.interface }) };
        self.check_latch(lane, shared_latch, (id, inode))?;
        let interface = self.interfaces.ready(lane.interface)?;
        let inbound = was_inbound || receives;
        let latch = shared_latch.map_or_else(|| interface.new_latch(true), Ok)?;
        let stamps = options.timestamps;
        let mut is_receiver = || match self.host.subscribers.receiver_of(&flow, lane.interface) {
            Some(receiver) if receiver == inode => Ok(()),
            _ => Err(Refused::from(Reason::SharedPort)),
        };
        let steered = match inbound {
            false => Ok(()),
            true if shares_port && cast == Cast::Unicast => is_receiver()
                .and_then(|()| Ok(interface.note_owner(&flow, latch)?))
                // Another may have been bound in between.
                .and_then(|()| is_receiver())
                .and_then(|()| Ok(interface.steer_contested(&flow, lane.number, latch, stamps)?)),
            true => interface.steer_stamping(&flow, lane.number, latch, stamps).map_err(Refused::from),
        };
        if let Err(refused) = steered {
            if shared_latch.is_none() {
                interface.free_latch(latch);
            }
            return Err(refused);
        }
        inbound.then(|| self.prepender.prepare());
        let (place, kind) = (Some(Place { lane, latch }), Kind::Udp { inode, inbound });
        let before = self.flows.insert(flow, Promoted { client: id, place, way, tracked, recalled: false, kind });
        before.and_then(|before| before.place).into_iter().for_each(|place| self.leave_place(place));
        Ok(Reply::Steered { flow, path: way.path, latch, inbound, guard, options })
    }

    pub(super) fn check_latch(&self, lane: LaneId, latch: Option<u32>, socket: (ClientId, u64)) -> Result<(), Refused> {
        match latch.is_none_or(|latch| self.flows.has_latch(lane.interface, latch, socket)) {
            true => Ok(()),
            false => Err(Refused::new(Reason::Unsteerable, "the socket has no such latch on this interface")),
        }
    }

    pub(super) fn unsteer(&mut self, id: ClientId, flows: &[Flow]) -> Reply {
        for flow in flows.iter().filter(|flow| flow.protocol() == Protocol::Udp) {
            self.leave_pipe(id, flow);
            if let Some(promoted) = self.flows.remove(flow, id) {
                self.vacate(id, flow, promoted.place);
            }
        }
        Reply::Done
    }

    pub(super) fn prepend(&mut self, id: ClientId, socket: &Foreign, unread: Unread) -> Result<Reply, Refused> {
        if self.has_given_up(id) {
            return Ok(Reply::Held(0));
        }
        let courier = Courier { injector: self.host.repair.injector(), routing: &mut self.host.routing };
        self.prepender
            .prepend((socket.as_fd(), self.host.namespace), unread, courier, self.driver.get())
            .map(Reply::Held)
    }

    pub(super) fn reinject(&mut self, id: ClientId, packets: Vec<Packet>) -> Reply {
        if !packets.is_empty() && self.has_given_up(id) {
            return Reply::Done;
        }
        for mut packet in packets.into_iter().map(Packet::into_vec) {
            let Some(flow) = packet::prepare(&mut packet) else { continue };
            let promoted = self.flows.get(&flow).filter(|promoted| promoted.client == id);
            let interface = promoted.map(|promoted| promoted.way.path.interface);
            let Some(interface) = interface.or_else(|| self.clients[id].former_flows.interface(&flow)) else {
                continue;
            };
            // Only a datagram tells its reader where it arrived.
            let interface = if flow.protocol() == Protocol::Udp { interface } else { 0 };
            Courier { injector: self.host.repair.injector(), routing: &mut self.host.routing }.deliver(&Arrived {
                to: flow.local().ip(),
                interface,
                time: None,
                packet,
            });
        }
        Reply::Done
    }

    /// A client that has given up waiting has had the standby deliver its packets.
    fn has_given_up(&self, id: ClientId) -> bool {
        let client = &self.clients[id];
        // One that has only pipes has no file to say so in.
        client.checkpoints.values().any(|file| is_disowned(&**file))
            || (client.checkpoints.is_empty() && !client.is_waiting())
    }
}
