//! The timestamps of RFC 7323, and its protection against wrapped sequence numbers (PAWS).

use sidelane_flow::Time;

use super::sequence::distance;
use crate::segment::{Segment, Timestamps};

const TICK: u64 = 1_000_000;
/// How long the peer's timestamp stays comparable. Linux may tick in microseconds, and then wraps this soon.
const LIFETIME: u64 = 2_147_000_000_000;

#[derive(Clone)]
pub(super) struct Clock {
    negotiated: bool,
    /// Our timestamp at time zero.
    origin: u32,
    /// The peer's timestamp to echo. Until there is one we echo zero, which Linux reads as none.
    recent: u32,
    recent_until: Time,
}

impl Clock {
    pub fn new(timestamp: Option<u32>, now: Time) -> Self {
        let origin = timestamp.unwrap_or(0).wrapping_sub((now.0 / TICK) as u32);
        Self { negotiated: timestamp.is_some(), origin, recent: 0, recent_until: Time(0) }
    }

    pub fn is_negotiated(&self) -> bool {
        self.negotiated
    }

    /// The option for a segment that is sent at `now`.
    #[inline]
    pub fn stamp(&self, now: Time) -> Option<Timestamps> {
        self.negotiated
            .then(|| Timestamps { value: self.origin.wrapping_add((now.0 / TICK) as u32), echo: self.recent })
    }

    /// The end of the tick in which we sent the timestamp that `segment` echoes.
    pub fn echoed(&self, segment: &Segment<'_>, now: Time) -> Option<Time> {
        let echo = segment.timestamps.map(|stamps| stamps.echo).filter(|&echo| echo != 0)?;
        let age = u64::try_from(distance(echo, self.stamp(now)?.value)).ok()?;
        Some(Time(((now.0 / TICK).checked_sub(age)? + 1).saturating_mul(TICK)))
    }

    /// Whether PAWS rejects `segment`. Like Linux, it forgives one tick of reordering.
    #[inline]
    pub fn rejects(&self, segment: &Segment<'_>, now: Time) -> bool {
        segment.timestamps.is_some_and(|stamps| distance(self.recent, stamps.value) < -1) && now < self.recent_until
    }

    /// Takes the timestamp of a segment that was accepted and starts no later than our last ACK.
    #[inline]
    pub fn record(&mut self, segment: &Segment<'_>, now: Time) {
        if let Some(Timestamps { value, .. }) = segment.timestamps
            && self.negotiated
            && (distance(self.recent, value) >= 0 || now >= self.recent_until)
        {
            (self.recent, self.recent_until) = (value, Time(now.0.saturating_add(LIFETIME)));
        }
    }
}
