//! The prepared Ethernet and IP headers of one flow.

use sidelane_flow::{Flow, Path, mapped};

use crate::MAX_FRAME;
use crate::checksum::{fold, fold_short, sum};

pub(crate) const ETHERNET_LEN: usize = 14;
pub(crate) const IPV4_LEN: usize = 20;
pub(crate) const IPV6_LEN: usize = 40;
pub(crate) const ETHERTYPE_IPV4: u16 = 0x0800;
pub(crate) const ETHERTYPE_IPV6: u16 = 0x86dd;
const DONT_FRAGMENT: u8 = 0x40;

/// All that stays the same in a flow's frames, up to and including the ports.
#[derive(Clone, Debug)]
pub(crate) struct Framing {
    template: [u8; ETHERNET_LEN + IPV6_LEN],
    ports: [u8; 4],
    is_ipv4: bool,
    identification: u16,
    /// The sum of the IPv4 header without its length and identification.
    header_sum: u16,
    /// The sum of the ports and of the pseudo-header without its length.
    transport_sum: u16,
}

impl Framing {
    pub fn new(flow: Flow, path: &Path, traffic_class: u8, hop_limit: u8) -> Self {
        let (local, remote, protocol) = (flow.local(), flow.remote(), flow.protocol() as u8);
        let mut template = [0; ETHERNET_LEN + IPV6_LEN];
        let (ethernet, ip) = template.split_at_mut(ETHERNET_LEN);
        ethernet[..6].copy_from_slice(&path.next_hop);
        ethernet[6..12].copy_from_slice(&path.source);
        let is_ipv4 = local.is_ipv4() && remote.is_ipv4();
        let (source, destination) = (mapped(local.ip()).octets(), mapped(remote.ip()).octets());
        let addresses = if is_ipv4 {
            put(ethernet, 12, ETHERTYPE_IPV4.to_be_bytes());
            put(ip, 0, [0x45, 0, 0, 0, 0, 0, DONT_FRAGMENT, 0, 0, protocol]);
            ip[12..16].copy_from_slice(&source[12..]);
            ip[16..20].copy_from_slice(&destination[12..]);
            &ip[12..IPV4_LEN]
        } else {
            put(ethernet, 12, ETHERTYPE_IPV6.to_be_bytes());
            ip[6] = protocol;
            put(ip, 8, source);
            put(ip, 24, destination);
            &ip[8..]
        };
        let ports = (u32::from(local.port()) << 16 | u32::from(remote.port())).to_be_bytes();
        let transport_sum = fold(sum(addresses) + u64::from(protocol) + sum(&ports));
        let mut framing = Self { template, ports, is_ipv4, identification: 0, header_sum: 0, transport_sum };
        framing.mark(traffic_class, hop_limit);
        framing
    }

    /// Sets the two fields of the IP header that socket options control.
    pub fn mark(&mut self, traffic_class: u8, hop_limit: u8) {
        let ip = &mut self.template[ETHERNET_LEN..];
        if self.is_ipv4 {
            (ip[1], ip[8]) = (traffic_class, hop_limit);
            self.header_sum = fold(sum(&ip[..IPV4_LEN]));
        } else {
            (ip[0], ip[1], ip[7]) = (0x60 | traffic_class >> 4, traffic_class << 4, hop_limit);
        }
    }

    /// Lets routers fragment its IPv4 packets, whose identifications count from `first`.
    pub fn allow_fragments(&mut self, first: u16) {
        if self.is_ipv4 {
            (self.template[ETHERNET_LEN + 6], self.identification) = (0, first);
            self.header_sum = fold(sum(&self.template[ETHERNET_LEN..][..IPV4_LEN]));
        }
    }

    /// The bytes of a frame before the transport header.
    #[inline]
    pub fn len(&self) -> usize {
        ETHERNET_LEN + if self.is_ipv4 { IPV4_LEN } else { IPV6_LEN }
    }

    /// The bytes from the transport header on that fit both the path and a frame.
    pub fn room(&self, path: &Path) -> usize {
        (ETHERNET_LEN + usize::from(path.mtu)).min(MAX_FRAME).saturating_sub(self.len())
    }

    /// Writes the headers up to the ports. Returns the transport's part of `frame`, and the sum of its pseudo-header
    /// and ports.
    #[inline(always)]
    pub fn write<'a>(&mut self, frame: &'a mut [u8]) -> (&'a mut [u8], u64) {
        let transport = if self.is_ipv4 {
            let (headers, transport) = frame.split_at_mut(ETHERNET_LEN + IPV4_LEN);
            let len = (IPV4_LEN + transport.len()) as u16;
            self.identification = self.identification.wrapping_add(1);
            let checksum = !fold_short(u32::from(self.header_sum) + u32::from(len) + u32::from(self.identification));
            headers.copy_from_slice(&self.template[..ETHERNET_LEN + IPV4_LEN]);
            put(headers, ETHERNET_LEN + 2, (u32::from(len) << 16 | u32::from(self.identification)).to_be_bytes());
            put(headers, ETHERNET_LEN + 10, checksum.to_be_bytes());
            transport
        } else {
            let (headers, transport) = frame.split_at_mut(ETHERNET_LEN + IPV6_LEN);
            headers.copy_from_slice(&self.template);
            put(headers, ETHERNET_LEN + 4, (transport.len() as u16).to_be_bytes());
            transport
        };
        put(transport, 0, self.ports);
        let sum = u64::from(self.transport_sum) + transport.len() as u64;
        (transport, sum)
    }
}

/// An IP packet in an Ethernet frame with these addresses, the destination first.
pub fn framed(addresses: [[u8; 6]; 2], packet: &[u8]) -> Vec<u8> {
    let ether_type = if packet.first().is_some_and(|first| first >> 4 == 4) { ETHERTYPE_IPV4 } else { ETHERTYPE_IPV6 };
    [addresses.as_flattened(), &ether_type.to_be_bytes(), packet].concat()
}

/// Writes a field at an offset that the caller knows to be in bounds.
#[inline(always)]
pub(crate) fn put<const N: usize>(bytes: &mut [u8], at: usize, field: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&field);
}

/// Reads a field at an offset that the caller knows to be in bounds.
#[inline(always)]
pub(crate) fn get<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[at..at + N]);
    field
}
