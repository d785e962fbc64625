//! What to send again, and how much may be in flight.
//!
//! RACK finds losses, and probes draw the ACKs that it needs (RFC 8985). Without SACK, duplicate ACKs stand in
//! (RFC 6582). The flight shrinks by proportional rate reduction (RFC 6937), and a needless reduction is undone
//! (RFC 3522, RFC 3708).
//!
//! Callers give offsets from the oldest unacknowledged byte. Positions are the scoreboard's.

use std::ops::Range;
use std::time::Duration;

use sidelane_flow::{Snapshot, Time};

use super::cubic::{Cubic, INITIAL_SEGMENTS};
use super::rack::Rack;
use super::round_trip::RoundTrip;
use super::scoreboard::{Fate, Run, Scoreboard};
use super::sequence::distance;
use crate::segment::Segment;

const DUPLICATE_THRESHOLD: usize = 3;

/// What an ACK tells the sender.
pub(super) struct Ack<'a> {
    pub segment: &'a Segment<'a>,
    /// The bytes that it acknowledges for the first time.
    pub acked: usize,
    /// The bytes that were in flight before it.
    pub flight: usize,
    /// Whether it brings neither data nor a new window.
    pub is_bare: bool,
    /// The transmission whose timestamp it echoes was before this.
    pub echo: Option<Time>,
}

/// The time from a loss until all that was then in flight is acknowledged. The window is cut once in it.
struct Episode {
    end: usize,
    /// `None` after a timeout, when slow start rules.
    reduction: Option<Reduction>,
}

/// The state of RFC 6937.
struct Reduction {
    /// `RecoverFS`.
    flight: usize,
    delivered: usize,
    sent: usize,
    /// What may be in the network until the next ACK.
    allowance: usize,
}

/// What it takes to find the last episode needless, and to take it back.
struct Undo {
    cubic: Cubic,
    /// What was in flight when it began, and has been sent again since.
    span: Range<usize>,
    first_resent_at: Option<Time>,
    /// The bytes that were sent again and have not been reported as duplicates.
    unreported: usize,
}

/// Retransmissions on a timer, of which it is not yet known whether they repaired a loss.
struct Probes {
    /// `TLP.end_seq`.
    end: usize,
    first_sent_at: Time,
    count: u32,
    bytes: usize,
}

/// What a probe is to carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    /// New data if there is any, or else the last segment. Its SACK shows all that was lost before it.
    Tail,
    /// The oldest segment.
    Head,
}

pub(super) struct Recovery {
    /// False while nothing hints at a loss.
    alert: bool,
    sack: bool,
    mss: usize,
    /// What was in flight at the last poll, before a batch of ACKs drained it.
    used: usize,
    /// The end of what the previous owner sent, at times that we do not know.
    inherited: usize,
    scoreboard: Scoreboard,
    pub round_trip: RoundTrip,
    cubic: Cubic,
    rack: Rack,
    /// The ACKs that have shown something arriving beyond a gap.
    duplicates: usize,
    episode: Option<Episode>,
    undo: Option<Undo>,
    probes: Option<Probes>,
    owed_probe: Option<Probe>,
}

impl Recovery {
    pub fn new(snapshot: &Snapshot, mss: usize) -> Self {
        Self {
            alert: false,
            sack: snapshot.sack,
            mss,
            used: 0,
            inherited: snapshot.unacknowledged.len(),
            scoreboard: Scoreboard::new(),
            round_trip: RoundTrip::new(snapshot.round_trip),
            cubic: Cubic::new(snapshot.congestion_window as usize, mss),
            rack: Rack::new(),
            duplicates: 0,
            episode: None,
            undo: None,
            probes: None,
            owed_probe: None,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.cubic.window()
    }

    /// The bytes that have been acknowledged since adoption.
    #[inline]
    pub fn acknowledged(&self) -> usize {
        self.scoreboard.head()
    }

    #[inline]
    pub fn is_alert(&self) -> bool {
        self.alert
    }

    /// When [`Self::detect`] is due.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.rack.deadline
    }

    /// Whether `len` more bytes may enter the network.
    #[inline]
    pub fn admits(&self, flight: usize, len: usize) -> bool {
        if !self.alert {
            return flight + len <= self.window();
        }
        let reduction = self.episode.as_ref().and_then(|episode| episode.reduction.as_ref());
        let pipe = self.pipe(flight);
        pipe == 0 || pipe + len <= reduction.map_or(self.window(), |reduction| reduction.allowance)
    }

    /// The bytes in the network (RFC 6675).
    fn pipe(&self, flight: usize) -> usize {
        let arrived = if self.sack { self.scoreboard.total(Fate::Sacked) } else { self.duplicates * self.mss };
        flight.saturating_sub(arrived + self.scoreboard.total(Fate::Lost))
    }

