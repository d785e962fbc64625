//! `epoll_wait`: how a set's lanes and its kernel side share one wait.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::thread::futex;
use sidelane_flow::Time;

use super::epoll::{Epoll, Event, Operation};
use super::{Awaited, Interrupted, KERNEL_INTERVAL, Limit, Wait, Woken};
use crate::os::bell::Signal;
use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::os::private::PrivateFd;
use crate::os::{proc, sys};
use crate::policy::Batching;
use crate::{Stop, thread};

/// The data of [`KNOCKER`]'s events: no pointer, and no number that a program would pick.
const KNOCK: u64 = u64::from_be_bytes(*b"\xf1sidelan");

/// An eventfd that is always readable. It is put into a kernel set to get the threads that sleep there out.
pub(crate) static KNOCKER: Mutex<Option<PrivateFd>> = Mutex::new(None);
/// Set where a seccomp filter forbids `epoll_pwait2`.
static NO_PWAIT2: AtomicBool = AtomicBool::new(false);

/// What is known of the kernel's side of a set.
#[derive(Default)]
pub(super) struct KernelSide {
    /// Threads that are asleep in the kernel's `epoll_wait`, where no bell reaches them.
    waiters: AtomicU32,
    knocking: AtomicBool,
    /// Threads that are in the kernel's `epoll_wait`, asleep or not, and whether more are kept out.
    askers: AtomicU32,
    barred: AtomicU32,
    /// When to ask the kernel even though lanes have events to report.
    due: AtomicU64,
    /// Whether the kernel's events took all the room last time, so that it is the lanes' turn.
    crowded_out: AtomicBool,
}

impl KernelSide {
    pub(super) fn forget_waiters(&self) {
        self.waiters.store(0, Relaxed);
        self.askers.store(0, Relaxed);
        self.knocking.store(false, Relaxed);
    }

    /// Makes a call that may use up one-shot events.
    #[inline]
    fn ask<R>(&self, call: impl FnOnce() -> R) -> R {
        self.askers.fetch_add(1, SeqCst);
        while self.barred.load(SeqCst) != 0 {
            let _ = futex::wait(
                &self.barred,
                futex::Flags::PRIVATE,
                1,
                Some(&futex::Timespec { tv_sec: 0, tv_nsec: 100_000 }),
            );
        }
        let result = call();
        self.askers.fetch_sub(1, SeqCst);
        result
    }
}

struct Waiting<'a> {
    epoll: &'a Epoll,
    seen: u32,
    kernel: [libc::pollfd; 1],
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
        &self.kernel
    }
}

