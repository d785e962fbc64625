//! The lane: frames go to their flows, and the rest of the work is put off.
//!
//! *Driving* hands frames to their flows and does no more. *Settling* does the rest. A driver settles after a frame has
//! gone out or when there is nothing to read, where that delays no message.

use std::io::IoSlice;
use std::time::Duration;

use sidelane_flow::note::Note;
use sidelane_flow::port::{Frame, Latches, Peek, Source};
use sidelane_flow::{Flow, Protocol, Reason, Time};
use sidelane_stack::{Body, Checksums, Packet, Segment, alleged_flow, framed, parse};

use crate::arrivals::Times;
use crate::driver::{Port, Socket};
use crate::endpoint::{Endpoint, Notice, Ports};
use crate::queue::Marks;
use crate::slot::{Kind, Slot};
use crate::strays::Strays;
use crate::table::{Handle, SlotKey, Table};
use crate::tally::Direction;

/// The most frames in one drive, so that a flood cannot hold the caller.
pub const BUDGET: usize = 128;
/// Most kernels tick at least this often. For a shorter sleep they set the CPU's timer twice, and each time a virtual
/// machine pays microseconds.
const TICK: Duration = Duration::from_millis(4);

/// The buffer of a caller that waits to read, for a frame's payload to go straight to.
pub struct Sink<'a> {
    /// The socket that it reads.
    pub key: SlotKey,
    /// Where the payload goes, if it fits.
    pub buffer: &'a mut [u8],
}

