//! An established TCP connection at rest, on its way between the kernel and a lane.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Options;

/// All that the next owner of a connection needs. Sequence numbers are those on the wire, named as in RFC 9293.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The sequence number of the first byte of `unacknowledged`.
    pub snd_una: u32,
    /// The peer's window in bytes, counted from `snd_una`.
    pub snd_wnd: u32,
    /// Bytes that were sent and are not yet acknowledged.
    #[serde(with = "serde_bytes")]
    pub unacknowledged: Vec<u8>,
    /// The bytes after those. The kernel may have sent some of them while it was being frozen.
    #[serde(with = "serde_bytes")]
    pub unsent: Vec<u8>,
    /// The sequence number after the last byte of `unread`. A FIN is not counted.
    pub rcv_nxt: u32,
    /// The bytes beyond `rcv_nxt` that the peer has been told it may send.
    pub rcv_wnd: u32,
    /// Bytes that were received and that the application has not read.
    #[serde(with = "serde_bytes")]
    pub unread: Vec<u8>,
    /// The maximum segment size that the peer announced, before TCP options are taken off.
    pub mss: u16,
    /// The window scales; both zero if none were negotiated.
    pub scales: WindowScales,
    /// Whether selective acknowledgements were negotiated.
    pub sack: bool,
    /// If timestamps were negotiated, a millisecond value no earlier than any that was sent.
    pub timestamp: Option<u32>,
    /// The smoothed round-trip time; zero if unknown.
    pub round_trip: Duration,
    /// The congestion window in bytes.
    pub congestion_window: u32,
    /// How long the peer has sent nothing, which keep-alive counts from.
    pub silence: Duration,
    /// What the peer did at `rcv_nxt`.
    pub ending: Ending,
}

impl Snapshot {
    /// How many bytes a thaw puts before `snd_una` and acknowledges by itself, which tells the kernel the round trip.
    /// They show in the socket's counts, and so does one segment if there are any.
    ///
    /// Without timestamps the kernel learns too short a round trip from that, which only a user timeout is worth.
    pub fn lead(&self, options: &Options) -> u32 {
        let is_wanted = self.timestamp.is_some() || options.user_timeout.is_some();
        (is_wanted && !matches!(self.ending, Ending::Reset { .. })).into()
    }

    /// The least and the greatest sequence number that the peer may expect next.
    pub fn expected(&self) -> [u32; 2] {
        [self.snd_una, self.snd_una.wrapping_add(self.unacknowledged.len() as u32)]
    }
}

/// The shifts of RFC 7323.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowScales {
    /// Applies to the windows that the peer announces.
    pub send: u8,
    /// Applies to the windows that we announce.
    pub receive: u8,
}

/// Whether and how the peer has ended its side. Only an open connection is promoted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// It has not.
    #[default]
    Open,
    /// It sent a FIN.
    Closed,
    /// It sent a reset, after a FIN or without one.
    Reset {
        /// Whether a FIN came first.
        closed: bool,
    },
}
