//! The words of a stats file. Each has one writer at a time, and any bits in it are harmless.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::Serialize;
use sidelane_flow::{Mode, ModeReason, Profile, Reason, Time};

use crate::detail::Detail;
use crate::row::{LabelWords, decode, encode};
use crate::{Counters, LANES, Label, Row, SocketState, Totals};

/// The most sockets that are listed. Further ones work, and show in no count.
pub const ROWS: usize = 1 << 16;
/// Changes with the layout. The reasons are numbered by their order, so their count is part of it.
const VERSION: u32 = 0x5e04_0000 + ((ModeReason::ALL.len() << 8) + Reason::ALL.len()) as u32;

/// Where a lane's frames come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// The index of the interface.
    pub interface: u32,
    /// How it is attached.
    pub mode: Mode,
    /// Why that is not a faster way.
    pub why: Option<ModeReason>,
}

/// Which interface of sidelane a stats file is written by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// The runtime, for the preload library or `sidelane::net`.
    Sockets,
    /// One stack of `sidelane::direct`.
    Direct,
    /// One port of `sidelane::frames`.
    Frames,
}

/// All that one runtime, stack or port shows.
#[repr(C)]
pub struct Stats {
    version: AtomicU32,
    is_latency: AtomicU32,
    level: AtomicU32,
    owner: AtomicU32,
    obstacle: AtomicU32,
    /// The rows from this one on have never been used.
    end: AtomicU32,
    capture_until: AtomicU64,
    ports: [AtomicU64; LANES],
    /// The sum of the closed sockets' counters.
    closed: Row,
    /// How many sockets have been closed: first those that were ever promoted, then the others by their cause.
    closings: [AtomicU64; 256],
    details: [Detail; Reason::ALL.len()],
    rows: [Row; ROWS],
    labels: [LabelWords; ROWS],
}

impl Stats {
    /// Marks a zeroed stats file as in use.
    pub fn open(&self, profile: Profile) {
        self.is_latency.store((profile == Profile::Latency).into(), Relaxed);
        self.version.store(VERSION, Release);
    }

    /// As [`Stats::open`], for a stack or a port of this process.
    pub(crate) fn open_owned(&self, level: Level) {
        self.level.store(level as u32, Relaxed);
        self.owner.store(std::process::id(), Relaxed);
        self.open(Profile::Latency);
    }

    /// What writes it.
    pub fn level(&self) -> Level {
        let word = self.level.load(Relaxed);
        [Level::Direct, Level::Frames].into_iter().find(|level| *level as u32 == word).unwrap_or(Level::Sockets)
    }

    /// The process that writes it, as that knows itself, if its forked children hold the stats file too.
    pub fn owner(&self) -> Option<u32> {
        Some(self.owner.load(Relaxed)).filter(|pid| *pid != 0)
    }

    /// Whether its process has yet to open it.
    pub fn is_blank(&self) -> bool {
        self.version.load(Acquire) == 0
    }

    /// Whether this release of sidelane has written it.
    pub fn is_readable(&self) -> bool {
        self.version.load(Acquire) == VERSION
    }

    /// The process's profile.
    pub fn profile(&self) -> Profile {
        if self.is_latency.load(Relaxed) != 0 { Profile::Latency } else { Profile::Auto }
    }

    /// Why the process accelerates nothing, if so.
    pub fn obstacle(&self) -> Option<Reason> {
        decode(self.obstacle.load(Relaxed))
    }

    /// See [`Stats::obstacle`].
    pub fn set_obstacle(&self, obstacle: Option<Reason>) {
        self.obstacle.store(encode(obstacle), Relaxed);
    }

    /// The options, calls or rules for which the process has been given `reason`. It may be empty.
    pub fn detail(&self, reason: Reason) -> String {
        self.details[reason as usize].get()
    }

    /// Adds to [`Stats::detail`].
    pub fn note_detail(&self, reason: Reason, item: &str) {
        self.details[reason as usize].add(item);
    }

