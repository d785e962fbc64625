//! Wakes the background thread if a program does not come back to its lane.
//!
//! A tick of that thread's own would cost a context switch each time. That matters to a program that sleeps, as a server may
//! have dozens of processes on a core, and to one that spins on the only CPU that the two threads have.

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use sidelane_flow::Time;

use crate::os::private::PrivateFd;

/// It fires between these times after it was fed. The longer is within the 40 ms by which Linux itself delays an ACK.
const AFTER: (Duration, Duration) = (Duration::from_millis(12), Duration::from_millis(32));

/// It is set and silenced under the lane's lock.
#[derive(Default)]
pub(super) struct Watchdog {
    timer: OnceLock<Option<PrivateFd>>,
    /// When it fires, or zero once it has been silenced.
    fires_at: AtomicU64,
}

impl Watchdog {
    #[inline]
    pub(super) fn is_hungry(&self, now: Time) -> bool {
        (now + AFTER.0).0 >= self.fires_at.load(SeqCst)
    }

    /// For one of the program's threads.
    #[inline]
    pub(super) fn feed(&self, now: Time) {
        if self.is_hungry(now) {
            let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
            self.timer.get_or_init(|| timerfd_create(TimerfdClockId::Monotonic, flags).ok().map(PrivateFd::new));
            self.fires_at.store((now + AFTER.1).0, SeqCst);
            self.set(AFTER.1);
        }
    }

    pub(super) fn has_fired(&self, now: Time) -> bool {
        (1..=now.0).contains(&self.fires_at.load(SeqCst))
    }

    pub(super) fn is_set(&self, now: Time) -> bool {
        self.fires_at.load(SeqCst) > now.0
    }

    pub(super) fn silence(&self) {
        self.fires_at.store(0, SeqCst);
        self.set(Duration::ZERO);
    }

    /// What is readable once it has fired.
    pub(super) fn fd(&self) -> Option<RawFd> {
        Some(self.timer.get()?.as_ref()?.number())
    }

    fn set(&self, after: Duration) {
        let value = Itimerspec { it_interval: Timespec::default(), it_value: after.try_into().unwrap_or_default() };
        // It fails only if the program has closed the descriptor behind our back.
        self.timer
            .get()
            .iter()
            .copied()
            .flatten()
            .for_each(|it| _ = timerfd_settime(it, TimerfdTimerFlags::empty(), &value));
    }
}
