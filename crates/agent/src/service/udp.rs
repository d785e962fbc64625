//! Steers UDP flows, and gives the kernel the packets that a ring caught.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use sidelane_checkpoint::is_disowned;
use sidelane_control::{LaneId, Packet, Reply};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::backlog::Arrived;
use sidelane_linux::candidate::Association;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::{inject, packet};

use super::Service;
use super::lanes::Clearance;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Place, Promoted};
use crate::host::Host;
use crate::interfaces::Interfaces;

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
        let mut association = Association::examine(socket.as_fd(), remote, self.host.namespace)?;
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
        let stake = self.check_group(&flow, &way, inode)?;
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
                if !recalled && cast == Cast::Unicast && self.host.subscribers.receiver_of(&flow) == Some(inode) {
                    self.recall(|_, _, other, _| (*other == flow).then_some(Reason::SharedPort));
                }
                return Err(Reason::SharedPort.into());
            }
        };
        let Some(lane) = lane else { return Ok(Reply::NeedLane { interface: way.path.interface }) };
        if shared_latch.is_some_and(|latch| !self.flows.has_latch(lane.interface, latch, (id, inode))) {
            return Err(Refused::new(Reason::Unsteerable, "the socket has no such latch on this interface"));
        }

        let interface = self.interfaces.ready(lane.interface)?;
        let inbound = was_inbound || receives;
        let mut reply_from = flow.local().ip();
        if let Cast::Subscribed { interface } = cast {
            reply_from = self.host.routing.reply_address(flow.remote().ip(), interface).unwrap_or([0; 4].into());
        }
        let latch = shared_latch.map_or_else(|| interface.new_latch(true), Ok)?;
        let stamped = options.timestamps.any();
        let mut is_receiver = || match self.host.subscribers.receiver_of(&flow) {
            Some(receiver) if receiver == inode => Ok(()),
            _ => Err(Refused::from(Reason::SharedPort)),
        };
        let steered = match inbound {
            false => Ok(()),
            true if shares_port && cast == Cast::Unicast => is_receiver()
                .and_then(|()| Ok(interface.note_owner(&flow, latch)?))
                // Another may have been bound in between.
                .and_then(|()| is_receiver())
                .and_then(|()| Ok(interface.steer_contested(&flow, lane.number, latch, stamped)?)),
            true => interface.steer_stamping(&flow, lane.number, latch, stamped).map_err(Refused::from),
        };
        if let Err(refused) = steered {
            if shared_latch.is_none() {
                interface.free_latch(latch);
            }
            return Err(refused);
        }
        match stake {
            Some(stake) => self.sentinel.watch(flow, stake, interface.diverter()),
            None => self.sentinel.forget(&flow),
        }
        let (place, kind) = (Some(Place { lane, latch }), Kind::Udp { inode, inbound });
        let before = self.flows.insert(flow, Promoted { client: id, place, way, tracked, recalled: false, kind });
        if let Some(place) = before.and_then(|before| before.place)
            && self.flows.release(place)
        {
            interface.free_latch(place.latch);
        }
        Ok(Reply::Steered { flow, path: way.path, latch, inbound, reply_from, options })
    }

    pub(super) fn unsteer(&mut self, id: ClientId, flows: &[Flow]) -> Reply {
        for flow in flows.iter().filter(|flow| flow.protocol() == Protocol::Udp) {
            if let Some(promoted) = self.flows.remove(flow, id) {
                self.vacate(id, flow, promoted.place);
            }
        }
        Reply::Done
    }

    pub(super) fn prepend(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        unread: (u32, Vec<Packet>),
    ) -> Result<Reply, Refused> {
        if !self.has_given_up(id) {
            let socket = (socket.as_fd(), self.host.namespace);
            self.prepender
                .prepend(socket, unread, |datagram| deliver(&mut self.host, &mut self.interfaces, &datagram))?;
        }
        Ok(Reply::Done)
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
            deliver(&mut self.host, &mut self.interfaces, &Arrived { to: flow.local().ip(), interface, packet });
        }
        Reply::Done
    }

    /// A client that has given up waiting has had the standby deliver its packets.
    fn has_given_up(&self, id: ClientId) -> bool {
        self.clients[id].checkpoints.values().any(|file| is_disowned(&**file))
    }
}

/// Gives the kernel a packet, by its own interface if that can be done. The firewall may drop it, as it is entitled to.
fn deliver(host: &mut Host, interfaces: &mut Interfaces, &Arrived { to, interface, ref packet }: &Arrived) {
    let injector = host.repair.injector();
    let is_delivered = match to.is_multicast() {
        true => interfaces.get(interface).is_some() && inject::loop_back(interface, packet, to).is_ok(),
        false => {
            interface != 0
                && host.routing.stays_local(to, interface)
                && injector.deliver_by(interface, packet, to).is_ok()
        }
    };
    if !is_delivered {
        let _ = injector.deliver(packet, to);
    }
}
