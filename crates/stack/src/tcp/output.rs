//! Segments to the peer.

use std::io::IoSlice;

use sidelane_flow::Time;

use super::Connection;
use super::reassembly::MAX_BLOCKS;
use super::recovery::Probe;
use super::sender::Sender;
use super::sequence::after;
use crate::Wire;
use crate::checksum::copy_and_sum;
use crate::framing::put;
use crate::segment::{ACK, PSH, RST, Segment};

impl Connection {
    /// Queues as much of `parts` as the buffer takes, and sends what may go out. Returns the bytes taken, which are
    /// none once the connection has been reset or has timed out. `more` is `MSG_MORE`.
    ///
    /// `now` may be stale. The timers are armed by the poll that must follow.
    #[inline]
    pub fn send(&mut self, parts: &[IoSlice<'_>], more: bool, now: Time, wire: &mut impl Wire) -> usize {
        if let ([bytes], false) = (parts, more)
            && self.send_at_once(bytes, now, wire)
        {
            return bytes.len();
        }
        self.queue_and_send(parts, more, now, wire)
    }

    fn queue_and_send(&mut self, parts: &[IoSlice<'_>], more: bool, now: Time, wire: &mut impl Wire) -> usize {
        if self.is_dead() {
            return 0;
        }
        self.now = self.now.max(now);
        let mut taken = 0;
        for part in parts {
            if !self.queue.reserve(part.len().min(self.room())) {
                self.sender.limit = self.queue.capacity();
            }
            let len = part.len().min(self.room());
            self.queue.push(&part[..len]);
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
            self.send_new(wire);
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
    fn send_new(&mut self, wire: &mut impl Wire) {
        while self.unsent() > 0 {
            let (flight, due) = (self.sender.flight, self.sender.due(self.queued()));
            if due == 0 || !self.recovery.admits(flight, due) || !self.send_data(flight, due, wire) {
                return;
            }
            self.after_new(due);
        }
    }

    /// `len` new bytes have gone out.
    #[inline(always)]
    pub(super) fn after_new(&mut self, len: usize) {
        self.timers.on_send(self.sender.flight);
        self.sender.on_send(len);
    }

    #[cold]
    fn resend(&mut self, wire: &mut impl Wire) {
        let fresh = self.sender.due(self.queued());
        if self.recovery.owed_probe() == Some(Probe::Tail) && fresh > 0 {
            if self.send_data(self.sender.flight, fresh, wire) {
                self.after_new(fresh);
                self.recovery.on_fresh_probe();
            }
            return;
        }
        let Sender { flight, mss, window, .. } = self.sender;
        while let Some(range) = self.recovery.due(flight, mss).filter(|range| range.start < window) {
            if !self.send_data(range.start, range.len(), wire) {
                return;
            }
            if range.start == 0 {
                self.timers.postpone(self.now + self.recovery.round_trip.timeout(0));
            }
            self.recovery.on_resend(range, flight, self.now);
            self.counters.retransmits = self.counters.retransmits.wrapping_add(1);
        }
    }

    /// Sends the `len` bytes that are queued at `offset` as one segment. Returns false if the wire is full.
    #[inline(always)]
    fn send_data(&mut self, offset: usize, len: usize, wire: &mut impl Wire) -> bool {
        let flags = if offset + len == self.queued() { ACK | PSH } else { ACK };
        let header = Segment { flags, ..self.header(after(self.sender.oldest, offset)) };
        let [first, second] = self.queue.pieces(offset, len);
        let fill = |payload: &mut [u8]| {
            let (front, back) = payload.split_at_mut(first.len());
            // Bytes at an odd offset have the halves of their words swapped.
            copy_and_sum(first, front)
                + if back.is_empty() { 0 } else { copy_and_sum(second, back) << (first.len() % 2 * 8) }
        };
        let sent = header.transmit_with(&mut self.framing, len, fill, wire);
        self.after_transmit(sent, header.window)
    }

    /// Sends a bare ACK. As a probe it is one byte out of date, which makes the peer answer.
    #[inline(never)]
    pub(super) fn send_ack(&mut self, wire: &mut impl Wire) {
        let (mut sack, mut len) = ([0; 8 * MAX_BLOCKS], 0);
        let fitting = if self.sack { MAX_BLOCKS - usize::from(self.clock.is_negotiated()) } else { 0 };
        for (start, end) in self.reassembly.blocks().take(fitting) {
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
        (self.reassembly.duplicate, self.probe_owed) = (None, false);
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
