//! Work for the holder of the link: what a lane could not do under its own lock, the agent's notices, and expiry.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use sidelane_control::Notice;
use sidelane_flow::{Flow, Profile, Protocol, Reason, Time};

use super::link::{LINK, Link};
use crate::lane::{Kind, Lane, LaneSet, Slot, SlotKey};
use crate::os::clock::now;
use crate::socket::{Socket, ready};
use crate::{background, policy, process};

/// A UDP peer among several is let go after this long without a datagram.
const PEER_IDLE: Duration = Duration::from_secs(30);

/// How many sockets a sweep looks at before it lets the application have the lane.
const SWEEP_STEP: usize = 32;

/// The most silent connections of a lane that one sweep asks the kernel about.
const ASKED_PER_SWEEP: usize = 256;

/// Errands are the background thread's. If it has not got to them in this time, a waiter may be keeping it from a core.
const OVERDUE: Duration = Duration::from_millis(5);

/// When the oldest errand that waits was posted, or zero.
static POSTED: AtomicU64 = AtomicU64::new(0);

/// Notes that a lane has evictions or strays.
pub(crate) fn post() {
    if !are_posted() && POSTED.compare_exchange(0, now().0, SeqCst, SeqCst).is_ok() {
        background::wake();
    }
}

pub(crate) fn are_posted() -> bool {
    POSTED.load(SeqCst) != 0
}

#[inline]
pub(crate) fn are_overdue(now: Time) -> bool {
    let posted = POSTED.load(Relaxed);
    posted != 0 && now.since(Time(posted)) > OVERDUE
}

/// Runs the errands that are overdue, unless another thread is at the link. The caller holds no lock.
#[inline]
pub(crate) fn run_if_overdue(now: Time) {
    if are_overdue(now)
        && let Some(mut link) = LINK.try_lock()
    {
        link.run_errands();
    }
}

impl Link {
    #[cold]
    pub(crate) fn run_errands(&mut self) {
        let put_off = std::mem::replace(&mut self.put_off, LaneSet::EMPTY);
        let lanes = if POSTED.swap(0, SeqCst) == 0 { put_off } else { LaneSet::open() };
        for lane in lanes.iter() {
            // Waiting for it would keep the link from every other flow.
            if lane.is_held_up(now()) {
                self.put_off |= LaneSet::of(lane);
                continue;
            }
            for (socket, reason) in lane.lock().map(|mut engine| engine.take_evicted()).unwrap_or_default() {
                self.hand_back(&socket, reason);
            }
            self.return_strays(LaneSet::of(lane));
        }
    }

    pub(crate) fn read_notices(&mut self) {
        while let Some(notice) = self.next_notice() {
            match notice {
                Notice::HandBack { flows, reason } => {
                    flows.into_iter().for_each(|flow| self.hand_back_flow(flow, reason))
                }
                Notice::Alone { ticket } => self.end_watch(ticket),
                Notice::Detach { interface } => {
                    let lanes = self.lanes(Some(interface));
                    self.hand_back_all(lanes, Reason::PathChanged);
                    self.close_empty(lanes);
                }
                Notice::Stopping => self.leave(),
            }
        }
    }

    /// Gives up every flow and lane, and hangs up.
    pub(crate) fn leave(&mut self) {
        self.hand_back_all(LaneSet::open(), Reason::AgentGone);
        self.close_empty(LaneSet::open());
        self.hang_up();
    }

    fn hand_back_flow(&mut self, flow: Flow, reason: Reason) {
        let mut engines = self.lanes(None).iter().filter_map(Lane::lock);
        let Some((engine, key)) = engines.find_map(|engine| engine.find(&flow).map(|key| (engine, key))) else {
            return;
        };
        match flow.protocol() {
            Protocol::Udp => self.unsteer(engine, key, vec![flow], reason),
            Protocol::Tcp => {
                let socket = engine.slots[key].socket.clone();
                drop(engine);
                self.hand_back(&socket, reason);
            }
        }
    }

    /// Whether the background thread has anything to look after.
    pub(crate) fn needs_tending(&mut self) -> bool {
        !LaneSet::open().is_empty() || self.has_watches() || self.has_old_rings()
    }

    /// Lets go of what has been idle. Returns whether a socket has had something to read since before `neglected`.
    pub(crate) fn sweep(&mut self, lane: &'static Lane, number: usize, now: Time, neglected: Time) -> bool {
        let mut sweep = Sweep::default();
        let end = lane.lock().map_or(0, |engine| engine.slots.capacity());
        sweep.turn = (number, end.div_ceil(ASKED_PER_SWEEP));
        for first in (0..end).step_by(SWEEP_STEP) {
            let Some(engine) = lane.lock() else { break };
            for (key, slot) in (first..first + SWEEP_STEP).filter_map(|key| Some((key, engine.slots.get(key)?))) {
                sweep.judge(key, slot, now, neglected);
            }
        }
        for (key, flows) in sweep.expired.into_iter().filter(|(_, flows)| !flows.is_empty()) {
            if let Some(engine) = lane.lock().filter(|engine| !engine.orphaned) {
                self.unsteer(engine, key, flows, Reason::Quiet);
            }
        }
        for (socket, reason) in sweep.leaving {
            self.hand_back(&socket, reason);
        }
        sweep.is_neglected
    }
}

#[derive(Default)]
struct Sweep {
    /// The number of this sweep, and how many it takes to ask the kernel about every silent connection.
    turn: (usize, usize),
    leaving: Vec<(Arc<Socket>, Reason)>,
    expired: Vec<(SlotKey, Vec<Flow>)>,
    is_neglected: bool,
}

impl Sweep {
    fn judge(&mut self, key: SlotKey, slot: &Slot, now: Time, neglected: Time) {
        let is_old = slot.last_used < neglected;
        self.is_neglected |= is_old && slot.socket.readiness() & ready::IN != 0;
        match &slot.kind {
            // Its queue could not be put ahead of what the kernel has.
            Kind::Udp(udp) if !udp.queue.is_empty() => {}
            Kind::Udp(udp) if udp.flow_count() == 0 => self.leaving.push((slot.socket.clone(), Reason::Quiet)),
            _ if process::settings().profile == Profile::Auto && now.since(slot.last_used) > policy::IDLE => {
                self.leaving.push((slot.socket.clone(), Reason::Quiet));
            }
            Kind::Udp(udp) if udp.flow_count() > 1 => {
                let old = udp.last_uses().filter(|(_, last_used)| now.since(*last_used) > PEER_IDLE);
                self.expired.push((key, old.map(|(flow, _)| flow).collect()));
            }
            // A connection that only receives has no timer to tell it that nothing gets through.
            Kind::Tcp(tcp)
                if is_old
                    && (key + self.turn.0).is_multiple_of(self.turn.1)
                    && tcp.is_missing_packets(&slot.socket) =>
            {
                self.leaving.push((slot.socket.clone(), Reason::Asymmetric));
            }
            _ => {}
        }
    }
}
