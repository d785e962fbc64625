//! Histograms of nanoseconds, and the figures drawn from them.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// An hour. The room is taken at the start, so that recording never allocates.
const LONGEST: u64 = 3_600_000_000_000;

/// Latencies in nanoseconds, to three digits. They travel as pairs of a value and its count.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub(crate) struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(LONGEST, 3).expect("the bounds are valid"))
    }
}

impl From<Vec<(u64, u64)>> for Latencies {
    fn from(counts: Vec<(u64, u64)>) -> Self {
        let mut latencies = Self::default();
        latencies.extend(counts);
        latencies
    }
}

impl From<Latencies> for Vec<(u64, u64)> {
    fn from(latencies: Latencies) -> Self {
        latencies.counts().collect()
    }
}

impl Extend<(u64, u64)> for Latencies {
    fn extend<T: IntoIterator<Item = (u64, u64)>>(&mut self, counts: T) {
        counts.into_iter().for_each(|(nanos, count)| self.0.saturating_record_n(nanos, count));
    }
}

impl Latencies {
    #[inline]
    pub fn record(&mut self, nanos: u64) {
        self.0.saturating_record(nanos);
    }

    pub fn counts(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter_recorded().map(|step| (step.value_iterated_to(), step.count_at_value()))
    }

    pub fn spread(&self) -> Spread {
        let [p50, p99, p99_9] = [0.5, 0.99, 0.999].map(|quantile| self.0.value_at_quantile(quantile));
        let (min, max) = (self.0.min(), self.0.max());
        Spread { min, p50, p99, p99_9, max, jitter: p99.saturating_sub(min) }
    }
}

/// The figures of one histogram, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Spread {
    /// The least.
    pub min: u64,
    /// The median.
    pub p50: u64,
    /// The 99th percentile.
    pub p99: u64,
    /// The 99.9th percentile.
    pub p99_9: u64,
    /// The greatest.
    pub max: u64,
    /// The 99th percentile less the least, as Onload's figures have it.
    pub jitter: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_those_of_the_samples() {
        let latencies = Latencies::from((1001..=2000).map(|nanos| (nanos, 1)).collect::<Vec<_>>());
        assert_eq!(latencies.spread(), Spread { min: 1001, p50: 1500, p99: 1990, p99_9: 1999, max: 2000, jitter: 989 });
    }

    #[test]
    fn a_histogram_travels_unchanged() {
        let sent = Latencies::from(vec![(0, 1), (900, 5), (123_456, 2), (7_000_000_000, 1)]);
        let received: Latencies = serde_json::from_str(&serde_json::to_string(&sent).unwrap()).unwrap();
        assert_eq!(received.0, sent.0);
    }
}
