//! Ending a connection's pipe without an agent.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::{set_socket_linger, socket_linger};
use sidelane_flow::Options;
use sidelane_lane::ready;
use sidelane_linux::repair::lower_limits;
use sidelane_linux::socket::progress;
use sidelane_ring::pipe::Flush;

use super::link::Link;
use crate::lane::{End, PipeBell, Piped};
use crate::os::clock::{self, now};
use crate::os::sys;
use crate::state::socket::Socket;

/// How long an end waits for the other, which may be stopped or hostile, and how often it looks.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_micros(200));

/// What it takes to flush a way. No lane may be held for that, as the background thread tends them while it waits.
struct Writer {
    socket: Arc<Socket>,
    end: Arc<End>,
    bell: Arc<PipeBell>,
    /// What the kernel counts as written before the ring's first byte.
    before: Option<u64>,
    options: Options,
}

impl Writer {
    fn of(Piped { socket, end, bell, start, syn, options, .. }: &Piped) -> Self {
        let before = start.map(|start| syn + start);
        Self { socket: socket.clone(), end: end.clone(), bell: bell.clone(), before, options: *options }
    }
}

/// Flushes the ways that their readers have closed. Those may be waiting just as the caller is, who holds the link.
fn flush_closed(link: &mut Link) {
    let is_owed = |it: &&mut Piped| it.end.outgoing().head().is_closed() && !it.end.outgoing().is(Flush::Assured);
    let mut owed = Vec::new();
    for mut engine in link.lanes.drivers(link.lanes.with_pipes()) {
        owed.extend(engine.pipes.iter_mut().filter(|it| it.is_orphan).filter(is_owed).map(|it| Writer::of(it)));
    }
    owed.iter().for_each(|writer| flush(link, writer));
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
pub(super) fn part_alone(link: &mut Link, piped: &Piped) -> Result<(), (Vec<u8>, Option<Errno>)> {
    let socket = &piped.socket;
    let (fd, incoming) = (sys::borrow(socket.fd()), piped.end.incoming());
    let unread = incoming.take_unread();
    flush(link, &Writer::of(piped));
    if unread.is_empty() || incoming.is(Flush::Assured) || socket.record.lock().is_closed() {
        return Ok(());
    }
    let has_answered = patiently(|| {
        flush_closed(link);
        incoming.is(Flush::Assured) || sys::events(piped.bell.number()) & ready::PEER_CLOSED != 0
    });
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
fn flush(link: &mut Link, Writer { socket, end, bell, before, options }: &Writer) {
    let (fd, way) = (sys::borrow(socket.fd()), end.outgoing());
    let unread = way.take_unread();
    let mut is_done = || {
        let written = progress(fd).ok().zip(*before).map(|(it, before)| it.written.saturating_sub(before));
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
    if way.is(Flush::Begun) && !way.is(Flush::Assured) {
        let _ = lower_limits(fd, options);
    }
    way.note(Flush::Begun);
    let is_done_at_once = is_done();
    // Otherwise the reader must go to the kernel and make room. A death meanwhile must not pass for the stream's end.
    let linger = socket_linger(fd).ok().filter(|_| !is_done_at_once);
    linger.map(|_| set_socket_linger(fd, Some(Duration::ZERO)));
    way.note(Flush::Assured);
    bell.ring();
    if !(is_done_at_once || patiently(is_done)) {
        let _ = rustix::net::connect_unspec(fd);
    }
    linger.map(|linger| set_socket_linger(fd, linger));
}
