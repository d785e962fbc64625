//! How many frames go where. It does no I/O.

use sidelane_ring::shared::{LANES, Layout};

/// The largest RX ring.
const FULL_RING: u32 = 1024;

/// Frames that circulate beyond what the rings can hold, so that the fill ring is not empty even when they are full.
pub(crate) const SLACK: u32 = 64;

/// Frames kept back to replace those that killed processes lose.
const RESERVE: u32 = 448;

/// The largest NIC ring that is provided for.
const MAX_NIC_RING: u32 = 32_768;

/// About how much memory an interface with this many queues locks. Zero-copy adds the frames that the NIC holds.
pub fn locked_bytes(queues: u32) -> u64 {
    let queues = queues.max(1);
    u64::from(queues) * Plan::new(queues, queues, 0).layout.bytes() as u64
}

/// The sizes of one interface's memory, for each queue.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub layout: Layout,
    /// The frames that circulate while no lane is open.
    pub idle: u32,
    /// The sum that the lanes' RX rings may reach.
    budget: u32,
}

impl Plan {
    /// `nic_ring` is how many of our frames the NIC holds: none, unless the mode is zero-copy.
    pub fn new(queues: u32, tx_queues: u32, nic_ring: u32) -> Self {
        let budget = match queues {
            ..=4 => 16_384,
            5..=16 => 8192,
            _ => 4096,
        };
        let idle = nic_ring.min(MAX_NIC_RING) + SLACK;
        Self { layout: Layout { tx_queues: tx_queues.min(queues), rx_frames: budget + idle + RESERVE }, idle, budget }
    }

    /// The size of one more lane's RX rings: the largest that leaves a small one for each lane still to come.
    pub fn next_ring(&self, rings: impl Iterator<Item = u32>) -> u32 {
        let smallest = self.budget / (2 * LANES);
        let extra: u32 = rings.map(|ring| ring - smallest).sum();
        let most = smallest + (self.budget - LANES * smallest - extra);
        FULL_RING.min(1 << most.ilog2())
    }
}

#[cfg(test)]
mod tests {
    use sidelane_ring::shared::QUEUES;

    use super::*;

    #[test]
    fn the_rings_of_all_lanes_never_hold_more_than_the_budget() {
        let mut random = fastrand::Rng::with_seed(1);
        for queues in 1..=QUEUES {
            let plan = Plan::new(queues, random.u32(1..200), random.u32(..100_000));
            assert!(plan.layout.is_valid());
            let mut rings = vec![plan.next_ring([].into_iter())];
            assert_eq!(rings, [FULL_RING]);
            for _ in 0..500 {
                if rings.len() == LANES as usize || (rings.len() > 1 && random.u8(..3) == 0) {
                    rings.swap_remove(random.usize(..rings.len()));
                }
                rings.push(plan.next_ring(rings.iter().copied()));
                assert!(rings.iter().all(|&ring| ring >= 64));
                assert!(rings.iter().sum::<u32>() + plan.idle + RESERVE <= plan.layout.rx_frames);
            }
        }
    }
}
