//! What the kernel's socket says about how calls on it behave. It is read at each promotion.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_timeout};
use sidelane_flow::{Protocol, Timestamps};
use sidelane_lane::Direction;

use crate::os::sys;

/// Which control messages a socket wants with each datagram.
#[derive(Clone, Copy, Debug)]
pub struct PacketInfo {
    /// `IP_PKTINFO`.
    pub ipv4: bool,
    /// `IPV6_RECVPKTINFO`.
    pub ipv6: bool,
}

/// How calls on a socket behave while it is outside the kernel.
#[derive(Default)]
pub struct Habits {
    non_blocking: AtomicBool,
    /// By direction, in nanoseconds. Zero is none.
    timeouts: [AtomicU64; 2],
    packet_info: [AtomicBool; 2],
    /// The two bytes of [`Timestamps`].
    timestamps: AtomicU16,
}

impl Habits {
    pub(crate) fn read(&self, fd: RawFd, protocol: Protocol) {
        self.set_non_blocking(fcntl_getfl(sys::borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)));
        for (direction, which) in [(Direction::Send, Timeout::Send), (Direction::Receive, Timeout::Recv)] {
            let timeout = socket_timeout(sys::borrow(fd), which).ok().flatten().unwrap_or_default();
            self.timeouts[direction as usize].store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
        }
        if protocol == Protocol::Udp {
            let options = [(libc::IPPROTO_IP, libc::IP_PKTINFO), (libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)];
            for (wanted, (level, name)) in self.packet_info.iter().zip(options) {
                wanted.store(sys::int_option(fd, level, name).is_ok_and(|on| on != 0), Relaxed);
            }
        }
    }

    /// How long a call may wait, if not for ever.
    #[inline]
    pub(crate) fn patience(&self, direction: Direction, flags: i32) -> Option<Duration> {
        if flags & libc::MSG_DONTWAIT != 0 || self.non_blocking.load(Relaxed) {
            return Some(Duration::ZERO);
        }
        Some(Duration::from_nanos(self.timeouts[direction as usize].load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    /// Notes that `O_NONBLOCK` has been set or cleared.
    pub fn set_non_blocking(&self, on: bool) {
        self.non_blocking.store(on, Relaxed);
    }

    /// Which control messages go with a datagram that the runtime has received.
    #[inline]
    pub fn packet_info(&self) -> PacketInfo {
        PacketInfo { ipv4: self.packet_info[0].load(Relaxed), ipv6: self.packet_info[1].load(Relaxed) }
    }

    /// Which control messages tell the time of what the runtime has received.
    #[inline]
    pub fn timestamps(&self) -> Timestamps {
        let [plain, extended] = self.timestamps.load(Relaxed).to_ne_bytes();
        Timestamps { plain, extended }
    }

    pub(crate) fn set_timestamps(&self, Timestamps { plain, extended }: Timestamps) {
        self.timestamps.store(u16::from_ne_bytes([plain, extended]), Relaxed);
    }
}
