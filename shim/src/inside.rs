//! The border between the program and the runtime.
//!
//! While a thread is inside, it may hold locks. Its signal handlers are then put off until it leaves, and any hook
//! that it reaches, as through `pthread_create`, passes straight to the C library.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence};

use sidelane_runtime::thread::{self, Thread};

use crate::delivery::{Handled, deliver};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Outside,
    Inside,
    /// This is the child of a `vfork`, which borrows the parent's memory and must change none of it.
    Borrowed,
}

pub struct Border {
    pub side: Cell<Side>,
    /// The signals that were blocked to put them off, and are to be unblocked on the way out.
    pub blocked: AtomicU64,
    /// The thread's `errno` and its state in the runtime, each of which takes a call to find.
    neighbours: Cell<Option<(&'static Cell<c_int>, &'static Thread)>>,
}

thread_local! {
    static BORDER: Border = const {
        Border { side: Cell::new(Side::Outside), blocked: AtomicU64::new(0), neighbours: Cell::new(None) }
    };
}

#[inline]
pub fn border() -> &'static Border {
    // SAFETY: the value has no destructor, and `Border` is not `Sync`, so the reference stays on its thread.
    BORDER.with(|border| unsafe { &*std::ptr::from_ref(border) })
}

impl Border {
    #[inline(always)]
    fn neighbours(&self) -> (&'static Cell<c_int>, &'static Thread) {
        self.neighbours.get().unwrap_or_else(|| self.find_neighbours())
    }

    #[cold]
    fn find_neighbours(&self) -> (&'static Cell<c_int>, &'static Thread) {
        let found = (crate::errno::errno(), thread::current());
        self.neighbours.set(Some(found));
        found
    }

    /// Returns false if the thread is not outside.
    #[inline]
    pub fn enter(&self) -> bool {
        let is_outside = self.side.get() == Side::Outside;
        if is_outside {
            self.side.set(Side::Inside);
            compiler_fence(SeqCst);
        }
        is_outside
    }

    /// Leaves, and lets the handlers that were put off run.
    #[inline]
    pub fn leave(&self) -> Handled {
        self.leave_as(thread::current())
    }

    #[inline(always)]
    fn leave_as(&self, thread: &Thread) -> Handled {
        compiler_fence(SeqCst);
        self.side.set(Side::Outside);
        compiler_fence(SeqCst);
        match thread.take_put_off() | self.blocked.load(Relaxed) {
            0 => Handled::None,
            put_off => deliver(put_off, self.blocked.swap(0, Relaxed)),
        }
    }
}

/// A panic must not unwind into C.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Runs `work` inside, unless the thread is not outside. `errno` is kept.
#[inline]
pub fn run<R>(work: impl FnOnce() -> R) -> Option<R> {
    run_noting_signals(work).map(|(result, _)| result)
}

/// As [`run`], and says which handlers ran on the way out.
#[inline(always)]
pub fn run_noting_signals<R>(work: impl FnOnce() -> R) -> Option<(R, Handled)> {
    const { assert!(!std::mem::needs_drop::<R>(), "a value must not be dropped outside") };
    let border = border();
    if !border.enter() {
        return None;
    }
    let (errno, thread) = border.neighbours();
    let (saved, guard) = (errno.get(), AbortOnUnwind);
    let result = work();
    std::mem::forget(guard);
    let handled = border.leave_as(thread);
    errno.set(saved);
    Some((result, handled))
}
