//! Which latches are in use.

use std::collections::VecDeque;

use sidelane_ring::shared::LATCHES;

/// Hands out the latch that has been free longest, so that a late packet of an old flow does not count on a new one.
pub(crate) struct Latches {
    free: VecDeque<u32>,
    taken: Box<[bool]>,
}

impl Latches {
    pub fn new() -> Self {
        Self { free: (0..LATCHES).collect(), taken: vec![false; LATCHES as usize].into() }
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop_front().inspect(|&latch| self.taken[latch as usize] = true)
    }

    pub fn is_taken(&self, latch: u32) -> bool {
        self.taken.get(latch as usize) == Some(&true)
    }

    pub fn free(&mut self, latch: u32) {
        if self.is_taken(latch) {
            self.taken[latch as usize] = false;
            self.free.push_back(latch);
        }
    }
}
