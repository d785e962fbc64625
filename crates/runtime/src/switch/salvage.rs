//! Takes flows out of their lanes, and ends the connections that cannot go back to the kernel.

use std::sync::Arc;

use rustix::io::Errno;
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_lane::ready;

use crate::lane::{Engine, Kind, Slot, SlotKey, Tcp};
use crate::os::clock::now;
use crate::state::candidates::Party;
use crate::state::lane_set::LaneSet;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::record::Wreck;
use crate::state::socket::Socket;

/// Leaves the application the `unread` bytes of a connection that has ended, and then `error`.
pub(super) fn bury(socket: &Socket, unread: Vec<u8>, error: Errno, reason: Reason) {
    socket.refuse(reason);
    socket.record.lock().wreck = Wreck { unread: unread.into(), error: Some(error) };
    membership::move_items(socket, LaneSet::EMPTY);
    socket.place.set(Place::Wrecked);
    socket.publish(ready::BROKEN, ready::BROKEN);
}

/// Follows the loss of the agent. Datagrams go to the kernel from now on, and connections wait for a standby.
pub(super) fn orphan(engine: &mut Engine) {
    engine.orphaned = true;
    let (keys, watch) = (engine.slots.select(|slot| slot.socket.protocol() == Protocol::Udp), engine.watch.clone());
    // An agent that has only stalled still steers them.
    keys.iter().for_each(|&key| engine.slots[key].kind.udp().close_latch(&watch));
    engine.drain(now());
    for key in keys {
        let flows: Vec<_> = engine.slots[key].kind.udp().flows().collect();
        dismiss(engine, key, &flows, Reason::AgentGone);
    }
}

pub(super) fn take_out(engine: &mut Engine, key: SlotKey) -> (Arc<Socket>, Tcp) {
    engine.slots[key].socket.place.set(Place::Switching);
    match engine.remove(key) {
        Slot { socket, kind: Kind::Tcp(tcp), .. } => (socket, *tcp),
        _ => unreachable!("a TCP socket has a TCP slot"),
    }
}

/// Forgets flows that are no longer steered.
pub(crate) fn dismiss(engine: &mut Engine, key: SlotKey, flows: &[Flow], reason: Reason) {
    for flow in flows {
        engine.unroute(flow);
        engine.slots[key].kind.udp().dismiss(flow);
    }
    forget(&engine.slots[key].socket, flows, reason);
    engine.ask_kernel(key, now());
}

fn forget(socket: &Socket, flows: &[Flow], reason: Reason) {
    let mut record = socket.record.lock();
    record.note(reason);
    for flow in flows {
        if let Some(candidate) = record.candidate(&Party::of(flow)) {
            candidate.refuse(reason);
        }
    }
}
