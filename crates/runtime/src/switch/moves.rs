//! Moving a socket of either protocol, or all of them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sidelane_control::Refusal;
use sidelane_flow::{Mode, Profile, Protocol, Reason};

use super::grants::{self, Sponsor};
use super::link::Link;
use super::{datagram_pipes, groups, lending, pausing, pipes, tcp, timers, udp};
use crate::lane::Driver;
use crate::loan::Need;
use crate::setup::{self, settings};
use crate::state::kernel_set::{KNOCKER, knocker_of};
use crate::state::lane_set::LaneSet;
use crate::state::membership::settle_in_kernel;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::stats;

/// Promotes a connection, or a UDP socket's flow with `peer`, or without one its groups.
pub(crate) fn promote(
    link: &mut Link,
    socket: &Arc<Socket>,
    peer: Option<SocketAddr>,
    sponsor: Sponsor,
) -> Result<(), Refusal> {
    link.obstacle().map_or(Ok(()), Err)?;
    link.is_up().then_some(()).ok_or(Reason::AgentGone)?;
    check_ports(socket, peer)?;
    lending::recall(link, [&**socket]);
    (socket.protocol() == Protocol::Udp).then(|| datagram_pipes::make_way(link, socket, peer)).transpose()?;
    match (socket.place.get(), peer) {
        (Place::Lane(..), None) if socket.protocol() == Protocol::Tcp || groups::is_served(link, socket) => {
            return Ok(());
        }
        (Place::Lane(..), None) => {
            check(link, socket).and_then(|()| groups::subscribe(link, socket, sponsor))?;
            return groups::begin(link, socket);
        }
        (Place::Lane(..), Some(peer)) => {
            // It may have stayed in its lane through a fork or a spawn.
            return check(link, socket).and_then(|()| datagram_pipes::promote(link, socket, peer, sponsor));
        }
        _ => {}
    }
    with_claim(link, socket, |link| match (socket.protocol(), peer) {
        (Protocol::Tcp, _) => tcp::promote(link, socket, sponsor),
        (Protocol::Udp, Some(peer)) => datagram_pipes::promote(link, socket, peer, sponsor),
        (Protocol::Udp, None) => groups::subscribe(link, socket, sponsor),
    })?;
    // This takes long for many groups, so it is done while the program reads on.
    (peer.is_none() && socket.protocol() == Protocol::Udp).then(|| groups::begin(link, socket)).transpose()?;
    stats::stats().inspect(|stats| stats.set_obstacle(None));
    Ok(())
}

/// Does `work` on a socket in the kernel, while no other thread or process can make a call on it.
pub(crate) fn with_claim<R>(
    link: &mut Link,
    socket: &Arc<Socket>,
    work: impl FnOnce(&mut Link) -> Result<R, Refusal>,
) -> Result<R, Refusal> {
    if !socket.place.claim() {
        return Err(Reason::InUse.into());
    }
    let outcome = check(link, socket).and_then(|()| work(link));
    if matches!(socket.place.get(), Place::Switching) {
        settle_in_kernel(socket);
    }
    outcome
}

/// What holds for either protocol. The socket is claimed or in a lane, so a pin that comes after this look waits for the link.
fn check(link: &mut Link, socket: &Arc<Socket>) -> Result<(), Refusal> {
    let (pin, alone_in) = {
        let record = socket.record.lock();
        (record.pinned.then_some(record.listing.reason()), record.alone_in)
    };
    pin.map_or(Ok(()), Err)?;
    if socket.corked.load(SeqCst) {
        return Err(Reason::InUse.into());
    }
    if alone_in != link.gate.latest() {
        link.watch(socket)?;
        return Err(Reason::Forked.into());
    }
    knocker_of(&mut KNOCKER.lock()).ok_or(Reason::NoDescriptors)?;
    Ok(())
}

fn check_ports(socket: &Socket, peer: Option<SocketAddr>) -> Result<(), Reason> {
    let settings = settings();
    if settings.ports.is_empty() && settings.excluded_ports.is_empty() {
        return Ok(());
    }
    let local = socket.local_address().ok_or(Reason::NotConnected)?;
    let remote =
        peer.or_else(|| socket.peer_address()).or(socket.has_joined().then_some(local)).ok_or(Reason::NotConnected)?;
    settings.allows_ports([local.port(), remote.port()]).then_some(()).ok_or(Reason::PortExcluded)
}

/// Notes that a promotion was refused. Of a UDP socket, only what is wrong with the socket itself holds for its other
/// peers.
pub(crate) fn note_refusal(link: &mut Link, socket: &Socket, peer: Option<SocketAddr>, refusal: &Refusal) {
    use Reason::{HardwareTimestamps, OtherNamespace, UnseenUse, UnusualEpoll, UnusualOption};
    setup::explain(refusal);
    stats::note_detail(refusal.reason, &refusal.detail);
    let reason = refusal.reason;
    if socket.protocol() == Protocol::Tcp {
        return socket.refuse(reason);
    }
    if matches!(reason, UnusualOption | HardwareTimestamps | UnusualEpoll | UnseenUse | OtherNamespace) {
        if reason.is_lasting() {
            socket.refuse(reason);
        }
        return hand_back(link, socket, reason);
    }
    let mut record = socket.record.lock();
    let Some(peer) = peer else {
        socket.joined.fetch_and(reason != Reason::NotJoined, SeqCst);
        return record.put_off(reason);
    };
    record.note(reason);
    record.ripe = Some(peer);
    if let Some(candidate) = record.candidate(&peer) {
        candidate.refuse(reason);
    }
}

