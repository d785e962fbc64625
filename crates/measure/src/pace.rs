//! When each message is sent, and what its latency is. The clock is the caller's.

use std::io;

use serde::{Deserialize, Serialize};

use crate::latencies::Latencies;
use crate::plan::Burst;

/// What a burst came to.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub latencies: Latencies,
    /// Messages that were answered.
    pub answered: u64,
    /// Messages that were sent and not answered.
    pub lost: u64,
    /// Messages that were due at a fixed rate, and were still waiting their turn at the end.
    pub unsent: u64,
}

/// Calls `exchange`, which says whether the reply came, until the burst's time is up. `now` gives nanoseconds.
///
/// A latency is half the round trip. At a fixed rate it also holds the whole wait from the intended send time, so a
/// stall counts against every message that it held up.
#[inline]
pub(crate) fn run(
    burst: &Burst,
    now: impl Fn() -> u64,
    mut exchange: impl FnMut() -> io::Result<bool>,
) -> io::Result<Tally> {
    let mut tally = Tally::default();
    let start = now();
    let end = start + burst.duration.as_nanos() as u64;
    // From the index, so that rounding does not add up.
    let due = |index: u64| burst.rate.map(|rate| start + index * 1_000_000_000 / u64::from(rate));
    for index in 0.. {
        let due = due(index);
        if due.is_some_and(|due| due >= end) {
            break;
        }
        let mut sent = now();
        while due.is_some_and(|due| sent < due) {
            sent = now();
        }
        let late = due.map(|due| sent - due);
        // The first is always sent, so that there is a figure.
        if sent >= end && index > 0 {
            let Some(late) = late else { break };
            // It would have taken longer still, but to leave it out would hide a stall at the end.
            tally.latencies.record(late);
            tally.unsent += 1;
        } else if exchange()? {
            tally.latencies.record((now() - sent) / 2 + late.unwrap_or(0));
            tally.answered += 1;
        } else {
            tally.lost += 1;
        }
    }
    Ok(tally)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;

    const MICRO: u64 = 1000;

    /// Runs 10 ms in virtual time. `round_trip` gives each message's in microseconds, or none if it is lost.
    fn simulate(rate: Option<u32>, round_trip: impl Fn(u64) -> Option<u64>) -> Tally {
        let (clock, mut index) = (Cell::new(0), 0);
        let now = || clock.replace(clock.get() + 1);
        let exchange = || {
            let micros = round_trip(index);
            index += 1;
            clock.set(clock.get() + micros.unwrap_or(100) * MICRO);
            Ok(micros.is_some())
        };
        run(&Burst { size: 0, duration: Duration::from_millis(10), rate }, now, exchange).unwrap()
    }

    fn slower_than(tally: &Tally, micros: u64) -> u64 {
        tally.latencies.counts().filter(|(nanos, _)| *nanos > micros * MICRO).map(|(_, count)| count).sum()
    }

    #[test]
    fn a_latency_is_half_the_round_trip() {
        let tally = simulate(None, |_| Some(4));
        assert_eq!((tally.latencies.spread().p50, tally.unsent), (2 * MICRO, 0));
        assert!((2495..=2500).contains(&tally.answered), "{}", tally.answered);
    }

    #[test]
    fn a_fixed_rate_sends_exactly_its_share() {
        let tally = simulate(Some(30_000), |_| Some(4));
        assert_eq!((tally.answered, tally.unsent, slower_than(&tally, 3)), (300, 0, 0));
    }

    #[test]
    fn a_stall_counts_against_every_message_that_it_held_up() {
        let stalling = |index| Some(if index == 20 { 1000 } else { 2 });
        assert_eq!(slower_than(&simulate(None, stalling), 50), 1);

        // One is due every 100 µs, so nine wait behind the stalled one, the first of them for 900 µs.
        let tally = simulate(Some(10_000), stalling);
        assert_eq!((tally.answered, slower_than(&tally, 50)), (100, 10));
        assert_eq!(tally.latencies.spread().max / MICRO, 901);
    }

    #[test]
    fn a_rate_that_cannot_be_kept_shows_in_the_figures() {
        let tally = simulate(Some(100_000), |_| Some(20));
        assert_eq!((tally.answered, tally.unsent, tally.latencies.0.len()), (500, 500, 1000));
        assert!(tally.latencies.spread().p50 > 2000 * MICRO);
    }

    #[test]
    fn a_lost_message_is_counted_and_has_no_latency() {
        let tally = simulate(Some(1000), |index| (index != 3).then_some(2));
        assert_eq!((tally.answered, tally.lost, tally.latencies.0.len()), (9, 1, 9));
    }
}
