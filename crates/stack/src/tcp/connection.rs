//! An established connection: its calls, header prediction, and the checks of RFC 9293, RFC 5961 and RFC 7323.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use sidelane_checkpoint::Checkpoint;
use sidelane_flow::{Ending, Flow, Options, Path, Protocol, Reason, Snapshot, Time, WindowScales};

use super::buffer::Outgoing;
use super::commit::{commit, commit_long};
use super::info::{Info, Trouble};
use super::receiver::Receiver;
use super::sequence::{after, distance};
use super::timers::RETRY;
use super::transmitter::Transmitter;
use crate::checksum::copy_and_sum;
use crate::segment::{ACK, FIN, RST, SYN, Segment, TIMESTAMPS_LEN, URG};
use crate::{Sum, Wire};

/// RFC 7323, section 2.3.
const MAX_SCALE: u8 = 14;

/// An established TCP connection, between [`Connection::adopt`] and [`Connection::export`].
///
/// It never sends a FIN: closing is left to the next owner, or to a [`crate::Closing`].
pub struct Connection {
    pub(super) transmitter: Transmitter,
    pub(super) receiver: Receiver,
    /// Whether something may be ready to go out that was not at the last poll.
    stirred: bool,
    /// `Some` once we have reset the connection, and true until the RST is on the wire.
    reset_owed: Option<bool>,
    segments_in: u64,
    data_segments_in: u64,
    /// The counts of segments with data, in and out, as of the last poll, and when a poll last found each grown.
    last_data: [(u64, Time); 2],
    /// The peer's MSS as it was announced, for the next owner.
    announced_mss: u16,
    /// Whether the short ways may be taken.
    #[cfg(test)]
    pub(super) has_short_cuts: bool,
}

impl Connection {
    /// Continues the connection that `snapshot` describes. An ACK is owed at the first poll.
    ///
    /// Fails with [`Reason::Closing`] if the peer has ended it, [`Reason::NoMemory`] if its buffers cannot be had,
    /// and [`Reason::Fault`] if its window scales or segment size are impossible.
    pub fn adopt(flow: Flow, path: &Path, snapshot: &Snapshot, options: &Options, now: Time) -> Result<Self, Reason> {
        Self::adopt_in(Checkpoint::private(), flow, path, snapshot, options, now)
    }

    /// As [`Self::adopt`]. From the return until it is dropped, `checkpoint` holds a snapshot at every instant.
    pub fn adopt_in(
        checkpoint: Checkpoint,
        flow: Flow,
        path: &Path,
        snapshot: &Snapshot,
        options: &Options,
        now: Time,
    ) -> Result<Self, Reason> {
        if snapshot.ending != Ending::Open {
            return Err(Reason::Closing);
        }
        let WindowScales { send, receive } = snapshot.scales;
        if flow.protocol() != Protocol::Tcp || send.max(receive) > MAX_SCALE {
            return Err(Reason::Fault);
        }
        let options_len = if snapshot.timestamp.is_some() { TIMESTAMPS_LEN } else { 0 };
        let peer_mss = usize::from(snapshot.mss.min(path.mtu)).saturating_sub(options_len);
        let mut connection = Self {
            transmitter: Transmitter::new(checkpoint.clone(), flow, path, snapshot, options, peer_mss, now)?,
            receiver: Receiver::new(checkpoint, snapshot, peer_mss, now).ok_or(Reason::NoMemory)?,
            stirred: true,
            reset_owed: None,
            segments_in: 0,
            data_segments_in: 0,
            last_data: [(0, Time(0)); 2],
            announced_mss: snapshot.mss,
            #[cfg(test)]
            has_short_cuts: true,
        };
        connection.set_options(options);
        connection.begin_checkpoint();
        Ok(connection)
    }

