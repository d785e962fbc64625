//! What the agent tells a client about the lane whose descriptors it passes.

use serde::{Deserialize, Serialize};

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

/// Describes a lane's descriptors.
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
}
