//! All that goes out to the peer, and the ACKs and timers that drive it.

use std::io::IoSlice;

use sidelane_checkpoint::{Checkpoint, switches_word};
use sidelane_flow::{Flow, Options, Path, Reason, Snapshot, Time};

use super::buffer::Outgoing;
use super::commit::commit;
use super::info::Trouble;
use super::reassembly::MAX_BLOCKS;
use super::receiver::Receiver;
use super::recovery::{Ack, Probe, Recovery};
use super::sender::Sender;
use super::sequence::after;
use super::timers::{RETRY, Timers};
use super::timestamps::Clock;
use crate::Wire;
use crate::checksum::copy_and_sum;
use crate::framing::{Framing, put};
use crate::segment::{ACK, FIN, PSH, RST, Segment, TCP_LEN, TIMESTAMPS_LEN};

/// Linux's least segment size, which leaves room for the options of a bare ACK.
const MIN_MSS: usize = 48;
/// The bits of the traffic class that belong to ECN, which we do not take part in.
const ECN_BITS: u8 = 0b11;

/// Every segment also acknowledges, so whatever sends one is lent the [`Receiver`].
pub(super) struct Transmitter {
    /// The latest time that any call was given.
    pub now: Time,
    /// Whether the wire refused a frame since the last flush began.
    pub blocked: bool,
    /// Whether the last segment had new bytes.
    has_answered: bool,
    /// Whether the next bare ACK must draw an ACK from the peer.
    probe_owed: bool,
    pub trouble: Option<Trouble>,
    pub framing: Framing,
    pub clock: Clock,
    pub sender: Sender,
    pub queue: Outgoing,
    pub recovery: Recovery,
    pub timers: Timers,
    pub sack: bool,
    pub retransmits: u32,
    pub bytes_resent: u64,
    pub segments: u64,
    /// The segments that had new bytes.
    pub fresh_segments: u64,
}

impl Transmitter {
    /// `peer_mss` is the payload of the largest segment that the peer takes.
    pub fn new(
        checkpoint: Checkpoint,
        flow: Flow,
        path: &Path,
        snapshot: &Snapshot,
        options: &Options,
        peer_mss: usize,
        now: Time,
    ) -> Result<Self, Reason> {
        let (framing, clock) = (Framing::new(flow, path, 0, 0), Clock::new(snapshot.timestamp, now));
        let options_len = if clock.is_negotiated() { TIMESTAMPS_LEN } else { 0 };
        let mss = peer_mss.min(framing.room(path).saturating_sub(TCP_LEN + options_len));
        if mss < MIN_MSS {
            return Err(Reason::Fault);
        }
        Ok(Self {
            now,
            blocked: false,
            has_answered: false,
            probe_owed: false,
            trouble: None,
            framing,
            clock,
            sender: Sender::new(snapshot, options, mss),
            queue: Outgoing::new(checkpoint, snapshot.snd_una, &[&snapshot.unacknowledged, &snapshot.unsent])
                .ok_or(Reason::NoMemory)?,
            recovery: Recovery::new(snapshot, mss),
            timers: Timers::new(options, snapshot.silence, now),
            sack: snapshot.sack,
            retransmits: 0,
            bytes_resent: 0,
            segments: 0,
            fresh_segments: 0,
        })
    }

    pub fn set_options(&mut self, options: &Options) {
        self.framing.mark(options.traffic_class & !ECN_BITS, options.hop_limit);
        self.sender.set_options(options, self.queue.len());
        self.timers.set_options(options);
        commit(&self.queue.checkpoint.switches, switches_word(options));
    }

    /// The options must be set again.
    pub fn set_path(&mut self, flow: Flow, path: &Path) {
        self.framing = Framing::new(flow, path, 0, 0);
        let fitting = self.framing.room(path).saturating_sub(TCP_LEN + TIMESTAMPS_LEN);
        self.sender.mss = self.sender.mss.min(fitting.max(MIN_MSS));
    }

    #[inline(always)]
    pub fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    #[inline(always)]
    pub fn unsent(&self) -> usize {
        self.queue.len() - self.sender.flight
    }

    #[inline(always)]
    pub fn room(&self) -> usize {
        self.sender.room(self.queue.len())
    }