/// Hands a socket back if it is in a lane, of this process or of the one that forked it.
pub(crate) fn hand_back(link: &mut Link, socket: &Socket, reason: Reason) {
    let Place::Lane(lane, key) = socket.place.get() else { return lending::recall(link, [socket]) };
    let Some(engine) = link.lanes.all[lane].lock() else { return };
    socket.refuse(reason);
    match socket.protocol() {
        Protocol::Tcp if engine.mode == Mode::Pipe => pipes::leave(link, engine, key),
        Protocol::Tcp => {
            tcp::thaw(link, engine, key, reason);
            grants::return_strays(link, LaneSet::of(lane));
        }
        Protocol::Udp => udp::release(link, engine, key, reason),
    }
}

/// As [`hand_back`], where no call needs the kernel. So the socket stays for as long as leaving would do harm.
pub(crate) fn let_go(link: &mut Link, socket: &Socket, reason: Reason) {
    let Place::Lane(lane, key) = socket.place.get() else { return };
    let can_thaw = socket.protocol() == Protocol::Udp || link.can_thaw();
    let Some(mut engine) = link.lanes.all[lane].lock() else { return };
    let can_thaw = can_thaw || engine.mode == Mode::Pipe;
    let slot = &mut engine.slots[key];
    // The kernel has an error to report, or another process is waiting.
    let is_needed = reason.is_lasting() || matches!(reason, Reason::IcmpError | Reason::Forked);
    match socket.protocol() {
        Protocol::Udp if !is_needed => {
            socket.refuse(reason);
            udp::let_go(link, engine, key, reason);
        }
        Protocol::Tcp if !(can_thaw || is_needed || slot.kind.tcp().is_reset()) => slot.eviction = None,
        _ => {
            drop(engine);
            hand_back(link, socket, reason);
        }
    }
}

/// As [`displace`], for a program that inherits the sockets and most likely has no use for them. Where it can, it only
/// [pauses](pausing::pause) a member, which goes on by itself once that program has let go.
pub(crate) fn share(link: &mut Link, sockets: &[Arc<Socket>]) {
    let rest = pausing::pause(link, sockets);
    sockets.iter().for_each(|socket| restore_in_lane(link, socket));
    rest.into_iter().for_each(|socket| hand_back(link, socket, Reason::Forked));
}

/// Hands a socket back because another process is about to use it.
pub(crate) fn displace(link: &mut Link, socket: &Arc<Socket>) {
    restore_in_lane(link, socket);
    hand_back(link, socket, Reason::Forked);
}

/// As [`restore_later`], for a socket that is in a lane.
fn restore_in_lane(link: &mut Link, socket: &Arc<Socket>) {
    if let Place::Lane(lane, _) = socket.place.get()
        && let Some(granted) = link.granted.iter().find(|granted| granted.lane == lane)
    {
        restore_later(link, socket, granted.shard);
    }
}

/// A member that another process may hold comes back by itself, once that has let go. So does a connection under `latency`.
pub(super) fn restore_later(link: &mut Link, socket: &Arc<Socket>, shard: u32) {
    if socket.has_joined() || (socket.protocol(), settings().profile) == (Protocol::Tcp, Profile::Latency) {
        link.displaced.push((Arc::downgrade(socket), shard));
    }
}

pub(crate) fn displace_all(link: &mut Link) {
    sockets_in(link, link.lanes.open_set()).for_each(|socket| displace(link, &socket));
    timers::end_all(link);
    link.close_inbox();
}

pub(crate) fn hand_back_all(link: &mut Link, lanes: LaneSet, reason: Reason) {
    sockets_in(link, lanes).for_each(|socket| hand_back(link, &socket, reason));
}

pub(crate) fn let_go_all(link: &mut Link, lanes: LaneSet, reason: Reason) {
    sockets_in(link, lanes).for_each(|socket| let_go(link, &socket, reason));
}

/// Follows `SO_ATTACH_REUSEPORT_CBPF` or its like on a UDP socket.
pub(crate) fn note_port_program(link: &mut Link) {
    if !udp::HAS_PORT_PROGRAM.swap(true, SeqCst) {
        let datagrams = sockets_in(link, link.lanes.open_set()).filter(|socket| socket.protocol() == Protocol::Udp);
        datagrams.for_each(|socket| let_go(link, &socket, Reason::SharedPort));
    }
}

/// Hands every socket back, and promotes none from now on.
pub(crate) fn forbid(link: &mut Link, reason: Reason) {
    stats::show_obstacle(*link.forbidden.get_or_insert(reason));
    hand_back_all(link, link.lanes.open_set(), reason);
    link.close_inbox();
    timers::end_all(link);
    if reason != Reason::Exiting {
        lending::recall_all(link, Need::Use, |_| true);
    }
}

/// Gives up every flow and lane, and hangs up.
pub(crate) fn leave(link: &mut Link) {
    let_go_all(link, link.lanes.open_set(), Reason::AgentGone);
    grants::close_empty(link, link.lanes.open_set());
    link.hang_up();
}

/// No lane is locked between two items.
fn sockets_in(link: &Link, lanes: LaneSet) -> impl Iterator<Item = Arc<Socket>> + use<> {
    let sockets = |engine: Driver| engine.slots.iter().map(|(_, slot)| slot.socket.clone()).collect::<Vec<_>>();
    link.lanes.drivers(lanes).flat_map(sockets)
}
