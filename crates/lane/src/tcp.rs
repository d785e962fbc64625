//! An established TCP connection in a lane: the stack's connection, and what its socket shows of it.

use std::sync::atomic::Ordering::Acquire;

use sidelane_flow::port::Latches;
use sidelane_flow::{Counters, Ending, Flow, Options, Path, Reason, Time};
use sidelane_stack::{Checksums, Closing, Connection, Expected, Info, Segment, Trouble, Wire};

use crate::arrivals::{Arrivals, Times};
use crate::driver::{Socket, ready};
use crate::tally::{Direction, Tally};

/// An established connection. One that was *promoted* has a frozen socket to go back to. Any other is the lane's *own*.
pub struct Tcp {
    /// Its flow.
    pub flow: Flow,
    pub(crate) expected: Expected,
    /// Its state and its bytes.
    pub connection: Connection,
    /// Its way out.
    pub path: Path,
    /// The options that `connection` was last given.
    pub options: Options,
    /// Whether a send has found the buffer full, so that [`ready::OUT`] is owed as news.
    pub wants_room: bool,
    /// The frozen socket's count of drops at the promotion.
    pub drops: u32,
    /// The reads and writes, since the driver last began anew.
    pub tally: Tally,
    /// How many there were since the last settling.
    pub(crate) transfers: u32,
    /// Present once a socket that wants times of arrival has had a frame.
    pub(crate) arrivals: Option<Box<Arrivals>>,
    /// Present once nothing more may be sent. Only the lane's own connections close here.
    pub(crate) closing: Option<Closing>,
    /// Whether the socket was last shown as writable.
    shows_room: bool,
    /// The retransmissions as of the last look at the frozen socket's drops.
    retransmits: u32,
    written: u64,
    /// Present if it was promoted.
    latch: Option<u32>,
}

impl Tcp {
    /// A promoted connection. `latch` counts its packets that went to the kernel.
    pub fn new(
        flow: Flow,
        connection: Connection,
        path: Path,
        options: Options,
        latch: u32,
        checksums: Checksums,
        now: Time,
    ) -> Self {
        Self { latch: Some(latch), ..Self::own(flow, connection, path, options, checksums, now) }
    }

    pub(crate) fn own(
        flow: Flow,
        connection: Connection,
        path: Path,
        options: Options,
        checksums: Checksums,
        now: Time,
    ) -> Self {
        Self {
            flow,
            expected: Expected::new(&flow, checksums),
            connection,
            path,
            options,
            wants_room: false,
            drops: 0,
            tally: Tally::starting(now),
            transfers: 0,
            arrivals: None,
            closing: None,
            shows_room: false,
            retransmits: 0,
            written: 0,
            latch: None,
        }
    }

    /// Whether it came from the kernel.
    #[inline]
    pub fn is_promoted(&self) -> bool {
        self.latch.is_some()
    }

    /// Whether nothing more may be sent on it.
    #[inline]
    pub fn is_shut(&self) -> bool {
        self.closing.is_some()
    }

    /// Whether the peer has acknowledged our FIN.
    pub fn is_delivered(&self) -> bool {
        self.closing.as_ref().is_some_and(Closing::is_acknowledged)
    }

    /// Whether either side has reset it.
    #[inline]
    pub fn is_reset(&self) -> bool {
        matches!(self.connection.ending(), Ending::Reset { .. })
    }

    /// Whether an ACK can change nothing that the socket shows.
    #[inline(always)]
    pub(crate) fn has_shown_room(&self) -> bool {
        self.shows_room && !self.wants_room
    }

    /// Returns the length of the payload if it went to `buffer`.
    #[inline(always)]
    pub(crate) fn input(
        &mut self,
        socket: &impl Socket,
        segment: &Segment<'_>,
        buffer: Option<&mut [u8]>,
        now: Time,
        wire: &mut impl Wire,
    ) -> Option<usize> {
        if let Some(closing) = &mut self.closing {
            closing.observe(&self.connection, segment);
        }
        let before = (self.connection.unread(), self.connection.ending());
        let delivered = match buffer {
            Some(buffer) => self.connection.input_into(segment, buffer, now, wire),
            None => {
                self.connection.input(segment, now, wire);
                0
            }
        };
        if let Some(arrivals) = &mut self.arrivals {
            let received = self.connection.info().bytes_received;
            arrivals.note(received, received.saturating_sub((self.connection.unread() + delivered) as u64));
        }
        if self.connection.wants_poll() {
            self.connection.poll(now, wire);
        }
        self.show(socket, if (self.connection.unread(), self.connection.ending()) != before { ready::IN } else { 0 });
        (delivered > 0).then_some(delivered)
    }

