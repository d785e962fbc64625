//! Locks that a fork can take from outside, which the standard mutex does not allow.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::thread::futex;

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;

/// A lock that guards nothing by itself. It spins for some microseconds, then sleeps.
#[derive(Default)]
#[repr(align(64))]
pub struct RawLock(AtomicU32);

impl RawLock {
    /// A free lock.
    pub const fn new() -> Self {
        Self(AtomicU32::new(FREE))
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        self.0.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
    }

    /// Takes the lock.
    #[inline]
    pub fn acquire(&self) {
        if !self.try_acquire() {
            self.contend();
        }
    }

    #[cold]
    fn contend(&self) {
        // A holder is at most a kick or two away from letting go, unless it has lost its core.
        for _ in 0..400 {
            if self.0.load(Relaxed) == FREE && self.try_acquire() {
                return;
            }
            std::hint::spin_loop();
        }
        while self.0.swap(AWAITED, Acquire) != FREE {
            let _ = futex::wait(&self.0, futex::Flags::PRIVATE, AWAITED, None);
        }
    }

    /// Lets the lock go.
    ///
    /// # Safety
    /// This thread took it, and no longer touches what it guards.
    #[inline]
    pub unsafe fn release(&self) {
        if self.0.swap(FREE, Release) == AWAITED {
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
        }
    }
}

/// A value with a lock of its own.
pub(crate) struct Mutex<T> {
    pub(crate) raw: RawLock,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self { raw: RawLock::new(), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.raw.acquire();
        Guard { raw: &self.raw, value: &self.value }
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.raw.try_acquire().then(|| Guard { raw: &self.raw, value: &self.value })
    }
}

/// A fixed set of locks that any number of values share, so that a fork can take them all.
pub(crate) struct Stripes {
    pub(crate) locks: [RawLock; 128],
    next: AtomicUsize,
}

impl Stripes {
    pub(crate) const fn new() -> Self {
        Self { locks: [const { RawLock::new() }; 128], next: AtomicUsize::new(0) }
    }

    pub(crate) fn guard<T>(&'static self, value: T) -> Striped<T> {
        Striped { raw: &self.locks[self.next.fetch_add(1, Relaxed) % self.locks.len()], value: UnsafeCell::new(value) }
    }
}

/// A value under one of some [`Stripes`]. A thread must not lock two values of the same stripes at once.
pub(crate) struct Striped<T> {
    raw: &'static RawLock,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for Striped<T> {}

impl<T> Striped<T> {
    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.raw.acquire();
        Guard { raw: self.raw, value: &self.value }
    }
}

pub(crate) struct Guard<'a, T> {
    raw: &'a RawLock,
    value: &'a UnsafeCell<T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held for the life of the guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held for the life of the guard, which is borrowed exclusively.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: making the guard took the lock, and its borrows have ended.
        unsafe { self.raw.release() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_increment_is_lost_under_contention() {
        let count = Mutex::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for round in 0..20_000 {
                        let mut guard = count.lock();
                        let seen = *guard;
                        if round % 1000 == 0 {
                            std::thread::yield_now();
                        }
                        *guard = seen + 1;
                    }
                });
            }
        });
        assert_eq!(*count.lock(), 80_000);
    }
}
