//! What a [`Poll`](super::Poll) reports, as [`mio::event`] has it. mio's own types cannot be filled from outside.

use std::slice;

use mio::Token;
pub use mio::event::Source;

use crate::set::Reports;

/// A source's readiness. It is edge-triggered, so call the source until it would block.
#[derive(Clone, Debug)]
pub struct Event {
    token: Token,
    flags: i32,
}

impl Event {
    /// The token with which the source was registered.
    #[inline]
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether there is something to read or to accept.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.flags & (libc::EPOLLIN | libc::EPOLLPRI) != 0
    }

    /// Whether there is room to write.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.has(libc::EPOLLOUT)
    }

    /// Whether the source has an error to give.
    #[inline]
    pub fn is_error(&self) -> bool {
        self.has(libc::EPOLLERR)
    }

    /// Whether nothing more will arrive.
    #[inline]
    pub fn is_read_closed(&self) -> bool {
        self.has(libc::EPOLLHUP) || self.has(libc::EPOLLIN | libc::EPOLLRDHUP)
    }

    /// Whether nothing more can be sent.
    #[inline]
    pub fn is_write_closed(&self) -> bool {
        self.has(libc::EPOLLHUP) || self.has(libc::EPOLLOUT | libc::EPOLLERR) || self.flags == libc::EPOLLERR
    }

    /// Whether there is urgent data.
    #[inline]
    pub fn is_priority(&self) -> bool {
        self.has(libc::EPOLLPRI)
    }

    #[inline]
    fn has(&self, flags: i32) -> bool {
        self.flags & flags == flags
    }
}

/// The events of one [`Poll::poll`](super::Poll::poll).
pub struct Events {
    pub(super) reports: Reports,
    events: Vec<Event>,
}

impl Events {
    /// Room for `capacity` events, or for one if it is zero.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { reports: Reports::with_capacity(capacity), events: Vec::with_capacity(capacity.max(1)) }
    }

    /// The most events that one poll reports.
    pub fn capacity(&self) -> usize {
        self.events.capacity()
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// Each event.
    #[inline]
    pub fn iter(&self) -> Iter<'_> {
        self.events.iter()
    }

    /// Forgets them.
    #[inline]
    pub fn clear(&mut self) {
        self.events.clear();
    }

    #[inline]
    pub(super) fn translate(&mut self) {
        let reports = self.reports.as_slice().iter();
        self.events.extend(reports.map(|it| Event { token: Token(it.data as usize), flags: it.events as i32 }));
    }
}

/// Goes through [`Events`].
pub type Iter<'a> = slice::Iter<'a, Event>;

impl<'a> IntoIterator for &'a Events {
    type Item = &'a Event;
    type IntoIter = Iter<'a>;

    #[inline]
    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.events.fmt(f)
    }
}
