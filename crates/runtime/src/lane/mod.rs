//! Lanes: a set of rings and the flows steered to them, driven by whichever thread calls.
//!
//! A process has a fixed array of lanes, so a socket names its lane by a number and a wait names its lanes by a word.

mod batch;
mod egress;
mod engine;
mod side;
mod socket;
mod stamp;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use sidelane_flow::Time;
use sidelane_sheet::Port;

pub(crate) use engine::{Engine, Slot, Watch};
pub use sidelane_lane::Stamp;
pub(crate) use sidelane_lane::express::{Miss, Spin};
pub(crate) use sidelane_lane::{Feed, Kind, Peer, Sink, SlotKey, Tcp, Udp, scatter};

use crate::os::lock::{Guard, Mutex};
use crate::os::sys;
use crate::policy::crowding::CROWDED_FOR;
use crate::{background, report, thread};

/// The most lanes in one process.
pub(crate) const MOST: usize = sidelane_sheet::LANES;
/// The most lanes that one process has on one interface. Further threads share them.
pub(crate) const PER_INTERFACE: u32 = 8;
/// How soon the kernel is kicked again when it has left frames in the ring.
const KICK_AGAIN: Duration = Duration::from_micros(20);
/// How long a lane counts as shared after one thread has had to wait for another's spin.
const SHARED_FOR: Duration = Duration::from_secs(10);

pub(crate) struct Lane {
    pub(crate) engine: Mutex<Option<Box<Engine>>>,
    /// When a spinning thread must next settle the engine.
    due: AtomicU64,
    /// When the application last drove this lane.
    driven: AtomicU64,
    /// How many threads sleep on its rings.
    sleepers: AtomicU32,
    /// Until when it counts as used by several of the application's threads, so that none spins with its lock held.
    shared_until: AtomicU64,
    /// Whether the holder of the lock is a reader that spins.
    is_spun_on: AtomicBool,
    /// Until when a socket that is used here is handed back, because its thread has too little of a core.
    crowded_until: AtomicU64,
    /// Counts the times that it has let go of its rings, so that waiters let go of them too.
    departures: AtomicU32,
}

pub(crate) static LANES: [Lane; MOST] = [const { Lane::new() }; MOST];
/// The lanes that have an engine. It changes under the lock of the agent's link.
static OPEN: AtomicU64 = AtomicU64::new(0);

/// An open lane, locked.
pub(crate) struct Driver {
    lane: &'static Lane,
    guard: Guard<'static, Engine>,
}

impl Driver {
    #[inline]
    pub(crate) fn lane(&self) -> &'static Lane {
        self.lane
    }

    /// Drops it without a call.
    #[inline(always)]
    pub(crate) fn unlock(self) {
        let mut driver = ManuallyDrop::new(self);
        driver.take_leave();
        // SAFETY: the driver is not dropped, so the guard is moved out of it once.
        unsafe { std::ptr::read(&driver.guard) }.unlock();
    }

    #[inline(always)]
    fn take_leave(&mut self) {
        self.lane.is_spun_on.store(false, Relaxed);
        self.lane.due.store(self.due().0, Relaxed);
    }
}

impl std::ops::Deref for Driver {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.guard
    }
}

impl std::ops::DerefMut for Driver {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.guard
    }
}

impl Drop for Driver {
    #[inline]
    fn drop(&mut self) {
        self.take_leave();
    }
}

impl Lane {
    const fn new() -> Self {
        let (due, driven) = (AtomicU64::new(u64::MAX), AtomicU64::new(0));
        Self {
            engine: Mutex::new(None),
            due,
            driven,
            sleepers: AtomicU32::new(0),
            shared_until: AtomicU64::new(0),
            is_spun_on: AtomicBool::new(false),
            crowded_until: AtomicU64::new(0),
            departures: AtomicU32::new(0),
        }
    }

