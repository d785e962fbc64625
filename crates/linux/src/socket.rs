//! What any holder of a socket can learn about it. Nothing here needs privilege, allocates, or acts on a thread's
//! cancellation.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use linux_raw_sys::net::{IP_PMTUDISC_PROBE, IP_PMTUDISC_WANT, SOCK_RCVBUF_LOCK, SOCK_SNDBUF_LOCK, tcp_info};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::rand::{GetRandomFlags, getrandom};
use sidelane_flow::{Flow, KeepAlive, Options, Protocol};

use crate::sockopt::{self as opt, Length};

/// `tcpi_state` of an established connection.
pub(crate) const ESTABLISHED: u8 = 1;

/// How far a TCP connection has come, by the kernel's counts.
///
/// A thaw restarts the counts: `read` from zero, and `written` from the bytes that were then unacknowledged or unsent,
/// with its [lead](sidelane_flow::Snapshot::lead).
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// Whether the connection is established and neither side has closed.
    pub established: bool,
    /// The bytes that the application has read. A FIN that has arrived counts as one.
    pub read: u64,
    /// The bytes that the application has written. An active open's SYN counts as one, and so does a FIN.
    pub written: u64,
    /// The shortest round trip lately seen; zero if none was measured.
    pub round_trip: Duration,
    /// All that the kernel reports.
    pub info: tcp_info,
}

impl Progress {
    /// `read` without a FIN, on a connection that this end has not shut down.
    pub fn bytes_read(&self) -> u64 {
        const CLOSE_WAIT: u8 = 8;
        self.read.saturating_sub((self.info.tcpi_state == CLOSE_WAIT).into())
    }

    /// What `written` has beside the application's bytes: one for an active open's SYN, or else zero. `None` if the
    /// kernel's counts do not tell, as after a thaw or a segment that could not be sent.
    pub fn syn(&self) -> Option<u64> {
        let info = &self.info;
        let bytes = (info.tcpi_bytes_sent + u64::from(info.tcpi_notsent_bytes)).checked_sub(info.tcpi_bytes_retrans)?;
        self.written.checked_sub(bytes).filter(|syn| *syn <= 1)
    }
}

/// Has a TCP socket send what a cork or Nagle's rule holds back, and leaves its options as they were.
pub fn push(fd: BorrowedFd<'_>) -> io::Result<()> {
    let before = opt::TCP_NODELAY.read(fd)?;
    Ok([1, before].into_iter().try_for_each(|value| rustix::net::sockopt::set_tcp_nodelay(fd, value != 0))?)
}

/// Has a Unix socket refuse descriptors, whose last close could block its reader. Linux can since 6.16.
pub fn refuse_descriptors(fd: BorrowedFd<'_>) {
    const SO_PASSRIGHTS: u32 = 83;
    let _ = opt::Opt::<i32>::new("SO_PASSRIGHTS", libc::SOL_SOCKET, SO_PASSRIGHTS).set(fd, 0);
}

/// How far this TCP connection has come.
pub fn progress(fd: BorrowedFd<'_>) -> io::Result<Progress> {
    let mut info = opt::TCP_INFO.read(fd)?;
    loop {
        let (unread, queued) = (Length::Unread.read(fd)?, Length::Queued.read(fd)?);
        let before = std::mem::replace(&mut info, opt::TCP_INFO.read(fd)?);
        // A segment that arrives between the calls moves a count and a queue's length together.
        if (before.tcpi_bytes_received, before.tcpi_bytes_acked) == (info.tcpi_bytes_received, info.tcpi_bytes_acked) {
            let measured = info.tcpi_min_rtt != u32::MAX;
            return Ok(Progress {
                established: info.tcpi_state == ESTABLISHED,
                read: info.tcpi_bytes_received.saturating_sub(unread.into()),
                written: info.tcpi_bytes_acked + u64::from(queued),
                round_trip: Duration::from_micros(if measured { info.tcpi_min_rtt.into() } else { 0 }),
                info,
            });
        }
    }
}

/// The connection that this TCP socket has.
pub fn connection(fd: BorrowedFd<'_>) -> Option<Flow> {
    let (local, remote) = (rustix::net::getsockname(fd).ok()?, rustix::net::getpeername(fd).ok()??);
    Some(Flow::new(Protocol::Tcp, local.try_into().ok()?, remote.try_into().ok()?))
}