    /// Queues as much of `parts` as the buffer takes, sends what may go out, and returns the bytes taken.
    pub fn send(&mut self, parts: &[IoSlice<'_>], more: bool, receiver: &mut Receiver, wire: &mut impl Wire) -> usize {
        let before = self.queue.len();
        let mut room = self.room();
        for part in parts {
            if !self.queue.reserve(part.len().min(room)) {
                self.sender.limit = self.queue.capacity();
                room = room.min(self.room());
            }
            self.queue.push(&part[..part.len().min(room)]);
            room -= part.len().min(room);
        }
        self.sender.more = more;
        self.send_queued(receiver, wire);
        self.queue.len() - before
    }

    /// The header for `len` new bytes, if they can leave now as one segment. The queue then has room for them.
    #[inline(always)]
    pub fn header_if_clear(&mut self, len: usize, receiver: &Receiver) -> Option<Segment<'static>> {
        let flight = self.sender.flight;
        let is_clear = (1..=self.room()).contains(&len)
            && self.unsent() == 0
            && !self.recovery.is_alert()
            && self.sender.due(flight + len) == len
            && self.recovery.admits(flight, len)
            && self.queue.reserve(len);
        is_clear.then(|| Segment { flags: ACK | PSH, ..self.header(self.sender.next(), receiver) })
    }

    /// Sends `len` bytes under a header that is [clear](Self::header_if_clear). `fill` writes and sums them, and they
    /// are queued before the frame can leave: the peer may acknowledge them the moment that it has.
    #[inline(always)]
    pub fn send_clear(
        &mut self,
        header: &Segment<'_>,
        len: usize,
        fill: impl FnOnce(&mut [u8], &mut Outgoing) -> u64,
        wire: &mut impl Wire,
    ) -> bool {
        header.transmit_with(
            &mut self.framing,
            len,
            #[inline(always)]
            |payload| {
                let sum = fill(payload, &mut self.queue);
                commit(&self.queue.checkpoint.sent, after(self.sender.oldest, self.queue.len()));
                sum
            },
            wire,
        )
    }

    /// Commits the edge of the peer's window.
    #[inline(always)]
    pub fn commit_window(&self) {
        commit(&self.queue.checkpoint.send_edge, after(self.sender.oldest, self.sender.window));
    }

    /// Takes the ACK and the window of a segment that acknowledges `acked` bytes. Returns whether a poll is wanted.
    #[inline(always)]
    pub fn on_ack(&mut self, segment: &Segment<'_>, acked: usize) -> bool {
        let (flight, window) = (self.sender.flight, self.sender.window);
        self.sender.on_ack(segment, acked);
        if acked > 0 {
            self.queue.discard(acked);
        }
        self.commit_window();
        if acked > 0 || (window == 0 && self.sender.window > 0) {
            self.timers.on_progress();
            self.trouble = self.trouble.filter(|&trouble| trouble != Trouble::Loss);
        }
        let is_bare = segment.payload.is_empty() && segment.flags & FIN == 0 && window == self.sender.window;
        let is_news = if self.recovery.is_alert() { acked > 0 || is_bare } else { is_bare && acked == 0 && flight > 0 };
        if is_news || !segment.sack.is_empty() {
            return self.take_loss_signs(*segment, acked, flight, is_bare);
        }
        if acked > 0 {
            self.recovery.on_plain_ack(acked, flight, self.now);
        }
        self.unsent() > 0
    }

    /// It takes the segment by value, so that the usual path can keep its own in registers.
    #[cold]
    fn take_loss_signs(&mut self, segment: Segment<'_>, acked: usize, flight: usize, is_bare: bool) -> bool {
        let echo = self.clock.echoed(&segment, self.now);
        self.recovery.on_ack(&Ack { segment: &segment, acked, flight, is_bare, echo }, self.now);
        self.unsent() > 0 || (self.recovery.is_alert() && self.sender.flight > 0)
    }

    #[inline]
    pub fn is_pressing(&self, receiver: &Receiver) -> bool {
        self.blocked || self.recovery.deadline() != Time::NEVER || (receiver.owes_ack() && !self.has_answered)
    }

