//! What a connection reports of itself.

use std::time::Duration;

use sidelane_flow::Time;

/// Why a connection should leave the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Several timeouts in a row, over 1.5 s or more, brought no progress. It passes if progress resumes.
    Loss,
    /// Keep-alive or the user timeout ran out. Nothing more is sent, except by [`crate::Connection::reset`].
    TimedOut,
    /// The peer sent urgent data. Its segment was dropped, and the peer will send it again.
    Urgent,
}

/// What `TCP_INFO` reports. The counters start at adoption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Info {
    /// The smoothed round-trip time; zero if unknown.
    pub round_trip: Duration,
    /// Its mean deviation.
    pub round_trip_variance: Duration,
    /// How long an ACK is waited for.
    pub timeout: Duration,
    /// The congestion window in bytes.
    pub congestion_window: u32,
    /// The payload of a full segment.
    pub mss: u16,
    /// The peer's window in bytes.
    pub snd_wnd: u32,
    /// The bytes in flight.
    pub unacknowledged: u32,
    /// The segments that were sent again.
    pub retransmits: u32,
    /// The segments that arrived.
    pub segments_in: u64,
    /// The segments that were sent.
    pub segments_out: u64,
    /// The bytes that the peer acknowledged.
    pub bytes_acked: u64,
    /// The bytes that arrived in order.
    pub bytes_received: u64,
    /// The bytes that were sent again.
    pub bytes_resent: u64,
    /// The segments with data that arrived.
    pub data_segments_in: u64,
    /// The segments with data that were sent, or sent again.
    pub data_segments_out: u64,
    /// How often the running wait for an ACK or a window has expired.
    pub timeouts: u32,
    /// The keep-alive probes that are unanswered.
    pub keep_alives: u8,
    /// When data last arrived, or zero.
    pub last_data_in: Time,
    /// When new data last left, or zero.
    pub last_data_out: Time,
    /// When the peer last sent an acceptable segment.
    pub last_heard: Time,
}
