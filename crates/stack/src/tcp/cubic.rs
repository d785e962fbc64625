//! The congestion window: CUBIC (RFC 9438), after a first slow start that HyStart++ (RFC 9406) may end.

use std::time::Duration;

use sidelane_flow::Time;

/// RFC 6928.
pub(super) const INITIAL_SEGMENTS: usize = 10;
const MAX_WINDOW: usize = 16 << 20;
/// What a loss leaves of the window.
const BETA: f64 = 0.7;
/// The steepness of the curve, in segments per second cubed.
const C: f64 = 0.4;
/// The segments per round trip that make the average window equal to Reno's.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Clone, Copy)]
pub(super) struct Cubic {
    window: usize,
    threshold: usize,
    mss: usize,
    /// `W_max`, where the curve levels off; zero to have it start level.
    plateau: usize,
    /// `cwnd_prior`, the window before the last loss.
    prior: usize,
    epoch: Option<Epoch>,
    hystart: HyStart,
}

/// One stretch of congestion avoidance, in segments and seconds.
#[derive(Clone, Copy)]
struct Epoch {
    /// `t - K`. It stands still while the window is not used.
    since_plateau: f64,
    grown_at: Time,
    plateau: f64,
    /// `W_est`, the window that Reno would have.
    reno: f64,
    /// The window with its fraction of a byte.
    window: f64,
}

impl Cubic {
    /// `window` is zero if unknown.
    pub fn new(window: usize, mss: usize) -> Self {
        let window = if window == 0 { INITIAL_SEGMENTS * mss } else { window.clamp(2 * mss, MAX_WINDOW) };
        Self { window, threshold: MAX_WINDOW, mss, plateau: 0, prior: 0, epoch: None, hystart: HyStart::default() }
    }

    #[inline(always)]
    pub fn window(&self) -> usize {
        self.window
    }

    /// Widens the window for `acked` bytes, if it is what held a flight of `used` back. `sample` is the round trip
    /// that the ACK measured.
    #[inline(never)]
    pub fn grow(&mut self, acked: usize, used: usize, sample: Option<Duration>, round_trip: Duration, now: Time) {
        if self.window < self.threshold {
            let is_first = self.threshold == MAX_WINDOW;
            match if is_first { self.hystart.gain(acked, used, sample) } else { Some(acked) } {
                Some(gain) => self.window = self.threshold.min(self.window + gain).min(self.window.max(2 * used)),
                None => self.threshold = self.window,
            }
        } else if used + self.mss > self.window {
            self.avoid_congestion(acked, round_trip, now);
        }
    }

    fn avoid_congestion(&mut self, acked: usize, round_trip: Duration, now: Time) {
        let mss = self.mss as f64;
        let epoch = self.epoch.get_or_insert_with(|| {
            let (window, plateau) = (self.window as f64 / mss, self.plateau.max(self.window) as f64 / mss);
            Epoch { since_plateau: -((plateau - window) / C).cbrt(), grown_at: now, plateau, reno: window, window }
        });
        // Section 5.8: a longer pause between ACKs is time in which the window was not used.
        epoch.since_plateau += now.since(epoch.grown_at).min(2 * round_trip).as_secs_f64();
        epoch.grown_at = now;
        let curve = |time: f64| C * time * time * time + epoch.plateau;
        let share = (acked as f64 / mss / epoch.window).min(1.0);
        epoch.reno += share * if epoch.reno * mss < self.prior as f64 { ALPHA } else { 1.0 };
        epoch.window = if curve(epoch.since_plateau) < epoch.reno {
            epoch.window.max(epoch.reno)
        } else {
            let target = curve(epoch.since_plateau + round_trip.as_secs_f64()).clamp(epoch.window, 1.5 * epoch.window);
            epoch.window + share * (target - epoch.window)
        };
        self.window = MAX_WINDOW.min((epoch.window * mss) as usize);
    }

    /// Answers a loss (sections 4.6 and 4.7).
    pub fn reduce(&mut self) {
        let part = |factor: f64| (self.window as f64 * factor).round() as usize;
        // A loss short of the last plateau means that another flow has come, which is left some room.
        self.plateau = if self.window < self.plateau { part((1.0 + BETA) / 2.0) } else { self.window };
        self.threshold = part(BETA).max(2 * self.mss);
        (self.prior, self.window, self.epoch) = (self.window, self.threshold, None);
    }

    /// Starts slowly again from at most `segments` (section 4.8).
    pub fn restart(&mut self, segments: usize) {
        (self.window, self.plateau, self.epoch) = (self.window.min(segments * self.mss), 0, None);
    }
}

/// Watches the least round trip of each round for the queue that slow start builds.
#[derive(Clone, Copy, Default)]
struct HyStart {
    /// The bytes to be acknowledged in this round.
    left: usize,
    samples: u32,
    least: Option<Duration>,
    previous: Option<Duration>,
    /// In conservative slow start: the round trip that began it, and its rounds so far.
    caution: Option<(Duration, u32)>,
}

impl HyStart {
    const SAMPLES: u32 = 8;
    const RISE: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(16));
    const CAUTIOUS_ROUNDS: u32 = 5;
    const CAUTIOUS_DIVISOR: usize = 4;

    /// What `acked` bytes add to the window; `None` once slow start is over.
    fn gain(&mut self, acked: usize, flight: usize, sample: Option<Duration>) -> Option<usize> {
        if self.left == 0 {
            let caution = self.caution.map(|(baseline, rounds)| (baseline, rounds + 1));
            *self = Self { left: flight, samples: 0, least: None, previous: self.least, caution };
        }
        self.left = self.left.saturating_sub(acked);
        self.samples += u32::from(sample.is_some());
        self.least = self.least.into_iter().chain(sample).min();
        if let Some(least) = self.least.filter(|_| self.samples >= Self::SAMPLES) {
            let has_risen = |previous: Duration| least >= previous + (previous / 8).clamp(Self::RISE.0, Self::RISE.1);
            self.caution = match self.caution {
                None => self.previous.is_some_and(has_risen).then_some((least, 0)),
                caution => caution.filter(|&(baseline, _)| least >= baseline),
            };
        }
        match self.caution {
            None => Some(acked),
            Some((_, rounds)) => (rounds < Self::CAUTIOUS_ROUNDS).then_some(acked / Self::CAUTIOUS_DIVISOR),
        }
    }
}
