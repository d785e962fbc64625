//! The one way to wait: spin on the rings, look at the kernel now and then, and at last sleep in `ppoll`.

use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::io::Errno;
use sidelane_flow::Time;
use sidelane_ring::Sleep;

use crate::lane::{Ends, Lane, Watch};
use crate::os::bell::{Bell, Signal};
use crate::os::clock::{self, now};
use crate::os::sys::{self, Signals};
use crate::runtime::{self, Runtime};
use crate::setup::settings;
use crate::state::lane_set::{LaneSet, MOST_LANES};
use crate::thread::{self, Thread};

/// Looks at the rings between two readings of the clock.
const BURST: u32 = 64;
/// How long a thread sleeps when it has no bell.
const NAP: Duration = Duration::from_millis(1);

/// A `dup2` may put something else under the number of the very bell that a thread sleeps on.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// What bounds a wait.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// When it gives up. Zero means that it does not wait at all.
    pub deadline: Time,
    /// The thread's signal mask for its length, as for `ppoll`: signal `n` is bit `n - 1`.
    pub mask: Option<u64>,
}

impl Limit {
    /// Gives up after `timeout`, or never.
    #[inline]
    pub fn after(timeout: Option<Duration>) -> Self {
        Self::counted_from(now, timeout)
    }

    #[inline]
    pub(crate) fn counted_from(start: impl FnOnce() -> Time, timeout: Option<Duration>) -> Self {
        let deadline = match timeout {
            None => Time::NEVER,
            Some(Duration::ZERO) => Time(0),
            Some(timeout) => start() + timeout,
        };
        Self { deadline, mask: None }
    }
}

/// What a thread waits for, beside frames.
pub(crate) trait Awaited {
    /// Whether any of its signals has been raised since the caller last looked.
    fn has_changed(&self) -> bool;
    fn each_signal(&self, visit: &mut dyn FnMut(&Signal));
    /// The kernel's descriptors in this wait.
    fn kernel_fds(&self) -> &[libc::pollfd];
}

/// Why a pause ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Woken {
    /// A ring has frames, or a signal was raised.
    Lane,
    /// It is time to look at the kernel's descriptors.
    Kernel,
    TimedOut,
    Interrupted,
}

/// The span in which a call spins.
#[derive(Clone, Copy)]
pub(crate) struct Spin {
    pub(crate) began: Time,
    pub(crate) until: Time,
}

/// One call's wait, which may take many pauses.
pub(crate) struct Wait {
    runtime: &'static Runtime,
    thread: &'static Thread,
    pub(super) limit: Limit,
    /// The latest reading of the clock.
    pub(crate) now: Time,
    /// When its spin ends, once that has begun.
    spin_until: Option<Time>,
    /// Whether it has spun since it last slept.
    has_spun: bool,
    kernel_due: Time,
    watched: LaneSet,
    watches: ArrayVec<Watched, MOST_LANES>,
}

struct Watched {
    lane: &'static Lane,
    rings: Arc<Watch>,
    pipes: Ends,
    departures: u32,
}

impl Watched {
    #[inline(always)]
    fn has_news(&self) -> bool {
        self.rings.pending() || self.pipes.iter().any(|end| end.has_news())
    }
}

impl Wait {
    #[inline]
    pub(crate) fn new(limit: Limit, now: Time) -> Self {
        Self {
            runtime: runtime::current(),
            thread: thread::current(),
            limit,
            now,
            spin_until: None,
            has_spun: false,
            kernel_due: Time::NEVER,
            watched: LaneSet::EMPTY,
            watches: ArrayVec::new(),
        }
    }

    /// Goes on with a spin that a call has begun, if it has.
    #[inline]
    pub(crate) fn resuming(mut self, spin: Option<Spin>) -> Self {
        (self.spin_until, self.has_spun) =
            (spin.map(|spin| spin.until), spin.is_some_and(|spin| spin.until > spin.began));
        self
    }

    /// Returns when the caller should look again. It must then drive `lanes`.
    #[inline]
    pub(crate) fn pause(&mut self, lanes: LaneSet, awaited: &impl Awaited) -> Woken {
        if lanes != self.watched {
            self.watch(lanes);
        }
        let blocked = self.limit.mask.unwrap_or(0);
        loop {
            if self.thread.is_interrupted(blocked) {
                return Woken::Interrupted;
            }
            if self.is_over() {
                return Woken::TimedOut;
            }
            for Watched { lane, .. } in &self.watches {
                lane.tend(self.now);
            }
            if self.forget_departed() {
                return Woken::Lane;
            }
            self.runtime.serve_if_overdue(self.now);
            self.runtime.collect_lane();
            if lanes.is_empty() || self.spin_until.is_none_or(|until| self.now >= until) {
                return self.sleep(awaited);
            }
            if self.now >= self.kernel_due {
                self.kernel_due = self.now + self.thread.kernel_interval(self.now);
                if let Some(mask) = &self.limit.mask {
                    // Lets in the signals that only this wait unblocks.
                    let _ = sys::ppoll(&mut [], &sys::NO_TIME.into(), Some(mask));
                }
                if !awaited.kernel_fds().is_empty() {
                    return Woken::Kernel;
                }
            }
            self.has_spun = true;
            for _ in 0..BURST {
                if self.watches.iter().any(Watched::has_news) || awaited.has_changed() {
                    return Woken::Lane;
                }
            }
            self.now = now();
        }
    }

