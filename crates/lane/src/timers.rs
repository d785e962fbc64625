//! The deadlines of a lane's connections.
//!
//! A busy connection moves its deadline with every message, nearly always later. So a timer is only ever moved
//! earlier: one that fires too soon finds nothing to do and is set again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use sidelane_flow::Time;

/// The place of a slot in its lane. It is used again once the slot has gone.
pub type SlotKey = usize;

#[derive(Default)]
pub(crate) struct Timers {
    /// An entry that differs from its slot's in `armed` is stale.
    heap: BinaryHeap<Reverse<(Time, SlotKey)>>,
    armed: Vec<Time>,
}

impl Timers {
    /// Makes room for this many slots, so that setting a timer never allocates.
    pub(crate) fn reserve(&mut self, slots: usize) {
        self.armed.resize(slots, Time::NEVER);
        self.heap.reserve((2 * slots + 8).saturating_sub(self.heap.len()));
    }

    #[inline]
    pub(crate) fn next(&self) -> Time {
        self.heap.peek().map_or(Time::NEVER, |entry| entry.0.0)
    }

    /// Has `key` fire at `deadline` or earlier.
    #[inline]
    pub(crate) fn set(&mut self, key: SlotKey, deadline: Time) {
        if deadline >= self.armed[key] {
            return;
        }
        self.armed[key] = deadline;
        if self.heap.len() == self.heap.capacity() {
            self.heap.clear();
            let armed = self.armed.iter().enumerate().filter(|(_, time)| **time != Time::NEVER);
            self.heap.extend(armed.map(|(key, time)| Reverse((*time, key))));
        } else {
            self.heap.push(Reverse((deadline, key)));
        }
    }

    pub(crate) fn clear(&mut self, key: SlotKey) {
        self.armed[key] = Time::NEVER;
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<SlotKey> {
        while self.next() <= now {
            let Reverse((time, key)) = self.heap.pop()?;
            if self.armed[key] == time {
                self.clear(key);
                return Some(key);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_timer_fires_once_at_its_earliest_deadline_without_growing_the_heap() {
        let mut timers = Timers::default();
        timers.reserve(3);
        let capacity = timers.heap.capacity();
        timers.set(0, Time(5000));
        timers.set(0, Time(9000));
        (100..1000).rev().for_each(|time| timers.set(1, Time(time)));
        timers.set(2, Time(1));
        timers.clear(2);
        assert_eq!(timers.pop_due(Time(99)), None);
        assert_eq!([timers.pop_due(Time(100)), timers.pop_due(Time(4999))], [Some(1), None]);
        assert_eq!([timers.pop_due(Time(5000)), timers.pop_due(Time(9999))], [Some(0), None]);
        assert_eq!(timers.heap.capacity(), capacity);
    }
}
