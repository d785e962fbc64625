//! What the agent tells a client about the lane whose descriptors it passes.

use serde::{Deserialize, Serialize};
use sidelane_flow::{Mode, ModeReason};

use crate::shared::Layout;

/// Frames that a lane can take beside those of its steered flows. A narrower class goes before a wider one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Class {
    /// IPv4 and IPv6 packets whose header names this protocol.
    Protocol(u8),
    /// Frames of this EtherType.
    EtherType(u16),
    /// Every frame.
    All,
}

/// Describes a lane's descriptors. The board, the ledgers, the mapped ring and its bell come first. In `tc` mode the UMEM and
/// socket to send from follow, and the set with the wake-up socket; in the others, the gauges, and then
/// each queue's UMEM and socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The lane's number on its interface.
    pub lane: u32,
    /// How many queues the lane receives on: none in `tc` mode.
    pub queues: u32,
    /// See [`Mode`].
    pub mode: Mode,
    /// Why that is not a faster one.
    pub why: Option<ModeReason>,
    /// Whether XDP gets packets whose sender left the checksum unfinished, as it does on a veth.
    pub unfinished_checksums: bool,
    /// Whether the sockets prefer busy polling, so that a look at empty rings must run the driver.
    pub busy_polls: bool,
    /// Whether the standby may die together with the client, so that nobody would send what the lane has queued.
    pub is_unguarded: bool,
    /// How many frames each RX ring holds.
    pub ring: u32,
    /// How each queue's UMEM is divided.
    pub layout: Layout,
    /// The lane is this client's for as long as the board shows this number.
    pub tenancy: u32,
}
