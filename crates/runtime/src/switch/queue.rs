//! The promotions that wait for the background thread. The kernel carries their flows meanwhile.
//!
//! That thread opens no lane for them. Receiving its descriptors would take the program's lowest free numbers for a
//! moment, and the program may be about to name one of those in a `dup2`. So a thread's first flow is its own work.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sidelane_flow::{Reason, Time};

use super::chores;
use super::grants::Sponsor;
use super::link::LinkLock;
use super::moves::{note_refusal, promote, restore_later};
use crate::crowd::Crowd;
use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::policy;
use crate::state::candidates::Party;
use crate::state::place::Place;
use crate::state::socket::Socket;

/// The most promotions between two rounds of the background thread's other work.
const BATCH: usize = 32;
/// How often a flow may be found in a system call before its promotion is left to the caller.
const ATTEMPTS: u8 = 3;
/// The time that such a call gets to end.
const RETRY: Duration = Duration::from_micros(200);
/// If the background thread has not looked at the queue for this long, the program may be keeping it from a core.
const STALLED: Duration = Duration::from_millis(2);

pub(crate) struct Queue {
    pub(crate) entries: Mutex<VecDeque<Entry>>,
    /// Since when it has had entries that the background thread is not working on.
    waiting_since: AtomicU64,
}

pub(crate) struct Entry {
    socket: Weak<Socket>,
    peer: Option<Party>,
    shard: u32,
    queued_at: Time,
    attempts: u8,
    not_before: Time,
}

impl Queue {
    pub(crate) fn new() -> Self {
        Self { entries: Mutex::new(VecDeque::new()), waiting_since: 0.into() }
    }

    pub(crate) fn is_stalled(&self, now: Time) -> bool {
        now.since(Time(self.waiting_since.load(Relaxed))) > STALLED
    }

    /// Adds a flow that its socket has noted as queued. Returns whether the background thread must be told.
    pub(crate) fn push(&self, socket: &Arc<Socket>, peer: Option<Party>, shard: u32, now: Time) -> bool {
        let mut entries = self.entries.lock();
        entries.push_back(Entry {
            socket: Arc::downgrade(socket),
            peer,
            shard,
            queued_at: now,
            attempts: 0,
            not_before: now,
        });
        if entries.len() == 1 {
            self.waiting_since.fetch_max(now.0, Relaxed);
        }
        entries.len() == 1
    }

    /// Promotes a batch. Returns when there may be more to do.
    pub(crate) fn serve(&self, link: &LinkLock, crowd: &Crowd) -> Time {
        self.waiting_since.store(Time::NEVER.0, Relaxed);
        let (count, mut next, mut has_promoted) = (self.entries.lock().len(), Time::NEVER, false);
        for _ in 0..count.min(BATCH) {
            let Some(entry) = self.entries.lock().pop_front() else { break };
            let Some(socket) = entry.socket.upgrade() else { continue };
            let due = entry.due(&socket);
            if now() >= due {
                has_promoted = true;
                socket.leave_queue(entry.peer, crowd, || self.attempt(link, entry, &socket));
            } else {
                next = next.min(due);
                self.entries.lock().push_back(entry);
            }
        }
        let now = now();
        self.waiting_since.store(now.0, Relaxed);
        // Those that were not looked at may be due, unless the older ones are not.
        if (has_promoted || next == Time::NEVER) && !self.entries.lock().is_empty() { now } else { next }
    }

    fn attempt(&self, link: &LinkLock, entry: Entry, socket: &Arc<Socket>) {
        let Entry { peer, shard, attempts, .. } = entry;
        let mut link = link.lock();
        chores::read_notices(&mut link);
        let Err(refusal) = promote(&mut link, socket, peer, Sponsor { shard, opens_lanes: false }) else { return };
        if refusal.reason == Reason::Forked {
            restore_later(&mut link, socket, shard);
        }
        let is_in_the_way = refusal.reason == Reason::InUse && !socket.record.lock().deferred;
        if is_in_the_way && attempts + 1 < ATTEMPTS {
            if socket.enter_queue(peer) {
                self.entries.lock().push_back(Entry { attempts: attempts + 1, not_before: now() + RETRY, ..entry });
            }
        } else if is_in_the_way || refusal.reason == Reason::Attaching {
            socket.leave_promotion_to_caller(peer);
        } else {
            note_refusal(&mut link, socket, peer, &refusal);
        }
    }
}

impl Entry {
    fn due(&self, socket: &Socket) -> Time {
        // Calls on a socket that is in a lane do not wait while a further flow is steered.
        match socket.place.get() {
            Place::Kernel => policy::moment_to_switch(self.queued_at, socket.record.lock().pending.last_earned),
            _ => self.queued_at,
        }
        .max(self.not_before)
    }
}
