//! A lane's lock, and what threads know of the lane without it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use sidelane_flow::{Mode, Reason, Time};
use sidelane_lane::SlotKey;
use sidelane_ring::Sleep;

use super::engine::{Engine, Watch};
use super::pipes::Ends;
use super::requests::Requests;
use super::watchdog::Watchdog;
use crate::os::lock::{Guard, Mutex};
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::state::lane_set::LaneSet;
use crate::state::socket::Socket;
use crate::{setup, thread};

/// A lane that has not been driven for this long is taken over by the background thread.
const UNATTENDED: Duration = Duration::from_micros(500);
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
    /// The sends and receives that its engines have served.
    pub(super) transfers: AtomicU64,
    /// Counts the times that it has let go of its rings, so that waiters let go of them too.
    departures: AtomicU32,
    /// How many pipes it has.
    pub(super) pipes: AtomicU32,
    /// Whether the background thread sleeps on its rings.
    pub(crate) is_parked: AtomicBool,
    watchdog: Watchdog,
    /// Whether the background thread has no CPU but the program's.
    has_one_cpu: bool,
    pub(crate) index: usize,
    pub(crate) requests: &'static Requests,
}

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

    /// Must follow a change of its pipes.
    pub(crate) fn note_other_pipes(&self) {
        self.lane.pipes.store(self.pipes.len() as u32, Relaxed);
        self.lane.departures.fetch_add(1, SeqCst);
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
    pub(super) fn new(index: usize, requests: &'static Requests) -> Self {
        let (due, driven) = (AtomicU64::new(u64::MAX), AtomicU64::new(0));
        Self {
            engine: Mutex::new(None),
            due,
            driven,
            sleepers: AtomicU32::new(0),
            shared_until: AtomicU64::new(0),
            is_spun_on: AtomicBool::new(false),
            transfers: AtomicU64::new(0),
            departures: AtomicU32::new(0),
            pipes: AtomicU32::new(0),
            is_parked: AtomicBool::new(false),
            watchdog: Watchdog::default(),
            has_one_cpu: setup::has_one_cpu(),
            index,
            requests,
        }
    }

    pub(super) fn take_engine(&self) -> Option<Box<Engine>> {
        self.due.store(u64::MAX, Relaxed);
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

    #[inline]
    pub(crate) fn set(&self) -> LaneSet {
        LaneSet::of(self.index)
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
        self.is_spun_on.load(Relaxed) && now.since(self.last_driven()) >= UNATTENDED
    }

    /// Whether it is for the background thread to drive.
    pub(crate) fn is_unattended(&self, now: Time) -> bool {
        now.since(self.last_driven()) >= UNATTENDED && !self.is_spun_on.load(Relaxed)
    }

    /// Whether a reader may go on spinning with the lock held.
    #[inline]
    pub(crate) fn is_undisturbed(&self, now: Time) -> bool {
        !self.engine.raw.is_wanted() && now.0 >= self.shared_until.load(Relaxed)
    }

    /// Asks for `socket` to be handed back if it is at `key`, without waking the background thread.
    pub(crate) fn evict_unheard(&'static self, key: SlotKey, socket: &Socket, reason: Reason) {
        if let Some(mut engine) = self.lock()
            && engine.slots.get(key).is_some_and(|slot| std::ptr::eq(&*slot.socket, socket))
        {
            engine.core.evict(key, reason);
            self.requests.note();
        }
    }

    /// Its rings and its pipes, which hold for as long as [`Lane::departures`] gives the same count.
    pub(crate) fn watch(&'static self) -> Option<(Arc<Watch>, Ends, u32)> {
        let engine = self.lock()?;
        Some((engine.watch.clone(), engine.pipes.ends().clone(), self.departures()))
    }

    /// Takes in the frames that have come.
    #[inline]
    pub(crate) fn drive(&'static self, now: Time) {
        if let Some(mut engine) = self.lock() {
            engine.end_batch(now);
            engine.drive(now, None);
            self.put_off_tick(&engine, now);
        }
        self.note_driven(now);
    }

    /// Does what is due, from a spin.
    #[inline]
    pub(crate) fn tend(&'static self, now: Time) {
        self.settle_if_due(now);
        if self.has_one_cpu && self.pipes.load(Relaxed) == 0 && self.watchdog.is_hungry(now) {
            self.engine.try_lock().and_then(|guard| self.driver(guard)).inspect(|it| self.put_off_tick(it, now));
        }
        self.note_driven(now);
    }

    /// Keeps the background thread off a CPU that it shares with the program, for a system call every 20 ms.
    #[inline]
    pub(crate) fn put_off_tick(&self, engine: &Engine, now: Time) {
        if self.has_one_cpu && engine.mode != Mode::Pipe {
            self.watchdog.feed(now);
        }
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
        // The program drives it again, so the background thread is to get off its rings.
        if self.is_parked.load(Relaxed) && self.is_parked.swap(false, SeqCst) {
            self.requests.signal.raise();
        }
    }

    pub(crate) fn last_driven(&self) -> Time {
        Time(self.driven.load(Relaxed))
    }

    pub(crate) fn has_sleepers(&self) -> bool {
        self.sleepers.load(Relaxed) > 0
    }

    /// Adds what tells the background thread when the program has left the lane. Returns false if nothing would.
    pub(crate) fn rely_on_watchdog(&'static self, fds: &mut Vec<libc::pollfd>, now: Time) -> bool {
        if self.watchdog.has_fired(now) {
            let Some(_engine) = self.engine.try_lock() else { return false };
            self.watchdog.has_fired(now).then(|| self.watchdog.silence());
        }
        self.watchdog.is_set(now) && self.watchdog.fd().map(|fd| fds.push(sys::readable(fd))).is_some()
    }

    /// Adds the descriptors to sleep on, and returns when to wake. [`Lane::after_sleep`] must follow.
    pub(crate) fn prepare_sleep(&'static self, sleep: Sleep, fds: &mut Vec<libc::pollfd>, now: Time) -> Time {
        self.sleepers.fetch_add(1, Relaxed);
        let Some(mut engine) = self.lock() else { return Time::NEVER };
        engine.settle(now);
        if engine.mode == Mode::Pipe {
            engine.answer_bells(now);
        }
        let awaited = engine.watch.wakers(sleep).chain(engine.sides().into_iter().flatten());
        fds.extend(awaited.map(|fd| sys::readable(fd.number())));
        match engine.rx.arm(sleep) {
            false => now,
            true if engine.has_unsent() => now + KICK_AGAIN,
            true => engine.alarm(),
        }
    }

    /// Follows a sleep on `fds`.
    pub(crate) fn after_sleep(&'static self, fds: &[libc::pollfd], now: Time) {
        self.sleepers.fetch_sub(1, Relaxed);
        let Some(mut engine) = self.lock() else { return };
        let thread = thread::current();
        // Nothing is owed to a pipe's peer while the program is away.
        let has_pipes = engine.mode == Mode::Pipe;
        if !(thread.is_background.get() || has_pipes) {
            self.watchdog.feed(now);
        }
        engine.wire.follow_capture(self.index, now);
        let has_fired = |set: &PrivateFd| fds.iter().any(|fd| fd.revents != 0 && fd.fd == set.number());
        let [has_datagrams, is_rung] = engine.sides().map(|set| set.is_some_and(has_fired));
        if has_datagrams {
            engine.drive(now, None);
            engine.look_aside(now);
        }
        // What a bell says shows in its pipe too. So it is answered before the next sleep, where that delays no message.
        if is_rung && !engine.pipes.ends().iter().any(|end| end.has_news()) {
            engine.answer_bells(now);
        }
    }
}
