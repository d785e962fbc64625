//! Sees to it that the peers hear of the connections that the loss of the agent has ended.
//!
//! A peer takes only a reset with just the number that it expects (RFC 5961, section 3.2). The lane has to guess
//! that, and an agent that dies in a freeze takes the numbers with it. But a stale segment draws an ACK from the peer,
//! which the kernel answers with an exact reset. If the agent has only stalled, its program still steers that ACK to
//! the lane, and the answer is ours to give.

use std::time::Duration;

use hashbrown::HashMap;
use sidelane_flow::{Flow, Path, Time};
use sidelane_linux::packet::{RST, Segment, acknowledgement};
use sidelane_stack::{Wire, framed};

use crate::lane::Lanes;
use crate::os::clock::now;

/// The pause before each probe, and then for the last answer. The first lets a dead agent's programs detach, and Linux
/// answers two a second.
const PAUSES: [Duration; 3] = [Duration::from_millis(50), Duration::from_millis(550), Duration::from_millis(50)];
/// The most frames of one pass, and the least time between passes. The answers must fit in the rings.
const PACE: (usize, Duration) = (256, Duration::from_millis(1));
/// Frames are given up once none has found room in a TX ring for this long.
const PATIENCE: Duration = Duration::from_millis(100);

pub(crate) struct Probes {
    lanes: &'static Lanes,
    peers: HashMap<Flow, Peer>,
    /// Since when every frame has failed to go.
    stuck_since: Option<Time>,
}

struct Peer {
    path: Path,
    stale: Segment<'static>,
    /// The number of the reset that it is owed.
    expects: Option<u32>,
    /// It gets one reset for each probe, so that it cannot keep us here.
    is_heard: bool,
    /// Which of the pauses ends at `due`.
    round: usize,
    due: Time,
}

impl Probes {
    pub(crate) fn new(lanes: &'static Lanes) -> Self {
        Self { lanes, peers: HashMap::default(), stuck_since: None }
    }

    pub(crate) fn add(&mut self, flow: Flow, path: Path, stale: Segment<'static>) {
        self.peers.insert(flow, Peer { path, stale, expects: None, is_heard: true, round: 0, due: now() + PAUSES[0] });
        self.lanes.requests.signal.raise();
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    /// Sends what is due. Returns when to call again.
    pub(crate) fn tend(&mut self) -> Option<Time> {
        let now = now();
        self.hear_answers(now);
        let is_hopeless = self.stuck_since.is_some_and(|since| now.since(since) > PATIENCE);
        let mut pass = Pass::default();
        self.peers.retain(|flow, peer| {
            let mut is_off = |segment| pass.send(self.lanes, flow, &peer.path, segment) || is_hopeless;
            peer.expects.take_if(|&mut sequence| is_off(Segment { sequence, flags: RST, ..Segment::default() }));
            if now >= peer.due && peer.expects.is_none() {
                let Some(&pause) = PAUSES.get(peer.round + 1) else { return false };
                if is_off(peer.stale) {
                    (peer.round, peer.due, peer.is_heard) = (peer.round + 1, now + pause, false);
                }
            }
            true
        });
        self.stuck_since = (pass.sent == 0 && !pass.full.is_empty()).then(|| self.stuck_since.unwrap_or(now));
        let due = self.peers.values().map(|peer| if peer.expects.is_some() { now } else { peer.due }).min()?;
        Some(due.max(now + PACE.1))
    }

    fn hear_answers(&mut self, now: Time) {
        if self.is_empty() {
            return;
        }
        for mut engine in self.lanes.drivers(self.lanes.open_set()).filter(|engine| engine.orphaned) {
            engine.drain(now);
            for (flow, packet) in engine.take_strays() {
                if let Some(peer) = self.peers.get_mut(&flow).filter(|peer| !peer.is_heard) {
                    peer.expects = acknowledgement(&packet);
                    peer.is_heard = peer.expects.is_some();
                }
            }
        }
    }
}

#[derive(Default)]
struct Pass {
    sent: usize,
    /// The interfaces that have had no room.
    full: Vec<u32>,
}

impl Pass {
    fn send(&mut self, lanes: &'static Lanes, flow: &Flow, path: &Path, segment: Segment<'_>) -> bool {
        if self.sent == PACE.0 || self.full.contains(&path.interface) {
            return false;
        }
        let frame = framed([path.next_hop, path.source], &segment.packet(flow));
        let engines = lanes.drivers(lanes.open_set());
        let is_sent = engines.filter(|engine| engine.id.interface == path.interface).any(|mut engine| {
            let is_queued = engine.wire.transmit(frame.len(), |room| room.copy_from_slice(&frame));
            engine.kick();
            is_queued
        });
        self.sent += usize::from(is_sent);
        self.full.extend((!is_sent).then_some(path.interface));
        is_sent
    }
}
