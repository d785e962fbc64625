//! Putting a local connection into its pipe, and taking it out.

use std::sync::Arc;

use sidelane_control::{Refusal, Reply, Request};
use sidelane_flow::Reason;
use sidelane_lane::ready;

use super::grants::{self, Sponsor};
use super::link::Link;
use super::parting::part_alone;
use super::salvage::bury;
use crate::lane::{Driver, End, Piped, SlotKey};
use crate::os::clock::now;
use crate::state::membership::{self, settle_in_kernel};
use crate::state::place::Place;
use crate::state::socket::Socket;

/// Promotes a local connection that has been claimed, if its other end asks too.
pub(super) fn join(link: &mut Link, socket: &Arc<Socket>, sponsor: Sponsor) -> Result<(), Refusal> {
    grants::with_pipe(link, socket, sponsor, &Request::Pipe, |link, reply, (pipe, bell), _| {
        let Reply::Piped { flow, is_second, syn, options } = reply else { return Err(Reason::Fault.into()) };
        membership::leave_kernel_sets(socket)?;
        socket.read_habits();
        socket.habits.set_timestamps(options.timestamps);
        let (mut engine, now) = (grants::lane_for_pipes(link, sponsor.shard)?, now());
        let piped = Piped::new(socket.clone(), (End::new(pipe, is_second), bell), (flow, syn, &options), now);
        let key = engine.insert_piped(socket.clone(), piped, now).map_err(|_| Reason::NoMemory)?;
        engine.note_other_pipes();
        socket.place.set(Place::Lane(engine.lane().index, key));
        membership::move_items(socket, engine.lane().set());
        engine.pipes.get(key).map(Piped::ask_kernel);
        engine.look_at_pipe(key, ready::IN);
        engine.lane().note_driven(now);
        drop(engine);
        link.count_pipes(1, false);
        Ok(())
    })
}

/// Hands back the connection at `key`.
pub(super) fn leave(link: &mut Link, mut engine: Driver, key: SlotKey) {
    let socket = engine.slots[key].socket.clone();
    socket.place.set(Place::Switching);
    let piped = engine.remove_piped(key);
    engine.note_other_pipes();
    drop(engine);
    let is_parted = !piped.is_orphan && link.call(&Request::LeavePipe(piped.flow), &[]).is_ok();
    let outcome = if is_parted { Ok(()) } else { part_alone(link, &piped) };
    link.count_pipes(-1, !is_parted);
    if let Err((unread, error)) = outcome {
        return bury(&socket, unread, error, Reason::AgentGone);
    }
    let mut record = socket.record.lock();
    // The kernel counts what was unread as it carries that.
    let sent = piped.end.outgoing().tail().min(piped.head);
    (record.counts, record.piped) = (None, [record.piped[0] + sent, record.piped[1] + piped.tail]);
    drop(record);
    settle_in_kernel(&socket);
}
