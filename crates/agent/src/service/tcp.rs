//! Moves connections out of their sockets and back.

use std::os::fd::AsFd;

use sidelane_control::{LaneId, Reply};
use sidelane_flow::{Flow, Options, Protocol, Reason, Snapshot};
use sidelane_linux::candidate::Connection;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::repair::{FreezeError, Frozen};

use super::Service;
use super::lanes::Clearance;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Place, Promoted, Tracked, Way};
use crate::process::has_room_for;

impl Service {
    pub(super) fn freeze(&mut self, id: ClientId, socket: Foreign, offered: &[LaneId]) -> Result<Reply, Refused> {
        let connection = Connection::examine(socket.as_fd(), self.host.namespace)?;
        let Clearance { flow, way, tracked, lane } = self.clear(id, connection.query, Cast::Unicast, offered)?;
        if self.flows.get(&flow).is_some() {
            return Err(Reason::InUse.into());
        }
        if !has_room_for(&socket) {
            return Err(Refused::new(Reason::NoDescriptors, "in the agent"));
        }
        let Some(lane) = lane else { return Ok(Reply::NeedLane { interface: way.path.interface }) };
        // A client that has given up on us goes on with the connection in the kernel.
        let client = &self.clients[id];
        if !client.is_waiting() {
            return Err(Reason::AgentGone.into());
        }

        let interface = self.interfaces.ready(lane.interface)?;
        let latch = interface.new_latch(false)?;
        let stamped = connection.options.timestamps.any();
        interface.steer_stamping(&flow, lane.number, latch, stamped).inspect_err(|_| interface.free_latch(latch))?;
        let place = Some(Place { lane, latch });
        match self.host.repair.freeze(socket, &connection, || interface.unmute(&flow), || client.is_waiting()) {
            Ok((frozen, snapshot)) => {
                let kind = Kind::Tcp(frozen, (&snapshot).into());
                self.flows.insert(flow, Promoted { client: id, place, way, tracked, recalled: false, kind });
                self.interfaces.wish_rule(lane.interface, &flow, true);
                Ok(Reply::Frozen { flow, path: way.path, latch, snapshot, options: connection.options })
            }
            Err(FreezeError { cause, lost }) => {
                self.vacate(id, &flow, place);
                if let sidelane_linux::Error::Fault(..) = cause {
                    self.log.say(format_args!("cannot freeze {flow}: {cause}"));
                }
                if let Some(snapshot) = lost {
                    self.resets.begin(way.query, (&*snapshot).into());
                }
                Err(cause.into())
            }
        }
    }

    pub(super) fn thaw(
        &mut self,
        id: ClientId,
        flow: &Flow,
        snapshot: &Snapshot,
        options: &Options,
    ) -> Result<Reply, Refused> {
        let (frozen, place, way) = self.take_frozen(id, flow)?;
        let interface = place.and_then(|place| self.interfaces.get(place.lane.interface));
        let unmute = || interface.map_or((), |interface| interface.unmute(flow));
        let outcome = self.host.repair.thaw(frozen, snapshot, options, unmute, || self.clients[id].is_waiting());
        // Until now the ring has kept the peer's packets, which may acknowledge bytes that were still to be written.
        self.vacate(id, flow, place);
        if let Err(cause) = outcome {
            self.log.say(format_args!("cannot thaw {flow}: {cause}"));
            self.resets.begin(way.query, snapshot.into());
            return Err(cause.into());
        }
        Ok(Reply::Done)
    }

    pub(super) fn abandon(&mut self, id: ClientId, flow: &Flow) -> Result<Reply, Refused> {
        let (frozen, place, _) = self.take_frozen(id, flow)?;
        frozen.abandon();
        self.vacate(id, flow, place);
        Ok(Reply::Done)
    }

    /// Takes a connection out of the table, and readies conntrack for its packets. It is still steered.
    fn take_frozen(&mut self, id: ClientId, flow: &Flow) -> Result<(Frozen, Option<Place>, Way), Refused> {
        let promoted = if flow.protocol() == Protocol::Tcp { self.flows.remove(flow, id) } else { None };
        let Some(Promoted { kind: Kind::Tcp(frozen, _), place, way, tracked, .. }) = promoted else {
            return Err(Refused::misuse("this client has frozen no such connection"));
        };
        self.renew_conntrack(flow, tracked);
        Ok((frozen, place, way))
    }

    pub(super) fn renew_conntrack(&mut self, flow: &Flow, tracked: Option<Tracked>) {
        if let Some(tracked) = tracked {
            // If the entry has gone, the flow meets the firewall as it would have in the kernel.
            self.host.conntrack.refresh(flow, &tracked.entry);
        }
    }
}
