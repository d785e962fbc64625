//! Examines a socket that is offered for promotion. Nothing here changes it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use linux_raw_sys::net::{self, tcp_info};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl, fstat};
use rustix::net::sockopt::{socket_domain, socket_type};
use rustix::net::{SocketFlags, getpeername, getsockname, socket_with};
use sidelane_flow::{Flow, Options, Protocol, Reason, Timestamps};

use crate::routing::Query;
use crate::socket::{ESTABLISHED, read_options};
use crate::sockopt::*;
use crate::{Error, Step};

// Options that a lane does not honour, each zero by default.
const ANY_SOCKET: &[Opt] = &[SO_DONTROUTE, SO_LOCK_FILTER, IP_TRANSPARENT];
const TCP: &[Opt] =
    &[SO_BINDTOIFINDEX, TCP_REPAIR, TCP_ULP, TCP_SAVE_SYN, TCP_FASTOPEN_CONNECT, TCP_TX_DELAY, IP_MINTTL];
const TCP_IPV6: &[Opt] = &[IPV6_MINHOPCOUNT, IPV6_FLOWINFO_SEND];
const UDP: &[Opt] = &[
    UDP_CORK,
    UDP_ENCAP,
    SO_RCVMARK,
    SO_RCVPRIORITY,
    SO_TXTIME,
    SO_WIFI_STATUS,
    IP_CHECKSUM,
    IP_PASSSEC,
    IP_RECVFRAGSIZE,
    IP_RECVOPTS,
    IP_RECVORIGDSTADDR,
    IP_RECVTTL,
    IP_RETOPTS,
    IP_UNICAST_IF,
];
const UDP_IPV6: &[Opt] = &[
    IPV6_2292DSTOPTS,
    IPV6_2292HOPLIMIT,
    IPV6_2292HOPOPTS,
    IPV6_2292PKTINFO,
    IPV6_2292RTHDR,
    IPV6_FLOWINFO,
    IPV6_FLOWINFO_SEND,
    IPV6_RECVDSTOPTS,
    IPV6_RECVFRAGSIZE,
    IPV6_RECVHOPLIMIT,
    IPV6_RECVHOPOPTS,
    IPV6_RECVORIGDSTADDR,
    IPV6_RECVPATHMTU,
    IPV6_RECVRTHDR,
    IPV6_UNICAST_IF,
];
/// Options that keep a socket in the kernel when they are seen to be set, for a socket that was out of sight. Their
/// defaults are the host's to choose, or zero.
const UNSEEN: &[Opt] = &[
    SO_NO_CHECK,
    SO_NOFCS,
    SO_RESERVE_MEM,
    SO_SELECT_ERR_QUEUE,
    SO_TXREHASH,
    IP_RECVERR_RFC4884,
    IPV6_AUTOFLOWLABEL,
    IPV6_RECVERR_RFC4884,
    TCP_DELACK_MAX_US,
    TCP_RTO_MAX_MS,
    TCP_RTO_MIN_US,
    TCP_THIN_LINEAR_TIMEOUTS,
];

// Values of `tcpi_state` and `tcpi_ca_state`.
const SYN_SENT: u8 = 2;
const SYN_RECEIVED: u8 = 3;
const CLOSED: u8 = 7;
const LISTENING: u8 = 10;
const RECOVERING: u8 = 3;

/// The most bytes in either queue of a connection that is frozen.
const MAX_QUEUE: u32 = 100 << 20;

/// Whether the examination looks at this option's value.
pub(crate) fn examines(level: i32, name: i32) -> bool {
    let others = [SO_RCVLOWAT, SO_PEEK_OFF, SO_MAX_PACING_RATE, IP_MTU_DISCOVER];
    [ANY_SOCKET, TCP, TCP_IPV6, UDP, UDP_IPV6, &others].into_iter().flatten().any(|option| option.is(level, name))
}

/// An established TCP connection that a lane can carry.
pub struct Connection {
    /// Its 5-tuple.
    pub flow: Flow,
    /// What its route depends on.
    pub query: Query,
    /// Its options.
    pub options: Options,
    /// Its ends as the socket names them, which for IPv4 may be v4-mapped.
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
}

impl Connection {
    /// Examines a descriptor that should be a TCP socket of the given [`namespace`](crate::socket::namespace).
    pub fn examine(fd: BorrowedFd<'_>, namespace: u64) -> Result<Self, Error> {
        Self::examine_for(fd, namespace, true)
    }

