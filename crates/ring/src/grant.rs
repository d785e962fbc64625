//! What the agent tells a client about the lane whose descriptors it passes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::shared::Layout;

/// How frames get between the interface and the rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Native XDP; the NIC reads and writes our frames itself.
    ZeroCopy,
    /// Native XDP; the kernel copies each frame.
    Copy,
    /// Generic XDP; the kernel copies each frame, and large packets arrive unsplit.
    Generic,
}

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

/// Describes a lane's descriptors: the board, then each queue's UMEM and socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The lane's number on its interface.
    pub lane: u32,
    /// How many queues the interface has.
    pub queues: u32,
    /// See [`Mode`].
    pub mode: Mode,
    /// Whether the link delivers packets whose sender left the checksum unfinished, as a veth does.
    pub unfinished_checksums: bool,
    /// Whether the sockets prefer busy polling, so that a look at empty rings must run the driver.
    pub busy_polls: bool,
    /// How many descriptors each RX ring holds. A frame takes one for every 1,792 bytes.
    pub ring: u32,
    /// How each queue's UMEM is divided.
    pub layout: Layout,
    /// The lane is this client's for as long as the board shows this number.
    pub tenancy: u32,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
            Self::Generic => "generic",
        })
    }
}
