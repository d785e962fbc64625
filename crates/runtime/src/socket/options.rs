//! Socket options and queue lengths.
//!
//! A frozen socket still keeps its options, so most are set on it and read back from it. The few that would start
//! its timers, or that servers change with every request, are kept in the lane until the thaw.

use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::net::{self, tcp_info};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, socket_timeout};
use sidelane_flow::{Ending, KeepAlive, Options, Protocol, Reason, Timestamps};

use super::groups::Change;
use super::transfer::Clock;
use super::{Direction, Entry, Socket, datagram};
use crate::lane::{Engine, Kind, SlotKey, Tcp};
use crate::os::clock::now;
use crate::os::sys;

/// `tcpi_state` once the peer has closed.
const CLOSE_WAIT: u8 = 8;

const TIMESTAMP_OPTIONS: [u32; 6] = [
    net::SO_TIMESTAMP_OLD,
    net::SO_TIMESTAMP_NEW,
    net::SO_TIMESTAMPNS_OLD,
    net::SO_TIMESTAMPNS_NEW,
    net::SO_TIMESTAMPING_OLD,
    net::SO_TIMESTAMPING_NEW,
];

/// What the kernel's socket says about how calls on it behave. It is read at each promotion.
#[derive(Default)]
pub(super) struct Habits {
    non_blocking: AtomicBool,
    /// By direction, in nanoseconds. Zero is none.
    timeouts: [AtomicU64; 2],
    packet_info: [AtomicBool; 2],
    /// The two bytes of [`Timestamps`].
    timestamps: AtomicU16,
}

impl Habits {
    /// How long a call may wait, if not for ever.
    #[inline]
    pub(super) fn patience(&self, direction: Direction, flags: i32) -> Option<Duration> {
        if flags & libc::MSG_DONTWAIT != 0 || self.non_blocking.load(Relaxed) {
            return Some(Duration::ZERO);
        }
        Some(Duration::from_nanos(self.timeouts[direction as usize].load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }
}

/// Which control messages a socket wants with each datagram.
#[derive(Clone, Copy, Debug)]
pub struct PacketInfo {
    /// `IP_PKTINFO`.
    pub ipv4: bool,
    /// `IPV6_RECVPKTINFO`.
    pub ipv6: bool,
}

/// What an `ioctl` measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueLength {
    /// `FIONREAD`.
    Unread,
    /// `SIOCOUTQ`.
    Unacknowledged,
    /// `SIOCOUTQNSD`.
    Unsent,
}

/// Whether a lane honours this option by reading it back from the kernel's socket, or has no use for it.
fn is_harmless(protocol: Protocol, level: i32, name: i32) -> bool {
    use libc::*;
    let names: &[i32] = match (level, protocol) {
        (SOL_SOCKET, _) => &[
            SO_SNDBUF,
            SO_RCVBUF,
            SO_SNDBUFFORCE,
            SO_RCVBUFFORCE,
            SO_SNDTIMEO,
            SO_RCVTIMEO,
            SO_LINGER,
            SO_REUSEADDR,
            SO_REUSEPORT,
            SO_BROADCAST,
            SO_OOBINLINE,
            SO_KEEPALIVE,
            SO_BUSY_POLL,
            SO_PRIORITY,
        ],
        (IPPROTO_TCP, Protocol::Tcp) => &[TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_USER_TIMEOUT, TCP_LINGER2],
        (IPPROTO_IP, _) => &[IP_TOS, IP_TTL, IP_PKTINFO, IP_MULTICAST_ALL],
        (IPPROTO_IPV6, _) => &[IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_RECVPKTINFO, IPV6_MULTICAST_ALL],
        _ => &[],
    };
    names.contains(&name)
}

/// The switch in `options` that the lane keeps for this option.
fn kept(options: &mut Options, level: i32, name: i32) -> Option<&mut bool> {
    match (level, name) {
        (IPPROTO_TCP, libc::TCP_NODELAY) => Some(&mut options.no_delay),
        (IPPROTO_TCP, libc::TCP_CORK) => Some(&mut options.cork),
        (SOL_SOCKET, libc::SO_KEEPALIVE) => Some(&mut options.keep_alive.enabled),
        _ => None,
    }
}

impl Socket {
    /// `setsockopt`.
    pub fn set_option(self: &Arc<Self>, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
        if let Some(change) = Change::by(level, name, value).filter(|_| self.protocol == Protocol::Udp) {
            return self.set_group_option(&change, level, name, value);
        }
        let set = || sys::set_option(self.fd(), level, name, value);
        let (mut engine, key) = match self.enter() {
            Entry::Lane(engine, key) => (engine, key),
            _held => return set(),
        };
        if let Kind::Tcp(tcp) = &mut engine.slots[key].kind
            && let is_quick_ack = (level, name) == (IPPROTO_TCP, libc::TCP_QUICKACK)
            && (is_quick_ack || kept(&mut tcp.options, level, name).is_some())
        {
            let on = i32::from_ne_bytes(*value.first_chunk().ok_or(Errno::INVAL)?) != 0;
            match kept(&mut tcp.options, level, name) {
                Some(switch) => *switch = on,
                None if on => tcp.connection.quick_ack(),
                None => {}
            }
            tcp.connection.set_options(&tcp.options);
            engine.after_send(key);
            return Ok(());
        }
        if !is_harmless(self.protocol, level, name) {
            drop(engine);
            // The agent looks at the options again before the next promotion.
            let visit = self.detour();
            let outcome = set();
            drop(visit);
            if level == SOL_SOCKET && TIMESTAMP_OPTIONS.contains(&(name as u32)) {
                // A refusal is noted in the record. A UDP socket's flows come back with their next datagrams.
                let _ = self.promote();
            }
            return outcome;
        }
        set()?;
        self.read_habits();
        self.reread_options(&mut engine, key);
        engine.after_send(key);
        Ok(())
    }

