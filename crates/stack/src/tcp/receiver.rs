//! The receiving half: the bytes that have arrived, the window that we offer and the ACKs that we owe.

use std::time::Duration;

use sidelane_checkpoint::{Checkpoint, ending_word};
use sidelane_flow::{Ending, Options, Snapshot, Time};

use super::buffer::{Incoming, MAX_CAPACITY};
use super::commit::commit;
use super::reassembly::Reassembly;
use super::sequence::{after, distance};
use crate::segment::{FIN, Segment};

/// Long enough for a reply to carry the ACK, and short enough not to stall a peer under Nagle's algorithm.
const ACK_DELAY: Duration = Duration::from_micros(500);
/// How much longer the ACK of a request waits while the application has not come to it. Linux waits 40 ms.
const UNREAD_DELAY: Duration = Duration::from_millis(20);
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
    /// When the ACK that is owed goes out as a rule; [`Time::NEVER`] if none is.
    ack_at: Time,
    /// Whether that was [put off](Self::is_put_off) at the last poll.
    was_put_off: bool,
    /// The most that is held for the application, promises aside.
    limit: usize,
    /// `None` if the application chose the limit.
    round: Option<Round>,
    /// The largest window that the peer may have seen.
    pub capacity: usize,
    mss: usize,
    pub scale: u8,
    /// Where the peer's FIN is, while a gap lies before it.
    fin: Option<u32>,
    pub ending: Ending,
    /// The bytes that have arrived in order since adoption.
    pub received: u64,
    pub unread: Incoming,
    pub reassembly: Reassembly,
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
    /// `mss` is the size of the peer's full segments. `None` if the memory cannot be had.
    pub fn new(checkpoint: Checkpoint, snapshot: &Snapshot, mss: usize, now: Time) -> Option<Self> {
        let scale = snapshot.scales.receive;
        let promised = (snapshot.rcv_wnd as usize).min(usize::from(u16::MAX) << scale);
        let capacity = FIRST_WINDOW.max(snapshot.unread.len() + promised);
        let first = snapshot.rcv_nxt.wrapping_sub(snapshot.unread.len() as u32);
        let unread = Incoming::new(checkpoint, first, &[&snapshot.unread]).filter(|_| capacity <= MAX_CAPACITY)?;
        Some(Self {
            next: snapshot.rcv_nxt,
            acknowledged: snapshot.rcv_nxt,
            promised,
            ack_at: Time(0),
            was_put_off: false,
            limit: FIRST_WINDOW,
            round: Some(Round { end: promised as u64, began: now, read: 0, shortest: Duration::MAX }),
            capacity,
            mss,
            scale,
            fin: None,
            ending: Ending::Open,
            received: 0,
            unread,
            reassembly: Reassembly::new(),
        })
    }

    pub fn set_options(&mut self, options: &Options) {
        if options.is_receive_buffer_locked {
            (self.limit, self.round) = (MAX_BUFFER.min(options.receive_buffer as usize), None);
        }
        self.limit = self.limit.max(2 * self.mss).max(2 << self.scale);
        self.capacity = self.capacity.max(self.limit);
    }

    /// Whether [`Self::tune`] is due.
    #[inline]
    pub fn has_ended_round(&self) -> bool {
        self.round.as_ref().is_some_and(|round| self.received > round.end)
    }

    /// Like Linux, keeps the window at twice what the application reads in a round trip, so that a sender in slow
    /// start is not held up. `round_trip` is zero if unknown.
    pub fn tune(&mut self, round_trip: Duration, now: Time) {
        let (received, unread) = (self.received, self.unread.len());
        let Some(round) = self.round.as_mut().filter(|round| now > round.began) else { return };
        let (span, read) = (now.since(round.began), received.saturating_sub(unread as u64));
        let shortest = round.shortest.min(span);
        let round_trip = if round_trip.is_zero() { shortest } else { round_trip.min(shortest) };
        let wanted = 2.0 * read.saturating_sub(round.read) as f64 * round_trip.div_duration_f64(span);
        self.limit = self.limit.max(MAX_TUNED.min(wanted as usize));
        self.capacity = self.capacity.max(self.limit);
        let open = self.promised.max(self.limit.saturating_sub(unread));
        *round = Round { end: received + open as u64, read, began: now, shortest };
    }

    /// The window field for a segment that is sent now.
    ///
    /// An earlier promise is rounded down to the scale and honoured in full (RFC 7323, section 2.4). Rounding up
    /// would move the edge with every ACK, past any buffer.
    #[inline]
    pub fn window(&self) -> u16 {
        // RFC 9293, section 3.8.6.2.2: room for less than a segment is not offered.
        let free = Some(self.limit.saturating_sub(self.unread.len())).filter(|&free| free >= self.mss).unwrap_or(0);
        (free.max(self.promised) >> self.scale).min(u16::MAX.into()) as u16
    }

    /// Owes an ACK now if the window has at least doubled since the peer heard of it, and says so.
    #[inline(always)]
    pub fn consider_update(&mut self) -> bool {
        let is_owed = 2 * self.promised <= self.limit
            && usize::from(self.window()) >= (2 * (self.promised >> self.scale)).max(1)
            && self.ending == Ending::Open;
        if is_owed {
            self.ack_now();
        }
        is_owed
    }

    /// Whether `segment` continues an open stream that has no gap, within the window.
    #[inline(always)]
    pub fn expects(&self, segment: &Segment<'_>) -> bool {
        segment.seq == self.next
            && segment.payload.len() <= self.promised
            && self.ending == Ending::Open
            && self.fin.is_none()
            && !self.reassembly.has_gap()
    }

    /// Takes the payload of a segment that it [`Self::expects`]. Without memory that is left for the peer to send again.
    #[inline(always)]
    pub fn push(&mut self, payload: &[u8], now: Time) {
        if self.unread.reserve(payload.len()) {
            self.unread.push(payload);
            self.advance(payload.len(), now);
        }
    }

    /// Takes what fits the window of the data and FIN of a segment that starts `offset` after the next byte expected.
    /// Returns whether an ACK must go out at once.
    pub fn take(&mut self, segment: &Segment<'_>, offset: isize, now: Time) -> bool {
        let (known, offset) = ((-offset).max(0) as usize, offset.max(0) as usize);
        let fresh = &segment.payload[known..];
        let fitting = &fresh[..fresh.len().min(self.promised - offset)];
        // A FIN behind bytes that were cut off would end the stream short.
        if segment.flags & FIN != 0 && fitting.len() == fresh.len() {
            self.fin = Some(after(segment.seq, segment.payload.len()));
        }
        let had_gap = self.reassembly.has_gap();
        if known > 0 {
            self.reassembly.duplicate = Some((segment.seq, self.next));
        }
        if !fitting.is_empty() {
            let grown = self.reassembly.add(&mut self.unread, self.next, offset, fitting);
            self.advance(grown, now);
        }
        if self.fin.take_if(|fin| distance(self.next, *fin) <= 0) == Some(self.next) {
            self.next = after(self.next, 1);
            self.end(Ending::Closed);
        }
        // RFC 5681, section 4.2: whatever bears on a gap is acknowledged at once.
        had_gap || offset > 0 || fitting.len() < segment.payload.len() || self.ending != Ending::Open
    }

    pub fn end(&mut self, ending: Ending) {
        self.ending = ending;
        commit(&self.unread.checkpoint.ending, ending_word(ending));
    }

    pub fn shrink(&mut self) {
        if !self.reassembly.has_gap() {
            self.unread.shrink();
        }
    }

    /// What is [`Self::promised`] once a segment has gone out with this window field.
    #[inline(always)]
    pub fn promise(&self, window: u16) -> usize {
        self.promised.max(usize::from(window) << self.scale)
    }

    /// A segment has gone out with this window field.
    #[inline]
    pub fn on_send(&mut self, window: u16) {
        self.promised = self.promise(window);
        (self.acknowledged, self.ack_at) = (self.next, Time::NEVER);
    }

    /// The stream has grown by `len` bytes, within the window.
    #[inline(always)]
    pub fn advance(&mut self, len: usize, now: Time) {
        self.next = after(self.next, len);
        self.promised -= len;
        self.received += len as u64;
        self.ack_at = self.ack_at.min(now + ACK_DELAY);
        if distance(self.acknowledged, self.next) >= 2 * self.mss as isize {
            self.ack_now();
        }
    }

    /// Whether the ACK waits for the application. If our last segment `was_answer`, a busy server is so spared a bare one for
    /// each request.
    #[inline]
    fn is_put_off(&self, was_answer: bool) -> bool {
        self.is_delayed() && was_answer && self.unread.len() as isize >= distance(self.acknowledged, self.next)
    }

    #[inline]
    fn is_delayed(&self) -> bool {
        self.owes_ack() && !self.owes_ack_now()
    }

    /// When the ACK goes out.
    #[inline]
    pub fn ack_due(&self, was_answer: bool) -> Time {
        if self.is_put_off(was_answer) { self.ack_at + UNREAD_DELAY } else { self.ack_at }
    }

    /// Gives an application that has come to such a request the usual time to answer it.
    #[inline]
    pub fn follow_reader(&mut self, was_answer: bool, now: Time) {
        let is_put_off = self.is_put_off(was_answer);
        if std::mem::replace(&mut self.was_put_off, is_put_off) && !is_put_off && self.is_delayed() {
            self.ack_at = (now + ACK_DELAY).min(self.ack_at + UNREAD_DELAY);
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
