//! Routes, links and neighbours: the way that the kernel would send a flow's packets, and news of changes to it.

mod link;

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use libc::{NDA_DST, NDA_LLADDR, RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_OIF, RTA_PREFSRC, RTA_SRC};
use libc::{
    RTM_DELLINK, RTM_DELNEIGH, RTM_GETADDR, RTM_GETLINK, RTM_GETNEIGH, RTM_GETROUTE, RTM_NEWLINK, RTM_NEWNEIGH,
};
use linux_raw_sys::netlink::rtattr_type_t::{
    RTA_DPORT, RTA_ENCAP, RTA_IP_PROTO, RTA_MARK, RTA_SPORT, RTA_UID, RTA_VIA,
};
use linux_raw_sys::netlink::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NTF_EXT_LEARNED, NTF_USE, rtnetlink_groups::*};
use rustix::io::Errno;
use sidelane_flow::{Flow, Path, Reason, group_address};

pub(crate) use self::link::{LINK_HEADER, link_request};
pub use self::link::{Link, LinkKind};
use crate::netlink::{self, Attributes, Netlink, Request, family, field, number};
use crate::{Error, Step};

/// The index of the loopback interface, in every namespace.
pub const LOOPBACK: u32 = 1;

// The lengths of `rtmsg`, `ndmsg` and `ifaddrmsg`.
const ROUTE_HEADER: usize = 12;
const NEIGHBOUR_HEADER: usize = 12;
const ADDRESS_HEADER: usize = 8;

const RTAX_MTU: u16 = 2;

/// All that routing rules may look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Query {
    /// The flow. If its local address is unspecified, the route chooses one.
    pub flow: Flow,
    /// The socket's owner.
    pub user: u32,
    /// `SO_MARK`.
    pub mark: u32,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub traffic_class: u8,
}

/// The outcome of a route lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The flow, with its local address filled in.
    pub flow: Flow,
    /// The next hop.
    pub neighbour: Neighbour,
    mtu: Option<u32>,
}

impl Route {
    /// The way by which a group's datagrams come. The flow's local address is the group.
    pub fn of_group(flow: Flow, interface: u32) -> Self {
        Self { flow, neighbour: Neighbour { interface, address: flow.local().ip() }, mtu: None }
    }
}

/// A host or a group on one of our links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Neighbour {
    /// The index of the interface.
    pub interface: u32,
    /// The host's address.
    pub address: IpAddr,
}

/// What has happened since the last look.
#[derive(Debug, Default)]
pub struct Changes {
    /// Whether any flow's path may differ.
    pub paths: bool,
    /// Whether any link may have changed or gone.
    pub links: bool,
}

/// The kernel's routing. Links and neighbours are cached: call [`Routing::changes`] whenever it is readable.
pub struct Routing {
    requests: Netlink,
    events: Netlink,
    links: HashMap<u32, Link>,
    neighbours: HashMap<Neighbour, [u8; 6]>,
}