    /// When [`Self::expire`] is due.
    #[inline]
    pub fn deadline(&self) -> Time {
        self.timers.deadline(self.queue.len() == 0).min(self.recovery.deadline())
    }

    #[cold]
    pub fn expire(&mut self, receiver: &mut Receiver) {
        let (now, flight) = (self.now, self.sender.flight);
        if self.timers.is_uncorking(now) {
            self.sender.push(self.queue.len());
        }
        if self.timers.take_shrinking(now) {
            receiver.shrink();
            if self.queue.shrink() {
                self.recovery.on_idle();
            }
        }
        if self.recovery.deadline() <= now {
            self.recovery.detect(flight, 0, now);
        }
        let is_persisting = flight == 0 || self.sender.window == 0;
        if let Some(silence) = self.timers.time_out(is_persisting, &self.recovery.round_trip, now) {
            let is_first = self.timers.timeouts == 1;
            if is_persisting {
                self.probe_owed = true;
            } else if is_first || silence < self.recovery.round_trip.retransmission_timeout() {
                self.recovery.probe(is_first && flight <= self.sender.window);
            } else {
                self.recovery.time_out(flight, now);
            }
            if self.timers.is_lasting_loss(is_persisting && !self.blocked, now) {
                self.trouble.get_or_insert(Trouble::Loss);
            }
        }
        let is_probing = self.timers.keep_alive_at(self.queue.len() == 0) <= now;
        self.probe_owed |= is_probing;
        if self.timers.give_up_at() <= now || (is_probing && !self.timers.keep_alive(now)) {
            self.trouble = Some(Trouble::TimedOut);
            self.queue.checkpoint.lose();
        }
    }

    /// Sends all that is due, sets the timers, and returns when to do so again.
    #[inline]
    pub fn poll(&mut self, receiver: &mut Receiver, wire: &mut impl Wire) -> Time {
        if receiver.has_ended_round() {
            receiver.tune(self.recovery.round_trip.smoothed(), self.now);
        }
        receiver.follow_reader(self.has_answered, self.now);
        self.flush(receiver, wire);
        self.recovery.on_poll(self.sender.flight, self.now);
        let is_corked = self.sender.is_corked(self.queue.len());
        let awaits_peer = self.sender.flight > 0 || (self.queue.len() > 0 && !is_corked);
        self.timers.arm(awaits_peer, is_corked, &self.recovery.round_trip, self.now);
        if self.queue.is_large() || receiver.unread.is_large() {
            self.timers.arm_shrinking(self.now);
            self.sender.tune(self.recovery.window());
        }
        // An ACK can only be overdue here if the wire was full.
        self.deadline().min(if self.blocked { self.now + RETRY } else { receiver.ack_due(self.has_answered) })
    }

    /// Sends all that is due.
    #[inline]
    pub fn flush(&mut self, receiver: &mut Receiver, wire: &mut impl Wire) {
        self.blocked = false;
        if self.recovery.is_alert() || self.unsent() > 0 {
            self.send_queued(receiver, wire);
        }
        if receiver.ack_due(self.has_answered) <= self.now || self.probe_owed {
            self.send_ack(receiver, wire);
        }
    }

    #[inline(never)]
    fn send_queued(&mut self, receiver: &mut Receiver, wire: &mut impl Wire) {
        if self.recovery.is_alert() {
            self.resend(receiver, wire);
        }
        while self.unsent() > 0 {
            let (flight, due) = (self.sender.flight, self.sender.due(self.queue.len()));
            if due == 0 || !self.recovery.admits(flight, due) || !self.send_data(flight, due, receiver, wire) {
                return;
            }
            self.after_new(due);
        }
    }

    /// `len` new bytes have gone out.
    #[inline(always)]
    pub fn after_new(&mut self, len: usize) {
        self.timers.on_send(self.sender.flight);
        self.sender.on_send(len);
        self.fresh_segments += 1;
        self.has_answered = true;
    }

