//! The promotions that wait for the background thread. The kernel carries their flows meanwhile.
//!
//! That thread opens no lane for them. Receiving its descriptors would take the program's lowest free numbers for a
//! moment, and the program may be about to name one of those in a `dup2`. So a thread's first flow is its own work.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use sidelane_flow::Reason;

use super::link::LINK;
use super::{Sponsor, note_refusal};
use crate::os::lock::Mutex;
use crate::socket::{Party, Socket};
use crate::{background, process};

/// The most promotions between two rounds of the background thread's other work.
const BATCH: usize = 32;
/// How often a flow may be found in a system call before its promotion is left to the caller.
const ATTEMPTS: u8 = 3;

pub(crate) static QUEUE: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());
/// Whether the background thread is working through the queue.
static IS_SERVED: AtomicBool = AtomicBool::new(false);
/// A bit for each seat that has a lane.
static SEATS: AtomicU32 = AtomicU32::new(0);

pub(crate) struct Entry {
    socket: Weak<Socket>,
    peer: Option<Party>,
    seat: u32,
    attempts: u8,
}

/// Notes which seats have a lane. While any has, the background thread runs.
pub(super) fn admit(seats: impl Iterator<Item = u32>) {
    SEATS.store(seats.fold(0, |bits, seat| bits | 1 << seat), Relaxed);
}

/// Whether the flows of this seat are queued. While a process is being started, each would only be refused.
pub(crate) fn admits(seat: u32) -> bool {
    SEATS.load(Relaxed) & 1 << seat != 0 && !process::is_held()
}

pub(crate) fn is_served() -> bool {
    IS_SERVED.load(Relaxed)
}

pub(crate) fn is_idle() -> bool {
    QUEUE.lock().is_empty() && !is_served()
}

/// Adds a flow that its socket has noted as queued.
pub(crate) fn push(socket: &Arc<Socket>, peer: Option<Party>, seat: u32) {
    let mut queue = QUEUE.lock();
    let is_news = queue.is_empty() && !is_served();
    queue.push_back(Entry { socket: Arc::downgrade(socket), peer, seat, attempts: 0 });
    drop(queue);
    if is_news {
        background::wake();
    }
}

/// Promotes a batch. Returns whether there may be more.
pub(crate) fn serve() -> bool {
    for _ in 0..BATCH {
        let mut queue = QUEUE.lock();
        let (entry, is_last) = (queue.pop_front(), queue.is_empty());
        // The call that was in the way gets time to end.
        let pauses = is_last && entry.as_ref().is_some_and(|entry| entry.attempts > 0);
        IS_SERVED.store(entry.is_some() && !pauses, Relaxed);
        drop(queue);
        let Some(entry) = entry else { return false };
        if pauses {
            background::pause();
        }
        if let Some(socket) = entry.socket.upgrade() {
            let peer = entry.peer;
            socket.leave_queue(peer, || entry.attempt(&socket));
        }
    }
    true
}

impl Entry {
    fn attempt(self, socket: &Arc<Socket>) {
        let mut link = LINK.lock();
        let sponsor = Sponsor { seat: self.seat, opens_lanes: false };
        let Err(refusal) = link.promote(socket, self.peer, sponsor) else { return };
        if refusal.reason == Reason::Forked {
            link.restore_later(socket, self.seat);
        }
        drop(link);
        let is_in_the_way = refusal.reason == Reason::InUse && !socket.record.lock().deferred;
        if is_in_the_way && self.attempts + 1 < ATTEMPTS {
            if socket.enter_queue(self.peer) {
                QUEUE.lock().push_back(Self { attempts: self.attempts + 1, ..self });
            }
        } else if is_in_the_way || refusal.reason == Reason::Attaching {
            socket.leave_promotion_to_caller(self.peer);
        } else {
            note_refusal(socket, self.peer, &refusal);
        }
    }
}

/// Forgets the parent's promotions, in the child of a fork.
pub(crate) fn forget_inherited() {
    QUEUE.lock().clear();
    IS_SERVED.store(false, Relaxed);
    SEATS.store(0, Relaxed);
}
