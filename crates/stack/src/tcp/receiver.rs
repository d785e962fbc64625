//! The receiving half: the window that we offer and the ACKs that we owe.

use std::time::Duration;

use sidelane_flow::{Options, Snapshot, Time};

use super::sequence::{after, distance};

/// Long enough for a reply to carry the ACK, and short enough not to stall a peer under Nagle's algorithm.
const ACK_DELAY: Duration = Duration::from_micros(500);
/// The window to begin with, unless the application chose its buffer.
const FIRST_WINDOW: usize = 256 << 10;
/// How far that grows: the long-standing ceiling of Linux's `tcp_rmem`.
const MAX_TUNED: usize = 6 << 20;
const MAX_BUFFER: usize = 32 << 20;

pub(super) struct Receiver {
    /// The next sequence number that is expected. It counts a FIN that was taken.
    pub next: u32,
    /// What our last segment acknowledged.
    pub acknowledged: u32,
    /// The bytes beyond `next` that the peer has been told it may send.
    pub promised: usize,
    /// When the ACK that is owed must go out; [`Time::NEVER`] if none is.
    pub ack_at: Time,
    /// The most that is held for the application, promises aside.
    limit: usize,
    /// `None` if the application chose the limit.
    round: Option<Round>,
    /// The largest window that the peer may have seen.
    pub capacity: usize,
    mss: usize,
    pub scale: u8,
    /// Where the peer's FIN is, while a gap lies before it.
    pub fin: Option<u32>,
}

/// The time until the peer sends beyond the window that was open when it began. That takes a round trip at least.
struct Round {
    /// The edge of that window, and what had been read, in bytes since adoption.
    end: u64,
    read: u64,
    began: Time,
    /// The shortest round so far.
    shortest: Duration,
}

impl Receiver {
    /// `mss` is the size of the peer's full segments.
    pub fn new(snapshot: &Snapshot, mss: usize, now: Time) -> Self {
        let scale = snapshot.scales.receive;
        let promised = (snapshot.rcv_wnd as usize).min(usize::from(u16::MAX) << scale);
        Self {
            next: snapshot.rcv_nxt,
            acknowledged: snapshot.rcv_nxt,
            promised,
            ack_at: Time(0),
            limit: FIRST_WINDOW,
            round: Some(Round { end: promised as u64, began: now, read: 0, shortest: Duration::MAX }),
            capacity: FIRST_WINDOW.max(snapshot.unread.len() + promised),
            mss,
            scale,
            fin: None,
        }
    }

    pub fn set_options(&mut self, options: &Options) {
        if options.is_receive_buffer_locked {
            (self.limit, self.round) = (MAX_BUFFER.min(options.receive_buffer as usize), None);
        }
        self.limit = self.limit.max(2 * self.mss).max(2 << self.scale);
        self.capacity = self.capacity.max(self.limit);
    }

    /// Like Linux, keeps the window at twice what the application reads in a round trip, so that a sender in slow
    /// start is not held up. `received` counts from adoption, and `round_trip` is zero if unknown.
    #[inline]
    pub fn tune(&mut self, received: u64, unread: usize, round_trip: Duration, now: Time) {
        let Some(round) = self.round.as_mut().filter(|round| received > round.end && now > round.began) else { return };
        let (span, read) = (now.since(round.began), received.saturating_sub(unread as u64));
        let shortest = round.shortest.min(span);
        let round_trip = if round_trip.is_zero() { shortest } else { round_trip.min(shortest) };
        let wanted = 2.0 * read.saturating_sub(round.read) as f64 * round_trip.div_duration_f64(span);
        self.limit = self.limit.max(MAX_TUNED.min(wanted as usize));
        self.capacity = self.capacity.max(self.limit);
        let open = self.promised.max(self.limit.saturating_sub(unread));
        *round = Round { end: received + open as u64, read, began: now, shortest };
    }

    /// The window field for a segment that is sent with `unread` bytes waiting.
    ///
    /// An earlier promise is rounded down to the scale and honoured in full (RFC 7323, section 2.4). Rounding up
    /// would move the edge with every ACK, past any buffer.
    #[inline]
    pub fn window(&self, unread: usize) -> u16 {
        // RFC 9293, section 3.8.6.2.2: room for less than a segment is not offered.
        let free = Some(self.limit.saturating_sub(unread)).filter(|&free| free >= self.mss).unwrap_or(0);
        (free.max(self.promised) >> self.scale).min(u16::MAX.into()) as u16
    }

    /// Whether the window has at least doubled since the peer heard of it.
    #[inline(always)]
    pub fn owes_update(&self, unread: usize) -> bool {
        2 * self.promised <= self.limit
            && usize::from(self.window(unread)) >= (2 * (self.promised >> self.scale)).max(1)
    }

    /// A segment has gone out with this window field.
    #[inline]
    pub fn on_send(&mut self, window: u16) {
        self.promised = self.promised.max(usize::from(window) << self.scale);
        (self.acknowledged, self.ack_at) = (self.next, Time::NEVER);
    }

    /// The stream has grown by `len` bytes, within the window.
    #[inline(always)]
    pub fn advance(&mut self, len: usize, now: Time) {
        self.next = after(self.next, len);
        self.promised -= len;
        self.ack_at = self.ack_at.min(now + ACK_DELAY);
        if distance(self.acknowledged, self.next) >= 2 * self.mss as isize {
            self.ack_now();
        }
    }

    #[inline]
    pub fn ack_now(&mut self) {
        self.ack_at = Time(0);
    }

    #[inline]
    pub fn owes_ack_now(&self) -> bool {
        self.ack_at == Time(0)
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.ack_at != Time::NEVER
    }
}
