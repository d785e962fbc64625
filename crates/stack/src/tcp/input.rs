//! Segments from the peer: the checks of RFC 9293, RFC 5961 and RFC 7323, and header prediction.
//!
//! The cold functions take a segment by value, so that the usual path can keep its own in registers.

use sidelane_flow::{Ending, Time};

use super::recovery::Ack;
use super::sequence::{after, distance};
use super::{Connection, Trouble};
use crate::Wire;
use crate::segment::{ACK, FIN, RST, SYN, Segment, URG};

impl Connection {
    /// Takes a segment of this flow. Only an ACK that cannot wait goes out before the next poll.
    #[inline(always)]
    pub fn input(&mut self, segment: &Segment<'_>, now: Time, wire: &mut impl Wire) {
        self.on_arrival(now);
        let Some(acked) = self.predict(segment) else { return self.input_unusual(*segment, wire) };
        self.take_header(segment, acked as isize);
        if !segment.payload.is_empty() && self.unread.reserve(segment.payload.len()) {
            self.unread.push(segment.payload);
            self.advance(segment.payload.len());
        }
    }

    /// [`Self::input_at_once`], which gives the payload's length, or else [`Self::input`], which gives zero.
    #[inline]
    pub fn input_into(&mut self, segment: &Segment<'_>, buffer: &mut [u8], now: Time, wire: &mut impl Wire) -> usize {
        if self.input_at_once(segment, buffer, now, wire) {
            return segment.payload.len();
        }
        self.input(segment, now, wire);
        0
    }

    /// Takes a segment if nothing is unread and it is plain, in order, and has a payload that fits `buffer`. The
    /// payload goes straight there. Otherwise returns false, and the segment is for [`Self::input`].
    #[inline(always)]
    pub fn input_at_once(&mut self, segment: &Segment<'_>, buffer: &mut [u8], now: Time, wire: &mut impl Wire) -> bool {
        let len = segment.payload.len();
        if len > buffer.len() || !self.input_lent(segment, now) {
            return false;
        }
        buffer[..len].copy_from_slice(segment.payload);
        // The caller need not poll after this, so what cannot wait goes out here.
        if self.stirred {
            self.flush_early(wire);
        }
        true
    }

    #[inline(always)]
    pub(super) fn on_arrival(&mut self, now: Time) {
        self.now = self.now.max(now);
        self.counters.segments_in += 1;
    }

    /// If the segment is the one expected and passes every check, how many bytes it acknowledges.
    #[inline(always)]
    pub(super) fn predict(&self, segment: &Segment<'_>) -> Option<usize> {
        let acked = segment.ack.wrapping_sub(self.sender.oldest) as usize;
        let expected = segment.flags & (FIN | SYN | RST | ACK | URG) == ACK
            && segment.seq == self.receiver.next
            && segment.payload.len() <= self.receiver.promised
            && acked <= self.sender.flight
            && self.ending == Ending::Open
            && self.trouble.is_none()
            && self.receiver.fin.is_none()
            && !self.reassembly.has_gap()
            && !self.clock.rejects(segment, self.now);
        #[cfg(test)]
        let expected = expected && self.has_short_cuts;
        expected.then_some(acked)
    }

    #[cold]
    fn input_unusual(&mut self, segment: Segment<'_>, wire: &mut impl Wire) {
        let segment = &segment;
        if self.is_dead() {
            return self.repeat_reset(segment, wire);
        }
        let offset = distance(self.receiver.next, segment.seq);
        if segment.flags & RST != 0 {
            return self.input_reset(segment, offset, wire);
        }
        if segment.flags & (SYN | ACK) == 0 {
            return;
        }
        let in_reach = (-(self.receiver.capacity as isize)..=self.receiver.promised as isize).contains(&offset);
        let valid = in_reach && segment.flags & SYN == 0 && !self.clock.rejects(segment, self.now);
        let Some(acked) = self.sender.judge(segment.ack).filter(|_| valid) else { return self.challenge(wire) };

        let len = segment.payload.len() + usize::from(segment.flags & FIN != 0);
        if offset < 0 && offset + len as isize <= 0 {
            return self.input_stale(segment, acked, len, wire);
        }
        if segment.is_urgent() {
            self.trouble = Some(Trouble::Urgent);
            return;
        }
        self.take_header(segment, acked);
        if len > 0 {
            self.take_data(segment, offset, wire);
        }
    }

    /// RFC 5961, section 3.2: only the exact sequence number resets. Like Linux, we take that of the peer's FIN too.
    fn input_reset(&mut self, segment: &Segment<'_>, offset: isize, wire: &mut impl Wire) {
        if offset == 0 || (offset == -1 && self.ending == Ending::Closed) {
            self.end_by_reset();
        } else if distance(self.receiver.acknowledged, segment.seq) >= 0 && offset <= self.receiver.promised as isize {
            self.challenge(wire);
        }
    }

