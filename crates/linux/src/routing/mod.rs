//! Routes, links and neighbours: the way that the kernel would send a flow's packets, and news of changes to it.

mod link;
mod messages;
mod sources;

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use libc::{RTM_DELLINK, RTM_DELNEIGH, RTM_GETACTION, RTM_GETNEIGH, RTM_NEWLINK, RTM_NEWNEIGH, RTM_NEWQDISC};
use linux_raw_sys::netlink::{NLM_F_CREATE, rtnetlink_groups::*};
use netlink_packet_route::neighbour::{NeighbourFlags, NeighbourState};
use netlink_packet_route::route::{RouteAttribute, RouteType};
use rustix::io::Errno;
use sidelane_flow::{Flow, Path, Reason, group_address};

pub use self::link::{Link, LinkKind};
pub use self::messages::Neighbour;
use self::messages::{NeighbourEntry, RouteEntry, has_address};
pub use self::sources::Intake;
use crate::netlink::Netlink;
use crate::{Error, Step};

/// The index of the loopback interface, in every namespace.
pub const LOOPBACK: u32 = 1;

// From `linux/rtnetlink.h`: the first and the last message about chains of tc filters.
const RTM_NEWCHAIN: u16 = 100;
const RTM_GETCHAIN: u16 = 102;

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
    /// `SO_BINDTOIFINDEX`, or zero.
    pub device: u32,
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

/// Where a flow is expected to go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Link,
    Group(u32),
    Host,
}

/// What has happened since the last look.
#[derive(Debug, Default)]
pub struct Changes {
    /// Whether any flow's path may differ.
    pub paths: bool,
    /// Whether any link may have changed or gone.
    pub links: bool,
    /// Whether any queueing discipline or tc filter may have.
    pub traffic_control: bool,
}

