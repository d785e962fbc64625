//! The poll, and the timers that it runs.

use std::time::Duration;

use sidelane_flow::{KeepAlive, Options, Time};

use super::{Connection, Trouble};
use crate::Wire;

/// When to try again after the wire was full.
const RETRY: Duration = Duration::from_micros(50);
/// Linux's ceiling for `TCP_CORK` and `MSG_MORE`.
const CORK_CEILING: Duration = Duration::from_millis(200);
/// The longest wait between window probes. Linux answers no more than two a second.
const MAX_PERSIST: Duration = Duration::from_millis(500);
/// [`Trouble::Loss`] takes this long and this many timeouts.
const LOSS_AFTER: (Duration, u32) = (Duration::from_millis(1500), 4);
/// How long a large buffer is kept without being needed, at least. Its successor costs page faults.
const SHRINK_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Timers {
    /// When the peer last sent an acceptable segment.
    heard: Time,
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
    pub challenge_at: Time,
    /// The keep-alive probes since `heard`.
    keep_alives: u8,
    last_keep_alive: Time,
    keep_alive: KeepAlive,
    user_timeout: Option<Duration>,
}

impl Timers {
    pub fn new(options: &Options, now: Time) -> Self {
        Self {
            heard: now,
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

    /// When the running wait exceeds the user timeout.
    #[inline]
    fn give_up_at(&self) -> Time {
        self.user_timeout.filter(|_| self.expiry != Time::NEVER).map_or(Time::NEVER, |span| self.waiting_since + span)
    }
}

impl Connection {
    /// Runs the timers and sends all that is due. Returns when to poll again at the latest, which is after `now`.
    pub fn poll(&mut self, now: Time, wire: &mut impl Wire) -> Time {
        self.now = self.now.max(now);
        if !self.is_dead() && self.deadline() <= self.now {
            self.expire();
        }
        let deadline = if self.is_dead() {
            if self.reset_owed == Some(true) {
                self.reset(wire);
            }
            if self.reset_owed == Some(true) { self.now + RETRY } else { Time::NEVER }
        } else {
            let round_trip = self.recovery.round_trip.smoothed();
            self.receiver.tune(self.counters.bytes_received, self.unread(), round_trip, self.now);
            self.sender.tune(self.recovery.window());
            self.flush(wire);
            self.arm();
            // An ACK can only be overdue here if the wire was full.
            self.deadline().min(if self.blocked { self.now + RETRY } else { self.receiver.ack_at })
        };
        self.stirred = false;
        deadline
    }

    #[inline]
    fn deadline(&self) -> Time {
        let timers = &self.timers;
        timers
            .expiry
            .min(timers.uncork_at)
            .min(timers.shrink_at)
            .min(timers.give_up_at())
            .min(self.keep_alive_at())
            .min(self.recovery.deadline())
    }

    /// Whatever is queued has a timer running: it waits either for the peer or for the application.
    #[inline]
    fn arm(&mut self) {
        self.recovery.on_poll(self.sender.flight, self.now);
        if self.queue.is_large() || self.unread.is_large() {
            self.timers.shrink_at = self.timers.shrink_at.min(self.now + SHRINK_AFTER);
        }
        let corked = self.sender.is_corked(self.queued());
        self.timers.uncork_at = if corked { self.timers.uncork_at.min(self.now + CORK_CEILING) } else { Time::NEVER };
        if self.sender.flight == 0 && (corked || self.queued() == 0) {
            self.timers.on_progress();
        } else if self.timers.expiry == Time::NEVER {
            (self.timers.waiting_since, self.timers.expiry) =
                (self.now, self.now + self.recovery.round_trip.timeout(0));
        }
    }

    #[cold]
    fn expire(&mut self) {
        if self.timers.uncork_at <= self.now {
            self.sender.push(self.queued());
        }
        if self.timers.shrink_at <= self.now {
            self.timers.shrink_at = Time::NEVER;
            if self.queue.shrink() {
                self.recovery.on_idle();
            }
            if !self.reassembly.has_gap() {
                self.unread.shrink();
            }
        }
        if self.recovery.deadline() <= self.now {
            self.recovery.detect(self.sender.flight, 0, self.now);
        }
        if self.timers.expiry <= self.now {
            self.time_out();
        }
        if self.timers.give_up_at() <= self.now {
            self.trouble = Some(Trouble::TimedOut);
        }
        if self.keep_alive_at() <= self.now {
            self.keep_alive();
        }
    }

    fn time_out(&mut self) {
        let timers = &mut self.timers;
        timers.timeouts = timers.timeouts.saturating_add(1).min(64);
        let mut wait = self.recovery.round_trip.timeout(timers.timeouts);
        let mut silence = self.now.since(timers.waiting_since);
        if self.sender.flight == 0 || self.sender.window == 0 {
            self.probe_owed = true;
            wait = wait.min(MAX_PERSIST.max(self.recovery.round_trip.timeout(0)));
            // A peer that answers may keep its window shut for ever.
            if !self.blocked {
                silence = silence.min(self.now.since(timers.heard));
            }
        } else if silence < self.recovery.round_trip.retransmission_timeout() || timers.timeouts == 1 {
            self.recovery.probe(timers.timeouts == 1 && self.sender.flight <= self.sender.window);
        } else {
            self.recovery.time_out(self.sender.flight, self.now);
        }
        timers.expiry = self.now + wait;
        if silence >= LOSS_AFTER.0 && timers.timeouts >= LOSS_AFTER.1 {
            self.trouble.get_or_insert(Trouble::Loss);
        }
    }

    #[inline]
    fn keep_alive_at(&self) -> Time {
        let Timers { keep_alive, keep_alives, heard, last_keep_alive, .. } = &self.timers;
        match keep_alives {
            _ if !keep_alive.enabled || self.queued() > 0 => Time::NEVER,
            0 => *heard + keep_alive.idle,
            _ => *last_keep_alive + keep_alive.interval.max(RETRY),
        }
    }

    /// As on Linux, a user timeout replaces the count of probes.
    fn keep_alive(&mut self) {
        let timers = &mut self.timers;
        let exhausted = match timers.user_timeout {
            Some(timeout) => timers.keep_alives > 0 && self.now.since(timers.heard) >= timeout,
            None => timers.keep_alives >= timers.keep_alive.probes,
        };
        if exhausted {
            self.trouble = Some(Trouble::TimedOut);
        } else {
            (timers.keep_alives, timers.last_keep_alive) = (timers.keep_alives.saturating_add(1), self.now);
            self.probe_owed = true;
        }
    }
}
