//! A socket's membership of epoll sets, which follows it between the kernel and a lane.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_lane::ready;

use super::lane_set::LaneSet;
use super::place::Place;
use super::record::Record;
use super::registration::{Registration, State};
use super::socket::Socket;
use crate::os::sys;

/// Takes the socket out of the kernel's sets, which would report the states that a freeze passes through.
pub(crate) fn leave_kernel_sets(socket: &Arc<Socket>) -> Result<(), Reason> {
    let mut record = socket.record.lock();
    record.registrations.retain(|entry| !entry.epoll.kernel.is_closed());
    // What holds now is reported until the switch ends, since no call can read or write before then.
    let shown = ready::IN | ready::OUT | ready::OUT_BAND | ready::PEER_CLOSED;
    socket.readiness.store(sys::events_among(socket.fd(), shown as i16), SeqCst);
    let Record { registrations, fds, deferred, .. } = &mut *record;
    // The kernel keeps a registration whose descriptor is closed, and nothing can name it any more.
    let is_nameless = |entry: &Registration<_>| entry.state == State::Kernel && !fds.contains(&entry.fd);
    if registrations.iter().any(|entry| entry.epoll.has_escaped() || is_nameless(entry)) {
        return Err(Reason::UnusualEpoll);
    }
    // Asking the kernel about a one-shot costs as much as the set is large, so the next arming is waited for first.
    let mut opaque = registrations.iter_mut().filter(|entry| entry.is_opaque());
    let may_ask = *deferred;
    *deferred = !opaque.all(|entry| may_ask && entry.take_from_kernel(socket));
    if *deferred {
        return Err(Reason::InUse);
    }
    socket.registered.store(!record.registrations.is_empty(), SeqCst);
    record.outside = Some(LaneSet::EMPTY);
    for entry in record.registrations.iter_mut().filter(|entry| !matches!(entry.state, State::Item(_))) {
        entry.state = State::Item(match entry.state {
            // Failure means that somebody has changed the set behind our back.
            State::Kernel => {
                entry.epoll.take_over(socket.clone(), entry.fd, entry.event).map_err(|_| Reason::UnusualEpoll)?
            }
            _ => entry.epoll.insert(socket.clone(), LaneSet::EMPTY, entry.event, false),
        });
    }
    Ok(())
}

/// Has the waiters of its sets drive `lanes` from now on.
pub(crate) fn move_items(socket: &Socket, lanes: LaneSet) {
    let mut record = socket.record.lock();
    record.outside = Some(lanes);
    for entry in &record.registrations {
        if let State::Item(key) = entry.state {
            entry.epoll.rehome(key, lanes);
        }
    }
}

/// Has the threads that wait for the socket, alone or among others, look again.
pub(crate) fn rouse_waiters(socket: &Socket) {
    socket.signal.raise();
    for Registration { epoll, .. } in &socket.record.lock().registrations {
        epoll.signal.raise();
        epoll.rouse();
    }
}

/// Ends a switch with the socket in the kernel, and in the kernel's sets.
pub(crate) fn settle_in_kernel(socket: &Socket) {
    settle(socket, true);
}

/// As [`settle_in_kernel`]. Without `adds`, the kernel's sets are left as another process has made them.
pub(crate) fn settle(socket: &Socket, adds: bool) {
    let mut record = socket.record.lock();
    record.outside = None;
    let Record { registrations, fds, .. } = &mut *record;
    // The last descriptor is no longer listed while it is being closed.
    let open = if fds.is_empty() { &[socket.fd()] } else { &fds[..] };
    for entry in registrations {
        if let State::Item(key) = entry.state {
            let is_there = || !adds || matches!(entry.give_to_kernel(open), Ok(()) | Err(Errno::EXIST));
            entry.state = if entry.epoll.remove(key) && is_there() { State::Kernel } else { State::Spent };
        }
    }
    socket.registered.store(false, SeqCst);
    drop(record);
    socket.place.set(Place::Kernel);
    socket.signal.raise();
}

pub(crate) fn forget_registrations(socket: &Socket) {
    let registrations = std::mem::take(&mut socket.record.lock().registrations);
    for entry in registrations {
        if let State::Item(key) = entry.state {
            entry.epoll.remove(key);
        }
    }
}
