//! What the runtime keeps for each thread, and how a signal or a cancellation ends that thread's wait.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use sidelane_flow::{Settings, Time};

use crate::os::lock::Mutex;
use crate::os::proc;
use crate::os::sys::{NO_TIME, Signals};
use crate::policy::{self, Batching, Spinning};

/// The most lanes that one process has on one interface. Each thread promotes to one shard of the lanes, and further
/// threads share them.
const SHARDS: u32 = 8;

/// The state of one thread. It has no destructor, so it is there at every moment of the thread's life.
pub struct Thread {
    /// The signals whose handlers wait for the thread to leave the runtime. Only its own handlers write it.
    put_off: AtomicU64,
    /// The timeout of the sleep that is about to begin. Zeroing it closes the race between a check and the sleep.
    pub(crate) timeout: Cell<libc::timespec>,
    cancellations_seen: Cell<u32>,
    cancelled: Cell<bool>,
    /// Picks the lanes to which this thread promotes. Zero until it needs one.
    shard: Cell<u32>,
    /// Whether the next `epoll_wait` must ask the kernel.
    pub(crate) touched_kernel: Cell<bool>,
    /// Whether the next receive that finds no datagram must.
    pub(crate) touched_aside: Cell<bool>,
    /// Whether a receive that does not wait keeps its eyes on the rings for a moment, as its caller is spinning anyway.
    pub(crate) is_eager: Cell<bool>,
    pub(crate) is_background: Cell<bool>,
    pub(crate) spinning: RefCell<Spinning>,
    /// When one of its waits last got something from the kernel's descriptors.
    pub(crate) kernel_heard: Cell<Time>,
    pub(crate) batching: Cell<Batching>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            put_off: AtomicU64::new(0),
            timeout: Cell::new(NO_TIME),
            cancellations_seen: Cell::new(0),
            cancelled: Cell::new(false),
            shard: Cell::new(0),
            touched_kernel: Cell::new(false),
            touched_aside: Cell::new(false),
            is_eager: Cell::new(false),
            is_background: Cell::new(false),
            spinning: RefCell::new(Spinning::EAGER),
            kernel_heard: Cell::new(Time(0)),
            batching: Cell::new(Batching::after_wait(0)),
        }
    };
}

static CANCELLATIONS: AtomicU32 = AtomicU32::new(0);
pub(crate) static CANCELLED: Mutex<Vec<libc::pthread_t>> = Mutex::new(Vec::new());

/// The calling thread's state.
#[inline]
pub fn current() -> &'static Thread {
    // SAFETY: the value has no destructor, and `Thread` is not `Sync`, so the reference stays on its thread.
    THREAD.with(|thread| unsafe { &*std::ptr::from_ref(thread) })
}

/// Ends the wait of a thread that `pthread_cancel` has just marked.
pub fn cancel(thread: libc::pthread_t) {
    let mut cancelled = CANCELLED.lock();
    if !cancelled.contains(&thread) {
        cancelled.push(thread);
    }
    drop(cancelled);
    CANCELLATIONS.fetch_add(1, SeqCst);
    crate::os::bell::ring_all();
}

impl Thread {
    /// Notes that a signal's handler is put off, and ends the thread's wait. For use in a signal handler.
    pub fn put_off(&self, signal: i32) {
        self.put_off.fetch_or(1 << (signal - 1), Relaxed);
        self.timeout.set(NO_TIME);
    }

    /// The signals that were put off. They are then forgotten, as is a cancellation.
    #[inline(always)]
    pub fn take_put_off(&self) -> u64 {
        self.cancelled.set(false);
        if self.put_off.load(Relaxed) == 0 { 0 } else { self.put_off.swap(0, Relaxed) }
    }

    /// Notes a call that may have made a kernel descriptor ready, so that the next wait is sure to look.
    #[inline]
    pub fn touch_kernel(&self) {
        self.touched_kernel.set(true);
        self.touched_aside.set(true);
    }

    /// Until when the wait that begins `now` spins.
    #[inline]
    pub(crate) fn spin_until(&self, settings: &Settings, now: Time) -> Time {
        now + self.spinning.borrow_mut().budget(settings, now, proc::usage)
    }

    /// Has its waits spin from now on, or not, whatever the profile.
    pub fn choose_spin(&self, spins: bool) {
        self.spinning.borrow_mut().chosen = Some(spins);
    }

    /// Whether its core leaves its connections anything to gain in a lane, if that can be told yet.
    pub(crate) fn admits(&self, settings: &Settings, now: Time) -> Option<bool> {
        self.spinning.borrow_mut().admits(settings, now, proc::usage)
    }

    /// How long a spin may go from `now` without a look at the kernel's descriptors.
    #[inline]
    pub(crate) fn kernel_interval(&self, now: Time) -> Duration {
        policy::kernel_interval(self.kernel_heard.get(), now)
    }

    /// Whether a wait must end. Signals in `blocked` do not end it.
    #[inline]
    pub(crate) fn is_interrupted(&self, blocked: Signals) -> bool {
        if CANCELLATIONS.load(SeqCst) != self.cancellations_seen.get() {
            self.look_for_cancellation();
        }
        self.put_off.load(Relaxed) & !blocked != 0 || self.cancelled.get()
    }

    #[cold]
    fn look_for_cancellation(&self) {
        self.cancellations_seen.set(CANCELLATIONS.load(SeqCst));
        // SAFETY: the call has no preconditions.
        let me = unsafe { libc::pthread_self() };
        let mut cancelled = CANCELLED.lock();
        if let Some(index) = cancelled.iter().position(|thread| *thread == me) {
            cancelled.swap_remove(index);
            self.cancelled.set(true);
        }
    }

    #[inline]
    pub(crate) fn shard(&self) -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        if self.shard.get() == 0 {
            self.shard.set(1 + NEXT.fetch_add(1, Relaxed) % SHARDS);
        }
        self.shard.get()
    }
}
