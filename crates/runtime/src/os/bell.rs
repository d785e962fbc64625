//! How one thread wakes another that sleeps in `ppoll`.
//!
//! A thread borrows a bell, which is an eventfd, for the length of one sleep, so nothing has to be cleaned up when
//! a thread ends. Whatever it waits for holds a [`Signal`], which remembers the bells to ring.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use rustix::event::{EventfdFlags, eventfd};

use super::lock::{Mutex, RawLock};
use super::private::PrivateFd;

/// A thread that finds no bell sleeps in short naps.
const BELLS: usize = 512;
/// Bells from this one on share one bit of a [`Signal`].
const SHARED: usize = 63;

struct Slot {
    taken: AtomicBool,
    fd: Mutex<Option<PrivateFd>>,
}

static SLOTS: [Slot; BELLS] = [const { Slot { taken: AtomicBool::new(false), fd: Mutex::new(None) } }; BELLS];
static USED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Bell(usize);

impl Bell {
    /// A bell and the descriptor to sleep on.
    pub(crate) fn borrow() -> Option<(Self, RawFd)> {
        let bell = Self(SLOTS.iter().position(|slot| !slot.taken.load(Relaxed) && !slot.taken.swap(true, Acquire))?);
        USED.fetch_max(bell.0 + 1, SeqCst);
        let mut fd = SLOTS[bell.0].fd.lock();
        if fd.is_none() {
            *fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok().map(PrivateFd::new);
        }
        Some((bell, fd.as_ref()?.number()))
    }

    /// Its descriptor, which a `dup2` may have moved since it was borrowed.
    pub(crate) fn fd(&self) -> RawFd {
        SLOTS[self.0].fd.lock().as_ref().map_or(-1, PrivateFd::number)
    }

    pub(crate) fn silence(&self) {
        if let Some(fd) = &*SLOTS[self.0].fd.lock() {
            let _ = rustix::io::read(fd, &mut [0; 8]);
        }
    }

    fn bit(&self) -> u64 {
        1 << self.0.min(SHARED)
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        SLOTS[self.0].taken.store(false, Release);
    }
}

#[cold]
fn ring(bits: u64) {
    for (index, slot) in SLOTS.iter().enumerate().take(USED.load(SeqCst)) {
        if bits >> index.min(SHARED) & 1 != 0
            && slot.taken.load(SeqCst)
            && let Some(fd) = &*slot.fd.lock()
        {
            let _ = rustix::io::write(fd, &1u64.to_ne_bytes());
        }
    }
}

/// Wakes every sleeper.
pub(crate) fn ring_all() {
    ring(u64::MAX);
}

/// The locks under which bells are rung and silenced.
pub(crate) fn locks() -> impl Iterator<Item = &'static RawLock> {
    SLOTS[..USED.load(SeqCst)].iter().map(|slot| &slot.fd.raw)
}

/// Forgets the parent's bells, in the child of a fork.
pub(crate) fn forget_inherited() {
    for slot in &SLOTS[..USED.swap(0, Relaxed)] {
        // SAFETY: the child has one thread, so whichever held this lock is gone.
        unsafe { slot.fd.raw.release() };
        std::mem::forget(slot.fd.lock().take());
        slot.taken.store(false, Relaxed);
    }
}

/// A counter of changes, which spinning threads watch and for which sleeping ones are woken.
///
/// A sleeper enlists and then reads the count; a raiser counts and then reads the list. Both orders are sequentially
/// consistent, so one of the two always sees the other.
#[derive(Default)]
pub(crate) struct Signal {
    count: AtomicU32,
    sleepers: AtomicU64,
}

impl Signal {
    pub(crate) const fn new() -> Self {
        Self { count: AtomicU32::new(0), sleepers: AtomicU64::new(0) }
    }

    #[inline]
    pub(crate) fn count(&self) -> u32 {
        self.count.load(SeqCst)
    }

    #[inline]
    pub(crate) fn raise(&self) {
        self.count.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) != 0 {
            ring(self.sleepers.swap(0, SeqCst));
        }
    }

    pub(crate) fn enlist(&self, bell: &Bell) {
        self.sleepers.fetch_or(bell.bit(), SeqCst);
    }

    pub(crate) fn delist(&self, bell: &Bell) {
        if bell.0 < SHARED {
            self.sleepers.fetch_and(!bell.bit(), Relaxed);
        }
    }
}