    /// Puts `engine` to work in a free lane.
    pub(crate) fn open(mut engine: Engine) -> Option<&'static Self> {
        let lane = LANES.get(OPEN.load(Relaxed).trailing_ones() as usize)?;
        (engine.index, engine.crowded_until) = (lane.index(), Some(&lane.crowded_until));
        let port = Port { interface: engine.id.interface, mode: engine.mode, why: engine.why };
        report::sheet().inspect(|sheet| sheet.set_port(lane.index(), Some(port)));
        *lane.engine.lock() = Some(Box::new(engine));
        OPEN.fetch_or(1 << lane.index(), Relaxed);
        background::wake();
        Some(lane)
    }

    pub(crate) fn close(&self) -> Option<Box<Engine>> {
        OPEN.fetch_and(!(1 << self.index()), Relaxed);
        self.due.store(u64::MAX, Relaxed);
        report::sheet().inspect(|sheet| sheet.set_port(self.index(), None));
        let mut engine = self.engine.lock();
        self.departures.fetch_add(1, Relaxed);
        engine.take()
    }

    /// Gives up an orphan's rings, and keeps its sockets.
    pub(crate) fn vacate(&'static self) -> Option<Arc<Watch>> {
        let mut engine = self.lock()?;
        engine.vacate().inspect(|_| _ = self.departures.fetch_add(1, Relaxed))
    }

    #[inline]
    pub(crate) fn departures(&self) -> u32 {
        self.departures.load(Relaxed)
    }

    /// Forgets the parent's engine and threads, in the child of a fork.
    pub(crate) fn forget_inherited(&self) {
        drop(self.close());
        self.sleepers.store(0, Relaxed);
        self.engine.raw.forget_contenders();
    }

    #[inline]
    pub(crate) fn index(&self) -> usize {
        (std::ptr::from_ref(self).addr() - LANES.as_ptr().addr()) / size_of::<Self>()
    }

    #[inline(always)]
    pub(crate) fn lock(&'static self) -> Option<Driver> {
        self.driver(self.engine.try_lock().unwrap_or_else(|| self.contend()))
    }

    #[inline(always)]
    fn driver(&'static self, guard: Guard<'static, Option<Box<Engine>>>) -> Option<Driver> {
        Some(Driver { lane: self, guard: guard.narrow(Option::as_deref_mut)? })
    }

    #[cold]
    fn contend(&self) -> Guard<'_, Option<Box<Engine>>> {
        // Only a spin is worth avoiding: the background thread also holds the lock now and then.
        let is_in_the_way = self.is_spun_on.load(Relaxed) && !thread::current().is_background.get();
        let guard = self.engine.lock();
        if let Some(engine) = guard.as_ref().filter(|_| is_in_the_way) {
            self.shared_until.store((engine.now + SHARED_FOR).0, Relaxed);
        }
        guard
    }

    /// Notes that the holder of the lock is about to spin.
    #[inline]
    pub(crate) fn note_spin(&self) {
        self.is_spun_on.store(true, Relaxed);
    }

    /// Whether a reader has lost its core in the middle of a spin, so that the lock may be long in coming.
    pub(crate) fn is_held_up(&self, now: Time) -> bool {
        self.is_spun_on.load(Relaxed) && now.since(self.last_driven()) >= background::UNATTENDED
    }

    /// Whether a reader may go on spinning with the lock held.
    #[inline]
    pub(crate) fn is_undisturbed(&self, now: Time) -> bool {
        !self.engine.raw.is_wanted() && now.0 >= self.shared_until.load(Relaxed)
    }

    pub(crate) fn note_crowded(&self, now: Time) {
        self.crowded_until.store((now + CROWDED_FOR).0, Relaxed);
    }

    /// Its rings, which hold for as long as [`Lane::departures`] gives the same count.
    pub(crate) fn watch(&'static self) -> Option<(Arc<Watch>, u32)> {
        let engine = self.lock()?;
        Some((engine.watch.clone(), self.departures()))
    }

    /// Takes in the frames that have come.
    #[inline]
    pub(crate) fn drive(&'static self, now: Time) {
        if let Some(mut engine) = self.lock() {
            engine.end_batch(now);
            engine.drive(now, None);
        }
        self.note_driven(now);
    }

    /// Does what is due, from a spin.
    #[inline]
    pub(crate) fn tend(&'static self, now: Time) {
        self.settle_if_due(now);
        self.note_driven(now);
    }

    #[inline]
    pub(crate) fn settle_if_due(&'static self, now: Time) {
        if now.0 >= self.due.load(Relaxed)
            && let Some(mut engine) = self.engine.try_lock().and_then(|guard| self.driver(guard))
        {
            engine.settle(now);
        }
    }

    #[inline]
    pub(crate) fn note_driven(&self, now: Time) {
        // Several threads may spin on one lane, so the line is written seldom.
        if now.0 > self.driven.load(Relaxed) + 10_000 {
            self.driven.store(now.0, Relaxed);
        }
        background::unpark(self);
    }

    pub(crate) fn last_driven(&self) -> Time {
        Time(self.driven.load(Relaxed))
    }

    pub(crate) fn has_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) > 0
    }

    /// Adds the descriptors to sleep on, and returns when to wake. [`Lane::after_sleep`] must follow.
    pub(crate) fn prepare_sleep(&'static self, fds: &mut Vec<libc::pollfd>, now: Time) -> Time {
        self.sleepers.fetch_add(1, Relaxed);
        let Some(mut engine) = self.lock() else { return Time::NEVER };
        engine.settle(now);
        fds.extend(engine.watch.waker().into_iter().chain(engine.side()).map(|fd| sys::readable(fd.number())));
        match engine.rx.arm() {
            false => now,
            true if engine.has_unsent() => now + KICK_AGAIN,
            true => engine.next_timer(),
        }
    }

    /// Follows a sleep on `fds`.
    pub(crate) fn after_sleep(&'static self, fds: &[libc::pollfd], now: Time) {
        self.sleepers.fetch_sub(1, Relaxed);
        let Some(mut engine) = self.lock() else { return };
        engine.wire.follow_capture(self.index(), now);
        if let Some(side) = engine.side()
            && fds.iter().any(|fd| fd.revents != 0 && fd.fd == side.number())
        {
            engine.drive(now, None);
            engine.look_aside(now);
        }
    }
}

/// Some of the process's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneSet(u64);

impl LaneSet {
    pub(crate) const EMPTY: Self = Self(0);

    pub(crate) fn open() -> Self {
        Self(OPEN.load(Relaxed))
    }

    #[inline]
    pub(crate) fn of(lane: &Lane) -> Self {
        Self(1 << lane.index())
    }

    pub(crate) fn without(self, lane: &Lane) -> Self {
        Self(self.0 & !Self::of(lane).0)
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub(crate) fn bits(self) -> u64 {
        self.0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(crate) fn iter(mut self) -> impl Iterator<Item = &'static Lane> {
        std::iter::from_fn(move || {
            let lane = LANES.get(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(lane)
        })
    }
}

impl std::ops::BitOr for LaneSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::ops::BitOrAssign for LaneSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
