//! The thread that looks after the lanes while the application does not.
//!
//! While the application drives a lane or sleeps on it, this thread only checks at a slow tick that it still does:
//! sleeping on the same rings would cost a wake-up for every frame, perhaps on the application's own core. The thread
//! ends when there is nothing left to look after.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use sidelane_flow::{Reason, Time};

use crate::lane::{Lane, LaneSet};
use crate::os::bell::{Bell, Signal};
use crate::os::clock::{self, now};
use crate::os::{proc, sys};
use crate::switch::link::LINK;
use crate::{process, switch};

/// The tick doubles between these. The longest is well within the 40 ms by which Linux itself delays an ACK.
const TICKS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(16));
/// A lane that has not been driven for this long is taken over.
pub(crate) const UNATTENDED: Duration = Duration::from_micros(500);
/// How long the thread pauses before it tries the link's lock again.
const RETRY: rustix::time::Timespec = rustix::time::Timespec { tv_sec: 0, tv_nsec: 200_000 };
const SWEEP_EVERY: Duration = Duration::from_millis(250);
/// How long lanes are kept without a socket. Opening one takes milliseconds.
const LINGER: Duration = Duration::from_secs(2);
const NAP: rustix::time::Timespec = rustix::time::Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
const STACK: usize = 256 << 10;

static RUNNING: AtomicBool = AtomicBool::new(false);
/// The threads that are in [`start`].
static STARTERS: AtomicU32 = AtomicU32::new(0);
/// Whether the thread must not end for idleness, because it could not be started again.
static KEPT: AtomicBool = AtomicBool::new(false);
/// The lanes whose rings the thread sleeps on.
static PARKED: AtomicU64 = AtomicU64::new(0);
static SIGNAL: Signal = Signal::new();

thread_local! {
    /// When the lanes were last tended from within a chore.
    static TENDED: Cell<Time> = const { Cell::new(Time(0)) };
}

pub(crate) fn is_this_thread() -> bool {
    crate::thread::current().is_background.get()
}

/// Keeps ACKs and retransmissions going while a chore waits. Returns how soon to call again. No lane may be held.
pub(crate) fn tend_meanwhile() -> Duration {
    let now = now();
    if now.since(TENDED.get()) >= TICKS.0 {
        TENDED.set(now);
        for lane in LaneSet::open().iter().filter(|lane| is_unattended(lane, now)) {
            if let Some(mut engine) = lane.lock() {
                engine.drain(now);
                engine.settle(now);
            }
        }
    }
    TICKS.0
}

/// Lets another thread get on with what a chore waits for.
pub(crate) fn pause() {
    tend_meanwhile();
    let _ = rustix::thread::nanosleep(&RETRY);
}

fn is_unattended(lane: &Lane, now: Time) -> bool {
    now.since(lane.last_driven()) >= UNATTENDED && !lane.is_held_up(now)
}

/// Gets the thread off the rings of a lane that the application drives again.
#[inline]
pub(crate) fn unpark(lane: &Lane) {
    let bit = LaneSet::of(lane).bits();
    if PARKED.load(Relaxed) & bit != 0 && PARKED.fetch_and(!bit, SeqCst) & bit != 0 {
        wake();
    }
}

pub(crate) fn wake() {
    SIGNAL.raise();
}

/// Forgets the parent's thread, in the child of a fork.
pub(crate) fn forget_inherited() {
    RUNNING.store(false, Relaxed);
    STARTERS.store(0, Relaxed);
    KEPT.store(false, Relaxed);
    PARKED.store(0, Relaxed);
}

pub(crate) fn keep() {
    // Under the lock, so that the thread is not just deciding to end.
    let link = LINK.lock();
    KEPT.store(true, SeqCst);
    drop(link);
    start();
    // Another thread may be starting it, and the caller is about to make that fail.
    while STARTERS.load(SeqCst) > 0 {
        let _ = rustix::thread::nanosleep(&NAP);
    }
}

/// Waits for the thread to end, now that it has nothing to look after.
pub(crate) fn stop() {
    KEPT.store(false, SeqCst);
    wake();
    let give_up = now() + SWEEP_EVERY;
    let mut is_running = RUNNING.load(SeqCst);
    while is_running && now() < give_up {
        // One nap more lets it through the C library's exit.
        is_running = RUNNING.load(SeqCst);
        let _ = rustix::thread::nanosleep(&NAP);
    }
}

/// Makes sure that the thread runs and knows of every lane. The caller holds no lock: this enters `malloc`.
pub(crate) fn start() -> bool {
    STARTERS.fetch_add(1, SeqCst);
    // Its bell is made here: on that thread it would take, for a moment, a number that the program has just closed.
    let spawn_with_bell = |cpus| Bell::borrow().is_some_and(|(bell, _)| spawn(cpus, bell));
    let runs = RUNNING.swap(true, SeqCst) || spawn_with_bell(process::housekeeping_cpus()) || spawn_with_bell(None);
    if !runs {
        RUNNING.store(false, SeqCst);
    }
    STARTERS.fetch_sub(1, SeqCst);
    runs
}

fn spawn(cpus: Option<&libc::cpu_set_t>, bell: Bell) -> bool {
    extern "C" fn entry(bell: *mut c_void) -> *mut c_void {
        let _ = rustix::thread::set_name(c"sidelane");
        crate::thread::current().is_background.set(true);
        process::start_thread();
        // SAFETY: `spawn` has given this thread the box.
        run(*unsafe { Box::from_raw(bell.cast()) });
        ptr::null_mut()
    }
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut all, mut saved) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is initialised by the call that first takes it. The new thread inherits the full mask.
    unsafe {
        let attributes = attributes.as_mut_ptr();
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        if let Some(cpus) = cpus {
            // Without these it gets the C library's stack, which always holds the program's thread-local storage.
            libc::pthread_attr_setstacksize(attributes, STACK);
            libc::pthread_attr_setaffinity_np(attributes, size_of_val(cpus), cpus);
        }
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), saved.as_mut_ptr());
        let bell = Box::into_raw(Box::new(bell));
        let error = libc::pthread_create(thread.as_mut_ptr(), attributes, entry, bell.cast());
        if error != 0 {
            drop(Box::from_raw(bell));
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut());
        libc::pthread_attr_destroy(attributes);
        error == 0
    }
}

