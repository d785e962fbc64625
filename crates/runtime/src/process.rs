//! What holds for the whole process: its settings, its agent, and what a fork, an exec or an exit asks of its sockets.

use std::os::fd::{OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::io::{Errno, FdFlags, fcntl_getfd};
pub use sidelane_control::Refusal;
use sidelane_flow::{Reason, Settings};
use sidelane_sheet::Sheet;
pub use sidelane_sheet::Totals;

use crate::lane::{LANES, LaneSet};
use crate::os::clock::now;
use crate::os::lock::{Mutex, RawLock};
use crate::os::{bell, private, sys, thread};
use crate::switch::link::LINK;
use crate::switch::probes::await_probes;
use crate::wait::{epoll, epoll_wait};
use crate::{Socket, background, crowd, report, socket, switch};

/// How the runtime calls on whoever installed it. No lock is held during any of these.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Called first on the background thread.
    pub start_thread: fn(),
    /// Called before the first promotion.
    pub prepare: fn(),
    /// Looks for a way in which the process uses sockets unseen. If there is one, nothing is promoted any more.
    pub find_unseen_use: fn() -> Option<Reason>,
    /// Told of a refusal that the operator can mend. It may be called with the link to the agent locked.
    pub explain: fn(&Refusal),
}

impl Default for Hooks {
    fn default() -> Self {
        Self { start_thread: || {}, prepare: || {}, find_unseen_use: || None, explain: |_| {} }
    }
}

struct Installed {
    settings: Settings,
    hooks: Hooks,
    /// The CPUs that the process had at first, before it pinned a thread to spin on one.
    cpus: Option<libc::cpu_set_t>,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();
static PREPARED: AtomicBool = AtomicBool::new(false);
/// Moves whenever another process may have got the sockets.
static EPOCH: AtomicU64 = AtomicU64::new(1);
static HOLDS: AtomicU32 = AtomicU32::new(0);
static HELD_UNTIL: AtomicU64 = AtomicU64::new(0);
/// Why nothing is promoted any more. It is written with the link locked.
static FORBIDDEN: Mutex<Option<Reason>> = Mutex::new(None);

/// Fixes the settings, unless an earlier call has. Sockets may be followed from then on.
pub fn install(settings: Settings, hooks: Hooks) {
    // SAFETY: all zeros is an empty set, and the call writes no more than its size.
    let cpus = unsafe {
        let mut cpus: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&cpus), &raw mut cpus) == 0).then_some(cpus)
    };
    let profile = settings.profile;
    if INSTALLED.set(Installed { settings, hooks, cpus }).is_ok() {
        report::open(profile);
    }
}

/// Greets the agent on `stream`. Returns why nothing can be accelerated just now, if so.
pub fn join(stream: OwnedFd) -> Result<Option<Refusal>, Refusal> {
    LINK.lock().open(stream)
}

/// Shows the operator why the process accelerates nothing. The next promotion takes it back.
pub fn show_obstacle(reason: Reason) {
    report::sheet().inspect(|sheet| sheet.set_obstacle(Some(reason)));
}

/// What the process has bypassed so far, and why the rest was not.
pub fn totals() -> Option<Totals> {
    report::sheet().map(Sheet::totals)
}

#[inline]
fn installed() -> &'static Installed {
    INSTALLED.get().expect("the runtime is installed before a socket is followed")
}

/// The settings that were installed.
#[inline]
pub fn settings() -> &'static Settings {
    &installed().settings
}

/// Whether any lane is open.
#[inline]
pub fn has_lanes() -> bool {
    !LaneSet::open().is_empty()
}

pub(crate) fn housekeeping_cpus() -> Option<&'static libc::cpu_set_t> {
    installed().cpus.as_ref()
}

pub(crate) fn start_thread() {
    (installed().hooks.start_thread)();
}

pub(crate) fn prepare_for_promotion() {
    if !PREPARED.load(Relaxed) {
        (installed().hooks.prepare)();
        look_for_unseen_use();
        PREPARED.store(true, Relaxed);
    }
}

pub(crate) fn look_for_unseen_use() {
    if let Some(reason) = (installed().hooks.find_unseen_use)() {
        (installed().hooks.explain)(&reason.into());
        forbid(reason);
    }
}

pub(crate) fn explain(refusal: &Refusal) {
    use Reason::{
        DriverRefused, Fault, LoopbackDown, NoDescriptors, NoMemory, NoThread, OtherXdpProgram, TooManyLanes,
    };
    if [OtherXdpProgram, DriverRefused, LoopbackDown, TooManyLanes, NoDescriptors, NoMemory, NoThread, Fault]
        .contains(&refusal.reason)
    {
        (installed().hooks.explain)(refusal);
    }
}

/// Why nothing may be promoted now. The caller holds the link.
pub(crate) fn obstacle() -> Option<Reason> {
    FORBIDDEN.lock().or(is_held().then_some(Reason::Forked))
}

pub(crate) fn is_held() -> bool {
    let until = HELD_UNTIL.load(SeqCst);
    HOLDS.load(SeqCst) > 0 || (until != 0 && now().0 < until)
}

/// A stretch of time in which no process was started. A socket made in the current one is this process's alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u64);

impl Epoch {
    pub(crate) const UNKNOWN: Self = Self(0);

    /// To be read before the system call that makes a socket.
    #[inline]
    pub fn current() -> Self {
        let epoch = EPOCH.load(SeqCst);
        if is_held() { Self::UNKNOWN } else { Self(epoch) }
    }

