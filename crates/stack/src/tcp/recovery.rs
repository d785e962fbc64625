//! What was lost, and how much may be in flight: RFC 5681 with the recovery of RFC 6582 and RFC 6675.
//!
//! smoltcp's own controllers cannot serve. Their window can be neither set nor read, as a hand-over needs, they
//! ignore SACK blocks, and the first partial ACK ends their recovery.
//!
//! Positions are offsets from the oldest unacknowledged byte.

use std::ops::Range;

use smoltcp::storage::Assembler;

use super::sequence::distance;
use crate::segment::Segment;

const DUPLICATE_THRESHOLD: usize = 3;
/// RFC 6928.
const INITIAL_SEGMENTS: usize = 10;
const MAX_WINDOW: usize = 16 << 20;

/// What an ACK tells the sender.
pub(super) struct Ack<'a> {
    pub segment: &'a Segment<'a>,
    /// The bytes that it acknowledges for the first time.
    pub acked: usize,
    /// The bytes that are in flight after it.
    pub flight: usize,
    /// Whether it is a duplicate as RFC 5681 defines one.
    pub is_duplicate: bool,
    /// Whether it reports data that arrived twice (RFC 2883).
    pub reports_duplicate: bool,
}

/// The oldest segment was sent again on a timer.
#[derive(Clone, Copy)]
struct Probe {
    /// What was in flight then.
    flight: usize,
    timestamp: u32,
}

pub(super) struct Recovery {
    window: usize,
    threshold: usize,
    mss: usize,
    sack: bool,
    /// False while nothing hints at a loss, and all the fields below are empty.
    alert: bool,
    duplicates: usize,
    /// What must be acknowledged before the window can be cut again.
    episode: usize,
    /// What comes before this and is not in `sacked` counts as lost.
    lost: usize,
    /// How far the lost bytes have been sent again.
    resent: usize,
    probe: Option<Probe>,
    probe_owed: bool,
    sacked: Box<Assembler>,
}