    /// The same for a pipe, beside which the kernel goes on mending any loss.
    pub fn examine_for_pipe(fd: BorrowedFd<'_>, namespace: u64) -> Result<Self, Error> {
        Self::examine_for(fd, namespace, false)
    }

    fn examine_for(fd: BorrowedFd<'_>, namespace: u64, is_to_freeze: bool) -> Result<Self, Error> {
        if SO_PROTOCOL.read(fd) == Ok(libc::IPPROTO_MPTCP) {
            return Err(unusual("MPTCP"));
        }
        let local = identify(fd, Protocol::Tcp, namespace)?;
        let info = TCP_INFO.get(fd)?;
        check_open(fd, &info)?;
        // A reset may have come since.
        let remote = peer(fd).ok_or(Reason::Closing)?;
        check_options(fd, TCP, if local.is_ipv6() { TCP_IPV6 } else { &[] })?;
        check_filter(fd)?;
        if SO_RCVLOWAT.get(fd)? > 1 {
            return Err(unusual(SO_RCVLOWAT.name));
        }
        if u32::from(info.tcpi_options) & net::TCPI_OPT_ECN != 0 {
            return Err(unusual("ECN"));
        }
        if u32::from(info.tcpi_options) & net::TCPI_OPT_USEC_TS != 0 {
            return Err(unusual("microsecond timestamps"));
        }
        // Signing keys cannot be read back, but they are charged to the socket, as are IPv6 extension headers.
        let [received, _, _, _, _, queued, attached, ..] = SO_MEMINFO.get(fd)?;
        if attached > 0 {
            return Err(unusual("TCP-MD5, TCP-AO or other attached state"));
        }
        if received.max(queued) > MAX_QUEUE {
            return Err(Reason::Bulk.into());
        }
        // The out-of-order queue cannot be read. It is empty if nothing is held or nothing ever came out of order.
        let reordered = received > 0 && info.tcpi_rcv_ooopack > 0;
        let recovering = info.tcpi_unacked > 0 && (info.tcpi_ca_state >= RECOVERING || info.tcpi_sacked > 0);
        if is_to_freeze && (reordered || recovering) {
            return Err(Reason::Loss.into());
        }
        let flow = Flow::new(Protocol::Tcp, local, remote);
        let (query, options, _) = describe(fd, flow)?;
        // A lane would begin these waits anew.
        let is_waiting = options.user_timeout.is_some() && (info.tcpi_retransmits > 0 || info.tcpi_backoff > 0);
        if is_waiting || (options.keep_alive.enabled && info.tcpi_probes > 0) {
            return Err(Reason::Loss.into());
        }
        if options.timestamps.any() && received > 0 {
            return Err(Reason::UnreadTimestamps.into());
        }
        Ok(Self { flow, query, options, local, remote })
    }
}

/// A UDP socket and a peer that a lane can carry.
pub struct Association {
    /// What the route depends on. Its local address is unspecified if the socket's is.
    pub query: Query,
    /// The socket's options.
    pub options: Options,
    /// Identifies the socket.
    pub inode: u64,
    /// Whether the kernel would give the socket this peer's datagrams: it is not connected to another.
    pub receives: bool,
    /// Whether another socket may be bound to its port, and then get them instead.
    pub shares_port: bool,
}

impl Association {
    /// Examines a socket's flow with `remote`.
    pub fn examine(Bound { fd, address: bound }: Bound<'_>, remote: SocketAddr) -> Result<Self, Error> {
        if bound.ip().to_canonical().is_multicast() || remote.ip().to_canonical().is_multicast() {
            return Err(Reason::NotUnicast.into());
        }
        Self::between(fd, bound, remote)
    }

    pub(crate) fn between(fd: BorrowedFd<'_>, bound: SocketAddr, remote: SocketAddr) -> Result<Self, Error> {
        let (mut source, target) = (bound.ip().to_canonical(), remote.ip().to_canonical());
        if target.is_ipv4() && source.is_unspecified() && (bound.is_ipv4() || IPV6_V6ONLY.get(fd)? == 0) {
            source = IpAddr::from([0; 4]);
        }
        if source.is_ipv4() != target.is_ipv4() || target.is_unspecified() || remote.port() == 0 {
            return Err(Error::Stay(Reason::NoRoute, "the socket cannot send to this address"));
        }
        match target {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => return Err(unusual("a link-local peer")),
            IpAddr::V6(_) if is_given(fd, IPV6_HOPOPTS) || is_given(fd, IPV6_DSTOPTS) || is_given(fd, IPV6_RTHDR) => {
                return Err(unusual("IPv6 extension headers"));
            }
            _ => {}
        }
        Self::of(fd, Flow::new(Protocol::Udp, SocketAddr::new(source, bound.port()), remote))
    }

