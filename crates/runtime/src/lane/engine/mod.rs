//! What is under a lane's lock: the core, and what ties it to the rings, the clock, the stats file and the process's policy.

mod datagram_piping;
mod piping;

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use sidelane_control::{LaneId, Packet};
use sidelane_flow::{Counters, Flow, KeepAlive, Mode, ModeReason, Options, Reason, Time};
use sidelane_lane::express::{self, Miss, Spin};
use sidelane_lane::{Kind, Marks, Sink, SlotKey, ready};
use sidelane_ring::{Grant, Receiver, Rings};
use sidelane_stack::Checksums;
use sidelane_stats::Row;

use super::batch::Batch;
use super::egress::Egress;
use super::pipes::Pipes;
use super::replies::Replies;
use super::requests::Requests;
use super::side::Side;
use crate::os::private::PrivateFd;
use crate::os::{clock, sys};
use crate::policy;
use crate::setup::settings;
use crate::state::socket::Socket;

/// The most drives in one drain: enough for a mapped ring that is full of the smallest frames.
const DRAIN: usize = 160;
/// The longest that bookkeeping is put off while frames keep coming.
const SETTLE_WITHIN: Duration = Duration::from_micros(200);
/// After this many contended reads in a row by one thread, the socket counts as that thread's.
const SETTLED_READS: u32 = 64;

pub(crate) type Slot = sidelane_lane::Slot<Arc<Socket>>;
pub(crate) type Watch = sidelane_ring::Watch<PrivateFd>;
type Core = sidelane_lane::Lane<Arc<Socket>, Egress, Arc<Watch>>;

/// It dereferences to its core. Where both have a method, the engine's does the core's work and its own.
pub(crate) struct Engine {
    pub(crate) core: Core,
    pub(crate) id: LaneId,
    /// Its place among the process's lanes.
    pub(super) index: usize,
    /// That lane's count of transfers, which is read without the lock.
    pub(super) transfers: Option<&'static AtomicU64>,
    pub(crate) mode: Mode,
    pub(super) why: Option<ModeReason>,
    /// The threads with this shard promote to this lane.
    pub(crate) shard: u32,
    /// The shard of the thread that last read from a socket here.
    last_reader: u32,
    /// Whether the agent that granted the lane has gone. No frame arrives any more.
    pub(crate) orphaned: bool,
    /// Whether every byte must be on the wire or in the kernel when its send returns. See [`Grant::is_unguarded`].
    pub(crate) writes_through: bool,
    pub(super) rx: Receiver<PrivateFd>,
    batch: Batch,
    side: Side,
    pub(crate) pipes: Pipes,
    pub(crate) replies: Replies,
    /// By slot.
    notes: Vec<Notes>,
    requests: &'static Requests,
}

/// What the engine knows of a slot beside the core.
#[derive(Clone, Copy)]
struct Notes {
    row: &'static Row,
    /// The socket's counters as of this promotion.
    earlier: Counters,
    /// The shard of the last reader that found another thread had been in the lane, and how often in a row.
    reader: (u32, u32),
    /// The descriptor that the socket had then.
    fd: RawFd,
    last_setting: Option<Setting>,
}

/// An option's level, name and value.
type Setting = (i32, i32, [u8; 4]);

impl Notes {
    /// Brings the socket's counters in the stats file up to date.
    #[inline]
    fn report(&self, slot: &Slot) {
        let mut counters = slot.counters();
        counters += self.earlier;
        self.row.set_counters(counters);
    }
}

impl Engine {
    pub(crate) fn new(
        id: LaneId,
        shard: u32,
        grant: &Grant,
        (rings, side): (Rings<PrivateFd>, Side),
        requests: &'static Requests,
        now: Time,
    ) -> Self {
        let checksums = if grant.unfinished_checksums { Checksums::MaybeUnfinished } else { Checksums::Finished };
        let writes_through = grant.is_unguarded && !settings().keeps_bulk;
        Self {
            core: Core::new(Egress::new(rings.tx, id.interface), Arc::new(rings.watch), checksums, now),
            id,
            index: 0,
            transfers: None,
            mode: grant.mode,
            why: grant.why,
            shard,
            last_reader: shard,
            orphaned: false,
            writes_through,
            rx: rings.rx,
            batch: Batch::new(!writes_through, now),
            side,
            pipes: Pipes::default(),
            replies: Replies::default(),
            notes: Vec::new(),
            requests,
        }
    }

