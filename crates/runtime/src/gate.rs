//! Keeps sockets from being promoted while another process may be getting them.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use sidelane_flow::Time;

use crate::os::clock::now;

/// A stretch of time in which no process was started. A socket made in the current one is this process's alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub(crate) u64);

impl Epoch {
    pub(crate) const UNKNOWN: Self = Self(0);
    pub(crate) const FIRST: Self = Self(1);

    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

pub(crate) struct Gate {
    epoch: AtomicU64,
    holds: AtomicU32,
    held_until: AtomicU64,
    released_at: AtomicU64,
    /// Whether this process was forked with sockets that were in its parent's lanes.
    pub(crate) has_borrowed: AtomicBool,
}

impl Gate {
    pub(crate) fn new(epoch: Epoch) -> Self {
        let (holds, held_until, released_at, has_borrowed) = Default::default();
        Self { epoch: epoch.0.into(), holds, held_until, released_at, has_borrowed }
    }

    pub(crate) fn latest(&self) -> Epoch {
        Epoch(self.epoch.load(SeqCst))
    }

    /// The epoch of a socket that is made now.
    #[inline]
    pub(crate) fn epoch(&self) -> Epoch {
        let epoch = self.latest();
        if self.is_held() { Epoch::UNKNOWN } else { epoch }
    }

    pub(crate) fn is_held(&self) -> bool {
        let until = self.held_until.load(SeqCst);
        self.holds.load(SeqCst) > 0 || (until != 0 && now().0 < until)
    }

    /// Shuts it until [`Gate::release`]. Returns the epoch that this has ended.
    pub(crate) fn hold(&self) -> Epoch {
        self.holds.fetch_add(1, SeqCst);
        Epoch(self.epoch.fetch_add(1, SeqCst))
    }

    pub(crate) fn release(&self) {
        self.released_at.store(now().0, SeqCst);
        self.holds.fetch_sub(1, SeqCst);
    }

    /// When the last hold ended.
    pub(crate) fn released_at(&self) -> Time {
        Time(self.released_at.load(SeqCst))
    }

    /// Keeps it shut until then. Returns whether it would have opened by now, so that the caller may end this early.
    pub(crate) fn hold_until(&self, until: Time) -> bool {
        self.held_until.fetch_max(until.0, SeqCst) <= now().0
    }

    /// Ends a [`Gate::hold_until`], unless a later one has begun.
    pub(crate) fn release_early(&self, until: Time) {
        self.released_at.store(now().0, SeqCst);
        let _ = self.held_until.compare_exchange(until.0, 0, SeqCst, SeqCst);
    }
}