    fn of(fd: BorrowedFd<'_>, flow: Flow) -> Result<Self, Error> {
        let (query, options, inode) = describe(fd, flow)?;
        let receives = peer(fd).is_none_or(|peer| Flow::new(Protocol::Udp, flow.local(), peer) == flow);
        let shares_port = SO_REUSEADDR.get(fd)? != 0 || SO_REUSEPORT.get(fd)? != 0;
        Ok(Self { query, options, inode, receives, shares_port })
    }
}

/// A UDP socket that has a port, and whose options a lane honours.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    pub(crate) address: SocketAddr,
}

impl<'a> Bound<'a> {
    /// Examines a descriptor that should be a UDP socket of the given [`namespace`](crate::socket::namespace). One that
    /// `is_member` has sidelane's own filter.
    pub fn examine(fd: BorrowedFd<'a>, namespace: u64, is_member: bool) -> Result<Self, Error> {
        let address = identify(fd, Protocol::Udp, namespace)?;
        if address.port() == 0 {
            return Err(Reason::NotConnected.into());
        }
        (!is_member).then(|| check_filter(fd)).transpose()?;
        check_options(fd, UDP, if address.is_ipv6() { UDP_IPV6 } else { &[] }).map(|()| Self { fd, address })
    }
}

/// Checks that a connection is established, that neither side has ended it, and that nothing urgent waits.
pub(crate) fn check_open(fd: BorrowedFd<'_>, info: &tcp_info) -> Result<(), Error> {
    match info.tcpi_state {
        ESTABLISHED => {}
        LISTENING => return Err(Reason::Listening.into()),
        SYN_SENT | SYN_RECEIVED => return Err(Reason::NotConnected.into()),
        // A socket that has carried nothing may yet connect.
        CLOSED if info.tcpi_bytes_acked == 0 && info.tcpi_segs_in <= 1 => return Err(Reason::NotConnected.into()),
        _ => return Err(Reason::Closing.into()),
    }
    // `shutdown(SHUT_RD)` leaves the state as it was, and shows only here.
    let mut events = [PollFd::new(&fd, PollFlags::RDHUP | PollFlags::PRI)];
    poll(&mut events, Some(&Timespec::default())).step("poll")?;
    match events[0].revents() {
        events if events.contains(PollFlags::PRI) => Err(Reason::UrgentData.into()),
        events if events.is_empty() => Ok(()),
        _ => Err(Reason::Closing.into()),
    }
}

/// Checks what a descriptor is, and returns its local address.
pub fn identify(fd: BorrowedFd<'_>, protocol: Protocol, namespace: u64) -> Result<SocketAddr, Error> {
    let (kind, wrong) = match protocol {
        Protocol::Tcp => (libc::SOCK_STREAM, unusual("not a TCP socket")),
        Protocol::Udp => (libc::SOCK_DGRAM, unusual("not a UDP socket")),
    };
    if (SO_TYPE.read(fd), SO_PROTOCOL.read(fd)) != (Ok(kind), Ok(protocol as i32)) {
        return Err(wrong);
    }
    if SO_NETNS_COOKIE.get(fd)? != namespace {
        return Err(Reason::OtherNamespace.into());
    }
    getsockname(fd).ok().and_then(|address| address.try_into().ok()).ok_or(wrong)
}

pub(crate) fn peer(fd: BorrowedFd<'_>) -> Option<SocketAddr> {
    getpeername(fd).ok()??.try_into().ok()
}

/// An option that cannot be read is one that this kernel lacks, and so is not set.
fn check_options(fd: BorrowedFd<'_>, of_protocol: &[Opt], of_family: &[Opt]) -> Result<(), Error> {
    let differs = |option: Opt, usual| option.read(fd).is_ok_and(|value| value != usual);
    let zero = [ANY_SOCKET, of_protocol, of_family].into_iter().flatten().map(|&option| (option, 0));
    let mut defaults = zero.chain([(SO_PEEK_OFF, -1), (SO_MAX_PACING_RATE, -1)]);
    if let Some((option, _)) = defaults.find(|&(option, usual)| differs(option, usual)) {
        return Err(unusual(option.name));
    }
    check_unseen_options(fd)?;
    if is_given(fd, IP_OPTIONS) {
        return Err(unusual(IP_OPTIONS.name));
    }
    if fcntl_getfl(fd).step("fcntl")?.contains(OFlags::ASYNC) {
        return Err(unusual("O_ASYNC"));
    }
    Ok(())
}

