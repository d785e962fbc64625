//! Takes flows out of their lanes, and ends the connections that cannot go back to the kernel.

use std::sync::Arc;

use rustix::io::Errno;
use sidelane_control::end_without_agent;
use sidelane_flow::{Flow, Path, Protocol, Reason, Snapshot};
use sidelane_lane::ready;
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::{Query, Routing};

use super::probes::Probes;
use crate::lane::{Engine, Kind, Slot, SlotKey, Tcp};
use crate::os::clock::now;
use crate::os::sys;
use crate::state::candidates::Party;
use crate::state::lane_set::LaneSet;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::record::Wreck;
use crate::state::socket::Socket;

/// What is known of a connection that is lost.
pub(crate) struct Remains {
    pub flow: Flow,
    path: Option<Path>,
    /// A segment that the peer will answer and not accept.
    stale: Segment<'static>,
    unread: Vec<u8>,
}

impl Remains {
    /// Takes the unread bytes out of `last`.
    pub(crate) fn new(flow: Flow, path: Path, last: &mut Snapshot) -> Self {
        // With these numbers it is a keep-alive, which a firewall on the way lets through.
        let (sequence, acknowledgement) = (last.snd_una.wrapping_sub(1), last.rcv_nxt);
        let stale = Segment { sequence, acknowledgement, flags: ACK, ..Segment::default() };
        Self { flow, path: Some(path), stale, unread: std::mem::take(&mut last.unread) }
    }

    /// Of a connection whose state went with the agent.
    pub(crate) fn unknown(flow: Flow) -> Self {
        Self { flow, path: path_of(flow), stale: Segment { flags: ACK, ..Segment::default() }, unread: Vec::new() }
    }
}

/// Leaves the application the unread bytes and then `error`. If no agent is left to tell the peer, `probes` do.
pub(super) fn bury(socket: &Socket, remains: Remains, error: Errno, reason: Reason, probes: Option<&mut Probes>) {
    let Remains { flow, path, stale, unread } = remains;
    if let Some(probes) = probes {
        end_without_agent(sys::borrow(socket.fd()), &flow);
        path.inspect(|path| probes.add(flow, *path, stale));
    }
    socket.refuse(reason);
    socket.record.lock().wreck = Wreck { unread: unread.into(), error: Some(error) };
    membership::move_items(socket, LaneSet::EMPTY);
    socket.place.set(Place::Wrecked);
    socket.publish(ready::BROKEN, ready::BROKEN);
}

/// Follows the loss of the agent, without which no connection can go back to the kernel.
pub(super) fn orphan(engine: &mut Engine, probes: &mut Probes) {
    engine.orphaned = true;
    engine.drain(now());
    for key in engine.slots.iter().map(|(key, _)| key).collect::<Vec<_>>() {
        match engine.slots[key].socket.protocol() {
            Protocol::Tcp => {
                let (socket, remains) = reset(engine, key);
                bury(&socket, remains, Errno::CONNRESET, Reason::AgentGone, Some(probes));
            }
            Protocol::Udp => {
                let flows: Vec<_> = engine.slots[key].kind.udp().flows().collect();
                dismiss(engine, key, &flows, Reason::AgentGone);
            }
        }
    }
}

pub(super) fn take_out(engine: &mut Engine, key: SlotKey) -> (Arc<Socket>, Tcp) {
    engine.slots[key].socket.place.set(Place::Switching);
    match engine.remove(key) {
        Slot { socket, kind: Kind::Tcp(tcp), .. } => (socket, *tcp),
        _ => unreachable!("a TCP socket has a TCP slot"),
    }
}

/// Takes a connection out of its lane, with a reset for the peer.
pub(super) fn reset(engine: &mut Engine, key: SlotKey) -> (Arc<Socket>, Remains) {
    let (socket, mut tcp) = take_out(engine, key);
    tcp.connection.reset(&mut engine.wire);
    engine.kick();
    (socket, Remains::new(tcp.flow, tcp.path, &mut tcp.connection.export(now(), &mut engine.wire)))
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

pub(super) fn forget(socket: &Socket, flows: &[Flow], reason: Reason) {
    let mut record = socket.record.lock();
    record.note(reason);
    for flow in flows {
        if let Some(candidate) = record.candidate(&Party::of(flow)) {
            candidate.refuse(reason);
        }
    }
}

fn path_of(flow: Flow) -> Option<Path> {
    let mut routing = Routing::open().ok()?;
    let query = Query { flow, user: rustix::process::geteuid().as_raw(), mark: 0, traffic_class: 0 };
    routing.route(&query).and_then(|route| routing.path(&route)).ok()
}