    pub(crate) fn insert(&mut self, socket: Arc<Socket>, kind: Kind, now: Time) -> Result<SlotKey, Errno> {
        let (fd, wants_marks) = (socket.fd(), socket.habits.wants_marks());
        if let Kind::Udp(_) = &kind {
            self.side.add(fd, ready::IN, self.core.slots.vacant_key(), now)?;
        }
        let row = {
            let listing = &mut socket.record.lock().listing;
            listing.set_lane(Some(self.index));
            listing.row()
        };
        self.core.wire.follow_capture(self.index, now);
        let key = self.core.insert(socket, kind, now);
        self.core.slots[key].wants_marks = wants_marks;
        let earlier = Counters { promotions: row.counters().promotions.wrapping_add(1), ..row.counters() };
        let notes = Notes { row, earlier, reader: (0, 0), fd, last_setting: None };
        self.notes.resize(self.notes.len().max(key + 1), notes);
        self.notes[key] = notes;
        Ok(key)
    }

    /// Takes a socket out. Frames that come for it later are strays.
    pub(crate) fn remove(&mut self, key: SlotKey) -> Slot {
        let slot = self.core.remove(key);
        self.notes[key].report(&slot);
        slot.socket.record.lock().listing.set_lane(None);
        if let Kind::Udp(_) = &slot.kind {
            self.side.remove(self.notes[key].fd);
        }
        slot
    }

    /// Has the flow's frames go to `key`, beginning with those that came early.
    pub(crate) fn route(&mut self, flow: Flow, key: SlotKey, now: Time) {
        self.core.route(flow, key, now);
        self.post_requests();
    }

    /// Puts vacant rings in the place of an orphan's, and returns a handle on those, unless that was done before.
    pub(super) fn vacate(&mut self) -> Option<Arc<Watch>> {
        if self.is_vacant() {
            return None;
        }
        let Rings { rx, tx, watch } = Rings::vacant(&self.core.watch).ok()?;
        self.kick();
        (self.rx, self.core.wire.tx) = (rx, tx);
        Some(std::mem::replace(&mut self.core.watch, Arc::new(watch)))
    }

    pub(crate) fn is_vacant(&self) -> bool {
        self.core.watch.is_vacant()
    }

    /// The epoll sets of its UDP sockets unless that is empty, and that of its pipes' bells.
    pub(crate) fn sides(&self) -> [Option<&PrivateFd>; 2] {
        [(self.side.sockets > 0).then_some(&self.side.set), self.pipes.bells.as_ref().map(|bells| &bells.set)]
    }

    /// Has a thread that holds no lock see to the core's evictions and strays.
    #[inline(always)]
    fn post_requests(&mut self) {
        if self.core.take_has_requests() {
            self.requests.post();
        }
    }

    /// Has the socket handed back soon.
    #[cold]
    pub(crate) fn evict(&mut self, key: SlotKey, reason: Reason) {
        self.core.evict(key, reason);
        self.post_requests();
    }

    pub(crate) fn take_evicted(&mut self) -> Vec<(Arc<Socket>, Reason)> {
        self.core.take_evicted().into_iter().map(|(key, reason)| (self.slots[key].socket.clone(), reason)).collect()
    }

    /// The option that was last set on the socket at `key` in this lane, if that is known.
    pub(crate) fn last_setting(&mut self, key: SlotKey) -> &mut Option<Setting> {
        &mut self.notes[key].last_setting
    }

    /// Gives a socket's flows the options that its kernel socket has now.
    pub(crate) fn reread_options(&mut self, key: SlotKey) {
        if self.copy_options(key).is_none() {
            self.evict(key, Reason::Fault);
        }
    }

    fn copy_options(&mut self, key: SlotKey) -> Option<()> {
        let Slot { socket, kind, .. } = &mut self.core.slots[key];
        let read = |ipv6| sidelane_linux::socket::options(sys::borrow(socket.fd()), socket.protocol(), ipv6).ok();
        match kind {
            Kind::Tcp(tcp) => {
                let (old, new) = (tcp.options, read(tcp.flow.remote().is_ipv6())?);
                let keep_alive = KeepAlive { enabled: old.keep_alive.enabled, ..new.keep_alive };
                tcp.options = Options { no_delay: old.no_delay, cork: old.cork, keep_alive, ..new };
                tcp.connection.set_options(&tcp.options);
            }
            Kind::Udp(udp) => udp.set_options(&read(false)?, &read(socket.is_ipv6())?),
            Kind::Piped(flow) => self.pipes.get(key)?.set_options(&read(flow.remote().is_ipv6())?),
            Kind::Opening(_) | Kind::TimeWait(_) => {}
        }
        Some(())
    }

