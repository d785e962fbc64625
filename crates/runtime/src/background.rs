//! The thread that looks after the lanes while the application does not.
//!
//! While the application drives a lane or sleeps on it, this thread only checks at a slow tick that it still does:
//! sleeping on the same rings would cost a wake-up for every frame, perhaps on the application's own core. The thread
//! ends when there is nothing left to look after.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_flow::{Reason, Time};
use sidelane_linux::seccomp;
use sidelane_ring::Sleep;

use crate::lane::Lane;
use crate::os::bell::Bell;
use crate::os::clock::{self, now};
use crate::os::{proc, sys};
use crate::runtime::{self, Background, Runtime};
use crate::setup;
use crate::state::lane_set::LaneSet;
use crate::switch::{chores, grants, moves, pausing, timers};

/// The tick doubles between these. The longest is well within the 40 ms by which Linux itself delays an ACK.
const TICKS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(16));
const SWEEP_EVERY: Duration = Duration::from_millis(250);
/// How long lanes are kept without a socket. Opening one takes milliseconds.
const LINGER: Duration = Duration::from_secs(2);
/// After starting a process, a thread that shares this one's core gets so long to read what has come meanwhile.
const CATCHING_UP: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_millis(2);
const STACK: usize = 256 << 10;

/// Starts the thread now, and keeps it even while there is nothing to look after.
pub(crate) fn keep(runtime: &Runtime) {
    // Under the lock, so that the thread is not just deciding to end.
    let link = runtime.link.lock();
    runtime.background.is_kept.store(true, SeqCst);
    drop(link);
    start(runtime);
    // Another thread may be starting it, and the caller is about to make that fail.
    while runtime.background.starters.load(SeqCst) > 0 {
        clock::sleep(NAP);
    }
}

/// Waits for the thread to end, now that it has nothing to look after.
pub(crate) fn stop(runtime: &Runtime) {
    runtime.background.is_kept.store(false, SeqCst);
    runtime.wake();
    let give_up = now() + SWEEP_EVERY;
    let mut is_running = runtime.background.is_running.load(SeqCst);
    while is_running && now() < give_up {
        // One nap more lets it through the C library's exit.
        is_running = runtime.background.is_running.load(SeqCst);
        clock::sleep(NAP);
    }
}

/// Makes sure that the thread runs and knows of every lane. The caller holds no lock: this enters `malloc`.
pub(crate) fn start(runtime: &Runtime) -> bool {
    let Background { is_running, starters, .. } = &runtime.background;
    starters.fetch_add(1, SeqCst);
    // Its bell is made here: on that thread it would take, for a moment, a number that the program has just closed.
    let spawn_with_bell = |cpus| Bell::borrow().is_some_and(|(bell, _)| spawn(cpus, bell));
    let runs = is_running.swap(true, SeqCst) || spawn_with_bell(setup::housekeeping_cpus()) || spawn_with_bell(None);
    if !runs {
        is_running.store(false, SeqCst);
    }
    starters.fetch_sub(1, SeqCst);
    runs
}

/// Whether a new thread needs moving to `cpus`, and no seccomp filter would kill the process for that.
fn may_move_to(cpus: &libc::cpu_set_t) -> bool {
    // SAFETY: all zeros is an empty set, and the call writes no more than its size.
    let is_there = unsafe {
        let mut own: libc::cpu_set_t = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&own), &raw mut own) == 0 && libc::CPU_EQUAL(&own, cpus)
    };
    !is_there && seccomp::allows_affinity()
}

