//! Checking a received frame and naming its flow.

use std::net::{IpAddr, SocketAddr};

use sidelane_flow::{Flow, Protocol, canonical};
use smoltcp::wire::{Ipv4Packet, Ipv6Packet, UdpPacket};

use crate::checksum::{fold, fold_short, is_valid, sum};
use crate::framing::{ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, IPV4_LEN, IPV6_LEN, get};
use crate::segment::Segment;
use crate::udp::UDP_LEN;

const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;
const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
const ICMP_LEN: usize = 8;
const MORE_FRAGMENTS: u16 = 0x2000;
const FRAGMENT_OFFSET: u16 = 0x1fff;

/// What to expect of TCP and UDP checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksums {
    /// They must be right.
    Finished,
    /// They may also hold only the sum of the pseudo-header, as the other end of a veth leaves them.
    MaybeUnfinished,
    /// The kernel or the NIC has vouched for them, and the fields may hold anything.
    Verified,
}

impl Checksums {
    /// What to expect of one frame on such an interface.
    #[inline(always)]
    pub fn unless_verified(self, is_verified: bool) -> Self {
        if is_verified { Self::Verified } else { self }
    }

    /// Whether the checksum at `field` will do. `pseudo` is the sum of the pseudo-header.
    #[inline(always)]
    pub(crate) fn accept(self, transport: &[u8], field: usize, pseudo: u32) -> bool {
        self == Self::Verified
            || (self == Self::MaybeUnfinished && get(transport, field) == fold_short(pseudo).to_be_bytes())
            || is_valid(transport, pseudo)
    }
}

/// Why a frame was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// A header or the length that it states does not fit.
    #[error("a length in the frame is impossible")]
    Length,
    /// A checksum is wrong.
    #[error("a checksum in the frame is wrong")]
    Checksum,
    /// It is a fragment.
    #[error("the frame holds an IP fragment")]
    Fragment,
    /// It is of another protocol, or has IPv6 extension headers.
    #[error("the frame holds neither TCP, UDP nor an ICMP error about them")]
    Unsupported,
}

/// A frame that has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// Its flow, seen from this host.
    pub flow: Flow,
    /// The whole IP packet, without the Ethernet header and padding.
    pub ip: &'a [u8],
    /// What it carries.
    pub body: Body<'a>,
}

impl Packet<'_> {
    /// The traffic class in its IP header.
    pub fn traffic_class(&self) -> u8 {
        match *self.ip {
            [0x40..0x50, class, ..] => class,
            [first, second, ..] => first << 4 | second >> 4,
            _ => 0,
        }
    }

    /// Of an ICMP error: the TCP sequence number that it quotes and, if it says that the packet was too big, the MTU.
    /// That is raised to the least that Linux believes.
    pub fn complaint(&self) -> Option<(u32, Option<u16>)> {
        let is_ipv4 = self.flow.local().is_ipv4();
        let header_len = |ip: &[u8]| Some(if is_ipv4 { usize::from(ip.first()? & 0xf) * 4 } else { IPV6_LEN });
        let message = self.ip.get(header_len(self.ip)?..).filter(|_| matches!(self.body, Body::IcmpError))?;
        let (header, quote) = message.split_first_chunk::<ICMP_LEN>()?;
        let sequence = u32::from_be_bytes(*quote.get(header_len(quote)? + 4..)?.first_chunk()?);
        let mtu = match (is_ipv4, *header) {
            (true, [3, 4, .., high, low]) => Some(u16::from_be_bytes([high, low]).max(552)),
            (false, [2, ..]) => Some(u32::from_be_bytes(get(header, 4)).clamp(1280, u16::MAX.into()) as u16),
            _ => None,
        };
        Some((sequence, mtu))
    }
}

/// What a packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// A TCP segment.
    Tcp(Segment<'a>),
    /// The payload of a UDP datagram.
    Udp(&'a [u8]),
    /// An ICMP or ICMPv6 error. The flow is that of the packet which it quotes, and which we sent.
    IcmpError,
}

/// Checks the lengths and checksums of an Ethernet frame.
#[inline]
pub fn parse(frame: &[u8], checksums: Checksums) -> Result<Packet<'_>, Malformed> {
    let (ethernet, ip) = frame.split_first_chunk::<ETHERNET_LEN>().ok_or(Malformed::Length)?;
    match u16::from_be_bytes(get(ethernet, 12)) {
        ETHERTYPE_IPV4 => {
            let header = Header::ipv4(ip)?;
            if !is_valid(&ip[..IPV4_LEN], if header.len > IPV4_LEN { sum(&ip[IPV4_LEN..header.len]) as u32 } else { 0 })
            {
                return Err(Malformed::Checksum);
            }
            header.packet(ip, checksums)
        }
        ETHERTYPE_IPV6 => parse_ipv6(ip, checksums),
        _ => Err(Malformed::Unsupported),
    }
}

/// The flow that a frame names, for one that [`parse`] refuses.
#[cold]
pub fn alleged_flow(frame: &[u8]) -> Option<Flow> {
    let ip = frame.get(ETHERNET_LEN..)?;
    let header = Header::ipv4(ip).or_else(|_| Header::ipv6(ip)).ok()?;
    let protocol = [Protocol::Tcp, Protocol::Udp].into_iter().find(|protocol| *protocol as u8 == header.protocol)?;
    let (source, destination) = header.endpoints(*ip.get(header.len..)?.first_chunk()?);
    Some(Flow::new(protocol, destination, source))
}

fn parse_ipv6(ip: &[u8], checksums: Checksums) -> Result<Packet<'_>, Malformed> {
    Header::ipv6(ip)?.packet(ip, checksums)
}

