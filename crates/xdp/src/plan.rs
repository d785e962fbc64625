//! How many frames go where. It does no I/O.

use sidelane_flow::{Mode, note};
use sidelane_ring::shared::{FRAME, HEADROOM, LANES, Layout, XDP_LANES};

/// The largest RX ring.
const FULL_RING: u32 = 1024;

/// Frames that circulate beyond what the rings can hold, so that the fill ring is not empty even when they are full.
pub(crate) const SLACK: u32 = 64;

/// Frames kept back to replace those that killed processes lose.
const RESERVE: u32 = 448;

/// The largest NIC ring that is provided for.
const MAX_NIC_RING: u32 = 32_768;

/// The most queues that lanes send on in `tc` mode. A bound queue is one that `ethtool -L` cannot take away.
const TC_QUEUES: u32 = 8;

/// What a frame has beside its packet: the Ethernet header, two VLAN tags and the check sequence.
const FRAMING: u32 = 26;

/// The largest MTU of the `zero-copy` and `copy` modes: some drivers round a frame's room down to whole KiB.
pub const LARGEST_XDP_MTU: u32 = 3072 - FRAMING;

/// About how much memory an interface with this many queues locks. Zero-copy adds the frames that the NIC holds.
pub fn locked_bytes(mode: Mode, queues: u32, mtu: u32, rounds_frames: bool) -> u64 {
    let plan = Plan::new(mode, (queues, queues), mtu, rounds_frames, 0);
    u64::from(plan.queues) * plan.layout.bytes() as u64
}

/// The sizes of one interface's memory, for each queue.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub layout: Layout,
    /// How many queues to bind.
    pub queues: u32,
    /// The frames that circulate while no lane is open.
    pub idle: u32,
    /// The sum that the lanes' RX rings may reach.
    budget: u32,
}

impl Plan {
    /// `nic_ring` is how many buffers the NIC holds. In zero-copy mode they are our frames.
    pub fn new(mode: Mode, (queues, tx_queues): (u32, u32), mtu: u32, rounds_frames: bool, nic_ring: u32) -> Self {
        let small = FRAME as u32;
        if mode == Mode::Tc {
            let queues = tx_queues.min(TC_QUEUES);
            let layout = Layout { frame: small, lanes: LANES, tx_queues: queues, rx_frames: 0 };
            return Self { layout, queues, idle: 0, budget: 0 };
        }
        let is_zero_copy = mode == Mode::ZeroCopy;
        let needs_large = (is_zero_copy && rounds_frames) || mtu + FRAMING + note::LEN as u32 > small - HEADROOM as u32;
        let budget = match queues {
            ..=4 => 16_384,
            5..=16 => 8192,
            _ => 4096,
        };
        let idle = SLACK + if is_zero_copy { nic_ring.min(MAX_NIC_RING) } else { 0 };
        let (frame, tx_queues) = (small << u32::from(needs_large), tx_queues.min(queues));
        let layout = Layout { frame, lanes: XDP_LANES, tx_queues, rx_frames: budget + idle + RESERVE };
        Self { layout, queues, idle, budget }
    }

    /// The size of one more lane's RX rings: the largest that leaves a small one for each lane still to come.
    pub fn next_ring(&self, rings: impl Iterator<Item = u32>) -> u32 {
        let smallest = self.budget / (2 * XDP_LANES);
        let extra: u32 = rings.map(|ring| ring - smallest).sum();
        let most = smallest + (self.budget - XDP_LANES * smallest - extra);
        FULL_RING.min(1 << most.ilog2())
    }
}

#[cfg(test)]
mod tests {
    use sidelane_ring::shared::QUEUES;

    use super::*;

    #[test]
    fn a_full_packet_fits_what_a_driver_that_rounds_makes_of_a_frame() {
        for mtu in 68..=LARGEST_XDP_MTU {
            let room = |rounds| Plan::new(Mode::ZeroCopy, (1, 1), mtu, rounds, 256).layout.frame - HEADROOM as u32;
            assert!(room(true) / 1024 * 1024 >= mtu + FRAMING && room(false) >= mtu + FRAMING + note::LEN as u32);
        }
    }

    #[test]
    fn the_rings_of_all_lanes_never_hold_more_than_the_budget() {
        let mut random = fastrand::Rng::with_seed(1);
        for queues in 1..=QUEUES {
            let plan = Plan::new(Mode::ZeroCopy, (queues, random.u32(1..200)), 1500, false, random.u32(..100_000));
            assert!(plan.layout.is_valid());
            let mut rings = vec![plan.next_ring([].into_iter())];
            assert_eq!(rings, [FULL_RING]);
            for _ in 0..500 {
                if rings.len() == XDP_LANES as usize || (rings.len() > 1 && random.u8(..3) == 0) {
                    rings.swap_remove(random.usize(..rings.len()));
                }
                rings.push(plan.next_ring(rings.iter().copied()));
                assert!(rings.iter().all(|&ring| ring >= 64));
                assert!(rings.iter().sum::<u32>() + plan.idle + RESERVE <= plan.layout.rx_frames);
            }
        }
    }
}
