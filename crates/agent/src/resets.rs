//! Resets the peers of connections whose state was lost.
//!
//! Only the lane knew the sequence number that a reset must carry (RFC 5961, section 3.2). So the peer is sent a stale
//! segment. It answers with an ACK, and our kernel, which no longer has the connection, answers that with the reset.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sidelane_flow::Snapshot;
use sidelane_linux::inject::send_to_peer;
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::Query;

/// The pauses before the probes that follow the first, in case a packet is lost.
const PAUSES: [Duration; 3] = [Duration::from_millis(20), Duration::from_millis(200), Duration::from_millis(800)];

/// A connection's sequence numbers when it was frozen.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    snd_una: u32,
    rcv_nxt: u32,
}

impl From<&Snapshot> for Origin {
    fn from(snapshot: &Snapshot) -> Self {
        Self { snd_una: snapshot.snd_una, rcv_nxt: snapshot.rcv_nxt }
    }
}

/// The probes still to send, in a queue for each pause.
#[derive(Default)]
pub(crate) struct Resets([VecDeque<(Instant, Query, Origin)>; PAUSES.len()]);

impl Resets {
    /// The flow must be unsteered, and its socket disconnected.
    pub fn begin(&mut self, query: Query, origin: Origin) {
        probe(&query, origin, &[]);
        self.0[0].push_back((Instant::now() + PAUSES[0], query, origin));
    }

    /// Sends what is due. Returns when to call again.
    pub fn tend(&mut self, now: Instant) -> Option<Instant> {
        for round in 0..PAUSES.len() {
            while let Some(&(_, query, origin)) = self.0[round].front().filter(|(due, ..)| *due <= now) {
                self.0[round].pop_front();
                // Linux answers two stale segments a second, unless they carry data.
                probe(&query, origin, &[0]);
                if let Some(pause) = PAUSES.get(round + 1) {
                    self.0[round + 1].push_back((now + *pause, query, origin));
                }
            }
        }
        self.0.iter().filter_map(|queue| Some(queue.front()?.0)).min()
    }
}

fn probe(query: &Query, origin: Origin, payload: &[u8]) {
    // After 4 GB the sequence number may be in the peer's window again. It still drops the byte, for its ACK.
    let (sequence, acknowledgement) = (origin.snd_una.wrapping_sub(2), origin.rcv_nxt.wrapping_add(1 << 31));
    let segment = Segment { sequence, acknowledgement, flags: ACK, window: 0, payload };
    // A peer that cannot be reached now is reset when it next sends.
    let _ = send_to_peer(query, &segment.packet(&query.flow));
}
