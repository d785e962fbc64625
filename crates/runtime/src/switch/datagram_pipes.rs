//! Giving the local peers of a UDP socket their pipes. They leave as any flow does.
//!
//! A socket has one latch, so it has either pipes or flows on a wire. The wire goes first.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use sidelane_control::{Refusal, Reply, Request};
use sidelane_flow::{Flow, Reason};
use sidelane_linux::repair;
use sidelane_ring::pipe::Latch;
use sidelane_stack::Datagrams;

use super::grants::{self, Sponsor};
use super::link::Link;
use super::{salvage, udp};
use crate::lane::{Driver, End, Peer, SlotKey};
use crate::os::clock::now;
use crate::os::sys;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::socket::Socket;

/// The socket's lane and slot, if that is a lane of pipes.
fn in_pipe_lane(link: &Link, socket: &Socket) -> Option<(Driver, SlotKey)> {
    let Place::Lane(lane, key) = socket.place.get() else { return None };
    let lane = link.lanes.among(link.lanes.with_pipes()).find(|open| open.index == lane)?;
    lane.lock().map(|engine| (engine, key))
}

/// Takes a socket out of a lane of pipes, if its groups or its flow with `peer` are known to need a wire.
pub(super) fn make_way(link: &mut Link, socket: &Socket, peer: Option<SocketAddr>) -> Result<(), Reason> {
    let mut record = socket.record.lock();
    let needs_wire =
        peer.is_none_or(|peer| peer.ip().is_multicast() || (record.uses_wire && !record.is_local(Some(peer))));
    drop(record);
    let Some((engine, key)) = needs_wire.then(|| in_pipe_lane(link, socket)).flatten() else { return Ok(()) };
    socket.record.lock().uses_wire = true;
    udp::let_go(link, engine, key, Reason::PathChanged);
    if matches!(socket.place.get(), Place::Lane(..)) { Err(Reason::PathChanged) } else { Ok(()) }
}

/// Promotes the flow with `remote`, wherever that is, for a socket that is in a lane or has been claimed.
pub(super) fn promote(
    link: &mut Link,
    socket: &Arc<Socket>,
    remote: SocketAddr,
    sponsor: Sponsor,
) -> Result<(), Refusal> {
    let has_pipes = in_pipe_lane(link, socket).is_some();
    if !(has_pipes || socket.record.lock().is_local(Some(remote))) {
        match udp::steer(link, socket, remote, sponsor) {
            Err(refusal) if refusal.reason == Reason::Loopback => note_local(socket, remote),
            outcome => return outcome,
        }
    }
    let is_on_wire = !has_pipes && matches!(socket.place.get(), Place::Lane(..));
    if is_on_wire || socket.has_joined() || socket.record.lock().uses_wire {
        return Err(Reason::SeveralInterfaces.into());
    }
    let outcome = join(link, socket, remote, sponsor);
    match outcome.as_ref().map_err(|refusal| refusal.reason) {
        Ok(()) | Err(Reason::PlainPeer) => note_local(socket, remote),
        Err(Reason::PathChanged) => {
            let mut record = socket.record.lock();
            record.candidate(&remote).into_iter().for_each(|candidate| candidate.is_local = false);
            record.uses_wire = has_pipes;
        }
        Err(_) => {}
    }
    outcome
}

fn note_local(socket: &Socket, remote: SocketAddr) {
    socket.record.lock().candidate(&remote).into_iter().for_each(|candidate| candidate.is_local = true);
}

fn join(link: &mut Link, socket: &Arc<Socket>, remote: SocketAddr, sponsor: Sponsor) -> Result<(), Refusal> {
    let ways = udp::carried_ways(socket, remote)?.0;
    let admit = |engine: &mut Driver, key: SlotKey, (flow, path, inbound), options| {
        let path = udp::narrowed(socket, &flow, path);
        let headers = ways.outbound.then(|| Datagrams::new(flow, &path, &options));
        let (is_unconfirmed, hop_limit, guard, last_used) = (false, None, None, now());
        let peer = Peer { flow, path, headers, inbound, is_unconfirmed, hop_limit, guard, last_used };
        engine.slots[key].kind.udp().admit(peer);
        socket.record.lock().candidate(&remote).into_iter().for_each(|candidate| candidate.steered = ways);
    };
    let mut flows = Vec::<Flow>::new();
    if let Some((mut engine, key)) = in_pipe_lane(link, socket) {
        flows.extend(engine.slots[key].kind.udp().flows());
        // The kernel has now carried the other way too. The agent has judged both.
        if let Some(known) =
            engine.slots[key].kind.udp().peers.get(&remote).map(|peer| (peer.flow, peer.path, peer.inbound))
        {
            let options =
                sidelane_linux::socket::options(sys::borrow(socket.fd()), socket.protocol(), remote.is_ipv6());
            admit(&mut engine, key, known, options.map_err(|_| Reason::UnseenUse)?);
            return Ok(());
        }
    }
    let had_filter = repair::is_filtered(sys::borrow(socket.fd()));
    let request = Request::PipeDatagrams { remote, is_filtered: !flows.is_empty(), sends: ways.outbound };
    let outcome = grants::with_pipe(link, socket, sponsor, &request, |link, reply, (pipe, bell), fds| {
        let (Reply::PipedDatagrams { flow, is_second, path, interface, reads, options }, [own, peers]) =
            (reply, &fds[..])
        else {
            return Err(Reason::Fault.into());
        };
        let map = |file: &dyn AsFd| Latch::map(file.as_fd()).map_err(|error| error.reason());
        let latches = [map(own)?, map(peers)?];
        let (mut engine, key) = if let Some((engine, key)) = in_pipe_lane(link, socket) {
            (engine, Some(key))
        } else {
            membership::leave_kernel_sets(socket)?;
            socket.read_habits();
            (grants::lane_for_pipes(link, sponsor.shard)?, None)
        };
        let is_new = key.is_none();
        let key = udp::take_in(&mut engine, socket, key, &options).map_err(|_| Reason::NoDescriptors)?;
        if engine.add_datagram_pipe(key, (End::new(pipe, is_second), bell), latches, (flow, interface, reads)).is_err()
        {
            is_new.then(|| engine.remove(key));
            return Err(Reason::NoMemory.into());
        }
        engine.note_other_pipes();
        admit(&mut engine, key, (flow, path, reads), options);
        engine.route(flow, key, now());
        udp::settle_in(&mut engine, socket, key);
        Ok(())
    });
    if let Err(refusal) = &outcome {
        (!had_filter).then(|| salvage::unfilter(socket));
        // The agent may then have been told to end all of the socket's pipes.
        if let Some((mut engine, key)) = in_pipe_lane(link, socket)
            && engine.pipes.of_udp(key).is_some_and(|pipes| pipes.are_closed())
        {
            udp::unsteer(link, engine, key, flows, refusal.reason);
        }
    }
    outcome
}