    pub(crate) fn is_current(self) -> bool {
        self.0 == EPOCH.load(SeqCst)
    }
}

/// Hands every socket back and keeps them in the kernel until [`release`], for an exec, or a child that may use any.
pub fn hold() {
    HOLDS.fetch_add(1, SeqCst);
    EPOCH.fetch_add(1, SeqCst);
    LINK.lock().displace_all();
    await_probes();
}

/// As [`hold`], for a child that does nothing but execute a program. Of the process's `sockets`, it hands back only
/// those which that program gets: by a descriptor that stays open, or by one of those that are `copied` for it.
pub fn hold_for_spawn(sockets: impl Iterator<Item = Arc<Socket>>, copied: &[RawFd]) {
    HOLDS.fetch_add(1, SeqCst);
    let ended = EPOCH.fetch_add(1, SeqCst);
    let is_passed = |fd: &RawFd| {
        copied.contains(fd) || !fcntl_getfd(sys::borrow(*fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC))
    };
    for socket in sockets {
        let mut record = socket.record.lock();
        if record.fds.iter().any(is_passed) {
            drop(record);
            switch::displace(&socket);
        } else if record.alone_in == Epoch(ended) {
            record.alone_in = Epoch(ended + 1);
        }
    }
}

/// Ends a [`hold`] or a [`hold_for_spawn`].
pub fn release() {
    HOLDS.fetch_sub(1, SeqCst);
    background::wake();
}

/// A [`hold_for_spawn`] that lapses by itself, for a call that starts a process at once and then waits for it.
pub struct BriefHold(u64);

impl BriefHold {
    /// Hands back those of `sockets` that stay open across an exec.
    pub fn begin(sockets: impl Iterator<Item = Arc<Socket>>) -> Self {
        hold_for_spawn(sockets, &[]);
        let until = (now() + Duration::from_millis(250)).0;
        // Where two overlap, neither may end the other early.
        let overlaps = HELD_UNTIL.fetch_max(until, SeqCst) > now().0;
        release();
        Self(if overlaps { 0 } else { until })
    }

    /// Ends it before its time, once the process is known to have started.
    pub fn end(self) {
        let _ = HELD_UNTIL.compare_exchange(self.0, 0, SeqCst, SeqCst);
        background::wake();
    }
}

/// Hands every socket back, and promotes none from now on.
pub fn forbid(reason: Reason) {
    let mut link = LINK.lock();
    show_obstacle(*FORBIDDEN.lock().get_or_insert(reason));
    link.hand_back_all(LaneSet::open(), reason);
    drop(link);
    await_probes();
}

/// As [`forbid`], and returns only once the runtime has stopped making system calls of its own.
pub fn withdraw(reason: Reason) {
    forbid(reason);
    LINK.lock().leave();
    background::stop();
}

/// Starts the background thread now, and keeps it even while there is nothing to look after.
pub fn keep_thread() {
    background::keep();
}

/// Every lock but the link's, in their order.
fn locks() -> impl DoubleEndedIterator<Item = &'static RawLock> {
    let last = [
        &switch::queue::QUEUE.raw,
        &crowd::TRIAL.raw,
        &epoll_wait::KNOCKER.raw,
        &thread::CANCELLED.raw,
        &report::BOOK.raw,
        &private::NUMBERS.raw,
    ];
    LANES.iter().map(|lane| &lane.engine.raw).chain(&socket::LOCKS.locks).chain(&epoll::LOCKS.locks).chain(last)
}

/// Moves the runtime's descriptor away from `fd`, if one is there, so that `dup2` may replace it.
///
/// A thread that has read the old number may be about to use it. Each does so under a lock, which is waited for here.
/// The only calls that are made without one are a poll and a peek, which do the program's file no harm.
pub fn vacate(fd: RawFd) -> Result<(), Errno> {
    if private::renumber(fd)? {
        drop(LINK.lock());
        for lock in locks().chain(bell::locks()) {
            lock.acquire();
            // SAFETY: it has just been taken.
            unsafe { lock.release() };
        }
        // A sleeper knows the old number.
        bell::ring_all();
    }
    Ok(())
}

/// Hands every socket back and takes every lock. The same thread then forks, and calls [`after_fork`].
pub fn before_fork() {
    hold();
    let mut link = LINK.lock();
    link.bequeath();
    std::mem::forget(link);
    locks().for_each(RawLock::acquire);
}

/// Ends a fork, in the parent or in the child.
///
/// # Safety
/// This thread has called [`before_fork`], and nothing else of the runtime since.
pub unsafe fn after_fork(is_child: bool) {
    // SAFETY: `before_fork` took these.
    locks().rev().chain([&LINK.0.raw]).for_each(|lock| unsafe { lock.release() });
    if !is_child {
        LINK.lock().drop_bequest();
        return release();
    }
    LINK.0.raw.forget_contenders();
    let kept: Vec<_> = [report::reopen(), LINK.lock().inherit()].into_iter().flatten().collect();
    LANES.iter().for_each(|lane| lane.forget_inherited());
    *epoll_wait::KNOCKER.lock() = None;
    thread::CANCELLED.lock().clear();
    bell::forget_inherited();
    crowd::forget_inherited();
    switch::queue::forget_inherited();
    background::forget_inherited();
    private::close_inherited(&kept);
    HOLDS.store(0, SeqCst);
    HELD_UNTIL.store(0, SeqCst);
}