    /// Gives the lane the options that the kernel's socket has now.
    pub(crate) fn reread_options(&self, engine: &mut Engine, key: SlotKey) {
        if self.copy_options(engine, key).is_none() {
            engine.evict(key, Reason::Fault);
        }
    }

    fn copy_options(&self, engine: &mut Engine, key: SlotKey) -> Option<()> {
        let read = |ipv6| sidelane_linux::socket::options(sys::borrow(self.fd()), self.protocol, ipv6).ok();
        match &mut engine.slots[key].kind {
            Kind::Tcp(tcp) => {
                let (old, new) = (tcp.options, read(tcp.flow.remote().is_ipv6())?);
                let keep_alive = KeepAlive { enabled: old.keep_alive.enabled, ..new.keep_alive };
                tcp.options = Options { no_delay: old.no_delay, cork: old.cork, keep_alive, ..new };
                tcp.connection.set_options(&tcp.options);
            }
            Kind::Udp(udp) => udp.set_options(&read(false)?, &read(self.ipv6)?),
            Kind::Opening(_) | Kind::TimeWait(_) => {}
        }
        Some(())
    }

    /// `getsockopt`. Returns the length of the answer.
    pub fn option(self: &Arc<Self>, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
        let is_error = (level, name) == (SOL_SOCKET, libc::SO_ERROR);
        let mut entry = self.enter_up_to_date();
        let answer = match &mut entry {
            Entry::Lane(engine, key) if self.protocol == Protocol::Tcp => {
                let tcp = engine.slots[*key].kind.tcp();
                match (level, name) {
                    (SOL_SOCKET, libc::SO_ERROR) | (IPPROTO_TCP, libc::TCP_REPAIR) => Some(0),
                    (IPPROTO_TCP, libc::TCP_MAXSEG) => Some(tcp.connection.info().mss.into()),
                    (IPPROTO_TCP, libc::TCP_INFO) => {
                        let len = sys::option(self.fd(), level, name, value)?;
                        amend_info(&mut value[..len], tcp);
                        return Ok(len);
                    }
                    _ => kept(&mut tcp.options, level, name).map(|switch| i32::from(*switch)),
                }
            }
            Entry::Wrecked if is_error => {
                Some(self.with_wreck(|wreck| wreck.error.take().map_or(0, Errno::raw_os_error)))
            }
            _ => None,
        };
        let Some(answer) = answer else {
            let len = sys::option(self.fd(), level, name, value)?;
            // This is how a program learns that its non-blocking connect has ended.
            if is_error && matches!(entry, Entry::Kernel(_)) {
                drop(entry);
                self.established();
            }
            return Ok(len);
        };
        let len = value.len().min(size_of_val(&answer));
        value[..len].copy_from_slice(&answer.to_ne_bytes()[..len]);
        Ok(len)
    }

    /// The length of a queue, or a visit for asking the kernel.
    pub fn queue_length(self: &Arc<Self>, which: QueueLength) -> Result<usize, super::Visit> {
        let (mut engine, key) = match self.enter_up_to_date() {
            Entry::Lane(engine, key) => (engine, key),
            Entry::Kernel(visit) => return Err(visit),
            Entry::Wrecked if which == QueueLength::Unread => return Ok(self.with_wreck(|wreck| wreck.unread.len())),
            Entry::Wrecked => return Ok(0),
        };
        let length = match (&engine.slots[key].kind, which) {
            (Kind::Tcp(tcp), QueueLength::Unread) => Some(tcp.connection.unread()),
            (Kind::Tcp(tcp), QueueLength::Unacknowledged) => Some(tcp.connection.queued()),
            (Kind::Tcp(tcp), QueueLength::Unsent) => Some(tcp.connection.unsent()),
            (Kind::Udp(_), QueueLength::Unread) => {
                engine.ask_kernel(key, now());
                let is_ours = !datagram::is_kernels_turn(&mut engine, key, &mut Clock::default());
                is_ours.then(|| engine.slots[key].kind.udp().queue.next_len().unwrap_or(0))
            }
            _ => None,
        };
        length.ok_or_else(|| super::Visit::aside(self))
    }

