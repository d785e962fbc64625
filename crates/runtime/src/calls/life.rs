//! Calls that begin or end a socket's life, or ask about it.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sidelane_flow::{Mode, Protocol, Reason};

use super::groups::adopt_groups;
use crate::entry::{Entry, detour, enter, hand_back, visit};
use crate::gate::Epoch;
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::promotion::{established, finish_promotions, promote};
use crate::runtime;
use crate::state::membership::forget_registrations;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::switch::{lending, timers};
use crate::visit::Visit;

/// Who carries a socket's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// A lane, in this mode.
    Accelerated(Mode),
    /// The kernel, for this reason.
    InKernel(Reason),
}

/// Follows a descriptor of unknown history, if it is a TCP or UDP socket. Other processes may hold it too.
pub fn adopt(fd: RawFd) -> Option<Arc<Socket>> {
    let socket = Socket::identify(fd, Epoch::UNKNOWN)?;
    socket.record.lock().counts = None;
    socket.note_peer();
    adopt_groups(&socket);
    if sys::int_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Ok(1) {
        hand_back(&socket, Reason::Listening);
    }
    Some(socket)
}

/// As [`adopt`], for one that has come over a Unix socket.
pub fn adopt_passed(fd: RawFd) -> Option<Arc<Socket>> {
    adopt(fd).inspect(|socket| socket.record.lock().was_passed = true)
}

/// Lends a socket's descriptor to `work`, whose calls on it go unseen. That returns its outcome, and whether the
/// descriptor has a duplicate now. A connection that was in a lane is promoted again.
pub fn lend<R>(socket: &Arc<Socket>, work: impl FnOnce() -> (R, bool)) -> R {
    let was_in_lane = matches!(socket.place.get(), Place::Lane(..));
    let visit = detour(socket, "a call on a lent descriptor");
    let (outcome, is_duplicated) = work();
    catch_up(socket);
    if is_duplicated {
        socket.refuse(Reason::DescriptorTaken);
    }
    drop(visit);
    if was_in_lane {
        // A refusal is noted in the record. A UDP socket's flows come back with their next datagrams.
        let _ = promote(socket);
    }
    outcome
}

/// Undoes a hand-back for [`Reason::DescriptorTaken`]. Other processes may have got the descriptor meanwhile.
pub fn reclaim(socket: &Socket) {
    if !is_taken(socket) {
        return;
    }
    catch_up(socket);
    let mut record = socket.record.lock();
    (record.pinned, record.alone_in) = (false, Epoch::UNKNOWN);
    record.note(Reason::Forked);
    socket.pinned.store(false, SeqCst);
    let has_unknown_option = record.has_unknown_option;
    drop(record);
    if has_unknown_option {
        socket.refuse(Reason::UnusualOption);
    }
}

/// Whether it is in the kernel for [`Reason::DescriptorTaken`].
pub fn is_taken(socket: &Socket) -> bool {
    let record = socket.record.lock();
    record.pinned && record.listing.reason() == Reason::DescriptorTaken
}

/// How many of its descriptors are followed.
pub fn descriptors(socket: &Socket) -> usize {
    socket.record.lock().fds.len()
}

/// Learns what unseen calls may have changed.
fn catch_up(socket: &Socket) {
    socket.record.lock().counts = None;
    socket.note_peer();
    socket.read_habits();
    adopt_groups(socket);
}

/// Who carries its traffic now. A promotion that is due is made first.
pub fn status(socket: &Arc<Socket>) -> Status {
    finish_promotions(socket);
    match enter(socket) {
        Entry::Lane(engine, _) if !engine.orphaned => Status::Accelerated(engine.mode),
        _ => Status::InKernel(socket.record.lock().listing.reason()),
    }
}

/// Hands the socket back and makes `call`, a `shutdown`, as one step for the calls that are blocked on it.
pub fn shut_down<R>(socket: &Socket, call: impl FnOnce() -> R) -> R {
    socket.shutdowns.fetch_add(1, SeqCst);
    hand_back(socket, Reason::Closing);
    let result = call();
    socket.shutdowns.fetch_sub(1, SeqCst);
    socket.signal.raise();
    result
}

/// Follows a `bind`, which a socket's joins may have come before.
pub fn bound(socket: &Arc<Socket>) {
    if socket.has_joined() {
        established(socket);
    }
}

/// Prepares for `connect`, after which the caller says [`Visit::connected`].
pub fn connecting(socket: &Arc<Socket>) -> Visit {
    visit(socket).unwrap_or_else(|| detour(socket, "connect"))
}

/// Notes that `fd` is about to be closed.
pub fn closing(socket: &Socket, fd: RawFd) {
    let mut record = socket.record.lock();
    record.fds.retain(|other| *other != fd);
    let heir = record.fds.first().copied().inspect(|heir| record.listing.set_fd(*heir));
    // Under the lock, or the heir could be closed before it has inherited.
    let was_ours = heir.is_some_and(|heir| socket.fd.compare_exchange(fd, heir, SeqCst, SeqCst).is_ok());
    // Its lane watches it by that number.
    let is_watched = socket.protocol() == Protocol::Udp || record.stays_local == Some(true);
    drop(record);
    if heir.is_none() {
        close(socket, fd);
    } else if was_ours && is_watched && !matches!(socket.place.get(), Place::Lent(..)) {
        hand_back(socket, Reason::InUse);
    } else if matches!(socket.place.get(), Place::Switching) {
        socket.place.await_end();
    }
}

fn close(socket: &Socket, fd: RawFd) {
    let runtime = runtime::current();
    socket.refuse(Reason::Closing);
    // The kernel keeps a socket in its epoll sets for as long as any process holds it.
    if runtime.has_alone(socket) {
        forget_registrations(socket);
    }
    match socket.place.get() {
        // A receive that spins with the lane locked counts as a waiter only once it has had to let go.
        Place::Lane(lane, _) => drop(runtime.lanes.all[lane].lock()),
        Place::Lent(..) => lending::forgo(&mut runtime.link.lock(), socket),
        _ => {}
    }
    // Before the hand-back, which sends the blocked calls to the kernel with whatever number they find.
    keep_open_for_waiters(socket, fd);
    hand_back(socket, Reason::Closing);
    timers::end_if(socket, |_| true);
    forget_registrations(socket);
    keep_open_for_waiters(socket, fd);
    let mut record = socket.record.lock();
    record.listing.retire();
    if record.orphan.is_none() {
        socket.fd.store(-1, SeqCst);
    }
    drop(record);
    socket.signal.raise();
}

/// A blocked call keeps its socket open in the kernel, so it needs a descriptor here.
fn keep_open_for_waiters(socket: &Socket, fd: RawFd) {
    let mut record = socket.record.lock();
    if record.orphan.is_none()
        && socket.waiters.load(SeqCst) > 0
        && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(sys::borrow(fd), 3)
    {
        record.orphan = Some(PrivateFd::kept_in(socket.fd.clone(), copy));
    }
}
