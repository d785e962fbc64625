//! How the lanes call on the background thread, for what cannot be done under a lane's lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use sidelane_flow::Time;

use crate::os::bell::Signal;
use crate::os::clock::now;

/// If that thread has not got to a request in this time, a waiter may be keeping it from a core.
const OVERDUE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct Requests {
    /// The background thread sleeps on it.
    pub(crate) signal: Signal,
    /// When the oldest request that waits was posted, or zero.
    posted: AtomicU64,
}

impl Requests {
    /// Notes that a lane has evictions or strays.
    pub(crate) fn post(&self) {
        if self.note() {
            self.signal.raise();
        }
    }

    /// The same, without waking that thread. Returns whether it is news.
    pub(super) fn note(&self) -> bool {
        !self.are_posted() && self.posted.compare_exchange(0, now().0, SeqCst, SeqCst).is_ok()
    }

    pub(crate) fn are_posted(&self) -> bool {
        self.posted.load(SeqCst) != 0
    }

    /// Returns whether any were posted.
    pub(crate) fn take(&self) -> bool {
        self.posted.swap(0, SeqCst) != 0
    }

    #[inline]
    pub(crate) fn are_overdue(&self, now: Time) -> bool {
        let posted = self.posted.load(Relaxed);
        posted != 0 && now.since(Time(posted)) > OVERDUE
    }
}
