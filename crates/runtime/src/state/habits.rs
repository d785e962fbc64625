//! What the kernel's socket says about how calls on it behave. It is read at each promotion.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP};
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
    /// `IP_RECVTOS`.
    pub ipv4_class: bool,
    /// `IPV6_RECVTCLASS`.
    pub ipv6_class: bool,
}

/// How calls on a socket behave while it is outside the kernel.
#[derive(Default)]
pub struct Habits {
    non_blocking: AtomicBool,
    /// By direction, in nanoseconds. Zero is none.
    timeouts: [AtomicU64; 2],
    packet_info: [AtomicBool; 4],
    /// `TCP_INQ`.
    tells_rest: AtomicBool,
    /// `IPV6_MTU`, which cannot be read back. Zero is none.
    ipv6_mtu: AtomicU16,
    /// The four bytes of [`Timestamps`].
    timestamps: AtomicU32,
    /// `SO_RXQ_OVFL`.
    tells_drops: AtomicBool,
    /// What to add to the kernel's count of drops, for the socket's stays in lanes.
    pub(crate) drop_offset: AtomicU32,
    /// The highest count that a receive has told.
    told_drops: AtomicU32,
}

impl Habits {
    pub(crate) fn read(&self, fd: RawFd, protocol: Protocol) {
        self.set_non_blocking(fcntl_getfl(sys::borrow(fd)).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)));
        for (direction, which) in [(Direction::Send, Timeout::Send), (Direction::Receive, Timeout::Recv)] {
            let timeout = socket_timeout(sys::borrow(fd), which).ok().flatten().unwrap_or_default();
            self.timeouts[direction as usize].store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
        }
        let is_on = |level, name| sys::int_option(fd, level, name).is_ok_and(|on| on != 0);
        if protocol == Protocol::Tcp {
            return self.tells_rest.store(is_on(IPPROTO_TCP, libc::TCP_INQ), Relaxed);
        }
        self.tells_drops.store(is_on(libc::SOL_SOCKET, libc::SO_RXQ_OVFL), Relaxed);
        let options = [
            (IPPROTO_IP, libc::IP_PKTINFO),
            (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO),
            (IPPROTO_IP, libc::IP_RECVTOS),
            (IPPROTO_IPV6, libc::IPV6_RECVTCLASS),
        ];
        self.packet_info
            .iter()
            .zip(options)
            .for_each(|(wanted, (level, name))| wanted.store(is_on(level, name), Relaxed));
    }

    /// Notes an option that has been set.
    pub(crate) fn note(&self, level: i32, name: i32, value: &[u8]) {
        if let ((IPPROTO_IPV6, libc::IPV6_MTU), Some(mtu)) = ((level, name), value.first_chunk()) {
            self.ipv6_mtu.store(u32::from_ne_bytes(*mtu).try_into().unwrap_or(0), Relaxed);
        }
        if let ((libc::SOL_SOCKET, libc::SO_RXQ_OVFL), Some(on)) = ((level, name), value.first_chunk()) {
            self.tells_drops.store(u32::from_ne_bytes(*on) != 0, Relaxed);
        }
    }

    /// Beyond this, the kernel fragments its IPv6 datagrams.
    pub(crate) fn ipv6_mtu(&self) -> Option<u16> {
        Some(self.ipv6_mtu.load(Relaxed)).filter(|mtu| *mtu != 0)
    }

    /// Whether a receive tells how many bytes are left.
    #[inline]
    pub fn tells_rest(&self) -> bool {
        self.tells_rest.load(Relaxed)
    }

    /// Whether a receive tells the count of drops.
    #[inline]
    pub fn tells_drops(&self) -> bool {
        self.tells_drops.load(Relaxed)
    }

    /// What to add to the kernel's count of drops while the socket is there. Its lanes have dropped datagrams that the
    /// kernel never saw, and the kernel has counted some that were not lost.
    #[inline]
    pub fn drop_offset(&self) -> u32 {
        self.drop_offset.load(Relaxed)
    }

    /// What a receive tells for a datagram with this `count` of drops. The kernel's was taken when that arrived, but is
    /// amended by all that was not lost up to now. So it may fall short, and is then replaced by the last.
    #[inline]
    pub fn tell_drops(&self, count: u32) -> u32 {
        let higher = |told: u32| (count.wrapping_sub(told).cast_signed() > 0).then_some(count);
        self.told_drops.fetch_update(Relaxed, Relaxed, higher).map_or_else(|told| told, |_| count)
    }

    /// Whether it must be told a frame's time of arrival or its traffic class.
    pub(crate) fn wants_marks(&self) -> bool {
        self.timestamps().any() || self.packet_info().ipv4_class || self.packet_info().ipv6_class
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
        let [ipv4, ipv6, ipv4_class, ipv6_class] = self.packet_info.each_ref().map(|wanted| wanted.load(Relaxed));
        PacketInfo { ipv4, ipv6, ipv4_class, ipv6_class }
    }

    /// Which control messages tell the time of what the runtime has received.
    #[inline]
    pub fn timestamps(&self) -> Timestamps {
        let [plain, extended, software, hardware] = self.timestamps.load(Relaxed).to_ne_bytes();
        Timestamps { plain, extended, software: software != 0, hardware: hardware != 0 }
    }

    pub(crate) fn set_timestamps(&self, Timestamps { plain, extended, software, hardware }: Timestamps) {
        self.timestamps.store(u32::from_ne_bytes([plain, extended, software.into(), hardware.into()]), Relaxed);
    }
}
