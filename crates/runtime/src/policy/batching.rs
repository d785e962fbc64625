//! When an event loop's answers share a kick.

use std::time::Duration;

use sidelane_flow::Time;

/// How many more answers a thread's event loop is expected to give before it waits again. Under `auto` they share
/// kicks: each costs a system call, and may have to wake a peer that the next would find awake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batching(usize);

impl Batching {
    const MOST_FRAMES: usize = 16;
    const LONGEST: Duration = Duration::from_micros(100);

    /// Follows a wait that has reported `ready` sockets. With only a few, latency counts for more.
    #[inline]
    pub(crate) const fn after_wait(ready: usize) -> Self {
        Self(if ready >= 4 { ready } else { 0 })
    }

    #[inline]
    pub(crate) fn is_open(self) -> bool {
        self.0 > 0
    }

    /// Whether a batch of `frames` that began at `since` may wait on, after a call that `has_sent` one or not.
    pub(crate) fn admits(&mut self, has_sent: bool, frames: usize, since: Time, now: Time) -> bool {
        self.0 = self.0.saturating_sub(has_sent.into());
        self.is_open() && frames < Self::MOST_FRAMES && !Self::is_due(since, now)
    }

    pub(crate) fn is_due(since: Time, now: Time) -> bool {
        now.since(since) >= Self::LONGEST
    }
}

/// How many of a lane's batches have left in time, less the price of those that have not.
#[derive(Default)]
pub(crate) struct Punctuality(u32);

impl Punctuality {
    /// One late batch in so many is forgiven. A virtual machine that stalls makes some of any program's late.
    const PRICE: u32 = 200;
    const MOST: u32 = 16 * Self::PRICE;

    /// When the next batch may begin, after one that began at `since`. A program that often keeps frames waiting for long gets
    /// none for a while.
    pub(crate) fn next_after(&mut self, since: Time, now: Time) -> Time {
        let waited = now.since(since);
        let left = if waited > 10 * Batching::LONGEST {
            self.0.checked_sub(Self::PRICE)
        } else {
            Some(Self::MOST.min(self.0 + 1))
        };
        self.0 = left.unwrap_or(0);
        if left.is_some() { now } else { now + (Self::PRICE * waited).min(Duration::from_secs(5)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(micros: u64) -> Time {
        Time(micros * 1000)
    }

    #[test]
    fn a_batch_ends_with_the_last_answer_or_when_it_is_full_or_old() {
        assert!(!Batching::after_wait(3).is_open());
        let mut batching = Batching::after_wait(4);
        assert!(batching.admits(false, 0, after(0), after(1)));
        assert_eq!(
            [1, 2, 3, 4].map(|frames| batching.admits(true, frames, after(0), after(9))),
            [true, true, true, false]
        );
        assert!(!Batching::after_wait(50).admits(true, 16, after(0), after(9)));
        assert!(!Batching::after_wait(50).admits(true, 2, after(0), after(100)));
    }

    #[test]
    fn a_rare_stall_does_not_end_the_batches_and_a_slow_handler_does() {
        let bans = |late_every: u64| {
            let mut punctuality = Punctuality::default();
            let waits = (1..=10_000u64).map(|batch| if batch % late_every == 0 { 5000 } else { 50 });
            waits.filter(|waited| punctuality.next_after(after(0), after(*waited)) > after(*waited)).count()
        };
        assert_eq!([bans(500), bans(100), bans(1)], [0, 100, 10_000]);
    }
}
