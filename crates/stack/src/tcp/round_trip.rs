//! The round-trip estimate of RFC 6298, in nanoseconds, and the timeout that follows from it.

use std::time::Duration;

use sidelane_flow::Time;

const MIN_TIMEOUT: u64 = 4_000_000;
const MAX_TIMEOUT: u64 = 60_000_000_000;
/// The most doublings of the timeout that needless probes can cause.
const MAX_PATIENCE: u32 = 6;

pub(super) struct RoundTrip {
    /// Zero if unknown.
    smoothed: u64,
    variance: u64,
    /// The bytes to be acknowledged before the running measurement ends; zero if there is none.
    timed: usize,
    /// [`Time::NEVER`] until the poll after the transmission, which has a fresh clock.
    sent_at: Time,
    /// Probes since the last measurement that the peer has not reported as duplicates.
    probes: u32,
    /// Those that it has. Each doubles the timeout, or a longer round trip could never be measured.
    patience: u32,
}

impl RoundTrip {
    pub fn new(known: Duration) -> Self {
        let smoothed = known.as_nanos().min(MAX_TIMEOUT.into()) as u64;
        Self { smoothed, variance: smoothed / 4, timed: 0, sent_at: Time::NEVER, probes: 0, patience: 0 }
    }

    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    pub fn variance(&self) -> Duration {
        Duration::from_nanos(self.variance)
    }

    /// How long to wait for an ACK after `timeouts` in a row.
    #[inline]
    pub fn timeout(&self, timeouts: u32) -> Duration {
        let base = (self.smoothed + self.smoothed.max(4 * self.variance)).clamp(MIN_TIMEOUT, MAX_TIMEOUT);
        Duration::from_nanos((base << (timeouts + self.patience).min(16)).min(MAX_TIMEOUT))
    }

    /// New data has gone out, and `flight` bytes are now unacknowledged.
    #[inline]
    pub fn on_send(&mut self, flight: usize) {
        if self.timed == 0 {
            (self.timed, self.sent_at) = (flight, Time::NEVER);
        }
    }

    #[inline]
    pub fn on_poll(&mut self, now: Time) {
        self.sent_at = self.sent_at.min(now);
    }

    /// Karn's rule: the ACK could now be for either transmission.
    pub fn on_resend(&mut self) {
        self.timed = 0;
    }

    pub fn on_probe(&mut self) {
        self.probes = self.probes.saturating_add(1);
    }

    /// The peer has received something twice.
    pub fn on_duplicate(&mut self) {
        if self.probes > 0 {
            self.probes -= 1;
            self.patience = MAX_PATIENCE.min(self.patience + 1);
        }
    }

    #[inline(always)]
    pub fn on_ack(&mut self, acked: usize, now: Time) {
        if (1..=acked).contains(&self.timed) && now > self.sent_at {
            let sample = (now.0 - self.sent_at.0).min(MAX_TIMEOUT);
            (self.smoothed, self.variance) = match self.smoothed {
                0 => (sample, sample / 2),
                smoothed => ((7 * smoothed + sample) / 8, (3 * self.variance + smoothed.abs_diff(sample)) / 4),
            };
            (self.probes, self.patience) = (0, 0);
        }
        self.timed = self.timed.saturating_sub(acked);
    }
}
