//! When to promote, when to hand back and how long to spin: pure functions of what has been counted.

pub(crate) mod crowding;
pub(crate) mod trial;

use std::time::Duration;

use sidelane_flow::{Profile, Protocol, Reason, Settings, Time};

pub(crate) use sidelane_lane::Tally;

/// A promotion and a hand-back together cost about what this many transfers save.
const WINDOW: u32 = 64;
/// A flow that takes longer over a window is quiet.
const CHATTY_WITHIN: Duration = Duration::from_secs(1);
/// From this mean size on, the kernel's offloads win. The gap between the two keeps a flow from flapping.
const BULK_TO_PROMOTE: u64 = 3000;
const BULK_TO_STAY: u64 = 6000;
/// A one-way stream of small writes at this pace gains more from the kernel's coalescing than from the lane.
const STREAMING_GAP: Duration = Duration::from_micros(10);
/// Beyond this round trip, the microseconds saved are lost in the noise.
const NEAR: Duration = Duration::from_millis(1);
/// Under `auto`, a flow that has carried nothing for this long is handed back.
pub(crate) const IDLE: Duration = Duration::from_secs(1);
/// The longest that a spin goes without looking at the kernel's descriptors.
pub(crate) const KERNEL_INTERVAL: Duration = Duration::from_micros(20);
const AUTO_SPIN: Duration = Duration::from_micros(100);
/// The spin of a thread whose waits have just outlasted that. Threads that are asked in turn otherwise all fall asleep,
/// and then each waits for the others to be woken.
const STRETCHED_SPIN: Duration = Duration::from_micros(400);
/// Under `auto`, a spin offers its core to other threads this often.
const OFFER_EVERY: Duration = Duration::from_micros(5);
/// An offer that took this long was taken.
const TAKEN: Duration = Duration::from_nanos(1200);
/// A thread that kept the core this long computes. One that sleeps gets the core back from it sooner than one that spins.
const KEPT: Duration = Duration::from_micros(400);
/// If that happens again this soon after a rest, the next rest is longer.
const RELAPSE: Duration = Duration::from_millis(2);

/// Whether there is enough for a verdict.
#[inline]
pub(crate) fn is_full(tally: &Tally) -> bool {
    tally.transfers >= WINDOW || tally.bytes >= u64::from(WINDOW) * BULK_TO_STAY * 4
}

fn is_bulk(tally: &Tally, protocol: Protocol, mean: u64, gap: Duration, now: Time) -> bool {
    let streaming = tally.turns < tally.transfers / 16 && now.since(tally.since) < gap * tally.transfers;
    tally.bytes > mean * u64::from(tally.transfers) || (protocol == Protocol::Tcp && streaming)
}

/// Whether `auto` promotes a flow with this full tally. A new window begins.
pub(crate) fn judge_in_kernel(tally: &mut Tally, protocol: Protocol, now: Time) -> Result<(), Reason> {
    let window = std::mem::replace(tally, Tally::starting(now));
    if is_bulk(&window, protocol, BULK_TO_PROMOTE, 2 * STREAMING_GAP, now) {
        Err(Reason::Bulk)
    } else if now.since(window.since) > CHATTY_WITHIN {
        Err(Reason::Quiet)
    } else {
        Ok(())
    }
}

/// Whether `auto` keeps a connection with this full tally in its lane. A new window begins.
pub(crate) fn judge_in_lane(tally: &mut Tally, now: Time) -> Result<(), Reason> {
    let window = std::mem::replace(tally, Tally::starting(now));
    if is_bulk(&window, Protocol::Tcp, BULK_TO_STAY, STREAMING_GAP, now) { Err(Reason::Bulk) } else { Ok(()) }
}

pub(crate) fn judge_distance(profile: Profile, round_trip: Duration) -> Result<(), Reason> {
    if profile == Profile::Auto && round_trip > NEAR { Err(Reason::Distant) } else { Ok(()) }
}

/// When a thread that was promoting from `start` to `end` may do so again. The connections of an event loop earn their
/// lanes together, and promoting them in a row would stall every request for milliseconds.
pub(crate) fn next_promotion(profile: Profile, start: Time, end: Time) -> Time {
    match profile {
        Profile::Latency => Time(0),
        Profile::Auto => end + (4 * end.since(start)).min(Duration::from_millis(2)),
    }
}

/// When to promote a flow that was queued at one time and last used at another. A call that meets the switch waits for
/// it, so it is made in a pause of the flow's. One that has none is not left waiting for long.
pub(crate) fn moment_to_switch(queued_at: Time, last_used: Time) -> Time {
    const PAUSE: Duration = Duration::from_micros(200);
    const LATEST: Duration = Duration::from_millis(1);
    (last_used + PAUSE).min(queued_at + LATEST)
}

/// Spaces out the attempts to promote a flow that keeps being refused or handed back.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    not_before: Time,
    strikes: u8,
}

impl Backoff {
    pub(crate) fn allows(&self, now: Time) -> bool {
        now >= self.not_before
    }

