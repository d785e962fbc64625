//! All of a process's lanes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use sidelane_flow::{Mode, Time};
use sidelane_stats::Port;

use super::engine::Engine;
use super::lock::{Driver, Lane};
use super::requests::Requests;
use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::policy::Purse;
use crate::setup::hooks;
use crate::state::lane_set::{LaneSet, MOST_LANES};
use crate::stats;

const _: () = assert!(MOST_LANES == sidelane_stats::LANES);

/// How often the background thread tends the lanes while it waits for something else.
const MEANWHILE: Duration = Duration::from_millis(1);

pub(crate) struct Lanes {
    pub(crate) all: [Lane; MOST_LANES],
    /// Those that have an engine. It changes under the lock of the agent's link.
    open: AtomicU64,
    /// Those of them that have pipes for rings.
    piping: AtomicU64,
    /// Whether promotions are for the background thread: the agent is there, and has attached an interface.
    pub(crate) are_at_hand: AtomicBool,
    /// When they were last tended [meanwhile](Lanes::tend_meanwhile).
    tended: AtomicU64,
    pub(crate) requests: &'static Requests,
    /// It is only ever tried, so that may be done under any other lock.
    purse: Mutex<Purse>,
}

impl Lanes {
    pub(crate) fn new(purse: Purse) -> Self {
        let (requests, purse) = (&*Box::leak(Box::default()), Mutex::new(purse));
        let all = std::array::from_fn(|index| Lane::new(index, requests));
        Self { all, open: 0.into(), piping: 0.into(), are_at_hand: false.into(), tended: 0.into(), requests, purse }
    }

    #[inline]
    pub(crate) fn open_set(&self) -> LaneSet {
        LaneSet(self.open.load(Relaxed))
    }

    pub(crate) fn with_pipes(&self) -> LaneSet {
        LaneSet(self.piping.load(Relaxed))
    }

    pub(crate) fn pipe_count(&'static self) -> u32 {
        self.among(self.with_pipes()).map(|lane| lane.pipes.load(Relaxed)).sum()
    }

    pub(crate) fn with_rings(&self) -> LaneSet {
        LaneSet(self.open_set().0 & !self.with_pipes().0)
    }

    #[inline]
    pub(crate) fn among(&'static self, lanes: LaneSet) -> impl Iterator<Item = &'static Lane> {
        lanes.iter().map(|index| &self.all[index])
    }

    pub(crate) fn each_open(&'static self) -> impl Iterator<Item = &'static Lane> {
        self.among(self.open_set())
    }

    /// Locks each of `lanes` in turn.
    pub(crate) fn drivers(&'static self, lanes: LaneSet) -> impl Iterator<Item = Driver> {
        self.among(lanes).filter_map(Lane::lock)
    }

    /// Pays for a promotion, if the process can afford one now.
    pub(crate) fn afford_promotion(&'static self, now: Time) -> bool {
        let transfers = self.each_open().map(|lane| lane.transfers.load(Relaxed)).sum();
        self.purse.try_lock().is_some_and(|mut purse| purse.pay(now, transfers))
    }

    /// Puts `engine` to work in a free lane.
    pub(crate) fn open(&'static self, mut engine: Engine) -> Option<usize> {
        let lane = self.all.get(self.open.load(Relaxed).trailing_ones() as usize)?;
        (engine.index, engine.transfers) = (lane.index, Some(&lane.transfers));
        let port = Port { interface: engine.id.interface, mode: engine.mode, why: engine.why };
        stats::stats().inspect(|stats| stats.set_port(lane.index, Some(port)));
        self.piping.fetch_or(lane.set().0 * u64::from(engine.mode == Mode::Pipe), Relaxed);
        *lane.engine.lock() = Some(Box::new(engine));
        self.open.fetch_or(lane.set().0, Relaxed);
        (hooks().note_lanes)(true);
        self.requests.signal.raise();
        Some(lane.index)
    }

    pub(crate) fn close(&self, lane: &Lane) -> Option<Box<Engine>> {
        [&self.open, &self.piping].into_iter().for_each(|lanes| _ = lanes.fetch_and(!lane.set().0, Relaxed));
        (hooks().note_lanes)(!self.open_set().is_empty());
        stats::stats().inspect(|stats| stats.set_port(lane.index, None));
        lane.take_engine()
    }

    /// Keeps ACKs and retransmissions going while the background thread waits. Returns how soon to call again. No
    /// lane may be held.
    pub(crate) fn tend_meanwhile(&'static self) -> Duration {
        let now = now();
        if now.since(Time(self.tended.load(Relaxed))) >= MEANWHILE {
            self.tended.store(now.0, Relaxed);
            for mut engine in self.each_open().filter(|lane| lane.is_unattended(now)).filter_map(Lane::lock) {
                engine.drain(now);
                engine.settle(now);
            }
        }
        MEANWHILE
    }
}
