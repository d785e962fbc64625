//! Keeping a frame that may still be borrowed from an agent that takes its lane back.
//!
//! The agent returns to the pool all that it finds in a closed lane's RX rings, and the frame that was read last is
//! still there. A mapped ring is the lane's alone, so nothing overwrites it.

use crate::lane::Source;
use crate::watch::Watch;

/// The frame that was read last, out of its ring. It is lost to the pool unless it is [given back](Self::give_back).
#[must_use]
pub struct Withheld<F> {
    watch: Watch<F>,
    /// Each with its queue.
    addresses: Vec<(usize, u64)>,
}

impl<F> Withheld<F> {
    /// Only the thread that receives may call this.
    pub fn take(watch: &Watch<F>) -> Self {
        let queues = if let Source::Queues(queues, _) = &watch.0.source { &queues[..] } else { &[] };
        let newest = queues.iter().zip(&watch.0.ports).map(|(queue, port)| queue.take_read(&port.pool));
        let addresses = newest.enumerate().filter_map(|(queue, address)| Some((queue, address?))).collect();
        Self { watch: watch.clone(), addresses }
    }

    /// Returns it to the pool, once nothing borrows it.
    pub fn give_back(self) {
        self.addresses.into_iter().for_each(|(queue, address)| self.watch.0.ports[queue].pool.give_back(address));
    }
}
