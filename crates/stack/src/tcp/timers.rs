//! When a connection has to act without being asked.

use std::time::Duration;

use sidelane_flow::{KeepAlive, Options, Time};

use super::round_trip::RoundTrip;

/// When to try again after the wire was full.
pub(super) const RETRY: Duration = Duration::from_micros(50);
/// Linux's ceiling for `TCP_CORK` and `MSG_MORE`.
const CORK_CEILING: Duration = Duration::from_millis(200);
/// The longest wait between window probes. Linux answers no more than two a second.
const MAX_PERSIST: Duration = Duration::from_millis(500);
/// Lasting loss takes this long and this many timeouts.
const LOSS_AFTER: (Duration, u32) = (Duration::from_millis(1500), 4);
/// How long a large buffer is kept without being needed, at least. Its successor costs page faults.
const SHRINK_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Timers {
    /// When the peer last sent an acceptable segment.
    pub heard: Time,
    /// When to stop waiting for an ACK or a window; [`Time::NEVER`] while the next poll has to decide.
    expiry: Time,
    /// When the wait that `expiry` belongs to began.
    waiting_since: Time,
    /// How often that wait has expired.
    pub timeouts: u32,
    uncork_at: Time,
    /// When to see whether a large buffer is still needed.
    shrink_at: Time,
    /// When the next unacceptable segment may be answered.
    challenge_at: Time,
    /// The keep-alive probes since `heard`.
    pub keep_alives: u8,
    last_keep_alive: Time,
    keep_alive: KeepAlive,
    user_timeout: Option<Duration>,
}

impl Timers {
    pub fn new(options: &Options, silence: Duration, now: Time) -> Self {
        Self {
            heard: Time(now.0.saturating_sub(silence.as_nanos() as u64)),
            expiry: Time::NEVER,
            waiting_since: now,
            timeouts: 0,
            uncork_at: Time::NEVER,
            shrink_at: Time::NEVER,
            challenge_at: now,
            keep_alives: 0,
            last_keep_alive: now,
            keep_alive: options.keep_alive,
            user_timeout: None,
        }
    }

    pub fn set_options(&mut self, options: &Options) {
        self.keep_alive = options.keep_alive;
        self.user_timeout = options.user_timeout.filter(|timeout| !timeout.is_zero());
    }

    #[inline]
    pub fn on_heard(&mut self, now: Time) {
        (self.heard, self.keep_alives) = (now, 0);
    }

    #[inline]
    pub fn on_progress(&mut self) {
        (self.expiry, self.timeouts) = (Time::NEVER, 0);
    }

    /// Has the running wait last until `expiry` at least.
    pub fn postpone(&mut self, expiry: Time) {
        self.expiry = self.expiry.max(expiry);
    }

    /// New data has gone out behind `flight` bytes.
    #[inline]
    pub fn on_send(&mut self, flight: usize) {
        self.uncork_at = Time::NEVER;
        if flight == 0 {
            self.on_progress();
        }
    }

    /// Whether the peer or the application is being waited for.
    #[cfg(test)]
    pub fn is_waiting(&self) -> bool {
        self.expiry.min(self.uncork_at) != Time::NEVER
    }

    /// Whether an unacceptable segment may be answered, at a rate that cannot sustain a loop of ACKs (RFC 5961,
    /// section 7).
    pub fn may_challenge(&mut self, round_trip: &RoundTrip, now: Time) -> bool {
        let may = now >= self.challenge_at;
        if may {
            self.challenge_at = now + round_trip.timeout(0) * 3 / 4;
        }
        may
    }

    /// Whatever is queued has a timer running: it waits either for the peer or, if corked, for the application.
    #[inline]
    pub fn arm(&mut self, awaits_peer: bool, is_corked: bool, round_trip: &RoundTrip, now: Time) {
        self.uncork_at = if is_corked { self.uncork_at.min(now + CORK_CEILING) } else { Time::NEVER };
        if !awaits_peer {
            self.on_progress();
        } else if self.expiry == Time::NEVER {
            (self.waiting_since, self.expiry) = (now, now + round_trip.timeout(0));
        }
    }