    /// The record is an earlier connection's until its serial is stored. The queues and the options are in it by now.
    fn begin_checkpoint(&mut self) {
        self.receiver.end(Ending::Open);
        self.transmitter.commit_window();
        let next = self.transmitter.header(self.transmitter.sender.next(), &self.receiver).seq;
        let checkpoint = &self.transmitter.queue.checkpoint;
        commit(&checkpoint.sent, next);
        commit_long(&checkpoint.serial, checkpoint.serial());
    }

    /// Sends any ACK that is owed, and gives the connection up. Data that is held beyond a gap is dropped.
    ///
    /// Nothing but dropping it may follow. That should wait until the next owner has the snapshot, since the checkpoint
    /// goes with it.
    pub fn export(&mut self, now: Time, wire: &mut impl Wire) -> Snapshot {
        self.transmitter.set_time(now);
        if self.receiver.owes_ack() && !self.is_dead() {
            self.receiver.reassembly.clear();
            self.transmitter.send_ack(&mut self.receiver, wire);
        }
        let Self { transmitter, receiver, announced_mss, .. } = &*self;
        let Transmitter { sender, queue, recovery, .. } = transmitter;
        let closed = matches!(receiver.ending, Ending::Closed | Ending::Reset { closed: true });
        Snapshot {
            snd_una: sender.oldest,
            snd_wnd: sender.window as u32,
            unacknowledged: queue.pieces(0, sender.flight).concat(),
            unsent: queue.pieces(sender.flight, self.unsent()).concat(),
            rcv_nxt: receiver.next.wrapping_sub(closed.into()),
            rcv_wnd: receiver.promised as u32,
            unread: receiver.unread.pieces(0, self.unread()).concat(),
            mss: *announced_mss,
            scales: WindowScales { send: sender.scale, receive: receiver.scale },
            sack: transmitter.sack,
            timestamp: transmitter.clock.stamp(transmitter.now).map(|stamps| stamps.value),
            round_trip: recovery.round_trip.smoothed(),
            congestion_window: recovery.window() as u32,
            silence: now.since(transmitter.timers.heard),
            ending: receiver.ending,
        }
    }

    /// Takes a segment of this flow. Only an ACK that cannot wait goes out before the next poll.
    #[inline(always)]
    pub fn input(&mut self, segment: &Segment<'_>, now: Time, wire: &mut impl Wire) {
        self.on_arrival(segment, now);
        let Some(acked) = self.predict(segment) else { return self.input_unusual(*segment, wire) };
        self.take_header(segment, acked as isize);
        if !segment.payload.is_empty() {
            self.receiver.push(segment.payload, self.transmitter.now);
            self.stirred |= self.receiver.owes_ack_now();
        }
    }

    /// [`Self::input_at_once`], which gives the payload's length, or else [`Self::input`], which gives zero.
    #[inline]
    pub fn input_into(&mut self, segment: &Segment<'_>, buffer: &mut [u8], now: Time, wire: &mut impl Wire) -> usize {
        if self.input_at_once(segment, buffer, now, wire) {
            return segment.payload.len();
        }
        self.input(segment, now, wire);
        0
    }

    /// Takes a segment if nothing is unread and it is plain, in order, and has a payload that fits `buffer`. The
    /// payload goes straight there. Otherwise returns false, and the segment is for [`Self::input`].
    #[inline(always)]
    pub fn input_at_once(&mut self, segment: &Segment<'_>, buffer: &mut [u8], now: Time, wire: &mut impl Wire) -> bool {
        let len = segment.payload.len();
        if len > buffer.len() || !self.input_lent(segment, now) {
            return false;
        }
        buffer[..len].copy_from_slice(segment.payload);
        // The caller need not poll after this, so what cannot wait goes out here.
        if self.stirred {
            self.flush_early(wire);
        }
        true
    }

