//! Resets the peers of connections whose state was lost.
//!
//! Only the lane knew the sequence number that a reset must carry (RFC 5961, section 3.2). So the peer is sent a stale
//! segment. It answers with an ACK, and our kernel, which no longer has the connection, answers that with the reset.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use sidelane_flow::Snapshot;
use sidelane_linux::inject::Prober;
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::Query;

/// The pause before each probe. All but the first are in case a packet is lost.
const PAUSES: [Duration; 4] =
    [Duration::ZERO, Duration::from_millis(20), Duration::from_millis(200), Duration::from_millis(800)];

/// The most probes sent before the clients have their turn.
const BATCH: usize = 64;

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

#[derive(Default)]
pub(crate) struct Resets {
    /// The probes still to send, in a queue for each pause.
    rounds: [VecDeque<(Instant, Query, Origin)>; PAUSES.len()],
    prober: Prober,
}

impl Resets {
    /// The flow must be unsteered, and its socket disconnected.
    pub fn begin(&mut self, query: Query, origin: Origin) {
        self.rounds[0].push_back((Instant::now(), query, origin));
    }

    /// Sends some of what is due, first probes first. Returns when to call again.
    pub fn tend(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..BATCH {
            let is_due = |queue: &VecDeque<(Instant, _, _)>| queue.front().is_some_and(|(due, ..)| *due <= now);
            let Some(round) = self.rounds.iter().position(is_due) else { break };
            self.probe(round, now);
        }
        let next = self.rounds.iter().filter_map(|queue| Some(queue.front()?.0)).min();
        if next.is_none() {
            // The queues may have grown to hold every connection of a large client.
            *self = Self::default();
        }
        next
    }

    /// Sends every first probe, for an agent that is about to exit.
    pub fn flush(&mut self) {
        while !self.rounds[0].is_empty() {
            self.probe(0, Instant::now());
        }
    }

    fn probe(&mut self, round: usize, now: Instant) {
        let Some((_, query, origin)) = self.rounds[round].pop_front() else { return };
        // Linux answers two stale segments a second, unless they carry data.
        let payload: &[u8] = if round == 0 { &[] } else { &[0] };
        // After 4 GB the sequence number may be in the peer's window again. It still drops the byte, for its ACK.
        let (sequence, acknowledgement) = (origin.snd_una.wrapping_sub(2), origin.rcv_nxt.wrapping_add(1 << 31));
        let segment = Segment { sequence, acknowledgement, flags: ACK, window: 0, payload };
        // A peer that cannot be reached now is reset when it next sends.
        let _ = self.prober.send(&query, &segment.packet(&query.flow));
        if let Some(pause) = PAUSES.get(round + 1) {
            self.rounds[round + 1].push_back((now + *pause, query, origin));
        }
    }
}
