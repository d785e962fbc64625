//! Socket options and queue lengths.
//!
//! A frozen socket still keeps its options, so most are set on it and read back from it. The few that would start
//! its timers, or that servers change with every request, are kept in the lane until the thaw.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use linux_raw_sys::net::{self, tcp_info};
use rustix::io::Errno;
use sidelane_flow::{Ending, Options, Protocol};

use super::datagram;
use super::groups::{Change, set_group_option};
use super::transfer::Clock;
use crate::entry::{Entry, detour, enter};
use crate::lane::{Kind, Tcp};
use crate::os::clock::now;
use crate::os::sys;
use crate::promotion::{established, promote};
use crate::runtime;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::visit::Visit;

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

/// `setsockopt`.
pub fn set_option(socket: &Arc<Socket>, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
    if let Some(change) = Change::by(level, name, value).filter(|_| socket.protocol() == Protocol::Udp) {
        return set_group_option(socket, &change, level, name, value);
    }
    let set = || sys::set_option(socket.fd(), level, name, value);
    let (mut engine, key) = match enter(socket) {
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
    if !is_harmless(socket.protocol(), level, name) {
        drop(engine);
        // The agent looks at the options again before the next promotion.
        let visit = detour(socket);
        let outcome = set();
        drop(visit);
        if level == SOL_SOCKET && TIMESTAMP_OPTIONS.contains(&(name as u32)) {
            // A refusal is noted in the record. A UDP socket's flows come back with their next datagrams.
            let _ = promote(socket);
        }
        return outcome;
    }
    set()?;
    socket.read_habits();
    engine.reread_options(key);
    engine.after_send(key);
    Ok(())
}

/// `getsockopt`. Returns the length of the answer.
pub fn option(socket: &Arc<Socket>, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
    let is_error = (level, name) == (SOL_SOCKET, libc::SO_ERROR);
    let mut entry = enter_up_to_date(socket);
    let answer = match &mut entry {
        Entry::Lane(engine, key) if socket.protocol() == Protocol::Tcp => {
            let tcp = engine.slots[*key].kind.tcp();
            match (level, name) {
                (SOL_SOCKET, libc::SO_ERROR) | (IPPROTO_TCP, libc::TCP_REPAIR) => Some(0),
                (IPPROTO_TCP, libc::TCP_MAXSEG) => Some(tcp.connection.info().mss.into()),
                (IPPROTO_TCP, libc::TCP_INFO) => {
                    let len = sys::option(socket.fd(), level, name, value)?;
                    amend_info(&mut value[..len], tcp);
                    return Ok(len);
                }
                _ => kept(&mut tcp.options, level, name).map(|switch| i32::from(*switch)),
            }
        }
        Entry::Wrecked if is_error => {
            Some(socket.with_wreck(|wreck| wreck.error.take().map_or(0, Errno::raw_os_error)))
        }
        _ => None,
    };
    let Some(answer) = answer else {
        let len = sys::option(socket.fd(), level, name, value)?;
        // This is how a program learns that its non-blocking connect has ended.
        if is_error && matches!(entry, Entry::Kernel(_)) {
            drop(entry);
            established(socket);
        }
        return Ok(len);
    };
    let len = value.len().min(size_of_val(&answer));
    value[..len].copy_from_slice(&answer.to_ne_bytes()[..len]);
    Ok(len)
}

/// The length of a queue, or a visit for asking the kernel.
pub fn queue_length(socket: &Arc<Socket>, which: QueueLength) -> Result<usize, Visit> {
    let (mut engine, key) = match enter_up_to_date(socket) {
        Entry::Lane(engine, key) => (engine, key),
        Entry::Kernel(visit) => return Err(visit),
        Entry::Wrecked if which == QueueLength::Unread => return Ok(socket.with_wreck(|wreck| wreck.unread.len())),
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
    length.ok_or_else(|| Visit::aside(socket))
}

/// Holds the socket, once its lane has taken in what has come.
fn enter_up_to_date(socket: &Arc<Socket>) -> Entry {
    if let Place::Lane(lane, _) = socket.place.get() {
        runtime::current().lanes.all[lane].drive(now());
    }
    enter(socket)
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
