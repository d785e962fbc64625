//! Runs the process's [`Trial`] on the threads that make its transfers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use sidelane_flow::Time;

use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::policy::trial::Trial;

pub(crate) struct Crowd {
    /// It is only ever tried, so that may be done under any other lock.
    trial: Mutex<Trial>,
    // What the trial says, for readers without the lock.
    is_on: AtomicBool,
    due: AtomicU64,
    kernel_until: AtomicU64,

    transfers: AtomicU64,
    switched: AtomicU64,
}

impl Crowd {
    pub(crate) fn new() -> Self {
        let [due, kernel_until, transfers, switched] = Default::default();
        Self { trial: Mutex::new(Trial::NONE), is_on: false.into(), due, kernel_until, transfers, switched }
    }

    fn update(&self, change: impl FnOnce(&mut Trial)) {
        if let Some(mut trial) = self.trial.try_lock() {
            change(&mut trial);
            self.due.store(trial.due.0, Relaxed);
            self.kernel_until.store(trial.kernel_until.0, Relaxed);
            self.is_on.store(trial.is_on(), Relaxed);
        }
    }

    /// Notes that a thread's core seems crowded.
    pub(crate) fn suspect(&self, now: Time) {
        self.update(|trial| trial.begin(now));
    }

    /// Counts a send or a receive, in a lane or in the kernel.
    #[inline(always)]
    pub(crate) fn count_transfer(&self) {
        if self.is_on.load(Relaxed) {
            self.count_on_trial();
        }
    }

    #[cold]
    fn count_on_trial(&self) {
        let (transfers, now) = (self.transfers.fetch_add(1, Relaxed), now());
        if now.0 >= self.due.load(Relaxed) {
            self.update(|trial| trial.step(now, transfers, Time(self.switched.load(Relaxed))));
        }
    }

    /// Notes a promotion, or a hand-back for crowding.
    pub(crate) fn note_switch(&self) {
        self.switched.store(now().0, Relaxed);
    }

    /// Whether the flows of threads that have to give way belong in the kernel.
    pub(crate) fn prefers_kernel(&self, now: Time) -> bool {
        now.0 < self.kernel_until.load(Relaxed)
    }
}