    /// Takes a segment if nothing is unread and it is plain, in order and has a payload. That counts as read: the
    /// caller takes it from the frame, and a poll must follow. Otherwise returns false, and the segment is for
    /// [`Self::input`].
    #[inline(always)]
    pub fn input_lent(&mut self, segment: &Segment<'_>, now: Time) -> bool {
        self.transmitter.set_time(now);
        if !segment.payload.is_empty()
            && self.unread() == 0
            && let Some(acked) = self.predict(segment)
        {
            self.on_arrival(segment, now);
            self.take_header(segment, acked as isize);
            self.receiver.unread.advance(segment.payload.len());
            self.receiver.advance(segment.payload.len(), self.transmitter.now);
            self.stirred |= self.receiver.owes_ack_now();
            self.stirred |= self.receiver.consider_update();
            return true;
        }
        false
    }

    /// Copies unread bytes into `parts`, and consumes them unless `peek`. Returns how many.
    #[inline]
    pub fn recv(&mut self, parts: &mut [IoSliceMut<'_>], peek: bool) -> usize {
        if peek {
            return parts.iter_mut().fold(0, |done, part| done + self.receiver.unread.peek(done, part));
        }
        let len = parts.iter_mut().map(|part| self.receiver.unread.read(part)).sum();
        self.stirred |= self.receiver.consider_update();
        len
    }

    /// Lends `take` the first contiguous unread bytes, which are empty only if there are none, and consumes as many
    /// as it returns.
    #[inline]
    pub fn recv_with(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let len = self.receiver.unread.consume(take);
        self.stirred |= self.receiver.consider_update();
        len
    }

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
        if self.is_dead() {
            return 0;
        }
        self.transmitter.set_time(now);
        self.transmitter.send(parts, more, &mut self.receiver, wire)
    }

    /// Sends `len` bytes that `fill` writes straight into a frame, if they can leave now as one segment. Otherwise
    /// returns false, without calling `fill`. A poll must follow.
    #[inline]
    pub fn send_in_place(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> Sum, wire: &mut impl Wire) -> bool {
        let in_earnest = !wire.is_rehearsal();
        let Some(header) = self.header_if_clear(len) else { return false };
        let fill_and_keep = |payload: &mut [u8], queue: &mut Outgoing| {
            let Sum(sum) = fill(payload);
            queue.push(&payload[..if in_earnest { len } else { 0 }]);
            sum.into()
        };
        let sent = self.transmitter.send_clear(&header, len, fill_and_keep, wire);
        if in_earnest && self.transmitter.after_transmit(sent, header.window, &mut self.receiver) {
            self.transmitter.after_new(len);
        }
        sent
    }

    /// As [`Self::send`] without `more`, if all of `bytes` can leave now as one segment. Otherwise returns false. A wire
    /// that sends at once waits for them to be queued, and for no other bookkeeping.
    #[inline(always)]
    pub fn send_at_once(&mut self, bytes: &[u8], now: Time, wire: &mut impl Wire) -> bool {
        let in_earnest = !wire.is_rehearsal();
        self.transmitter.set_time(now);
        self.transmitter.sender.more &= !in_earnest;
        let Some(header) = self.header_if_clear(bytes.len()) else { return false };
        let sent = self.transmitter.send_clear(
            &header,
            bytes.len(),
            #[inline(always)]
            |payload, queue| {
                queue.push(if in_earnest { bytes } else { &[] });
                copy_and_sum(bytes, payload)
            },
            wire,
        );
        if in_earnest && self.transmitter.after_transmit(sent, header.window, &mut self.receiver) {
            self.transmitter.after_new(bytes.len());
        }
        sent
    }

    /// Has the next poll send what only Nagle's algorithm holds back.
    pub fn hurry(&mut self) {
        let (queued, sender) = (self.queued(), &mut self.transmitter.sender);
        (!sender.is_corked(queued)).then(|| sender.push(queued));
    }

