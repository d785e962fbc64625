//! Recognising a plain frame of the flow that a caller waits for, in a third of the time that [`parse`] takes.
//!
//! Whatever is taken here, [`parse`] takes with the same result. The rest is left to it.
//!
//! [`parse`]: crate::parse

use std::net::SocketAddr;

use sidelane_flow::{Flow, Protocol};

use crate::Checksums;
use crate::checksum::{fold, is_valid, sum};
use crate::framing::{ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, IPV4_LEN, IPV6_LEN, get};
use crate::segment::{Segment, TCP_LEN};
use crate::udp::UDP_LEN;

/// The header fields that name the arriving frames of one flow.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    is_ipv4: bool,
    checksums: Checksums,
    ports: [u8; 4],
    /// The sum of the pseudo-header without its length.
    pseudo: u16,
    /// The source, then the destination. Those of IPv4 take the first 8 bytes.
    addresses: [u8; 32],
}

impl Expected {
    /// Expects the frames of `flow`.
    pub fn new(flow: &Flow, checksums: Checksums) -> Self {
        let (from, to, mut addresses) = (flow.remote(), flow.local(), [0; 32]);
        if let (SocketAddr::V4(from), SocketAddr::V4(to)) = (from, to) {
            addresses[..8].copy_from_slice([from.ip().octets(), to.ip().octets()].as_flattened());
        } else if let (SocketAddr::V6(from), SocketAddr::V6(to)) = (from, to) {
            addresses.copy_from_slice([from.ip().octets(), to.ip().octets()].as_flattened());
        }
        let ports = (u32::from(from.port()) << 16 | u32::from(to.port())).to_be_bytes();
        let pseudo = fold(sum(&addresses) + flow.protocol() as u64);
        Self { is_ipv4: to.is_ipv4(), checksums, ports, pseudo, addresses }
    }

    /// The segment in `frame`, if it is sound and of this TCP flow. A verified checksum is not looked at.
    #[inline(always)]
    pub fn segment<'a>(&self, frame: &'a [u8], is_verified: bool) -> Option<Segment<'a>> {
        let transport = self.transport(frame, Protocol::Tcp)?;
        if transport.len() >= TCP_LEN && (is_verified || self.verify(transport, 16)) {
            Segment::read_plain(transport)
        } else {
            None
        }
    }

    /// The payload in `frame`, if it is sound and of this UDP flow.
    #[inline(always)]
    pub fn datagram<'a>(&self, frame: &'a [u8], is_verified: bool) -> Option<&'a [u8]> {
        let transport = self.transport(frame, Protocol::Udp)?;
        let (header, payload) = transport.split_first_chunk::<UDP_LEN>()?;
        let is_whole = usize::from(u16::from_be_bytes(get(header, 4))) == transport.len();
        (is_whole && if get(header, 6) == [0, 0] { self.is_ipv4 } else { is_verified || self.verify(transport, 6) })
            .then_some(payload)
    }

    #[inline(always)]
    fn transport<'a>(&self, frame: &'a [u8], protocol: Protocol) -> Option<&'a [u8]> {
        let transport = if self.is_ipv4 {
            let (headers, rest) = frame.split_first_chunk::<{ ETHERNET_LEN + IPV4_LEN }>()?;
            let ([high, low], ip) = (ETHERTYPE_IPV4.to_be_bytes(), &headers[ETHERNET_LEN..]);
            if masked(get(headers, 12), [0xff, 0xff, 0xff, 0]) != [high, low, 0x45, 0]
                || masked(get(ip, 6), [0x3f, 0xff, 0, 0xff]) != [0, 0, 0, protocol as u8]
                || get::<8>(ip, 12) != get(&self.addresses, 0)
                || !is_valid(ip, 0)
            {
                return None;
            }
            rest.get(..usize::from(u16::from_be_bytes(get(ip, 2))).wrapping_sub(IPV4_LEN))?
        } else {
            let (headers, rest) = frame.split_first_chunk::<{ ETHERNET_LEN + IPV6_LEN }>()?;
            let ([high, low], ip) = (ETHERTYPE_IPV6.to_be_bytes(), &headers[ETHERNET_LEN..]);
            if masked(get(headers, 12), [0xff, 0xff, 0xf0, 0]) != [high, low, 0x60, 0]
                || ip[6] != protocol as u8
                || get::<32>(ip, 8) != self.addresses
            {
                return None;
            }
            rest.get(..usize::from(u16::from_be_bytes(get(ip, 4))))?
        };
        (*transport.first_chunk()? == self.ports).then_some(transport)
    }

    #[inline(always)]
    fn verify(&self, transport: &[u8], field: usize) -> bool {
        self.checksums.accept(transport, field, u32::from(self.pseudo) + transport.len() as u32)
    }
}

#[inline(always)]
fn masked(bytes: [u8; 4], mask: [u8; 4]) -> [u8; 4] {
    (u32::from_ne_bytes(bytes) & u32::from_ne_bytes(mask)).to_ne_bytes()
}
