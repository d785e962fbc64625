//! Who promotes a flow that has earned a lane, and when.
//!
//! As a rule the flow is [queued](crate::switch::queue) for the background thread, and the call goes on. The caller
//! promotes it itself if only it can pick the moment, or if that thread cannot do it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hashbrown::HashSet;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_timeout};
use sidelane_flow::{Profile, Protocol, Reason};

use super::transfer::{Begun, Blocked};
use super::{Direction, Party, Place, Socket};
use crate::lane::LaneSet;
use crate::os::clock::now;
use crate::os::sys;
use crate::switch::queue;
use crate::wait::{Interrupted, Limit, Wait, Woken};
use crate::{Stop, policy, process, switch, thread};

/// If a queued socket earns its lane this many times more and the background thread has yet to begin, the program may
/// be keeping that thread from a core.
const OVERDUE: u32 = 16;
const NAP: rustix::time::Timespec = rustix::time::Timespec { tv_sec: 0, tv_nsec: 50_000 };

/// The promotions that a socket waits for.
#[derive(Default)]
pub(super) struct Pending {
    /// A connection is `None`.
    queued: HashSet<Option<Party>>,
    /// How often one of those has earned its lane again while the queue stood still.
    reminders: u32,
    /// Whether the next attempt is for a thread that calls on the socket.
    is_callers: bool,
}

impl Socket {
    /// Notes that a connection may just have been established. Under `latency` it is promoted.
    pub fn established(self: &Arc<Self>) {
        if self.protocol == Protocol::Tcp && process::settings().profile == Profile::Latency {
            self.try_promotion(None);
        }
    }

    /// Promotes a connection now, whatever the profile and however lately it was refused.
    pub fn promote(self: &Arc<Self>) -> Result<(), Reason> {
        match self.protocol {
            Protocol::Tcp => switch::promote(self, None),
            Protocol::Udp => Err(Reason::NotConnected),
        }
    }

    /// Has the flow with `peer` promoted soon, unless it was lately refused.
    pub(super) fn try_promotion(self: &Arc<Self>, peer: Option<Party>) {
        let (mut record, seat) = (self.record.lock(), thread::current().seat());
        if !record.may_try() {
            return;
        }
        // After a loss the moment is just after a receive, and for a one-shot just before it is armed.
        let is_timed = record.deferred || record.listing.reason() == Reason::Loss;
        let pending = &mut record.pending;
        if !(std::mem::take(&mut pending.is_callers) || is_timed) && queue::admits(seat) {
            if pending.queued.insert(peer) {
                self.queued.fetch_add(1, SeqCst);
                // The reason for an earlier refusal says more.
                if matches!(record.listing.reason(), Reason::NotConnected | Reason::Quiet) {
                    record.note(Reason::Queued);
                }
                drop(record);
                return queue::push(self, peer, seat);
            }
            pending.reminders = if queue::is_served() { 0 } else { pending.reminders + 1 };
            if pending.reminders < OVERDUE {
                return;
            }
        }
        pending.reminders = 0;
        let (next, start) = (&thread::current().next_promotion, now());
        if self.protocol == Protocol::Tcp && start < next.get() {
            (record.is_owed_a_try, record.pending.is_callers) = (true, true);
            return;
        }
        drop(record);
        // The thread that is in the way may be the only one that can do it, between two of its calls.
        if switch::promote(self, peer) == Err(Reason::InUse) {
            self.record.lock().pending.is_callers = true;
        }
        next.set(policy::next_promotion(process::settings().profile, start, now()));
    }

    /// As [`Socket::try_promotion`], on this thread.
    pub(super) fn try_promotion_here(self: &Arc<Self>, peer: Option<Party>) {
        self.record.lock().pending.is_callers = true;
        self.try_promotion(peer);
    }

    /// Whether the background thread has yet to finish with one of its flows.
    #[inline]
    pub(crate) fn is_queued(&self) -> bool {
        self.queued.load(SeqCst) > 0
    }

