//! The kernel's side of an epoll set, and the threads that wait there.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::thread::futex;

use crate::os::lock::Mutex;
use crate::os::private::PrivateFd;
use crate::os::proc;
use crate::os::sys::{self, Event};

/// The data of [`KNOCKER`]'s events: no pointer, and no number that a program would pick.
const KNOCK: u64 = u64::from_be_bytes(*b"\xf1sidelan");

/// An eventfd that is always readable. It is put into a kernel set to get the threads that sleep there out.
pub(crate) static KNOCKER: Mutex<Option<PrivateFd>> = Mutex::new(None);

/// What `epoll_ctl` does.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// `EPOLL_CTL_ADD`.
    Add(Event),
    /// `EPOLL_CTL_MOD`.
    Modify(Event),
    /// `EPOLL_CTL_DEL`.
    Delete,
}

#[derive(Default)]
pub(crate) struct KernelSet {
    /// One of the set's descriptors, or -1 once all are closed.
    pub(super) fd: AtomicI32,
    /// Threads that are asleep in the kernel's `epoll_wait`, where no bell reaches them.
    pub(crate) waiters: AtomicU32,
    pub(crate) knocking: AtomicBool,
    /// Threads that are in the kernel's `epoll_wait`, asleep or not, and whether more are kept out.
    askers: AtomicU32,
    barred: AtomicU32,
    /// When to ask the kernel even though lanes have events to report.
    pub(crate) due: AtomicU64,
    /// How many of the lanes' events the kernel's have left no room for. They come before it is asked again.
    pub(crate) crowded_out: AtomicUsize,
}

impl KernelSet {
    pub(super) fn new(fd: RawFd) -> Self {
        Self { fd: fd.into(), ..Self::default() }
    }

    /// Forgets the parent's other threads, in the child of a fork.
    pub(super) fn forget_waiters(&self) {
        self.waiters.store(0, Relaxed);
        self.askers.store(0, Relaxed);
        self.knocking.store(false, Relaxed);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.fd() < 0
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.fd.load(Relaxed)
    }

    /// Changes the kernel's set.
    pub(crate) fn tell(&self, fd: RawFd, operation: Operation) -> Result<(), Errno> {
        crate::thread::current().touch_kernel();
        match operation {
            Operation::Add(event) => sys::epoll_ctl(self.fd(), libc::EPOLL_CTL_ADD, fd, event),
            Operation::Modify(event) => sys::epoll_ctl(self.fd(), libc::EPOLL_CTL_MOD, fd, event),
            Operation::Delete => sys::epoll_ctl(self.fd(), libc::EPOLL_CTL_DEL, fd, Event::default()),
        }
    }

    /// Makes a call that may use up one-shot events.
    #[inline]
    pub(crate) fn ask<R>(&self, call: impl FnOnce() -> R) -> R {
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

    /// Takes a one-shot out of the kernel's set, and says whether it was armed. Only `/proc` shows that, and an
    /// armed one may fire at any moment while a thread waits. The caller holds the link.
    pub(crate) fn take_one_shot(&self, fd: RawFd) -> Option<bool> {
        self.barred.store(1, SeqCst);
        let is_still = self.askers.load(SeqCst) == 0;
        let armed = proc::is_armed(self.fd(), fd).filter(|armed| is_still || !armed);
        let taken = armed.filter(|_| self.tell(fd, Operation::Delete).is_ok());
        self.barred.store(0, SeqCst);
        taken
    }

    /// Gets out the threads that sleep in the kernel's `epoll_wait`, so that they look again.
    pub(crate) fn rouse(&self) {
        if self.waiters.load(SeqCst) == 0 {
            return;
        }
        let mut knocker = KNOCKER.lock();
        if let Some(fd) = knocker_of(&mut knocker)
            && !self.knocking.swap(true, SeqCst)
        {
            let _ = self.tell(fd, Operation::Add(Event { events: libc::EPOLLIN as u32, data: KNOCK }));
        }
        drop(knocker);
        if self.waiters.load(SeqCst) == 0 {
            self.stop_knocking();
        }
    }

    #[cold]
    pub(crate) fn stop_knocking(&self) {
        let mut knocker = KNOCKER.lock();
        if self.waiters.load(SeqCst) == 0
            && self.knocking.swap(false, SeqCst)
            && let Some(fd) = &*knocker
            && self.tell(fd.number(), Operation::Delete).is_err()
        {
            // It has been renumbered, so it cannot be named. Closing it takes it out of the set.
            *knocker = None;
        }
    }
}

/// Makes the knocker if there is none. Promotion asks for it first, so that [`KernelSet::rouse`] cannot fail.
pub(crate) fn knocker_of(knocker: &mut Option<PrivateFd>) -> Option<RawFd> {
    if knocker.as_ref().is_none_or(PrivateFd::is_closed) {
        *knocker = eventfd(1, EventfdFlags::CLOEXEC).ok().map(PrivateFd::new);
    }
    knocker.as_ref().map(PrivateFd::number)
}

/// Takes the knocker's events out of the first `count`, and returns how many are left.
#[inline]
pub(crate) fn without_knocks(mut count: usize, events: &mut [MaybeUninit<Event>]) -> usize {
    // SAFETY: the kernel has written the first `count` events.
    while let Some(at) = events[..count].iter().position(|event| unsafe { event.assume_init() }.data == KNOCK) {
        events.copy_within(at + 1..count, at);
        count -= 1;
    }
    count
}