    /// The packets of flows that are no longer here.
    pub(crate) fn take_strays(&mut self) -> Vec<(Flow, Packet)> {
        self.core.take_strays()
    }

    /// Notes a read by a thread of `shard`. A socket whose reader keeps meeting other threads here is let go, so that
    /// it is next promoted to that reader's own lane.
    #[inline]
    pub(crate) fn note_reader(&mut self, key: SlotKey, shard: u32) {
        if self.last_reader != shard {
            self.last_reader = shard;
            let reader = &mut self.notes[key].reader;
            *reader = (shard, if reader.0 == shard { reader.1.saturating_add(1) } else { 0 });
            if reader.1 == SETTLED_READS && shard != self.shard {
                self.evict(key, Reason::InUse);
            }
        }
    }

    /// See [`express::read`].
    #[inline(always)]
    pub(crate) fn read_at_once(
        &mut self,
        key: SlotKey,
        buffer: &mut [u8],
        least: usize,
        spin: Spin<impl Fn() -> bool>,
    ) -> Result<usize, Miss> {
        let len = express::read(&mut self.core, &mut self.rx, key, buffer, least, spin)?;
        self.kick_unless_batching();
        Ok(len)
    }

    /// See [`express::read_waiting`].
    #[inline(always)]
    pub(crate) fn read_waiting(&mut self, key: SlotKey, buffer: &mut [u8], least: usize) -> Option<usize> {
        let (len, owes_update) = express::read_waiting(&mut self.core, &self.rx, key, buffer, least)?;
        if owes_update {
            self.settle(clock::now());
        }
        Some(len)
    }

    /// See [`express::receive`].
    #[inline(always)]
    pub(crate) fn receive_at_once(
        &mut self,
        key: SlotKey,
        buffer: &mut [u8],
        spin: Spin<impl Fn() -> bool>,
    ) -> Result<(usize, Flow, Marks), Miss> {
        express::receive(&mut self.core, &mut self.rx, key, buffer, spin)
    }

    /// See [`express::receive_waiting`].
    #[inline(always)]
    pub(crate) fn receive_waiting(&mut self, key: SlotKey, buffer: &mut [u8]) -> Option<(usize, Flow, Marks)> {
        express::receive_waiting(&mut self.core, key, buffer).inspect(|_| self.show_more_room(key))
    }

