//! What one runtime's sockets share with the task that drives them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Waker};
use std::time::Duration;

use rustix::event::epoll;
use sidelane_runtime::Event;
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

use super::readiness::{ABANDONED, Readiness};
use crate::process;
use crate::set::Set;

/// The longest spin between two turns of the runtime. A turn costs a system call, during which a frame has to wait.
const LONGEST_SLICE: Duration = Duration::from_micros(5);
/// Just after a receive, tasks are likely to be passing its message on. So spins are short at first, and grow by this.
const SLICE_STEP: Duration = Duration::from_nanos(250);
const CALM: u32 = (LONGEST_SLICE.as_nanos() / SLICE_STEP.as_nanos()) as u32;
const MOST_HURRIES: u32 = 4;

pub(super) struct Reactor {
    pub(super) set: Set,
    pub(super) fd: OwnedFd,
    /// `None` once the runtime has shut down.
    sockets: Mutex<Option<SlotMap<DefaultKey, Arc<Readiness>>>>,
    /// The driver's waker, while it sleeps.
    sleeper: Mutex<Option<Waker>>,
    // The rest only decides who spins and for how long, so no order among them matters.
    is_asleep: AtomicBool,
    has_traffic: AtomicBool,
    /// The driver's turns since the last receive. After a send, all is [`CALM`] at once.
    calm: AtomicU32,
    /// The key of a socket that has all the traffic, or zero. Its reader spins in the driver's place, and so gets its
    /// bytes straight from the frame, with no turn of the scheduler between.
    pub(super) favourite: AtomicU64,
    /// For how many more of the driver's turns that reader is expected back.
    relief: AtomicU32,
    /// How often that reader has kept the runtime from its descriptors since the driver's last turn.
    hurries: AtomicU32,
    /// Whether the runtime had a task beside the driver at that turn.
    pub(super) has_tasks: AtomicBool,
}

impl Reactor {
    pub(super) fn new() -> io::Result<Self> {
        process::ensure_started()?;
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self {
            set: Set::new(fd.as_raw_fd()),
            fd,
            sockets: Mutex::new(Some(SlotMap::new())),
            sleeper: Mutex::new(None),
            is_asleep: AtomicBool::new(false),
            has_traffic: AtomicBool::new(false),
            calm: AtomicU32::new(0),
            favourite: AtomicU64::new(0),
            relief: AtomicU32::new(0),
            hurries: AtomicU32::new(0),
            has_tasks: AtomicBool::new(true),
        })
    }

    /// Returns the key for the socket's events, which is never zero.
    pub(super) fn insert(&self, readiness: Arc<Readiness>) -> io::Result<u64> {
        Ok(lock(&self.sockets).as_mut().ok_or_else(abandoned)?.insert(readiness).data().as_ffi())
    }

    pub(super) fn remove(&self, key: u64) {
        lock(&self.sockets).as_mut().map(|sockets| sockets.remove(KeyData::from_ffi(key).into()));
    }

    /// Tells the sockets of their `events`, and wakes their waiters. `woken` is only room.
    pub(super) fn dispatch(&self, events: &[Event], woken: &mut Vec<Waker>) {
        if let Some(sockets) = &*lock(&self.sockets) {
            for event in events {
                sockets.get(KeyData::from_ffi(event.data).into()).inspect(|it| it.report(event.events as i32, woken));
            }
        }
        woken.drain(..).for_each(Waker::wake);
    }

    /// Fails every wait from now on.
    pub(super) fn abandon(&self) {
        let (sockets, mut woken) = (lock(&self.sockets).take(), Vec::new());
        sockets.iter().flat_map(SlotMap::values).for_each(|readiness| readiness.report(ABANDONED, &mut woken));
        woken.into_iter().for_each(Waker::wake);
    }

    /// Notes a send or a receive in a lane, so that the driver spins for what follows.
    #[inline]
    pub(super) fn note_traffic(&self, has_sent: bool) {
        self.calm.store(if has_sent { CALM } else { 0 }, Relaxed);
        self.has_traffic.store(true, Relaxed);
        if self.is_asleep.load(Relaxed) {
            self.rouse();
        }
    }

    #[cold]
    fn rouse(&self) {
        let sleeper = lock(&self.sleeper).take();
        sleeper.into_iter().for_each(Waker::wake);
    }

    /// Whether there has been traffic since the driver last asked.
    pub(super) fn take_traffic(&self) -> bool {
        self.has_traffic.load(Relaxed) && self.has_traffic.swap(false, Relaxed)
    }

    /// Notes that the driver sleeps with this waker, or is awake.
    pub(super) fn set_sleeper(&self, waker: Option<&Waker>) {
        *lock(&self.sleeper) = waker.cloned();
        self.is_asleep.store(waker.is_some(), Relaxed);
    }

    /// Says that the favourite's reader will spin. The scheduler may give the driver two turns before that.
    #[inline]
    pub(super) fn relieve(&self) {
        self.relief.store(2, Relaxed);
    }

    /// Whether the driver is to leave this turn's spin to that reader.
    pub(super) fn take_relief(&self) -> bool {
        self.relief.load(Relaxed).checked_sub(1).map(|left| self.relief.store(left, Relaxed)).is_some()
    }

    /// Whether that reader may once more go without the runtime's look at its timers and descriptors.
    #[inline]
    pub(super) fn may_hurry(&self) -> bool {
        self.hurries.fetch_add(1, Relaxed) < MOST_HURRIES
    }

    /// Notes a turn of the driver.
    pub(super) fn note_turn(&self, has_events: bool) {
        self.hurries.store(0, Relaxed);
        self.calm.store(if has_events { 0 } else { CALM.min(self.calm.load(Relaxed) + 1) }, Relaxed);
    }

    /// How long the next spin may hold up the runtime.
    #[inline]
    pub(super) fn slice(&self) -> Duration {
        SLICE_STEP * self.calm.load(Relaxed)
    }
}

/// Has the task polled again once the runtime has run the others, and has looked at its timers and descriptors.
pub(super) fn come_back(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

pub(super) fn abandoned() -> io::Error {
    io::Error::other("the tokio runtime in which the socket was made has shut down")
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
