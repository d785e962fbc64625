//! Reading and writing a TCP connection.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use libc::{MSG_MORE, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use rustix::io::Errno;
use sidelane_flow::{Ending, Mode, Reason};
use sidelane_lane::{Direction, ready};

use super::transfer::{Begun, Clock, Transfer, transfer};
use crate::entry::Stop;
use crate::lane::{Engine, Sink, SlotKey, Times, scatter};
use crate::os::sys;
use crate::setup::settings;
use crate::state::place::Place;
use crate::state::record::Wreck;
use crate::state::set::Member;
use crate::state::socket::Socket;
use crate::visit::Visit;
use crate::{policy, runtime};
use sidelane_linux::received::{self, Received};

pub(super) fn read_stream(
    socket: &Arc<Socket>,
    parts: &mut [IoSliceMut<'_>],
    flags: i32,
    begun: Option<Begun>,
) -> Result<Received, Stop> {
    let wanted = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
    let mut read = Read { parts, flags, wanted, done: 0, time: Times::default(), left: 0 };
    transfer(socket, &mut read, flags, begun)?;
    let Times { software: time, hardware: hardware_time } = read.time;
    Ok(Received { len: read.done, time, hardware_time, left: read.left, ..Received::default() })
}

pub(super) fn write_stream(
    socket: &Arc<Socket>,
    parts: &[IoSlice<'_>],
    flags: i32,
    resumed: bool,
) -> Result<usize, Stop> {
    let wanted = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
    let has_rings = |lane| runtime::current().lanes.with_rings().iter().any(|other| other == lane);
    if policy::is_bulk_write(settings(), wanted)
        && matches!(socket.place.get(), Place::Lane(lane, _) if has_rings(lane))
    {
        runtime::current().let_go(socket, Reason::Bulk);
    }
    let mut write = Write { parts, flags, wanted, done: 0, resumed, must_leave: false };
    let outcome = transfer(socket, &mut write, flags, resumed.then(|| Begun::now(socket, Direction::Send, flags)));
    write.must_leave.then(|| runtime::current().let_go(socket, Reason::Unguarded));
    outcome.map(|()| write.done)
}

struct Read<'a, 'b> {
    parts: &'a mut [IoSliceMut<'b>],
    flags: i32,
    wanted: usize,
    done: usize,
    time: Times,
    left: u32,
}

impl Read<'_, '_> {
    /// Lends the buffers that are still empty.
    #[inline(always)]
    fn with_rest<R>(&mut self, fill: impl FnOnce(&mut [IoSliceMut<'_>]) -> R) -> R {
        if self.done == 0 {
            return fill(self.parts);
        }
        let mut skip = self.done;
        let rest = self.parts.iter_mut().map(|part| {
            let skipped = skip.min(part.len());
            skip -= skipped;
            IoSliceMut::new(&mut part[skipped..])
        });
        fill(&mut rest.collect::<Vec<_>>())
    }

    #[inline]
    fn is_satisfied(&self) -> bool {
        self.flags & MSG_WAITALL == 0 || self.done == self.wanted
    }

    /// Takes what the connection holds. Returns whether the call is complete.
    #[inline]
    fn take(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> bool {
        let tcp = engine.slots[key].kind.tcp();
        if tcp.connection.unread() == 0 {
            return tcp.connection.ending() == Ending::Closed;
        }
        if self.flags & MSG_PEEK != 0 {
            self.done = match self.flags & MSG_TRUNC {
                0 => tcp.connection.recv(self.parts, true),
                _ => tcp.connection.unread().min(self.wanted),
            };
            self.time = tcp.arrival(self.done);
            return self.is_satisfied() || tcp.connection.ending() == Ending::Closed;
        }
        let before = self.done;
        if self.flags & MSG_TRUNC == 0 {
            self.done += self.with_rest(|rest| tcp.connection.recv(rest, false));
        }
        while self.flags & MSG_TRUNC != 0 && self.done < self.wanted && tcp.connection.unread() > 0 {
            self.done += tcp.connection.recv_with(|bytes| bytes.len().min(self.wanted - self.done));
        }
        tcp.count(Direction::Receive, self.done - before);
        self.time = tcp.arrival(0);
        tcp.show(socket, 0);
        let (owes_update, ended) = (tcp.connection.wants_poll(), tcp.connection.ending() == Ending::Closed);
        engine.touch(key);
        if owes_update {
            engine.settle(time.now());
        }
        self.is_satisfied() || ended
    }

    /// The same, with what is still in the rings.
    #[inline]
    fn fetch(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> bool {
        let is_waiting = engine.slots[key].has_unread();
        if is_waiting {
            // More may be in the ring, and a short read would tell an edge-triggered reader that it is not.
            if engine.slots[key].kind.tcp().connection.unread() < self.wanted && engine.watch.pending() {
                engine.drive(time.now(), None);
            }
            return self.take(socket, engine, key, time);
        }
        let sink = match &mut *self.parts {
            [buffer] if self.flags & (MSG_PEEK | MSG_TRUNC) == 0 => {
                Some(Sink { key, buffer: &mut buffer[self.done..] })
            }
            _ => None,
        };
        let Some((len, _)) = engine.drive(time.now(), sink) else { return self.take(socket, engine, key, time) };
        self.done += len;
        let tcp = engine.slots[key].kind.tcp();
        tcp.count(Direction::Receive, len);
        self.time = tcp.arrival(0);
        if self.done < self.wanted && engine.watch.pending() {
            engine.drive(time.now(), None);
            self.take(socket, engine, key, time);
        }
        self.is_satisfied() || engine.slots[key].kind.tcp().connection.ending() == Ending::Closed
    }

    /// Takes what a pipe has, and what the kernel has of the bytes before those. Returns whether the call is complete.
    fn take_piped(&mut self, engine: &mut Engine, key: SlotKey) -> bool {
        let (Some(piped), flags) = (engine.pipes.get(key), self.flags) else { return false };
        self.done *= usize::from(flags & MSG_PEEK == 0);
        let happened = piped.look();
        let (mut has_any, mut reads_ring) = (false, piped.reads_ring());
        if !reads_ring && let Some((len, is_last)) = self.with_rest(|rest| piped.read_kernel(rest, flags)) {
            (self.done, has_any, reads_ring) = (self.done + len, true, is_last);
        }
        if reads_ring && piped.unread() > 0 {
            let len = self.with_rest(|rest| piped.read(rest, flags));
            (self.done, has_any) = (self.done + len, has_any || len > 0 || self.wanted == 0);
        }
        self.left = piped.unread() as u32;
        engine.after_piping(key, happened);
        has_any && self.is_satisfied()
    }
}

impl Transfer for Read<'_, '_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline]
    fn in_lane(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> Result<bool, Errno> {
        if engine.mode == Mode::Pipe {
            // The other pipes' news would keep a wait from beginning.
            engine.drive(time.now(), None);
            return Ok(self.take_piped(engine, key));
        }
        let is_complete = self.fetch(socket, engine, key, time);
        self.left = engine.slots[key].kind.tcp().left();
        Ok(is_complete)
    }

    fn in_kernel(&mut self, socket: &Socket, visit: &mut Visit) -> Result<Option<bool>, Errno> {
        let (fd, flags) = (socket.fd(), self.flags);
        if flags & (MSG_PEEK | MSG_WAITALL) == MSG_PEEK | MSG_WAITALL {
            self.done = 0;
            return Ok(None);
        }
        loop {
            // The error is for the next call, and reading would use it up.
            let is_drained = || rustix::io::ioctl_fionread(sys::borrow(fd)).unwrap_or(0) == 0;
            if self.done > 0 && sys::events(fd) & ready::ALWAYS != 0 && is_drained() {
                return Ok(Some(true));
            }
            let Received { len, time, hardware_time, left, .. } =
                match self.with_rest(|rest| received::receive(fd, rest, flags)) {
                    Err(Errno::AGAIN) => return Ok(Some(false)),
                    outcome => outcome?,
                };
            self.time = Times { software: time.or(self.time.software), hardware: hardware_time.or(self.time.hardware) };
            self.left = left;
            self.done += len;
            if flags & MSG_PEEK == 0 {
                visit.count(Direction::Receive, len, None);
            }
            if len == 0 || self.is_satisfied() {
                return Ok(Some(true));
            }
        }
    }

    fn in_wreck(&mut self, wreck: &mut Wreck) -> Result<(), Errno> {
        if wreck.unread.is_empty() && self.done == 0 {
            return wreck.error.take().map_or(Ok(()), Err);
        }
        if self.flags & MSG_PEEK != 0 {
            self.done = 0;
        }
        let len = match self.flags & MSG_TRUNC {
            0 => self.with_rest(|rest| scatter(wreck.unread.as_slices().into(), rest)),
            _ => wreck.unread.len().min(self.wanted - self.done),
        };
        self.done += len;
        if self.flags & MSG_PEEK == 0 {
            wreck.unread.drain(..len);
        }
        self.left = (wreck.unread.len() as u32).max(1);
        Ok(())
    }

    #[inline]
    fn has_progress(&self) -> bool {
        self.done > 0
    }
}

struct Write<'a, 'b> {
    parts: &'a [IoSlice<'b>],
    flags: i32,
    wanted: usize,
    done: usize,
    /// Whether the application's call had moved bytes before this write.
    resumed: bool,
    /// Whether it has left bytes in a lane that [may hold none](Engine::writes_through).
    must_leave: bool,
}

impl Write<'_, '_> {
    /// Lends the bytes that are still to go.
    #[inline(always)]
    fn with_rest<R>(&self, send: impl FnOnce(&[IoSlice<'_>]) -> R) -> R {
        match self.parts {
            _ if self.done == 0 => send(self.parts),
            [bytes] => send(&[IoSlice::new(&bytes[self.done..])]),
            _ => {
                let mut copy = self.parts.to_vec();
                let mut rest = &mut copy[..];
                IoSlice::advance_slices(&mut rest, self.done);
                send(rest)
            }
        }
    }

    /// Writes what a pipe has room for. Returns whether the call is complete.
    fn put_piped(&mut self, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> Result<bool, Errno> {
        let now = time.now();
        engine.drive(now, None);
        while let Some(piped) = engine.pipes.get(key) {
            let outcome = self.with_rest(|rest| piped.write(rest, self.wanted - self.done, self.flags, now));
            let len = outcome.unwrap_or(0);
            let (is_leaving, is_short) = (piped.leaves.is_some(), self.done + len < self.wanted);
            self.with_rest(|rest| engine.capture_piped(key, rest, len));
            // Room that has come since is news for a caller who has been refused.
            engine.after_piping(key, u32::from(is_short) * ready::OUT);
            self.done += outcome?;
            if !is_short && (len > 0 || !is_leaving) {
                return Ok(true);
            }
            if is_leaving || engine.slots[key].socket.readiness() & ready::OUT == 0 {
                break;
            }
        }
        Ok(false)
    }
}

impl Transfer for Write<'_, '_> {
    const DIRECTION: Direction = Direction::Send;

    #[inline]
    fn in_lane(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> Result<bool, Errno> {
        if engine.mode == Mode::Pipe {
            return self.put_piped(engine, key, time);
        }
        if engine.catch_up() && engine.slots[key].must_leave().is_some() {
            return Ok(false);
        }
        let mut has_driven = false;
        loop {
            let tcp = engine.slots[key].kind.tcp();
            let more = self.flags & MSG_MORE != 0;
            // A buffer that has filled takes nothing until `poll` would call it writable.
            let taken = match tcp.wants_room && self.wanted > 0 && !tcp.connection.writable() {
                true => 0,
                false => self.with_rest(|rest| engine.send(key, rest, more)),
            };
            let (writes_through, tcp) = (engine.writes_through, engine.slots[key].kind.tcp());
            writes_through.then(|| tcp.connection.hurry());
            self.done += taken;
            tcp.wants_room |= self.done < self.wanted;
            if taken > 0 {
                tcp.count(Direction::Send, taken);
            } else if has_driven {
                tcp.show(socket, 0);
                return Ok(false);
            }
            time.0 = Some(engine.after_send(key));
            self.must_leave = engine.slots[key].eviction == Some(Reason::Unguarded);
            if self.done == self.wanted {
                return Ok(true);
            }
            has_driven = true;
        }
    }

    fn in_kernel(&mut self, socket: &Socket, visit: &mut Visit) -> Result<Option<bool>, Errno> {
        // The error is for the next call, and writing would use it up.
        if (self.done > 0 || self.resumed) && sys::events(socket.fd()) & ready::ALWAYS != 0 {
            return Ok(Some(true));
        }
        let len = match self.with_rest(|rest| sys::send(socket.fd(), rest, None, self.flags)) {
            Err(Errno::AGAIN) => return Ok(Some(false)),
            outcome => outcome?,
        };
        self.done += len;
        visit.count(Direction::Send, len, None);
        Ok(Some(self.done == self.wanted))
    }

    fn in_wreck(&mut self, wreck: &mut Wreck) -> Result<(), Errno> {
        if self.done > 0 || self.resumed {
            return Ok(());
        }
        Err(wreck.error.take().unwrap_or_else(|| {
            if self.flags & MSG_NOSIGNAL == 0 {
                sys::raise_broken_pipe();
            }
            Errno::PIPE
        }))
    }

    #[inline]
    fn has_progress(&self) -> bool {
        self.done > 0
    }
}
