//! The round-trip estimate of RFC 6298, in nanoseconds, and the timeouts that follow from it.

use std::time::Duration;

const MIN_PROBE_TIMEOUT: u64 = 4_000_000;
/// Linux's least margin over the round trip. A shorter silence may be a delayed ACK.
const MIN_MARGIN: u64 = 200_000_000;
/// RFC 6298, section 2.1.
const FIRST_TIMEOUT: u64 = 1_000_000_000;
const MAX_TIMEOUT: u64 = 60_000_000_000;
/// The most doublings of the probe timeout that needless probes can cause.
const MAX_PATIENCE: u32 = 6;

pub(super) struct RoundTrip {
    /// Zero if unknown.
    smoothed: u64,
    variance: u64,
    least: u64,
    /// Needless probes since the last measurement. Each doubles the wait for the next, or a longer round trip could
    /// never be measured.
    patience: u32,
}

impl RoundTrip {
    pub fn new(known: Duration) -> Self {
        let smoothed = known.as_nanos().min(MAX_TIMEOUT.into()) as u64;
        Self { smoothed, variance: smoothed / 4, least: smoothed, patience: 0 }
    }

    #[inline]
    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed)
    }

    pub fn variance(&self) -> Duration {
        Duration::from_nanos(self.variance)
    }

    pub fn least(&self) -> Duration {
        Duration::from_nanos(self.least)
    }

    /// How long to wait for an ACK after `timeouts` in a row.
    #[inline]
    pub fn timeout(&self, timeouts: u32) -> Duration {
        let base = (self.smoothed + self.smoothed.max(4 * self.variance)).clamp(MIN_PROBE_TIMEOUT, MAX_TIMEOUT);
        Duration::from_nanos((base << (timeouts + self.patience).min(16)).min(MAX_TIMEOUT))
    }

    /// The RTO: the silence after which all that is in flight counts as lost.
    pub fn retransmission_timeout(&self) -> Duration {
        let known = self.smoothed + MIN_MARGIN.max(4 * self.variance);
        Duration::from_nanos(if self.smoothed == 0 { FIRST_TIMEOUT } else { known })
    }

    pub fn on_needless_probes(&mut self, count: u32) {
        self.patience = MAX_PATIENCE.min(self.patience.saturating_add(count));
    }

    #[inline(always)]
    pub fn on_sample(&mut self, nanos: u64) {
        let sample = nanos.min(MAX_TIMEOUT);
        (self.smoothed, self.variance, self.least) = match self.smoothed {
            0 => (sample, sample / 2, sample),
            smoothed => (
                (7 * smoothed + sample) / 8,
                (3 * self.variance + smoothed.abs_diff(sample)) / 4,
                self.least.min(sample),
            ),
        };
        self.patience = 0;
    }
}