    /// A segment that lies wholly before the window: a retransmission, a probe or a replay.
    fn input_stale(&mut self, segment: &Segment<'_>, acked: isize, len: usize, wire: &mut impl Wire) {
        // After a hand-over both ends may be behind on what they have sent. Ignoring each other's ACKs would deadlock.
        if acked > 0 {
            self.take_ack(segment, acked as usize);
        }
        self.timers.on_heard(self.now);
        if len == 0 {
            return self.challenge(wire);
        }
        self.reassembly.duplicate = Some((segment.seq, after(segment.seq, len)));
        self.ack_at_once(wire);
    }

    /// Answers a segment that is not acceptable, at a rate that cannot sustain a loop of ACKs (RFC 5961, section 7).
    fn challenge(&mut self, wire: &mut impl Wire) {
        if self.now >= self.timers.challenge_at {
            self.timers.challenge_at = self.now + self.recovery.round_trip.timeout(0) * 3 / 4;
            self.ack_at_once(wire);
        }
    }

    fn ack_at_once(&mut self, wire: &mut impl Wire) {
        self.receiver.ack_now();
        self.send_ack(wire);
        self.stirred |= self.receiver.owes_ack_now();
    }

    /// Takes all but the data of an acceptable segment. An old ACK is ignored, and does not cost the segment its data.
    #[inline(always)]
    pub(super) fn take_header(&mut self, segment: &Segment<'_>, acked: isize) {
        self.timers.on_heard(self.now);
        if distance(self.receiver.acknowledged, segment.seq) <= 0 {
            self.clock.record(segment, self.now);
        }
        if acked >= 0 {
            self.take_ack(segment, acked as usize);
        }
    }

    #[inline(always)]
    fn take_ack(&mut self, segment: &Segment<'_>, acked: usize) {
        let (flight, window) = (self.sender.flight, self.sender.window);
        self.sender.on_ack(segment, acked);
        if acked > 0 {
            self.queue.discard(acked);
        }
        if acked > 0 || (window == 0 && self.sender.window > 0) {
            self.timers.on_progress();
            self.trouble = self.trouble.filter(|&trouble| trouble != Trouble::Loss);
        }
        let is_bare = segment.payload.is_empty() && segment.flags & FIN == 0 && window == self.sender.window;
        let is_news = if self.recovery.is_alert() { acked > 0 || is_bare } else { is_bare && acked == 0 && flight > 0 };
        if is_news || !segment.sack.is_empty() {
            self.take_loss_signs(*segment, acked, flight, is_bare);
        } else if acked > 0 {
            self.recovery.on_plain_ack(acked, flight, self.now);
        }
        self.stirred |= self.unsent() > 0;
    }

    #[cold]
    fn take_loss_signs(&mut self, segment: Segment<'_>, acked: usize, flight: usize, is_bare: bool) {
        let echo = self.clock.echoed(&segment, self.now);
        self.recovery.on_ack(&Ack { segment: &segment, acked, flight, is_bare, echo }, self.now);
        self.stirred |= self.recovery.is_alert() && self.sender.flight > 0;
    }

    /// Takes what fits the window of the data and FIN of a segment that starts `offset` after the next byte expected.
    fn take_data(&mut self, segment: &Segment<'_>, offset: isize, wire: &mut impl Wire) {
        if self.ending != Ending::Open {
            return self.challenge(wire);
        }
        let (known, offset) = ((-offset).max(0) as usize, offset.max(0) as usize);
        let fresh = &segment.payload[known..];
        let fitting = &fresh[..fresh.len().min(self.receiver.promised - offset)];
        // A FIN behind bytes that were cut off would end the stream short.
        if segment.flags & FIN != 0 && fitting.len() == fresh.len() {
            self.receiver.fin = Some(after(segment.seq, segment.payload.len()));
        }
        let had_gap = self.reassembly.has_gap();
        if known > 0 {
            self.reassembly.duplicate = Some((segment.seq, self.receiver.next));
        }
        if !fitting.is_empty() {
            let grown = self.reassembly.add(&mut self.unread, self.receiver.next, offset, fitting);
            self.advance(grown);
        }
        if self.receiver.fin.take_if(|fin| distance(self.receiver.next, *fin) <= 0) == Some(self.receiver.next) {
            self.receiver.next = after(self.receiver.next, 1);
            self.ending = Ending::Closed;
        }
        // RFC 5681, section 4.2: whatever bears on a gap is acknowledged at once.
        if had_gap || offset > 0 || fitting.len() < segment.payload.len() || self.ending != Ending::Open {
            self.ack_at_once(wire);
        }
    }

    #[inline(always)]
    pub(super) fn advance(&mut self, len: usize) {
        self.receiver.advance(len, self.now);
        self.counters.bytes_received += len as u64;
        self.stirred |= self.receiver.owes_ack_now();
    }
}
