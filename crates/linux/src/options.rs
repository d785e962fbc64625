//! What each socket option means for a lane. One that is not listed here keeps its socket in the kernel.

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, SOL_SOCKET};
use linux_raw_sys::net::*;
use sidelane_flow::Protocol;

use crate::candidate;

/// What setting an option asks of a promoted socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Support {
    /// A lane reads it back from the kernel's socket, or it has no bearing on an established flow.
    InLane,
    /// The agent must look at the socket again.
    Examined,
    /// Only the kernel serves it.
    Unknown,
}

/// The support of an option that is given `value`.
pub fn support(protocol: Protocol, level: i32, name: i32, value: &[u8]) -> Support {
    let is_tcp = protocol == Protocol::Tcp;
    match (level, name as u32) {
        // With either, a UDP socket's datagrams may become another's.
        (SOL_SOCKET, SO_REUSEADDR | SO_REUSEPORT) if !is_tcp => Support::Examined,
        (IPPROTO_IPV6, IPV6_MTU) if !is_tcp => Support::Examined,
        (IPPROTO_TCP, TCP_CONGESTION) if value.split(|byte| *byte == 0).next() == Some(b"cubic") => Support::InLane,
        (level, name) if honoured(level).contains(&name) => Support::InLane,
        (level, number) if examined(level).contains(&number) || candidate::examines(level, name) => Support::Examined,
        _ => Support::Unknown,
    }
}

/// The name of an [unknown](Support::Unknown) option, for people.
pub fn name(level: i32, number: i32) -> String {
    macro_rules! names {
        ($($level:ident: $($name:ident)*;)*) => { [$($(($level, $name as i32, stringify!($name))),*),*] };
    }
    let names = names! {
        SOL_SOCKET: SO_NO_CHECK SO_PASSCRED SO_TXREHASH SO_RESERVE_MEM SO_SELECT_ERR_QUEUE SO_NOFCS SO_CNX_ADVICE;
        IPPROTO_TCP: TCP_CONGESTION TCP_WINDOW_CLAMP TCP_MD5SIG TCP_MD5SIG_EXT TCP_THIN_LINEAR_TIMEOUTS TCP_THIN_DUPACK
            TCP_RTO_MIN_US TCP_RTO_MAX_MS TCP_DELACK_MAX_US;
        IPPROTO_IP: IP_XFRM_POLICY IP_IPSEC_POLICY IP_RECVERR_RFC4884;
        IPPROTO_IPV6: IPV6_MTU IPV6_PKTINFO IPV6_AUTOFLOWLABEL IPV6_FLOWLABEL_MGR IPV6_XFRM_POLICY IPV6_TRANSPARENT
            IPV6_HOPOPTS IPV6_DSTOPTS IPV6_RTHDR IPV6_ADDRFORM;
    };
    let known = names.into_iter().find(|known| (known.0, known.1) == (level, number));
    known.map_or_else(|| format!("option {number} of level {level}"), |known| known.2.into())
}

#[rustfmt::skip]
fn honoured(level: i32) -> &'static [u32] {
    match level {
        SOL_SOCKET => &[
            SO_SNDBUF, SO_RCVBUF, SO_SNDBUFFORCE, SO_RCVBUFFORCE, SO_BUF_LOCK, SO_SNDTIMEO_OLD, SO_RCVTIMEO_OLD,
            SO_SNDTIMEO_NEW, SO_RCVTIMEO_NEW, SO_LINGER, SO_REUSEADDR, SO_REUSEPORT, SO_BROADCAST, SO_OOBINLINE,
            SO_KEEPALIVE, SO_BUSY_POLL, SO_PREFER_BUSY_POLL, SO_BUSY_POLL_BUDGET, SO_PRIORITY, SO_DEBUG, SO_INCOMING_CPU,
            SO_ZEROCOPY, SO_RXQ_OVFL,
        ],
        IPPROTO_TCP => &[
            TCP_NODELAY, TCP_CORK, TCP_QUICKACK, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_KEEPCNT, TCP_USER_TIMEOUT, TCP_LINGER2,
            TCP_NOTSENT_LOWAT, TCP_INQ,
        ],
        IPPROTO_UDP => &[libc::UDP_GRO as u32, libc::UDP_SEGMENT as u32],
        IPPROTO_IP => &[IP_TOS, IP_TTL, IP_PKTINFO, IP_MULTICAST_ALL],
        IPPROTO_IPV6 => &[IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_RECVPKTINFO, IPV6_MULTICAST_ALL],
        _ => &[],
    }
}

/// Beside those of [`candidate`]: what the agent reads in another way, what only shapes a bind or a handshake, and
/// what acts on errors and oversized datagrams, which are the kernel's.
#[rustfmt::skip]
fn examined(level: i32) -> &'static [u32] {
    match level {
        SOL_SOCKET => &[
            SO_MARK, SO_BINDTODEVICE, SO_BINDTOIFINDEX, SO_ATTACH_FILTER, SO_ATTACH_BPF, SO_DETACH_FILTER, SO_ATTACH_REUSEPORT_CBPF,
            SO_ATTACH_REUSEPORT_EBPF, SO_TIMESTAMP_OLD, SO_TIMESTAMP_NEW, SO_TIMESTAMPNS_OLD, SO_TIMESTAMPNS_NEW,
            SO_TIMESTAMPING_OLD, SO_TIMESTAMPING_NEW,
        ],
        IPPROTO_TCP => &[TCP_MAXSEG, TCP_SYNCNT, TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_FASTOPEN_KEY, TCP_FASTOPEN_NO_COOKIE],
        IPPROTO_IP => &[IP_OPTIONS, IP_RECVERR, IP_FREEBIND, IP_BIND_ADDRESS_NO_PORT, IP_LOCAL_PORT_RANGE, IP_RECVTOS],
        IPPROTO_IPV6 => &[IPV6_V6ONLY, IPV6_RECVERR, IPV6_FREEBIND, IPV6_ADDR_PREFERENCES, IPV6_MTU_DISCOVER, IPV6_DONTFRAG, IPV6_RECVTCLASS],
        _ => &[],
    }
}