    /// Sends an RST. Unread bytes stay readable. For as long as the connection is kept, it answers the peer with more.
    pub fn reset(&mut self, wire: &mut impl Wire) {
        self.transmitter.queue.checkpoint.lose();
        self.end_by_reset();
        // The peer takes only the number that it expects: the first if all in flight arrives, the second if none does.
        let sent = self.transmitter.send_reset(self.transmitter.sender.next(), &self.receiver, wire)
            && (self.transmitter.sender.flight == 0
                || self.transmitter.send_reset(self.transmitter.sender.oldest, &self.receiver, wire));
        self.reset_owed = Some(!sent);
        self.stirred |= !sent;
    }

    /// Runs the timers and sends all that is due. Returns when to poll again at the latest, which is after `now`.
    pub fn poll(&mut self, now: Time, wire: &mut impl Wire) -> Time {
        self.transmitter.set_time(now);
        if !self.is_dead() && self.transmitter.deadline() <= self.transmitter.now {
            self.transmitter.expire(&mut self.receiver);
        }
        let deadline = if self.is_dead() {
            if self.reset_owed == Some(true) {
                self.reset(wire);
            }
            if self.reset_owed == Some(true) { self.transmitter.now + RETRY } else { Time::NEVER }
        } else {
            self.transmitter.poll(&mut self.receiver, wire)
        };
        for (last, count) in self.last_data.iter_mut().zip([self.data_segments_in, self.transmitter.fresh_segments]) {
            if last.0 != count {
                *last = (count, self.transmitter.now);
            }
        }
        self.stirred = false;
        deadline
    }

    /// Whether something should go out now, so that [`Self::poll`] is due. A poll always makes it false.
    #[inline]
    pub fn wants_poll(&self) -> bool {
        self.stirred
    }

    /// Whether the next poll must be on time. For a probe, or an ACK that an answer may carry, Linux would wait much longer.
    #[inline]
    pub fn is_pressing(&self) -> bool {
        self.transmitter.is_pressing(&self.receiver)
    }

    /// Changes the options. What they release goes out at the next poll.
    pub fn set_options(&mut self, options: &Options) {
        self.transmitter.set_options(options);
        self.receiver.set_options(options);
        self.receiver.consider_update();
        self.stirred = true;
    }

    /// Sends by another path from now on. Segments shrink to fit it, and never grow again.
    pub fn set_path(&mut self, flow: Flow, path: &Path, options: &Options) {
        self.transmitter.set_path(flow, path);
        self.set_options(options);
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
        self.receiver.unread.len()
    }

    /// The bytes that are not acknowledged, sent or not: `SIOCOUTQ`.
    #[inline]
    pub fn queued(&self) -> usize {
        self.transmitter.queue.len()
    }

    /// The bytes that have not been sent: `SIOCOUTQNSD`.
    #[inline]
    pub fn unsent(&self) -> usize {
        self.transmitter.unsent()
    }

    /// `POLLOUT`: as on Linux, a third of the buffer is free and half of `TCP_NOTSENT_LOWAT`, or a write would fail at once.
    #[inline]
    pub fn writable(&self) -> bool {
        let sender = &self.transmitter.sender;
        (self.queued() + self.queued() / 2 <= sender.limit && 2 * self.unsent() < sender.unsent_limit) || self.is_dead()
    }

    /// Whether its user timeout or its keep-alive would come markedly late after an export.
    pub fn is_timing(&self, now: Time) -> bool {
        self.transmitter.timers.is_under_way(now) && !self.is_dead()
    }

    /// How long it has waited for an ACK or a window, if it does. The user timeout counts that.
    pub fn waited(&self, now: Time) -> Option<Duration> {
        self.transmitter.timers.waited(now)
    }

    /// How many bytes [`Self::send`] would take.
    #[inline]
    pub fn room(&self) -> usize {
        if self.is_dead() { 0 } else { self.transmitter.room() }
    }

