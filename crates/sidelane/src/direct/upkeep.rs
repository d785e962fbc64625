//! The work between frames: timers, closing, the agent's notices, and the events that are not lent from a frame.

use std::cmp::Reverse;
use std::io::{self, IoSliceMut};

use sidelane_control::{Notice, Request};
use sidelane_flow::{Ending, Protocol, Reason, Time};
use sidelane_stack::{Closing, TIME_WAIT, Trouble};
use slotmap::DefaultKey as Key;

use super::sockets::{Holder, State, Tcp};
use super::{Event, Sockets, Stream};
use crate::lease::refused;

/// The most streams in TIME-WAIT. Each that connected holds a port, and with it one of the agent's descriptors.
const MOST_REMAINS: usize = 512;

impl Sockets {
    /// Does all that was put off, and runs the timers.
    pub(super) fn settle(&mut self, now: Time) {
        self.now = now;
        let is_turn = self.lease.take_turn(now);
        if is_turn {
            self.obey();
        }
        self.look_aside(is_turn);
        if self.lease.watch.missed() != self.missed {
            self.evict_unsteerable();
        }
        while self.next_duty() <= now
            && let Some(Reverse((time, key))) = self.timers.pop()
        {
            if let Some(tcp) = self.streams.get_mut(key).filter(|tcp| tcp.armed == time) {
                tcp.armed = Time::NEVER;
                tcp.touch(key, &mut self.dirty);
            }
        }
        while let Some(key) = self.dirty.pop() {
            if self.streams.contains_key(key) {
                self.tend(key);
            }
        }
        self.wire.kick();
        self.wire.tidy();
        if !self.strays.is_empty() {
            // Without an agent their senders repeat them, and nothing is steered any more.
            let _ = self.lease.call(&Request::Reinject(std::mem::take(&mut self.strays)), &[]);
        }
        self.is_unsettled = false;
    }

    #[inline]
    pub(super) fn next_duty(&self) -> Time {
        self.timers.peek().map_or(Time::NEVER, |Reverse((time, _))| *time)
    }

    #[cold]
    fn obey(&mut self) {
        while let Some(notice) = self.lease.notice() {
            let Notice::HandBack { flows, reason } = notice else { continue };
            for flow in flows {
                match self.flows.get(&flow) {
                    _ if flow.protocol() == Protocol::Udp => _ = self.doubt_peer(&flow),
                    Some(&key) if self.streams[key].is_adopted() => self.evict(key, reason),
                    Some(&key) => {
                        self.streams[key].route_at = self.now;
                        self.touch(key);
                    }
                    None => {}
                }
            }
        }
        if let Some(reason) = self.lease.ended {
            for key in self.keys() {
                if self.streams[key].is_adopted() { self.evict(key, reason) } else { self.fail(key, refused(reason)) }
            }
            self.forget_udp();
            self.wire.ledger.end(reason);
            self.lease.hang_up();
        }
    }

    /// Polls one stream, and sets its timer.
    fn tend(&mut self, key: Key) {
        let now = self.now;
        if self.streams[key].route_at <= now
            && let Err(error) = self.route(key)
        {
            return self.fail(key, error);
        }
        let tcp = &mut self.streams[key];
        tcp.is_dirty = false;
        let deadline = match &mut tcp.state {
            State::Resolving if tcp.expiry <= now => return self.fail(key, io::ErrorKind::HostUnreachable),
            _ if tcp.expiry <= now => return self.discard(key),
            State::Resolving | State::TimeWait(_) => Time::NEVER,
            State::Opening(handshake) => match handshake.poll(now, &mut self.wire) {
                Some(deadline) => deadline,
                None => return self.fail(key, io::ErrorKind::TimedOut),
            },
            State::Open(connection) => {
                let fin =
                    tcp.closing.as_mut().map_or(Time::NEVER, |closing| closing.poll(connection, now, &mut self.wire));
                let deadline = fin.min(connection.poll(now, &mut self.wire));
                let is_plain = connection.unread() == 0
                    && connection.ending() == Ending::Open
                    && connection.trouble().is_none()
                    && !(tcp.is_new || tcp.wants_room);
                if !is_plain && !self.review(key) {
                    return;
                }
                deadline
            }
        };
        // A busy stream moves its deadline with every message, nearly always later. A timer that fires early is cheaper.
        let tcp = &mut self.streams[key];
        tcp.report(&mut self.wire.ledger);
        let deadline = deadline.min(tcp.expiry).min(tcp.route_at);
        if deadline < tcp.armed {
            tcp.armed = deadline;
            self.timers.push(Reverse((deadline, key)));
        }
    }

