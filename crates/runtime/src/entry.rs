//! Holding a socket still for a call, wherever it is.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use sidelane_flow::{Protocol, Reason};
use sidelane_lane::Direction;

use crate::lane::{Driver, SlotKey};
use crate::os::clock::now;
use crate::state::lane_set::LaneSet;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::visit::Visit;
use crate::{runtime, stats};

/// Why a call did not finish in the runtime.
#[derive(Debug)]
pub enum Stop {
    /// It failed, as the system call would have.
    Errno(Errno),
    /// A signal or a cancellation came first.
    Interrupted(Interrupted),
    /// The caller is to make the system call, and then finish the visit.
    Kernel(Visit),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

/// A wait was ended by a signal whose handler is put off, or by a cancellation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interrupted {
    /// Whether `SA_RESTART` applies to the call.
    pub restartable: bool,
}

/// A socket held still.
pub(crate) enum Entry {
    Lane(Driver, SlotKey),
    Kernel(Visit),
    Wrecked,
}

#[inline]
pub(crate) fn enter(socket: &Arc<Socket>) -> Entry {
    loop {
        let (lane, key) = match locate(socket) {
            Ok(visit) => return Entry::Kernel(visit),
            Err(None) => return Entry::Wrecked,
            Err(Some(place)) => place,
        };
        let Some(engine) = runtime::current().lanes.all[lane].lock() else { continue };
        let Some(slot) = engine.slots.get(key).filter(|slot| Arc::ptr_eq(&slot.socket, socket)) else { continue };
        let Some(reason) = slot.must_leave() else { return Entry::Lane(engine, key) };
        drop(engine);
        runtime::current().let_go(socket, reason);
    }
}

/// Keeps the socket in the kernel, or gives its lane and slot unless it is wrecked.
#[inline]
fn locate(socket: &Arc<Socket>) -> Result<Visit, Option<(usize, SlotKey)>> {
    loop {
        match socket.place.get() {
            Place::Lane(lane, key) => return Err(Some((lane, key))),
            Place::Kernel if socket.place.arrive() => {
                runtime::current().collect_lane();
                return Ok(Visit::counted(socket.clone()));
            }
            Place::Kernel => {}
            Place::Switching => socket.place.await_end(),
            Place::Lent(..) => hand_back(socket, Reason::Forked),
            Place::Wrecked => return Err(None),
        }
    }
}

/// Keeps the socket in the kernel, or gives the lanes that a waiter must drive. A switch that admits the visit gives up
/// unless that ends soon.
pub(crate) fn visit_or_lanes(socket: &Arc<Socket>) -> Result<Visit, LaneSet> {
    if let Some(visit) = visit_meanwhile(socket, libc::MSG_DONTWAIT) {
        return Ok(visit);
    }
    locate(socket).map_err(|place| place.map_or(LaneSet::EMPTY, |(lane, _)| LaneSet::of(lane)))
}

/// Puts the socket in the kernel, and keeps it there if `reason` is lasting.
#[cold]
pub fn hand_back(socket: &Socket, reason: Reason) {
    runtime::current().hand_back(socket, reason);
}

/// As [`hand_back`], and names the option or the call.
#[cold]
pub fn hand_back_for(socket: &Socket, reason: Reason, what: &str) {
    stats::note_detail(reason, what);
    hand_back(socket, reason);
}

/// Puts the socket in the kernel for one `call`, which may move bytes that are not counted.
pub fn detour(socket: &Arc<Socket>, call: &str) -> Visit {
    if matches!(socket.place.get(), Place::Lane(..)) {
        stats::note_detail(Reason::UnusualCall, call);
    }
    loop {
        hand_back(socket, Reason::UnusualCall);
        match enter(socket) {
            Entry::Lane(..) => {}
            Entry::Wrecked => return Visit::aside(socket),
            Entry::Kernel(visit) => {
                socket.record.lock().counts = None;
                return visit;
            }
        }
    }
}

/// Keeps the socket in the kernel, if that is where it is.
pub fn visit(socket: &Arc<Socket>) -> Option<Visit> {
    locate(socket).ok()
}

/// Keeps a socket in the kernel for a receive with these `flags`, if that will not wait and the socket's switch admits it.
#[inline]
pub(crate) fn visit_meanwhile(socket: &Arc<Socket>, flags: i32) -> Option<Visit> {
    let is_brief = || socket.habits.patience(Direction::Receive, flags) == Some(Duration::ZERO);
    (matches!(socket.place.get(), Place::Switching) && is_brief() && socket.place.arrive_meanwhile())
        .then(|| Visit::counted(socket.clone()))
}

/// As [`visit`], for a send or a receive with these `flags` on a connection, if it needs no more than counting.
#[inline(always)]
pub fn visit_stream(socket: Arc<Socket>, flags: i32) -> Option<Visit> {
    (socket.protocol() == Protocol::Tcp && is_plain(flags) && !socket.is_queued() && socket.place.arrive()).then(|| {
        runtime::current().collect_lane();
        Visit::counted(socket)
    })
}

/// Whether a send or a receive with these flags does nothing but move bytes.
#[inline(always)]
pub fn is_plain(flags: i32) -> bool {
    flags & !(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) == 0
}

/// Begins a visit for any number of plain calls, if the socket is in the kernel and will not be tried just yet. Returns
/// whether it did.
#[inline]
pub fn begin_passthrough(socket: &Socket) -> bool {
    let rests = match socket.protocol() {
        Protocol::Tcp => socket.record.lock().is_resting(),
        Protocol::Udp => {
            !socket.has_joined() && socket.habits.drop_offset() == 0 && socket.record.lock().futility.take_rest(now)
        }
    };
    rests && socket.place.arrive()
}

/// Ends that visit, whose calls have sent and received so many bytes.
pub fn end_passthrough(socket: &Socket, [sent, received]: [u64; 2]) {
    if let Some(counts) = &mut socket.record.lock().counts {
        (counts.written, counts.read) = (counts.written + sent, counts.read + received);
    }
    socket.place.depart();
}

/// Makes a system call that does not wait and that a frozen socket answers rightly, but one in mid-switch not.
pub fn steadily<R>(socket: &Arc<Socket>, call: impl FnOnce() -> R) -> R {
    let _held = enter(socket);
    call()
}