    /// Notes a flow as queued. Returns false if it already is.
    pub(crate) fn enter_queue(&self, peer: Option<Party>) -> bool {
        let mut record = self.record.lock();
        let is_new = record.pending.queued.insert(peer);
        self.queued.fetch_add(is_new.into(), SeqCst);
        is_new
    }

    /// Makes an `attempt` for a flow that is still queued, unless one that came between has made that needless.
    pub(crate) fn leave_queue(&self, peer: Option<Party>, attempt: impl FnOnce()) {
        let mut record = self.record.lock();
        if !record.pending.queued.remove(&peer) {
            return;
        }
        let is_due = record.may_try() && peer.is_none_or(|peer| record.candidate(&peer).is_some_and(|it| it.is_due()));
        drop(record);
        if is_due {
            attempt();
        }
        self.queued.fetch_sub(1, SeqCst);
        self.signal.raise();
    }

    /// Has a call that waits in the runtime promote the flow, or else the next transfer.
    pub(crate) fn leave_promotion_to_caller(&self, peer: Option<Party>) {
        let mut record = self.record.lock();
        (record.pending.is_callers, record.is_owed_a_try, record.ripe) = (true, true, peer);
        drop(record);
        self.signal.raise();
    }

    /// Makes the promotion that was left to a caller, if any. The caller has no visit.
    pub(super) fn promote_if_left(self: &Arc<Self>) {
        let record = self.record.lock();
        let (is_left, peer) = (record.pending.is_callers, record.ripe);
        drop(record);
        if is_left && peer.is_some() == (self.protocol == Protocol::Udp) {
            self.try_promotion(peer);
        }
    }

    /// Returns once every flow that has earned a lane is in one, or has been refused.
    pub(super) fn finish_promotions(self: &Arc<Self>) {
        while self.is_queued() {
            let next = self.record.lock().pending.queued.iter().next().copied();
            match next {
                Some(peer) => self.leave_queue(peer, || _ = switch::promote(self, peer)),
                None => _ = rustix::thread::nanosleep(&NAP),
            }
        }
        self.promote_if_left();
    }

    /// Makes a `receive` on a queued socket. If that would block in the kernel, where it would keep the socket, it
    /// first waits here for the promotion or for something to read.
    #[cold]
    pub(super) fn receive_when_promoted<R>(
        self: &Arc<Self>,
        flags: i32,
        receive: impl FnOnce(Option<Begun>) -> Result<R, Stop>,
    ) -> Result<R, Stop> {
        let may_block = flags & libc::MSG_DONTWAIT == 0;
        if !(may_block && matches!(self.place.get(), Place::Kernel) && self.blocks_for_ever()) {
            return receive(None);
        }
        let (mut blocked, fds) = (Blocked::on(self), self.record.lock().fds.clone());
        let mut wait = Wait::new(Limit::after(None), now());
        let mut woken = Woken::Lane;
        while woken == Woken::Lane {
            blocked.expect_input();
            if !self.is_queued() || matches!(self.place.get(), Place::Lane(..)) {
                self.promote_if_left();
                break;
            }
            woken = wait.pause(LaneSet::EMPTY, &blocked);
        }
        if woken == Woken::Interrupted {
            return Err(Stop::Interrupted(Interrupted { restartable: true }));
        }
        // If the call may have outlived its descriptor, the caller cannot make it.
        let record = self.record.lock();
        let is_closed = record.is_closed() || !fds.iter().all(|fd| record.fds.contains(fd));
        drop(record);
        receive(is_closed.then(|| Begun::now(self, Direction::Receive, flags)))
    }

    /// A wait with a timeout is left to the kernel, which could not be told how much of that has passed.
    fn blocks_for_ever(&self) -> bool {
        let fd = sys::borrow(self.fd());
        fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
            && socket_timeout(fd, Timeout::Recv) == Ok(None)
    }
}