    fn reduction(&mut self) -> Option<&mut Reduction> {
        self.episode.as_mut()?.reduction.as_mut()
    }

    /// Notes the time of what has been sent. A send's own clock may be stale.
    #[inline]
    pub fn on_poll(&mut self, flight: usize, now: Time) {
        self.used = flight;
        self.record(flight, now);
    }

    #[inline]
    fn record(&mut self, flight: usize, now: Time) {
        let len = self.scoreboard.record(flight, now);
        if self.alert
            && let Some(reduction) = self.reduction()
        {
            reduction.sent += len;
        }
    }

    /// Little has been sent for long, and what the window says of the path is stale (RFC 5681, section 4.1).
    pub fn on_idle(&mut self) {
        self.cubic.restart(INITIAL_SEGMENTS);
        self.scoreboard.shrink();
    }

    /// Takes an ACK without SACK blocks for `acked` bytes of `flight`, unless [`Self::is_alert`].
    #[inline(always)]
    pub fn on_plain_ack(&mut self, acked: usize, flight: usize, now: Time) {
        let mut timing = Timing::default();
        self.scoreboard.acknowledge(acked, |run| timing.add(run, self.inherited));
        let sample = self.measure(&timing, now);
        self.grow(acked, flight, sample, now);
    }

    #[inline(always)]
    fn measure(&mut self, timing: &Timing, now: Time) -> Option<u64> {
        let sent_at = timing.sent_at.filter(|&sent_at| !timing.is_ambiguous && sent_at < now)?;
        self.round_trip.on_sample(now.0 - sent_at.0);
        Some(now.0 - sent_at.0)
    }

    #[inline(always)]
    fn grow(&mut self, acked: usize, flight: usize, sample: Option<u64>, now: Time) {
        let used = self.used.max(flight);
        if 2 * used > self.window() {
            self.cubic.grow(acked, used, sample.map(Duration::from_nanos), self.round_trip.smoothed(), now);
        }
    }

    /// Takes any other ACK.
    pub fn on_ack(&mut self, ack: &Ack<'_>, now: Time) {
        self.record(ack.flight, now);
        let (flight, was_reducing) = (ack.flight.saturating_sub(ack.acked), self.reduction().is_some());
        let (mut delivered, repaired_at) = self.take_deliveries(ack, flight, was_reducing, now);
        let head = self.scoreboard.head();
        if ack.acked > 0 {
            self.owed_probe = None;
        }
        if !self.sack {
            delivered = self.count_duplicates(ack, flight);
        }

        // RFC 3522: an echo from before the first retransmission shows that the original arrived after all.
        let precedes = |resent_at: Time| repaired_at.is_some_and(|echo| echo <= resent_at);
        let duplicate = self.reported_duplicate(ack.segment);
        if let Some(probes) = self.probes.take() {
            let repeats = ack.acked == 0 && ack.is_bare && ack.segment.sack.is_empty() && head == probes.end;
            if duplicate.is_some() || precedes(probes.first_sent_at) || repeats {
                self.round_trip.on_needless_probes(probes.count);
            } else if head > probes.end {
                // RFC 8985, section 7.4: the probe repaired a loss.
                self.cubic.reduce();
            } else {
                self.probes = Some(probes);
            }
        }
        if let Some(undo) = &mut self.undo
            && let Some(first_resent_at) = undo.first_resent_at
        {
            if let Some(block) = duplicate.filter(|block| undo.span.contains(&block.start)) {
                undo.unreported = undo.unreported.saturating_sub(block.len());
                self.rack.widen(head..head + flight);
            }
            if undo.unreported == 0 || precedes(first_resent_at) {
                self.take_back(head..head + flight);
            }
        }

        if self.episode.take_if(|episode| episode.end <= head).is_some() {
            self.rack.on_recovered();
        }
        // A SACKed byte that the ACK stops short of has been dropped again, as it is in a hand-over.
        if self.scoreboard.first().is_some_and(|run| run.fate == Fate::Sacked) {
            self.scoreboard.judge(Fate::Sacked, |_| Some(Fate::Lost));
        }
        if !self.sack {
            self.recover_without_sack(ack.acked > 0, flight, now);
        }
        self.detect(flight, delivered, now);
    }

