//! What an engine does for its pipes: it finds their news, serves the short ways, and keeps their books.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use sidelane_flow::{Reason, Time};
use sidelane_lane::express::{Miss, Spin};
use sidelane_lane::{Kind, SlotKey, ready};

use super::Engine;
use crate::lane::pipes::Piped;
use crate::lane::side::Side;
use crate::os::clock;
use crate::state::socket::Socket;

/// Marks a bell among the connections' sockets. Above it, that of a UDP socket has its pipe's serial.
pub(super) const BELL: SlotKey = 1 << 32;
pub(super) const SERIAL_SHIFT: u32 = 33;
/// A pipe's books are kept after this many transfers.
const REVIEW_EVERY: u64 = 64;
/// How long an end waits for the other to join. If that is busy, it asks at least every two seconds.
pub(super) const LONELY: Duration = Duration::from_secs(3);

impl Engine {
    /// Gives a socket a slot, in which it is shown as it is once it has been [looked at](Engine::look_at_pipe).
    pub(crate) fn insert_piped(&mut self, socket: Arc<Socket>, piped: Piped, now: Time) -> Result<SlotKey, Errno> {
        let (key, fd, flow) = (self.slots.vacant_key(), socket.fd(), piped.flow);
        let bells = self.bells();
        bells.add(fd, ready::IN | ready::OUT | ready::PEER_CLOSED, key, now)?;
        bells.add(piped.bell.number(), ready::IN, key | BELL, now).inspect_err(|_| bells.remove(fd))?;
        self.pipes.edit(key, |stream, _| *stream = Some(Box::new(piped)));
        self.insert(socket, Kind::Piped(Box::new(flow)), now)?;
        self.route(flow, key, now);
        Ok(key)
    }

    /// Takes one out. Waiters must then be told to let go of the lane's ends.
    pub(crate) fn remove_piped(&mut self, key: SlotKey) -> Box<Piped> {
        self.report_pipe(key, clock::now());
        let piped = self.pipes.edit(key, |stream, _| stream.take()).expect("the slot has a pipe");
        [self.notes[key].fd, piped.bell.number()].into_iter().for_each(|fd| self.bells().remove(fd));
        self.remove(key);
        piped
    }

    pub(super) fn bells(&mut self) -> &mut Side {
        self.pipes.bells.as_mut().expect("a lane of pipes has a set for their bells")
    }

    /// Shows what has come through the pipes. A way that is still in the kernel has no other sign than the kernel's.
    #[inline(never)]
    pub(super) fn drive_pipes(&mut self, now: Time) {
        if self.bells().due != Time::NEVER {
            self.answer_bells(now);
        }
        for index in 0..self.pipes.len() {
            if self.pipes.ends()[index].has_news() {
                let key = self.pipes.key(index);
                self.look_at_pipe(key, 0);
                self.collect_datagrams(key, now);
            }
        }
    }

    /// Each answer costs a writer another ring. So it is for a thread that is about to sleep, as a spin sees all that comes
    /// through a pipe.
    pub(crate) fn answer_bells(&mut self, now: Time) {
        for (token, _) in self.bells().look(now, false) {
            let key = token % BELL;
            if let Some(udp) = self.pipes.of_udp(key) {
                let rung = udp.peers.values().find(|pipe| usize::from(pipe.serial) == token >> SERIAL_SHIFT);
                rung.inspect(|pipe| pipe.answer_bell());
                self.collect_datagrams(key, now);
            } else {
                self.hear_pipe(token);
            }
        }
        if self.pipes.iter_mut().all(|piped| piped.is_settled()) {
            self.bells().due = Time::NEVER;
        }
    }

    /// Follows an event of a connection's descriptor with this `token`.
    fn hear_pipe(&mut self, token: SlotKey) {
        let Some(piped) = self.pipes.get(token & !BELL) else { return };
        if token & BELL == 0 {
            piped.ask_kernel();
            self.look_at_pipe(token, ready::IN);
        } else {
            piped.answer_bell();
            self.look_at_pipe(token & !BELL, 0);
        }
    }

    pub(crate) fn look_at_pipe(&mut self, key: SlotKey, happened: u32) {
        let Some(piped) = self.pipes.get(key) else { return };
        let happened = happened | piped.look();
        self.after_piping(key, happened);
    }