    /// Whether `sequence`, as an ICMP error quotes it, is of a byte in flight (RFC 5927, section 4.1).
    pub fn has_sent(&self, sequence: u32) -> bool {
        (0..self.transmitter.sender.flight as isize).contains(&distance(self.transmitter.sender.oldest, sequence))
    }

    /// Whether and how the connection has been ended. After [`Self::reset`] it shows a reset too.
    #[inline]
    pub fn ending(&self) -> Ending {
        self.receiver.ending
    }

    /// Why the connection should leave the lane, if it should.
    #[inline]
    pub fn trouble(&self) -> Option<Trouble> {
        self.transmitter.trouble
    }

    /// The estimates and counters.
    #[inline]
    pub fn info(&self) -> Info {
        let Transmitter { sender, recovery, timers, .. } = &self.transmitter;
        Info {
            round_trip: recovery.round_trip.smoothed(),
            round_trip_variance: recovery.round_trip.variance(),
            timeout: recovery.round_trip.timeout(timers.timeouts),
            congestion_window: recovery.window() as u32,
            mss: sender.mss as u16,
            snd_wnd: sender.window as u32,
            unacknowledged: sender.flight as u32,
            retransmits: self.transmitter.retransmits,
            segments_in: self.segments_in,
            segments_out: self.transmitter.segments,
            bytes_acked: recovery.acknowledged() as u64,
            bytes_received: self.receiver.received,
            bytes_resent: self.transmitter.bytes_resent,
            data_segments_in: self.data_segments_in,
            data_segments_out: self.transmitter.fresh_segments + u64::from(self.transmitter.retransmits),
            timeouts: timers.timeouts,
            keep_alives: timers.keep_alives,
            last_data_in: self.last_data[0].1,
            last_data_out: self.last_data[1].1,
            last_heard: timers.heard,
        }
    }

    #[inline]
    pub(super) fn is_dead(&self) -> bool {
        matches!(self.receiver.ending, Ending::Reset { .. }) || self.transmitter.trouble == Some(Trouble::TimedOut)
    }

    fn end_by_reset(&mut self) {
        if !matches!(self.receiver.ending, Ending::Reset { .. }) {
            self.receiver.end(Ending::Reset { closed: self.receiver.ending == Ending::Closed });
        }
    }

