//! What is under a lane's lock: the rings, the sockets on them, and the work that was put off.
//!
//! Driving hands frames to their flows and does no more. Settling does the rest, and runs after a frame has gone
//! out or when there is nothing to read, where it delays no message.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use rustix::io::Errno;
use sidelane_control::{LaneId, Packet};
use sidelane_flow::{Flow, Mode, ModeReason, Profile, Reason, Time};
use sidelane_ring::{Frame, Grant, Receiver, Rings};
use sidelane_stack::{Body, Checksums, Expected};
use slab::Slab;

use super::outlet::Outlet;
use super::timers::Timers;
use super::{Kind, LANES, Slot, SlotKey, Watch};
use crate::os::private::PrivateFd;
use crate::os::{clock, sys};
use crate::policy::Batching;
use crate::socket::Socket;
use crate::switch::errands;
use crate::wait::KERNEL_INTERVAL;
use crate::wait::epoll::Event;
use crate::{process, thread};

/// The most frames in one drive, so that a flood cannot hold the caller or the lock.
const BUDGET: usize = 128;
/// The most drives in one drain: enough for a mapped ring that is full of the smallest frames.
const DRAIN: usize = 160;
/// The longest that bookkeeping is put off while frames keep coming.
const SETTLE_WITHIN: Duration = Duration::from_micros(200);
/// The most bytes of packets that wait for re-injection. Their senders repeat any beyond that.
const STRAY_BYTES: usize = 32 << 20;

/// The buffer of a caller that waits to read, for a frame's payload to go straight to.
pub(crate) struct Sink<'a> {
    pub(crate) key: SlotKey,
    pub(crate) buffer: &'a mut [u8],
}

pub(crate) struct Engine {
    pub(crate) id: LaneId,
    /// Its place among the process's lanes.
    pub(super) index: usize,
    pub(crate) mode: Mode,
    pub(super) why: Option<ModeReason>,
    /// The threads with this seat promote to this lane.
    pub(crate) seat: u32,
    /// The seat of the thread that last read from a socket here.
    last_reader: u32,
    /// Whether the agent that granted the lane has gone. The lane then only lets its sockets be read empty.
    pub(crate) orphaned: bool,
    pub(crate) watch: Arc<Watch>,
    pub(crate) wire: Outlet,
    pub(crate) slots: Slab<Slot>,
    /// The time at which the lane was last driven or settled.
    pub(crate) now: Time,
    /// From when on frames may wait for a later kick.
    batches_from: Time,
    /// Since when frames have been waiting for that, and how many.
    batch: Option<(Time, usize)>,
    pub(super) rx: Receiver<PrivateFd>,
    pub(crate) checksums: Checksums,
    flows: HashMap<Flow, SlotKey>,
    pub(super) last_flow: Option<(Flow, SlotKey)>,
    /// Slots with work put off.
    pub(super) dirty: Vec<SlotKey>,
    /// When the oldest work that is still put off was put off.
    pub(super) unsettled_since: Time,
    timers: Timers,
    /// An epoll set of the UDP sockets here, for what the kernel still delivers to them.
    side: Option<PrivateFd>,
    side_due: Time,
    udp_sockets: usize,
    missed: u32,
    /// Packets that only the kernel can deal with.
    strays: Vec<(Flow, Packet)>,
    stray_bytes: usize,
    evicted: Vec<SlotKey>,
}

impl Engine {
    pub(crate) fn new(id: LaneId, seat: u32, grant: &Grant, rings: Rings<PrivateFd>, now: Time) -> Self {
        Self {
            id,
            index: 0,
            mode: grant.mode,
            why: grant.why,
            seat,
            last_reader: seat,
            orphaned: false,
            missed: rings.watch.missed(),
            watch: Arc::new(rings.watch),
            wire: Outlet::new(rings.tx, id.interface),
            slots: Slab::new(),
            now,
            batches_from: if process::settings().profile == Profile::Auto { now } else { Time::NEVER },
            batch: None,
            rx: rings.rx,
            checksums: if grant.unfinished_checksums { Checksums::MaybeUnfinished } else { Checksums::Finished },
            flows: HashMap::new(),
            last_flow: None,
            dirty: Vec::new(),
            unsettled_since: Time::NEVER,
            timers: Timers::default(),
            side: None,
            side_due: Time::NEVER,
            udp_sockets: 0,
            strays: Vec::new(),
            stray_bytes: 0,
            evicted: Vec::new(),
        }
    }

