//! The words of a sheet. Each has one writer at a time, and any bits in it are harmless.

use std::fmt;
use std::ops::AddAssign;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use serde::Serialize;
use sidelane_flow::{Profile, Protocol, Reason, Time};
use sidelane_ring::Mode;

/// The most sockets that are listed. Further ones work, and show in no count.
pub const ROWS: usize = 1 << 16;
/// The most lanes in a process.
pub const LANES: usize = 64;
/// Changes with the layout. The reasons are numbered by their order, so their count is part of it.
const VERSION: u32 = 0x5e01_0000 + Reason::ALL.len() as u32;
const MODES: [Mode; 3] = [Mode::ZeroCopy, Mode::Copy, Mode::Generic];

fn encode(reason: Option<Reason>) -> u32 {
    reason.map_or(0, |reason| reason as u32 + 1)
}

fn decode(word: u32) -> Option<Reason> {
    Reason::ALL.get(word.checked_sub(1)? as usize).copied()
}

/// What a socket has carried in lanes. The kernel counts the rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// Segments or datagrams received.
    pub packets_in: u64,
    /// Segments or datagrams sent.
    pub packets_out: u64,
    /// Bytes of payload received.
    pub bytes_in: u64,
    /// Bytes of payload sent, each counted once.
    pub bytes_out: u64,
    /// Segments sent again.
    pub retransmits: u64,
    /// Datagrams dropped because the receive buffer was full.
    pub drops: u64,
    /// How often it was promoted.
    pub promotions: u64,
}

type Words = [u64; 7];

impl Counters {
    /// What each counter has gained a second, in the `span` since it stood at `earlier`.
    pub fn rates(self, earlier: Self, span: Duration) -> Self {
        let (now, then) = (self.words(), earlier.words());
        let rate = |at: usize| now[at].saturating_sub(then[at]) as f64 / span.as_secs_f64();
        // Rounded up, so that a rare event does not show as none.
        Self::of(std::array::from_fn(|at| rate(at).ceil() as u64))
    }

    /// The counters, in the order of the fields.
    #[inline]
    pub fn words(self) -> Words {
        [
            self.packets_in,
            self.packets_out,
            self.bytes_in,
            self.bytes_out,
            self.retransmits,
            self.drops,
            self.promotions,
        ]
    }

    #[inline]
    fn of([packets_in, packets_out, bytes_in, bytes_out, retransmits, drops, promotions]: Words) -> Self {
        Self { packets_in, packets_out, bytes_in, bytes_out, retransmits, drops, promotions }
    }
}

impl AddAssign for Counters {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        let (ours, theirs) = (self.words(), other.words());
        *self = Self::of(std::array::from_fn(|at| ours[at].wrapping_add(theirs[at])));
    }
}

/// One socket, in one cache line.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Row {
    /// Zero if the row is free. Else the descriptor, and above it a byte each for the protocol, the lane plus one,
    /// the reason, and the last reason that was not the connection's end.
    state: AtomicU64,
    counters: [AtomicU64; 7],
}

/// What a [`Row`] says about its socket, beside the counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketState {
    /// One of its descriptors.
    pub fd: RawFd,
    /// Its protocol.
    pub protocol: Protocol,
    /// The lane that it is in, if any.
    pub lane: Option<usize>,
    /// Why it is in the kernel, or last was.
    pub reason: Reason,
    /// As `reason`, but never that the connection has ended: what kept it in the kernel while it lived.
    pub cause: Reason,
}

impl Row {
    /// A free row.
    pub const fn new() -> Self {
        Self { state: AtomicU64::new(0), counters: [const { AtomicU64::new(0) }; 7] }
    }

    /// `None` if the row is free.
    pub fn state(&self) -> Option<SocketState> {
        let [a, b, c, d, protocol, lane, reason, cause] = self.state.load(Acquire).to_le_bytes();
        Some(SocketState {
            fd: RawFd::from_le_bytes([a, b, c, d]),
            protocol: [Protocol::Tcp, Protocol::Udp].into_iter().find(|known| *known as u8 == protocol)?,
            lane: usize::from(lane).checked_sub(1).filter(|lane| *lane < LANES),
            reason: decode(reason.into())?,
            cause: decode(cause.into())?,
        })
    }

    /// Takes the row, or changes what it says.
    #[inline]
    pub fn set_state(&self, SocketState { fd, protocol, lane, reason, cause }: SocketState) {
        let ([a, b, c, d], lane) = (fd.to_le_bytes(), lane.map_or(0, |lane| lane as u8 + 1));
        let [reason, cause] = [reason, cause].map(|reason| encode(Some(reason)) as u8);
        self.state.store(u64::from_le_bytes([a, b, c, d, protocol as u8, lane, reason, cause]), Release);
    }

    /// The counters. Each is exact, but they may be of different moments.
    pub fn counters(&self) -> Counters {
        Counters::of(self.counters.each_ref().map(|word| word.load(Relaxed)))
    }