impl Epoll {
    /// Waits as `epoll_pwait2` does on `fd`, a descriptor of this set. It never answers [`Stop::Kernel`].
    pub fn wait(&self, fd: RawFd, events: &mut [MaybeUninit<Event>], limit: Limit) -> Result<usize, Stop> {
        let thread = thread::current();
        let mut wait = Wait::new(limit, now());
        let mut waiting = Waiting { epoll: self, seen: 0, kernel: [sys::readable(fd)] };
        let mut asks_kernel = thread.touched_kernel.take() || wait.now.0 >= self.kernel.due.load(Relaxed);
        loop {
            let lanes = self.lanes();
            lanes.iter().for_each(|lane| lane.drive(wait.now));
            waiting.seen = self.signal.count();
            let count = match self.sleep_in_kernel(fd, events, &mut wait) {
                Some(count) => count?,
                None => self.gather(fd, events, asks_kernel, wait.now)?,
            };
            thread.batching.set(Batching::after_wait(count));
            if count > 0 {
                return Ok(count);
            }
            wait.refresh();
            // Now, just after the application has sent, is when a look at the kernel delays nothing.
            let half_due = (wait.now + KERNEL_INTERVAL / 2).0 >= self.kernel.due.load(Relaxed);
            let is_last = wait.now >= limit.deadline;
            if !asks_kernel && (half_due || is_last || lanes != self.lanes()) && self.mixed.load(SeqCst) {
                asks_kernel = true;
                continue;
            }
            asks_kernel = match wait.pause(self.lanes(), &waiting) {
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
        &self,
        fd: RawFd,
        events: &mut [MaybeUninit<Event>],
        asks_kernel: bool,
        now: Time,
    ) -> Result<usize, Errno> {
        if self.kernel.crowded_out.load(Relaxed) {
            self.kernel.crowded_out.store(false, Relaxed);
            let count = self.harvest(events, None);
            if count > 0 {
                return Ok(count);
            }
        }
        let (mut count, admissions) = (0, self.admissions.load(SeqCst));
        if asks_kernel || !self.mixed.load(SeqCst) {
            count = without_knocks(self.kernel.ask(|| sys::epoll_wait(fd, events, None))?, events);
            // A kernel that has events is asked again at once: they may be level-triggered, or have company.
            self.kernel.due.store(if count > 0 { 0 } else { (now + KERNEL_INTERVAL).0 }, Relaxed);
            self.kernel.crowded_out.store(count == events.len(), Relaxed);
        }
        if self.nests.load(SeqCst) {
            let (reported, room) = events.split_at_mut(count);
            // SAFETY: the kernel has written these.
            count += self.harvest_children(unsafe { &*(std::ptr::from_ref(reported) as *const [Event]) }, room);
        }
        Ok(count + self.harvest(&mut events[count..], (count > 0).then_some(admissions)))
    }

    /// Leaves the wait to the kernel if it holds the whole set, so that such a wait costs one system call as ever.
    #[inline]
    fn sleep_in_kernel(
        &self,
        fd: RawFd,
        events: &mut [MaybeUninit<Event>],
        wait: &mut Wait,
    ) -> Option<Result<usize, Errno>> {
        let side = &self.kernel;
        let is_plain = || !self.mixed.load(SeqCst) && !side.knocking.load(SeqCst);
        if !is_plain() || NO_PWAIT2.load(Relaxed) || wait.limit.deadline == Time(0) {
            return None;
        }
        wait.forget_lanes();
        side.waiters.fetch_add(1, SeqCst);
        let result = is_plain().then(|| {
            wait.block(wait.limit.deadline, |timeout, mask| {
                side.ask(|| sys::epoll_wait(fd, events, Some((timeout, mask))))
            })
        });
        if side.waiters.fetch_sub(1, SeqCst) == 1 && side.knocking.load(SeqCst) {
            self.stop_knocking();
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

    /// Takes a one-shot out of the kernel's set, and says whether it was armed. Only `/proc` shows that, and an
    /// armed one may fire at any moment while a thread waits. The caller holds the link.
    pub(crate) fn take_one_shot(&self, fd: RawFd) -> Option<bool> {
        self.kernel.barred.store(1, SeqCst);
        let is_still = self.kernel.askers.load(SeqCst) == 0;
        let armed = proc::is_armed(self.fd(), fd).filter(|armed| is_still || !armed);
        let taken = armed.filter(|_| self.tell_kernel(fd, Operation::Delete).is_ok());
        self.kernel.barred.store(0, SeqCst);
        taken
    }

    /// Gets out the threads that sleep in the kernel's `epoll_wait`, so that they look again.
    pub fn rouse(&self) {
        let side = &self.kernel;
        if side.waiters.load(SeqCst) == 0 {
            return;
        }
        let mut knocker = KNOCKER.lock();
        if let Some(fd) = knocker_of(&mut knocker)
            && !side.knocking.swap(true, SeqCst)
        {
            let _ = self.tell_kernel(fd, Operation::Add(Event { events: libc::EPOLLIN as u32, data: KNOCK }));
        }
        drop(knocker);
        if side.waiters.load(SeqCst) == 0 {
            self.stop_knocking();
        }
    }

    #[cold]
    fn stop_knocking(&self) {
        let mut knocker = KNOCKER.lock();
        if self.kernel.waiters.load(SeqCst) == 0
            && self.kernel.knocking.swap(false, SeqCst)
            && let Some(fd) = &*knocker
            && self.tell_kernel(fd.number(), Operation::Delete).is_err()
        {
            // It has been renumbered, so it cannot be named. Closing it takes it out of the set.
            *knocker = None;
        }
    }
}

/// Makes the knocker if there is none. Promotion asks for it first, so that [`Epoll::rouse`] cannot fail.
pub(crate) fn knocker_of(knocker: &mut Option<PrivateFd>) -> Option<RawFd> {
    if knocker.is_none() {
        *knocker = eventfd(1, EventfdFlags::CLOEXEC).ok().map(PrivateFd::new);
    }
    knocker.as_ref().map(PrivateFd::number)
}

/// Takes the knocker's events out of the first `count`, and returns how many are left.
fn without_knocks(mut count: usize, events: &mut [MaybeUninit<Event>]) -> usize {
    // SAFETY: the kernel has written the first `count` events.
    while let Some(at) = events[..count].iter().position(|event| unsafe { event.assume_init() }.data == KNOCK) {
        events.copy_within(at + 1..count, at);
        count -= 1;
    }
    count
}