    /// See [`express::send`]. [`Engine::after_send`] must follow.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        key: SlotKey,
        bytes: &[u8],
        to: Option<SocketAddr>,
        is_rehearsal: bool,
    ) -> bool {
        let kicks = !self.batch.is_allowed(self.core.now);
        self.core.wire.is_rehearsal = is_rehearsal;
        let is_sent = express::send(&mut self.core, key, bytes, to, kicks);
        self.core.wire.is_rehearsal = false;
        is_sent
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
        if self.batch.is_allowed(self.core.now)
            && let Some(now) = self.add_to_batch(key)
        {
            return now;
        }
        self.kick();
        let now = clock::now();
        self.core.touch(key);
        self.drive(now, None);
        self.settle(now);
        now
    }

    /// Leaves the frames of `key` for a later kick, unless the batch is complete.
    fn add_to_batch(&mut self, key: SlotKey) -> Option<Time> {
        let (core, now) = (&mut self.core, clock::now());
        if let Slot { socket, kind: Kind::Tcp(tcp), .. } = &mut core.slots[key] {
            if tcp.connection.wants_poll() {
                tcp.connection.poll(now, &mut core.wire);
            }
            tcp.show(socket, 0);
        }
        core.advance(now);
        core.touch(key);
        self.batch.grow(core.wire.tx.waiting(), now).then_some(now)
    }

    /// Sends a batch that its event loop has not completed.
    #[inline]
    pub(crate) fn end_batch(&mut self, now: Time) {
        if !self.batch.is_empty() {
            self.settle(now);
        }
    }

    /// Hands the frames that have come to their flows. It stops at one whose payload went to `sink`, and then
    /// returns its length and its flow.
    #[inline]
    pub(crate) fn drive(&mut self, now: Time, sink: Option<Sink<'_>>) -> Option<(usize, Flow)> {
        if self.mode == Mode::Pipe {
            self.drive_pipes(now);
        }
        let delivered = self.core.drive(&mut self.rx, now, sink);
        self.post_requests();
        if delivered.is_none() {
            self.do_duties(now);
        } else {
            self.keep_up(now);
        }
        delivered
    }

    /// Drives until the rings are empty, or as near as a flood allows.
    pub(crate) fn drain(&mut self, now: Time) {
        if self.mode == Mode::Pipe {
            self.drive_pipes(now);
        }
        for _ in 0..DRAIN {
            if !self.core.watch.has_backlog() {
                break;
            }
            self.drive(now, None);
        }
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

    /// See [`Receiver::fetch_ahead`].
    #[inline(always)]
    pub(crate) fn fetch_ahead(&self) {
        self.rx.fetch_ahead();
    }

    /// Notes the time, and settles if frames have kept that waiting for too long.
    #[inline]
    pub(crate) fn keep_up(&mut self, now: Time) {
        self.core.advance(now);
        if now >= self.core.unsettled_since() + SETTLE_WITHIN || self.batch.is_due(now) {
            self.settle(now);
        } else {
            self.kick_unless_batching();
        }
    }

    /// Sends what taking in frames has queued, unless it can go with a batch.
    #[inline(always)]
    fn kick_unless_batching(&mut self) {
        if self.batch.is_empty() {
            self.kick();
        }
    }

    #[inline(always)]
    pub(crate) fn kick(&mut self) {
        self.core.wire.tx.kick();
    }

    /// Does all that was put off, and runs the timers.
    pub(crate) fn settle(&mut self, now: Time) {
        let now = self.core.now.max(now);
        self.core.settle(now, |handle, slot, transfers, _| {
            self.notes[handle.key()].report(slot);
            count_transfers(self.transfers, transfers);
            match &mut slot.kind {
                Kind::Tcp(tcp) if self.writes_through && tcp.connection.unsent() > 0 => Some(Reason::Unguarded),
                Kind::Tcp(tcp) => policy::judge_in_lane(settings(), &mut tcp.tally, now, is_crowded),
                _ => (self.mode == Mode::Pipe && transfers > 0 && is_crowded()).then_some(Reason::Crowded),
            }
        });
        self.batch.end(now);
        self.core.wire.tx.reap();
        self.rx.recycle();
        self.core.wire.follow_capture(self.index, now);
        if self.side.is_nearly_due(now) {
            self.look_aside(now);
        }
        if self.pipes.bells.as_ref().is_some_and(|bells| bells.is_nearly_due(now)) {
            self.answer_bells(now);
        }
        self.post_requests();
    }

    /// Brings what the lane knows of a UDP socket's kernel half up to date.
    pub(crate) fn ask_kernel(&mut self, key: SlotKey, now: Time) {
        self.core.ask_kernel(key, now, false);
        self.post_requests();
    }

    /// Finds the UDP sockets to which the kernel has delivered something.
    pub(crate) fn look_aside(&mut self, now: Time) {
        for (key, has_error) in self.side.look(now, self.mode == Mode::Pipe) {
            if has_error { self.core.ask_kernel(key, now, true) } else { _ = self.note_delivery(key, now) }
        }
        self.post_requests();
    }

    /// Follows a sign that the kernel has given the UDP socket at `key` a datagram. Returns whether it has one.
    fn note_delivery(&mut self, key: SlotKey, now: Time) -> bool {
        let Some(Slot { socket, kind: Kind::Udp(udp), .. }) = self.core.slots.get_mut(key) else { return false };
        if udp.kernel_readable {
            udp.show(socket, ready::IN);
            return true;
        }
        self.core.ask_kernel(key, now, true);
        self.core.slots[key].kind.udp().kernel_readable
    }

    /// Whether so many frames can be sent now.
    pub(crate) fn has_room_for(&mut self, frames: usize) -> bool {
        self.core.wire.tx.has_room_for(frames)
    }

    pub(crate) fn has_unsent(&self) -> bool {
        self.core.wire.tx.unsent()
    }

    #[inline]
    fn next_duty(&self) -> Time {
        self.core.next_timer().min(self.side.due).min(self.pipes.bells.as_ref().map_or(Time::NEVER, |bells| bells.due))
    }

    /// When a thread with nothing better to do should settle the lane.
    #[inline]
    pub(crate) fn due(&self) -> Time {
        if self.core.unsettled_since() != Time::NEVER || self.has_unsent() { Time(0) } else { self.next_duty() }
    }
}

#[inline(always)]
fn count_transfers(total: Option<&AtomicU64>, count: u32) {
    total.inspect(|total| total.store(total.load(Relaxed) + u64::from(count), Relaxed));
}

/// Whether the calling thread's connections are better off in the kernel.
fn is_crowded() -> bool {
    crate::thread::current().spinning.borrow().is_crowded()
}

impl Deref for Engine {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl DerefMut for Engine {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.core
    }
}