    /// The interface of a lane that is open.
    pub fn port(&self, lane: usize) -> Option<Port> {
        let word = self.ports.get(lane)?.load(Relaxed);
        let place = |shift: u32| usize::from((word >> shift) as u8).checked_sub(1);
        let why = place(40).and_then(|place| ModeReason::ALL.get(place)).copied();
        Some(Port { interface: word as u32, mode: Mode::ALL.into_iter().chain([Mode::Pipe]).nth(place(32)?)?, why })
    }

    /// See [`Stats::port`].
    pub fn set_port(&self, lane: usize, port: Option<Port>) {
        let word = |Port { interface, mode, why }| {
            why.map_or(0, |why| why as u64 + 1) << 40 | (mode as u64 + 1) << 32 | u64::from(interface)
        };
        self.ports[lane].store(port.map_or(0, word), Relaxed);
    }

    /// The row at `index`, for its owner to write.
    pub fn claim(&self, index: usize) -> Option<&Row> {
        self.rows.get(index).inspect(|_| _ = self.end.fetch_max(index as u32 + 1, Release))
    }

    #[inline]
    pub(crate) fn row(&self, index: usize) -> Option<&Row> {
        self.rows.get(index)
    }

    pub(crate) fn set_label(&self, index: usize, label: Label) {
        self.labels.get(index).inspect(|words| words.set(label));
    }

    /// Frees the row of a socket that is closed, and keeps its counts in the totals.
    pub fn retire(&self, row: &Row) {
        let Some(state) = row.state() else { return };
        let counters = row.counters();
        row.free();
        headings(&state, &counters).for_each(|heading| _ = self.closings[heading].fetch_add(1, Relaxed));
        if counters.promotions > 0 {
            self.closed.add_atomically(counters);
            row.set_counters(Counters::default());
        }
    }

    /// The open sockets.
    pub fn sockets(&self) -> impl Iterator<Item = (SocketState, Counters)> {
        self.used().iter().filter_map(|row| Some((row.state()?, row.counters())))
    }

    /// The open sockets of a stack or a port.
    pub fn labelled_sockets(&self) -> impl Iterator<Item = (SocketState, Counters, Label)> {
        self.used()
            .iter()
            .zip(&self.labels)
            .filter_map(|(row, label)| Some((row.state()?, row.counters(), label.get())))
    }

    fn used(&self) -> &[Row] {
        &self.rows[..ROWS.min(self.end.load(Acquire) as usize)]
    }

    /// The sums over all sockets, open and closed.
    pub fn totals(&self) -> Totals {
        let mut counts = self.closings.each_ref().map(|count| count.load(Relaxed));
        let mut counters = self.closed.counters();
        for (state, its) in self.sockets() {
            headings(&state, &its).for_each(|heading| counts[heading] = counts[heading].wrapping_add(1));
            counters += its;
        }
        let mut in_kernel: Vec<_> =
            Reason::ALL.iter().copied().zip(counts[1..].iter().copied()).filter(|(_, count)| *count > 0).collect();
        in_kernel.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let details = in_kernel.iter().map(|(reason, _)| self.detail(*reason)).collect();
        Totals { counters, promoted: counts[0], in_kernel, details }
    }

    /// Until when, on the monotonic clock, the process is to copy its frames to its [`Taps`](crate::Taps).
    #[inline]
    pub fn capture_until(&self) -> Time {
        Time(self.capture_until.load(Acquire))
    }

    /// Moves the lease on capturing from `old` to `new`. It fails if another reader has moved it.
    pub fn lease_capture(&self, old: Time, new: Time) -> bool {
        self.capture_until.compare_exchange(old.0, new.0, Release, Relaxed).is_ok()
    }
}

/// Where a socket counts in the totals: as promoted, under its reason, or both if it left its lane early and for good.
fn headings(state: &SocketState, counters: &Counters) -> impl Iterator<Item = usize> {
    let was_promoted = counters.promotions > 0;
    let has_left = state.cause.is_lasting() && !matches!(state.cause, Reason::Closing | Reason::Exiting);
    let kinds = [was_promoted.then_some(None), (!was_promoted || has_left).then_some(Some(state.cause))];
    kinds.into_iter().flatten().map(|kind| encode(kind) as usize)
}