fn spawn(cpus: Option<&libc::cpu_set_t>, bell: Bell) -> bool {
    extern "C" fn entry(bell: *mut c_void) -> *mut c_void {
        let _ = rustix::thread::set_name(c"sidelane");
        crate::thread::current().is_background.set(true);
        (setup::hooks().start_thread)();
        // SAFETY: `spawn` has given this thread the box.
        run(runtime::current(), *unsafe { Box::from_raw(bell.cast()) });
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
            if may_move_to(cpus) {
                libc::pthread_attr_setaffinity_np(attributes, size_of_val(cpus), cpus);
            }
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
    runtime: &'static Runtime,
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

fn run(runtime: &'static Runtime, bell: Bell) {
    let start = now();
    let mut keeper = Keeper {
        runtime,
        tick: TICKS.0,
        next_sweep: start,
        next_chores: start,
        sweeps: 0,
        last_busy: start,
        suspicion: (start, SWEEP_EVERY),
    };
    let (requests, mut fds, mut news, mut has_news) = (runtime.lanes.requests, Vec::new(), [-1; 2], true);
    loop {
        let seen = requests.signal.count();
        if has_news || now() >= keeper.next_chores {
            let Some(sources) = keeper.do_chores() else { return };
            news = sources;
        }
        fds.clear();
        fds.extend(news.map(sys::readable));
        let (parked, alarm) = keeper.tend_lanes(&mut fds);
        fds.push(sys::readable(bell.fd()));
        requests.signal.enlist(&bell);
        if requests.signal.count() == seen {
            let _ = sys::ppoll(&mut fds, &clock::until(alarm).into(), None);
        }
        requests.signal.delist(&bell);
        if fds.last().is_some_and(|fd| fd.revents != 0) {
            bell.silence();
        }
        for lane in runtime.lanes.among(parked) {
            lane.is_parked.store(false, SeqCst);
            lane.after_sleep(&fds, now());
        }
        has_news = fds[..news.len()].iter().any(|fd| fd.revents != 0)
            || requests.signal.count() != seen
            || requests.are_posted();
    }
}

impl Keeper {
    /// Returns the descriptors to listen on, or `None` if the thread is to end.
    fn do_chores(&mut self) -> Option<[RawFd; 2]> {
        let (runtime, lanes) = (self.runtime, self.runtime.lanes);
        let mut link = runtime.link.lock();
        chores::read_notices(&mut link);
        chores::serve_children(&mut link);
        chores::serve_lanes(&mut link);
        chores::rescue(&mut link);
        grants::release_orphans(&mut link);
        grants::unpack(&mut link);
        let now = now();
        let mut is_neglected = false;
        if now >= self.next_sweep {
            let neglected = Time(now.0.saturating_sub(SWEEP_EVERY.as_nanos() as u64 / 2));
            (self.next_sweep, self.sweeps) = (now + SWEEP_EVERY, self.sweeps + 1);
            for lane in lanes.among(lanes.with_pipes()).filter(|lane| !lane.is_held_up(now)) {
                self.next_sweep = chores::review_pipes(&mut link, lane, now).min(self.next_sweep);
            }
            for lane in lanes.each_open().filter(|lane| !lane.is_held_up(now)) {
                is_neglected |= chores::sweep(&mut link, lane, self.sweeps, now, neglected);
            }
            // A process ends with its last thread, which must not be this one.
            if lanes.each_open().all(|lane| lane.last_driven() < neglected) && proc::is_last_thread() {
                moves::hand_back_all(&mut link, lanes.open_set(), Reason::Exiting);
                timers::end_all(&mut link);
                link.close_inbox();
                runtime.background.is_running.store(false, SeqCst);
                return None;
            }
            let is_busy = |lane: &'static Lane| {
                lane.is_held_up(now) || lane.lock().is_some_and(|engine| !engine.slots.is_empty())
            };
            if lanes.each_open().any(is_busy) {
                self.last_busy = now;
            } else if now.since(self.last_busy) > LINGER {
                grants::close_empty(&mut link, lanes.open_set());
            }
        }
        if runtime.queue.entries.lock().is_empty() {
            grants::cancel_order(&mut link);
        }
        if !link.needs_tending() && !runtime.background.is_kept.load(SeqCst) {
            // Under both locks, so that a promotion either is seen here or starts another thread.
            let entries = runtime.queue.entries.lock();
            if entries.is_empty() {
                link.review_lanes_at_hand();
                runtime.background.is_running.store(false, SeqCst);
                return None;
            }
        }
        self.next_chores = self.next_sweep.min(timers::review(&mut link, now));
        self.next_chores = self.next_chores.min(pausing::end_wait_for_exec(&mut link, now));
        // The child of a `vfork` cannot wake this thread.
        if !link.put_off.is_empty() || runtime.gate.is_held() {
            self.next_chores = self.next_chores.min(now + TICKS.0);
        }
        let news = link.news();
        drop(link);
        match runtime.gate.released_at() + CATCHING_UP {
            due if now < due => self.next_chores = self.next_chores.min(due),
            _ => restore_displaced(runtime),
        }
        let next_due = runtime.queue.serve(&runtime.link, runtime.delivery, || runtime.prepare());
        self.next_chores = self.next_chores.min(next_due);
        if is_neglected && now >= self.suspicion.0 {
            self.suspicion = (now + self.suspicion.1, (2 * self.suspicion.1).min(Duration::from_secs(4)));
            runtime.look_for_unseen_use();
        }
        Some(news)
    }

    /// Drives the lanes that nobody else does. Returns them, and when to wake.
    fn tend_lanes(&mut self, fds: &mut Vec<libc::pollfd>) -> (LaneSet, Time) {
        let now = now();
        let (mut parked, mut alarm, mut is_attended) = (LaneSet::EMPTY, self.next_chores, false);
        let mut needs_tick = false;
        for lane in self.runtime.lanes.among(self.runtime.lanes.with_rings()) {
            if !lane.is_unattended(now) || lane.has_sleepers() {
                // A sleeper's alarm knows nothing of what other threads have sent since.
                lane.is_unattended(now).then(|| lane.settle_if_due(now));
                is_attended = true;
                needs_tick |= self.tick < TICKS.1 || !lane.rely_on_watchdog(fds, now);
            } else {
                parked |= lane.set();
                lane.is_parked.store(true, SeqCst);
                lane.lock().into_iter().for_each(|mut engine| engine.drain(now));
                alarm = alarm.min(lane.prepare_sleep(Sleep::InPoll, fds, now));
            }
        }
        self.tick = if is_attended { (2 * self.tick).min(TICKS.1) } else { TICKS.0 / 2 };
        (parked, if needs_tick { alarm.min(now + self.tick) } else { alarm })
    }
}

/// Queues the connections that another process displaced, as each is this process's alone again.
fn restore_displaced(runtime: &Runtime) {
    let mut link = runtime.link.lock();
    link.send_farewells();
    if link.displaced.is_empty() || link.obstacle() == Some(Reason::Forked) {
        return;
    }
    let mut displaced = std::mem::take(&mut link.displaced);
    drop(link);
    displaced.retain(|(socket, shard)| {
        let Some(socket) = socket.upgrade() else { return false };
        if socket.record.lock().watched {
            return !socket.is_pinned();
        }
        if socket.enter_queue(None) {
            runtime.queue.push(&socket, None, *shard, now());
        }
        false
    });
    runtime.link.lock().displaced.append(&mut displaced);
}