    /// Enters what has arrived in the scoreboard. Returns how much that is and, if the ACK covers a retransmission,
    /// its echo.
    fn take_deliveries(&mut self, ack: &Ack<'_>, flight: usize, is_reducing: bool, now: Time) -> (usize, Option<Time>) {
        let (mut timing, mut delivered, mut repaired_at) = (Timing::default(), 0, None);
        self.rack.begin_ack();
        self.scoreboard.acknowledge(ack.acked, |run| {
            timing.add(run, self.inherited);
            delivered += run.len();
            let echo = ack.echo.filter(|_| run.is_resent);
            repaired_at = repaired_at.or(echo);
            if echo.is_none_or(|echo| echo > run.sent_at) {
                self.rack.on_delivery(run, now, &self.round_trip);
            }
        });
        let (head, in_order) = (self.scoreboard.head(), delivered);
        for (start, end) in ack.segment.sack_blocks().filter(|_| self.sack) {
            let (start, end) = (distance(ack.segment.ack, start), distance(ack.segment.ack, end));
            if 0 < start && start < end && end <= flight as isize {
                self.scoreboard.sack(head + start as usize..head + end as usize, |run| {
                    timing.add(run, self.inherited);
                    delivered += run.len();
                    self.rack.on_delivery(run, now, &self.round_trip);
                });
            }
        }
        if self.sack {
            let has_gap = self.scoreboard.total(Fate::Sacked) > 0;
            self.duplicates = if has_gap { self.duplicates + usize::from(delivered > in_order) } else { 0 };
        }
        let sample = self.measure(&timing, now);
        if ack.acked > 0 && !is_reducing {
            self.grow(ack.acked, ack.flight, sample, now);
        }
        (delivered, repaired_at)
    }

    /// Without SACK, a duplicate ACK stands for one segment that has arrived. Returns the bytes that this one does.
    fn count_duplicates(&mut self, ack: &Ack<'_>, flight: usize) -> usize {
        if ack.acked == 0 {
            // After a timeout, duplicates come of what is sent again although it had arrived.
            let is_timed_out = self.episode.as_ref().is_some_and(|episode| episode.reduction.is_none());
            let is_duplicate = ack.is_bare && flight > 0 && !is_timed_out;
            self.duplicates += usize::from(is_duplicate);
            return usize::from(is_duplicate) * self.mss;
        }
        let counted = self.duplicates.min((ack.acked - 1) / self.mss);
        let is_partial = self.episode.as_ref().is_some_and(|episode| episode.end > self.scoreboard.head());
        self.duplicates = if is_partial { self.duplicates - counted } else { 0 };
        ack.acked - counted * self.mss
    }

    /// The block that the peer has received twice (RFC 2883, section 5).
    fn reported_duplicate(&self, segment: &Segment<'_>) -> Option<Range<usize>> {
        let offsets = |(start, end)| (distance(segment.ack, start), distance(segment.ack, end));
        let mut blocks = segment.sack_blocks().map(offsets);
        let (start, end) = blocks.next().filter(|(start, end)| self.sack && start < end)?;
        let position = |offset| self.scoreboard.head().saturating_add_signed(offset);
        (end <= 0 || blocks.next().is_some_and(|outer| outer.0 <= start && end <= outer.1))
            .then(|| position(start)..position(end))
    }

    fn take_back(&mut self, flight: Range<usize>) {
        let Some(undo) = self.undo.take() else { return };
        if undo.cubic.window() > self.window() {
            self.cubic = undo.cubic;
        }
        // A timeout that was needless says nothing of the order on the path.
        if self.episode.take().is_none_or(|episode| episode.reduction.is_some()) {
            self.rack.has_seen_reordering = true;
            self.rack.widen(flight);
        }
        self.scoreboard.judge(Fate::Lost, |_| Some(Fate::InFlight));
    }

    /// RFC 6582: the third duplicate and each partial ACK show the oldest segment lost. That repairs one hole a round
    /// trip, so with many it gives way to slow start (the "impatient" variant).
    fn recover_without_sack(&mut self, has_advanced: bool, flight: usize, now: Time) {
        let (head, is_partial) = (self.scoreboard.head(), has_advanced && self.reduction().is_some());
        let began = self.undo.as_ref().and_then(|undo| undo.first_resent_at).unwrap_or(now);
        if is_partial && now.since(began) >= self.round_trip.retransmission_timeout() {
            self.time_out(flight, now);
        } else if is_partial || (self.episode.is_none() && self.duplicates >= DUPLICATE_THRESHOLD) {
            self.scoreboard.lose(head..head + self.mss);
        }
    }

