//! A process that seems crowded times its transfers in the lanes, then in the kernel, and keeps the faster.
//!
//! Wasted turns alone do not tell. Four threads that are asked one after the other waste as many as sixteen that are
//! asked at once, but only time that would have been idle: the first run at twice the kernel's rate, the others at half.

use std::time::Duration;

use sidelane_flow::Time;

/// How long each side is timed.
const HEAT: Duration = Duration::from_millis(20);
/// A heat is timed once no flow has switched for this long, and starts over if one does.
const CALM: Duration = Duration::from_millis(3);
/// After this long it no longer minds the switches.
const PATIENCE: Duration = Duration::from_millis(250);
/// The kernel must be this much faster. At a rate that the peers set, the lanes stay.
const MARGIN: f32 = 1.15;
/// How long the kernel keeps the flows after each win in a row. The first may be noise.
const STAYS: [Duration; 4] =
    [Duration::from_millis(100), Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(16)];
/// The same for the lanes, which then go without a trial.
const RESPITES: [Duration; 4] =
    [Duration::from_millis(500), Duration::from_secs(2), Duration::from_secs(8), Duration::from_secs(16)];
/// Wins that are further apart than this, beyond what they earned, are not in a row.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(2);

/// Where the flows are during a heat.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Lanes,
    Kernel { to_beat: f32 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Heat {
    side: Side,
    /// Until when a switch makes it start over.
    patient_until: Time,
    /// When the timing began, and the count of transfers then.
    start: Option<(Time, u64)>,
}

/// One process's trials.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trial {
    heat: Option<Heat>,
    /// The wins in a row, less one, and whether they are the kernel's.
    streak: Option<(usize, bool)>,
    /// When [`Trial::step`] is next due, or else when the next trial may begin.
    pub(crate) due: Time,
    /// Until when the flows of threads that have to give way belong in the kernel.
    pub(crate) kernel_until: Time,
}

impl Trial {
    pub(crate) const NONE: Self = Self { heat: None, streak: None, due: Time(0), kernel_until: Time(0) };

    pub(crate) fn is_on(&self) -> bool {
        self.heat.is_some()
    }

    /// Begins one, unless one is on or the last verdict stands.
    pub(crate) fn begin(&mut self, now: Time) {
        if !self.is_on() && now >= self.due {
            self.streak = self.streak.filter(|_| now.since(self.due) < FORGOTTEN_AFTER);
            self.call(Side::Lanes, now);
        }
    }

    fn call(&mut self, side: Side, now: Time) {
        (self.heat, self.due) = (Some(Heat { side, patient_until: now + PATIENCE, start: None }), now + CALM);
    }

    /// Goes on, given a running count of the process's `transfers` and when a flow last `switched`.
    pub(crate) fn step(&mut self, now: Time, transfers: u64, switched: Time) {
        let Some(heat) = self.heat.as_mut().filter(|_| now >= self.due) else { return };
        if now.since(self.due) > 2 * HEAT {
            // The traffic has paused, so the heats would not compare.
            return (self.heat, self.kernel_until) = (None, Time(0));
        }
        if now < heat.patient_until && switched + CALM > heat.start.map_or(now, |(since, _)| since) {
            return (heat.start, self.due) = (None, now + CALM);
        }
        let Some((since, before)) = heat.start else {
            return (heat.start, self.due) = (Some((now, transfers)), now + HEAT);
        };
        let rate = transfers.wrapping_sub(before) as f32 / now.since(since).as_secs_f32();
        match heat.side {
            Side::Lanes => {
                self.call(Side::Kernel { to_beat: MARGIN * rate }, now);
                self.kernel_until = now + PATIENCE + 4 * HEAT;
            }
            Side::Kernel { to_beat } => self.conclude(rate > to_beat, now),
        }
    }

    fn conclude(&mut self, kernel_wins: bool, now: Time) {
        let earlier = self.streak.filter(|(_, was_kernel)| *was_kernel == kernel_wins);
        let wins = earlier.map_or(0, |(wins, _)| (wins + 1).min(STAYS.len() - 1));
        (self.heat, self.streak) = (None, Some((wins, kernel_wins)));
        self.due = now + if kernel_wins { STAYS[wins] } else { RESPITES[wins] };
        self.kernel_until = if kernel_wins { self.due } else { Time(0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of a minute that a process spends in the kernel, if it always seems crowded. `rate` gives its
    /// transfers in a millisecond, and a switch stalls them for `stall` milliseconds.
    fn millis_in_kernel(stall: u64, rate: impl Fn(u64, bool) -> u64) -> u64 {
        let (mut trial, mut transfers, mut was_in_kernel, mut stalled_until) = (Trial::NONE, 0, false, 0);
        let at = |millis: u64| Time(millis * 1_000_000);
        let is_in_kernel = |&millis: &u64| {
            let is_in_kernel = at(millis) < trial.kernel_until;
            if std::mem::replace(&mut was_in_kernel, is_in_kernel) != is_in_kernel {
                stalled_until = millis + stall;
            }
            transfers += if millis < stalled_until { 0 } else { rate(millis, is_in_kernel) };
            trial.begin(at(millis));
            trial.step(at(millis), transfers, at(millis.min(stalled_until)));
            is_in_kernel
        };
        (0..60_000).filter(is_in_kernel).count() as u64
    }

    #[test]
    fn the_faster_side_has_nearly_all_of_the_time() {
        assert!(millis_in_kernel(1, |_, in_kernel| if in_kernel { 200 } else { 100 }) > 59_700);
        assert!((1..300).contains(&millis_in_kernel(1, |_, in_kernel| if in_kernel { 100 } else { 200 })));
    }

    #[test]
    fn the_lanes_stay_at_a_rate_that_the_peers_set() {
        assert!(millis_in_kernel(1, |_, _| 100) < 300);
    }

    #[test]
    fn the_switches_of_many_flows_are_not_timed() {
        assert!(millis_in_kernel(100, |_, in_kernel| if in_kernel { 200 } else { 100 }) > 58_000);
        assert!(millis_in_kernel(100, |_, _| 100) < 1000);
    }

    #[test]
    fn one_disturbed_heat_costs_little() {
        let disturbed = millis_in_kernel(1, |millis, _| if millis < 20 { 1 } else { 100 });
        assert!((100..200).contains(&(disturbed - millis_in_kernel(1, |_, _| 100))));
    }

    #[test]
    fn a_pause_in_the_traffic_ends_a_trial_without_a_verdict() {
        let mut trial = Trial::NONE;
        let start = Time(1_000_000_000);
        trial.begin(Time(start.0 - 5_000_000));
        trial.step(start, 0, Time(0));
        trial.step(start + HEAT, 100, Time(0));
        assert!(trial.kernel_until > start + HEAT);
        trial.step(start + 5 * HEAT, 10_000, Time(0));
        assert_eq!((trial.is_on(), trial.streak, trial.kernel_until), (false, None, Time(0)));
    }
}
