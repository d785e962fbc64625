//! Putting a local connection into its pipe, and taking it out.

use std::io::IoSlice;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_linger, socket_linger};
use rustix::process::{Resource, getrlimit};
use sidelane_control::{LaneId, Refusal, Reply, Request};
use sidelane_flow::Reason;
use sidelane_lane::ready;
use sidelane_linux::repair;
use sidelane_linux::routing::LOOPBACK;
use sidelane_linux::socket::progress;
use sidelane_ring::Rings;
use sidelane_ring::pipe::{Flush, Pipe};

use super::grants::Sponsor;
use super::link::Link;
use super::salvage::bury;
use crate::lane::{Driver, Engine, Piped, Side, SlotKey};
use crate::os::clock::{self, now};
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::state::membership::{self, settle_in_kernel};
use crate::state::place::Place;
use crate::state::socket::Socket;

/// A spin looks at each of a lane's pipes. Each also takes a descriptor, so a low limit on those allows fewer.
const MOST_PIPES: u64 = 256;
const SHARE_OF_FILES: u64 = 16;
/// How long a pipe whose agent has gone waits for its other end, and how often it looks.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_micros(200));

/// Promotes a local connection that has been claimed, if its other end asks too.
pub(super) fn join(link: &mut Link, socket: &Arc<Socket>, sponsor: Sponsor) -> Result<(), Refusal> {
    // The background thread receives no descriptors.
    if !sponsor.opens_lanes {
        return Err(Reason::InUse.into());
    }
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if link.pipes() as u64 >= MOST_PIPES.min(files / SHARE_OF_FILES) {
        return Err(Reason::TooManyPipes.into());
    }
    let fd = sys::borrow(socket.fd());
    let answer = link.ask(|agent| agent.call(&Request::Pipe, &[fd])).ok_or(Reason::AgentGone)?.map_err(Refusal::from);
    let outcome = answer.and_then(|answer| enter(link, socket, sponsor, answer));
    // The agent may have made the pipe, and its descriptors may not have fitted here.
    if outcome.as_ref().is_err_and(|refusal| refusal.reason != Reason::PlainPeer) {
        let _ = link.call(&Request::Unpipe, &[fd]);
    }
    outcome
}

fn enter(
    link: &mut Link,
    socket: &Arc<Socket>,
    sponsor: Sponsor,
    answer: (Reply, Vec<OwnedFd>),
) -> Result<(), Refusal> {
    let (Reply::Piped { flow, is_second, syn, options }, Ok([file, bell])) = (answer.0, <[_; 2]>::try_from(answer.1))
    else {
        return Err(Reason::Fault.into());
    };
    let pipe = Pipe::map(file.as_fd()).map_err(|error| error.reason())?;
    let bell = PrivateFd::new(bell);
    drop(file);
    pipe.populate();
    membership::leave_kernel_sets(socket)?;
    socket.read_habits();
    socket.habits.set_timestamps(options.timestamps);
    let (mut engine, now) = (lane_of(link, sponsor.shard)?, now());
    let piped = Piped::new(socket.clone(), (pipe, is_second, bell), (flow, syn, &options), now);
    let key = engine.insert_piped(socket.clone(), piped, now).map_err(|_| Reason::NoMemory)?;
    engine.lane().note_other_pipes();
    socket.place.set(Place::Lane(engine.lane().index, key));
    membership::move_items(socket, engine.lane().set());
    engine.pipes.get(key).map(Piped::ask_kernel);
    engine.look_at_pipe(key, ready::IN);
    engine.lane().note_driven(now);
    drop(engine);
    link.count_pipes(1);
    Ok(())
}

/// The lane for the pipes of a shard's threads. It needs no interface, and the agent does not know of it.
fn lane_of(link: &Link, shard: u32) -> Result<Driver, Reason> {
    let lanes = link.lanes;
    if let Some(engine) = lanes.drivers(lanes.with_pipes()).find(|engine| engine.shard == shard) {
        return Ok(engine);
    }
    let (grant, rings) = Rings::for_pipes().map_err(|error| error.reason())?;
    let (id, side) = (LaneId { interface: LOOPBACK, number: 0 }, Side::new().map_err(|_| Reason::NoDescriptors)?);
    let lane = lanes.open(Engine::new(id, shard, &grant, (rings, side), lanes.requests, now()));
    lane.and_then(|lane| lanes.all[lane].lock()).ok_or(Reason::TooManyLanes)
}