    /// A buffer is large.
    #[inline]
    pub fn arm_shrinking(&mut self, now: Time) {
        self.shrink_at = self.shrink_at.min(now + SHRINK_AFTER);
    }

    /// The earliest timer. Keep-alive runs only while nothing is queued.
    #[inline]
    pub fn deadline(&self, is_idle: bool) -> Time {
        let usual = self.expiry.min(self.uncork_at).min(self.shrink_at);
        if self.user_timeout.is_none() && !self.keep_alive.enabled {
            return usual;
        }
        usual.min(self.give_up_at()).min(self.keep_alive_at(is_idle))
    }

    pub fn is_uncorking(&self, now: Time) -> bool {
        self.uncork_at <= now
    }

    /// Whether it is time to look at the buffers. The timer then stops.
    pub fn take_shrinking(&mut self, now: Time) -> bool {
        let is_due = self.shrink_at <= now;
        if is_due {
            self.shrink_at = Time::NEVER;
        }
        is_due
    }

    /// If the wait has expired, begins a longer one and returns how long it has been in all.
    pub fn time_out(&mut self, is_persisting: bool, round_trip: &RoundTrip, now: Time) -> Option<Duration> {
        (self.expiry <= now).then(|| {
            self.timeouts = self.timeouts.saturating_add(1).min(64);
            let longest = if is_persisting { MAX_PERSIST.max(round_trip.timeout(0)) } else { Duration::MAX };
            self.expiry = now + round_trip.timeout(self.timeouts).min(longest);
            now.since(self.waiting_since)
        })
    }

    /// Whether the wait amounts to lasting loss. A peer that answers may keep its window shut for ever.
    pub fn is_lasting_loss(&self, is_window_shut: bool, now: Time) -> bool {
        let since = if is_window_shut { self.waiting_since.max(self.heard) } else { self.waiting_since };
        now.since(since) >= LOSS_AFTER.0 && self.timeouts >= LOSS_AFTER.1
    }

    /// Whether a timer of the application's has run for so long that it must not start anew, as it would in the
    /// kernel. Up to an eighth is what Linux's own timers may be late by.
    pub fn is_under_way(&self, now: Time) -> bool {
        match self.waited(now) {
            Some(waited) => self.user_timeout.is_some_and(|span| waited > span / 8),
            None => self.keep_alive.enabled && now.since(self.heard) > self.keep_alive.idle / 8,
        }
    }

    /// How long the peer has been waited for, if it is.
    pub fn waited(&self, now: Time) -> Option<Duration> {
        (self.expiry != Time::NEVER).then(|| now.since(self.waiting_since))
    }

    /// When the running wait exceeds the user timeout.
    #[inline]
    pub fn give_up_at(&self) -> Time {
        self.user_timeout.filter(|_| self.expiry != Time::NEVER).map_or(Time::NEVER, |span| self.waiting_since + span)
    }

    #[inline]
    pub fn keep_alive_at(&self, is_idle: bool) -> Time {
        match self.keep_alives {
            _ if !self.keep_alive.enabled || !is_idle => Time::NEVER,
            0 => self.heard + self.keep_alive.idle,
            _ => self.last_keep_alive + self.keep_alive.interval.max(RETRY),
        }
    }

    /// Counts a keep-alive probe, or returns false if none is left. As on Linux, a user timeout replaces the count.
    pub fn keep_alive(&mut self, now: Time) -> bool {
        let is_exhausted = match self.user_timeout {
            Some(timeout) => self.keep_alives > 0 && now.since(self.heard) >= timeout,
            None => self.keep_alives >= self.keep_alive.probes,
        };
        (self.keep_alives, self.last_keep_alive) = (self.keep_alives.saturating_add(1), now);
        !is_exhausted
    }
}
