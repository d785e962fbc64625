//! Takes flows out of their lanes, and ends the connections that cannot go back to the kernel.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::io::Errno;
use sidelane_flow::{Flow, Mode, Protocol, Reason};
use sidelane_lane::ready;

use crate::lane::{Driver, Engine, Kind, Slot, SlotKey, Tcp};
use crate::os::clock::{self, now};
use crate::os::sys;
use crate::state::lane_set::LaneSet;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::record::Wreck;
use crate::state::socket::Socket;

/// Leaves the application the `unread` bytes of a connection that has ended, and then `error`, if any.
pub(super) fn bury(socket: &Socket, unread: Vec<u8>, error: Option<Errno>, reason: Reason) {
    socket.refuse(reason);
    socket.record.lock().wreck = Wreck { unread: unread.into(), error };
    membership::move_items(socket, LaneSet::EMPTY);
    socket.place.set(Place::Wrecked);
    let readiness = if error.is_some() { ready::BROKEN } else { ready::BROKEN & !ready::ALWAYS };
    socket.publish(readiness, readiness);
}

/// Follows the loss of the agent. Datagrams go to the kernel from now on.
pub(super) fn dismiss_all(engine: &mut Driver) {
    let (keys, watch) = (engine.slots.select(|slot| slot.socket.protocol() == Protocol::Udp), engine.watch.clone());
    // An agent that has only stalled still steers them.
    keys.iter().for_each(|&key| engine.slots[key].kind.udp().close_latch(&watch));
    engine.drain(now());
    for key in keys {
        unsubscribe(engine, key);
        let flows: Vec<_> = engine.slots[key].kind.udp().flows().collect();
        dismiss(engine, key, &flows, Reason::AgentGone);
    }
}

/// Ends the membership of a socket whose latch is closed, if it has one. Its queue then has every copy that was made.
/// Returns the latch.
pub(super) fn unsubscribe(engine: &mut Engine, key: SlotKey) -> Option<u32> {
    // Without the filter, the socket would get some twice.
    let latch = await_copies(engine, key)?;
    unfilter(&engine.slots[key].socket);
    engine.drain(now());
    engine.unsubscribe(key);
    Some(latch)
}

/// Waits for the datagrams of which a member with a closed latch is getting a copy. Returns the latch.
pub(super) fn await_copies(engine: &mut Engine, key: SlotKey) -> Option<u32> {
    /// How long the kernel gets to take a datagram from the ingress program to the socket, if it does.
    const PATIENCE: Duration = Duration::from_millis(20);
    let udp = engine.slots[key].kind.udp();
    let (latch, give_up) = (udp.latch.filter(|_| udp.is_member())?, now() + PATIENCE);
    while engine.watch.copies(latch).is_some_and(|copies| copies.pending.load(SeqCst) != 0) && now() < give_up {
        clock::sleep(Duration::from_micros(20));
    }
    Some(latch)
}

/// Takes off the filter of a member, or of a socket with pipes.
pub(super) fn unfilter(socket: &Socket) {
    sidelane_linux::backlog::unfilter(sys::borrow(socket.fd()));
}

pub(super) fn take_out(engine: &mut Engine, key: SlotKey) -> (Arc<Socket>, Tcp) {
    engine.slots[key].socket.place.set(Place::Switching);
    match engine.remove(key) {
        Slot { socket, kind: Kind::Tcp(tcp), .. } => (socket, *tcp),
        _ => unreachable!("a TCP socket has a TCP slot"),
    }
}

/// Forgets flows that are no longer steered.
pub(crate) fn dismiss(engine: &mut Driver, key: SlotKey, flows: &[Flow], reason: Reason) {
    if engine.mode == Mode::Pipe {
        engine.remove_datagram_pipes(key, flows, now()).then(|| unfilter(&engine.slots[key].socket));
        engine.note_other_pipes();
    }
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
        if let Some(candidate) = record.candidate(&flow.remote()) {
            candidate.refuse(reason);
        }
    }
}