    #[cold]
    fn resend(&mut self, receiver: &mut Receiver, wire: &mut impl Wire) {
        let fresh = self.sender.due(self.queue.len());
        if self.recovery.owed_probe() == Some(Probe::Tail) && fresh > 0 {
            if self.send_data(self.sender.flight, fresh, receiver, wire) {
                self.after_new(fresh);
                self.recovery.on_fresh_probe();
            }
            return;
        }
        let Sender { flight, mss, window, .. } = self.sender;
        while let Some(range) = self.recovery.due(flight, mss).filter(|range| range.start < window) {
            if !self.send_data(range.start, range.len(), receiver, wire) {
                return;
            }
            if range.start == 0 {
                self.timers.postpone(self.now + self.recovery.round_trip.timeout(0));
            }
            self.bytes_resent += range.len() as u64;
            self.recovery.on_resend(range, flight, self.now);
            self.retransmits = self.retransmits.wrapping_add(1);
        }
    }

    /// Sends the `len` bytes that are queued at `offset` as one segment. Returns false if the wire is full.
    #[inline(always)]
    fn send_data(&mut self, offset: usize, len: usize, receiver: &mut Receiver, wire: &mut impl Wire) -> bool {
        let flags = if offset + len == self.queue.len() { ACK | PSH } else { ACK };
        let header = Segment { flags, ..self.header(after(self.sender.oldest, offset), receiver) };
        let [first, second] = self.queue.pieces(offset, len);
        let fill = |payload: &mut [u8]| {
            commit(&self.queue.checkpoint.sent, after(self.sender.oldest, self.sender.flight.max(offset + len)));
            let (front, back) = payload.split_at_mut(first.len());
            // Bytes at an odd offset have the halves of their words swapped.
            copy_and_sum(first, front)
                + if back.is_empty() { 0 } else { copy_and_sum(second, back) << (first.len() % 2 * 8) }
        };
        let sent = header.transmit_with(&mut self.framing, len, fill, wire);
        self.after_transmit(sent, header.window, receiver)
    }

    /// Sends a bare ACK. As a probe it is one byte out of date, which makes the peer answer.
    #[inline(never)]
    pub fn send_ack(&mut self, receiver: &mut Receiver, wire: &mut impl Wire) {
        let (mut sack, mut len) = ([0; 8 * MAX_BLOCKS], 0);
        let fitting = if self.sack { MAX_BLOCKS - usize::from(self.clock.is_negotiated()) } else { 0 };
        for (start, end) in receiver.reassembly.blocks().take(fitting) {
            put(&mut sack, len, start.to_be_bytes());
            put(&mut sack, len + 4, end.to_be_bytes());
            len += 8;
        }
        // The peer ignores what a probe acknowledges, so an ACK that is owed goes separately.
        let owed = (receiver.owes_ack() || !self.probe_owed).then(|| self.sender.acceptable());
        for seq in [owed, self.probe_owed.then(|| self.sender.oldest.wrapping_sub(1))].into_iter().flatten() {
            let segment = Segment { sack: &sack[..len], ..self.header(seq, receiver) };
            let sent = segment.transmit(&mut self.framing, wire);
            if !self.after_transmit(sent, segment.window, receiver) {
                return;
            }
        }
        (receiver.reassembly.duplicate, self.probe_owed) = (None, false);
    }

    /// The header of a segment that is about to leave. What it tells the peer is committed.
    #[inline(always)]
    pub fn header(&self, seq: u32, receiver: &Receiver) -> Segment<'static> {
        let (record, window, timestamps) = (&*self.queue.checkpoint, receiver.window(), self.clock.stamp(self.now));
        commit(&record.receive_edge, after(receiver.next, receiver.promise(window)));
        commit(&record.timestamp, timestamps.map_or(0, |stamps| stamps.value));
        Segment { seq, ack: receiver.next, flags: ACK, window, timestamps, sack: &[], payload: &[] }
    }

    #[inline(always)]
    pub fn after_transmit(&mut self, sent: bool, window: u16, receiver: &mut Receiver) -> bool {
        if sent {
            receiver.on_send(window);
            self.segments += 1;
            self.has_answered = false;
        } else {
            self.blocked = true;
        }
        sent
    }

    pub fn send_reset(&mut self, seq: u32, receiver: &Receiver, wire: &mut impl Wire) -> bool {
        let reset = Segment { seq, ack: receiver.next, flags: RST | ACK, ..Segment::default() };
        let sent = reset.transmit(&mut self.framing, wire);
        self.segments += u64::from(sent);
        sent
    }
}
