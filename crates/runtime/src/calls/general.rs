//! A send or a receive of any kind, on a socket in any place.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_timeout};
use sidelane_flow::{Protocol, Reason};
use sidelane_lane::Direction;

use super::datagram::{Destination, receive_datagram, send_aside, send_datagram};
use super::stream::{read_stream, write_stream};
use super::transfer::{Begun, Blocked, MSG_BATCH, MSG_FOLLOWING, MSG_IGNORED, MSG_WARM};
use crate::entry::{Interrupted, Stop, detour, hand_back, hand_back_for, visit, visit_meanwhile};
use crate::os::clock::now;
use crate::os::sys;
use crate::promotion::promote_if_left;
use crate::state::lane_set::LaneSet;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::visit::Visit;
use crate::wait::pause::{Limit, Wait, Woken};
use sidelane_linux::received::Received;

#[inline(never)]
pub(super) fn receive_anyhow(
    socket: &Arc<Socket>,
    parts: &mut [IoSliceMut<'_>],
    flags: i32,
    begun: Option<Begun>,
) -> Result<Received, Stop> {
    use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
    let known = MSG_PEEK | MSG_WAITALL | MSG_DONTWAIT | MSG_TRUNC | MSG_IGNORED | MSG_FOLLOWING;
    let mut receive = |begun| match socket.protocol() {
        Protocol::Tcp => read_stream(socket, parts, flags, begun),
        Protocol::Udp => receive_datagram(socket, parts, flags, begun),
    };
    match socket.protocol() {
        // A UDP socket's error queue never leaves the kernel.
        Protocol::Udp if flags & libc::MSG_ERRQUEUE != 0 => Err(Stop::Kernel(Visit::aside(socket))),
        _ if flags & !known != 0 => {
            Err(Stop::Kernel(detour(socket, &format!("a receive with the flags {:#x}", flags & !known))))
        }
        _ if begun.is_none() && socket.is_queued() => receive_when_promoted(socket, flags, receive),
        _ => receive(begun),
    }
}

#[inline(never)]
pub(super) fn send_anyhow(
    socket: &Arc<Socket>,
    parts: &[IoSlice<'_>],
    destination: &Destination,
    flags: i32,
) -> Result<usize, Stop> {
    let known = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_EOR | libc::MSG_CONFIRM;
    match socket.protocol() {
        _ if flags & MSG_WARM != 0 => Ok(parts.iter().map(|part| part.len()).sum()),
        Protocol::Tcp if flags & !(known | libc::MSG_MORE) == 0 => write_stream(socket, parts, flags, false),
        Protocol::Udp if flags & !(known | MSG_BATCH) == 0 => {
            send_datagram(socket, parts, destination, flags & MSG_BATCH != 0)
        }
        _ => Err(Stop::Kernel(unusual_send(socket, flags))),
    }
}

/// Prepares for a send that only the kernel can make.
#[cold]
pub fn unusual_send(socket: &Arc<Socket>, flags: i32) -> Visit {
    match socket.protocol() {
        Protocol::Tcp if flags & libc::MSG_OOB != 0 => hand_back(socket, Reason::UrgentData),
        // Its completions come by the kernel's error queue.
        _ if flags & libc::MSG_ZEROCOPY != 0 => hand_back_for(socket, Reason::UnusualOption, "MSG_ZEROCOPY"),
        Protocol::Udp if flags & libc::MSG_MORE != 0 => socket.corked.store(true, SeqCst),
        Protocol::Udp => return send_aside(socket, None),
        Protocol::Tcp => {}
    }
    detour(
        socket,
        if flags & libc::MSG_MORE != 0 {
            "a send with MSG_MORE"
        } else {
            "a send with other flags or control messages"
        },
    )
}

/// Begins a `recvmmsg` with these flags, which is [made of receives](super::receive_many) unless it stops here. Only the
/// kernel knows the options of a socket that has yet to be promoted, so all of the call is left to that.
pub fn begin_many(socket: &Arc<Socket>, flags: i32) -> Result<(), Stop> {
    let locate = |begun: Option<Begun>| {
        let visit = begun.is_none().then(|| visit_meanwhile(socket, flags).or_else(|| visit(socket))).flatten();
        visit.map_or(Ok(()), |visit| Err(Stop::Kernel(visit)))
    };
    if !socket.is_joining() {
        return locate(None);
    }
    promote_if_left(socket);
    if socket.is_queued() { receive_when_promoted(socket, flags, locate) } else { locate(None) }
}

/// Makes a `receive` on a queued socket. If that would block in the kernel, where it would keep the socket, it
/// first waits here for the promotion or for something to read.
#[cold]
fn receive_when_promoted<R>(
    socket: &Arc<Socket>,
    flags: i32,
    receive: impl FnOnce(Option<Begun>) -> Result<R, Stop>,
) -> Result<R, Stop> {
    let may_block = flags & libc::MSG_DONTWAIT == 0;
    // A switch that is under way may come to nothing, and be tried again.
    if !(may_block && matches!(socket.place.get(), Place::Kernel | Place::Switching) && blocks_for_ever(socket)) {
        return receive(None);
    }
    let (mut blocked, fds) = (Blocked::on(socket), socket.record.lock().fds.clone());
    let mut wait = Wait::new(Limit::after(None), now());
    let mut woken = Woken::Lane;
    while woken == Woken::Lane {
        blocked.expect_input();
        if !socket.is_queued() || matches!(socket.place.get(), Place::Lane(..)) {
            promote_if_left(socket);
            break;
        }
        woken = wait.pause(LaneSet::EMPTY, &blocked);
    }
    if woken == Woken::Interrupted {
        return Err(Stop::Interrupted(Interrupted { restartable: true }));
    }
    // If the call may have outlived its descriptor, the caller cannot make it.
    let record = socket.record.lock();
    let is_closed = record.is_closed() || !fds.iter().all(|fd| record.fds.contains(fd));
    drop(record);
    receive(is_closed.then(|| Begun::now(socket, Direction::Receive, flags)))
}

/// A wait with a timeout is left to the kernel, which could not be told how much of that has passed.
fn blocks_for_ever(socket: &Socket) -> bool {
    let fd = sys::borrow(socket.fd());
    fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
        && socket_timeout(fd, Timeout::Recv) == Ok(None)
}
