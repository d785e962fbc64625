//! How a UMEM is divided.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{FRAME, LANES, MAX_FRAMES, QUEUES, TX_FRAMES};

/// The division of each queue's UMEM: first the TX frames of the lanes that transmit there, then the RX frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// How many queues the lanes' transmissions are spread over.
    pub tx_queues: u32,
    /// How many RX frames each queue has.
    pub rx_frames: u32,
}

impl Layout {
    /// Whether the board has room for this layout. The other methods rely on it.
    pub fn is_valid(self) -> bool {
        (1..=QUEUES).contains(&self.tx_queues) && (1..=MAX_FRAMES - self.tx_frames()).contains(&self.rx_frames)
    }

    /// How many TX frames each queue has.
    pub fn tx_frames(self) -> u32 {
        LANES.div_ceil(self.tx_queues) * TX_FRAMES
    }

    /// The numbers of the RX frames.
    pub fn rx(self) -> Range<u32> {
        self.tx_frames()..self.tx_frames() + self.rx_frames
    }

    /// The size of a UMEM.
    pub fn bytes(self) -> usize {
        self.rx().end as usize * FRAME
    }

    /// The queue on which `lane` transmits, and its first TX frame there.
    pub fn tx_place(self, lane: u32) -> (u32, u32) {
        (lane % self.tx_queues, lane / self.tx_queues * TX_FRAMES)
    }

    /// The size of a fill ring. It holds every RX frame, so it is never full.
    pub fn fill_slots(self) -> u32 {
        self.rx_frames.next_power_of_two()
    }

    /// The size of a completion ring. It holds every TX frame, so it is never full.
    pub fn completion_slots(self) -> u32 {
        self.tx_frames().next_power_of_two()
    }
}
