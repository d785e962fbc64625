//! A UDP socket's part in groups: what it gets of them, and how it sends to them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use linux_raw_sys::net::{MCAST_INCLUDE, MCAST_JOIN_GROUP, MCAST_JOIN_SOURCE_GROUP, MCAST_MSFILTER};
use sidelane_flow::{Flow, Options, Protocol, Reason};

use crate::Error;
use crate::candidate::{Association, Bound, describe, peer, unusual};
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

/// A socket that may have joined groups.
#[derive(Clone, Copy, Debug)]
pub struct Subscriber {
    /// Its address, as the wire has it.
    pub bound: SocketAddr,
    /// The interface that it is bound to, or zero.
    pub device: u32,
    /// Whether it gets IPv4 datagrams.
    pub takes_ipv4: bool,
    /// Whether it gets the IPv4 groups, and the IPv6 ones, that only others have joined.
    pub takes_all: [bool; 2],
    /// Its options.
    pub options: Options,
    /// Identifies it.
    pub inode: u64,
}

impl Subscriber {
    /// Reads what decides which datagrams it gets, but for its memberships.
    pub fn examine(Bound { fd, address }: Bound<'_>) -> Result<Self, Error> {
        if peer(fd).is_some() {
            return Err(unusual("a group's member that is connected"));
        }
        let bound = SocketAddr::new(address.ip().to_canonical(), address.port());
        let (query, options, inode) = describe(fd, Flow::new(Protocol::Udp, bound, bound))?;
        let takes_ipv4 = address.is_ipv4() || IPV6_V6ONLY.get(fd)? == 0;
        let takes_all = [IP_MULTICAST_ALL, IPV6_MULTICAST_ALL].map(|option| option.read(fd).is_ok_and(|on| on != 0));
        Ok(Self { bound, device: query.device, takes_ipv4, takes_all, options, inode })
    }
}

/// Whether a socket with this address and device is in the way of a group's datagrams on an interface.
pub fn is_in_the_way(bound: IpAddr, takes_ipv4: bool, device: u32, group: IpAddr, interface: u32) -> bool {
    let is_wildcard = bound.is_unspecified() && if group.is_ipv4() { takes_ipv4 } else { bound.is_ipv6() };
    (bound == group || is_wildcard) && [0, interface].contains(&device)
}

/// The sources that a socket wants of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sources {
    /// These alone.
    Only(Vec<IpAddr>),
    /// All but these.
    Except(Vec<IpAddr>),
    /// Only the kernel can tell.
    Unknown,
}

/// The level of an address's options, where a socket address has it, and its bytes.
fn layout(address: IpAddr) -> (i32, usize, Vec<u8>) {
    match address {
        IpAddr::V4(ip) => (libc::IPPROTO_IP, 4, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::IPPROTO_IPV6, 8, ip.octets().to_vec()),
    }
}

/// How `struct group_filter` and its kin begin: an interface, and then socket addresses.
fn request<const N: usize>(interface: u32, addresses: &[IpAddr]) -> [u8; N] {
    let mut request = [0; N];
    let mut put = |at: usize, bytes: &[u8]| request[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, &interface.to_ne_bytes());
    for (&address, start) in addresses.iter().zip((GROUP_AT..).step_by(STORAGE)) {
        let (_, at, octets) = layout(address);
        put(start, &u16::from(family(address)).to_ne_bytes());
        put(start + at, &octets);
    }
    request
}

/// Joins `group` on `interface`, for all sources unless some are named.
pub fn join(fd: BorrowedFd<'_>, interface: u32, group: IpAddr, sources: &[IpAddr]) -> Result<(), Error> {
    let level = layout(group).0;
    let any = Opt::<[u8; MODE_AT]>::new("MCAST_JOIN_GROUP", level, MCAST_JOIN_GROUP);
    let one = Opt::<[u8; MODE_AT + STORAGE]>::new("MCAST_JOIN_SOURCE_GROUP", level, MCAST_JOIN_SOURCE_GROUP);
    sources.is_empty().then(|| any.set(fd, request(interface, &[group]))).transpose()?;
    sources.iter().try_for_each(|source| one.set(fd, request(interface, &[group, *source])))
}

/// Has a socket of this family send to groups by `interface`, with this hop limit.
pub fn send_by(fd: BorrowedFd<'_>, is_ipv6: bool, interface: u32, hop_limit: u8) -> Result<(), Error> {
    if is_ipv6 {
        return IPV6_MULTICAST_IF.set(fd, interface).and_then(|()| IPV6_MULTICAST_HOPS.set(fd, hop_limit.into()));
    }
    // An `ip_mreqn`.
    IP_MULTICAST_IF.set_all(fd, &[[0; 4], [0; 4], interface.to_ne_bytes()])?;
    IP_MULTICAST_TTL.set(fd, hop_limit.into())
}

/// What the socket wants of `group`, if it has joined that on `interface`.
pub fn membership(fd: BorrowedFd<'_>, interface: u32, group: IpAddr) -> Option<Sources> {
    let (level, at, octets) = layout(group);
    let mut filter: Filter = request(interface, &[group]);
    filter[COUNT_AT..SOURCES_AT].copy_from_slice(&(SOURCES as u32).to_ne_bytes());
    Opt::<Filter>::new("MCAST_MSFILTER", level, MCAST_MSFILTER).exchange(fd, &mut filter).ok()?;
    let count = number(&filter, COUNT_AT)? as usize;
    let listed = filter[SOURCES_AT..].as_chunks::<STORAGE>().0.iter().take(count);
    let listed = listed.filter_map(|listed| address(&listed[at..][..octets.len()])).collect();
    Some(match number(&filter, MODE_AT) {
        _ if count > SOURCES => Sources::Unknown,
        Some(MCAST_INCLUDE) => Sources::Only(listed),
        _ => Sources::Except(listed),
    })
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
    /// `index` is what the socket's holder knows `IP_MULTICAST_IF` to have been given: only the address can be read back.
    pub fn examine(
        Bound { fd, address: mut bound }: Bound<'_>,
        group: SocketAddr,
        index: Option<u32>,
        routing: &mut Routing,
    ) -> Result<Self, Error> {
        let stay = |why| Err(Error::Stay(Reason::NotUnicast, why));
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
                    _ if query.device != 0 => query.device,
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