impl AsFd for Routing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Routing {
    /// Starts to follow the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        let groups = [
            RTNLGRP_LINK,
            RTNLGRP_NEIGH,
            RTNLGRP_NEXTHOP,
            RTNLGRP_IPV4_IFADDR,
            RTNLGRP_IPV4_ROUTE,
            RTNLGRP_IPV4_RULE,
            RTNLGRP_IPV6_IFADDR,
            RTNLGRP_IPV6_ROUTE,
            RTNLGRP_IPV6_RULE,
        ];
        let (requests, events) = (Netlink::open(None, &[])?, Netlink::open(None, &groups.map(|group| group as u32))?);
        Ok(Self { requests, events, links: HashMap::new(), neighbours: HashMap::new() })
    }

    /// Asks the kernel for a flow's route, policy rules and the cached path MTU included.
    pub fn route(&mut self, query: &Query) -> Result<Route, Error> {
        self.look_up(query, None)
    }

    /// As [`Routing::route`], for a flow to a group. It leaves by `interface` unless that is zero.
    pub fn route_to_group(&mut self, query: &Query, interface: u32) -> Result<Route, Error> {
        self.look_up(query, Some(interface))
    }

    fn look_up(&mut self, query: &Query, group_interface: Option<u32>) -> Result<Route, Error> {
        let (local, remote) = (query.flow.local(), query.flow.remote());
        let mut request = route_request(remote.ip(), query.traffic_class)
            .with(RTA_IP_PROTO as u16, &[query.flow.protocol() as u8])
            .with(RTA_SPORT as u16, &local.port().to_be_bytes())
            .with(RTA_DPORT as u16, &remote.port().to_be_bytes())
            .with(RTA_UID as u16, &query.user.to_ne_bytes())
            .with(RTA_MARK as u16, &query.mark.to_ne_bytes());
        if let Some(interface @ 1..) = group_interface {
            request = request.with(RTA_OIF, &interface.to_ne_bytes());
        }
        let bound = Some(local.ip()).filter(|address| !address.is_unspecified());
        if let Some(address) = bound {
            // Only for IPv4 does the lookup itself mind a source address that has gone.
            if address.is_ipv6() && !self.has_ipv6_address(address) {
                return Err(Reason::NoRoute.into());
            }
            request = request.with_address(RTA_SRC, address);
        }
        let answer = self.requests.ask(request, |body| {
            let attributes = Attributes::after(ROUTE_HEADER, body);
            match *body.get(7)? {
                _ if attributes.get(RTA_ENCAP as u16).is_some() => {
                    return Some(Err(Reason::NotEthernet));
                }
                libc::RTN_UNICAST => {}
                libc::RTN_MULTICAST if group_interface.is_some() => {}
                libc::RTN_LOCAL | libc::RTN_ANYCAST => return Some(Err(Reason::Loopback)),
                libc::RTN_BROADCAST | libc::RTN_MULTICAST => return Some(Err(Reason::NotUnicast)),
                _ => return None,
            }
            let source = SocketAddr::new(bound.or(attributes.address(RTA_PREFSRC))?, local.port());
            // A gateway of the other family is given after its family's number.
            let via = attributes.get(RTA_VIA as u16).and_then(|via| netlink::address(via.get(2..)?));
            let address = attributes.address(RTA_GATEWAY).or(via).unwrap_or(remote.ip());
            Some(Ok(Route {
                flow: Flow::new(query.flow.protocol(), source, remote),
                neighbour: Neighbour { interface: attributes.number(RTA_OIF)?, address },
                mtu: attributes.nested(RTA_METRICS).number(RTAX_MTU),
            }))
        });
        // Each kind of rejecting route or rule has an errno of its own.
        Ok(answer.unwrap_or(Err(Reason::NoRoute))?)
    }

    fn has_ipv6_address(&mut self, address: IpAddr) -> bool {
        let mut header = [0; ADDRESS_HEADER];
        header[0] = family(address);
        let request = Request::new(RTM_GETADDR, 0, &header).with_address(libc::IFA_ADDRESS, address);
        self.requests.ask(request, |_| Some(())).is_ok()
    }

    /// Completes a route with the Ethernet addresses and the MTU.
    pub fn path(&mut self, route: &Route) -> Result<Path, Error> {
        let link = self.link(route.neighbour.interface).filter(|link| link.up).ok_or(Reason::NoRoute)?;
        if link.kind == LinkKind::Other {
            return Err(Reason::NotEthernet.into());
        }
        let link_mtu = if route.flow.remote().is_ipv6() { link.ipv6_mtu.min(link.mtu) } else { link.mtu };
        let mtu = route.mtu.map_or(link_mtu, |mtu| mtu.min(link_mtu)).try_into().unwrap_or(u16::MAX);
        let (interface, source) = (link.index, link.address);
        let next_hop = match group_address(route.neighbour.address).or(self.neighbours.get(&route.neighbour).copied()) {
            Some(known) => known,
            None => match self.requests.ask(neighbour_request(RTM_GETNEIGH, route.neighbour, 0, 0), hardware_address) {
                Err(Errno::NOENT | Errno::BADMSG) => return Err(Reason::NoNeighbour.into()),
                found => *self.neighbours.entry(route.neighbour).or_insert(found.step("looking up a neighbour")?),
            },
        };
        Ok(Path { interface, source, next_hop, mtu })
    }

    /// Whether a packet that this host sends to its own `address` by `interface` is delivered here. A rule may send
    /// it out instead.
    pub fn stays_local(&mut self, address: IpAddr, interface: u32) -> bool {
        let request = route_request(address, 0).with(RTA_OIF, &interface.to_ne_bytes());
        self.requests.ask(request, |body| body.get(7).copied()) == Ok(libc::RTN_LOCAL)
    }

    /// The address from which this host would answer a `source` that it hears on `interface`.
    pub fn reply_address(&mut self, source: IpAddr, interface: u32) -> Option<IpAddr> {
        let requests = [route_request(source, 0), route_request(source, 0).with(RTA_OIF, &interface.to_ne_bytes())];
        let preferred = |body: &[u8]| Attributes::after(ROUTE_HEADER, body).address(RTA_PREFSRC);
        requests.into_iter().find_map(|request| self.requests.ask(request, preferred).ok())
    }

    /// Whether `address` is one of this host's own.
    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.requests.ask(route_request(address, 0), |body| body.get(7).copied()) == Ok(libc::RTN_LOCAL)
    }

    /// Has the kernel resolve a neighbour for which it has no usable entry.
    pub fn seek_neighbour(&mut self, neighbour: Neighbour) {
        let request = neighbour_request(RTM_NEWNEIGH, neighbour, NLM_F_ACK | NLM_F_CREATE, NTF_USE as u8);
        // A failure shows as a neighbour that stays unresolved.
        let _ = self.requests.ask_all(request, |_| {});
    }

    /// The interface with this index.
    pub fn link(&mut self, index: u32) -> Option<&Link> {
        if !self.links.contains_key(&index) {
            let link = self.requests.ask(link_request(index), Link::parse).ok()?;
            self.links.insert(index, link);
        }
        self.links.get(&index)
    }

    /// Every interface.
    pub fn links(&mut self) -> Result<Vec<Link>, Error> {
        let mut links = Vec::new();
        let request = Request::new(RTM_GETLINK, NLM_F_DUMP, &[0; LINK_HEADER]);
        self.requests.ask_all(request, |body| links.extend(Link::parse(body))).step("listing the interfaces")?;
        Ok(links)
    }

    /// Has the kernel confirm a neighbour that has gone stale, as its own traffic would.
    pub fn use_neighbour(&mut self, neighbour: Neighbour) {
        // `NTF_USE` would strip an entry of being permanent or externally learnt.
        let is_stale = |body: &[u8]| {
            Some(
                u16::from_ne_bytes(field(body, 8)?) == libc::NUD_STALE
                    && u32::from(*body.get(10)?) & NTF_EXT_LEARNED == 0,
            )
        };
        if self.requests.ask(neighbour_request(RTM_GETNEIGH, neighbour, 0, 0), is_stale) == Ok(true) {
            // It fails only if the entry has just gone, and that is an event.
            let _ = self.requests.ask_all(neighbour_request(RTM_NEWNEIGH, neighbour, NLM_F_ACK, NTF_USE as u8), |_| {});
        }
    }

    /// Reads the events that wait.
    pub fn changes(&mut self) -> Changes {
        let mut changes = Changes::default();
        let lost = self.events.events(|kind, body| match kind {
            RTM_NEWLINK | RTM_DELLINK => changes.links = true,
            RTM_NEWNEIGH | RTM_DELNEIGH => {
                let address = Attributes::after(NEIGHBOUR_HEADER, body).address(NDA_DST);
                let Some((interface, address)) = number(body, 4).zip(address) else { return };
                let neighbour = Neighbour { interface, address };
                let now = hardware_address(body).filter(|_| kind == RTM_NEWNEIGH);
                if self.neighbours.get(&neighbour).is_some_and(|&known| Some(known) != now) {
                    self.neighbours.remove(&neighbour);
                    changes.paths = true;
                }
            }
            RTM_GETNEIGH => {}
            _ => changes.paths = true,
        });
        if lost || changes.links {
            self.links.clear();
            self.neighbours.clear();
            (changes.links, changes.paths) = (true, true);
        }
        changes
    }
}

fn route_request(target: IpAddr, traffic_class: u8) -> Request {
    let mut header = [0; ROUTE_HEADER];
    let bits = if target.is_ipv4() { 32 } else { 128 };
    header[..4].copy_from_slice(&[family(target), bits, bits, traffic_class & !0b11]);
    Request::new(RTM_GETROUTE, 0, &header).with_address(RTA_DST, target)
}

fn neighbour_request(kind: u16, neighbour: Neighbour, flags: u32, entry_flags: u8) -> Request {
    let header = [[family(neighbour.address), 0, 0, 0], neighbour.interface.to_ne_bytes(), [0, 0, entry_flags, 0]];
    Request::new(kind, flags, header.as_flattened()).with_address(NDA_DST, neighbour.address)
}

/// The kernel gives it only for an entry that may be used.
fn hardware_address(body: &[u8]) -> Option<[u8; 6]> {
    Attributes::after(NEIGHBOUR_HEADER, body).array(NDA_LLADDR)
}