    /// When the last byte that was read arrived, or the last of those `peeked` at beyond it.
    #[inline]
    pub fn arrival(&self, peeked: usize) -> Times {
        let count =
            || (self.connection.info().bytes_received + peeked as u64).saturating_sub(self.connection.unread() as u64);
        self.arrivals.as_ref().and_then(|arrivals| arrivals.of(count())).unwrap_or_default()
    }

    /// What `TCP_INQ` tells: the unread bytes, or one if only the end of the stream is left.
    #[inline]
    pub fn left(&self) -> u32 {
        (self.connection.unread() as u32).max((self.connection.ending() != Ending::Open).into())
    }

    /// Counts one of the application's reads or writes.
    #[inline(always)]
    pub fn count(&mut self, direction: Direction, bytes: usize) {
        self.tally.count(direction, bytes);
        self.transfers = self.transfers.wrapping_add(1);
        self.written += if direction == Direction::Send { bytes as u64 } else { 0 };
    }

    #[inline]
    pub(crate) fn counters(&self) -> Counters {
        let Info { segments_in: packets_in, segments_out: packets_out, bytes_received: bytes_in, retransmits, .. } =
            self.connection.info();
        let (bytes_out, retransmits) = (self.written, retransmits.into());
        Counters { packets_in, packets_out, bytes_in, bytes_out, retransmits, ..Counters::default() }
    }

    /// Runs its timers and sends what is due. Returns its next deadline.
    #[inline]
    pub(crate) fn poll(&mut self, socket: &impl Socket, now: Time, wire: &mut impl Wire) -> Time {
        let fin = self.closing.as_mut().map_or(Time::NEVER, |closing| closing.poll(&mut self.connection, now, wire));
        let deadline = fin.min(self.connection.poll(now, wire));
        self.show(socket, 0);
        deadline
    }

    /// Why a promoted connection must go back to the kernel, after a poll.
    #[inline]
    pub(crate) fn reason_to_leave(&mut self, socket: &impl Socket, now: Time) -> Option<Reason> {
        let retransmits = self.connection.info().retransmits;
        let has_resent = std::mem::replace(&mut self.retransmits, retransmits) != retransmits;
        match self.connection.trouble() {
            Some(Trouble::Loss) if self.connection.is_timing(now) => None,
            Some(Trouble::Loss) => Some(Reason::Loss),
            Some(Trouble::TimedOut) => Some(Reason::Closing),
            Some(Trouble::Urgent) => Some(Reason::UrgentData),
            None => (has_resent && self.is_missing_packets(socket)).then_some(Reason::Asymmetric),
        }
    }

    /// Brings the socket's readiness up to date. `happened` has the events that are news even if they held before.
    #[inline(always)]
    pub fn show(&mut self, socket: &impl Socket, mut happened: u32) {
        let connection = &self.connection;
        let readiness = (u32::from(connection.unread() > 0) * ready::IN)
            | (u32::from(connection.writable()) * ready::OUT)
            | match connection.ending() {
                Ending::Open => 0,
                Ending::Closed => ready::IN | ready::PEER_CLOSED,
                Ending::Reset { .. } => ready::BROKEN,
            };
        self.shows_room = readiness & ready::OUT != 0;
        if self.wants_room && self.shows_room {
            (self.wants_room, happened) = (false, happened | ready::OUT);
        }
        socket.publish(readiness, happened);
    }

    /// Whether the peer's packets are reaching the frozen socket, as they do by an interface that does not steer them.
    #[cold]
    pub fn is_missing_packets(&self, socket: &impl Socket) -> bool {
        // One may have been past the ingress program when the flow was steered.
        self.is_promoted() && socket.kernel_drops().wrapping_sub(self.drops).cast_signed() >= 2
    }

    /// Whether the kernel got one of its packets that the rings could not take.
    pub(crate) fn has_missed(&self, latches: &impl Latches) -> bool {
        self.latch.and_then(|latch| latches.latch(latch)).is_some_and(|latch| latch.load(Acquire) != 0)
    }

    /// Sends by `path` from now on.
    pub(crate) fn set_path(&mut self, path: Path) {
        self.path = path;
        self.connection.set_path(self.flow, &path, &self.options);
    }
}
