//! Calls that go straight to the C library, on a socket that a crowded core or its peers keep in the kernel.
//!
//! On such a core every line of code is a cache miss, so counting each call in the runtime costs several percent. Instead the
//! descriptor is opened for a number of calls, which one visit covers together. They stay outside, and touch only its cell.
//! A call that never returns keeps the socket in the kernel, as a leaked visit does.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use sidelane_runtime::{Direction, Socket, calls};

/// The runtime looks at the socket again after this many calls.
const CALLS: u32 = 255;
/// The other parts of a cell's state: whether it has the visit, and one of the calls that are under way.
const OPEN: u32 = CALLS + 1;
const CALLER: u32 = 2 * OPEN;

/// What a descriptor has for this. It is opened and shut under the lock of the descriptor's entry in the table.
pub struct Cell {
    state: AtomicU32,
    sent: AtomicU64,
    received: AtomicU64,
}

/// A call that is under way.
#[must_use]
pub struct Pass(&'static Cell);

impl Cell {
    /// One that is shut. All its bits are zero.
    pub const fn new() -> Self {
        Self { state: AtomicU32::new(0), sent: AtomicU64::new(0), received: AtomicU64::new(0) }
    }

    /// Admits a call with these flags, if it is open for one more.
    #[inline(always)]
    pub fn pass(&'static self, flags: c_int) -> Option<Pass> {
        let admit = |state: u32| (state & CALLS != 0 && calls::is_plain(flags)).then(|| state - 1 + CALLER);
        self.state.fetch_update(SeqCst, Relaxed, admit).ok().map(|_| Pass(self))
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.state.load(Relaxed) & OPEN != 0
    }

    /// Takes over a visit to its descriptor's socket. Returns false if earlier calls are still under way.
    pub fn open(&self) -> bool {
        let is_free = self.state.load(SeqCst) == 0;
        if is_free {
            self.sent.store(0, Relaxed);
            self.received.store(0, Relaxed);
            self.state.store(OPEN | CALLS, SeqCst);
        }
        is_free
    }

    /// Admits no more calls. If none is under way, it gives up its visit and returns the bytes sent and received.
    pub fn shut(&self) -> Option<[u64; 2]> {
        (self.state.fetch_and(!CALLS, SeqCst) & !CALLS == OPEN).then(|| {
            self.state.store(0, SeqCst);
            [self.sent.load(Relaxed), self.received.load(Relaxed)]
        })
    }

    /// As [`Cell::shut`], for a descriptor that is being closed. A call that is under way keeps the visit for good.
    pub fn abandon(&self, socket: &Arc<Socket>) {
        match self.shut() {
            Some(moved) => calls::end_passthrough(socket, moved),
            None => _ = self.state.fetch_and(!OPEN, SeqCst),
        }
    }

    /// Forgets the calls of the parent's other threads, in the child of a fork.
    pub fn forked(&self) {
        self.state.fetch_and(OPEN, Relaxed);
    }
}

impl Pass {
    /// Ends a call that has returned `result`, which is given back.
    #[inline(always)]
    pub fn moved(self, direction: Direction, result: isize) -> isize {
        if result > 0 {
            (if direction == Direction::Send { &self.0.sent } else { &self.0.received })
                .fetch_add(result as u64, Relaxed);
        }
        self.end();
        result
    }

    /// Ends one that moves no bytes. A fork from a signal handler may have forgotten it.
    #[inline(always)]
    pub fn end(self) {
        let _ = self.0.state.fetch_update(SeqCst, Relaxed, |state| state.checked_sub(CALLER));
    }
}
