//! Steering the flows of a UDP socket, and ending that.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Errno;
use sidelane_control::{LaneId, Placed, Refusal, Reply, Request};
use sidelane_flow::{Flow, Options, Path, Reason};
use sidelane_stack::Datagrams;

use super::grants::{self, Sponsor};
use super::link::Link;
use super::salvage::{self, dismiss};
use crate::lane::{Driver, Engine, Kind, Peer, SlotKey, Udp};
use crate::os::clock::now;
use crate::os::sys;
use crate::state::candidates::Ways;
use crate::state::membership::{self, settle_in_kernel};
use crate::state::place::Place;
use crate::state::socket::Socket;

/// The most steered flows of one socket. The others are served by the kernel.
const PEERS: usize = 4096;

/// Whether the process, or one that forked it, has given a port's sockets a program that chooses among them. The kernel
/// shows neither the program nor its choice.
pub(crate) static HAS_PORT_PROGRAM: AtomicBool = AtomicBool::new(false);

/// Steers the flow with `remote`, for a socket that is in a lane or has been claimed.
pub(crate) fn steer(
    link: &mut Link,
    socket: &Arc<Socket>,
    remote: SocketAddr,
    sponsor: Sponsor,
) -> Result<(), Refusal> {
    let (mut ways, local) = carried_ways(socket, remote)?;
    let is_unicast = !remote.ip().is_multicast();
    let is_wildcard =
        is_unicast && socket.local_address().is_none_or(|local| local.ip().to_canonical().is_unspecified());
    // The kernel may have delivered the peer's datagrams at another address than the one that would be steered.
    ways.inbound &= !is_wildcard || local.is_some();
    let fd = sys::borrow(socket.fd());
    if HAS_PORT_PROGRAM.load(SeqCst) && rustix::net::sockopt::socket_reuseport(fd) != Ok(false) {
        return Err(Refusal { reason: Reason::UnusualOption, detail: "a SO_REUSEPORT program".into() });
    }
    let (is_to_group, interface) = (remote.ip().is_multicast(), socket.record.lock().group_interface);
    if let Place::Lane(lane, key) = socket.place.get()
        && let Some(mut engine) = link.lanes.all[lane].lock()
        && let peers = &engine.slots[key].kind.udp().peers
        && peers.len() >= PEERS
        && !peers.contains_key(&remote)
    {
        return Err(Reason::TooManyFlows.into());
    }
    let request = |latch, lanes| match is_to_group {
        true => Request::Publish { group: remote, interface, latch, lanes },
        false => Request::Steer { remote, inbound: ways.inbound, latch, lanes },
    };
    if matches!(socket.place.get(), Place::Switching) {
        membership::leave_kernel_sets(socket)?;
        socket.read_habits();
    }
    let (reply, mut engine, key) = ask_for(link, socket, sponsor, request)?;
    // A socket is in one lane, so its peers on other interfaces stay with the kernel.
    let Reply::Steered { flow, path, latch, inbound, guard, options } = reply else {
        // One without flows is about to leave its lane, and is then free to enter another.
        let is_leaving = key.is_some_and(|key| !engine.slots[key].kind.udp().is_steered());
        return Err(if is_leaving { Reason::PathChanged } else { Reason::SeveralInterfaces }.into());
    };
    engine.wire.address = path.source;
    let now = now();
    let Ok(key) = take_in(&mut engine, socket, key, &options) else {
        drop(engine);
        link.call(&Request::Unsteer(vec![flow]), &[])?;
        return Err(Reason::NoDescriptors.into());
    };
    let udp = engine.slots[key].kind.udp();
    udp.set_latch(latch);
    let path = narrowed(socket, &flow, path);
    let headers = ways.outbound.then(|| Datagrams::new(flow, &path, &options));
    let hop_limit = is_to_group.then_some(options.hop_limit);
    let is_unconfirmed = is_wildcard && !ways.inbound;
    udp.admit(Peer { flow, path, headers, inbound, is_unconfirmed, hop_limit, guard, last_used: now });
    if let Some(candidate) = socket.record.lock().candidate(&remote) {
        candidate.steered = ways;
        if is_wildcard {
            (candidate.local, candidate.carried.inbound) = (Some(flow.local().ip()), ways.inbound);
        }
    }
    engine.route(flow, key, now);
    settle_in(&mut engine, socket, key);
    Ok(())
}