/// An IP header of either version. Its lengths are not checked against the packet, of which an ICMP error quotes
/// only the start.
#[derive(Clone, Copy)]
struct Header {
    source: IpAddr,
    destination: IpAddr,
    address_sum: u64,
    protocol: u8,
    /// The flags and the offset, which are tested in one go.
    fragment: u16,
    len: usize,
    packet_len: usize,
}

impl Header {
    #[inline(always)]
    fn ipv4(ip: &[u8]) -> Result<Self, Malformed> {
        let header = Ipv4Packet::new_unchecked(ip.first_chunk::<IPV4_LEN>().ok_or(Malformed::Length)?);
        if header.version() != 4 {
            return Err(Malformed::Unsupported);
        }
        let len = usize::from(header.header_len());
        if len < IPV4_LEN || len > ip.len() {
            return Err(Malformed::Length);
        }
        let (source, destination) = (header.src_addr(), header.dst_addr());
        Ok(Self {
            source: source.into(),
            destination: destination.into(),
            address_sum: u64::from(source.to_bits()) + u64::from(destination.to_bits()),
            protocol: header.next_header().into(),
            fragment: u16::from_be_bytes(get(ip, 6)),
            len,
            packet_len: header.total_len().into(),
        })
    }

    #[inline(always)]
    fn ipv6(ip: &[u8]) -> Result<Self, Malformed> {
        let header = Ipv6Packet::new_unchecked(ip.first_chunk::<IPV6_LEN>().ok_or(Malformed::Length)?);
        let (source, destination) = (header.src_addr(), header.dst_addr());
        // A v4-mapped address on the wire would pass for a packet of an IPv4 flow.
        if header.version() != 6 || canonical(source.into()).is_ipv4() || canonical(destination.into()).is_ipv4() {
            return Err(Malformed::Unsupported);
        }
        Ok(Self {
            source: source.into(),
            destination: destination.into(),
            address_sum: sum(&ip[8..IPV6_LEN]),
            protocol: header.next_header().into(),
            fragment: 0,
            len: IPV6_LEN,
            packet_len: header.total_len(),
        })
    }

    #[inline(always)]
    fn packet(self, ip: &[u8], checksums: Checksums) -> Result<Packet<'_>, Malformed> {
        let ip = ip.get(..self.packet_len).ok_or(Malformed::Length)?;
        let transport = ip.get(self.len..).ok_or(Malformed::Length)?;
        if self.fragment & (MORE_FRAGMENTS | FRAGMENT_OFFSET) != 0 {
            return Err(Malformed::Fragment);
        }
        let (protocol, body) = match self.protocol {
            TCP => {
                let segment = Segment::read(transport).ok_or(Malformed::Length)?;
                self.verify(transport, 16, checksums)?;
                (Protocol::Tcp, Body::Tcp(segment))
            }
            UDP => {
                let header = UdpPacket::new_unchecked(transport.first_chunk::<UDP_LEN>().ok_or(Malformed::Length)?);
                let datagram = transport.get(..header.len().into()).ok_or(Malformed::Length)?;
                let payload = datagram.get(UDP_LEN..).ok_or(Malformed::Length)?;
                // Only IPv4 lets a sender leave the checksum out (RFC 8200, section 8.1).
                match header.checksum() {
                    0 if self.source.is_ipv4() => {}
                    0 => return Err(Malformed::Checksum),
                    _ => self.verify(datagram, 6, checksums)?,
                }
                (Protocol::Udp, Body::Udp(payload))
            }
            _ => return Ok(Packet { flow: self.quoted_flow(transport)?, ip, body: Body::IcmpError }),
        };
        let (source, destination) = self.endpoints(get(transport, 0));
        Ok(Packet { flow: Flow::new(protocol, destination, source), ip, body })
    }

    #[inline(always)]
    fn endpoints(self, ports: [u8; 4]) -> (SocketAddr, SocketAddr) {
        let port = |at| u16::from_be_bytes(get(&ports, at));
        (SocketAddr::new(self.source, port(0)), SocketAddr::new(self.destination, port(2)))
    }

    #[inline(always)]
    fn verify(self, transport: &[u8], field: usize, checksums: Checksums) -> Result<(), Malformed> {
        let pseudo = fold(self.address_sum + u64::from(self.protocol) + transport.len() as u64);
        if checksums.accept(transport, field, pseudo.into()) { Ok(()) } else { Err(Malformed::Checksum) }
    }

    /// The flow of the packet that an ICMP error quotes.
    #[cold]
    fn quoted_flow(self, message: &[u8]) -> Result<Flow, Malformed> {
        let quote = message.get(ICMP_LEN..).unwrap_or_default();
        let quoted = match (self.source, self.protocol, message.first()) {
            // Unreachable, redirect, time exceeded, parameter problem.
            (IpAddr::V4(_), ICMP, Some(3 | 5 | 11 | 12)) => {
                if !is_valid(message, 0) {
                    return Err(Malformed::Checksum);
                }
                Self::ipv4(quote)?
            }
            // Unreachable, too big, time exceeded, parameter problem.
            (IpAddr::V6(_), ICMPV6, Some(1..=4)) => {
                self.verify(message, 2, Checksums::Finished)?;
                Self::ipv6(quote)?
            }
            _ => return Err(Malformed::Unsupported),
        };
        let protocol = match quoted.protocol {
            _ if quoted.fragment & FRAGMENT_OFFSET != 0 => return Err(Malformed::Fragment),
            TCP => Protocol::Tcp,
            UDP => Protocol::Udp,
            _ => return Err(Malformed::Unsupported),
        };
        let (source, destination) = quoted.endpoints(*quote[quoted.len..].first_chunk().ok_or(Malformed::Length)?);
        Ok(Flow::new(protocol, source, destination))
    }
}
