//! Locks that a fork can take from outside, which the standard mutex does not allow.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use super::futex::Futex;

/// A lock that guards nothing by itself. It spins for some microseconds, then sleeps.
#[derive(Default)]
#[repr(align(64))]
pub struct RawLock {
    word: AtomicU32,
    /// The threads that wait, whether they spin, sleep or have lost their core.
    contenders: AtomicU32,
}

impl RawLock {
    /// A free lock.
    pub const fn new() -> Self {
        Self { word: AtomicU32::new(0), contenders: AtomicU32::new(0) }
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        self.word.try_lock()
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
        self.contenders.fetch_add(1, Relaxed);
        // A holder is at most a kick or two away from letting go, unless it has lost its core.
        let is_mine = (0..400).any(|_| {
            std::hint::spin_loop();
            self.word.load(Relaxed) == 0 && self.try_acquire()
        });
        if !is_mine {
            self.word.lock();
        }
        self.contenders.fetch_sub(1, Relaxed);
    }

    /// Whether another thread waits for the lock.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.contenders.load(Relaxed) != 0
    }

    /// Lets the lock go.
    ///
    /// # Safety
    /// This thread took it, and no longer touches what it guards.
    #[inline(always)]
    pub unsafe fn release(&self) {
        self.word.unlock();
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
        Guard::new(&self.raw, &self.value)
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.raw.try_acquire().then(|| Guard::new(&self.raw, &self.value))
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
        Guard::new(self.raw, &self.value)
    }
}

pub(crate) struct Guard<'a, T> {
    raw: &'a RawLock,
    value: NonNull<T>,
    borrow: PhantomData<&'a mut T>,
}

impl<'a, T> Guard<'a, T> {
    /// For the thread that has just taken `raw`.
    #[inline(always)]
    fn new(raw: &'a RawLock, value: &'a UnsafeCell<T>) -> Self {
        Self { raw, value: NonNull::from(value).cast(), borrow: PhantomData }
    }

    /// Drops it without a call.
    #[inline(always)]
    pub(crate) fn unlock(self) {
        // SAFETY: making the guard took the lock, and it is not dropped.
        unsafe { std::mem::ManuallyDrop::new(self).raw.release() }
    }

    /// Narrows it to a part of the value. If there is no such part, the lock is let go.
    #[inline(always)]
    pub(crate) fn narrow<U>(mut self, part: impl FnOnce(&mut T) -> Option<&mut U>) -> Option<Guard<'a, U>> {
        let narrow = Guard { raw: self.raw, value: part(&mut self)?.into(), borrow: PhantomData };
        std::mem::forget(self);
        Some(narrow)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the lock is held for the life of the guard.
        unsafe { self.value.as_ref() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held for the life of the guard, which is borrowed exclusively.
        unsafe { self.value.as_mut() }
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