    /// Finds what is lost by now, and what may be sent in answer to `delivered` bytes.
    pub fn detect(&mut self, flight: usize, delivered: usize, now: Time) {
        let sacked = self.scoreboard.total(Fate::Sacked);
        self.rack.deadline = Time::NEVER;
        // Without SACK, what lies behind a repaired hole may well have arrived.
        if self.sack || self.episode.is_none() {
            let is_evident = self.episode.is_some() || self.duplicates.max(sacked / self.mss) >= DUPLICATE_THRESHOLD;
            self.rack.detect(&mut self.scoreboard, is_evident, now, &self.round_trip);
        }
        if self.scoreboard.total(Fate::Lost) > 0 && self.episode.is_none() {
            self.begin_episode(flight);
        }
        let (pipe, threshold, mss) = (self.pipe(flight), self.window(), self.mss);
        if let Some(reduction) = self.reduction() {
            reduction.delivered += delivered;
            let Reduction { flight, delivered: total, sent, .. } = *reduction;
            reduction.allowance = if pipe > threshold {
                pipe + total.saturating_mul(threshold).div_ceil(flight).saturating_sub(sent)
            } else {
                threshold.min(pipe + total.saturating_sub(sent).max(delivered) + mss)
            };
        }
        self.alert = self.episode.is_some()
            || self.probes.is_some()
            || self.owed_probe.is_some()
            || self.duplicates + sacked > 0
            || self.rack.deadline != Time::NEVER;
    }

    fn begin_episode(&mut self, flight: usize) {
        let (head, probed) = (self.scoreboard.head(), self.probes.take().map_or(0, |probes| probes.bytes));
        let span = head..head + flight;
        let reduction = Some(Reduction { flight: flight.max(1), delivered: 0, sent: 0, allowance: 0 });
        self.episode = Some(Episode { end: span.end, reduction });
        self.undo = Some(Undo { cubic: self.cubic, span, first_resent_at: None, unreported: probed });
        self.cubic.reduce();
    }

    /// An ACK is overdue. That costs no window yet, because the peer may only be delaying it.
    pub fn probe(&mut self, may_be_tail: bool) {
        let is_tail = may_be_tail && self.sack && self.episode.is_none() && self.duplicates == 0;
        (self.alert, self.owed_probe) = (true, Some(if is_tail { Probe::Tail } else { Probe::Head }));
    }

    /// The retransmission timeout of RFC 6298: everything is lost, and slow start begins.
    pub fn time_out(&mut self, flight: usize, now: Time) {
        if self.episode.is_none() {
            self.begin_episode(flight);
        } else if self.reduction().is_some() {
            // The first reduction was not enough.
            self.cubic.reduce();
        }
        self.episode = Some(Episode { end: self.scoreboard.head() + flight, reduction: None });
        self.cubic.restart(1);
        self.scoreboard.lose_all(flight, now);
        (self.alert, self.duplicates, self.owed_probe, self.rack.deadline) = (true, 0, None, Time::NEVER);
    }

    pub fn owed_probe(&self) -> Option<Probe> {
        self.owed_probe
    }

    /// New data has served as the probe.
    pub fn on_fresh_probe(&mut self) {
        self.owed_probe = None;
    }

    /// What to send again now, at most `mss` bytes.
    pub fn due(&self, flight: usize, mss: usize) -> Option<Range<usize>> {
        match self.owed_probe {
            Some(Probe::Tail) => Some(flight.saturating_sub(mss)..flight),
            Some(Probe::Head) => Some(0..flight.min(mss)),
            None => {
                let (lost, head) = (self.scoreboard.first_lost(mss)?, self.scoreboard.head());
                // The oldest byte holds up the peer's reader, so it does not wait for the window.
                (lost.start == head || self.admits(flight, lost.len())).then(|| lost.start - head..lost.end - head)
            }
        }
    }

    /// What [`Self::due`] asked for has gone out.
    pub fn on_resend(&mut self, range: Range<usize>, flight: usize, now: Time) {
        self.record(flight, now);
        let (head, len) = (self.scoreboard.head(), range.len());
        self.scoreboard.resend(head + range.start..head + range.end, now);
        if self.owed_probe.take().is_some() && self.episode.is_none() {
            let probes = self.probes.get_or_insert(Probes { end: 0, first_sent_at: now, count: 0, bytes: 0 });
            (probes.end, probes.count, probes.bytes) = (head + flight, probes.count + 1, probes.bytes + len);
            // Its duplicate would pass for one of the last episode's.
            self.undo = None;
        }
        if let Some(undo) = &mut self.undo {
            undo.first_resent_at.get_or_insert(now);
            (undo.span.end, undo.unreported) = (undo.span.end.max(head + range.end), undo.unreported + len);
        }
        if let Some(reduction) = self.reduction() {
            reduction.sent += len;
        }
    }
}

/// Which transmission an ACK measures.
#[derive(Default)]
struct Timing {
    sent_at: Option<Time>,
    /// Karn's rule: the ACK could be for either of two.
    is_ambiguous: bool,
}

impl Timing {
    #[inline(always)]
    fn add(&mut self, run: &Run, inherited: usize) {
        self.sent_at.get_or_insert(run.sent_at);
        self.is_ambiguous |= run.is_resent || run.start < inherited;
    }
}
