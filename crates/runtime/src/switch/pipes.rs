//! Putting a local connection into its pipe, and taking it out.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_linger, socket_linger};
use sidelane_control::{Refusal, Reply, Request};
use sidelane_flow::Reason;
use sidelane_lane::ready;
use sidelane_linux::socket::progress;
use sidelane_ring::pipe::Flush;

use super::grants::{self, Sponsor};
use super::link::Link;
use super::salvage::bury;
use crate::lane::{Driver, End, Piped, SlotKey};
use crate::os::clock::{self, now};
use crate::os::sys;
use crate::state::membership::{self, settle_in_kernel};
use crate::state::place::Place;
use crate::state::socket::Socket;

/// How long a full pipe waits for its reader if not even a standby is left, and how often it looks.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_micros(200));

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
        link.count_pipes(1);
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
fn part_alone(link: &mut Link, socket: &Socket, piped: &Piped) -> Result<(), (Vec<u8>, Option<Errno>)> {
    let (fd, incoming) = (sys::borrow(socket.fd()), piped.end.incoming());
    let unread = incoming.take_unread();
    flush(link, socket, piped);
    if unread.is_empty() || incoming.is(Flush::Assured) || socket.record.lock().is_closed() {
        return Ok(());
    }
    // The other end may be in this process, where it cannot leave just now.
    for mut engine in link.lanes.drivers(link.lanes.with_pipes()) {
        let other = engine.pipes.iter_mut().find(|other| other.flow == piped.flow.reversed());
        other.inspect(|other| flush(link, &other.socket, other));
    }
    // Only that end can give the kernel those bytes, however long it is stopped.
    while !incoming.is(Flush::Assured) && sys::events(piped.bell.number()) & ready::PEER_CLOSED == 0 {
        clock::sleep(PATIENCE.1);
    }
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
    let has_ended = patiently(|| read_on().map(|how| ending = how).is_some());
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
fn flush(link: &mut Link, socket: &Socket, piped: &Piped) {
    let (fd, way) = (sys::borrow(socket.fd()), piped.end.outgoing());
    let unread = way.take_unread();
    let mut is_done = || {
        let written =
            progress(fd).ok().zip(piped.start).map(|(it, start)| it.written.saturating_sub(piped.syn + start));
        let Some(rest) = written.and_then(|written| unread.get(written as usize..)).filter(|rest| !rest.is_empty())
        else {
            return true;
        };
        match sys::send(socket.fd(), &[IoSlice::new(rest)], None, libc::MSG_NOSIGNAL) {
            Ok(len) if len == rest.len() => true,
            Ok(len) => link.flush(socket, &rest[len..]),
            Err(Errno::AGAIN) => link.flush(socket, rest),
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
    piped.bell.ring();
    if !(is_done_at_once || patiently(is_done)) {
        let _ = rustix::net::connect_unspec(fd);
    }
    linger.map(|linger| set_socket_linger(fd, linger));
}