/// Whether this UDP socket may have joined a group. Memberships cannot be listed, but they are charged to it.
pub fn may_be_member(fd: BorrowedFd<'_>) -> bool {
    opt::SO_MEMINFO.read(fd).is_ok_and(|[_, _, _, _, _, _, attached, ..]| attached > 0)
}

/// How many packets have reached this socket and been dropped there.
pub fn drops(fd: BorrowedFd<'_>) -> u32 {
    opt::SO_MEMINFO.read(fd).map_or(0, |[.., drops]| drops)
}

/// How many bytes this socket has been given to send and still holds.
pub fn queued(fd: BorrowedFd<'_>) -> u32 {
    Length::Queued.read(fd).unwrap_or(0)
}

/// The options of this socket that a lane honours, but for its timestamps. A dual-stack socket has separate ones for
/// each kind of peer.
pub fn options(fd: BorrowedFd<'_>, protocol: Protocol, ipv6_on_wire: bool) -> io::Result<Options> {
    Ok(read_options(fd, protocol, ipv6_on_wire)?)
}

/// The address from which this host would answer an IPv4 `source` that it hears on `interface`.
pub fn reply_address(source: IpAddr, interface: u32) -> Option<IpAddr> {
    // Connecting sends nothing, and has the kernel choose. Bound to the interface, it does so even without a route.
    let ask = |interface: u32| {
        let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
        (interface != 0).then(|| opt::SO_BINDTOIFINDEX.set(socket.as_fd(), interface as i32)).transpose().ok()?;
        rustix::net::connect(&socket, &SocketAddr::new(source, 1)).ok()?;
        Some(SocketAddr::try_from(rustix::net::getsockname(&socket).ok()?).ok()?.ip())
    };
    ask(0).or_else(|| ask(interface))
}

/// Identifies a socket for as long as the host runs.
pub fn cookie(fd: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(opt::SO_COOKIE.read(fd)?)
}

/// Identifies the network namespace that a socket belongs to.
pub fn namespace(fd: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(opt::SO_NETNS_COOKIE.read(fd)?)
}

pub(crate) fn read_options(fd: BorrowedFd<'_>, protocol: Protocol, ipv6_on_wire: bool) -> Result<Options, Errno> {
    let (class, hops) =
        if ipv6_on_wire { (opt::IPV6_TCLASS, opt::IPV6_UNICAST_HOPS) } else { (opt::IP_TOS, opt::IP_TTL) };
    let common = Options {
        traffic_class: class.read(fd)? as u8,
        hop_limit: hops.read(fd)? as u8,
        send_buffer: opt::SO_SNDBUF.read(fd)? as u32,
        receive_buffer: opt::SO_RCVBUF.read(fd)? as u32,
        ..Options::default()
    };
    if protocol == Protocol::Udp {
        let sets_df =
            ipv6_on_wire || (IP_PMTUDISC_WANT..=IP_PMTUDISC_PROBE).contains(&(opt::IP_MTU_DISCOVER.read(fd)? as u32));
        let mut random = [0; 2];
        (!sets_df).then(|| getrandom(&mut random, GetRandomFlags::INSECURE)).transpose()?;
        let (fragmenting, segment_size) =
            ((!sets_df).then_some(u16::from_ne_bytes(random)), opt::UDP_SEGMENT.read(fd)? as u16);
        return Ok(Options { fragmenting, segment_size, tells_drops: opt::SO_RXQ_OVFL.read(fd)? != 0, ..common });
    }
    let user_timeout = opt::TCP_USER_TIMEOUT.read(fd)?;
    let locks = opt::SO_BUF_LOCK.read(fd)? as u32;
    Ok(Options {
        is_send_buffer_locked: locks & SOCK_SNDBUF_LOCK != 0,
        is_receive_buffer_locked: locks & SOCK_RCVBUF_LOCK != 0,
        no_delay: opt::TCP_NODELAY.read(fd)? != 0,
        cork: opt::TCP_CORK.read(fd)? != 0,
        keep_alive: KeepAlive {
            enabled: opt::SO_KEEPALIVE.read(fd)? != 0,
            idle: Duration::from_secs(opt::TCP_KEEPIDLE.read(fd)? as u64),
            interval: Duration::from_secs(opt::TCP_KEEPINTVL.read(fd)? as u64),
            probes: opt::TCP_KEEPCNT.read(fd)? as u8,
        },
        user_timeout: (user_timeout > 0).then(|| Duration::from_millis(user_timeout as u64)),
        unsent_limit: Some(opt::TCP_NOTSENT_LOWAT.read(fd)? as u32).filter(|limit| *limit > 0),
        ..common
    })
}
