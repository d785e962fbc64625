//! Moves connections out of their sockets and back.

use std::os::fd::AsFd;

use sidelane_control::{LaneId, Reply};
use sidelane_flow::{Flow, Options, Reason, Snapshot};
use sidelane_linux::candidate::Connection;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::inject;
use sidelane_linux::repair::{FreezeError, Frozen};
use sidelane_linux::routing::Query;

use super::Service;
use super::lanes::Clearance;
use crate::checkpoints::State;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Place, Promoted};
use crate::process::has_room_for;

/// A connection that is out of the table, and still steered.
pub(super) struct Taken {
    flow: Flow,
    frozen: Frozen,
    state: Box<State>,
    place: Option<Place>,
    query: Query,
}

impl Service {
    pub(super) fn freeze(&mut self, id: ClientId, socket: Foreign, offered: &[LaneId]) -> Result<Reply, Refused> {
        let connection = Connection::examine(socket.as_fd(), self.host.namespace)?;
        let Clearance { flow, way, tracked, lane } = self.clear(id, connection.query, Cast::Unicast, None, offered)?;
        if self.flows.get(&flow).is_some() {
            return Err(Reason::InUse.into());
        }
        if !has_room_for(&socket) {
            return Err(Refused::new(Reason::NoDescriptors, "in the agent"));
        }
        let Some(lane) = lane else { return Ok(Reply::NeedLane { interface: way.path.interface }) };
        let client = &mut self.clients[id];
        let record = client.checkpoints.get(&lane).and_then(|file| file.reserve()).ok_or(Reason::TooManyFlows)?;

        let interface = self.interfaces.ready(lane.interface)?;
        let latch = interface.new_latch(false)?;
        let stamps = connection.options.timestamps;
        interface.steer_stamping(&flow, lane.number, latch, stamps).inspect_err(|_| interface.free_latch(latch))?;
        let place = Some(Place { lane, latch });
        let (ticket, options, path) = (record.ticket, connection.options, way.path);
        let announce = |socket, snapshot: &Snapshot| {
            client.reply_at_once(&Reply::Frozen {
                flow,
                path,
                latch,
                ticket,
                socket,
                snapshot: snapshot.clone(),
                options,
            })
        };
        match self.host.repair.freeze(socket, &connection, || interface.unmute(&flow), announce) {
            Ok((frozen, snapshot)) => {
                let state = Box::new(State::new(record, snapshot, options));
                state.bequeath(lane.interface, frozen.saved());
                let kind = Kind::Tcp(frozen, state);
                self.flows.insert(flow, Promoted { client: id, place, way, tracked, recalled: false, kind });
                self.interfaces.wish_rule(lane.interface, &flow, true);
                Ok(Reply::Done)
            }
            Err(FreezeError { cause, lost }) => {
                self.vacate(id, &flow, place);
                if let sidelane_linux::Error::Fault(..) = cause {
                    self.log.say(format_args!("cannot freeze {flow}: {cause}"));
                }
                if let Some(snapshot) = lost {
                    reset_peer(&way.query, snapshot.expected());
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
        let Taken { frozen, state, place, query, .. } = self.take_frozen(id, flow)?;
        let interface = place.and_then(|place| self.interfaces.get(place.lane.interface));
        let unmute = || interface.map_or((), |interface| interface.unmute(flow));
        let outcome = self.host.repair.thaw(frozen, snapshot, options, unmute);
        state.revoke();
        // Until now the ring has kept the peer's packets, which may acknowledge bytes that were still to be written.
        self.vacate(id, flow, place);
        Ok(outcome.map(|()| Reply::Done).inspect_err(|cause| self.after_failed_thaw(&query, snapshot, cause))?)
    }

    pub(super) fn abandon(&mut self, id: ClientId, flow: &Flow) -> Result<Reply, Refused> {
        let Taken { frozen, state, place, .. } = self.take_frozen(id, flow)?;
        frozen.abandon();
        state.revoke();
        self.vacate(id, flow, place);
        Ok(Reply::Done)
    }

    /// Thaws up to `most` connections of a client that has hung up, and returns how many.
    ///
    /// Unless another process holds a socket, the agent's close is its last, and the kernel ends the connection as it
    /// would have at the client's death.
    pub(super) fn finish_connections(&mut self, id: ClientId, most: usize) -> usize {
        let flows =
            self.flows.select_some(most, |promoted| promoted.client == id && matches!(promoted.kind, Kind::Tcp(..)));
        for flow in &flows {
            let Ok(connection) = self.take_frozen(id, flow) else { continue };
            if connection.state.is_disowned() {
                self.leave_frozen(id, connection);
                continue;
            }
            let Some((snapshot, options)) = connection.state.restore() else {
                self.reset(id, connection);
                continue;
            };
            let Taken { frozen, state, place, query, .. } = connection;
            // Nobody will pass on what the ring catches, so the steering ends before the kernel first sends.
            let interface = place.and_then(|place| self.interfaces.get(place.lane.interface));
            let unsteer = || interface.map_or((), |interface| interface.unsteer(flow));
            let outcome = self.host.repair.thaw(frozen, &snapshot, &options, unsteer);
            state.revoke();
            self.vacate(id, flow, place);
            if let Err(cause) = outcome {
                self.after_failed_thaw(&query, &snapshot, &cause);
            }
        }
        flows.len()
    }

    /// Lets go of a connection whose client lives on.
    pub(super) fn leave_frozen(&mut self, id: ClientId, Taken { flow, place, .. }: Taken) {
        self.vacate(id, &flow, place);
    }

    /// Ends a connection at both ends.
    fn reset(&mut self, id: ClientId, Taken { flow, frozen, state, place, query }: Taken) {
        frozen.abort();
        state.revoke();
        self.vacate(id, &flow, place);
        reset_peer(&query, state.expected());
    }

    fn after_failed_thaw(&self, query: &Query, snapshot: &Snapshot, cause: &sidelane_linux::Error) {
        self.log.say(format_args!("cannot thaw {}: {cause}", query.flow));
        reset_peer(query, snapshot.expected());
    }

    /// Frees the agent's copies of the bytes that clients have taken over.
    pub(super) fn shed_snapshots(&mut self) {
        for (_, promoted) in self.flows.iter_mut() {
            if let Kind::Tcp(_, state) = &mut promoted.kind {
                state.shed();
            }
        }
    }

    /// Takes a connection out of the table, and readies conntrack for its packets.
    pub(super) fn take_frozen(&mut self, id: ClientId, flow: &Flow) -> Result<Taken, Refused> {
        let is_frozen = self.flows.get(flow).is_some_and(|promoted| matches!(promoted.kind, Kind::Tcp(..)));
        let promoted = if is_frozen { self.flows.remove(flow, id) } else { None };
        let Some(Promoted { kind: Kind::Tcp(frozen, state), place, way, tracked, .. }) = promoted else {
            return Err(Refused::misuse("this client has frozen no such connection"));
        };
        if let Some(tracked) = tracked {
            // If the entry has gone, the flow meets the firewall as it would have in the kernel.
            self.host.conntrack.refresh(flow, &tracked.entry);
        }
        Ok(Taken { flow: *flow, frozen, state, place, query: way.query })
    }
}

/// The flow must be unsteered, and its socket disconnected.
fn reset_peer(query: &Query, expected: [u32; 2]) {
    // A peer that cannot be reached now is reset when it next sends.
    let _ = inject::reset(query, expected);
}
