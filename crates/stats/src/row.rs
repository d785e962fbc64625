//! One socket in a stats file: its counters, its state and, where the kernel does not know them, its addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sidelane_flow::{Counters, Protocol, Reason};

/// The most lanes in a process.
pub const LANES: usize = 64;

pub(crate) fn encode(reason: Option<Reason>) -> u32 {
    reason.map_or(0, |reason| reason as u32 + 1)
}

pub(crate) fn decode(word: u32) -> Option<Reason> {
    Reason::ALL.get(word.checked_sub(1)? as usize).copied()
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
    /// Its protocol, or `None` for raw frames.
    pub protocol: Option<Protocol>,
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
            protocol: [Protocol::Tcp, Protocol::Udp].into_iter().find(|known| *known as u8 == protocol),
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
        let protocol = protocol.map_or(0, |protocol| protocol as u8);
        self.state.store(u64::from_le_bytes([a, b, c, d, protocol, lane, reason, cause]), Release);
    }

    pub(crate) fn free(&self) {
        self.state.store(0, Release);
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

    /// Adds to the counters of a row that has one writer.
    #[inline]
    pub(crate) fn add(&self, gain: Counters) {
        for (word, gain) in self.counters.iter().zip(gain.words()).filter(|(_, gain)| *gain != 0) {
            word.store(word.load(Relaxed).wrapping_add(gain), Relaxed);
        }
    }

    /// Adds to the counters of a row that has several.
    pub(crate) fn add_atomically(&self, gain: Counters) {
        self.counters.iter().zip(gain.words()).for_each(|(word, gain)| _ = word.fetch_add(gain, Relaxed));
    }
}

/// A socket that the kernel's tables do not describe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// Tells it from the earlier sockets in its row.
    pub serial: u32,
    /// Its own address.
    pub local: Option<SocketAddr>,
    /// Its peer's.
    pub peer: Option<SocketAddr>,
}

/// The halves of two IPv6 addresses, and then their ports below the serial. Port 0 stands for no address.
#[repr(C)]
pub(crate) struct LabelWords([AtomicU64; 5]);

impl LabelWords {
    pub(crate) fn get(&self) -> Label {
        let [a, b, c, d, rest] = self.0.each_ref().map(|word| word.load(Relaxed));
        let address = |high: u64, low: u64, port: u16| {
            let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low));
            (port != 0).then(|| SocketAddr::new(ip.to_canonical(), port))
        };
        Label {
            serial: (rest >> 32) as u32,
            local: address(a, b, rest as u16),
            peer: address(c, d, (rest >> 16) as u16),
        }
    }

    pub(crate) fn set(&self, Label { serial, local, peer }: Label) {
        let parts = |address: SocketAddr| {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            [(ip.to_bits() >> 64) as u64, ip.to_bits() as u64, address.port().into()]
        };
        let [[a, b, local], [c, d, peer]] = [local, peer].map(|address| address.map_or([0; 3], parts));
        let rest = u64::from(serial) << 32 | peer << 16 | local;
        self.0.iter().zip([a, b, c, d, rest]).for_each(|(word, value)| word.store(value, Relaxed));
    }
}
