//! Loss detection by time (RFC 8985, section 6): what was sent well before something that has arrived is lost.

use std::time::Duration;

use sidelane_flow::Time;

use super::round_trip::RoundTrip;
use super::scoreboard::{Fate, Run, Scoreboard};

/// How many recoveries a widened reordering window lasts.
const PERSISTENCE: u8 = 16;

pub(super) struct Rack {
    /// When the last to be sent of all that has arrived was sent, and where it ends.
    latest: (Time, usize),
    /// The round trip that it took.
    round_trip: Duration,
    /// The end of the highest byte that had arrived before this ACK, and with it.
    highest: (usize, usize),
    pub has_seen_reordering: bool,
    /// The reordering window, in quarters of the least round trip.
    quarters: u32,
    recoveries_left: u8,
    /// What must be acknowledged before the window is widened again.
    round_end: usize,
    /// When something that has been overtaken will count as lost.
    pub deadline: Time,
}

impl Rack {
    pub fn new() -> Self {
        Self {
            latest: (Time(0), 0),
            round_trip: Duration::ZERO,
            highest: (0, 0),
            has_seen_reordering: false,
            quarters: 1,
            recoveries_left: 0,
            round_end: 0,
            deadline: Time::NEVER,
        }
    }

    pub fn begin_ack(&mut self) {
        self.highest.0 = self.highest.1;
    }

    /// `run` has arrived, and no timestamp says that it was an earlier transmission of it.
    pub fn on_delivery(&mut self, run: &Run, now: Time, estimate: &RoundTrip) {
        self.has_seen_reordering |= run.end < self.highest.0 && !run.is_resent;
        self.highest.1 = self.highest.1.max(run.end);
        let round_trip = now.since(run.sent_at);
        if (!run.is_resent || round_trip >= estimate.least()) && (run.sent_at, run.end) > self.latest {
            (self.latest, self.round_trip) = ((run.sent_at, run.end), round_trip);
        }
    }

    /// A retransmission was needless. `flight` is where the bytes in flight lie.
    pub fn widen(&mut self, flight: std::ops::Range<usize>) {
        if flight.start >= self.round_end {
            (self.quarters, self.recoveries_left) = (self.quarters.saturating_add(1), PERSISTENCE);
            self.round_end = flight.end.max(flight.start + 1);
        }
    }

    pub fn on_recovered(&mut self) {
        self.recoveries_left = self.recoveries_left.saturating_sub(1);
        if self.recoveries_left == 0 {
            self.quarters = 1;
        }
    }

    /// Marks what is lost by now. If `is_evident`, a path that has never reordered is not waited for.
    pub fn detect(&mut self, scoreboard: &mut Scoreboard, is_evident: bool, now: Time, estimate: &RoundTrip) {
        let quarters = if is_evident && !self.has_seen_reordering { 0 } else { self.quarters };
        let patience = self.round_trip + (estimate.least() * quarters / 4).min(estimate.smoothed());
        self.deadline = Time::NEVER;
        scoreboard.judge(Fate::InFlight, |run| {
            if (run.sent_at, run.end) > self.latest {
                // All that follows a first transmission in the stream was sent after it.
                run.is_resent.then_some(Fate::InFlight)
            } else if run.sent_at + patience <= now.max(self.latest.0) {
                Some(Fate::Lost)
            } else {
                self.deadline = self.deadline.min(run.sent_at + patience);
                Some(Fate::InFlight)
            }
        });
    }
}