/// The kernel's routing. Links and neighbours are cached: call [`Routing::changes`] whenever it is readable.
pub struct Routing {
    requests: Netlink,
    events: Netlink,
    links: HashMap<u32, Link>,
    /// Those of all links.
    indices: Option<Vec<u32>>,
    intakes: HashMap<u32, Intake>,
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
            RTNLGRP_TC,
            RTNLGRP_IPV4_IFADDR,
            RTNLGRP_IPV4_NETCONF,
            RTNLGRP_IPV4_ROUTE,
            RTNLGRP_IPV4_RULE,
            RTNLGRP_IPV6_IFADDR,
            RTNLGRP_IPV6_NETCONF,
            RTNLGRP_IPV6_ROUTE,
            RTNLGRP_IPV6_RULE,
        ];
        let (requests, events) = (Netlink::open(None, &[])?, Netlink::open(None, &groups.map(|group| group as u32))?);
        let (links, indices, intakes, neighbours) = Default::default();
        Ok(Self { requests, events, links, indices, intakes, neighbours })
    }

    /// Asks the kernel for a flow's route, policy rules and the cached path MTU included.
    pub fn route(&mut self, query: &Query) -> Result<Route, Error> {
        self.look_up(query, Scope::Link)
    }

    /// As [`Routing::route`], for a flow to a group. It leaves by `interface` unless that is zero.
    pub fn route_to_group(&mut self, query: &Query, interface: u32) -> Result<Route, Error> {
        self.look_up(query, Scope::Group(interface))
    }

    /// As [`Routing::route`], for a flow that stays within this host.
    pub fn route_within(&mut self, query: &Query) -> Result<Route, Error> {
        self.look_up(query, Scope::Host)
    }

    fn look_up(&mut self, query: &Query, scope: Scope) -> Result<Route, Error> {
        let group_interface = if let Scope::Group(interface) = scope { Some(interface) } else { None };
        let (local, remote) = (query.flow.local(), query.flow.remote());
        let mut attributes = vec![
            RouteAttribute::IpProto(query.flow.protocol() as u8),
            RouteAttribute::Sport(local.port()),
            RouteAttribute::Dport(remote.port()),
            RouteAttribute::Uid(query.user),
            RouteAttribute::Mark(query.mark),
        ];
        let chosen = [query.device].into_iter().chain(group_interface).find(|interface| *interface != 0);
        attributes.extend(chosen.map(RouteAttribute::Oif));
        let bound = Some(local.ip()).filter(|address| !address.is_unspecified());
        // Only for IPv4 does the lookup itself mind a source address that has gone.
        if bound.is_some_and(|address| address.is_ipv6() && !has_address(&mut self.requests, address)) {
            return Err(Reason::NoRoute.into());
        }
        attributes.extend(bound.map(|address| RouteAttribute::Source(address.into())));
        // Each kind of rejecting route or rule has an errno of its own.
        let entry = RouteEntry::ask(&mut self.requests, remote.ip(), query.traffic_class, attributes);
        let entry = entry.map_err(|_| Reason::NoRoute)?;
        match entry.kind {
            _ if entry.encapsulates => Err(Reason::NotEthernet),
            RouteType::Local if scope == Scope::Host => Ok(()),
            RouteType::Unicast if scope == Scope::Host => Err(Reason::PathChanged),
            RouteType::Unicast => Ok(()),
            RouteType::Multicast if group_interface.is_some() => Ok(()),
            RouteType::Local | RouteType::Anycast => Err(Reason::Loopback),
            RouteType::Broadcast | RouteType::Multicast => Err(Reason::NotUnicast),
            _ => Err(Reason::NoRoute),
        }?;
        let interface = entry.interface.filter(|interface| [0, *interface].contains(&query.device));
        let (source, interface) = bound.or(entry.source).zip(interface).ok_or(Reason::NoRoute)?;
        Ok(Route {
            flow: Flow::new(query.flow.protocol(), SocketAddr::new(source, local.port()), remote),
            neighbour: Neighbour { interface, address: entry.gateway.unwrap_or(remote.ip()) },
            mtu: entry.mtu,
        })
    }

    /// The route to an address, by any interface or by the one given.
    fn route_to(&mut self, address: IpAddr, interface: Option<u32>) -> Option<RouteEntry> {
        RouteEntry::ask(&mut self.requests, address, 0, interface.map(RouteAttribute::Oif).into_iter().collect()).ok()
    }

    /// Completes a route with the Ethernet addresses and the MTU.
    pub fn path(&mut self, route: &Route) -> Result<Path, Error> {
        let link = self.link(route.neighbour.interface).filter(|link| link.up).ok_or(Reason::NoRoute)?;
        if link.kind == LinkKind::Other && link.index != LOOPBACK {
            return Err(Reason::NotEthernet.into());
        }
        let link_mtu = if route.flow.remote().is_ipv6() { link.ipv6_mtu.min(link.mtu) } else { link.mtu };
        let mtu = route.mtu.map_or(link_mtu, |mtu| mtu.min(link_mtu)).try_into().unwrap_or(u16::MAX);
        let (interface, source) = (link.index, link.address);
        let next_hop = match group_address(route.neighbour.address).or(self.neighbours.get(&route.neighbour).copied()) {
            Some(known) => known,
            None if interface == LOOPBACK => source,
            None => {
                let found = match NeighbourEntry::ask(&mut self.requests, route.neighbour) {
                    Err(Errno::NOENT) => None,
                    entry => entry.step("looking up a neighbour")?.hardware_address,
                };
                *self.neighbours.entry(route.neighbour).or_insert(found.ok_or(Reason::NoNeighbour)?)
            }
        };
        Ok(Path { interface, source, next_hop, mtu })
    }

    /// Whether a packet that this host sends to its own `address` by `interface` is delivered here. A rule may send
    /// it out instead.
    pub fn stays_local(&mut self, address: IpAddr, interface: u32) -> bool {
        self.route_to(address, Some(interface)).is_some_and(|route| route.kind == RouteType::Local)
    }

    /// What the kernel does with the groups' datagrams that an interface brings.
    pub fn intake(&mut self, interface: u32) -> Option<Intake> {
        let name = self.link(interface)?.name.clone();
        Some(*self.intakes.entry(interface).or_insert_with(|| Intake::read(&mut self.requests, &name)))
    }

    /// Whether the kernel takes in what `source` sends to a group that the host has joined on `interface`.
    pub fn accepts(&mut self, source: IpAddr, group: IpAddr, interface: u32) -> bool {
        sources::accepts(&mut self.requests, source, group, interface)
    }

    /// This host's IPv4 addresses.
    pub fn local_addresses(&mut self) -> Result<HashSet<Ipv4Addr>, Error> {
        sources::local_addresses(&mut self.requests).step("listing the addresses")
    }

    /// Whether the plain route to `address` leaves by `interface`.
    pub fn leaves_by(&mut self, address: IpAddr, interface: u32) -> bool {
        self.route_to(address, None).is_some_and(|route| route.interface == Some(interface))
    }

    /// Whether `address` is one of this host's own.
    pub fn is_local(&mut self, address: IpAddr) -> bool {
        self.route_to(address, None).is_some_and(|route| route.kind == RouteType::Local)
    }

    /// The interface that a datagram from this host to its own `address` is said to arrive by.
    pub fn owner_of(&mut self, address: IpAddr) -> u32 {
        RouteEntry::matched(&mut self.requests, address).ok().and_then(|entry| entry.interface).unwrap_or(LOOPBACK)
    }

    /// Has the kernel resolve a neighbour for which it has no usable entry.
    pub fn seek_neighbour(&mut self, neighbour: Neighbour) {
        // A failure shows as a neighbour that stays unresolved.
        let _ = NeighbourEntry::mark_used(&mut self.requests, neighbour, NLM_F_CREATE);
    }

    /// The interface with this index.
    pub fn link(&mut self, index: u32) -> Option<&Link> {
        if !self.links.contains_key(&index) {
            let link = Link::ask(&mut self.requests, index).ok()?;
            self.links.insert(index, link);
        }
        self.links.get(&index)
    }

    /// Every interface.
    pub fn links(&mut self) -> Result<Vec<Link>, Error> {
        Link::ask_all(&mut self.requests).step("listing the interfaces")
    }

    /// The index of every interface.
    pub fn indices(&mut self) -> Result<&[u32], Error> {
        let known = self
            .indices
            .take()
            .map_or_else(|| Ok(self.links()?.iter().map(|link| link.index).collect()), Ok::<_, Error>)?;
        Ok(self.indices.insert(known))
    }

    /// Has the kernel confirm a neighbour that has gone stale, as its own traffic would.
    pub fn use_neighbour(&mut self, neighbour: Neighbour) {
        // `NTF_USE` would strip an entry of being permanent or externally learnt.
        if let Ok(entry) = NeighbourEntry::ask(&mut self.requests, neighbour)
            && entry.state == NeighbourState::Stale
            && !entry.flags.contains(NeighbourFlags::ExtLearned)
        {
            // It fails only if the entry has just gone, and that is an event.
            let _ = NeighbourEntry::mark_used(&mut self.requests, neighbour, 0);
        }
    }

    /// Reads the events that wait.
    pub fn changes(&mut self) -> Changes {
        let mut changes = Changes::default();
        let lost = self.events.events(|kind, body| match kind {
            RTM_NEWLINK | RTM_DELLINK => changes.links = true,
            RTM_NEWNEIGH | RTM_DELNEIGH => {
                let Some(NeighbourEntry { neighbour, hardware_address, .. }) = NeighbourEntry::parse(body) else {
                    return;
                };
                let now = hardware_address.filter(|_| kind == RTM_NEWNEIGH);
                if self.neighbours.get(&neighbour).is_some_and(|&known| Some(known) != now) {
                    self.neighbours.remove(&neighbour);
                    changes.paths = true;
                }
            }
            RTM_GETNEIGH => {}
            RTM_NEWQDISC..=RTM_GETACTION | RTM_NEWCHAIN..=RTM_GETCHAIN => changes.traffic_control = true,
            _ => changes.paths = true,
        });
        if lost || changes.links {
            self.links.clear();
            self.neighbours.clear();
            (self.indices, changes.links, changes.paths) = (None, true, true);
        }
        self.intakes.retain(|_, _| !changes.paths);
        changes
    }
}
