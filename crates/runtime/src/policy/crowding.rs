//! Whether a thread shares its core with so many other waiters that the kernel may serve it better.
//!
//! The kernel runs only the thread that a packet is for. Waiters that take turns at a core, or sleep on the same rings,
//! also run when it is not for them. A [trial](super::trial) then finds out what that costs.

use std::time::Duration;

/// A verdict is made after this many turns.
const TURNS: u32 = 256;
/// A thread that works for longer in each turn hardly feels the switches.
const BRIEF: Duration = Duration::from_micros(25);
/// While the kernel is preferred, the flows that are used on a lane this soon after its thread gave way are handed back.
pub(crate) const CROWDED_FOR: Duration = Duration::from_millis(5);

/// The kernel's account of a thread.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) cpu: Duration,
    pub(crate) switches: u64,
}

/// A thread's waits in which it gave way to other waiters, since the last verdict.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Crowding {
    waits: u32,
    turns: u32,
    /// As of the last verdict, if turns were wasted before that too.
    before: Option<Usage>,
}

impl Crowding {
    pub(crate) const NONE: Self = Self { waits: 0, turns: 0, before: None };

    /// Counts a wait that gave way `turns` times; all but the last were wasted. Returns whether the core seems crowded.
    /// The turns are a guess from timing, so `usage` has to bear them out.
    pub(crate) fn count(&mut self, turns: u32, usage: impl FnOnce() -> Option<Usage>) -> bool {
        (self.waits, self.turns) = (self.waits + 1, self.turns.saturating_add(turns));
        if self.turns < TURNS {
            return false;
        }
        let Self { waits, turns, before } = std::mem::replace(self, Self::NONE);
        self.before = (turns > waits + waits / 8).then(usage).flatten();
        before.zip(self.before).is_some_and(|(before, after)| {
            let switches = u32::try_from(after.switches.saturating_sub(before.switches)).unwrap_or(u32::MAX);
            switches >= turns / 4 && after.cpu.saturating_sub(before.cpu) < BRIEF * switches
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether 10,000 waits of `turns` are ever judged crowded, if each has so many `switches` and `micros` of work.
    fn is_crowded(turns: u32, switches: u64, micros: u64) -> bool {
        let mut crowding = Crowding::NONE;
        let usage = |waits| Some(Usage { cpu: Duration::from_micros(waits * micros), switches: waits * switches });
        (0..10_000).any(|waits| crowding.count(turns, || usage(waits)))
    }

    #[test]
    fn brief_turns_that_bring_nothing_are_crowding() {
        assert!(is_crowded(2, 2, 10));
    }

    #[test]
    fn a_peer_that_answers_in_every_turn_is_no_crowd() {
        assert!(!is_crowded(1, 1, 5));
    }

    #[test]
    fn slow_offers_that_nobody_took_are_no_crowd() {
        assert!(!is_crowded(4, 0, 10));
    }

    #[test]
    fn an_event_loop_with_much_work_in_each_turn_keeps_its_lane() {
        assert!(!is_crowded(2, 2, 200));
    }
}
