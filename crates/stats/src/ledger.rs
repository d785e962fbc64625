//! The stats file of a lane that one thread owns, as a stack or a port does. Writing it takes no lock.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use sidelane_flow::{Protocol, Reason, Time};

use crate::{Counters, Label, Level, Mapped, Port, Row, SocketState, Stats, Tap, Taps, create};

/// The stats file's only lane.
const LANE: usize = 0;

/// The writer of one lane's stats file. If no stats file could be made it writes nowhere, and its owner works as well, unseen.
pub struct Ledger {
    stats: Option<(Mapped<Stats>, OwnedFd)>,
    /// Present while frames are captured.
    tap: Option<Mapped<Tap>>,
    interface: u32,
    fd: RawFd,
    free: Vec<u32>,
    end: u32,
    serial: u32,
}

/// A socket's place in a [`Ledger`].
#[derive(Debug)]
pub struct Entry(u32);

impl Ledger {
    /// Makes the stats file of the lane whose AF_XDP socket is `fd`.
    pub fn open(level: Level, port: Port, fd: RawFd) -> Self {
        let stats = create().and_then(|file| Ok((Mapped::stats(file.as_fd())?, file))).ok();
        if let Some((stats, _)) = &stats {
            stats.set_port(LANE, Some(port));
            stats.open_owned(level);
        }
        Self { stats, tap: None, interface: port.interface, fd, free: Vec::new(), end: 0, serial: 0 }
    }

    /// Lists a socket. Raw frames have neither a protocol nor addresses.
    pub fn enter(&mut self, protocol: Option<Protocol>, local: Option<SocketAddr>, peer: Option<SocketAddr>) -> Entry {
        let index = self.free.pop().unwrap_or(self.end);
        (self.end, self.serial) = (self.end.max(index + 1), self.serial.wrapping_add(1));
        if let Some((stats, _)) = &self.stats
            && let Some(row) = stats.claim(index as usize)
        {
            // A socket in a lane shows no reason.
            let reason = Reason::NotConnected;
            stats.set_label(index as usize, Label { serial: self.serial, local, peer });
            let is_listener = protocol == Some(Protocol::Tcp) && peer.is_none();
            row.set_counters(Counters { promotions: (!is_listener).into(), ..Counters::default() });
            row.set_state(SocketState { fd: self.fd, protocol, lane: Some(LANE), reason, cause: reason });
        }
        Entry(index)
    }

    /// Takes a socket off the list, and keeps its counts in the totals.
    pub fn retire(&mut self, entry: Entry) {
        if let (Some((stats, _)), Some(row)) = (&self.stats, self.row(&entry)) {
            stats.retire(row);
        }
        self.free.push(entry.0);
    }

    /// Shows that the lane is of no more use, and why.
    pub fn end(&self, reason: Reason) {
        if let Some((stats, _)) = &self.stats {
            stats.set_port(LANE, None);
            stats.set_obstacle(Some(reason));
        }
    }

    #[inline]
    fn row(&self, entry: &Entry) -> Option<&Row> {
        self.stats.as_ref()?.0.row(entry.0 as usize)
    }

    /// Adds to a socket's counters.
    #[inline]
    pub fn add(&self, entry: &Entry, gain: Counters) {
        self.row(entry).inspect(|row| row.add(gain));
    }

    /// Replaces a socket's counters.
    #[inline]
    pub fn set(&self, entry: &Entry, counters: Counters) {
        self.row(entry).inspect(|row| row.set_counters(Counters { promotions: 1, ..counters }));
    }

    /// Starts or stops capturing, as the stats file says. The clock is read only if a reader has asked.
    #[inline]
    pub fn follow_capture(&mut self, now: fn() -> Time) {
        if self.tap.is_some() || self.stats.as_ref().is_some_and(|(stats, _)| stats.capture_until() != Time(0)) {
            self.review_capture(now());
        }
    }

    #[cold]
    fn review_capture(&mut self, now: Time) {
        let wanted = self.stats.as_ref().filter(|(stats, _)| now < stats.capture_until());
        self.tap = wanted.and_then(|(_, file)| self.tap.take().or_else(|| Taps::map(file.as_fd(), LANE).ok()));
    }

    /// Whether frames are captured.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.tap.is_some()
    }

    /// Copies a frame for the reader, if there is one.
    #[inline]
    pub fn capture(&self, outbound: bool, frame: &[u8]) {
        if let Some(tap) = &self.tap {
            tap.push_now(self.interface, outbound, frame);
        }
    }
}