impl Recovery {
    /// `window` is zero if unknown.
    pub fn new(window: usize, mss: usize, sack: bool) -> Self {
        Self {
            window: if window == 0 { INITIAL_SEGMENTS * mss } else { window.clamp(2 * mss, MAX_WINDOW) },
            threshold: MAX_WINDOW,
            mss,
            sack,
            alert: false,
            duplicates: 0,
            episode: 0,
            lost: 0,
            resent: 0,
            probe: None,
            probe_owed: false,
            sacked: Box::new(Assembler::new()),
        }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    pub fn is_alert(&self) -> bool {
        self.alert
    }

    /// Whether `len` more bytes may enter the network.
    #[inline]
    pub fn admits(&self, flight: usize, len: usize) -> bool {
        (if self.alert { self.in_network(flight) } else { flight }) + len <= self.window
    }

    /// The pipe of RFC 6675.
    fn in_network(&self, flight: usize) -> usize {
        let arrived = if self.sack { self.sacked_len() } else { self.duplicates * self.mss };
        flight.saturating_sub(arrived + self.holes().map(|hole| hole.len()).sum::<usize>())
    }

    fn sacked_len(&self) -> usize {
        self.sacked.iter_data().map(|(start, end)| end - start).sum()
    }

    /// What is lost and has not been sent again.
    fn holes(&self) -> impl Iterator<Item = Range<usize>> {
        let mut from = self.resent;
        self.sacked.iter_data().chain([(self.lost, self.lost)]).filter_map(move |(start, end)| {
            let hole = from..start.min(self.lost);
            from = from.max(end);
            (!hole.is_empty()).then_some(hole)
        })
    }

    /// What to send again now, at most a segment.
    pub fn due(&self, flight: usize) -> Option<Range<usize>> {
        if self.probe_owed {
            return Some(0..flight.min(self.mss));
        }
        let hole = self.holes().next()?;
        let len = hole.len().min(self.mss);
        (hole.start == 0 || self.admits(flight, len)).then_some(hole.start..hole.start + len)
    }

    /// What [`Self::due`] asked for has gone out, up to `end`.
    pub fn on_resend(&mut self, end: usize) {
        self.probe_owed = false;
        self.resent = self.resent.max(end.min(self.lost));
    }

    /// An ACK is overdue. That costs no window yet, because the peer may only be delaying it.
    pub fn probe(&mut self, flight: usize, timestamp: u32) {
        (self.alert, self.probe_owed) = (true, true);
        self.probe.get_or_insert(Probe { flight, timestamp });
    }

    /// The retransmission timeout of RFC 6298: everything is lost, and slow start begins.
    pub fn time_out(&mut self, flight: usize) {
        self.begin_episode(flight);
        self.sacked.clear();
        (self.window, self.episode, self.lost, self.resent) = (self.mss, flight, flight, 0);
        (self.alert, self.duplicates, self.probe) = (true, 0, None);
    }

    fn begin_episode(&mut self, flight: usize) {
        if self.episode == 0 {
            self.threshold = (self.window / 2).max(2 * self.mss);
            (self.window, self.episode) = (self.threshold, flight);
        }
    }

    /// Widens the window for `acked` bytes out of a flight of `flight`, if the window was what held the sender back.
    #[inline]
    pub fn grow(&mut self, acked: usize, flight: usize) {
        if 2 * flight >= self.window {
            let gain = match self.episode {
                _ if self.window < self.threshold => acked.min(self.threshold - self.window),
                0 => (self.mss * acked).div_ceil(self.window),
                _ => 0,
            };
            self.window = MAX_WINDOW.min(self.window + gain);
        }
    }

    /// Learns from an ACK that is a duplicate, has SACK blocks or comes while [`Self::is_alert`].
    #[cold]
    pub fn on_ack(&mut self, ack: &Ack<'_>) {
        if ack.acked > 0 {
            self.advance(ack);
        }
        let known = self.sacked_len();
        for (start, end) in ack.segment.sack_blocks().filter(|_| self.sack) {
            let (start, end) = (distance(ack.segment.ack, start), distance(ack.segment.ack, end));
            if 0 < start && start < end && end <= ack.flight as isize {
                // With the scoreboard full, a block is forgotten and at worst sent again.
                let _ = self.sacked.add(start as usize, (end - start) as usize);
            }
        }
        let sacked = self.sacked_len();
        self.duplicates += usize::from(if self.sack { sacked > known } else { ack.is_duplicate });
        if self.duplicates >= DUPLICATE_THRESHOLD || sacked >= DUPLICATE_THRESHOLD * self.mss {
            self.begin_episode(ack.flight);
        }
        if self.episode > 0 {
            let highest = self.sacked.iter_data().last().map_or(0, |(_, end)| end);
            // A partial ACK shows the next segment lost. Two draw an ACK at once, and SACK excuses a needless one.
            let next = if self.sack { 2 * self.mss } else { self.mss };
            self.lost = self.lost.max(highest).max(next.min(self.episode));
        }
        self.alert = self.episode + self.lost + self.duplicates + sacked > 0 || self.probe.is_some();
    }

    fn advance(&mut self, ack: &Ack<'_>) {
        for position in [&mut self.episode, &mut self.lost, &mut self.resent] {
            *position = position.saturating_sub(ack.acked);
        }
        self.duplicates = if self.episode > 0 { self.duplicates.saturating_sub(ack.acked / self.mss) } else { 0 };
        self.probe_owed = false;
        // An ACK that stops short of what was SACKed means that the peer dropped it, as it does in a hand-over.
        if self.sacked.add_then_remove_front(0, ack.acked) != Ok(ack.acked) {
            self.sacked.clear();
        }
        if let Some(probe) = self.probe.take().filter(|probe| probe.flight > ack.acked) {
            // RFC 3522: an older echo shows that the first transmission arrived after all.
            let late = ack.segment.timestamps.is_some_and(|stamps| distance(probe.timestamp, stamps.echo) < 0);
            if !late && !ack.reports_duplicate {
                self.begin_episode(ack.flight);
                (self.lost, self.resent) = (self.lost.max(probe.flight - ack.acked), 0);
            }
        }
    }
}
