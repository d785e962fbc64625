//! Calls on an epoll set. Its lanes and its kernel side share one wait.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Errno;
use sidelane_flow::{Reason, Time};

use super::pause::{Awaited, Limit, Wait, Woken, block};
use crate::entry::{Interrupted, Stop, hand_back};
use crate::os::bell::Signal;
use crate::os::clock::now;
pub use crate::os::proc::inodes_in_set;
use crate::os::sys::{self, Event};
use crate::policy::Batching;
use crate::runtime;
use crate::state::kernel_set::{Operation, without_knocks};
use crate::state::place::Place;
use crate::state::socket::Epoll;
use crate::switch::lending;
use crate::thread::{self, Thread};

/// Set where a seccomp filter forbids `epoll_pwait2`.
static NO_PWAIT2: AtomicBool = AtomicBool::new(false);

pub(super) struct Waiting<'a> {
    epoll: &'a Epoll,
    seen: u32,
    kernel: Option<libc::pollfd>,
}

impl<'a> Waiting<'a> {
    /// For what its lanes report from now on.
    #[inline]
    pub(super) fn for_lanes(epoll: &'a Epoll) -> Self {
        Self { epoll, seen: epoll.signal.count(), kernel: None }
    }
}

impl Awaited for Waiting<'_> {
    #[inline]
    fn has_changed(&self) -> bool {
        self.epoll.signal.count() != self.seen
    }

    fn each_signal(&self, visit: &mut dyn FnMut(&Signal)) {
        visit(&self.epoll.signal);
    }

    fn kernel_fds(&self) -> &[libc::pollfd] {
        self.kernel.as_slice()
    }
}

/// Waits as `epoll_pwait2` does on `fd`, a descriptor of this set. It never answers [`Stop::Kernel`].
#[inline(always)]
pub fn wait(epoll: &Epoll, fd: RawFd, events: &mut [MaybeUninit<Event>], limit: Limit) -> Result<usize, Stop> {
    let thread = thread::current();
    // This much is all that a process in the kernel runs, and on a crowded core each line of it is a cache miss.
    match sleep_in_kernel(epoll, fd, events, thread, limit).transpose()? {
        Some(count) if count > 0 || now() >= limit.deadline => {
            thread.batching.set(Batching::after_wait(count));
            Ok(count)
        }
        _ => wait_anyhow(epoll, fd, events, thread, limit),
    }
}

#[inline(never)]
fn wait_anyhow(
    epoll: &Epoll,
    fd: RawFd,
    events: &mut [MaybeUninit<Event>],
    thread: &Thread,
    limit: Limit,
) -> Result<usize, Stop> {
    recall(epoll);
    let mut wait = Wait::new(limit, now());
    let mut waiting = Waiting { epoll, seen: 0, kernel: Some(sys::readable(fd)) };
    let mut asks_kernel = thread.touched_kernel.take() || wait.now.0 >= epoll.kernel.due.load(Relaxed);
    loop {
        let lanes = epoll.lanes();
        wait.drive(lanes);
        waiting.seen = epoll.signal.count();
        if lanes.is_empty() {
            wait.forget_lanes();
        }
        let count = match sleep_in_kernel(epoll, fd, events, thread, limit) {
            Some(count) => count?,
            None => gather(epoll, fd, events, asks_kernel, wait.now)?,
        };
        thread.batching.set(Batching::after_wait(count));
        if count > 0 {
            return Ok(count);
        }
        wait.refresh();
        // Now, just after the application has sent, is when a look at the kernel delays nothing.
        let half_due = (wait.now + thread.kernel_interval(wait.now) / 2).0 >= epoll.kernel.due.load(Relaxed);
        let is_last = wait.now >= limit.deadline;
        if !asks_kernel && (half_due || is_last || lanes != epoll.lanes()) && epoll.mixed.load(SeqCst) {
            asks_kernel = true;
            continue;
        }
        asks_kernel = match wait.pause(epoll.lanes(), &waiting) {
            Woken::Lane => false,
            Woken::Kernel => true,
            Woken::TimedOut => return Ok(0),
            Woken::Interrupted if limit.deadline == Time(0) => return Ok(0),
            Woken::Interrupted => return Err(Stop::Interrupted(Interrupted { restartable: false })),
        };
    }
}

