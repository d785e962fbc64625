//! The usual send and receive: one buffer, plain flags, and a socket in a lane.
//!
//! All that can be checked is checked before the spin, which keeps the lane's lock for as long as no other thread asks
//! for it. So little more than a copy is left between a frame and the caller. The lock also keeps the socket alive and
//! open, which saves counting references. Whatever is unusual goes on along the general path.

use std::io::{IoSlice, IoSliceMut};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_WAITALL};
use rustix::io::Errno;
use sidelane_flow::{Mode, Protocol};

use super::busy_wait::{BusyWait, Ended, Next};
use super::datagram::{self, Destination, Taken};
use super::general::{receive_anyhow, send_anyhow};
use super::transfer::{MSG_FOLLOWING, MSG_IGNORED, MSG_WARM};
use crate::entry::Stop;
use crate::lane::{Driver, SlotKey, Spin};
use crate::state::candidates::canonical;
use crate::state::place::{Place, Whereabouts};
use crate::state::socket::Socket;
use crate::{runtime, thread};
use sidelane_linux::received::Received;

/// Receives as `recvmsg` does with these `MSG_*` flags.
#[inline]
pub fn receive(socket: &Arc<Socket>, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Stop> {
    if let [buffer] = parts
        && let Some(held) = Held::of(socket)
    {
        return held.receive(buffer, flags, |_, received| *received);
    }
    receive_anyhow(socket, parts, flags, None)
}

/// Sends as `sendmsg` does with these `MSG_*` flags. An established connection ignores `destination`.
#[inline]
pub fn send(socket: &Arc<Socket>, parts: &[IoSlice<'_>], destination: &Destination, flags: i32) -> Result<usize, Stop> {
    if let ([bytes], Destination { to, source: None, interface: 0, traffic_class: None, segment_size: None }) =
        (parts, destination)
        && let Some(held) = Held::of(socket)
    {
        return held.send(bytes, *to, flags);
    }
    send_anyhow(socket, parts, destination, flags)
}

/// Where a socket was last seen. It may be out of date, or of another socket.
#[derive(Default)]
pub struct Hint(Whereabouts);

impl Hint {
    /// One that leads nowhere. All its bits are zero.
    pub const fn new() -> Self {
        Self(Whereabouts::new())
    }

    /// Notes where `socket` is now.
    #[inline]
    pub fn follow(&self, socket: &Socket) {
        self.0.follow(&socket.place);
    }

    /// Whether it names a lane.
    #[inline(always)]
    pub fn leads_to_lane(&self) -> bool {
        matches!(self.0.get(), Place::Lane(..))
    }

    /// As [`send`], if it leads to a socket that `is_sought`. That is asked while the socket cannot go away.
    /// `peer` gives the address that the call names, if any, or else refuses the short way.
    #[inline(always)]
    pub fn send(
        &self,
        is_sought: impl FnOnce(&Arc<Socket>) -> bool,
        bytes: &[u8],
        flags: i32,
        peer: impl FnOnce(&Socket) -> Option<Option<SocketAddr>>,
    ) -> Option<Result<usize, Stop>> {
        let held = Held::at(self.0.get(), is_sought)?;
        match peer(held.socket()) {
            Some(to) => Some(held.send(bytes, to, flags)),
            None => held.release(None),
        }
    }

    /// As [`receive`], on the terms of [`Hint::send`]. `finish` makes of the outcome what the caller needs,
    /// and the compiler leaves out the rest.
    #[inline(always)]
    pub fn receive<R>(
        &self,
        is_sought: impl FnOnce(&Arc<Socket>) -> bool,
        buffer: &mut [u8],
        flags: i32,
        finish: impl Fn(&Socket, &Received) -> R,
    ) -> Option<Result<R, Stop>> {
        Some(Held::at(self.0.get(), is_sought)?.receive(buffer, flags, finish))
    }
}

/// A socket, held still in its lane. It has no destructor, which keeps it in registers: each method lets the lane go.
#[must_use]
struct Held {
    engine: ManuallyDrop<Driver>,
    key: SlotKey,
}

impl Held {
    #[inline(always)]
    fn of(socket: &Arc<Socket>) -> Option<Self> {
        Self::at(socket.place.get(), |found| Arc::ptr_eq(found, socket))
    }

    #[inline(always)]
    fn at(place: Place, is_sought: impl FnOnce(&Arc<Socket>) -> bool) -> Option<Self> {
        let Place::Lane(lane, key) = place else { return None };
        let held = Self { engine: ManuallyDrop::new(runtime::current().lanes.all[lane].lock()?), key };
        match held.engine.slots.get(key) {
            Some(slot) if is_sought(&slot.socket) && slot.must_leave().is_none() => Some(held),
            _ => held.release(None),
        }
    }

    #[inline(always)]
    fn socket(&self) -> &Arc<Socket> {
        &self.engine.slots[self.key].socket
    }

    #[inline(always)]
    fn release<R>(self, result: R) -> R {
        ManuallyDrop::into_inner(self.engine).unlock();
        result
    }

    #[inline(always)]
    fn send(mut self, bytes: &[u8], to: Option<SocketAddr>, flags: i32) -> Result<usize, Stop> {
        let is_plain = flags & !(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_WARM) == 0 && !self.engine.catch_up();
        if self.engine.mode == Mode::Pipe {
            let is_sent = (is_plain && flags & MSG_WARM == 0)
                && match self.socket().protocol() {
                    Protocol::Tcp => self.engine.write_pipe_at_once(self.key, bytes),
                    Protocol::Udp => self.engine.send_piped_at_once(self.key, bytes, to.map(canonical)),
                };
            if is_sent {
                return self.release(Ok(bytes.len()));
            }
        } else if is_plain && self.engine.send_at_once(self.key, bytes, to.map(canonical), flags & MSG_WARM != 0) {
            let now = self.engine.after_send(self.key);
            self.engine.lane().note_driven(now);
            return self.release(Ok(bytes.len()));
        }
        let (socket, destination) = (self.socket().clone(), Destination { to, ..Destination::default() });
        send_anyhow(&self.release(socket), &[IoSlice::new(bytes)], &destination, flags)
    }

    #[inline(always)]
    fn receive<R>(
        mut self,
        buffer: &mut [u8],
        flags: i32,
        finish: impl Fn(&Socket, &Received) -> R,
    ) -> Result<R, Stop> {
        let (thread, key, lane) = (thread::current(), self.key, self.engine.lane());
        self.engine.note_reader(key, thread.shard());
        let slot = &self.engine.slots[key];
        let is_plain = flags & !(MSG_DONTWAIT | MSG_WAITALL | MSG_IGNORED | MSG_FOLLOWING) == 0;
        let (protocol, least) = (slot.socket.protocol(), if flags & MSG_WAITALL == 0 { 1 } else { buffer.len() });
        // Each way calls `finish` by itself: an outcome that they shared would have to be built in full.
        let (socket, outcome) = if !is_plain || buffer.is_empty() || slot.wants_marks {
            self.receive_anyhow(buffer, flags)
        } else if slot.has_unread() {
            if protocol == Protocol::Udp {
                if let Some(taken) = self.engine.receive_waiting(key, buffer) {
                    return Ok(self.end_datagram(&taken, &finish));
                }
            } else if let Some(len) = self.engine.read_waiting(key, buffer, least) {
                let left = self.engine.slots[key].kind.tcp().left();
                return Ok(self.end(Received { len, left, ..Received::default() }, &finish));
            }
            self.receive_anyhow(buffer, flags)
        } else {
            let mut wait = BusyWait::begin(&mut self.engine, key, lane, thread, flags);
            loop {
                let spin = Spin { looks: wait.looks, goes_on: || !lane.engine.raw.is_wanted() };
                let miss = match protocol {
                    Protocol::Tcp if self.engine.mode == Mode::Pipe => {
                        match self.engine.read_pipe_at_once(key, buffer, least, spin) {
                            Ok(len) => {
                                let left = self.engine.pipes.get(key).map_or(0, |piped| piped.unread() as u32);
                                return Ok(self.end(Received { len, left, ..Received::default() }, &finish));
                            }
                            Err(miss) => miss,
                        }
                    }
                    Protocol::Tcp => match self.engine.read_at_once(key, buffer, least, spin) {
                        Ok(len) => return Ok(self.end(Received { len, ..Received::default() }, &finish)),
                        Err(miss) => miss,
                    },
                    Protocol::Udp if self.engine.mode == Mode::Pipe => {
                        match self.engine.receive_piped_at_once(key, buffer, spin) {
                            Ok(taken) => return Ok(self.end_datagram(&taken, &finish)),
                            Err(miss) => miss,
                        }
                    }
                    Protocol::Udp => match self.engine.receive_at_once(key, buffer, spin) {
                        Ok(taken) => return Ok(self.end_datagram(&taken, &finish)),
                        Err(miss) => miss,
                    },
                };
                match wait.pause(&mut self.engine, key, miss) {
                    Next::Attempt => {}
                    Next::GiveUp => return self.release(Err(Errno::AGAIN.into())),
                    Next::LetGo(aside) => {
                        match wait.let_go(ManuallyDrop::into_inner(self.engine), key, aside, buffer) {
                            Continue(engine) => self.engine = ManuallyDrop::new(engine),
                            Break(ended) => break ended,
                        }
                    }
                }
            }
        };
        outcome.map(|received| finish(&socket, &received))
    }

    #[inline(always)]
    fn receive_anyhow(self, buffer: &mut [u8], flags: i32) -> Ended {
        let socket = self.socket().clone();
        let outcome = receive_anyhow(self.release(&socket), &mut [IoSliceMut::new(buffer)], flags, None);
        (socket, outcome)
    }

    #[inline(always)]
    fn end<R>(self, received: Received, finish: &impl Fn(&Socket, &Received) -> R) -> R {
        let result = finish(self.socket(), &received);
        self.release(result)
    }

    #[inline(always)]
    fn end_datagram<R>(self, (len, flow, marks): &Taken, finish: &impl Fn(&Socket, &Received) -> R) -> R {
        let received = Received { len: *len, ..datagram::origin(&self.engine, self.key, flow, marks) };
        self.end(received, finish)
    }
}