    /// Acts on what has become of an open stream. Returns whether it is still there.
    fn review(&mut self, key: Key) -> bool {
        let tcp = &mut self.streams[key];
        let State::Open(connection) = &tcp.state else { return true };
        let (ending, is_over) = (connection.ending(), tcp.closing.as_ref().is_some_and(Closing::is_acknowledged));
        match (connection.trouble(), tcp.holder) {
            (Some(Trouble::TimedOut), _) => self.fail(key, io::ErrorKind::TimedOut),
            (Some(Trouble::Loss), _) if tcp.is_adopted() => self.evict(key, Reason::Loss),
            (Some(Trouble::Urgent), _) => self.fail(key, refused(Reason::UrgentData)),
            (_, Holder::Application) => self.eventful.push_back(key),
            _ if matches!(ending, Ending::Reset { .. }) => self.discard(key),
            // RFC 2525, section 2.17: the peer must learn that its data was not read.
            (_, Holder::Nobody) if connection.unread() > 0 => {
                tcp.closing = None;
                self.discard(key);
            }
            (_, Holder::Nobody) if is_over && ending == Ending::Closed => {
                match tcp.closing.as_ref().and_then(|closing| closing.time_wait(connection)) {
                    Some(remains) => {
                        tcp.retire(&mut self.wire.ledger);
                        (tcp.state, tcp.expiry) = (State::TimeWait(Box::new(remains)), self.now + TIME_WAIT);
                        self.remains.push_back(key);
                        if self.remains.len() > MOST_REMAINS
                            && let Some(oldest) = self.remains.pop_front()
                        {
                            self.discard(oldest);
                        }
                    }
                    None => self.discard(key),
                }
            }
            _ => {}
        }
        self.streams.contains_key(key)
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        !(self.eventful.is_empty() && self.events.is_empty() && self.kernel_due.is_empty())
    }

    /// The next event that is not lent from a frame. Its bytes are put in `scratch`.
    pub(super) fn next_event<'a>(&mut self, scratch: &'a mut [u8]) -> Option<Event<'a>> {
        if let Some(event) = self.events.pop_front() {
            return Some(event);
        }
        while let Some(key) = self.eventful.pop_front() {
            let stream = Stream(key);
            let Some(tcp) = self.streams.get_mut(key).filter(|tcp| tcp.holder == Holder::Application) else { continue };
            let Tcp { state: State::Open(connection), is_new, has_finished, wants_room, .. } = tcp else { continue };
            let ending = connection.ending();
            let is_closed = matches!(ending, Ending::Closed | Ending::Reset { closed: true });
            let event = if std::mem::take(is_new) {
                Event::Connected(stream)
            } else if connection.unread() > 0 && !tcp.is_paused {
                let len = connection.recv(&mut [IoSliceMut::new(scratch)], false);
                Event::Data { stream, bytes: &scratch[..len] }
            } else if is_closed && connection.unread() == 0 && !std::mem::replace(has_finished, true) {
                Event::Finished(stream)
            } else if matches!(ending, Ending::Reset { .. }) {
                self.discard(key);
                return Some(Event::Failed { stream, error: io::ErrorKind::ConnectionReset.into() });
            } else if connection.writable() && std::mem::take(wants_room) {
                Event::Writable(stream)
            } else {
                continue;
            };
            // It may have more to tell, and reading may have opened its window.
            self.touch(key);
            return Some(event);
        }
        self.kernel_event(scratch)
    }
}