    /// Takes in the frames that have come to `lanes`.
    #[inline]
    pub(crate) fn drive(&self, lanes: LaneSet) {
        self.runtime.lanes.among(lanes).for_each(|lane| lane.drive(self.now));
    }

    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.now >= self.limit.deadline
    }

    /// Reads the clock after a pause that brought nothing, so that other flows' frames cannot stop time.
    #[inline]
    pub(crate) fn refresh(&mut self) {
        self.now = now();
    }

    /// Lets go of the lanes' rings, which may be closed during a long sleep.
    pub(crate) fn forget_lanes(&mut self) {
        self.watched = LaneSet::EMPTY;
        self.watches.clear();
    }

    /// Lets go of the rings if a lane has, since they would keep the next agent from binding their queues.
    #[inline]
    fn forget_departed(&mut self) -> bool {
        let has_departed = self.watches.iter().any(|watched| watched.lane.departures() != watched.departures);
        if has_departed {
            self.forget_lanes();
        }
        has_departed
    }

    fn watch(&mut self, lanes: LaneSet) {
        self.spin_until.get_or_insert_with(|| self.thread.spin_until(settings(), self.now));
        self.kernel_due = self.kernel_due.min(self.now + self.thread.kernel_interval(self.now));
        self.watched = lanes;
        self.watches.clear();
        let watched = |lane: &'static Lane| {
            lane.watch().map(|(rings, pipes, departures)| Watched { lane, rings, pipes, departures })
        };
        self.watches.extend(self.runtime.lanes.among(lanes).filter_map(watched));
    }

    #[cold]
    fn sleep(&mut self, awaited: &impl Awaited) -> Woken {
        if std::mem::take(&mut self.has_spun) && !self.watches.is_empty() {
            self.thread.spinning.borrow_mut().miss();
        }
        let bell = Bell::borrow();
        let kernel = awaited.kernel_fds().len();
        let mut fds = Vec::with_capacity(kernel + 8);
        fds.extend(awaited.kernel_fds());
        let mut alarm = self.limit.deadline.min(self.now + LONGEST_SLEEP);
        for Watched { lane, .. } in &self.watches {
            alarm = alarm.min(lane.prepare_sleep(Sleep::InPoll, &mut fds, self.now));
        }
        match &bell {
            Some((bell, fd)) => {
                fds.push(sys::readable(*fd));
                awaited.each_signal(&mut |signal| signal.enlist(bell));
            }
            None => alarm = alarm.min(self.now + NAP),
        }
        let slept =
            block(self.thread, Limit { deadline: alarm, ..self.limit }, |timeout, mask| match awaited.has_changed() {
                true => Ok(0),
                false => sys::ppoll(&mut fds, timeout, mask),
            });
        if let Some((bell, _)) = &bell {
            awaited.each_signal(&mut |signal| signal.delist(bell));
            if fds.last().is_some_and(|fd| fd.revents != 0) {
                bell.silence();
            }
        }
        self.now = now();
        for Watched { lane, .. } in &self.watches {
            lane.after_sleep(&fds[kernel..], self.now);
        }
        self.forget_departed();
        // A failed `ppoll` is the caller's to report, from its own look at the kernel.
        let failed = slept.is_err_and(|errno| errno != Errno::INTR);
        if failed || fds[..kernel].iter().any(|fd| fd.revents != 0) { Woken::Kernel } else { Woken::Lane }
    }
}

/// Makes a blocking system call that a signal ends, however shortly before the call it comes.
#[inline(always)]
pub(crate) fn block(
    thread: &Thread,
    limit: Limit,
    call: impl FnOnce(&std::cell::Cell<libc::timespec>, Option<&Signals>) -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    thread.timeout.set(clock::until(limit.deadline));
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
    if thread.is_interrupted(limit.mask.unwrap_or(0)) {
        return Err(Errno::INTR);
    }
    call(&thread.timeout, limit.mask.as_ref())
}
