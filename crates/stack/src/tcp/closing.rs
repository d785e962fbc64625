//! Our FIN and TIME-WAIT (RFC 9293, section 3.6), for connections that the kernel never sees.
//!
//! The FIN waits until every byte is acknowledged. The connection then counts it as acknowledged too, so that its
//! data path knows nothing of closing, and [`Closing`] alone waits for the ACK.

use std::time::Duration;

use sidelane_flow::{Ending, Time};

use super::connection::Connection;
use super::sequence::{after, distance};
use super::timestamps::Clock;
use crate::Wire;
use crate::framing::Framing;
use crate::segment::{ACK, FIN, RST, Segment};

/// Linux's length of TIME-WAIT, and its patience with a closed connection.
pub const TIME_WAIT: Duration = Duration::from_secs(60);
/// The longest wait before the FIN is sent again.
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// The least time between two answers in TIME-WAIT, which must not sustain a loop of ACKs.
const ANSWER_EVERY: Duration = Duration::from_millis(10);

/// The ending of our side of a connection.
#[derive(Debug, Default)]
pub struct Closing {
    /// How many FINs have been sent.
    attempts: u32,
    due: Time,
    /// Whether ours came before the peer's, so that TIME-WAIT falls to us.
    is_first: bool,
    is_acknowledged: bool,
}

impl Closing {
    /// Looks at a segment that is about to be input.
    pub fn observe(&mut self, connection: &Connection, segment: &Segment<'_>) {
        let offset = distance(connection.receiver.next, segment.seq);
        self.is_acknowledged |= self.attempts > 0
            && segment.flags & (ACK | RST) == ACK
            && segment.ack == connection.transmitter.sender.oldest
            && offset.unsigned_abs() <= connection.receiver.capacity;
    }

    /// Sends the FIN when it is due. Call it before each poll of the connection, on which nothing more may be sent.
    /// Returns when to call again.
    pub fn poll(&mut self, connection: &mut Connection, now: Time, wire: &mut impl Wire) -> Time {
        if self.is_acknowledged || connection.queued() > 0 || connection.is_dead() {
            return Time::NEVER;
        }
        if self.attempts == 0 {
            connection.transmitter.sender.oldest = after(connection.transmitter.sender.oldest, 1);
            self.is_first = connection.ending() == Ending::Open;
        }
        if self.due <= now {
            let Connection { transmitter, receiver, .. } = connection;
            transmitter.set_time(now);
            let fin =
                Segment { flags: FIN | ACK, ..transmitter.header(transmitter.sender.oldest.wrapping_sub(1), receiver) };
            let sent = fin.transmit(&mut transmitter.framing, wire);
            transmitter.after_transmit(sent, fin.window, receiver);
            self.due = now + transmitter.recovery.round_trip.timeout(self.attempts.min(16)).min(MAX_PAUSE);
            self.attempts = self.attempts.saturating_add(1);
        }
        self.due
    }

    /// Whether the peer has all that we sent, and the FIN.
    pub fn is_acknowledged(&self) -> bool {
        self.is_acknowledged
    }

    /// What must stay behind of a connection that both sides have ended.
    pub fn time_wait(&self, connection: &Connection) -> Option<TimeWait> {
        (self.is_first && connection.ending() == Ending::Closed).then(|| TimeWait {
            framing: connection.transmitter.framing.clone(),
            clock: connection.transmitter.clock.clone(),
            seq: connection.transmitter.sender.oldest,
            ack: connection.receiver.next,
            answer_at: Time(0),
        })
    }
}

/// The remains of a connection that we closed first. Keep them for [`TIME_WAIT`].
pub struct TimeWait {
    framing: Framing,
    clock: Clock,
    seq: u32,
    ack: u32,
    answer_at: Time,
}

impl TimeWait {
    /// Answers a segment. Returns true instead if it is a SYN that may reopen the flow (RFC 6191), or the reset by
    /// which a peer that has forgotten the flow makes way for its next SYN.
    pub fn input(&mut self, segment: &Segment<'_>, now: Time, wire: &mut impl Wire) -> bool {
        if segment.flags & RST != 0 {
            return segment.seq == self.ack;
        }
        let echo = self.clock.stamp(now).map(|stamps| stamps.echo);
        let is_newer = segment.timestamps.zip(echo).is_some_and(|(theirs, last)| distance(last, theirs.value) > 0);
        if segment.is_opening() && (is_newer || distance(self.ack, segment.seq) > 0) {
            return true;
        }
        if (segment.flags != ACK || !segment.payload.is_empty()) && self.answer_at <= now {
            self.answer_at = now + ANSWER_EVERY;
            let timestamps = self.clock.stamp(now);
            let ack = Segment { seq: self.seq, ack: self.ack, flags: ACK, timestamps, ..Segment::default() };
            ack.transmit(&mut self.framing, wire);
        }
        false
    }
}