    pub(crate) fn strike(&mut self, reason: Reason, now: Time) {
        const FORGIVEN_AFTER: Duration = Duration::from_secs(2);
        let (first, longest) = match reason {
            // These are cheap to find out again, or another event says when they have passed.
            Reason::NotConnected | Reason::InUse | Reason::Forked | Reason::Quiet | Reason::Crowded => return,
            // It is no fault of the flow's.
            Reason::Attaching => return self.not_before = now + Duration::from_millis(4),
            Reason::Asymmetric => (Duration::from_millis(250), Duration::from_secs(1)),
            Reason::Policy => (Duration::from_millis(50), Duration::from_secs(2)),
            Reason::Bulk => (Duration::from_millis(20), Duration::from_secs(4)),
            _ => (Duration::from_micros(250), Duration::from_secs(1)),
        };
        if now.since(self.not_before) > FORGIVEN_AFTER {
            self.strikes = 0;
        }
        self.not_before = now + (first * (1 << self.strikes)).min(longest);
        self.strikes = (self.strikes + 1).min(16);
    }
}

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

    /// When the next batch may begin. A program that has kept frames waiting for long gets none for a while.
    pub(crate) fn next_after(since: Time, now: Time) -> Time {
        let waited = now.since(since);
        if waited > 10 * Self::LONGEST { now + (200 * waited).min(Duration::from_secs(5)) } else { now }
    }
}

/// What a thread has learnt about whether spinning pays. It does not when the peer needs this core to answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spinning {
    failures: u8,
    skip: u16,
    /// How many more spins must fail before they are no longer stretched.
    stretch: u8,
    /// How many more offers must be declined before the core counts as this thread's own. The scheduler declines some
    /// even while other threads want it.
    shares_core: u8,
    rests_until: Time,
    /// How many rests have followed closely on each other. One alone is some chore of the host's.
    rests: u8,
}

impl Spinning {
    pub(crate) const EAGER: Self =
        Self { failures: 0, skip: 0, stretch: 0, shares_core: 0, rests_until: Time(0), rests: 0 };

    /// How long the wait that begins `now` spins.
    #[inline]
    pub(crate) fn budget(&mut self, settings: &Settings, now: Time) -> Duration {
        match (settings.spin, settings.profile) {
            (Some(spin), _) => spin,
            (None, Profile::Latency) => Duration::MAX,
            (None, Profile::Auto) if self.skip == 0 && now >= self.rests_until => {
                if self.stretch > 0 {
                    STRETCHED_SPIN
                } else {
                    AUTO_SPIN
                }
            }
            (None, Profile::Auto) => {
                self.skip = self.skip.saturating_sub(1);
                Duration::ZERO
            }
        }
    }

    /// Until when a wait that begins `now` does nothing but spin.
    #[inline]
    pub(crate) fn undivided_until(mut self, settings: &Settings, now: Time) -> Time {
        (now + self.budget(settings, now)).min(self.next_offer(settings, now))
    }

    /// When a spin next offers its core.
    #[inline]
    pub(crate) fn next_offer(&self, settings: &Settings, now: Time) -> Time {
        match settings.profile {
            Profile::Latency => Time::NEVER,
            Profile::Auto if self.shares_core > 0 => now,
            Profile::Auto => now + OFFER_EVERY,
        }
    }

    /// Whether another thread seems to have had the core from `start` to `end`.
    pub(crate) fn is_taken(start: Time, end: Time) -> bool {
        end.since(start) > TAKEN
    }

    /// Learns from an offer that lasted from `start` to `end`. Returns whether the spin goes on.
    pub(crate) fn offered(&mut self, start: Time, end: Time) -> bool {
        let away = end.since(start);
        self.shares_core = if Self::is_taken(start, end) { 16 } else { self.shares_core.saturating_sub(1) };
        if away > KEPT {
            self.rests = if start.since(self.rests_until) < RELAPSE { (self.rests + 1).min(3) } else { 0 };
            self.rests_until = end + ([0, 1, 4, 16][usize::from(self.rests)] * away).min(Duration::from_millis(200));
        }
        away <= KEPT
    }

    /// Whether the thread sleeps because others keep wanting its core.
    pub(crate) fn is_displaced(&self, now: Time) -> bool {
        self.rests >= 3 && now < self.rests_until
    }

    /// Learns from a wait that got what it `waited` for, and `was_spinning` then or not.
    #[inline]
    pub(crate) fn succeed(&mut self, waited: Duration, was_spinning: bool) {
        if (AUTO_SPIN..STRETCHED_SPIN).contains(&waited) {
            (self.failures, self.skip, self.stretch) = (0, 0, 2);
        } else if was_spinning {
            self.failures = 0;
        }
    }

