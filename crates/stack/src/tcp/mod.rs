//! A TCP connection: established, and the opening and closing of one that the kernel never sees.

mod buffer;
mod closing;
mod cubic;
mod handover;
mod input;
mod lending;
mod opening;
mod output;
mod rack;
mod reassembly;
mod receiver;
mod recovery;
mod round_trip;
mod scoreboard;
mod sender;
mod sequence;
#[cfg(test)]
mod tests;
mod timers;
mod timestamps;

use std::io::IoSliceMut;
use std::time::Duration;

use sidelane_flow::{Ending, Options, Time};

pub use self::closing::{Closing, TIME_WAIT, TimeWait};
pub use self::opening::{Handshake, Opening, refuse};
use crate::framing::Framing;

/// The bits of the traffic class that belong to ECN, which we do not take part in.
const ECN_BITS: u8 = 0b11;

/// An established TCP connection, between [`Connection::adopt`] and [`Connection::export`].
///
/// It never sends a FIN: closing is left to the next owner, or to a [`Closing`].
pub struct Connection {
    /// The latest time that any call was given.
    now: Time,
    ending: Ending,
    /// Whether something may be ready to go out that was not at the last poll.
    stirred: bool,
    /// Whether the wire refused a frame since the last poll began.
    blocked: bool,
    /// Whether the next bare ACK must draw an ACK from the peer.
    probe_owed: bool,
    /// `Some` once we have reset the connection, and true until the RST is on the wire.
    reset_owed: Option<bool>,
    trouble: Option<Trouble>,
    framing: Framing,
    clock: timestamps::Clock,
    sender: sender::Sender,
    receiver: receiver::Receiver,
    /// The bytes that are not acknowledged, sent or not.
    queue: buffer::Buffer,
    unread: buffer::Buffer,
    reassembly: reassembly::Reassembly,
    recovery: recovery::Recovery,
    timers: timers::Timers,
    counters: Counters,
    /// The peer's MSS as it was announced, for the next owner.
    announced_mss: u16,
    sack: bool,
    /// Whether the short ways may be taken.
    #[cfg(test)]
    has_short_cuts: bool,
}

/// Why a connection should leave the lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Several timeouts in a row, over 1.5 s or more, brought no progress. It passes if progress resumes.
    Loss,
    /// Keep-alive or the user timeout ran out. Nothing more is sent, except by [`Connection::reset`].
    TimedOut,
    /// The peer sent urgent data. Its segment was dropped, and the peer will send it again.
    Urgent,
}

/// What `TCP_INFO` reports. The counters start at adoption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Info {
    /// The smoothed round-trip time; zero if unknown.
    pub round_trip: Duration,
    /// Its mean deviation.
    pub round_trip_variance: Duration,
    /// How long an ACK is waited for.
    pub timeout: Duration,
    /// The congestion window in bytes.
    pub congestion_window: u32,
    /// The payload of a full segment.
    pub mss: u16,
    /// The peer's window in bytes.
    pub snd_wnd: u32,
    /// The bytes in flight.
    pub unacknowledged: u32,
    /// The segments that were sent again.
    pub retransmits: u32,
    /// The segments that arrived.
    pub segments_in: u64,
    /// The segments that were sent.
    pub segments_out: u64,
    /// The bytes that the peer acknowledged.
    pub bytes_acked: u64,
    /// The bytes that arrived in order.
    pub bytes_received: u64,
}

#[derive(Default)]
struct Counters {
    retransmits: u32,
    segments_in: u64,
    segments_out: u64,
    bytes_received: u64,
}

impl Connection {
    /// Copies unread bytes into `parts`, and consumes them unless `peek`. Returns how many.
    #[inline]
    pub fn recv(&mut self, parts: &mut [IoSliceMut<'_>], peek: bool) -> usize {
        if peek {
            return parts.iter_mut().fold(0, |done, part| done + self.unread.peek(done, part));
        }
        let len = parts.iter_mut().map(|part| self.unread.read(part)).sum();
        self.consider_window_update();
        len
    }

    /// Lends `take` the first contiguous unread bytes, which are empty only if there are none, and consumes as many
    /// as it returns.
    #[inline]
    pub fn recv_with(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let len = self.unread.consume(take);
        self.consider_window_update();
        len
    }

    #[inline(always)]
    fn consider_window_update(&mut self) {
        if self.receiver.owes_update(self.unread()) && self.ending == Ending::Open {
            self.receiver.ack_now();
            self.stirred = true;
        }
    }

    /// Whether something should go out now, so that [`Self::poll`] is due. A poll always makes it false.
    #[inline]
    pub fn wants_poll(&self) -> bool {
        self.stirred
    }

    /// Changes the options. What they release goes out at the next poll.
    pub fn set_options(&mut self, options: &Options) {
        self.framing.mark(options.traffic_class & !ECN_BITS, options.hop_limit);
        self.sender.set_options(options, self.queue.len());
        self.receiver.set_options(options);
        self.timers.set_options(options);
        self.consider_window_update();
        self.stirred = true;
    }

    /// Has the next poll send any ACK that is being delayed.
    pub fn quick_ack(&mut self) {
        if self.receiver.owes_ack() {
            self.receiver.ack_now();
            self.stirred = true;
        }
    }

    /// The bytes that can be read: `FIONREAD`.
    #[inline]
    pub fn unread(&self) -> usize {
        self.unread.len()
    }

    /// The bytes that are not acknowledged, sent or not: `SIOCOUTQ`.
    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// The bytes that have not been sent: `SIOCOUTQNSD`.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.queued() - self.sender.flight
    }

    /// `POLLOUT`: as on Linux, a third of the buffer is free, or a write would fail at once.
    #[inline]
    pub fn writable(&self) -> bool {
        self.queued() + self.queued() / 2 <= self.sender.limit || self.is_dead()
    }

    /// Whether and how the connection has been ended. After [`Self::reset`] it shows a reset too.
    #[inline]
    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// Why the connection should leave the lane, if it should.
    #[inline]
    pub fn trouble(&self) -> Option<Trouble> {
        self.trouble
    }

    /// The estimates and counters.
    pub fn info(&self) -> Info {
        Info {
            round_trip: self.recovery.round_trip.smoothed(),
            round_trip_variance: self.recovery.round_trip.variance(),
            timeout: self.recovery.round_trip.timeout(self.timers.timeouts),
            congestion_window: self.recovery.window() as u32,
            mss: self.sender.mss as u16,
            snd_wnd: self.sender.window as u32,
            unacknowledged: self.sender.flight as u32,
            retransmits: self.counters.retransmits,
            segments_in: self.counters.segments_in,
            segments_out: self.counters.segments_out,
            bytes_acked: self.recovery.acknowledged() as u64,
            bytes_received: self.counters.bytes_received,
        }
    }

    #[inline]
    fn is_dead(&self) -> bool {
        matches!(self.ending, Ending::Reset { .. }) || self.trouble == Some(Trouble::TimedOut)
    }

    fn end_by_reset(&mut self) {
        if !matches!(self.ending, Ending::Reset { .. }) {
            self.ending = Ending::Reset { closed: self.ending == Ending::Closed };
        }
    }
}
