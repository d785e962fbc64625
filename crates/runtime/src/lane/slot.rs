//! A socket's state in its lane.

use std::sync::Arc;

use sidelane_flow::{BadFrames, Ending, Reason, Time};
use sidelane_sheet::{Counters, Row};

use super::{Stamp, Tcp, Udp};
use crate::socket::Socket;

/// After this many contended reads in a row by one thread, the socket counts as that thread's.
const SETTLED_READS: u32 = 64;

pub(crate) type SlotKey = usize;

pub(crate) struct Slot {
    pub(crate) socket: Arc<Socket>,
    pub(crate) kind: Kind,
    /// Set once the socket must go back to the kernel.
    pub(crate) eviction: Option<Reason>,
    pub(crate) last_used: Time,
    /// The seat of the last reader that found another thread had been in the lane, and how often in a row.
    reader: (u32, u32),
    pub(super) dirty: bool,
    /// Whether the socket wants times of arrival.
    pub(crate) is_stamped: bool,
    row: &'static Row,
    /// The socket's counters as of this promotion.
    earlier: Counters,
    bad_frames: BadFrames,
}

pub(crate) enum Kind {
    Tcp(Box<Tcp>),
    Udp(Box<Udp>),
}

impl Slot {
    pub(super) fn new(socket: Arc<Socket>, kind: Kind, now: Time) -> Self {
        let row = socket.record.lock().listing.row();
        let earlier = Counters { promotions: row.counters().promotions.wrapping_add(1), ..row.counters() };
        let is_stamped = socket.timestamps().any();
        let (reader, bad_frames) = Default::default();
        Self {
            socket,
            kind,
            is_stamped,
            eviction: None,
            last_used: now,
            reader,
            dirty: false,
            row,
            earlier,
            bad_frames,
        }
    }

    /// Notes the time of the frame that is about to be taken in.
    #[cold]
    pub(super) fn note_arrival(&mut self, frame: &[u8]) {
        match &mut self.kind {
            Kind::Tcp(tcp) => tcp.arrivals.get_or_insert_default().latest = Stamp::of(frame),
            Kind::Udp(udp) => udp.latest = Stamp::of(frame),
        }
    }

    #[inline]
    fn counters(&self) -> Counters {
        match &self.kind {
            Kind::Tcp(tcp) => tcp.counters(),
            Kind::Udp(udp) => udp.counters,
        }
    }

    /// Counts a frame that failed a check as dropped. Returns whether its frames keep failing.
    pub(super) fn count_bad_frame(&mut self) -> bool {
        self.bad_frames.count(self.counters().packets_in)
    }

    /// Brings the socket's counters on the sheet up to date.
    #[inline]
    pub(super) fn report(&self) {
        let mut counters = self.counters();
        counters.drops += self.bad_frames.total;
        counters += self.earlier;
        self.row.set_counters(counters);
    }

    #[inline]
    pub(super) fn touch(&mut self, key: SlotKey, dirty: &mut Vec<SlotKey>) {
        if !std::mem::replace(&mut self.dirty, true) {
            dirty.push(key);
        }
    }

    pub(super) fn has_moved_to(&mut self, seat: u32) -> bool {
        self.reader = (seat, if self.reader.0 == seat { self.reader.1.saturating_add(1) } else { 0 });
        self.reader.1 == SETTLED_READS
    }

    /// Why the next call on the socket is the kernel's, if it is. After a reset only the kernel knows every errno.
    #[inline]
    pub(crate) fn must_leave(&self) -> Option<Reason> {
        match &self.kind {
            Kind::Tcp(tcp) if matches!(tcp.connection.ending(), Ending::Reset { .. }) => Some(Reason::Closing),
            _ => self.eviction,
        }
    }

    /// Whether the application has something to read here.
    #[inline]
    pub(crate) fn has_unread(&self) -> bool {
        match &self.kind {
            Kind::Tcp(tcp) => tcp.connection.unread() > 0,
            Kind::Udp(udp) => !udp.queue.is_empty(),
        }
    }
}

impl Kind {
    #[inline]
    pub(crate) fn tcp(&mut self) -> &mut Tcp {
        match self {
            Self::Tcp(tcp) => tcp,
            Self::Udp(_) => unreachable!("a TCP socket has a TCP slot"),
        }
    }

    #[inline]
    pub(crate) fn udp(&mut self) -> &mut Udp {
        match self {
            Self::Udp(udp) => udp,
            Self::Tcp(_) => unreachable!("a UDP socket has a UDP slot"),
        }
    }
}