    #[inline(always)]
    fn header_if_clear(&mut self, len: usize) -> Option<Segment<'static>> {
        #[cfg(test)]
        if !self.has_short_cuts {
            return None;
        }
        if self.is_dead() { None } else { self.transmitter.header_if_clear(len, &self.receiver) }
    }

    /// Sends what is due outside a poll. A poll is still wanted if there is a timer to arm or the wire was full.
    #[cold]
    fn flush_early(&mut self, wire: &mut impl Wire) {
        self.transmitter.flush(&mut self.receiver, wire);
        self.stirred = self.transmitter.blocked || self.queued() > 0;
    }

    #[inline(always)]
    fn on_arrival(&mut self, segment: &Segment<'_>, now: Time) {
        self.transmitter.set_time(now);
        self.segments_in += 1;
        self.data_segments_in += u64::from(!segment.payload.is_empty());
    }

    /// If the segment is the one expected and passes every check, how many bytes it acknowledges.
    #[inline(always)]
    fn predict(&self, segment: &Segment<'_>) -> Option<usize> {
        let acked = segment.ack.wrapping_sub(self.transmitter.sender.oldest) as usize;
        let expected = segment.flags & (FIN | SYN | RST | ACK | URG) == ACK
            && self.receiver.expects(segment)
            && acked <= self.transmitter.sender.flight
            && self.transmitter.trouble.is_none()
            && !self.transmitter.clock.rejects(segment, self.transmitter.now);
        #[cfg(test)]
        let expected = expected && self.has_short_cuts;
        expected.then_some(acked)
    }

    /// It takes the segment by value, so that the usual path can keep its own in registers.
    #[cold]
    fn input_unusual(&mut self, segment: Segment<'_>, wire: &mut impl Wire) {
        let segment = &segment;
        if self.is_dead() {
            // The peer's answer to an RST that it did not take names the number that it expects.
            if self.reset_owed.is_some() && segment.flags & (RST | ACK) == ACK {
                self.transmitter.send_reset(segment.ack, &self.receiver, wire);
            }
            return;
        }
        let offset = distance(self.receiver.next, segment.seq);
        if segment.flags & RST != 0 {
            return self.input_reset(segment, offset, wire);
        }
        if segment.flags & (SYN | ACK) == 0 {
            return;
        }
        let in_reach = (-(self.receiver.capacity as isize)..=self.receiver.promised as isize).contains(&offset);
        let valid =
            in_reach && segment.flags & SYN == 0 && !self.transmitter.clock.rejects(segment, self.transmitter.now);
        let Some(acked) = self.transmitter.sender.judge(segment.ack).filter(|_| valid) else {
            return self.challenge(wire);
        };

        let len = segment.payload.len() + usize::from(segment.flags & FIN != 0);
        if offset < 0 && offset + len as isize <= 0 {
            return self.input_stale(segment, acked, len, wire);
        }
        if segment.is_urgent() {
            self.transmitter.trouble = Some(Trouble::Urgent);
            return;
        }
        self.take_header(segment, acked);
        if len > 0 && self.receiver.ending != Ending::Open {
            self.challenge(wire);
        } else if len > 0 && self.receiver.take(segment, offset, self.transmitter.now) {
            self.ack_at_once(wire);
        }
        self.stirred |= self.receiver.owes_ack_now();
    }

    /// RFC 5961, section 3.2: only the exact sequence number resets. Like Linux, we take that of the peer's FIN too.
    fn input_reset(&mut self, segment: &Segment<'_>, offset: isize, wire: &mut impl Wire) {
        if offset == 0 || (offset == -1 && self.receiver.ending == Ending::Closed) {
            self.end_by_reset();
        } else if distance(self.receiver.acknowledged, segment.seq) >= 0 && offset <= self.receiver.promised as isize {
            self.challenge(wire);
        }
    }

    /// A segment that lies wholly before the window: a retransmission, a probe or a replay.
    fn input_stale(&mut self, segment: &Segment<'_>, acked: isize, len: usize, wire: &mut impl Wire) {
        // After a hand-over both ends may be behind on what they have sent. Ignoring each other's ACKs would deadlock.
        if acked > 0 {
            self.stirred |= self.transmitter.on_ack(segment, acked as usize);
        }
        self.transmitter.timers.on_heard(self.transmitter.now);
        if len == 0 {
            return self.challenge(wire);
        }
        self.receiver.reassembly.duplicate = Some((segment.seq, after(segment.seq, len)));
        self.ack_at_once(wire);
    }

    /// Answers a segment that is not acceptable.
    fn challenge(&mut self, wire: &mut impl Wire) {
        if self.transmitter.timers.may_challenge(&self.transmitter.recovery.round_trip, self.transmitter.now) {
            self.ack_at_once(wire);
        }
    }

    fn ack_at_once(&mut self, wire: &mut impl Wire) {
        self.receiver.ack_now();
        self.transmitter.send_ack(&mut self.receiver, wire);
        self.stirred |= self.receiver.owes_ack_now();
    }

    /// Takes all but the data of an acceptable segment. An old ACK is ignored, and does not cost the segment its data.
    #[inline(always)]
    fn take_header(&mut self, segment: &Segment<'_>, acked: isize) {
        self.transmitter.timers.on_heard(self.transmitter.now);
        if distance(self.receiver.acknowledged, segment.seq) <= 0 {
            self.transmitter.clock.record(segment, self.transmitter.now);
        }
        if acked >= 0 {
            self.stirred |= self.transmitter.on_ack(segment, acked as usize);
        }
    }
}
