//! A socket's state in its lane.

use sidelane_flow::{BadFrames, Counters, Flow, Options, Path, Reason, Time};
use sidelane_stack::{Handshake, TimeWait};

use crate::queue::Marks;
use crate::tcp::Tcp;
use crate::udp::Udp;

/// A socket in a lane.
pub struct Slot<S> {
    /// The driver's side of it.
    pub socket: S,
    /// The protocol's side.
    pub kind: Kind,
    /// Set once the socket must go back to the kernel.
    pub eviction: Option<Reason>,
    /// When it was last settled after a transfer.
    pub last_used: Time,
    /// Whether the socket wants to know a frame's time of arrival or its traffic class.
    pub wants_marks: bool,
    pub(crate) holder: Holder,
    pub(crate) is_dirty: bool,
    /// When a connection that nobody holds is given up.
    pub(crate) expiry: Time,
    /// Tells it from the earlier slots with its key.
    pub(crate) serial: u64,
    bad_frames: BadFrames,
}

/// What a slot carries. Only the lane's own connections are ever opening or in TIME-WAIT.
pub enum Kind {
    /// An established connection.
    Tcp(Box<Tcp>),
    /// A UDP socket.
    Udp(Box<Udp>),
    /// A connection whose bytes the driver carries by itself, in a pipe.
    Piped(Box<Flow>),
    /// A connection before the end of its handshake.
    Opening(Box<Opening>),
    /// A connection that both sides have ended.
    TimeWait(Box<Remains>),
}

/// A connection before the end of its handshake.
pub struct Opening {
    pub(crate) flow: Flow,
    pub(crate) options: Options,
    /// Present once its path is known.
    pub(crate) handshake: Option<(Handshake, Path)>,
    /// Whether it was shut down before it was open.
    pub(crate) is_shut: bool,
}

/// What is kept of a connection during TIME-WAIT.
pub struct Remains {
    pub(crate) flow: Flow,
    pub(crate) time_wait: TimeWait,
    pub(crate) counters: Counters,
}

/// Who knows of a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Application,
    Listener,
    /// It has been closed, and is seeing its last segments out.
    Nobody,
}

impl<S> Slot<S> {
    pub(crate) fn new(socket: S, kind: Kind, serial: u64, now: Time) -> Self {
        Self {
            socket,
            kind,
            eviction: None,
            last_used: now,
            wants_marks: false,
            holder: Holder::Application,
            is_dirty: false,
            expiry: Time::NEVER,
            serial,
            bad_frames: BadFrames::default(),
        }
    }

    /// Whether the application has the socket: it has neither closed it, nor has yet to accept it.
    #[inline]
    pub fn is_held(&self) -> bool {
        self.holder == Holder::Application
    }

    /// Notes those of the frame that is about to be taken in.
    #[cold]
    pub(crate) fn note_arrival(&mut self, marks: Marks) {
        match &mut self.kind {
            Kind::Tcp(tcp) => tcp.arrivals.get_or_insert_default().latest = marks.times,
            Kind::Udp(udp) => udp.latest = marks,
            Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => {}
        }
    }

    /// What it has carried in this lane. Frames that failed a check count as dropped.
    #[inline]
    pub fn counters(&self) -> Counters {
        let counters = match &self.kind {
            Kind::Tcp(tcp) => tcp.counters(),
            Kind::Udp(udp) => udp.counters,
            Kind::Piped(_) | Kind::Opening(_) => Counters::default(),
            Kind::TimeWait(remains) => remains.counters,
        };
        Counters { drops: counters.drops + self.bad_frames.total, ..counters }
    }

    /// The count of transfers since the last call.
    #[inline]
    pub(crate) fn take_transfers(&mut self, now: Time) -> u32 {
        let transfers = match &mut self.kind {
            Kind::Tcp(tcp) => std::mem::take(&mut tcp.transfers),
            Kind::Udp(udp) => std::mem::take(&mut udp.transfers),
            Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => 0,
        };
        if transfers > 0 {
            self.last_used = now;
        }
        transfers
    }

    /// Counts a frame that failed a check. Returns whether its frames keep failing.
    pub(crate) fn count_bad_frame(&mut self) -> bool {
        self.bad_frames.count(self.counters().packets_in)
    }

    /// Whether it came from the kernel, and so can go back.
    #[inline]
    pub fn is_promoted(&self) -> bool {
        match &self.kind {
            Kind::Tcp(tcp) => tcp.is_promoted(),
            Kind::Udp(udp) => udp.port().is_none(),
            Kind::Piped(_) => true,
            Kind::Opening(_) | Kind::TimeWait(_) => false,
        }
    }

    /// Why the next call on a promoted socket is the kernel's, if it is. After a reset only the kernel knows every errno.
    #[inline]
    pub fn must_leave(&self) -> Option<Reason> {
        match &self.kind {
            Kind::Tcp(tcp) if tcp.is_reset() => Some(Reason::Closing),
            _ => self.eviction,
        }
    }

    /// Whether the application has something to read here.
    #[inline]
    pub fn has_unread(&self) -> bool {
        match &self.kind {
            Kind::Tcp(tcp) => tcp.connection.unread() > 0,
            Kind::Udp(udp) => !udp.queue.is_empty(),
            Kind::Piped(_) | Kind::Opening(_) | Kind::TimeWait(_) => false,
        }
    }
}

impl Kind {
    /// The flow of a connection, at any stage.
    pub fn flow(&self) -> Option<Flow> {
        match self {
            Self::Tcp(tcp) => Some(tcp.flow),
            Self::Udp(_) => None,
            Self::Piped(flow) => Some(**flow),
            Self::Opening(opening) => Some(opening.flow),
            Self::TimeWait(remains) => Some(remains.flow),
        }
    }

    /// The connection, for a caller who knows that this is an established one.
    #[inline]
    pub fn tcp(&mut self) -> &mut Tcp {
        let Self::Tcp(tcp) = self else { unreachable!("a TCP socket has a TCP slot") };
        tcp
    }

    /// The UDP socket, for a caller who knows that this is one.
    #[inline]
    pub fn udp(&mut self) -> &mut Udp {
        let Self::Udp(udp) = self else { unreachable!("a UDP socket has a UDP slot") };
        udp
    }
}
