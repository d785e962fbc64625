//! The promotions that wait for the background thread. The kernel carries their flows meanwhile.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sidelane_flow::{Reason, Time};

use super::chores;
use super::delivery::Delivery;
use super::grants::{self, Sponsor};
use super::link::LinkLock;
use super::moves::{note_refusal, promote, restore_later};
use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::policy;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::socket::Socket;

/// The most promotions between two rounds of the background thread's other work.
const BATCH: usize = 32;
/// How often a flow may be found in a system call before its promotion is left to the caller.
const ATTEMPTS: u8 = 3;
/// The time that such a call gets to end.
const RETRY: Duration = Duration::from_micros(200);
/// How long a flow waits for its interface, and how often it asks at first. Some drivers reset the link, which takes seconds.
pub(crate) const ATTACH_PATIENCE: Duration = Duration::from_secs(10);
const ATTACH_RETRY: Duration = Duration::from_millis(10);
/// How often a flow whose lane nobody collects is looked at, in case it has been closed.
const FORGOTTEN: Duration = Duration::from_millis(250);
/// If the background thread has not looked at the queue for this long, the program may be keeping it from a core.
const STALLED: Duration = Duration::from_millis(2);
/// A caller that has promoted a member rests so many times as long as that took, and at most so long.
const REST: (u32, Duration) = (4, Duration::from_millis(10));

pub(crate) struct Queue {
    pub(crate) entries: Mutex<VecDeque<Entry>>,
    /// Since when it has had work that the background thread is not doing.
    waiting_since: AtomicU64,
    /// Until when the members wait for an interface. There may be thousands, and each would get the same answer.
    attaching_until: AtomicU64,
    /// Until when no caller promotes a member.
    callers_rest_until: AtomicU64,
}

pub(crate) struct Entry {
    socket: Weak<Socket>,
    peer: Option<SocketAddr>,
    shard: u32,
    queued_at: Time,
    attempts: u8,
    not_before: Time,
    /// Whether a lane has been ordered for it.
    awaits_lane: bool,
}

impl Queue {
    pub(crate) fn new() -> Self {
        let (waiting_since, attaching_until, callers_rest_until) = Default::default();
        Self { entries: Mutex::new(VecDeque::new()), waiting_since, attaching_until, callers_rest_until }
    }

    /// Whether a member that is left to its caller may be promoted now. An event loop that did so for hundreds in a row
    /// would fall behind its feed.
    pub(crate) fn is_callers_turn(&self) -> bool {
        now().0 >= self.callers_rest_until.load(Relaxed)
    }

    /// Notes that a caller has spent the time since `start` on a member.
    pub(crate) fn rest_callers(&self, start: Time) {
        let end = now();
        self.callers_rest_until.store((end + (REST.0 * end.since(start)).min(REST.1)).0, Relaxed);
    }

    pub(crate) fn is_stalled(&self, now: Time) -> bool {
        now.since(Time(self.waiting_since.load(Relaxed))) > STALLED
    }

    /// Adds a flow that its socket has noted as queued. Returns whether the background thread must be told.
    pub(crate) fn push(&self, socket: &Arc<Socket>, peer: Option<SocketAddr>, shard: u32, now: Time) -> bool {
        let mut entries = self.entries.lock();
        entries.push_back(Entry {
            socket: Arc::downgrade(socket),
            peer,
            shard,
            queued_at: now,
            attempts: 0,
            not_before: now,
            awaits_lane: false,
        });
        if entries.len() == 1 {
            self.waiting_since.fetch_max(now.0, Relaxed);
        }
        entries.len() == 1
    }

    /// Promotes a batch, each after a call to `prepare`. Returns when there may be more to do.
    pub(crate) fn serve(&self, link: &LinkLock, delivery: &Delivery, prepare: impl Fn()) -> Time {
        self.waiting_since.store(Time::NEVER.0, Relaxed);
        let (count, mut attempts, mut next) = (self.entries.lock().len(), 0, Time::NEVER);
        for _ in 0..count {
            let Some(entry) = self.entries.lock().pop_front() else { break };
            let Some(socket) = entry.socket.upgrade() else { continue };
            let due = entry
                .due(&socket, delivery)
                .max(Time(self.attaching_until.load(Relaxed) * u64::from(socket.has_joined())));
            if now() < due {
                next = next.min(due);
                self.entries.lock().push_back(entry);
                continue;
            }
            prepare();
            socket.leave_queue(entry.peer, || self.attempt(link, entry, &socket));
            attempts += 1;
            if attempts == BATCH {
                break;
            }
        }
        // What was not looked at, or has come meanwhile, may be due.
        if (attempts > 0 || next == Time::NEVER) && !self.entries.lock().is_empty() {
            next = now();
        }
        self.waiting_since.store(Some(next).filter(|next| *next != Time::NEVER).unwrap_or_else(now).0, Relaxed);
        next
    }

    fn attempt(&self, link: &LinkLock, entry: Entry, socket: &Arc<Socket>) {
        let Entry { peer, shard, attempts, .. } = entry;
        let mut link = link.lock();
        chores::read_notices(&mut link);
        grants::unpack(&mut link);
        let sponsor = Sponsor { shard, is_caller: false, opens_lanes: false };
        let Err(refusal) = promote(&mut link, socket, peer, sponsor) else { return };
        let requeue = |entry| {
            if socket.enter_queue(peer) {
                self.entries.lock().push_back(entry);
            }
        };
        if refusal.reason == Reason::Forked {
            restore_later(&mut link, socket, shard);
        }
        if let Some(interface) = link.wanted.take() {
            let (delivery, may_order) =
                (link.delivery, link.lanes.are_at_hand.load(Relaxed) || (socket.has_joined() && !entry.awaits_lane));
            // If no lane is to be had, the caller shares another thread's, or learns why not.
            if !(may_order && matches!(link.ask(|agent| delivery.order(agent, interface, shard)), Some(Ok(())))) {
                return socket.leave_promotion_to_caller(peer);
            }
            requeue(Entry { awaits_lane: true, ..entry });
            return membership::rouse_waiters(socket);
        }
        let is_deferred = socket.record.lock().deferred;
        match refusal.reason {
            Reason::InUse if is_deferred => note_refusal(&mut link, socket, peer, &refusal),
            Reason::InUse if attempts + 1 < ATTEMPTS => {
                requeue(Entry { attempts: attempts + 1, not_before: now() + RETRY, ..entry });
            }
            Reason::InUse => socket.leave_promotion_to_caller(peer),
            Reason::Attaching if now().since(entry.queued_at) < ATTACH_PATIENCE => {
                let not_before = now() + ATTACH_RETRY.max(now().since(entry.queued_at) / 16);
                socket.has_joined().then(|| self.attaching_until.store(not_before.0, Relaxed));
                requeue(Entry { not_before, ..entry });
            }
            _ => note_refusal(&mut link, socket, peer, &refusal),
        }
    }
}

impl Entry {
    fn due(&self, socket: &Socket, delivery: &Delivery) -> Time {
        if (self.awaits_lane || socket.has_joined()) && delivery.is_waiting() {
            return now() + FORGOTTEN;
        }
        // The call that collected its lane is under way.
        let since = if self.awaits_lane { delivery.collected_at() } else { self.queued_at };
        let due = match socket.place.get() {
            Place::Kernel => policy::moment_to_switch(since, socket.record.lock().pending.last_earned.max(since)),
            // Calls on a socket that is in a lane do not wait while a further flow is steered.
            _ => since,
        };
        due.max(self.not_before)
    }
}
