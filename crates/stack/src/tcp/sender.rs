//! The sending half: the peer's window, and which new bytes may go out.
//!
//! Positions are offsets from the oldest unacknowledged byte.

use sidelane_flow::{Options, Snapshot};

use super::sequence::{after, distance};
use crate::segment::Segment;

const MIN_BUFFER: usize = 16 << 10;
/// As far as Linux grows a buffer by itself.
const MAX_TUNED: usize = 4 << 20;
const MAX_BUFFER: usize = 32 << 20;
/// How far a write may overshoot `TCP_NOTSENT_LOWAT`, which Linux looks at only between its buffers.
const OVERSHOOT: usize = 64 << 10;

pub(super) struct Sender {
    /// The sequence number of the oldest unacknowledged byte.
    pub oldest: u32,
    /// The bytes that have been sent.
    pub flight: usize,
    /// The bytes that the previous owner may have sent.
    inherited: usize,
    /// The peer's window.
    pub window: usize,
    /// The sequence number of the segment that last set `window`.
    window_seq: u32,
    /// The largest window that the peer is known to have offered.
    max_window: usize,
    pub scale: u8,
    pub mss: usize,
    /// The end of the last segment that was less than full.
    small: usize,
    /// The end of the bytes that go out whatever Nagle's algorithm and the cork say.
    pushed: usize,
    no_delay: bool,
    cork: bool,
    /// Whether the last write had `MSG_MORE`.
    pub more: bool,
    /// The most that a write may fill the queue to.
    pub limit: usize,
    is_locked: bool,
    /// From this many unsent bytes on, a write takes no more.
    pub unsent_limit: usize,
}

impl Sender {
    pub fn new(snapshot: &Snapshot, options: &Options, mss: usize) -> Self {
        let queued = snapshot.unacknowledged.len() + snapshot.unsent.len();
        Self {
            oldest: snapshot.snd_una,
            flight: snapshot.unacknowledged.len(),
            inherited: queued,
            window: snapshot.snd_wnd as usize,
            window_seq: snapshot.rcv_nxt,
            max_window: snapshot.snd_wnd.max(u16::MAX.into()) as usize,
            scale: snapshot.scales.send,
            mss,
            small: 0,
            pushed: 0,
            no_delay: options.no_delay,
            cork: options.cork,
            more: false,
            limit: 0,
            is_locked: false,
            unsent_limit: 0,
        }
    }

    pub fn set_options(&mut self, options: &Options, queued: usize) {
        // As on Linux, setting `TCP_NODELAY` flushes even a corked socket, and uncorking overrides `MSG_MORE`.
        if options.no_delay && !self.no_delay {
            self.push(queued);
        }
        self.more &= options.cork || !self.cork;
        (self.no_delay, self.cork) = (options.no_delay, options.cork);
        self.is_locked = options.is_send_buffer_locked;
        self.unsent_limit = options.unsent_limit.unwrap_or(u32::MAX) as usize;
        let asked = (options.send_buffer as usize).clamp(MIN_BUFFER, MAX_BUFFER);
        self.limit = if self.is_locked { asked } else { self.limit.max(asked) };
    }

    /// How many more bytes a write may add to those that are `queued`.
    #[inline(always)]
    pub fn room(&self, queued: usize) -> usize {
        match self.unsent_limit.saturating_sub(queued - self.flight) {
            0 => 0,
            below => self.limit.saturating_sub(queued).min(below.max(OVERSHOOT)),
        }
    }

    /// Like Linux, makes room for a flight and for as much again to follow it.
    #[inline]
    pub fn tune(&mut self, congestion_window: usize) {
        if !self.is_locked {
            self.limit = self.limit.max(MAX_TUNED.min(2 * congestion_window.min(self.max_window)));
        }
    }

    /// The sequence number of the first byte that has not been sent.
    #[inline]
    pub fn next(&self) -> u32 {
        after(self.oldest, self.flight)
    }

    /// The sequence number for a bare ACK. A peer that has shrunk its window ignores one from beyond the new edge.
    pub fn acceptable(&self) -> u32 {
        // Scaling rounds the edge down by less than one unit, which is no shrinking.
        after(self.oldest, if self.flight < self.window + (1 << self.scale) { self.flight } else { self.window })
    }

    /// Lets everything that is queued go out without waiting for more.
    pub fn push(&mut self, queued: usize) {
        self.pushed = queued;
    }

    /// Whether all that is unsent is waiting for the application to write more.
    #[inline]
    pub fn is_corked(&self, queued: usize) -> bool {
        (self.cork || self.more) && self.pushed <= self.flight && (1..self.mss).contains(&(queued - self.flight))
    }

    /// The length of the new segment that may go out now, congestion aside; zero if there is none.
    #[inline(always)]
    pub fn due(&self, queued: usize) -> usize {
        let wanted = self.mss.min(queued - self.flight);
        let room = self.window.saturating_sub(self.flight);
        if room < wanted {
            // RFC 9293, section 3.8.6.2.1: a sliver of window is filled only when no ACK will come to widen it.
            return if self.flight == 0 && !self.is_corked(queued) { room } else { 0 };
        }
        // Minshall's form of Nagle's algorithm: only a small segment in flight holds back another.
        let held = self.cork || self.more || (!self.no_delay && self.small > 0);
        if wanted < self.mss && held && self.pushed <= self.flight { 0 } else { wanted }
    }

    /// `len` new bytes have gone out.
    #[inline]
    pub fn on_send(&mut self, len: usize) {
        self.flight += len;
        if len < self.mss {
            self.small = self.flight;
        }
    }

    /// How many bytes `ack` newly covers, negative if it is old; `None` if RFC 5961, section 5.2, rejects it.
    #[inline]
    pub fn judge(&self, ack: u32) -> Option<isize> {
        let acked = distance(self.oldest, ack);
        (-(self.max_window as isize) <= acked && acked <= self.flight.max(self.inherited) as isize).then_some(acked)
    }

    /// Takes the acknowledgement and, by Linux's rules, the window of a segment whose ACK is not old.
    #[inline(always)]
    pub fn on_ack(&mut self, segment: &Segment<'_>, acked: usize) {
        self.oldest = segment.ack;
        for position in [&mut self.flight, &mut self.inherited, &mut self.small, &mut self.pushed] {
            *position = position.saturating_sub(acked);
        }
        let window = usize::from(segment.window) << self.scale;
        let newer = distance(self.window_seq, segment.seq);
        if acked > 0 || newer > 0 || window > self.window || (newer == 0 && window == 0) {
            (self.window, self.window_seq) = (window, segment.seq);
            self.max_window = self.max_window.max(window);
        }
    }
}