/// A payload that is still in its frame, and counts as read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lent<'a> {
    /// The next bytes of a connection.
    Bytes(Handle, &'a [u8]),
    /// A datagram of a flow.
    Datagram(Flow, &'a [u8]),
}

/// The flows of some [`Socket`]s over one [`Port`].
pub struct Lane<S, P, L> {
    /// The sockets.
    pub slots: Table<S>,
    /// The way out.
    pub wire: P,
    /// What the ingress program says about packets that went to the kernel.
    pub watch: L,
    /// The latest time that it was given. It must not go back.
    pub now: Time,
    /// What to expect of the frames' checksums.
    pub checksums: Checksums,
    /// When the oldest work that is still put off was put off.
    unsettled_since: Time,
    /// The latest deadline that must be kept to the microsecond.
    pressing_until: Time,
    ports: Ports<S>,
    missed: u32,
    strays: Strays,
    evicted: Vec<SlotKey>,
    has_requests: bool,
}

impl<S: Socket, P: Port, L: Latches> Lane<S, P, L> {
    /// An empty lane.
    pub fn new(wire: P, watch: L, checksums: Checksums, now: Time) -> Self {
        Self {
            slots: Table::new(),
            wire,
            missed: watch.missed(),
            watch,
            now,
            checksums,
            unsettled_since: Time::NEVER,
            pressing_until: Time(0),
            ports: Ports::new(),
            strays: Strays::default(),
            evicted: Vec::new(),
            has_requests: false,
        }
    }

    /// Adds a promoted socket, whose flows must then be [routed](Self::route), or a [UDP port](crate::Udp::on_port).
    pub fn insert(&mut self, socket: S, kind: Kind, now: Time) -> SlotKey {
        self.unsettle();
        self.slots.insert(socket, kind, now)
    }

    /// Takes out what was [inserted](Self::insert). Frames that come for it later are strays.
    pub fn remove(&mut self, key: SlotKey) -> Slot<S> {
        self.slots.remove(key)
    }

    /// Has the flow's frames go to `key`, beginning with those that came early.
    pub fn route(&mut self, flow: Flow, key: SlotKey, now: Time) {
        self.advance(now);
        self.slots.route(flow, key);
        for (_, packet) in self.strays.take(|stray| *stray == flow) {
            // It was checked when it came.
            self.input(Frame { bytes: &framed(Default::default(), &packet), is_verified: true }, None);
        }
    }

    /// Has the UDP socket at `key` get the groups' frames that are noted with `latch`, which is its own.
    pub fn subscribe(&mut self, key: SlotKey, latch: u32) {
        self.slots[key].kind.udp().join(latch);
        self.slots.members.insert(latch, key);
    }

    /// Ends that, once no such frame is left to come.
    pub fn unsubscribe(&mut self, key: SlotKey) {
        self.slots[key].kind.udp().leave(&self.watch).inspect(|latch| _ = self.slots.members.remove(latch));
    }

    /// Makes strays of the flow's frames.
    pub fn unroute(&mut self, flow: &Flow) {
        self.slots.unroute(flow);
    }

    /// The slot that a flow's frames go to.
    pub fn find(&self, flow: &Flow) -> Option<SlotKey> {
        self.slots.find(flow)
    }

    /// Opens and closes connections that the kernel never sees. A settling must follow.
    #[inline]
    pub fn endpoint(&mut self) -> Endpoint<'_, S, P> {
        self.unsettle();
        let Self { ports, slots, wire, .. } = self;
        Endpoint { ports, slots, wire, checksums: self.checksums, now: self.now }
    }

    /// Notes the time.
    #[inline(always)]
    pub fn advance(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    /// Notes that a slot has work for the next settling.
    #[inline(always)]
    pub fn touch(&mut self, key: SlotKey) {
        self.slots.touch(key);
        self.unsettle();
    }

    /// Notes that a settling is owed.
    #[inline(always)]
    pub fn unsettle(&mut self) {
        self.unsettled_since = self.unsettled_since.min(self.now);
    }

    /// Since when a settling is owed, or [`Time::NEVER`].
    #[inline(always)]
    pub fn unsettled_since(&self) -> Time {
        self.unsettled_since
    }

    /// When the next timer needs a settling.
    #[inline]
    pub fn next_timer(&self) -> Time {
        self.slots.timers.next()
    }

    /// When a sleep that begins now must end, for the timers of promoted connections.
    pub fn alarm(&self) -> Time {
        if self.now < self.pressing_until { self.next_timer() } else { self.next_timer().max(self.now + TICK) }
    }

    /// Asks the driver to hand a promoted socket back. The first reason stands.
    #[cold]
    pub fn evict(&mut self, key: SlotKey, reason: Reason) {
        let slot = &mut self.slots[key];
        if slot.eviction.is_none() && slot.is_promoted() {
            slot.eviction = Some(reason);
            self.evicted.push(key);
            self.has_requests = true;
        }
    }

    /// Whether there are new evictions or strays since the last call.
    #[inline(always)]
    pub fn take_has_requests(&mut self) -> bool {
        self.has_requests && std::mem::take(&mut self.has_requests)
    }

    /// The sockets that must be handed back, each once.
    pub fn take_evicted(&mut self) -> Vec<(SlotKey, Reason)> {
        let mut keys = std::mem::take(&mut self.evicted);
        // A key may have been used again.
        keys.sort_unstable();
        keys.dedup();
        keys.into_iter().filter_map(|key| Some((key, self.slots.get(key)?.eviction?))).collect()
    }

    /// The IP packets for the kernel, of the flows that are no longer here.
    pub fn take_strays<T: From<Vec<u8>>>(&mut self) -> Vec<(Flow, T)> {
        let strays = self.strays.take(|flow| !self.slots.is_routed(flow));
        strays.into_iter().map(|(flow, packet)| (flow, packet.into())).collect()
    }

    /// The next piece of news about the lane's own connections.
    #[inline]
    pub fn next_notice(&mut self) -> Option<Notice<S>> {
        self.ports.notices.pop_front()
    }

    /// Hands the frames that have come to their flows. It stops at one whose payload went to `sink`, and then
    /// returns its length and its flow.
    #[inline]
    pub fn drive(&mut self, rx: &mut impl Source, now: Time, mut sink: Option<Sink<'_>>) -> Option<(usize, Flow)> {
        self.advance(now);
        for _ in 0..BUDGET {
            if !rx.has_frame() {
                break;
            }
            self.unsettle();
            if sink.is_none() && self.input_expected(rx) {
                continue;
            }
            if let Some(delivered) = self.input_next(rx, sink.as_mut()) {
                return Some(delivered);
            }
        }
        None
    }

    /// Takes in the next frame if it is a plain one of the flow that had the last.
    #[inline(always)]
    fn input_expected(&mut self, rx: &mut impl Source) -> bool {
        let Some((flow, key)) = self.slots.last_flow else { return false };
        let slot = &mut self.slots[key];
        let is_plain = !slot.wants_marks && slot.eviction.is_none();
        let Some(next) = rx.peek(1, || false).filter(|_| is_plain) else { return false };
        let frame = next.frame();
        match &mut slot.kind {
            Kind::Tcp(tcp) => {
                let segment = tcp.expected.segment(frame.bytes, frame.is_verified);
                let Some(segment) = segment.filter(|segment| !segment.is_urgent()) else { return false };
                self.wire.capture_received(frame.bytes);
                tcp.input(&slot.socket, &segment, None, self.now, &mut self.wire);
            }
            Kind::Udp(udp) => {
                let Some(payload) = udp.recognise(&flow, frame) else { return false };
                self.wire.capture_received(frame.bytes);
                udp.input(&slot.socket, &self.watch, &flow, payload, None, self.now);
            }
            Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => return false,
        }
        next.take();
        self.slots.touch(key);
        true
    }

    #[inline(never)]
    fn input_next(&mut self, rx: &mut impl Source, sink: Option<&mut Sink<'_>>) -> Option<(usize, Flow)> {
        let frame = rx.receive()?;
        self.wire.capture_received(frame.bytes);
        self.input(frame, sink)
    }

    /// Takes in any frame: the general path. Returns the length and the flow of a payload that went to `sink`.
    #[inline(never)]
    pub fn input(&mut self, frame: Frame<'_>, sink: Option<&mut Sink<'_>>) -> Option<(usize, Flow)> {
        self.unsettle();
        let note = Note::of(frame.bytes);
        let Ok(packet) = self.parse(frame) else {
            self.count_bad_frame(alleged_flow(frame.bytes), note);
            return None;
        };
        let copy = note.filter(|_| packet.flow.local().ip().is_multicast());
        let key =
            if let Some(note) = copy { Some(self.slots.member(note.latch)?) } else { self.slots.follow(&packet.flow) };
        let Some(key) = key else {
            self.input_unusual(None, &packet, frame.bytes);
            return None;
        };
        self.slots.touch(key);
        let slot = &mut self.slots[key];
        let buffer = sink.filter(|sink| sink.key == key).map(|sink| &mut *sink.buffer);
        if slot.wants_marks {
            let times =
                Times { software: self.wire.arrival(frame.bytes), hardware: note.and_then(|note| note.hardware_time) };
            slot.note_arrival(Marks { times, traffic_class: packet.traffic_class(), ..Marks::default() });
        }
        let delivered = match (&mut slot.kind, &packet.body) {
            (Kind::Tcp(tcp), Body::Tcp(segment))
                if !segment.is_urgent() && slot.eviction != Some(Reason::UrgentData) =>
            {
                tcp.input(&slot.socket, segment, buffer, self.now, &mut self.wire)
            }
            (Kind::Udp(udp), Body::Udp(payload)) => {
                udp.expect(&packet.flow, copy, self.checksums);
                udp.input(&slot.socket, &self.watch, &packet.flow, payload, buffer, self.now)
            }
            _ => {
                self.input_unusual(Some(key), &packet, frame.bytes);
                None
            }
        };
        delivered.map(|len| (len, packet.flow))
    }

    #[inline(always)]
    fn parse<'a>(&self, frame: Frame<'a>) -> Result<Packet<'a>, sidelane_stack::Malformed> {
        parse(frame.bytes, self.checksums.unless_verified(frame.is_verified))
    }

    /// Takes an ICMP error, urgent data, or a packet of no established flow.
    #[cold]
    fn input_unusual(&mut self, key: Option<SlotKey>, packet: &Packet<'_>, frame: &[u8]) {
        let (flow, is_error) = (packet.flow, packet.body == Body::IcmpError);
        let is_tcp = flow.protocol() == Protocol::Tcp;
        match key {
            Some(key) if self.slots[key].is_promoted() => {
                self.evict(key, if is_error { Reason::IcmpError } else { Reason::UrgentData });
            }
            // The kernel keeps the path MTU, so it gets the errors about that. An unconnected socket ignores the others.
            Some(key) if !is_tcp => {
                let is_about_size = matches!(packet.complaint(), Some((_, Some(_))));
                if !is_about_size || self.slots[key].kind.udp().peers.swap_remove(&flow.remote()).is_none() {
                    return;
                }
            }
            None if !(is_tcp && self.ports.has(flow.local())) => {}
            _ => return self.endpoint().input(key, packet, frame),
        }
        self.strays.push(flow, packet.ip);
        self.has_requests = true;
    }

    /// Counts a frame that failed a check against its flow, or else against the last one that had a frame.
    #[cold]
    fn count_bad_frame(&mut self, flow: Option<Flow>, note: Option<Note>) {
        // Anyone can send to a port of the lane's own, and that must not cost another flow its place.
        let last = self.slots.last_flow.filter(|_| self.ports.is_empty()).map(|(_, key)| key);
        let key = match note.filter(|_| flow.is_none_or(|flow| flow.local().ip().is_multicast())) {
            Some(note) => self.slots.member(note.latch),
            None => flow.and_then(|flow| self.find(&flow)).or(last),
        };
        let Some(key) = key else { return };
        self.slots.touch(key);
        if self.slots[key].count_bad_frame() {
            self.evict(key, Reason::BadFrames);
        }
    }

    /// Takes in a frame for a caller who reads payloads where they are. Gives the payload if it is the next of its
    /// socket, and for a connection only if that `is_reading`. Any other waits in the socket.
    #[inline(always)]
    pub fn lend<'a>(&mut self, frame: Frame<'a>, is_reading: impl Fn(&S) -> bool + Copy) -> Option<Lent<'a>> {
        self.wire.capture_received(frame.bytes);
        if let Some((flow, key)) = self.slots.last_flow {
            match &self.slots[key].kind {
                Kind::Tcp(tcp) => {
                    if let Some(segment) = tcp.expected.segment(frame.bytes, frame.is_verified) {
                        return self.lend_bytes(key, &segment, frame, is_reading);
                    }
                }
                Kind::Udp(udp) => {
                    if let Some(payload) = udp.recognise(&flow, frame) {
                        return self.lend_datagram(key, &flow, payload, frame);
                    }
                }
                Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => {}
            }
        }
        self.lend_unexpected(frame, is_reading)
    }

    #[inline(never)]
    fn lend_unexpected<'a>(&mut self, frame: Frame<'a>, is_reading: impl Fn(&S) -> bool) -> Option<Lent<'a>> {
        let packet = self.parse(frame).ok();
        match packet.and_then(|Packet { flow, body, .. }| Some((self.slots.follow(&flow)?, flow, body))) {
            Some((key, _, Body::Tcp(segment))) => self.lend_bytes(key, &segment, frame, is_reading),
            Some((key, flow, Body::Udp(payload))) => {
                self.slots[key].kind.udp().expect(&flow, Note::of(frame.bytes), self.checksums);
                self.lend_datagram(key, &flow, payload, frame)
            }
            _ => self.keep(frame),
        }
    }

    #[inline(always)]
    fn lend_bytes<'a>(
        &mut self,
        key: SlotKey,
        segment: &Segment<'a>,
        frame: Frame<'_>,
        is_reading: impl Fn(&S) -> bool,
    ) -> Option<Lent<'a>> {
        let slot = &mut self.slots[key];
        if slot.is_held()
            && slot.eviction.is_none()
            && is_reading(&slot.socket)
            && let Kind::Tcp(tcp) = &mut slot.kind
            && !tcp.is_shut()
            && tcp.connection.input_lent(segment, self.now)
        {
            tcp.count(Direction::Receive, segment.payload.len());
            self.touch(key);
            return Some(Lent::Bytes(self.slots.handle(key), segment.payload));
        }
        self.keep(frame)
    }

    #[inline(always)]
    fn lend_datagram<'a>(&mut self, key: SlotKey, flow: &Flow, bytes: &'a [u8], frame: Frame<'_>) -> Option<Lent<'a>> {
        let udp = self.slots[key].kind.udp();
        if !udp.is_rings_turn() {
            return self.keep(frame);
        }
        udp.count_in(flow, bytes.len(), self.now);
        self.touch(key);
        Some(Lent::Datagram(*flow, bytes))
    }

    /// Lends nothing. The frame is parsed again, which keeps the usual path's packet in registers.
    #[inline(always)]
    fn keep<'a>(&mut self, frame: Frame<'_>) -> Option<Lent<'a>> {
        self.input(frame, None);
        None
    }

    /// Queues as much of `parts` as the connection at `key` takes, and returns how much. The caller counts the write.
    #[inline]
    pub fn send(&mut self, key: SlotKey, parts: &[IoSlice<'_>], more: bool) -> usize {
        self.slots[key].kind.tcp().connection.send(parts, more, self.now, &mut self.wire)
    }

    /// Brings what the lane knows of a UDP socket's kernel half up to date. `is_news` says that something has just come.
    pub fn ask_kernel(&mut self, key: SlotKey, now: Time, is_news: bool) {
        if let Some(Slot { socket, kind: Kind::Udp(udp), .. }) = self.slots.get_mut(key)
            && let Err(reason) = udp.ask_kernel(socket, &self.watch, now, is_news)
        {
            self.evict(key, reason);
        }
    }

    /// Does all that was put off, runs the timers, and sends what that has queued.
    ///
    /// `review` is shown each slot that had work and is still there, with the count of its transfers since the last
    /// time. It may give a reason to evict it.
    #[inline]
    pub fn settle(&mut self, now: Time, mut review: impl FnMut(Handle, &mut Slot<S>, u32, &mut P) -> Option<Reason>) {
        self.advance(now);
        self.slots.touch_due(self.now);
        while let Some(key) = self.slots.pop_dirty() {
            let Slot { socket, kind, .. } = &mut self.slots[key];
            let (deadline, reason) = match kind {
                Kind::Tcp(tcp) if tcp.is_promoted() => {
                    let deadline = tcp.poll(socket, self.now, &mut self.wire);
                    if tcp.connection.is_pressing() {
                        self.pressing_until = self.pressing_until.max(deadline);
                    }
                    (Some(deadline), tcp.reason_to_leave(socket, self.now))
                }
                Kind::Udp(_) | Kind::Piped(_) => (Some(Time::NEVER), None),
                _ => (self.endpoint().poll(key), None),
            };
            let Some(deadline) = deadline else { continue };
            self.slots.timers.set(key, deadline);
            let (handle, slot) = (self.slots.handle(key), &mut self.slots[key]);
            let transfers = slot.take_transfers(self.now);
            if let Some(reason) = reason.or(review(handle, slot, transfers, &mut self.wire)) {
                self.evict(key, reason);
            }
        }
        self.wire.kick();
        self.unsettled_since = Time::NEVER;
        if self.watch.missed() != self.missed {
            self.evict_unsteerable();
        }
    }

    #[cold]
    fn evict_unsteerable(&mut self) {
        self.missed = self.watch.missed();
        for key in self.slots.select(|slot| matches!(&slot.kind, Kind::Tcp(tcp) if tcp.has_missed(&self.watch))) {
            self.evict(key, Reason::Unsteerable);
        }
    }
}
