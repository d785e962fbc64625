//! Frames that wait for a later kick, because an event loop is about to answer more sockets.

use sidelane_flow::{Profile, Time};

use crate::policy::{Batching, Punctuality};
use crate::setup::settings;
use crate::thread;

pub(super) struct Batch {
    /// From when on frames may wait.
    allowed_from: Time,
    /// Since when frames have been waiting, and how many.
    waiting: Option<(Time, usize)>,
    punctuality: Punctuality,
}

impl Batch {
    pub(super) fn new(may_wait: bool, now: Time) -> Self {
        let is_used = may_wait && settings().profile == Profile::Auto;
        Self {
            allowed_from: if is_used { now } else { Time::NEVER },
            waiting: None,
            punctuality: Punctuality::default(),
        }
    }

    /// Whether this thread's frames may wait.
    #[inline(always)]
    pub(super) fn is_allowed(&self, now: Time) -> bool {
        // Out of line, or the compiler looks the thread up in any case.
        #[inline(never)]
        fn is_open() -> bool {
            thread::current().batching.get().is_open()
        }
        now >= self.allowed_from && is_open()
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_none()
    }

    #[inline]
    pub(super) fn is_due(&self, now: Time) -> bool {
        self.waiting.is_some_and(|(since, _)| Batching::is_due(since, now))
    }

    /// Notes that so many `frames` wait after a send. Returns whether they may go on waiting.
    pub(super) fn grow(&mut self, frames: usize, now: Time) -> bool {
        let (batching, (since, before)) = (&thread::current().batching, self.waiting.unwrap_or((now, 0)));
        let mut state = batching.get();
        let goes_on = state.admits(frames > before, frames, since, now);
        batching.set(state);
        self.waiting = (frames > 0).then_some((since, frames));
        goes_on
    }

    /// Follows the kick.
    #[inline]
    pub(super) fn end(&mut self, now: Time) {
        if let Some((since, _)) = self.waiting.take() {
            self.allowed_from = self.punctuality.next_after(since, now);
        }
    }
}