/// Compares a socket with a new one of its kind.
fn check_unseen_options(fd: BorrowedFd<'_>) -> Result<(), Error> {
    let (family, kind) = socket_domain(fd).and_then(|family| Ok((family, socket_type(fd)?))).step("SO_DOMAIN")?;
    let new = socket_with(family, kind, SocketFlags::CLOEXEC, None).map_err(|_| Reason::NoDescriptors)?;
    let congestion = TCP_CONGESTION.read(fd);
    if congestion != TCP_CONGESTION.read(new.as_fd()) && !congestion.is_ok_and(|name| name.starts_with(b"cubic\0")) {
        return Err(unusual(TCP_CONGESTION.name));
    }
    let differs = |option: &&Opt| option.read(fd).is_ok_and(|value| option.read(new.as_fd()) != Ok(value));
    UNSEEN.iter().find(differs).map_or(Ok(()), |option| Err(unusual(option.name)))
}

/// An eBPF filter cannot be read back, and gives an error.
fn check_filter(fd: BorrowedFd<'_>) -> Result<(), Error> {
    if SO_GET_FILTER.exchange(fd, &mut []) == Ok(0) { Ok(()) } else { Err(unusual("a socket filter")) }
}

fn is_given<const N: usize>(fd: BorrowedFd<'_>, option: Opt<[u8; N]>) -> bool {
    option.exchange(fd, &mut [0; N]).is_ok_and(|length| length > 0)
}

pub(crate) fn describe(fd: BorrowedFd<'_>, flow: Flow) -> Result<(Query, Options, u64), Error> {
    let options = read_options(fd, flow.protocol(), flow.remote().is_ipv6()).step("reading the options")?;
    let options = Options { timestamps: timestamps(fd)?, ..options };
    let status = fstat(fd).step("fstat")?;
    let (mark, device) = (SO_MARK.get(fd)?, SO_BINDTOIFINDEX.get(fd)? as u32);
    let query = Query { flow, user: status.st_uid, mark, traffic_class: options.traffic_class, device };
    Ok((query, options, status.st_ino))
}

fn timestamps(fd: BorrowedFd<'_>) -> Result<Timestamps, Error> {
    // The flags of `SO_TIMESTAMPING`. Of the idle ones, the first is ignored and the others only shape transmit timestamps.
    const RX_HARDWARE: i32 = 1 << 2;
    const RX_SOFTWARE: i32 = 1 << 3;
    const SOFTWARE: i32 = 1 << 4;
    const RAW_HARDWARE: i32 = 1 << 6;
    const RX_FILTER: i32 = 1 << 17;
    const IDLE: i32 = (1 << 5) | (1 << 10) | (1 << 11);
    let is_on = |option: Opt| option.read(fd).is_ok_and(|value| value != 0);
    let flags = SO_TIMESTAMPING_OLD.get(fd)?;
    if flags & !(RX_HARDWARE | RX_SOFTWARE | SOFTWARE | RAW_HARDWARE | RX_FILTER | IDLE) != 0 {
        return Err(Reason::HardwareTimestamps.into());
    }
    // `SO_TIMESTAMP_NEW` reads 1 for nanoseconds too, so it comes after them.
    let forms = [
        (SO_TIMESTAMPNS_NEW, net::SO_TIMESTAMPNS_NEW),
        (SO_TIMESTAMP_NEW, net::SO_TIMESTAMP_NEW),
        (SO_TIMESTAMPNS_OLD, net::SO_TIMESTAMPNS_OLD),
        (SO_TIMESTAMP_OLD, net::SO_TIMESTAMP_OLD),
    ];
    let plain = forms.into_iter().find(|(option, _)| is_on(*option)).map_or(0, |(_, number)| number as u8);
    let is_taken = flags & RX_SOFTWARE != 0 || (plain != 0 && flags & RX_FILTER == 0);
    let software = flags & SOFTWARE != 0 && is_taken;
    let hardware = flags & RAW_HARDWARE != 0 && flags & (RX_HARDWARE | RX_FILTER) != RX_FILTER;
    let extended = match software || hardware {
        false => 0,
        true if is_on(SO_TIMESTAMPING_NEW) => net::SO_TIMESTAMPING_NEW as u8,
        true => net::SO_TIMESTAMPING_OLD as u8,
    };
    Ok(Timestamps { plain, extended, software, hardware })
}

pub(crate) fn unusual(what: &'static str) -> Error {
    Error::Stay(Reason::UnusualOption, what)
}
