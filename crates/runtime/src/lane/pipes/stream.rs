//! One end of a local connection whose bytes go through a pipe.
//!
//! Its kernel socket stays as it is, and idle. Each way begins *in the kernel*: its writer turns to the ring once the other end has
//! joined, and says after how many bytes. Its reader takes that many from the kernel first. Whatever else happens to the
//! connection ends the pipe, and is then the kernel's to tell.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{MSG_MORE, MSG_PEEK, MSG_TRUNC};
use rustix::io::Errno;
use sidelane_flow::{Counters, Flow, Options, Reason, Time};
use sidelane_lane::ready;
use sidelane_linux::received;
use sidelane_linux::socket::{progress, push};
use sidelane_ring::pipe::{Closed, Head, PIPE_BYTES};

use super::end::{End, NOTHING, PipeBell};
use crate::os::sys;
use crate::state::socket::Socket;

/// The most that a buffer counts for whose size the kernel has chosen. Together they fit in the ring.
const TUNED_WINDOW: u32 = 256 << 10;
const TUNED_SEND_BUFFER: u32 = PIPE_BYTES as u32 - TUNED_WINDOW;
/// The kernel allows no smaller one.
const LEAST_WINDOW: u32 = 2048;
/// A cork holds fewer bytes than a loopback segment has at the least, and for as long as the kernel's does.
const CORK: (u64, Duration) = (32 << 10, Duration::from_millis(200));

pub(crate) struct Piped {
    pub(crate) end: Arc<End>,
    pub(crate) flow: Flow,
    pub(crate) socket: Arc<Socket>,
    pub(crate) bell: Arc<PipeBell>,
    /// Why it must be handed back, once it must.
    pub(crate) leaves: Option<Reason>,
    /// Whether the agent that would end it has gone.
    pub(crate) is_orphan: bool,
    pub(crate) since: Time,
    /// What it has carried since that was last reported.
    pub(crate) counters: Counters,
    /// See [`sidelane_linux::socket::Progress::syn`].
    pub(crate) syn: u64,
    /// How many bytes it has given the kernel, once it writes to the ring.
    pub(crate) start: Option<u64>,
    pub(crate) head: u64,
    /// The outgoing tail, as of the last look.
    taken: u64,
    /// What the sender's own buffer adds to the peer's window.
    send_buffer: u32,
    pub(crate) options: Options,
    is_corked: bool,
    /// From which position on bytes are held back, and until when.
    held: Option<(u64, Time)>,
    pub(crate) tail: u64,
    /// How many bytes the kernel has yet to give, once the peer writes to the ring.
    owed: Option<u64>,
    /// The kernel's events, for a way that is still there.
    kernel: u32,
}

impl Piped {
    pub(crate) fn new(
        socket: Arc<Socket>,
        (end, bell): (End, PipeBell),
        (flow, syn, options): (Flow, u64, &Options),
        now: Time,
    ) -> Self {
        let (end, bell) = (Arc::new(end), Arc::new(bell));
        let (leaves, is_orphan, counters, start, owed) = Default::default();
        let (head, taken, send_buffer, is_corked, held, tail, kernel) = Default::default();
        #[rustfmt::skip]
        let mut piped = Self {
            end, flow, socket, bell, leaves, is_orphan, since: now, counters, syn, start, head, taken, send_buffer,
            options: *options, is_corked, held, tail, owed, kernel,
        };
        piped.set_options(options);
        piped.end.join();
        piped
    }

    pub(crate) fn set_options(&mut self, options: &Options) {
        let size = |bytes: u32, is_locked, most| if is_locked { bytes } else { bytes.min(most) };
        let send_buffer = size(options.send_buffer, options.is_send_buffer_locked, TUNED_SEND_BUFFER);
        self.send_buffer = send_buffer.min(options.unsent_limit.unwrap_or(u32::MAX));
        (self.options, self.is_corked) = (*options, options.cork);
        self.end.incoming().set_window(size(options.receive_buffer, options.is_receive_buffer_locked, TUNED_WINDOW));
    }

    /// Whether the kernel has no part in either way any more.
    #[inline(always)]
    pub(crate) fn is_settled(&self) -> bool {
        self.start.is_some() && self.owed == Some(0)
    }

    pub(crate) fn has_peer(&self) -> bool {
        self.end.incoming().head().has_joined()
    }

    #[cold]
    fn leave(&mut self, reason: Reason) {
        self.leaves.get_or_insert(reason);
    }

    /// What the incoming ring holds, by the last look.
    #[inline(always)]
    pub(crate) fn unread(&self) -> usize {
        Head(self.end.seen.load(Relaxed)).position().saturating_sub(self.tail).min(PIPE_BYTES as u64) as usize
    }

    /// The bytes that it has sent and received, and how long it has been idle if it was so for `idle` at the last report.
    pub(crate) fn totals(&self, idle: Duration) -> ([u64; 2], Duration) {
        ([self.head, self.tail + self.unread() as u64], idle * (self.counters == Counters::default()).into())
    }