    pub(crate) fn insert(&mut self, socket: Arc<Socket>, kind: Kind, now: Time) -> Result<SlotKey, Errno> {
        if let Kind::Udp(udp) = &kind {
            let side = match &self.side {
                Some(side) => side,
                None => self
                    .side
                    .insert(PrivateFd::new(rustix::event::epoll::create(rustix::event::epoll::CreateFlags::CLOEXEC)?)),
            };
            let event = Event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, data: self.slots.vacant_key() as u64 };
            sys::epoll_ctl(side.number(), libc::EPOLL_CTL_ADD, udp.fd, event)?;
            (self.udp_sockets, self.side_due) = (self.udp_sockets + 1, now);
        }
        socket.record.lock().listing.set_lane(Some(self.index));
        self.wire.follow_capture(self.index, now);
        let key = self.slots.insert(Slot::new(socket, kind, now));
        self.timers.reserve(self.slots.capacity());
        self.dirty.reserve(self.slots.capacity());
        self.touch(key);
        Ok(key)
    }

    /// Has the flow's frames go to `key`, beginning with those that came early.
    pub(crate) fn route(&mut self, flow: Flow, key: SlotKey, now: Time) {
        self.flows.insert(flow, key);
        for (_, packet) in self.strays.extract_if(.., |(stray, _)| *stray == flow).collect::<Vec<_>>() {
            self.stray_bytes -= packet.len();
            let bytes = &sidelane_stack::framed(Default::default(), &packet);
            // It was checked when it came.
            self.take_in(Some(Frame { bytes, is_verified: true }), now, None);
        }
    }

    pub(crate) fn unroute(&mut self, flow: &Flow) {
        self.flows.remove(flow);
        self.last_flow = None;
    }

    pub(crate) fn find(&self, flow: &Flow) -> Option<SlotKey> {
        self.flows.get(flow).copied()
    }

    /// Takes a socket out. Frames that come for it later are strays.
    pub(crate) fn remove(&mut self, key: SlotKey) -> Slot {
        let slot = self.slots.remove(key);
        slot.report();
        slot.socket.record.lock().listing.set_lane(None);
        match &slot.kind {
            Kind::Tcp(tcp) => self.unroute(&tcp.flow),
            Kind::Udp(udp) => {
                udp.flows().for_each(|flow| self.unroute(&flow));
                let _ = sys::epoll_ctl(
                    self.side().map_or(-1, PrivateFd::number),
                    libc::EPOLL_CTL_DEL,
                    udp.fd,
                    Event::default(),
                );
                self.udp_sockets -= 1;
            }
        }
        self.dirty.retain(|other| *other != key);
        self.timers.clear(key);
        slot
    }

    /// Puts vacant rings in the place of an orphan's, and returns a handle on those, unless that was done before.
    pub(super) fn vacate(&mut self) -> Option<Arc<Watch>> {
        if self.is_vacant() {
            return None;
        }
        let Rings { rx, tx, watch } = Rings::vacant(&self.watch).ok()?;
        self.kick();
        (self.rx, self.wire.tx) = (rx, tx);
        Some(std::mem::replace(&mut self.watch, Arc::new(watch)))
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.watch.waker().is_none()
    }

    pub(crate) fn side(&self) -> Option<&PrivateFd> {
        self.side.as_ref()
    }

    /// Notes that a slot has work for the next settling.
    #[inline(always)]
    pub(crate) fn touch(&mut self, key: SlotKey) {
        self.slots[key].touch(key, &mut self.dirty);
        self.unsettled_since = self.unsettled_since.min(self.now);
    }

    /// Has the socket handed back soon, by a thread that holds no lock.
    #[cold]
    pub(crate) fn evict(&mut self, key: SlotKey, reason: Reason) {
        if self.slots[key].eviction.is_none() {
            self.slots[key].eviction = Some(reason);
            self.evicted.push(key);
            errands::post();
        }
    }

    /// Notes a read by a thread of `seat`. A socket whose reader keeps meeting other threads here is let go, so that
    /// it is next promoted to that reader's own lane.
    #[inline]
    pub(crate) fn note_reader(&mut self, key: SlotKey, seat: u32) {
        if self.last_reader != seat {
            self.last_reader = seat;
            if self.slots[key].has_moved_to(seat) && seat != self.seat {
                self.evict(key, Reason::InUse);
            }
        }
    }

    /// Takes in frames that came while nobody drove the lane, so that a send knows of a reset or an error. Frames
    /// that have only just come wait until the send is out.
    #[inline(always)]
    pub(crate) fn catch_up(&mut self) -> bool {
        self.rx.has_frame() && self.drain_if_stale()
    }

    #[inline(never)]
    fn drain_if_stale(&mut self) -> bool {
        Some(clock::now()).filter(|now| now.since(self.now) > SETTLE_WITHIN).map(|now| self.drain(now)).is_some()
    }

    /// Sends what `key` has just queued, and then does the work that was put off.
    #[inline(never)]
    pub(crate) fn after_send(&mut self, key: SlotKey) -> Time {
        if self.may_batch()
            && let Some(now) = self.add_to_batch(key)
        {
            return now;
        }
        self.kick();
        let now = clock::now();
        self.touch(key);
        self.drive(now, None);
        self.settle(now);
        now
    }

    /// Whether this thread's event loop is about to answer more sockets, and they may share a kick.
    #[inline(always)]
    pub(super) fn may_batch(&self) -> bool {
        // Out of line, or the compiler looks the thread up in any case.
        #[inline(never)]
        fn is_open() -> bool {
            thread::current().batching.get().is_open()
        }
        self.now >= self.batches_from && is_open()
    }

    /// Leaves the frames of `key` for a later kick, unless the batch is complete.
    fn add_to_batch(&mut self, key: SlotKey) -> Option<Time> {
        let (batching, now) = (&thread::current().batching, clock::now());
        let slot = &mut self.slots[key];
        if let Kind::Tcp(tcp) = &mut slot.kind {
            if tcp.connection.wants_poll() {
                tcp.connection.poll(now, &mut self.wire);
            }
            tcp.show(&slot.socket, 0);
        }
        self.now = self.now.max(now);
        self.touch(key);
        let (since, before) = self.batch.unwrap_or((now, 0));
        let (frames, mut state) = (self.wire.tx.waiting(), batching.get());
        let goes_on = state.admits(frames > before, frames, since, now);
        batching.set(state);
        self.batch = (frames > 0).then_some((since, frames));
        goes_on.then_some(now)
    }

    /// Sends a batch that its event loop has not completed.
    #[inline]
    pub(crate) fn end_batch(&mut self, now: Time) {
        if self.batch.is_some() {
            self.settle(now);
        }
    }

    pub(crate) fn take_evicted(&mut self) -> Vec<(Arc<Socket>, Reason)> {
        let slots = self.evicted.drain(..).filter_map(|key| self.slots.get(key));
        slots.filter_map(|slot| Some((slot.socket.clone(), slot.eviction?))).collect()
    }

    /// The packets of flows that are no longer here.
    pub(crate) fn take_strays(&mut self) -> Vec<(Flow, Packet)> {
        let strays = self.strays.extract_if(.., |(flow, _)| !self.flows.contains_key(flow));
        strays.inspect(|(_, packet)| self.stray_bytes -= packet.len()).collect()
    }

    /// Hands the frames that have come to their flows. It stops at one whose payload went to `sink`, and then
    /// returns its length and its flow.
    #[inline]
    pub(crate) fn drive(&mut self, now: Time, mut sink: Option<Sink<'_>>) -> Option<(usize, Flow)> {
        self.now = self.now.max(now);
        let mut delivered = None;
        for _ in 0..BUDGET {
            if !self.rx.has_frame() {
                break;
            }
            self.unsettled_since = self.unsettled_since.min(now);
            if sink.is_none() && self.take_in_expected(now) {
                continue;
            }
            delivered = self.take_in(None, now, sink.as_mut());
            if delivered.is_some() {
                break;
            }
        }
        if delivered.is_none() {
            self.do_duties(now);
        } else {
            self.keep_up(now);
        }
        delivered
    }

    /// Does what cannot wait for a moment with nothing better to do.
    #[inline]
    pub(crate) fn do_duties(&mut self, now: Time) {
        if now >= self.next_duty() {
            self.settle(now);
        } else {
            self.keep_up(now);
        }
    }

    /// Notes the time, and settles if frames have kept that waiting for too long.
    #[inline]
    pub(crate) fn keep_up(&mut self, now: Time) {
        self.now = self.now.max(now);
        if now >= self.unsettled_since + SETTLE_WITHIN
            || self.batch.is_some_and(|(since, _)| Batching::is_due(since, now))
        {
            self.settle(now);
        } else {
            self.kick_unless_batching();
        }
    }

    /// Sends what taking in frames has queued, unless it can go with a batch.
    #[inline(always)]
    pub(super) fn kick_unless_batching(&mut self) {
        if self.batch.is_none() {
            self.wire.tx.kick();
        }
    }

    /// Drives until the rings are empty, or as near as a flood allows.
    pub(crate) fn drain(&mut self, now: Time) {
        for _ in 0..DRAIN {
            if !self.watch.has_backlog() {
                break;
            }
            self.drive(now, None);
        }
    }

    /// Takes in `frame`, or else the rings' next one.
    #[inline(never)]
    fn take_in(&mut self, frame: Option<Frame<'_>>, now: Time, sink: Option<&mut Sink<'_>>) -> Option<(usize, Flow)> {
        let Frame { bytes: frame, is_verified } = match frame {
            Some(frame) => frame,
            None => self.rx.receive().inspect(|frame| self.wire.capture_received(frame.bytes))?,
        };
        let Ok(packet) = sidelane_stack::parse(frame, self.checksums.unless_verified(is_verified)) else {
            let flow = sidelane_stack::alleged_flow(frame);
            self.count_bad_frame(flow);
            return None;
        };
        let key = match self.last_flow {
            Some((flow, key)) if flow == packet.flow => Some(key),
            _ => self.flows.get(&packet.flow).map(|key| self.last_flow.insert((packet.flow, *key)).1),
        };
        let mut eviction = None;
        if let Some(key) = key {
            let slot = &mut self.slots[key];
            let buffer = sink.filter(|sink| sink.key == key).map(|sink| &mut *sink.buffer);
            slot.touch(key, &mut self.dirty);
            if slot.is_stamped {
                slot.note_arrival(frame);
            }
            let outcome = match (&mut slot.kind, &packet.body) {
                (Kind::Tcp(_), Body::Tcp(_)) if slot.eviction == Some(Reason::UrgentData) => Err(Reason::UrgentData),
                (Kind::Tcp(_), Body::Tcp(segment)) if segment.is_urgent() => Err(Reason::UrgentData),
                (Kind::Tcp(tcp), Body::Tcp(segment)) => {
                    Ok(tcp.input(&slot.socket, segment, buffer, now, &mut self.wire))
                }
                (Kind::Udp(udp), Body::Udp(payload)) => {
                    if udp.expected.is_none_or(|(flow, _)| flow != packet.flow) {
                        udp.expected = Some((packet.flow, Expected::new(&packet.flow, self.checksums)));
                    }
                    Ok(udp.input(&slot.socket, &self.watch, &packet.flow, payload, buffer, now))
                }
                _ => Err(Reason::IcmpError),
            };
            match outcome {
                Ok(delivered) => return delivered.map(|len| (len, packet.flow)),
                Err(reason) => eviction = Some((key, reason)),
            }
        }
        if self.stray_bytes + packet.ip.len() <= STRAY_BYTES {
            self.stray_bytes += packet.ip.len();
            self.strays.push((packet.flow, Packet::from(packet.ip)));
        }
        match eviction {
            Some((key, reason)) => self.evict(key, reason),
            None => errands::post(),
        }
        None
    }

    /// Counts a frame that failed a check against its flow, or else against the last one that had a frame.
    #[cold]
    fn count_bad_frame(&mut self, flow: Option<Flow>) {
        let Some(key) = flow.and_then(|flow| self.find(&flow)).or(self.last_flow.map(|(_, key)| key)) else { return };
        self.touch(key);
        if self.slots[key].count_bad_frame() {
            self.evict(key, Reason::BadFrames);
        }
    }

    #[inline]
    pub(crate) fn kick(&mut self) {
        self.wire.tx.kick();
    }

    /// Does all that was put off, and runs the timers.
    pub(crate) fn settle(&mut self, now: Time) {
        self.now = self.now.max(now);
        let now = self.now;
        while let Some(key) = self.timers.pop_due(now) {
            self.slots[key].touch(key, &mut self.dirty);
        }
        while let Some(key) = self.dirty.pop() {
            let slot = &mut self.slots[key];
            slot.dirty = false;
            let (used, outcome) = match &mut slot.kind {
                Kind::Tcp(tcp) => (std::mem::take(&mut tcp.used), tcp.settle(&slot.socket, now, &mut self.wire)),
                Kind::Udp(udp) => (std::mem::take(&mut udp.used), Ok(Time::NEVER)),
            };
            slot.report();
            if used {
                slot.last_used = now;
            }
            match outcome {
                Ok(deadline) if used && LANES[self.index].is_crowded(now) => {
                    self.timers.set(key, deadline);
                    self.evict(key, Reason::Crowded);
                }
                Ok(deadline) => self.timers.set(key, deadline),
                Err(reason) => self.evict(key, reason),
            }
        }
        self.wire.tx.kick();
        if let Some((since, _)) = self.batch.take() {
            self.batches_from = Batching::next_after(since, now);
        }
        self.wire.tx.reap();
        self.rx.recycle();
        self.wire.follow_capture(self.index, now);
        self.unsettled_since = Time::NEVER;
        // Here, early, it is less likely to fall between a frame and its answer.
        if now + KERNEL_INTERVAL / 2 >= self.side_due {
            self.look_aside(now);
        }
        if self.watch.missed() != self.missed {
            self.evict_unsteerable();
        }
    }

    #[cold]
    fn evict_unsteerable(&mut self) {
        self.missed = self.watch.missed();
        let missed = |slot: &Slot| matches!(&slot.kind, Kind::Tcp(tcp) if tcp.has_missed(&self.watch));
        let keys: Vec<_> = self.slots.iter().filter(|(_, slot)| missed(slot)).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.evict(key, Reason::Unsteerable));
    }

    /// Brings what the lane knows of a UDP socket's kernel half up to date.
    pub(crate) fn ask_kernel(&mut self, key: SlotKey, now: Time) {
        let Slot { socket, kind, .. } = &mut self.slots[key];
        if let Err(reason) = kind.udp().ask_kernel(socket, &self.watch, now, false) {
            self.evict(key, reason);
        }
    }

    /// Finds the UDP sockets to which the kernel has delivered something.
    pub(crate) fn look_aside(&mut self, now: Time) {
        let side: RawFd = self.side().map_or(-1, PrivateFd::number);
        let mut events = [MaybeUninit::uninit(); 32];
        let count = sys::epoll_wait(side, &mut events, None).unwrap_or(0);
        self.side_due = match (self.udp_sockets, count) {
            (0, _) => Time::NEVER,
            (_, 0) => now + 2 * KERNEL_INTERVAL,
            _ => now,
        };
        for event in &events[..count] {
            // SAFETY: the kernel has written the first `count` events.
            let key = unsafe { event.assume_init() }.data as SlotKey;
            if let Some(Slot { socket, kind: Kind::Udp(udp), .. }) = self.slots.get_mut(key)
                && let Err(reason) = udp.ask_kernel(socket, &self.watch, now, true)
            {
                self.evict(key, reason);
            }
        }
    }

    pub(crate) fn next_timer(&self) -> Time {
        self.timers.next()
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.wire.tx.unsent()
    }

    #[inline]
    fn next_duty(&self) -> Time {
        self.timers.next().min(self.side_due)
    }

    /// When a thread with nothing better to do should settle the lane.
    #[inline]
    pub(crate) fn due(&self) -> Time {
        if self.unsettled_since != Time::NEVER || self.has_unsent() { Time(0) } else { self.next_duty() }
    }
}