    /// Must follow all that is done to a pipe. See [`Piped::show`].
    #[inline(always)]
    pub(crate) fn after_piping(&mut self, key: SlotKey, happened: u32) {
        let Some(piped) = self.pipes.get(key) else { return };
        piped.show(happened);
        if let Some(reason) = piped.leaves {
            self.evict(key, reason);
        } else if piped.counters.packets_in + piped.counters.packets_out >= REVIEW_EVERY {
            self.report_pipe(key, clock::now());
        }
    }

    #[inline(never)]
    fn report_pipe(&mut self, key: SlotKey, now: Time) {
        let Some(counters) = self.pipes.get(key).map(|piped| std::mem::take(&mut piped.counters)) else { return };
        let transfers = counters.packets_in + counters.packets_out;
        if transfers > 0 {
            self.core.advance(now);
            self.core.slots[key].last_used = now;
            self.notes[key].earlier += counters;
            self.notes[key].report(&self.core.slots[key]);
            super::count_transfers(self.transfers, transfers as u32);
            super::is_crowded().then(|| self.evict(key, Reason::Crowded));
        }
    }

    /// What the background thread does now and then, since no call may come. Returns when a cork is next due.
    pub(crate) fn review_pipes(&mut self, now: Time) -> Time {
        let mut due = Time::NEVER;
        self.answer_bells(now);
        self.drive_pipes(now);
        self.settle(now);
        for index in 0..self.pipes.len() {
            let key = self.pipes.key(index);
            let Some(piped) = self.pipes.get(key) else { continue };
            due = due.min(piped.release(now));
            if !piped.has_peer() && now.since(piped.since) > LONELY {
                self.evict(key, Reason::PlainPeer);
            } else if piped.is_orphan && piped.is_empty() {
                self.evict(key, Reason::AgentGone);
            }
            self.report_pipe(key, now);
        }
        due
    }

    /// What a read has met that finds nothing in its `own` pipes. The others are looked at between two attempts.
    #[inline(always)]
    pub(super) fn miss_beside(&self, own: usize) -> Miss {
        if self.pipes.len() > own { Miss::Other } else { Miss::Nothing }
    }

    /// As [`express::read`](sidelane_lane::express::read).
    #[inline(never)]
    pub(crate) fn read_pipe_at_once(
        &mut self,
        key: SlotKey,
        buffer: &mut [u8],
        least: usize,
        spin: Spin<impl Fn() -> bool>,
    ) -> Result<usize, Miss> {
        let nothing = self.miss_beside(1);
        let piped = self.pipes.get(key).filter(|piped| piped.is_settled()).ok_or(Miss::Unusual)?;
        if piped.unread() == 0 {
            let (way, tail) = (piped.end.incoming(), piped.tail);
            let has_news = || {
                way.prefetch(tail);
                piped.end.has_news()
            };
            spin_for(&spin, has_news).then_some(()).ok_or(nothing)?;
        }
        let happened = piped.look();
        let is_enough = piped.unread() >= least && piped.reads_ring();
        let len = if is_enough { piped.read(&mut [IoSliceMut::new(buffer)], 0) } else { 0 };
        self.after_piping(key, happened);
        if len > 0 { Ok(len) } else { Err(Miss::Unusual) }
    }

    /// As [`express::send`](sidelane_lane::express::send), with all that must follow.
    #[inline(never)]
    pub(crate) fn write_pipe_at_once(&mut self, key: SlotKey, bytes: &[u8]) -> bool {
        let is_sent = self.pipes.get(key).is_some_and(|piped| piped.write_at_once(bytes));
        if is_sent {
            self.capture_piped(key, &[IoSlice::new(bytes)], bytes.len());
        }
        self.after_piping(key, 0);
        is_sent
    }

    /// Shows `sidelane dump` the first `len` bytes of `parts`, which have just gone into a pipe.
    #[inline(always)]
    pub(crate) fn capture_piped(&mut self, key: SlotKey, parts: &[IoSlice<'_>], len: usize) {
        self.core.wire.follow_capture(self.index, self.core.now);
        if let Some(piped) = self.pipes.get(key).filter(|piped| piped.start.is_some()) {
            self.core.wire.capture_piped(&piped.flow, (piped.head - len as u64, piped.tail), parts, len);
        }
    }
}

#[inline(always)]
pub(super) fn spin_for(spin: &Spin<impl Fn() -> bool>, has_news: impl Fn() -> bool) -> bool {
    (0..spin.looks).take_while(|look| *look == 0 || (spin.goes_on)()).any(|_| has_news())
}
