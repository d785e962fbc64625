//! Receiving from a frame and sending into one, for a caller that owns the loop.

use sidelane_flow::{Flow, Options, Path, Time};

use super::Connection;
use super::handover::MIN_MSS;
use super::sequence::distance;
use crate::segment::{ACK, PSH, Segment, TCP_LEN, TIMESTAMPS_LEN};
use crate::{Sum, Wire, framing::Framing};

impl Connection {
    /// Takes a segment if nothing is unread and it is plain, in order and has a payload. That counts as read: the
    /// caller takes it from the frame, and a poll must follow. Otherwise returns false, and the segment is for
    /// [`Self::input`].
    #[inline(always)]
    pub fn input_lent(&mut self, segment: &Segment<'_>, now: Time) -> bool {
        self.now = self.now.max(now);
        if !segment.payload.is_empty()
            && self.unread() == 0
            && let Some(acked) = self.predict(segment)
        {
            self.on_arrival(now);
            self.take_header(segment, acked as isize);
            self.advance(segment.payload.len());
            self.consider_window_update();
            return true;
        }
        false
    }

    /// How many bytes [`Self::send`] would take.
    #[inline]
    pub fn room(&self) -> usize {
        if self.is_dead() { 0 } else { self.sender.limit.saturating_sub(self.queued()) }
    }

    /// Sends `len` bytes that `fill` writes straight into a frame, if they can leave now as one segment. Otherwise
    /// returns false, without calling `fill`. A poll must follow.
    ///
    /// Unless `in_earnest`, the same code runs and the connection forgets it. `wire` must then discard the frame.
    #[inline]
    pub fn send_in_place(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Sum,
        in_earnest: bool,
        wire: &mut impl Wire,
    ) -> bool {
        let Some(header) = self.header_if_clear(len) else { return false };
        let fill_and_keep = |payload: &mut [u8]| {
            let Sum(sum) = fill(payload);
            self.queue.push(&payload[..if in_earnest { len } else { 0 }]);
            sum.into()
        };
        let sent = header.transmit_with(&mut self.framing, len, fill_and_keep, wire);
        if in_earnest && self.after_transmit(sent, header.window) {
            self.after_new(len);
        }
        sent
    }

    /// As [`Self::send`] without `more`, if all of `bytes` can leave now as one segment. Otherwise returns false. They
    /// are queued only after `wire` has the frame, so a wire that sends at once waits for no bookkeeping.
    #[inline(always)]
    pub fn send_at_once(&mut self, bytes: &[u8], now: Time, wire: &mut impl Wire) -> bool {
        (self.now, self.sender.more) = (self.now.max(now), false);
        let Some(header) = self.header_if_clear(bytes.len()) else { return false };
        let sent = Segment { payload: bytes, ..header }.transmit(&mut self.framing, wire);
        if self.after_transmit(sent, header.window) {
            self.queue.push(bytes);
            self.after_new(bytes.len());
        }
        sent
    }

    /// The header for `len` new bytes, if they can leave now as one segment.
    #[inline(always)]
    fn header_if_clear(&mut self, len: usize) -> Option<Segment<'static>> {
        let flight = self.sender.flight;
        let is_clear = (1..=self.room()).contains(&len)
            && self.unsent() == 0
            && !self.recovery.is_alert()
            && self.sender.due(flight + len) == len
            && self.recovery.admits(flight, len)
            && self.queue.reserve(len);
        #[cfg(test)]
        let is_clear = is_clear && self.has_short_cuts;
        is_clear.then(|| Segment { flags: ACK | PSH, ..self.header(self.sender.next()) })
    }

    /// Whether `sequence`, as an ICMP error quotes it, is of a byte in flight (RFC 5927, section 4.1).
    pub fn has_sent(&self, sequence: u32) -> bool {
        (0..self.sender.flight as isize).contains(&distance(self.sender.oldest, sequence))
    }

    /// Sends by another path from now on. Segments shrink to fit it, and never grow again.
    pub fn set_path(&mut self, flow: Flow, path: &Path, options: &Options) {
        self.framing = Framing::new(flow, path, 0, 0);
        self.set_options(options);
        let fitting = self.framing.room(path).saturating_sub(TCP_LEN + TIMESTAMPS_LEN);
        self.sender.mss = self.sender.mss.min(fitting.max(MIN_MSS));
    }
}