    /// Replaces the counters.
    #[inline]
    pub fn set_counters(&self, counters: Counters) {
        self.counters.iter().zip(counters.words()).for_each(|(word, value)| word.store(value, Relaxed));
    }
}

/// Where a lane's frames come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// The index of the interface.
    pub interface: u32,
    /// How it is attached.
    pub mode: Mode,
}

/// All that one process shows.
#[repr(C)]
pub struct Sheet {
    version: AtomicU32,
    is_latency: AtomicU32,
    obstacle: AtomicU32,
    /// The rows from this one on have never been used.
    end: AtomicU32,
    capture_until: AtomicU64,
    ports: [AtomicU64; LANES],
    /// The sum of the closed sockets' counters.
    closed: Row,
    /// How many sockets have been closed: first those that were ever promoted, then the others by their cause.
    closings: [AtomicU64; 256],
    rows: [Row; ROWS],
}

impl Sheet {
    /// Marks a zeroed sheet as in use.
    pub fn open(&self, profile: Profile) {
        self.is_latency.store((profile == Profile::Latency).into(), Relaxed);
        self.version.store(VERSION, Release);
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

    /// See [`Sheet::obstacle`].
    pub fn set_obstacle(&self, obstacle: Option<Reason>) {
        self.obstacle.store(encode(obstacle), Relaxed);
    }

    /// The interface of a lane that is open.
    pub fn port(&self, lane: usize) -> Option<Port> {
        let word = self.ports.get(lane)?.load(Relaxed);
        Some(Port { interface: word as u32, mode: *MODES.get((word >> 32).checked_sub(1)? as usize)? })
    }

    /// See [`Sheet::port`].
    pub fn set_port(&self, lane: usize, port: Option<Port>) {
        let mode = |port: Port| MODES.iter().position(|mode| *mode == port.mode).map_or(0, |at| at as u64 + 1);
        self.ports[lane].store(port.map_or(0, |port| mode(port) << 32 | u64::from(port.interface)), Relaxed);
    }

    /// The row at `index`, for its owner to write.
    pub fn claim(&self, index: usize) -> Option<&Row> {
        self.rows.get(index).inspect(|_| _ = self.end.fetch_max(index as u32 + 1, Release))
    }

    /// Frees the row of a socket that is closed, and keeps its counts in the totals.
    pub fn retire(&self, row: &Row) {
        let Some(state) = row.state() else { return };
        let counters = row.counters();
        row.state.store(0, Release);
        let kind = if counters.promotions > 0 { None } else { Some(state.cause) };
        self.closings[encode(kind) as usize].fetch_add(1, Relaxed);
        if counters.promotions > 0 {
            self.closed
                .counters
                .iter()
                .zip(counters.words())
                .for_each(|(sum, count)| _ = sum.fetch_add(count, Relaxed));
            row.set_counters(Counters::default());
        }
    }

    /// The open sockets.
    pub fn sockets(&self) -> impl Iterator<Item = (SocketState, Counters)> {
        self.rows.iter().take(self.end.load(Acquire) as usize).filter_map(|row| Some((row.state()?, row.counters())))
    }

    /// The sums over all sockets, open and closed.
    pub fn totals(&self) -> Totals {
        let mut counts = self.closings.each_ref().map(|count| count.load(Relaxed));
        let mut counters = self.closed.counters();
        for (state, its) in self.sockets() {
            let count = &mut counts[encode((its.promotions == 0).then_some(state.cause)) as usize];
            *count = count.wrapping_add(1);
            counters += its;
        }
        let mut in_kernel: Vec<_> =
            Reason::ALL.iter().copied().zip(counts[1..].iter().copied()).filter(|(_, count)| *count > 0).collect();
        in_kernel.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        Totals { counters, promoted: counts[0], in_kernel }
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

/// What a process has bypassed, and why the rest was not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Totals {
    /// The sums.
    pub counters: Counters,
    /// How many sockets were ever promoted.
    pub promoted: u64,
    /// How many never were, by reason, the commonest first.
    pub in_kernel: Vec<(Reason, u64)>,
}

impl fmt::Display for Totals {
    /// One line for what was bypassed, and one for each reason.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: u64, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let traffic = |packets, bytes| format!("{} and {}", counted(packets, "packet"), counted(bytes, "byte"));
        let Counters { packets_in, packets_out, bytes_in, bytes_out, retransmits, drops, promotions } = self.counters;
        write!(f, "{} accelerated", counted(self.promoted, "socket"))?;
        if self.promoted > 0 {
            write!(f, ": {} in, {} out", traffic(packets_in, bytes_in), traffic(packets_out, bytes_out))?;
            write!(f, "; retransmits {retransmits}, drops {drops}, promotions {promotions}")?;
        }
        for (reason, count) in &self.in_kernel {
            write!(f, "\n{} in the kernel ({reason:?}): {reason}", counted(*count, "socket"))?;
        }
        Ok(())
    }
}
