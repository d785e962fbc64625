//! How a UMEM is divided.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{FRAME, LANES, MAX_FRAMES, QUEUES, TX_FRAMES, XDP_LANES};

/// The TX frames of each lane from number [`XDP_LANES`] on. A UMEM is locked whole and cannot grow, so the many lanes
/// that few hosts ever open get few.
const FEW_TX_FRAMES: u32 = 16;

/// The TX frames of all lanes together.
pub(super) const MOST_TX_FRAMES: u32 = XDP_LANES * TX_FRAMES + (LANES - XDP_LANES) * FEW_TX_FRAMES;

/// The division of each queue's UMEM: first the TX frames of the lanes that transmit there, then the RX frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// The bytes of a frame.
    pub frame: u32,
    /// How many lanes it provides for.
    pub lanes: u32,
    /// How many queues their transmissions are spread over.
    pub tx_queues: u32,
    /// How many RX frames each queue has.
    pub rx_frames: u32,
}

impl Layout {
    /// Whether a ledger has room for this layout. The other methods rely on it.
    pub fn is_valid(self) -> bool {
        [FRAME, 2 * FRAME].contains(&(self.frame as usize))
            && (XDP_LANES..=LANES).contains(&self.lanes)
            && (1..=QUEUES).contains(&self.tx_queues)
            && self.rx_frames <= MAX_FRAMES - self.tx_frames()
    }

    /// How many TX frames each queue has for its first lanes.
    fn first_tx_frames(self) -> u32 {
        XDP_LANES.div_ceil(self.tx_queues) * TX_FRAMES
    }

    /// How many TX frames each queue has.
    pub fn tx_frames(self) -> u32 {
        self.first_tx_frames() + (self.lanes - XDP_LANES).div_ceil(self.tx_queues) * FEW_TX_FRAMES
    }

    /// The numbers of the RX frames.
    pub fn rx(self) -> Range<u32> {
        self.tx_frames()..self.tx_frames() + self.rx_frames
    }

    /// The size of a UMEM.
    pub fn bytes(self) -> usize {
        self.rx().end as usize * self.frame as usize
    }

    /// The queue on which `lane` transmits, and its TX frames there.
    pub fn tx_place(self, lane: u32) -> (u32, Range<u32>) {
        let (first, count) = match lane.checked_sub(XDP_LANES) {
            None => (lane / self.tx_queues * TX_FRAMES, TX_FRAMES),
            Some(later) => (self.first_tx_frames() + later / self.tx_queues * FEW_TX_FRAMES, FEW_TX_FRAMES),
        };
        (lane % self.tx_queues, first..first + count)
    }

    /// The size of a fill ring. It holds every RX frame, so it is never full.
    pub fn fill_slots(self) -> u32 {
        self.rx_frames.next_power_of_two()
    }

    /// The size of a completion ring. Any lane empties it, so more would only take cache.
    pub fn completion_slots(self) -> u32 {
        self.first_tx_frames().next_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_lanes_share_a_frame() {
        for tx_queues in 1..=70 {
            let layout = Layout { frame: FRAME as u32, lanes: LANES, tx_queues, rx_frames: 0 };
            assert!(layout.is_valid() && layout.tx_frames() <= MOST_TX_FRAMES);
            let mut taken = HashSet::new();
            for (queue, mut frames) in (0..LANES).map(|lane| layout.tx_place(lane)) {
                assert!(frames.end <= layout.tx_frames() && frames.all(|frame| taken.insert((queue, frame))));
            }
        }
    }
}
