//! When a UDP socket's pipes are worth having, and how long a send waits for one.

use std::time::Duration;

use sidelane_flow::{Reason, Time};

/// Whether a socket's pipes save more than it costs to read the kernel's datagrams beside them.
#[derive(Default)]
pub(crate) struct PipeShare {
    reads: u64,
    /// The pipes' count as of the first of those.
    piped: u64,
}

impl PipeShare {
    /// It is well above the backlog with which a flood enters its pipe.
    const READS: u64 = 512;
    /// A datagram in a pipe makes up for so many.
    const WORTH: u64 = 2;

    /// Counts a read from the kernel, by when the pipes have carried so many datagrams in all.
    ///
    /// A peer may take seconds to join its pipe, and sends by the kernel meanwhile. If the socket left while it
    /// `awaits_peer`, the two would never meet.
    pub(crate) fn judge(&mut self, piped: u64, awaits_peer: impl FnOnce() -> bool) -> Option<Reason> {
        self.reads = (self.reads + 1) % Self::READS;
        (self.reads == 1).then(|| self.piped = piped);
        let are_few = self.reads == 0 && Self::WORTH * (piped - self.piped) < Self::READS;
        (are_few && !awaits_peer()).then_some(Reason::FewPiped)
    }
}

/// The time that a writer may spend waiting for its pipe. A send by the kernel paces a flood to a reader who is no slower.
/// So a writer whose pipe is full waits for room with the time that the pipe has saved it.
pub(crate) struct Pacing {
    saved: Duration,
    /// The pipe's count of sends as of then.
    sends: u32,
    /// How often in a row the pipe has refused one.
    refusals: u32,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { saved: Self::MOST_SAVED, sends: 0, refusals: 0 }
    }
}

impl Pacing {
    /// About what a send by the kernel takes.
    const SAVING: Duration = Duration::from_micros(4);
    const MOST_SAVED: Duration = Duration::from_millis(1);
    const LONGEST_WAIT: Duration = Duration::from_micros(100);
    /// A reader cannot open its latch while a flood keeps the kernel's queue from staying empty. So after this many refusals
    /// in a row the writer waits for that too,
    const FLOOD: u32 = 16;
    /// and saves this much at each, which is a small part of what the kernel's sends cost.
    const LEVY: Duration = Duration::from_nanos(20);

    #[inline(always)]
    pub(crate) fn note_send(&mut self) {
        self.refusals = 0;
    }

    /// How long to wait for a pipe that has made so many `sends` and refuses the next, as it is full or `is_latched`.
    pub(crate) fn patience(&mut self, sends: u32, is_latched: bool) -> Duration {
        let earned = Self::SAVING * sends.wrapping_sub(std::mem::replace(&mut self.sends, sends)) + Self::LEVY;
        (self.saved, self.refusals) = ((self.saved + earned).min(Self::MOST_SAVED), self.refusals.saturating_add(1));
        let waits = !is_latched || (self.refusals >= Self::FLOOD && self.saved >= Self::LONGEST_WAIT);
        if waits { self.saved.min(Self::LONGEST_WAIT) } else { Duration::ZERO }
    }

    pub(crate) fn spend(&mut self, waited: Duration) {
        self.saved = self.saved.saturating_sub(waited);
    }
}

/// The latest datagrams in a row that the kernel has carried for flows which may not be tried for a good while.
#[derive(Default)]
pub(crate) struct Futility {
    count: u8,
    since: Time,
}

impl Futility {
    const ENOUGH: u8 = 16;
    /// A rest lasts for a number of calls. At a slower pace it would outlast the wish of a local peer.
    const WITHIN: Duration = Duration::from_millis(16);

    pub(crate) fn count(&mut self, is_futile: bool, clock: impl FnOnce() -> Time) {
        (is_futile && self.count == 0).then(|| self.since = clock());
        self.count = if is_futile { self.count.saturating_add(1) } else { 0 };
    }

    /// Whether the socket's next calls need not be counted. It must earn each rest anew.
    #[inline]
    pub(crate) fn take_rest(&mut self, clock: impl FnOnce() -> Time) -> bool {
        self.count >= Self::ENOUGH && clock().since(std::mem::take(self).since) < Self::WITHIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_keeps_pipes_that_carry_enough_or_await_their_peer() {
        let verdict = |piped_in_ten: u64, awaits_peer: bool| {
            let mut share = PipeShare::default();
            (0..5000).find_map(|read| share.judge(read * piped_in_ten / 10, || awaits_peer))
        };
        assert_eq!([verdict(4, false), verdict(6, false), verdict(0, true)], [Some(Reason::FewPiped), None, None]);
    }

    /// The time spent on a reader that never makes way.
    fn wasted(pacing: &mut Pacing, sends: u32, is_latched: bool, refusals: u32) -> Duration {
        let wait = |_| {
            let patience = pacing.patience(sends, is_latched);
            pacing.spend(patience);
            patience
        };
        (0..refusals).map(wait).sum()
    }

    #[test]
    fn a_stuck_reader_costs_a_flood_one_part_in_a_hundred() {
        for is_latched in [false, true] {
            let waited = wasted(&mut Pacing::default(), 0, is_latched, 1_000_000);
            assert!(waited > Pacing::MOST_SAVED && waited < Pacing::SAVING * 10_000, "{waited:?}");
        }
    }

    #[test]
    fn a_full_pipe_is_awaited_with_what_it_has_saved() {
        let mut pacing = Pacing::default();
        wasted(&mut pacing, 0, false, 100);
        assert_eq!(wasted(&mut pacing, 10, false, 1).as_micros(), 40);
        assert_eq!(wasted(&mut pacing, 1000, false, 1).as_micros(), 100);
    }

    #[test]
    fn only_a_flood_waits_for_a_latch() {
        let mut pacing = Pacing::default();
        assert_eq!(wasted(&mut pacing, 0, true, 15), Duration::ZERO);
        pacing.note_send();
        assert_eq!(wasted(&mut pacing, 1, true, 15), Duration::ZERO);
        assert_eq!(wasted(&mut pacing, 1, true, 1).as_micros(), 100);
    }

    #[test]
    fn only_a_busy_socket_rests() {
        let rests = |gap_micros: u64, useful_every: u64| {
            let mut futility = Futility::default();
            let rests_after = |call: &u64| {
                let clock = || Time(call * gap_micros * 1000);
                futility.count(!call.is_multiple_of(useful_every), clock);
                futility.take_rest(clock)
            };
            (1..=160).filter(rests_after).count()
        };
        assert_eq!([rests(100, 1000), rests(10_000, 1000), rests(100, 10)], [10, 0, 0]);
    }
}
