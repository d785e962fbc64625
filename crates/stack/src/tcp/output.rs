//! Segments to the peer.

use std::io::IoSlice;

use sidelane_flow::Time;

use super::Connection;
use super::sequence::after;
use crate::Wire;
use crate::framing::put;
use crate::segment::{ACK, PSH, RST, Segment};

impl Connection {
    /// Queues as much of `parts` as the buffer takes, and sends what may go out. Returns the bytes taken, which are
    /// none once the connection has been reset or has timed out. `more` is `MSG_MORE`.
    ///
    /// `now` may be stale. The timers are armed by the poll that must follow.
    #[inline]
    pub fn send(&mut self, parts: &[IoSlice<'_>], more: bool, now: Time, wire: &mut impl Wire) -> usize {
        if self.is_dead() {
            return 0;
        }
        self.now = self.now.max(now);
        let room = self.sender.limit.saturating_sub(self.queued());
        let mut taken = 0;
        for part in parts {
            let len = part.len().min(room - taken);
            self.streams.enqueue(&part[..len]);
            taken += len;
        }
        self.sender.more = more;
        if self.recovery.is_alert() {
            self.resend(wire);
        }
        self.send_new(wire);
        taken
    }

    /// Sends an RST. Unread bytes stay readable. For as long as the connection is kept, it answers the peer with more.
    pub fn reset(&mut self, wire: &mut impl Wire) {
        self.end_by_reset();
        // The peer takes only the number that it expects: the first if all in flight arrives, the second if none does.
        let sent = self.send_reset(self.sender.next(), wire)
            && (self.sender.flight == 0 || self.send_reset(self.sender.oldest, wire));
        self.reset_owed = Some(!sent);
        self.stirred |= !sent;
    }

    /// The peer's answer to an RST that it did not take names the number that it expects.
    pub(super) fn repeat_reset(&mut self, segment: &Segment<'_>, wire: &mut impl Wire) {
        if self.reset_owed.is_some() && segment.flags & (RST | ACK) == ACK {
            self.send_reset(segment.ack, wire);
        }
    }

    fn send_reset(&mut self, seq: u32, wire: &mut impl Wire) -> bool {
        let reset = Segment { seq, ack: self.receiver.next, flags: RST | ACK, ..Segment::default() };
        let sent = reset.transmit(&mut self.framing, wire);
        self.counters.segments_out += u64::from(sent);
        sent
    }

    /// Sends all that is due.
    #[inline]
    pub(super) fn flush(&mut self, wire: &mut impl Wire) {
        self.blocked = false;
        if self.recovery.is_alert() {
            self.resend(wire);
        }
        if self.unsent() > 0 {
            self.send_new_outlined(wire);
        }
        if self.receiver.ack_at <= self.now || self.probe_owed {
            self.send_ack(wire);
        }
    }

    /// As [`Self::flush`], outside a poll. A poll is still wanted if there is a timer to arm or the wire was full.
    #[cold]
    pub(super) fn flush_early(&mut self, wire: &mut impl Wire) {
        self.flush(wire);
        self.stirred = self.blocked || self.queued() > 0;
    }

    #[inline(never)]
    fn send_new_outlined(&mut self, wire: &mut impl Wire) {
        self.send_new(wire);
    }

    #[inline(always)]
    fn send_new(&mut self, wire: &mut impl Wire) {
        while self.unsent() > 0 {
            let (flight, due) = (self.sender.flight, self.sender.due(self.queued()));
            if due == 0 || !self.recovery.admits(flight, due) {
                return;
            }
            let Some(len) = self.send_data(flight, due, wire) else { return };
            self.after_new(len, due);
        }
    }

    /// Of the `due` new bytes, `len` have gone out.
    #[inline(always)]
    pub(super) fn after_new(&mut self, len: usize, due: usize) {
        self.timers.on_send(self.sender.flight);
        self.sender.on_send(len, due);
        self.round_trip.on_send(self.sender.flight);
    }

    #[cold]
    fn resend(&mut self, wire: &mut impl Wire) {
        while let Some(range) = self.recovery.due(self.sender.flight).filter(|range| range.start < self.sender.window) {
            let Some(len) = self.send_data(range.start, range.len().min(self.sender.mss), wire) else { return };
            self.recovery.on_resend(range.start + len);
            self.round_trip.on_resend();
            self.counters.retransmits = self.counters.retransmits.wrapping_add(1);
        }
    }

    /// Sends one segment of up to `len` of the bytes queued at `offset`, and returns its length.
    #[inline(always)]
    fn send_data(&mut self, offset: usize, len: usize, wire: &mut impl Wire) -> Option<usize> {
        let (queued, header) = (self.queued(), self.header(after(self.sender.oldest, offset)));
        let payload = self.streams.segment_at(offset, len);
        let len = payload.len();
        let flags = if offset + len == queued { ACK | PSH } else { ACK };
        let sent = len > 0 && Segment { flags, payload, ..header }.transmit(&mut self.framing, wire);
        self.after_transmit(sent, header.window).then_some(len)
    }

    /// Sends a bare ACK. As a probe it is one byte out of date, which makes the peer answer.
    #[inline(never)]
    pub(super) fn send_ack(&mut self, wire: &mut impl Wire) {
        let (mut sack, mut len) = ([0; 16], 0);
        for (start, end) in [self.receiver.duplicate, self.receiver.held].into_iter().flatten().filter(|_| self.sack) {
            put(&mut sack, len, start.to_be_bytes());
            put(&mut sack, len + 4, end.to_be_bytes());
            len += 8;
        }
        // The peer ignores what a probe acknowledges, so an ACK that is owed goes separately.
        let owed = (self.receiver.owes_ack() || !self.probe_owed).then(|| self.sender.acceptable());
        for seq in [owed, self.probe_owed.then(|| self.sender.oldest.wrapping_sub(1))].into_iter().flatten() {
            let segment = Segment { sack: &sack[..len], ..self.header(seq) };
            let sent = segment.transmit(&mut self.framing, wire);
            if !self.after_transmit(sent, segment.window) {
                return;
            }
        }
        (self.receiver.duplicate, self.probe_owed) = (None, false);
    }

    #[inline(always)]
    pub(super) fn header(&self, seq: u32) -> Segment<'static> {
        Segment {
            seq,
            ack: self.receiver.next,
            flags: ACK,
            window: self.receiver.window(self.unread()),
            timestamps: self.clock.stamp(self.now),
            sack: &[],
            payload: &[],
        }
    }

    #[inline(always)]
    pub(super) fn after_transmit(&mut self, sent: bool, window: u16) -> bool {
        if sent {
            self.receiver.on_send(window);
            self.counters.segments_out += 1;
        } else {
            self.blocked = true;
        }
        sent
    }
}