/// The ways in which the kernel has carried the flow with `remote`, and its [local address](crate::state::candidates::Candidate::local).
pub(super) fn carried_ways(socket: &Socket, remote: SocketAddr) -> Result<(Ways, Option<IpAddr>), Reason> {
    let candidate = socket.record.lock().candidate(&remote).map(|candidate| (candidate.carried, candidate.local));
    candidate.filter(|(ways, _)| *ways != Ways::default()).ok_or(Reason::Quiet)
}

/// A flow's path, with the socket's own MTU if that is lower.
pub(super) fn narrowed(socket: &Socket, flow: &Flow, path: Path) -> Path {
    let limit = socket.habits.ipv6_mtu().filter(|_| flow.remote().is_ipv6());
    Path { mtu: path.mtu.min(limit.unwrap_or(u16::MAX)), ..path }
}

/// Makes a `request` that carries a socket, which is in a lane or has been claimed, with its latch and the lanes that it
/// may have. Returns the answer and its lane, with its slot if it has one.
pub(super) fn ask_for(
    link: &mut Link,
    socket: &Arc<Socket>,
    sponsor: Sponsor,
    request: impl Fn(Option<u32>, Vec<LaneId>) -> Request,
) -> Result<(Reply, Driver, Option<SlotKey>), Refusal> {
    let fd = sys::borrow(socket.fd());
    if let Place::Lane(lane, key) = socket.place.get() {
        let lane = &link.lanes.all[lane];
        let mut engine = lane.lock().filter(|engine| !engine.orphaned).ok_or(Reason::AgentGone)?;
        // The kernel may hold more of what is to be steered, and that comes first.
        hold_latch(&mut engine, key);
        let request = request(engine.slots[key].kind.udp().latch, vec![engine.id]);
        drop(engine);
        let answer = link.call(&request, &[fd]);
        let mut engine = lane.lock().ok_or(Reason::AgentGone)?;
        engine.slots[key].kind.udp().is_steering = false;
        return Ok((answer?, engine, Some(key)));
    }
    let ask = |link: &mut Link, lanes| match link.call(&request(None, lanes), &[fd])? {
        Reply::NeedLane { interface } => Ok(Placed::NeedsLane(interface)),
        reply => Ok(Placed::Done(reply)),
    };
    match grants::offer(link, sponsor, ask)? {
        (
            reply @ (Reply::Steered { path: Path { interface, .. }, .. } | Reply::Subscribed { interface, .. }),
            offer,
        ) => Ok((reply, offer.on(link, interface)?, None)),
        _ => Err(Reason::Fault.into()),
    }
}

/// Closes the latch of the socket at `key`, and keeps it so for as long as that [is steering](Udp::is_steering).
pub(super) fn hold_latch(engine: &mut Engine, key: SlotKey) {
    let udp = engine.core.slots[key].kind.udp();
    udp.close_latch(&engine.core.watch);
    udp.is_steering = true;
}

/// Gives a socket that the agent has taken on a slot, unless it has one. It must then be [settled in](settle_in).
pub(super) fn take_in(
    engine: &mut Engine,
    socket: &Arc<Socket>,
    key: Option<SlotKey>,
    options: &Options,
) -> Result<SlotKey, Errno> {
    socket.habits.set_timestamps(options.timestamps);
    key.map_or_else(
        || {
            let mut udp = Box::new(Udp::new(socket, socket.record.lock().connected, options));
            udp.drop_offset = socket.habits.drop_offset();
            engine.insert(socket.clone(), Kind::Udp(udp), now())
        },
        Ok,
    )
}

pub(super) fn settle_in(engine: &mut Driver, socket: &Socket, key: SlotKey) {
    if std::mem::take(&mut engine.slots[key].kind.udp().has_newer_options) {
        engine.reread_options(key);
    }
    socket.place.set(Place::Lane(engine.lane().index, key));
    membership::move_items(socket, engine.lane().set());
    engine.ask_kernel(key, now());
    engine.lane().note_driven(now());
}