    /// A spin ran out. After a few in a row, ever more waits sleep at once.
    pub(crate) fn fail(&mut self) {
        self.failures = (self.failures + 1).min(11);
        self.skip = (1 << self.failures) >> 3;
        self.stretch = self.stretch.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sidelane_lane::Direction::{self, Receive, Send};

    fn tally(pattern: &[Direction], bytes: usize) -> Tally {
        let mut tally = Tally::starting(Time(0));
        for direction in pattern.iter().cycle() {
            if is_full(&tally) {
                break;
            }
            tally.count(*direction, bytes);
        }
        tally
    }

    fn after(micros: u64) -> Time {
        Time(micros * 1000)
    }

    #[test]
    fn a_quick_exchange_of_small_messages_is_promoted_and_kept() {
        assert_eq!(judge_in_kernel(&mut tally(&[Send, Receive], 100), Protocol::Tcp, after(200)), Ok(()));
        assert_eq!(judge_in_lane(&mut tally(&[Send, Receive], 100), after(200)), Ok(()));
    }

    #[test]
    fn slow_and_bulk_flows_stay_in_the_kernel() {
        assert_eq!(
            judge_in_kernel(&mut tally(&[Send, Receive], 100), Protocol::Tcp, after(2_000_000)),
            Err(Reason::Quiet)
        );
        assert_eq!(judge_in_kernel(&mut tally(&[Send], 8192), Protocol::Tcp, after(5000)), Err(Reason::Bulk));
        assert_eq!(judge_in_kernel(&mut tally(&[Send], 100), Protocol::Tcp, after(100)), Err(Reason::Bulk));
        assert_eq!(judge_in_lane(&mut tally(&[Receive], 1 << 20), after(5000)), Err(Reason::Bulk));
    }

    #[test]
    fn a_fast_feed_of_datagrams_is_not_bulk() {
        assert_eq!(judge_in_kernel(&mut tally(&[Receive], 100), Protocol::Udp, after(100)), Ok(()));
    }

    #[test]
    fn a_size_between_the_thresholds_stays_where_it_is() {
        assert!(judge_in_kernel(&mut tally(&[Send, Receive], 4096), Protocol::Tcp, after(5000)).is_err());
        assert!(judge_in_lane(&mut tally(&[Send, Receive], 4096), after(5000)).is_ok());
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
    fn only_auto_pauses_between_promotions() {
        assert_eq!(next_promotion(Profile::Auto, after(100), after(300)), after(1100));
        assert_eq!(next_promotion(Profile::Auto, after(0), after(30_000)), after(32_000));
        assert!(next_promotion(Profile::Latency, after(100), after(300)) < after(300));
    }

    #[test]
    fn a_switch_waits_for_a_pause_but_not_for_long() {
        assert_eq!(moment_to_switch(after(0), after(150)), after(350));
        assert_eq!(moment_to_switch(after(0), after(950)), after(1000));
    }

    #[test]
    fn backoff_doubles_and_is_forgiven() {
        let mut backoff = Backoff::default();
        backoff.strike(Reason::Loss, after(0));
        assert!(!backoff.allows(after(249)) && backoff.allows(after(250)));
        backoff.strike(Reason::Loss, after(1000));
        assert!(!backoff.allows(after(1499)) && backoff.allows(after(1500)));
        backoff.strike(Reason::Loss, after(60_000_000));
        assert!(backoff.allows(after(60_000_250)));
    }

    #[test]
    fn waiting_for_an_interface_is_not_held_against_a_flow() {
        let mut backoff = Backoff::default();
        (0..50).for_each(|step| backoff.strike(Reason::Attaching, after(4000 * step)));
        backoff.strike(Reason::UnusualCall, after(300_000));
        assert!(backoff.allows(after(300_250)));
    }

    #[test]
    fn a_spin_gives_way_to_other_waiters_and_rests_beside_a_thread_that_computes() {
        let (mut spinning, settings) = (Spinning::EAGER, Settings::default());
        assert_eq!(spinning.next_offer(&settings, after(0)), after(5));
        assert!(spinning.offered(after(5), after(9)));
        assert_eq!(spinning.next_offer(&settings, after(9)), after(9));
        // Each offer is kept for 3 ms, and made as soon as the last rest is over.
        for (start, rests_until) in [(10, 13), (13, 19), (19, 34), (34, 85)] {
            assert_eq!(spinning.budget(&settings, after(1000 * start)), AUTO_SPIN);
            assert!(!spinning.offered(after(1000 * start), after(1000 * (start + 3))));
            assert!(spinning.budget(&settings, after(1000 * rests_until - 1)).is_zero());
            assert_eq!(spinning.is_displaced(after(1000 * (start + 3))), start == 34);
        }
    }

    #[test]
    fn a_spin_is_stretched_only_while_that_would_catch_the_message() {
        let (mut spinning, settings) = (Spinning::EAGER, Settings::default());
        let budgets = [20, 250, 250, 5000, 20, 5000, 20].map(|micros| {
            let (budget, waited) = (spinning.budget(&settings, after(0)), Duration::from_micros(micros));
            if waited > budget {
                spinning.fail();
            }
            spinning.succeed(waited, waited <= budget);
            budget.as_micros()
        });
        assert_eq!(budgets, [100, 100, 400, 400, 400, 400, 100]);
    }

    #[test]
    fn a_thread_whose_spins_keep_failing_seldom_spins() {
        let (mut spinning, settings) = (Spinning::EAGER, Settings::default());
        let spins = (0..10_000)
            .filter(|_| !spinning.budget(&settings, after(0)).is_zero() && (spinning.fail(), true).1)
            .count();
        assert!((10..100).contains(&spins), "{spins}");
    }
}
