//! Examines a UDP socket that is offered for a group's datagrams, arriving or leaving. Nothing here changes it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use linux_raw_sys::net::{MCAST_INCLUDE, MCAST_MSFILTER};
use sidelane_flow::{Flow, Protocol, Reason};

use crate::Error;
use crate::candidate::{Association, examine_udp};
use crate::netlink::{address, family, number};
use crate::routing::{Query, Routing};
use crate::sockopt::*;

// The layout of `struct group_filter`: the interface, the group, the mode, the count and the sources.
const STORAGE: usize = size_of::<libc::sockaddr_storage>();
const GROUP_AT: usize = align_of::<libc::sockaddr_storage>();
const MODE_AT: usize = GROUP_AT + STORAGE;
const COUNT_AT: usize = MODE_AT + 4;
const SOURCES_AT: usize = COUNT_AT + 4;

/// The most sources of one filter that are read.
const SOURCES: usize = 256;
type Filter = [u8; SOURCES_AT + SOURCES * STORAGE];

/// The widest IPv6 scope whose groups are named together with an interface.
const LINK_SCOPE: u8 = 2;

/// What one source sends to a group that the socket has joined.
pub struct Subscription {
    /// Its flow has the group as its local address.
    pub association: Association,
    /// Where the socket has joined.
    pub interface: u32,
}

impl Subscription {
    /// Examines a descriptor that should be a UDP socket of the given [`namespace`](crate::socket::namespace).
    pub fn examine(
        fd: BorrowedFd<'_>,
        source: SocketAddr,
        group: IpAddr,
        namespace: u64,
        routing: &mut Routing,
    ) -> Result<Self, Error> {
        let bound = examine_udp(fd, namespace)?;
        let (own, sender, group) = (bound.ip().to_canonical(), source.ip().to_canonical(), group.to_canonical());
        // An unspecified peer would stand for the whole port in the steering map.
        let is_sender = sender.is_ipv4() == group.is_ipv4() && !sender.is_unspecified() && !sender.is_multicast();
        if !group.is_multicast() || !is_sender {
            return Err(Reason::NotUnicast.into());
        }
        let association = Association::of(fd, Flow::new(Protocol::Udp, (group, bound.port()).into(), source))?;
        if !(association.receives && (own.is_unspecified() || own == group)) {
            return Err(Reason::NotJoined.into());
        }
        if routing.is_local(sender) {
            return Err(Reason::Loopback.into());
        }
        // What a socket gets by `IP_MULTICAST_ALL` alone would end, unannounced, with another's membership.
        let links = routing.links()?;
        let mut joined = links.iter().map(|link| link.index).filter(|&index| admits(fd, index, group, sender));
        match (joined.next(), joined.next()) {
            (Some(interface), None) => Ok(Self { association, interface }),
            (None, _) => Err(Reason::NotJoined.into()),
            _ => Err(Reason::SeveralInterfaces.into()),
        }
    }
}

/// Whether the socket has joined `group` on `interface`, with a filter that lets `source` in.
fn admits(fd: BorrowedFd<'_>, interface: u32, group: IpAddr, source: IpAddr) -> bool {
    // The level, and where a socket address has its IP address.
    let (level, at, octets) = match group {
        IpAddr::V4(ip) => (libc::IPPROTO_IP, 4, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::IPPROTO_IPV6, 8, ip.octets().to_vec()),
    };
    let mut filter: Filter = [0; _];
    let mut put = |at: usize, bytes: &[u8]| filter[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, &interface.to_ne_bytes());
    put(GROUP_AT, &u16::from(family(group)).to_ne_bytes());
    put(GROUP_AT + at, &octets);
    put(COUNT_AT, &(SOURCES as u32).to_ne_bytes());
    if Opt::<Filter>::new("MCAST_MSFILTER", level, MCAST_MSFILTER).exchange(fd, &mut filter).is_err() {
        return false;
    }
    let count = number(&filter, COUNT_AT).unwrap_or(0) as usize;
    let mut sources = filter[SOURCES_AT..].as_chunks::<STORAGE>().0.iter().take(count);
    let is_listed = sources.any(|listed| address(&listed[at..][..octets.len()]) == Some(source));
    if number(&filter, MODE_AT) == Some(MCAST_INCLUDE) { is_listed } else { !is_listed && count <= SOURCES }
}

/// What the socket sends to a group.
pub struct Publication {
    /// Its options have the hop limit for groups.
    pub association: Association,
    /// The interface that the socket has chosen, or zero.
    pub interface: u32,
    /// Whether this host's subscribers get a copy.
    pub loops: bool,
}

impl Publication {
    /// Examines a descriptor that should be a UDP socket of the given [`namespace`](crate::socket::namespace). `index`
    /// is what its holder knows `IP_MULTICAST_IF` to have been given: only the address can be read back.
    pub fn examine(
        fd: BorrowedFd<'_>,
        group: SocketAddr,
        index: Option<u32>,
        namespace: u64,
        routing: &mut Routing,
    ) -> Result<Self, Error> {
        let stay = |why| Err(Error::Stay(Reason::NotUnicast, why));
        let mut bound = examine_udp(fd, namespace)?;
        // Unlike the other options, this one goes by the family of the socket and not by that of the group.
        let loops = if bound.is_ipv6() { IPV6_MULTICAST_LOOP } else { IP_MULTICAST_LOOP }.get(fd)? != 0;
        match bound.ip().to_canonical() {
            IpAddr::V4(ip) if ip.is_multicast() => bound.set_ip(Ipv4Addr::UNSPECIFIED.into()),
            IpAddr::V6(ip) if ip.is_multicast() => bound.set_ip(Ipv6Addr::UNSPECIFIED.into()),
            _ => {}
        }
        let mut association = Association::between(fd, bound, group)?;
        let (query, flow) = (association.query, association.query.flow);
        let (interface, hops) = match flow.remote().ip() {
            ip if !ip.is_multicast() => return stay("not a group"),
            IpAddr::V6(ip) if ip.octets()[1] & 0xf <= LINK_SCOPE => return stay("sending to a link-local group"),
            IpAddr::V6(_) => (IPV6_MULTICAST_IF.get(fd)?, IPV6_MULTICAST_HOPS),
            IpAddr::V4(_) => {
                let chosen = Ipv4Addr::from(IP_MULTICAST_IF.get(fd)?);
                let from_chosen = Flow::new(Protocol::Udp, (chosen, bound.port()).into(), group);
                let from_chosen = Query { flow: from_chosen, ..query };
                if flow.local().ip().is_unspecified() {
                    association.query = from_chosen;
                }
                let interface = match index {
                    Some(index @ 1..) => index,
                    // Without an interface, the kernel routes a group's datagram by the one that has its source.
                    _ if !chosen.is_unspecified() => routing.route_to_group(&from_chosen, 0)?.neighbour.interface,
                    Some(0) => 0,
                    None => return stay("the interface of an inherited socket is not known"),
                };
                (interface, IP_MULTICAST_TTL)
            }
        };
        association.options.hop_limit = hops.get(fd)? as u8;
        if association.options.hop_limit == 0 {
            return Err(Reason::Loopback.into());
        }
        association.receives = false;
        Ok(Self { association, interface, loops })
    }
}
