//! Runs the process's [`Trial`] on the threads that make its transfers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use sidelane_flow::Time;

use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::policy::trial::Trial;

/// Only a fork waits for this lock, so it may be tried under any other.
pub(crate) static TRIAL: Mutex<Trial> = Mutex::new(Trial::NONE);
// What the trial says, for readers without the lock.
static IS_ON: AtomicBool = AtomicBool::new(false);
static DUE: AtomicU64 = AtomicU64::new(0);
static KERNEL_UNTIL: AtomicU64 = AtomicU64::new(0);

static TRANSFERS: AtomicU64 = AtomicU64::new(0);
static SWITCHED: AtomicU64 = AtomicU64::new(0);

fn update(change: impl FnOnce(&mut Trial)) {
    if let Some(mut trial) = TRIAL.try_lock() {
        change(&mut trial);
        DUE.store(trial.due.0, Relaxed);
        KERNEL_UNTIL.store(trial.kernel_until.0, Relaxed);
        IS_ON.store(trial.is_on(), Relaxed);
    }
}

/// Notes that a thread's core seems crowded.
pub(crate) fn suspect(now: Time) {
    update(|trial| trial.begin(now));
}

/// Counts a send or a receive, in a lane or in the kernel.
#[inline(always)]
pub(crate) fn count_transfer() {
    if IS_ON.load(Relaxed) {
        count_on_trial();
    }
}

#[cold]
fn count_on_trial() {
    let (transfers, now) = (TRANSFERS.fetch_add(1, Relaxed), now());
    if now.0 >= DUE.load(Relaxed) {
        update(|trial| trial.step(now, transfers, Time(SWITCHED.load(Relaxed))));
    }
}

/// Notes a promotion, or a hand-back for crowding.
pub(crate) fn note_switch() {
    SWITCHED.store(now().0, Relaxed);
}

/// Whether the flows of threads that have to give way belong in the kernel.
pub(crate) fn prefers_kernel(now: Time) -> bool {
    now.0 < KERNEL_UNTIL.load(Relaxed)
}

/// The child of a fork has threads and flows of its own.
pub(crate) fn forget_inherited() {
    update(|trial| *trial = Trial::NONE);
}
