//! A TCP connection in a lane: the stack's connection, and what the socket shows of it.

use std::sync::atomic::Ordering::Relaxed;

use sidelane_flow::{Ending, Flow, Options, Path, Profile, Reason, Time};
use sidelane_sheet::Counters;
use sidelane_stack::{Checksums, Connection, Expected, Info, Segment, Trouble, Wire};

use super::Watch;
use super::stamp::{Arrivals, Stamp};
use crate::os::sys;
use crate::policy::Tally;
use crate::socket::{Direction, Socket, ready};
use crate::{crowd, process};

pub(crate) struct Tcp {
    pub(crate) flow: Flow,
    pub(super) expected: Expected,
    pub(crate) connection: Connection,
    pub(crate) path: Path,
    pub(crate) options: Options,
    /// The bytes that the kernel had received and had seen acknowledged before the promotion.
    pub(crate) earlier: (u64, u64),
    /// Whether a send has found the buffer full, so that an edge-triggered waiter is owed an event.
    pub(crate) wants_room: bool,
    pub(super) used: bool,
    /// Present once a socket that wants times of arrival has had a frame.
    pub(super) arrivals: Option<Box<Arrivals>>,
    /// The frozen socket's count of drops at the promotion.
    pub(crate) drops: u32,
    /// The retransmissions as of the last look at that count.
    retransmits: u32,
    written: u64,
    latch: u32,
    tally: Tally,
}

impl Tcp {
    pub(crate) fn new(
        flow: Flow,
        connection: Connection,
        path: Path,
        options: Options,
        latch: u32,
        checksums: Checksums,
        now: Time,
    ) -> Self {
        let tally = Tally::starting(now);
        Self {
            flow,
            expected: Expected::new(&flow, checksums),
            connection,
            path,
            options,
            earlier: (0, 0),
            wants_room: false,
            used: false,
            arrivals: None,
            drops: 0,
            retransmits: 0,
            written: 0,
            latch,
            tally,
        }
    }

    /// Returns the length of the payload if it went to `buffer`.
    #[inline(always)]
    pub(super) fn input(
        &mut self,
        socket: &Socket,
        segment: &Segment<'_>,
        buffer: Option<&mut [u8]>,
        now: Time,
        wire: &mut impl Wire,
    ) -> Option<usize> {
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
    pub(crate) fn arrival(&self, peeked: usize) -> Option<Stamp> {
        let arrivals = self.arrivals.as_ref()?;
        arrivals
            .of((self.connection.info().bytes_received + peeked as u64).saturating_sub(self.connection.unread() as u64))
    }

    /// Counts one of the application's reads or writes.
    #[inline]
    pub(crate) fn count(&mut self, direction: Direction, bytes: usize) {
        self.tally.count(direction, bytes);
        crowd::count_transfer();
        self.used = true;
        self.written += if direction == Direction::Send { bytes as u64 } else { 0 };
    }

    #[inline]
    pub(super) fn counters(&self) -> Counters {
        let Info { segments_in: packets_in, segments_out: packets_out, bytes_received: bytes_in, retransmits, .. } =
            self.connection.info();
        let (bytes_out, retransmits) = (self.written, retransmits.into());
        Counters { packets_in, packets_out, bytes_in, bytes_out, retransmits, ..Counters::default() }
    }

    /// Returns the connection's next deadline, or why it must leave the lane.
    #[inline]
    pub(super) fn settle(&mut self, socket: &Socket, now: Time, wire: &mut impl Wire) -> Result<Time, Reason> {
        let deadline = self.connection.poll(now, wire);
        self.show(socket, 0);
        match self.connection.trouble() {
            Some(Trouble::Loss) => return Err(Reason::Loss),
            Some(Trouble::TimedOut) => return Err(Reason::Closing),
            Some(Trouble::Urgent) => return Err(Reason::UrgentData),
            None => {}
        }
        let retransmits = self.connection.info().retransmits;
        if std::mem::replace(&mut self.retransmits, retransmits) != retransmits && self.is_missing_packets(socket) {
            return Err(Reason::Asymmetric);
        }
        if self.tally.is_full() && process::settings().profile == Profile::Auto {
            self.tally.judge_in_lane(now)?;
        }
        Ok(deadline)
    }

    /// Brings the socket's readiness up to date. `happened` has the events that are news even if they held before.
    #[inline(always)]
    pub(crate) fn show(&mut self, socket: &Socket, mut happened: u32) {
        let connection = &self.connection;
        let readiness = (u32::from(connection.unread() > 0) * ready::IN)
            | (u32::from(connection.writable()) * ready::OUT)
            | match connection.ending() {
                Ending::Open => 0,
                Ending::Closed => ready::IN | ready::PEER_CLOSED,
                Ending::Reset { .. } => ready::BROKEN,
            };
        if self.wants_room && readiness & ready::OUT != 0 {
            (self.wants_room, happened) = (false, happened | ready::OUT);
        }
        socket.publish(readiness, happened);
    }

    /// Whether the peer's packets are reaching the frozen socket, as they do by an interface that does not steer them.
    #[cold]
    pub(crate) fn is_missing_packets(&self, socket: &Socket) -> bool {
        // One may have been past the ingress program when the flow was steered.
        sidelane_linux::socket::drops(sys::borrow(socket.fd())).wrapping_sub(self.drops).cast_signed() >= 2
    }

    pub(super) fn has_missed(&self, watch: &Watch) -> bool {
        watch.latch(self.latch).is_some_and(|latch| latch.load(Relaxed) != 0)
    }
}