/// Leaves the groups of the socket at `key` to the kernel, if it is a member. The socket stays, with all that it was sent.
/// Returns the request that tells the agent. Until then the socket [is steering](Udp::is_steering), as a latch that its peers
/// keep must not open while the agent still has copies made.
fn unsubscribe(engine: &mut Engine, key: SlotKey) -> Option<Request> {
    engine.slots[key].kind.udp().is_member().then(|| hold_latch(engine, key))?;
    salvage::unsubscribe(engine, key).map(|latch| Request::Unsubscribe(engine.id, latch))
}

/// Leaves some flows of the socket at `key` to the kernel. The socket stays, so that its queue is read in order.
pub(crate) fn unsteer(link: &mut Link, engine: Driver, key: SlotKey, flows: Vec<Flow>, reason: Reason) {
    let lane = engine.lane();
    withdraw(link, engine, key, flows, reason);
    grants::return_strays(link, lane.set());
}

/// The same, but for the strays. When it returns, the queue has every datagram of those flows that the rings caught.
fn withdraw(link: &mut Link, mut engine: Driver, key: SlotKey, flows: Vec<Flow>, reason: Reason) {
    if flows.is_empty() {
        return;
    }
    let (lane, watch) = (engine.lane(), engine.watch.clone());
    engine.slots[key].kind.udp().close_latch(&watch);
    // Once the latch has gone, only what is in the queue is known to be older than what the kernel has.
    engine.drain(now());
    let udp = engine.slots[key].kind.udp();
    for flow in &flows {
        udp.peers.entry(flow.remote()).and_modify(|peer| peer.headers = None);
    }
    udp.parting = Some(reason);
    let is_member = udp.is_member();
    // The latch may go with these flows, and become another's.
    let latch = udp.latch.take_if(|_| !is_member && udp.peers.len() <= flows.len());
    if latch.is_some() {
        udp.read_queue_first();
    }
    drop(engine);
    let _ = link.call(&Request::Unsteer(flows.clone()), &[]);
    if let Some(mut engine) = lane.lock() {
        engine.drain(now());
        dismiss(&mut engine, key, &flows, reason);
    }
}

/// Leaves every flow and group of the socket at `key` to the kernel. The socket follows unless its queue has datagrams: those could
/// not be put ahead of what the kernel gets from now on, so it stays until they are read.
pub(crate) fn let_go(link: &mut Link, mut engine: Driver, key: SlotKey, reason: Reason) {
    let lane = engine.lane();
    if let Some(request) = unsubscribe(&mut engine, key) {
        drop(engine);
        let _ = link.call(&request, &[]);
        let Some(again) = lane.lock() else { return };
        engine = again;
        engine.slots[key].kind.udp().is_steering = false;
    }
    let flows = Vec::from_iter(engine.slots[key].kind.udp().flows());
    if !flows.is_empty() {
        unsteer(link, engine, key, flows, reason);
        let Some(again) = lane.lock() else { return };
        engine = again;
    }
    if engine.slots[key].has_unread() {
        engine.slots[key].eviction = None;
    } else {
        release(link, engine, key, reason);
    }
}

/// Hands back the socket at `key` at once, with its unread datagrams.
pub(crate) fn release(link: &mut Link, mut engine: Driver, key: SlotKey, reason: Reason) {
    let (lane, slot) = (engine.lane(), &mut engine.slots[key]);
    slot.socket.place.set(Place::Switching);
    // This keeps out a reader that knows the slot.
    slot.eviction = Some(reason);
    let record = slot.socket.record.lock();
    let has_readers = !record.is_closed() || record.alone_in != link.gate.latest();
    drop(record);
    let flows = slot.kind.udp().flows().collect();
    engine.kick();
    let farewell = unsubscribe(&mut engine, key);
    withdraw(link, engine, key, flows, reason);
    let Some(mut engine) = lane.lock() else { return };
    let (mut slot, interface) = (engine.remove(key), engine.id.interface);
    drop(engine);
    slot.socket.record.lock().note(reason);
    let (has_unread, udp) = (has_readers && slot.has_unread(), slot.kind.udp());
    let held = if has_unread { link.prepend(&slot.socket, udp.queue.take_packets(interface)) } else { 0 };
    slot.socket.habits.drop_offset.store(udp.drop_count(0).wrapping_sub(held), Relaxed);
    // An ICMP error must be on the socket before the application's next call.
    grants::return_strays(link, lane.set());
    settle_in_kernel(&slot.socket);
    link.farewells.extend(farewell);
    (reason != Reason::Forked).then(|| link.send_farewells());
}