/// Collects the events that there are now.
#[inline]
fn gather(
    epoll: &Epoll,
    fd: RawFd,
    events: &mut [MaybeUninit<Event>],
    asks_kernel: bool,
    now: Time,
) -> Result<usize, Errno> {
    if let owed @ 1.. = epoll.kernel.crowded_out.load(Relaxed) {
        let count = epoll.harvest(events, None);
        epoll.kernel.crowded_out.store(if count < events.len() { 0 } else { owed.saturating_sub(count) }, Relaxed);
        if count > 0 {
            return Ok(count);
        }
    }
    let (mut count, admissions) = (0, epoll.admissions.load(SeqCst));
    if asks_kernel || !epoll.mixed.load(SeqCst) {
        count = without_knocks(epoll.kernel.ask(|| sys::epoll_wait(fd, events, None))?, events);
        // A kernel that has events is asked again at once: they may be level-triggered, or have company.
        let thread = thread::current();
        (count > 0).then(|| thread.kernel_heard.set(now));
        epoll.kernel.due.store(if count > 0 { 0 } else { (now + thread.kernel_interval(now)).0 }, Relaxed);
        if count > 0 {
            epoll.kernel.crowded_out.store(epoll.backlog().saturating_sub(events.len() - count), Relaxed);
        }
    }
    if epoll.nests.load(SeqCst) {
        let (reported, room) = events.split_at_mut(count);
        // SAFETY: the kernel has written these.
        count += epoll.harvest_children(unsafe { &*(std::ptr::from_ref(reported) as *const [Event]) }, room);
    }
    Ok(count + epoll.harvest(&mut events[count..], (count > 0).then_some(admissions)))
}

/// Leaves the wait to the kernel if it holds the whole set, so that such a wait costs one system call as ever.
#[inline(always)]
fn sleep_in_kernel(
    epoll: &Epoll,
    fd: RawFd,
    events: &mut [MaybeUninit<Event>],
    thread: &Thread,
    limit: Limit,
) -> Option<Result<usize, Errno>> {
    let side = &epoll.kernel;
    let is_plain = || !epoll.mixed.load(SeqCst) && !side.knocking.load(SeqCst);
    if !is_plain() || NO_PWAIT2.load(Relaxed) || limit.deadline == Time(0) {
        return None;
    }
    runtime::current().collect_lane();
    side.waiters.fetch_add(1, SeqCst);
    let result = is_plain()
        .then(|| block(thread, limit, |timeout, mask| side.ask(|| sys::epoll_wait(fd, events, Some((timeout, mask))))));
    if side.waiters.fetch_sub(1, SeqCst) == 1 && side.knocking.load(SeqCst) {
        side.stop_knocking();
    }
    side.due.store(0, Relaxed);
    match result? {
        Ok(count) => Some(Ok(without_knocks(count, events))),
        Err(Errno::NOSYS | Errno::PERM) => {
            NO_PWAIT2.store(true, Relaxed);
            None
        }
        Err(Errno::INTR) => None,
        Err(errno) => Some(Err(errno)),
    }
}

/// `epoll_ctl` for another set, `child`, whose descriptor is `fd`.
pub fn control_child(epoll: &Arc<Epoll>, child: &Arc<Epoll>, fd: RawFd, operation: Operation) -> Result<(), Errno> {
    recall(child);
    epoll.control_child(child, fd, operation)
}

/// Has a thread that spins on the set look at its kernel side now, where the caller has just made something ready.
pub fn heed_kernel(epoll: &Epoll) {
    epoll.kernel.due.store(0, Relaxed);
    epoll.signal.raise();
}

/// Notes that the set is used where the runtime cannot see. Its sockets then stay in the kernel.
pub fn escape(epoll: &Epoll) {
    epoll.passed.store(true, SeqCst);
    epoll.sockets().iter().for_each(|socket| hand_back(socket, Reason::UnusualEpoll));
}

/// Notes that `fd` is about to be closed.
pub fn closing(epoll: &Epoll, fd: RawFd) {
    if epoll.has_one_descriptor() {
        // A forked child may go on with the set, and nothing could be put into it for that later.
        let runtime = runtime::current();
        let in_lanes = epoll.sockets().into_iter().filter(|socket| matches!(socket.place.get(), Place::Lane(..)));
        in_lanes.filter(|socket| !runtime.has_alone(socket)).for_each(|socket| runtime.displace(&socket));
    }
    epoll.closing(fd);
}

/// To use a set that came with a fork is to use its sockets.
#[inline]
pub(super) fn recall(epoll: &Epoll) {
    #[cold]
    fn recall_sockets(epoll: &Epoll) {
        let sockets = epoll.sockets();
        lending::recall(&mut runtime::current().link.lock(), sockets.iter().map(|socket| &**socket));
        epoll.children().iter().for_each(|(_, child)| recall(child));
        epoll.is_inherited.store(false, SeqCst);
    }
    if epoll.is_inherited.load(Relaxed) {
        recall_sockets(epoll);
    }
}
