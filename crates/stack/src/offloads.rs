//! What a NIC would have done to a packet that Linux holds: finishing its checksum, and splitting it.
//!
//! Linux leaves one checksum unfinished, with the sum of its pseudo-header in the field. In a tunnel that is the inner
//! one, and the outer one is already what it will be once that is finished.

use std::ops::Range;

use sidelane_flow::Protocol;

use crate::checksum::{fold, is_valid, sum};
use crate::framing::{ETHERNET_LEN, ETHERTYPE_IPV4, ETHERTYPE_IPV6, IPV4_LEN, IPV6_LEN, get, put};

const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;
const IPIP: u8 = 4;
const SIT: u8 = 41;
const GRE: u8 = 47;
const ROUTING: u8 = 43;
const EXTENSIONS: [u8; 3] = [0, ROUTING, 60];

const FIN_AND_PSH: u8 = 0x09;
const CWR: u8 = 0x80;
const GRE_CHECKSUM: u8 = 0x80;
/// The flags for a checksum, a key and a sequence number, each of which adds a word to the header.
const GRE_FIELDS: u8 = 0xb0;

/// An IP packet that is no fragment, by its offsets in a frame. At least eight bytes follow its headers.
#[derive(Clone, Copy, Debug)]
struct Layer {
    ip: usize,
    is_ipv4: bool,
    /// The address that the pseudo-header has, which may be in a routing header.
    destination: usize,
    protocol: u8,
    transport: usize,
    end: usize,
}

impl Layer {
    #[inline]
    fn outer(frame: &[u8]) -> Option<Self> {
        let ether_type = u16::from_be_bytes(*frame.get(12..)?.first_chunk()?);
        [ETHERTYPE_IPV4, ETHERTYPE_IPV6].contains(&ether_type).then(|| Self::at(frame, ETHERNET_LEN))?
    }

    #[inline]
    fn at(frame: &[u8], ip: usize) -> Option<Self> {
        let header = frame.get(ip..)?.first_chunk::<IPV4_LEN>()?;
        let word = |at| usize::from(u16::from_be_bytes(get(header, at)));
        let layer = match header[0] {
            0x45..=0x4f if word(6) & 0x3fff == 0 => {
                let transport = ip + usize::from(header[0] & 0xf) * 4;
                Self { ip, is_ipv4: true, destination: ip + 16, protocol: header[9], transport, end: ip + word(2) }
            }
            0x60..=0x6f => {
                let (mut destination, mut protocol, mut transport) = (ip + 24, header[6], ip + IPV6_LEN);
                while EXTENSIONS.contains(&protocol) {
                    let [next, words, _, segments_left] = *frame.get(transport..)?.first_chunk()?;
                    if protocol == ROUTING && segments_left > 0 && words >= 2 {
                        destination = transport + 8;
                    }
                    (protocol, transport) = (next, transport + 8 + usize::from(words) * 8);
                }
                Self { ip, is_ipv4: false, destination, protocol, transport, end: ip + IPV6_LEN + word(4) }
            }
            _ => return None,
        };
        (layer.transport + 8 <= layer.end && layer.end <= frame.len()).then_some(layer)
    }

    /// The packet in this one. Tunnels use any port, so it is known by being TCP or UDP that ends where this one does.
    #[inline]
    fn inner(&self, frame: &[u8]) -> Option<Self> {
        let headers: &[usize] = match self.protocol {
            IPIP | SIT => &[0],
            GRE => &[4 + 4 * (frame[self.transport] & GRE_FIELDS).count_ones() as usize],
            // Nothing but UDP, VXLAN, and Geneve with its options.
            UDP => &[8, 16, 16 + 4 * usize::from(frame.get(self.transport + 8)? & 0x3f)],
            _ => return None,
        };
        let starts = headers.iter().flat_map(|len| [0, ETHERNET_LEN].map(|link| self.transport + len + link));
        starts.filter_map(|ip| Self::at(frame, ip)).find(|inner| inner.end == self.end && inner.field().is_some())
    }

    /// The offset of its TCP or UDP checksum.
    #[inline]
    fn field(&self) -> Option<usize> {
        match self.protocol {
            TCP if self.transport + 20 <= self.end => Some(self.transport + 16),
            UDP => Some(self.transport + 6),
            _ => None,
        }
    }

    #[inline]
    fn pseudo_sum(&self, frame: &[u8]) -> u16 {
        let (source, len) = if self.is_ipv4 { (self.ip + 12, 4) } else { (self.ip + 8, 16) };
        let addresses = sum(&frame[source..][..len]) + sum(&frame[self.destination..][..len]);
        fold(addresses + u64::from(self.protocol) + (self.end - self.transport) as u64)
    }

    #[inline]
    fn looks_unfinished(&self, frame: &[u8]) -> bool {
        self.field().is_some_and(|field| get(frame, field) == self.pseudo_sum(frame).to_be_bytes())
    }

    fn has_right_checksum(&self, frame: &[u8]) -> bool {
        self.field().is_some_and(|field| get(frame, field) != [0; 2])
            && is_valid(&frame[self.transport..self.end], self.pseudo_sum(frame).into())
    }