    /// The bytes that the peer's window has no room for.
    pub(crate) fn unsent(&mut self) -> usize {
        let held = self.held.map_or(0, |(from, _)| (self.head - from) as usize);
        self.look_at_tail().saturating_sub(self.end.outgoing().window() as usize).max(held)
    }

    pub(crate) fn is_empty(&mut self) -> bool {
        self.unread() == 0 && self.look_at_tail() == 0
    }

    /// Returns how many bytes the peer has yet to read.
    #[inline]
    fn look_at_tail(&mut self) -> usize {
        self.taken = self.end.outgoing().tail().clamp(self.taken, self.head);
        (self.head - self.taken) as usize
    }

    fn buffers(&self) -> usize {
        self.send_buffer as usize + self.end.outgoing().window().max(LEAST_WINDOW) as usize
    }

    /// Looks at the incoming head. Returns the events that are news.
    #[inline(always)]
    pub(crate) fn look(&mut self) -> u32 {
        let (head, seen) = (self.end.incoming().head(), Head(self.end.seen.load(Relaxed)));
        self.end.seen.store(head.0, Relaxed);
        if head.is_closed() || !self.is_settled() {
            self.follow_peer(head);
        }
        u32::from(head.position() != seen.position()) * ready::IN
    }

    #[cold]
    fn follow_peer(&mut self, head: Head) {
        if head.is_closed() {
            self.leave(Reason::Unpiped);
            return self.ask_kernel();
        }
        // With a full socket, the ring would add to a backlog that nothing bounds.
        let starts = self.start.is_none() && head.has_joined() && self.kernel & ready::OUT != 0;
        let has_started = self.owed.is_none() && head.has_started();
        if starts || has_started {
            let Some(progress) = progress(sys::borrow(self.socket.fd())).ok().filter(|it| it.established) else {
                return self.leave(Reason::Unpiped);
            };
            if starts {
                // No later write will move what the kernel holds back.
                (progress.info.tcpi_notsent_bytes > 0).then(|| push(sys::borrow(self.socket.fd())));
                self.end.outgoing().begin(*self.start.insert(progress.written - self.syn));
            }
            if has_started {
                self.owe(self.end.incoming().start().saturating_sub(progress.read));
            }
        }
    }

    fn owe(&mut self, bytes: u64) {
        self.owed = Some(bytes);
        // No answer will carry the last acknowledgement.
        (bytes == 0).then(|| rustix::net::sockopt::set_tcp_quickack(sys::borrow(self.socket.fd()), true));
    }

    pub(crate) fn ask_kernel(&mut self) {
        let asked = ready::IN | ready::OUT | ready::PEER_CLOSED | libc::POLLPRI as u32;
        self.kernel = sys::events_among(self.socket.fd(), asked as i16);
        // Bytes that come by the kernel after the ring's were written unseen.
        if self.kernel & !(ready::IN | ready::OUT) != 0 || (self.kernel & ready::IN != 0 && self.owed == Some(0)) {
            self.leave(Reason::Unpiped);
        }
    }

    /// Follows a ring of the bell, and asks for the next. So a sleeper always has one to come, or one that is unheard.
    pub(crate) fn answer_bell(&mut self) {
        if !self.bell.silence() {
            self.leave(Reason::Unpiped);
            self.ask_kernel();
        }
        self.end.incoming().await_bytes();
    }

    /// Brings the socket's readiness up to date. `happened` has the events that are news even if they held before.
    #[inline(always)]
    pub(crate) fn show(&mut self, happened: u32) {
        let mut readiness = (u32::from(self.unread() > 0) * ready::IN) | ready::OUT;
        if !self.is_settled() || self.leaves.is_some() || self.is_filling() {
            readiness = self.unusual_readiness();
        }
        self.socket.publish(readiness, happened & readiness);
    }

    /// Whether it may not be writable, or was not.
    #[inline(always)]
    fn is_filling(&self) -> bool {
        let surely_writable = (u64::from(self.send_buffer.min(TUNED_SEND_BUFFER)) + u64::from(LEAST_WINDOW)) * 2 / 3;
        self.head - self.taken > surely_writable || self.end.awaited.load(Relaxed) != NOTHING
    }

    #[inline(never)]
    fn unusual_readiness(&mut self) -> u32 {
        let is_readable = self.unread() > 0 && (self.owed == Some(0) || self.leaves.is_some());
        let of_kernel = match self.leaves {
            Some(_) => u32::MAX,
            None => (u32::from(self.owed != Some(0)) * ready::IN) | (u32::from(self.start.is_none()) * ready::OUT),
        };
        let is_writable = self.start.is_some() && self.is_writable();
        (self.kernel & of_kernel) | (u32::from(is_readable) * ready::IN) | (u32::from(is_writable) * ready::OUT)
    }

    /// As on the kernel, that takes a third of the buffers. Otherwise it asks for the bell.
    fn is_writable(&mut self) -> bool {
        let most = self.buffers().min(PIPE_BYTES) * 2 / 3;
        if self.look_at_tail() > most {
            let awaited = self.head - most as u64;
            self.end.awaited.store(awaited, Relaxed);
            self.end.outgoing().await_room(awaited);
            if self.look_at_tail() > most {
                return false;
            }
        }
        self.end.awaited.store(NOTHING, Relaxed);
        true
    }