    /// Holds the socket, once its lane has taken in what has come.
    fn enter_up_to_date(self: &Arc<Self>) -> Entry {
        if let super::Place::Lane(lane, _) = self.place.get() {
            lane.drive(now());
        }
        self.enter()
    }

    /// Notes that `O_NONBLOCK` has been set or cleared.
    pub fn set_non_blocking(&self, on: bool) {
        self.habits.non_blocking.store(on, Relaxed);
    }

    /// Which control messages go with a datagram that the runtime has received.
    #[inline]
    pub fn packet_info(&self) -> PacketInfo {
        PacketInfo { ipv4: self.habits.packet_info[0].load(Relaxed), ipv6: self.habits.packet_info[1].load(Relaxed) }
    }

    /// Which control messages tell the time of what the runtime has received.
    #[inline]
    pub fn timestamps(&self) -> Timestamps {
        let [plain, extended] = self.habits.timestamps.load(Relaxed).to_ne_bytes();
        Timestamps { plain, extended }
    }

    pub(crate) fn set_timestamps(&self, Timestamps { plain, extended }: Timestamps) {
        self.habits.timestamps.store(u16::from_ne_bytes([plain, extended]), Relaxed);
    }

    pub(crate) fn read_habits(&self) {
        let fd = sys::borrow(self.fd());
        self.set_non_blocking(rustix::fs::fcntl_getfl(fd).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)));
        for (direction, which) in [(Direction::Send, Timeout::Send), (Direction::Receive, Timeout::Recv)] {
            let timeout = socket_timeout(fd, which).ok().flatten().unwrap_or_default();
            self.habits.timeouts[direction as usize].store(timeout.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
        }
        if self.protocol == Protocol::Udp {
            let options = [(IPPROTO_IP, libc::IP_PKTINFO), (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)];
            for (wanted, (level, name)) in self.habits.packet_info.iter().zip(options) {
                wanted.store(sys::int_option(self.fd(), level, name).is_ok_and(|on| on != 0), Relaxed);
            }
        }
    }
}

/// Overwrites the frozen socket's `struct tcp_info` with what the lane knows, as far as the caller has room.
fn amend_info(bytes: &mut [u8], tcp: &Tcp) {
    let info = tcp.connection.info();
    let mut put = |at: usize, value: &[u8]| bytes.iter_mut().skip(at).zip(value).for_each(|(byte, new)| *byte = *new);
    let micros = |span: Duration| span.as_micros().min(u32::MAX.into()) as u32;
    let mss = u32::from(info.mss);
    for (at, value) in [
        (offset_of!(tcp_info, tcpi_rto), micros(info.timeout)),
        (offset_of!(tcp_info, tcpi_snd_mss), mss),
        (offset_of!(tcp_info, tcpi_unacked), info.unacknowledged.div_ceil(mss)),
        (offset_of!(tcp_info, tcpi_rtt), micros(info.round_trip).max(1)),
        (offset_of!(tcp_info, tcpi_rttvar), micros(info.round_trip_variance)),
        (offset_of!(tcp_info, tcpi_snd_cwnd), info.congestion_window.div_ceil(mss)),
        (offset_of!(tcp_info, tcpi_total_retrans), info.retransmits),
        (offset_of!(tcp_info, tcpi_segs_out), info.segments_out as u32),
        (offset_of!(tcp_info, tcpi_segs_in), info.segments_in as u32),
        (offset_of!(tcp_info, tcpi_notsent_bytes), tcp.connection.unsent() as u32),
        (offset_of!(tcp_info, tcpi_snd_wnd), info.snd_wnd),
    ] {
        put(at, &value.to_ne_bytes());
    }
    put(offset_of!(tcp_info, tcpi_bytes_received), &(tcp.earlier.0 + info.bytes_received).to_ne_bytes());
    put(offset_of!(tcp_info, tcpi_bytes_acked), &(tcp.earlier.1 + info.bytes_acked).to_ne_bytes());
    if tcp.connection.ending() == Ending::Closed {
        put(offset_of!(tcp_info, tcpi_state), &[CLOSE_WAIT]);
    }
}