    fn write_checksum(&self, frame: &mut [u8]) {
        let (field, pseudo) = match self.field() {
            Some(field) => (field, self.pseudo_sum(frame)),
            None if self.protocol == GRE && frame[self.transport] & GRE_CHECKSUM != 0 => (self.transport + 4, 0),
            None => return,
        };
        put(frame, field, pseudo.to_be_bytes());
        let checksum = !fold(sum(&frame[self.transport..self.end]));
        // To UDP, zero means that there is none.
        put(frame, field, if checksum == 0 && self.protocol == UDP { [0xff; 2] } else { checksum.to_be_bytes() });
    }

    /// Gives the headers of piece number `index`, which is all of `frame`, their lengths and checksums.
    fn fit(&self, frame: &mut [u8], index: usize) {
        let end = frame.len();
        let length_from = |start: usize| ((end - start) as u16).to_be_bytes();
        if self.is_ipv4 {
            let id = u16::from_be_bytes(get(frame, self.ip + 4)).wrapping_add(index as u16);
            put(frame, self.ip + 2, length_from(self.ip));
            put(frame, self.ip + 4, id.to_be_bytes());
            put(frame, self.ip + 10, [0; 2]);
            put(frame, self.ip + 10, (!fold(sum(&frame[self.ip..self.transport]))).to_be_bytes());
        } else {
            put(frame, self.ip + 4, length_from(self.ip + IPV6_LEN));
        }
        if self.protocol == UDP {
            put(frame, self.transport + 4, length_from(self.transport));
        }
        if self.protocol != UDP || get(frame, self.transport + 6) != [0; 2] {
            Self { end, ..*self }.write_checksum(frame);
        }
    }
}

/// Finishes the checksum that the sender of a frame left to a NIC, and changes no other frame.
///
/// Linux can say whether it vouches for a plain TCP or UDP packet. Without that, one that looks unfinished is damaged.
#[inline]
pub fn finish_checksum(frame: &mut [u8], is_vouched_for: bool) {
    let Some(outer) = Layer::outer(frame) else { return };
    if outer.looks_unfinished(frame) {
        if is_vouched_for || outer.transport > outer.ip + if outer.is_ipv4 { IPV4_LEN } else { IPV6_LEN } {
            outer.write_checksum(frame);
        }
    } else if let Some(inner) = outer.inner(frame)
        && inner.looks_unfinished(frame)
        && !outer.has_right_checksum(frame)
    {
        inner.write_checksum(frame);
    }
}

/// Gives the frames of one packet that GRO has merged, or that GSO has yet to split.
#[derive(Debug)]
pub struct Splitter {
    packet: Vec<u8>,
    piece: Vec<u8>,
    /// The tunnel's, if there is one, and that of the payload.
    layers: Option<(Option<Layer>, Layer)>,
    headers: usize,
    size: usize,
    /// The payload that has not been given.
    left: Range<usize>,
}

impl Default for Splitter {
    /// One with room for any packet, so that it never allocates again.
    fn default() -> Self {
        let room = || Vec::with_capacity(ETHERNET_LEN + IPV6_LEN + usize::from(u16::MAX));
        Self { packet: room(), piece: room(), layers: None, headers: 0, size: 0, left: 0..0 }
    }
}

impl Splitter {
    /// Starts on a frame whose payload is to be cut after each `size` bytes. Returns false for one of an unknown kind.
    #[cold]
    pub fn start(&mut self, frame: &[u8], size: usize) -> bool {
        let Some(outer) = Layer::outer(frame) else { return false };
        let (tunnel, layer) = outer.inner(frame).map_or((None, outer), |inner| (Some(outer), inner));
        let headers = match (layer.protocol, layer.field()) {
            (UDP, _) => layer.transport + 8,
            (TCP, Some(_)) => layer.transport + usize::from(frame[layer.transport + 12] >> 4).max(5) * 4,
            _ => return false,
        };
        if size == 0 || headers >= layer.end {
            return false;
        }
        frame.clone_into(&mut self.packet);
        (self.layers, self.headers, self.size, self.left) = (Some((tunnel, layer)), headers, size, headers..layer.end);
        true
    }

    /// Whether the packet has frames that have not been given.
    #[inline]
    pub fn has_frame(&self) -> bool {
        !self.left.is_empty()
    }

    /// The next frame, as a wire would have had it.
    pub fn next_frame(&mut self) -> Option<&mut [u8]> {
        let (tunnel, layer) = self.layers.filter(|_| self.has_frame())?;
        let payload = self.left.start..self.left.end.min(self.left.start + self.size);
        let offset = payload.start - self.headers;
        self.left.start = payload.end;
        self.packet[..self.headers].clone_into(&mut self.piece);
        self.piece.extend_from_slice(&self.packet[payload]);
        if layer.protocol == TCP {
            let header = &mut self.piece[layer.transport..];
            put(header, 4, u32::from_be_bytes(get(header, 4)).wrapping_add(offset as u32).to_be_bytes());
            header[13] &= !(if offset > 0 { CWR } else { 0 } | if self.left.is_empty() { 0 } else { FIN_AND_PSH });
        }
        [layer].iter().chain(&tunnel).for_each(|layer| layer.fit(&mut self.piece, offset / self.size));
        Some(&mut self.piece)
    }
}