    /// Reads what the kernel has of the bytes before the ring's. Gives `None` if there are none just now, and otherwise
    /// also whether the ring's come next.
    pub(crate) fn read_kernel(&mut self, parts: &mut [IoSliceMut<'_>], flags: i32) -> Option<(usize, bool)> {
        self.ask_kernel();
        if self.leaves.is_some() || self.kernel & ready::IN == 0 {
            return None;
        }
        let len = received::receive(self.socket.fd(), parts, flags & (MSG_PEEK | MSG_TRUNC)).ok()?.len;
        let (left, is_last) = (self.owed.map(|owed| owed.saturating_sub(len as u64)), self.owed == Some(len as u64));
        if flags & MSG_PEEK == 0 {
            self.ask_kernel();
            left.inspect(|left| self.owe(*left));
        }
        // More than was owed are the ring's own, which the agent has flushed meanwhile.
        Some((len, is_last))
    }

    #[inline(always)]
    pub(crate) fn reads_ring(&self) -> bool {
        self.owed == Some(0) && self.leaves.is_none()
    }

    /// Reads what the ring held at the last look.
    #[inline(always)]
    pub(crate) fn read(&mut self, parts: &mut [IoSliceMut<'_>], flags: i32) -> usize {
        let way = self.end.incoming();
        let len = match flags & MSG_TRUNC {
            0 => way.peek(self.tail, self.unread(), parts),
            _ => self.unread().min(parts.iter().fold(0, |sum, part| sum.saturating_add(part.len()))),
        };
        if len == 0 || flags & MSG_PEEK != 0 {
            return len;
        }
        match way.consume(self.tail + len as u64) {
            Ok(rings) => rings.then(|| self.bell.ring()),
            Err(Closed) => {
                self.leave(Reason::Unpiped);
                return 0;
            }
        };
        self.tail += len as u64;
        self.counters += Counters::received(len);
        len
    }

    /// Writes as much of the first `len` bytes as there is room for, wherever the way is.
    pub(crate) fn write(&mut self, parts: &[IoSlice<'_>], len: usize, flags: i32, now: Time) -> Result<usize, Errno> {
        if self.start.is_none() {
            self.ask_kernel();
            let happened = self.look();
            self.show(happened);
        }
        if self.leaves.is_some() {
            return Ok(0);
        }
        if self.start.is_none() {
            let sent = sys::send(self.socket.fd(), parts, None, flags);
            self.ask_kernel();
            return sent.or_else(|errno| if errno == Errno::AGAIN { Ok(0) } else { Err(errno) });
        }
        let room = self.buffers().min(PIPE_BYTES).saturating_sub(self.look_at_tail());
        // The kernel would take more, or begin to time the wait.
        if room < len && (self.buffers() > PIPE_BYTES || self.options.user_timeout.is_some()) {
            self.leave(Reason::Bulk);
            return Ok(0);
        }
        let (from, until) = self.held.unwrap_or((self.head, now + CORK.1));
        let holds = (self.is_corked || flags & MSG_MORE != 0) && room > len && self.head - from + (len as u64) < CORK.0;
        let was_holding = std::mem::replace(&mut self.held, holds.then_some((from, until))).is_some();
        Ok(if room.min(len) > 0 || was_holding { self.put(parts, room.min(len)) } else { 0 })
    }

    /// Follows `TCP_CORK`.
    pub(crate) fn set_cork(&mut self, is_on: bool) {
        self.is_corked = is_on;
        (!is_on).then(|| self.release(Time::NEVER));
    }

    /// Shows the peer what is held back, if that is due by `now`. Otherwise returns when it is.
    pub(crate) fn release(&mut self, now: Time) -> Time {
        self.held.take_if(|(_, until)| *until <= now).map(|_| self.put(&[], 0));
        self.held.map_or(Time::NEVER, |(_, until)| until)
    }

    /// Writes all of `bytes` or none, if that needs no look at the peer's words.
    #[inline(always)]
    pub(crate) fn write_at_once(&mut self, bytes: &[u8]) -> bool {
        let fits = self.head - self.taken + bytes.len() as u64 <= self.send_buffer.min(TUNED_SEND_BUFFER).into();
        let is_open = self.start.is_some() && !self.is_corked && self.held.is_none();
        fits && is_open && !bytes.is_empty() && self.put(&[IoSlice::new(bytes)], bytes.len()) > 0
    }

    #[inline(always)]
    fn put(&mut self, parts: &[IoSlice<'_>], len: usize) -> usize {
        if self.end.outgoing().is_cold(self.head) && self.look_at_tail() == 0 {
            self.end.outgoing().rewind(self.head);
        }
        match self.end.outgoing().write(self.head, parts, len, self.held.map(|(from, _)| from)) {
            Ok(rings) => rings.then(|| self.bell.ring()),
            Err(Closed) => {
                self.leave(Reason::Unpiped);
                return 0;
            }
        };
        self.head += len as u64;
        (len > 0).then(|| self.counters += Counters::sent(len));
        len
    }
}
