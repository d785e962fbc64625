//! Asking the kernel about one route, neighbour or address.

use std::net::IpAddr;

use libc::{RTM_GETADDR, RTM_GETNEIGH, RTM_GETROUTE, RTM_NEWNEIGH};
use linux_raw_sys::netlink::NLM_F_ACK;
use netlink_packet_core::Parseable;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use rustix::io::Result;

use crate::netlink::{Netlink, Request, family};

/// The way that the kernel would send a packet.
#[derive(Default)]
pub(super) struct RouteEntry {
    pub kind: RouteType,
    pub encapsulates: bool,
    pub source: Option<IpAddr>,
    pub interface: Option<u32>,
    /// It may be of the other family.
    pub gateway: Option<IpAddr>,
    pub mtu: Option<u32>,
}

impl RouteEntry {
    pub fn ask(socket: &mut Netlink, to: IpAddr, traffic_class: u8, attributes: Vec<RouteAttribute>) -> Result<Self> {
        socket.ask(Request::of(RTM_GETROUTE, 0, &Self::message(to, traffic_class, attributes)), Self::parse)
    }

    /// The entry of the routing table that an address matches. For one of this host's it names the interface that has it.
    pub fn matched(socket: &mut Netlink, to: IpAddr) -> Result<Self> {
        let mut message = Self::message(to, 0, Vec::new());
        message.header.flags = RouteFlags::FibMatch;
        socket.ask(Request::of(RTM_GETROUTE, 0, &message), Self::parse)
    }

    fn message(to: IpAddr, traffic_class: u8, attributes: Vec<RouteAttribute>) -> RouteMessage {
        let (mut message, bits) = (RouteMessage::default(), if to.is_ipv4() { 32 } else { 128 });
        let header = &mut message.header;
        (header.address_family, header.tos) = (family(to).into(), traffic_class & !0b11);
        (header.destination_prefix_length, header.source_prefix_length) = (bits, bits);
        message.attributes = attributes;
        message.attributes.push(RouteAttribute::Destination(to.into()));
        message
    }

    fn parse(body: &[u8]) -> Option<Self> {
        let ip = |address| match address {
            RouteAddress::Inet(address) => Some(IpAddr::V4(address)),
            RouteAddress::Inet6(address) => Some(IpAddr::V6(address)),
            _ => None,
        };
        let mtu = |metric| if let RouteMetric::Mtu(mtu) = metric { Some(mtu) } else { None };
        let message = RouteMessage::parse(body).ok()?;
        let mut entry = Self { kind: message.header.kind, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                RouteAttribute::Encap(_) => entry.encapsulates = true,
                RouteAttribute::PrefSource(address) => entry.source = ip(address),
                RouteAttribute::Oif(index) => entry.interface = Some(index),
                RouteAttribute::Gateway(address) => entry.gateway = ip(address),
                RouteAttribute::Via(RouteVia::Inet(address)) => entry.gateway = Some(address.into()),
                RouteAttribute::Via(RouteVia::Inet6(address)) => entry.gateway = Some(address.into()),
                RouteAttribute::Metrics(metrics) => entry.mtu = metrics.into_iter().find_map(mtu),
                _ => {}
            }
        }
        Some(entry)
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

/// What the kernel knows of a neighbour.
pub(super) struct NeighbourEntry {
    pub neighbour: Neighbour,
    pub state: NeighbourState,
    pub flags: NeighbourFlags,
    /// The kernel gives it only for an entry that may be used.
    pub hardware_address: Option<[u8; 6]>,
}

impl NeighbourEntry {
    pub fn ask(socket: &mut Netlink, neighbour: Neighbour) -> Result<Self> {
        socket.ask(Request::of(RTM_GETNEIGH, 0, &Self::message(neighbour)), Self::parse)
    }

    /// Has the kernel act as if it had a packet for the neighbour.
    pub fn mark_used(socket: &mut Netlink, neighbour: Neighbour, flags: u32) -> Result<()> {
        let mut message = Self::message(neighbour);
        message.header.flags = NeighbourFlags::Use;
        socket.ask_all(Request::of(RTM_NEWNEIGH, NLM_F_ACK | flags, &message), |_| {})
    }

    fn message(Neighbour { interface, address }: Neighbour) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        (message.header.family, message.header.ifindex) = (family(address).into(), interface);
        message.attributes.push(NeighbourAttribute::Destination(address.into()));
        message
    }

    /// `None` for an entry that has no IP address, such as a bridge's.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let NeighbourMessage { header, attributes, .. } = NeighbourMessage::parse(body).ok()?;
        let (mut address, mut hardware_address) = (None, None);
        for attribute in attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => address = Some(ip.into()),
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => address = Some(ip.into()),
                NeighbourAttribute::LinkLayerAddress(bytes) => hardware_address = bytes.try_into().ok(),
                _ => {}
            }
        }
        let neighbour = Neighbour { interface: header.ifindex, address: address? };
        Some(Self { neighbour, state: header.state, flags: header.flags, hardware_address })
    }
}

/// Whether an interface has this IPv6 address.
pub(super) fn has_address(socket: &mut Netlink, address: IpAddr) -> bool {
    let mut message = AddressMessage::default();
    message.header.family = family(address).into();
    message.attributes.push(AddressAttribute::Address(address));
    socket.ask(Request::of(RTM_GETADDR, 0, &message), |_| Some(())).is_ok()
}
