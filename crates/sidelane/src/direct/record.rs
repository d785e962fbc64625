//! What a stack knows of a socket beside its lane.

use std::cell::Cell;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidelane_flow::{Protocol, Time};
use sidelane_lane::{Kind, Socket, ready};
use sidelane_ring::Watch;
use sidelane_stats::{Entry, Ledger};

use crate::egress::Egress;

pub(super) type Lane = sidelane_lane::Lane<Record, Egress, Watch<OwnedFd>>;
pub(super) type Slot = sidelane_lane::Slot<Record>;

#[derive(Default)]
pub(super) struct Record {
    pub(super) is_paused: bool,
    /// Whether [`Event::Connected`](super::Event::Connected) is still to come.
    pub(super) is_new: bool,
    /// Whether [`Event::Finished`](super::Event::Finished) has been given.
    pub(super) has_finished: bool,
    /// Whether [`Event::Writable`](super::Event::Writable) is owed.
    pub(super) has_room: Cell<bool>,
    /// Whether it is among the sockets that may have an event.
    pub(super) is_listed: bool,
    pub(super) origin: Origin,
    /// Present while it is open.
    pub(super) entry: Option<Entry>,
}

#[derive(Default)]
pub(super) enum Origin {
    #[default]
    Accepted,
    Connected,
    Adopted(TcpStream),
    Bound(Box<Binding>),
}

/// The kernel's side of a UDP port.
pub(super) struct Binding {
    pub(super) socket: UdpSocket,
    /// Its count of drops when that was last looked at, and how many datagrams it has given since.
    pub(super) drops: u32,
    pub(super) reads: u8,
    /// That of what it sends to groups, once it is set up for those.
    pub(super) hop_limit: Option<u8>,
    /// The peers whose paths were asked for, and when one without a path may be asked about again.
    pub(super) asked: HashMap<SocketAddr, Time>,
}

impl Record {
    pub(super) fn new(origin: Origin) -> Self {
        Self { is_new: matches!(origin, Origin::Connected), origin, ..Self::default() }
    }

    /// Whether a stream's bytes go to the application as they come.
    #[inline(always)]
    pub(super) fn is_reading(&self) -> bool {
        !(self.is_paused || self.is_new)
    }

    pub(super) fn kernel(&self) -> Option<BorrowedFd<'_>> {
        match &self.origin {
            Origin::Accepted | Origin::Connected => None,
            Origin::Adopted(socket) => Some(socket.as_fd()),
            Origin::Bound(binding) => Some(binding.socket.as_fd()),
        }
    }

    pub(super) fn binding(&mut self) -> &mut Binding {
        let Origin::Bound(binding) = &mut self.origin else { unreachable!("a UDP slot has a UDP socket") };
        binding
    }
}

impl Socket for Record {
    #[inline(always)]
    fn publish(&self, _: u32, happened: u32) {
        self.has_room.set(self.has_room.get() || happened & ready::OUT != 0);
    }

    fn kernel_readiness(&self) -> u32 {
        let has_datagram = |fd| poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], Some(&Timespec::default()));
        u32::from(self.kernel().is_some_and(|fd| has_datagram(fd) == Ok(1))) * ready::IN
    }

    fn kernel_drops(&self) -> u32 {
        self.kernel().map_or(0, sidelane_linux::socket::drops)
    }

    fn is_kernel_sending(&self) -> bool {
        self.kernel().is_some_and(|fd| sidelane_linux::socket::queued(fd) > 0)
    }
}

/// Brings a socket's row in the stats file up to date. A stream has one while it is established.
#[inline]
pub(super) fn report(slot: &mut Slot, ledger: &mut Ledger) {
    if let (Kind::Tcp(tcp), None) = (&slot.kind, &slot.socket.entry) {
        slot.socket.entry = Some(ledger.enter(Some(Protocol::Tcp), Some(tcp.flow.local()), Some(tcp.flow.remote())));
    }
    slot.socket.entry.as_ref().inspect(|entry| ledger.set(entry, slot.counters()));
    if let Some(entry) = slot.socket.entry.take_if(|_| matches!(slot.kind, Kind::TimeWait(_))) {
        ledger.retire(entry);
    }
}

/// Takes a socket out of the stats file, with its last counts.
pub(super) fn retire(slot: &mut Slot, ledger: &mut Ledger) {
    report(slot, ledger);
    if let Some(entry) = slot.socket.entry.take() {
        ledger.retire(entry);
    }
}