/// Hands back the connection at `key`.
pub(super) fn leave(link: &mut Link, mut engine: Driver, key: SlotKey) {
    let socket = engine.slots[key].socket.clone();
    socket.place.set(Place::Switching);
    let piped = engine.remove_piped(key);
    engine.lane().note_other_pipes();
    drop(engine);
    let is_parted = !piped.is_orphan && {
        let outcome = link.call(&Request::LeavePipe(piped.flow), &[]);
        link.count_pipes(-1);
        outcome.is_ok()
    };
    if !is_parted && let Err((unread, error)) = part_alone(link, &socket, &piped) {
        return bury(&socket, unread, error, Reason::AgentGone);
    }
    let mut record = socket.record.lock();
    // The kernel counts what was unread as it carries that.
    let sent = piped.end.outgoing().tail().min(piped.head);
    (record.counts, record.piped) = (None, [record.piped[0] + sent, record.piped[1] + piped.tail]);
    drop(record);
    settle_in_kernel(&socket);
}

fn patiently(mut is_done: impl FnMut() -> bool) -> bool {
    let give_up = now() + PATIENCE.0;
    while !is_done() {
        if now() > give_up {
            return false;
        }
        clock::sleep(PATIENCE.1);
    }
    true
}

/// Ends a pipe without an agent. Each end gives the kernel what it has written and the other has not read, from wherever
/// the agent had got to. The error is what the application is left with if the kernel cannot be given all.
fn part_alone(link: &Link, socket: &Socket, piped: &Piped) -> Result<(), (Vec<u8>, Option<Errno>)> {
    let (fd, incoming) = (sys::borrow(socket.fd()), piped.end.incoming());
    let unread = incoming.take_unread();
    flush(socket, piped);
    if unread.is_empty() || incoming.is(Flush::Assured) || socket.record.lock().is_closed() {
        return Ok(());
    }
    // The other end may be in this process, where it cannot leave just now.
    for mut engine in link.lanes.drivers(link.lanes.with_pipes()) {
        engine
            .pipes
            .iter_mut()
            .filter(|other| other.flow == piped.flow.reversed())
            .for_each(|it| flush(&it.socket, it));
    }
    let has_gone = || sys::events(piped.bell.number()) & ready::PEER_CLOSED != 0;
    let has_answered = patiently(|| incoming.is(Flush::Assured) || has_gone());
    if incoming.is(Flush::Assured) {
        return Ok(());
    }
    // It has died, so the kernel has what came before the ring's bytes, perhaps the first of those, and then the end.
    let (mut bytes, taken) = (Vec::new(), progress(fd).map_or(0, |it| it.bytes_read()));
    let mut read_on = || loop {
        bytes.reserve(1 << 16);
        match rustix::net::recv(fd, rustix::buffer::spare_capacity(&mut bytes), rustix::net::RecvFlags::DONTWAIT) {
            Ok((0, _)) => return Some(None),
            Ok(_) => {}
            Err(errno) => return (errno != Errno::AGAIN).then_some(Some(errno)),
        }
    };
    let mut ending = None;
    let has_ended = has_answered && patiently(|| read_on().map(|how| ending = how).is_some());
    let before = incoming.start().saturating_sub(taken) as usize;
    let is_whole = has_ended && bytes.len() >= before;
    if !incoming.is(Flush::Begun) && bytes.len() >= before {
        // What follows was written by a child of its.
        bytes.splice(before..before, unread);
    } else if is_whole {
        bytes.extend(unread.get(bytes.len() - before..).unwrap_or_default());
    }
    if !is_whole {
        let _ = rustix::net::connect_unspec(fd);
    }
    Err((bytes, ending.or((!is_whole).then_some(Errno::CONNRESET))))
}

/// Closes the outgoing way, and gives the kernel what is left of it. Failing that, it resets the connection.
fn flush(socket: &Socket, piped: &Piped) {
    let (fd, way) = (sys::borrow(socket.fd()), piped.end.outgoing());
    let unread = way.take_unread();
    let is_done = || {
        let written =
            progress(fd).ok().zip(piped.start).map(|(it, start)| it.written.saturating_sub(piped.syn + start));
        let Some(rest) = written.and_then(|written| unread.get(written as usize..)).filter(|rest| !rest.is_empty())
        else {
            return true;
        };
        match sys::send(socket.fd(), &[IoSlice::new(rest)], None, libc::MSG_NOSIGNAL) {
            // Without privilege it goes as the buffers take it.
            Err(Errno::AGAIN) => repair::force_send(fd, rest).is_ok(),
            Ok(len) => len == rest.len(),
            // The other end has gone.
            Err(_) => true,
        }
    };
    way.note(Flush::Begun);
    let is_done_at_once = is_done();
    // Otherwise the reader must go to the kernel and make room. A death meanwhile must not pass for the stream's end.
    let linger = socket_linger(fd).ok().filter(|_| !is_done_at_once);
    linger.map(|_| set_socket_linger(fd, Some(Duration::ZERO)));
    way.note(Flush::Assured);
    piped.ring();
    if !(is_done_at_once || patiently(is_done)) {
        let _ = rustix::net::connect_unspec(fd);
    }
    linger.map(|linger| set_socket_linger(fd, linger));
}