struct Keeper {
    tick: Duration,
    next_sweep: Time,
    /// When the chores are next due: at the sweep, or before.
    next_chores: Time,
    sweeps: usize,
    /// When a lane last had a socket.
    last_busy: Time,
    /// When to look next for a waiter that the runtime cannot see, and how long the pause after that is.
    suspicion: (Time, Duration),
}

fn run(bell: Bell) {
    let start = now();
    let mut keeper = Keeper {
        tick: TICKS.0,
        next_sweep: start,
        next_chores: start,
        sweeps: 0,
        last_busy: start,
        suspicion: (start, SWEEP_EVERY),
    };
    let (mut fds, mut notices, mut has_news) = (Vec::new(), None, true);
    loop {
        let seen = SIGNAL.count();
        if has_news || now() >= keeper.next_chores {
            let Some(fd) = keeper.do_chores() else { return };
            notices = fd;
        }
        fds.clear();
        fds.push(sys::readable(notices.unwrap_or(-1)));
        let (parked, alarm) = keeper.tend_lanes(&mut fds);
        fds.push(sys::readable(bell.fd()));
        SIGNAL.enlist(&bell);
        if SIGNAL.count() == seen {
            let _ = sys::ppoll(&mut fds, &clock::until(alarm).into(), None);
        }
        SIGNAL.delist(&bell);
        if fds.last().is_some_and(|fd| fd.revents != 0) {
            bell.silence();
        }
        PARKED.store(0, SeqCst);
        parked.iter().for_each(|lane| lane.after_sleep(&fds, now()));
        has_news = fds[0].revents != 0 || SIGNAL.count() != seen || switch::errands::are_posted();
    }
}

impl Keeper {
    /// Returns the descriptor for notices, or `None` if the thread is to end.
    fn do_chores(&mut self) -> Option<Option<i32>> {
        let mut link = LINK.lock();
        link.read_notices();
        link.run_errands();
        let next_probe = link.probes.tend();
        link.release_orphans();
        let now = now();
        let mut is_neglected = false;
        if now >= self.next_sweep {
            let neglected = Time(now.0.saturating_sub(SWEEP_EVERY.as_nanos() as u64 / 2));
            (self.next_sweep, self.sweeps) = (now + SWEEP_EVERY, self.sweeps + 1);
            for lane in LaneSet::open().iter().filter(|lane| !lane.is_held_up(now)) {
                is_neglected |= link.sweep(lane, self.sweeps, now, neglected);
            }
            // A process ends with its last thread, which must not be this one.
            if LaneSet::open().iter().all(|lane| lane.last_driven() < neglected) && proc::is_last_thread() {
                link.hand_back_all(LaneSet::open(), Reason::Exiting);
                RUNNING.store(false, SeqCst);
                drop(link);
                switch::probes::await_probes();
                return None;
            }
            let is_busy = |lane: &'static Lane| {
                lane.is_held_up(now) || lane.lock().is_some_and(|engine| !engine.slots.is_empty())
            };
            if next_probe.is_some() || LaneSet::open().iter().any(is_busy) {
                self.last_busy = now;
            } else if now.since(self.last_busy) > LINGER {
                link.close_empty(LaneSet::open());
            }
        }
        if !link.needs_tending() && switch::queue::is_idle() && !KEPT.load(SeqCst) {
            // Under the lock, so that a promotion either is seen above or starts another thread.
            RUNNING.store(false, SeqCst);
            return None;
        }
        self.next_chores = self.next_sweep.min(next_probe.unwrap_or(Time::NEVER));
        if !link.put_off.is_empty() {
            self.next_chores = self.next_chores.min(now + TICKS.0);
        }
        let notices = link.notice_fd();
        drop(link);
        switch::restore_displaced();
        if switch::queue::serve() {
            self.next_chores = now;
        }
        if is_neglected && now >= self.suspicion.0 {
            self.suspicion = (now + self.suspicion.1, (2 * self.suspicion.1).min(Duration::from_secs(4)));
            process::look_for_unseen_use();
        }
        Some(notices)
    }

    /// Drives the lanes that nobody else does. Returns them, and when to wake.
    fn tend_lanes(&mut self, fds: &mut Vec<libc::pollfd>) -> (LaneSet, Time) {
        let now = now();
        let (mut parked, mut alarm, mut is_attended) = (LaneSet::EMPTY, self.next_chores, false);
        for lane in LaneSet::open().iter() {
            if !is_unattended(lane, now) {
                is_attended = true;
            } else if lane.has_sleepers() {
                // The sleeper's alarm knows nothing of what other threads have sent since.
                lane.settle_if_due(now);
                is_attended = true;
            } else {
                parked |= LaneSet::of(lane);
                PARKED.fetch_or(LaneSet::of(lane).bits(), SeqCst);
                lane.lock().into_iter().for_each(|mut engine| engine.drain(now));
                alarm = alarm.min(lane.prepare_sleep(fds, now));
            }
        }
        self.tick = if is_attended { (2 * self.tick).min(TICKS.1) } else { TICKS.0 / 2 };
        (parked, if is_attended { alarm.min(now + self.tick) } else { alarm })
    }
}
