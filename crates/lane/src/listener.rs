//! A TCP port of the lane's own, and the connections that wait on it.

use std::collections::VecDeque;

use crate::table::SlotKey;

/// How many connections a listener holds that the application does not have yet. Each is at least 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// Established ones. While there are so many, no handshake begins or ends, and the peers try again.
    pub established: usize,
    /// Those in their handshake. One more displaces the oldest, so that a flood of SYNs cannot shut the port for long.
    pub half_open: usize,
}

impl Default for Backlog {
    /// 128 established and 1,024 half-open.
    fn default() -> Self {
        Self { established: 128, half_open: 1024 }
    }
}

/// The connections that have yet to be accepted, oldest first.
pub(crate) struct Waiting {
    backlog: Backlog,
    half_open: VecDeque<SlotKey>,
    established: VecDeque<SlotKey>,
}

impl Waiting {
    pub(crate) fn new(backlog: Backlog) -> Self {
        Self { backlog, half_open: VecDeque::new(), established: VecDeque::new() }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.established.len() >= self.backlog.established.max(1)
    }

    /// Notes a new handshake. Returns the one that must make way for it.
    pub(crate) fn begin(&mut self, key: SlotKey) -> Option<SlotKey> {
        let oldest = self.half_open.front().copied().filter(|_| self.half_open.len() >= self.backlog.half_open);
        self.half_open.push_back(key);
        oldest
    }

    pub(crate) fn establish(&mut self, key: SlotKey) {
        remove(&mut self.half_open, key);
        self.established.push_back(key);
    }

    pub(crate) fn accept(&mut self) -> Option<SlotKey> {
        self.established.pop_front()
    }

    pub(crate) fn forget(&mut self, key: SlotKey) {
        remove(&mut self.half_open, key);
        remove(&mut self.established, key);
    }

    pub(crate) fn into_keys(self) -> impl Iterator<Item = SlotKey> {
        self.half_open.into_iter().chain(self.established)
    }
}

fn remove(queue: &mut VecDeque<SlotKey>, key: SlotKey) {
    if let Some(at) = queue.iter().position(|other| *other == key) {
        queue.remove(at);
    }
}
