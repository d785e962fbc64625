//! The few packets that the agent reads or writes itself.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use sidelane_flow::{Flow, Protocol};

use crate::netlink::{address, field};

const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;
const ICMP: u8 = 1;
const ICMPV6: u8 = 58;
const TCP_HEADER: usize = 20;
const UDP_HEADER: usize = 8;

// TCP options.
const END: u8 = 0;
const NOP: u8 = 1;
const TIMESTAMPS: u8 = 8;

/// The TCP flag.
pub const FIN: u8 = 0x01;
/// The TCP flag.
pub const RST: u8 = 0x04;
/// The TCP flag.
pub const ACK: u8 = 0x10;

/// A TCP segment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Segment<'a> {
    /// Its sequence number.
    pub sequence: u32,
    /// Its acknowledgement number.
    pub acknowledgement: u32,
    /// Its flags.
    pub flags: u8,
    /// Its window, scaled down.
    pub window: u16,
    /// The timestamp that it echoes, if it has that option. Its own is zero, which a receiver does not note.
    pub echo: Option<u32>,
    /// Its data, which must fit in one packet.
    pub payload: &'a [u8],
}

impl Segment<'_> {
    /// The IP packet that takes it from the flow's local end to its remote one.
    pub fn packet(&self, flow: &Flow) -> Vec<u8> {
        let option = self.echo.map(|echo| [[NOP, NOP, TIMESTAMPS, 10], [0; 4], echo.to_be_bytes()]);
        let option = option.as_ref().map_or(&[][..], |option| option.as_flattened());
        let numbers = [self.sequence, self.acknowledgement].map(u32::to_be_bytes);
        let fields =
            [[((TCP_HEADER + option.len()) << 2) as u8, self.flags], self.window.to_be_bytes(), [0; 2], [0; 2]];
        wrap(flow, 0, &[numbers.as_flattened(), fields.as_flattened(), option, self.payload].concat(), 16)
    }
}

/// The IP packet that takes `payload` from a UDP flow's local end to its remote one.
pub fn datagram(flow: &Flow, traffic_class: u8, payload: &[u8]) -> Vec<u8> {
    let length = (UDP_HEADER + payload.len()) as u16;
    wrap(flow, traffic_class, &[&length.to_be_bytes(), &[0; 2], payload].concat(), 6)
}

/// The flow of a datagram as its sender sees it, its traffic class and its payload, from its IP header and the rest.
pub fn open_datagram<'a>(ip: &[u8; 40], datagram: &'a [u8]) -> Option<(Flow, u8, &'a [u8])> {
    let (addresses, class) = if ip[0] >> 4 == 4 { (&ip[12..20], ip[1]) } else { (&ip[8..], ip[0] << 4 | ip[1] >> 4) };
    let (source, destination) = addresses.split_at(addresses.len() / 2);
    let header =
        Header { source: address(source)?, destination: address(destination)?, protocol: UDP, start: 0, end: 0 };
    Some((header.flow(datagram)?, class, datagram.get(UDP_HEADER..)?))
}

/// The ICMP error that gives the socket at a UDP flow's local end this `errno`. It quotes a datagram of `len` bytes.
pub(crate) fn error(flow: &Flow, errno: Errno, len: usize) -> Option<Vec<u8>> {
    let (from, to) = (flow.remote().ip(), flow.local().ip());
    let (protocol, [kind, code]) = match (errno, to.is_ipv4()) {
        (Errno::CONNREFUSED, true) => (ICMP, [3, 3]),
        (Errno::NOPROTOOPT, true) => (ICMP, [3, 2]),
        (Errno::MSGSIZE, true) => (ICMP, [3, 4]),
        (Errno::OPNOTSUPP, true) => (ICMP, [3, 5]),
        (Errno::NETUNREACH, true) => (ICMP, [3, 6]),
        (Errno::HOSTDOWN, true) => (ICMP, [3, 7]),
        (Errno::NONET, true) => (ICMP, [3, 8]),
        (Errno::HOSTUNREACH, true) => (ICMP, [3, 10]),
        (Errno::PROTO, true) => (ICMP, [12, 0]),
        (Errno::NETUNREACH, false) => (ICMPV6, [1, 0]),
        (Errno::ACCESS, false) => (ICMPV6, [1, 1]),
        (Errno::HOSTUNREACH, false) => (ICMPV6, [1, 3]),
        (Errno::CONNREFUSED, false) => (ICMPV6, [1, 4]),
        (Errno::MSGSIZE, false) => (ICMPV6, [2, 0]),
        (Errno::PROTO, false) => (ICMPV6, [4, 0]),
        _ => return None,
    };
    // An MTU that large lowers none.
    let body = [&[kind, code, 0, 0, 0, 0, 0xff, 0xff], &datagram(flow, 0, &vec![0; len])[..]].concat();
    Some(envelop((from, to), protocol, 0, &body, 2))
}

/// Puts an IP header and the ports before `rest`, and a checksum so far into the transport's header.
fn wrap(flow: &Flow, class: u8, rest: &[u8], checksum_at: usize) -> Vec<u8> {
    let (from, to) = (flow.local(), flow.remote());
    let body = [[from.port(), to.port()].map(u16::to_be_bytes).as_flattened(), rest].concat();
    envelop((from.ip(), to.ip()), flow.protocol() as u8, class, &body, checksum_at)
}

fn envelop(
    (source, destination): (IpAddr, IpAddr),
    protocol: u8,
    class: u8,
    body: &[u8],
    checksum_at: usize,
) -> Vec<u8> {
    let length = body.len() as u16;
    let mut packet = match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [high, low] = length.saturating_add(20).to_be_bytes();
            let mut header =
                [[0x45, class, high, low], [0, 0, 0x40, 0], [64, protocol, 0, 0], from.octets(), to.octets()].concat();
            let checksum = !sum(0, &header);
            header[10..12].copy_from_slice(&checksum.to_be_bytes());
            header
        }
        (from, to) => {
            let start = [0x60 | class >> 4, class << 4, 0, 0];
            [&start[..], &length.to_be_bytes(), &[protocol, 64], &widen(from), &widen(to)].concat()
        }
    };
    let start = packet.len();
    packet.extend(body);
    Header { source, destination, protocol, start, end: packet.len() }.finish(&mut packet[start..], checksum_at);
    packet
}

/// Readies a packet that a ring caught for the kernel, and says which flow it belongs to.
///
/// It takes TCP, UDP and the ICMP errors about them. Anything else gives `None`, as do fragments, IP options and bad
/// checksums. A checksum that its sender left unfinished is finished. TCP timestamps are blanked, since the kernel
/// would take them for old duplicates once a newer packet has reached it directly.
pub fn prepare(packet: &mut Vec<u8>) -> Option<Flow> {
    let header = Header::parse(packet).filter(|header| header.end <= packet.len())?;
    packet.truncate(header.end);
    let body = packet.get_mut(header.start..)?;
    let at = match (header.protocol, header.source, *body.first()?) {
        (TCP, ..) => 16,
        (UDP, ..) => 6,
        (ICMP, IpAddr::V4(_), 3 | 11 | 12) | (ICMPV6, IpAddr::V6(_), 1..=4) => {
            let quoted = body.get(8..)?;
            let inner = Header::parse(quoted).filter(|inner| inner.source == header.destination)?;
            return inner.flow(quoted.get(inner.start..)?);
        }
        _ => return None,
    };
    let (checksum, pseudo) = (u16::from_be_bytes(field(body, at)?), header.pseudo_sum());
    let absent = header.protocol == UDP && checksum == 0;
    if !absent && checksum != pseudo && sum(pseudo, body) != 0xffff {
        return None;
    }
    if header.protocol == TCP {
        let end = usize::from(body[12] >> 4) * 4;
        blank_timestamps(body.get_mut(TCP_HEADER..end)?);
    }
    header.finish(body, at);
    header.flow(body).map(|flow| flow.reversed())
}

/// What the sender of a TCP packet expects next, unless the packet is a reset or has no ACK.
pub fn acknowledgement(packet: &[u8]) -> Option<u32> {
    let header = Header::parse(packet).filter(|header| header.protocol == TCP)?;
    let body = packet.get(header.start..)?;
    field(body, 8).map(u32::from_be_bytes).filter(|_| body.get(13).is_some_and(|flags| flags & (ACK | RST) == ACK))
}

struct Header {
    source: IpAddr,
    destination: IpAddr,
    protocol: u8,
    /// Where the payload starts and ends in the packet.
    start: usize,
    end: usize,
}

impl Header {
    fn parse(packet: &[u8]) -> Option<Self> {
        let word = |at| field(packet, at).map(u16::from_be_bytes).map(usize::from);
        let (addresses, protocol, start, end) = match packet.first()? {
            0x45 if word(6)? & 0x3fff == 0 => (packet.get(12..20)?, packet[9], 20, word(2)?),
            0x60..0x70 => (packet.get(8..40)?, packet[6], 40, 40 + word(4)?),
            _ => return None,
        };
        let (source, destination) = addresses.split_at(addresses.len() / 2);
        // A v4-mapped address on the wire would pass for another family's flow.
        let on_wire = |bytes| address(bytes).filter(|address| *address == address.to_canonical());
        Some(Self { source: on_wire(source)?, destination: on_wire(destination)?, protocol, start, end })
    }

    /// The flow as the packet's sender sees it.
    fn flow(&self, body: &[u8]) -> Option<Flow> {
        let protocol = [Protocol::Tcp, Protocol::Udp].into_iter().find(|&protocol| protocol as u8 == self.protocol)?;
        let end = |ip, at| Some(SocketAddr::new(ip, u16::from_be_bytes(field(body, at)?)));
        Some(Flow::new(protocol, end(self.source, 0)?, end(self.destination, 2)?))
    }

    /// The `ffff` of a v4-mapped address adds nothing to a ones' complement sum.
    fn pseudo_sum(&self) -> u16 {
        let addresses = sum(sum(self.protocol.into(), &widen(self.source)), &widen(self.destination));
        sum(addresses, &((self.end - self.start) as u32).to_be_bytes())
    }

    fn finish(&self, body: &mut [u8], at: usize) {
        body[at..at + 2].fill(0);
        let checksum = match !sum(if self.protocol == ICMP { 0 } else { self.pseudo_sum() }, body) {
            0 if self.protocol == UDP => 0xffff,
            checksum => checksum,
        };
        body[at..at + 2].copy_from_slice(&checksum.to_be_bytes());
    }
}

fn widen(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The ones' complement sum of RFC 1071.
fn sum(start: u16, bytes: &[u8]) -> u16 {
    let (words, odd) = bytes.as_chunks();
    let mut total = u64::from(start) + odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    total += words.iter().map(|&word| u64::from(u16::from_be_bytes(word))).sum::<u64>();
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    total as u16
}

fn blank_timestamps(mut options: &mut [u8]) {
    loop {
        let length = match *options {
            [NOP, ..] => 1,
            [kind, length @ 2..=u8::MAX, ..] if kind != END => usize::from(length),
            _ => return,
        };
        let Some((option, rest)) = options.split_at_mut_checked(length) else { return };
        if option[0] == TIMESTAMPS {
            option.fill(NOP);
        }
        options = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDS: [(&str, &str); 2] = [("198.18.0.1:80", "198.18.0.2:999"), ("[fd00:18::1]:80", "[fd00:18::2]:999")];

    /// A flow, a packet from its peer with a timestamp, and where the TCP header starts.
    fn arriving((local, remote): (&str, &str)) -> (Flow, Vec<u8>, usize) {
        let flow = Flow::new(Protocol::Tcp, local.parse().unwrap(), remote.parse().unwrap());
        let payload = b"\x01\x01\x08\x0atimeechodata!";
        let mut packet = Segment { flags: ACK, payload, ..Segment::default() }.packet(&flow.reversed());
        let header = Header::parse(&packet).unwrap();
        packet[header.start + 12] = 8 << 4;
        header.finish(&mut packet[header.start..], 16);
        (flow, packet, header.start)
    }

    #[test]
    fn padding_and_timestamps_go_and_the_checksum_is_finished() {
        for (flow, mut finished, start) in ENDS.map(arriving) {
            let pseudo = Header::parse(&finished).unwrap().pseudo_sum();
            let mut unfinished = [&finished[..], &[0xee; 6]].concat();
            unfinished[start + 16..][..2].copy_from_slice(&pseudo.to_be_bytes());
            assert_eq!((prepare(&mut finished), prepare(&mut unfinished)), (Some(flow), Some(flow)));
            assert_eq!(finished, unfinished);
            assert_eq!(finished[start + TCP_HEADER..], [&[1; 12][..], b"data!"].concat());
            assert_eq!(sum(pseudo, &finished[start..]), 0xffff);
        }
    }

    #[test]
    fn a_segment_is_fit_for_the_wire_as_it_is() {
        let flow = Flow::new(Protocol::Tcp, "198.18.0.2:7000".parse().unwrap(), "198.18.0.1:55148".parse().unwrap());
        let packet = Segment { flags: ACK, ..Segment::default() }.packet(&flow);
        // Both checksums, as tcpdump works them out.
        assert_eq!((&packet[10..12], &packet[36..38]), (&[0xae, 0xa8][..], &[0x30, 0xe8][..]));
    }

    #[test]
    fn a_reset_acknowledges_nothing() {
        for (flow, ..) in ENDS.map(arriving) {
            let read =
                |flags| acknowledgement(&Segment { acknowledgement: 7, flags, ..Segment::default() }.packet(&flow));
            assert_eq!([ACK, ACK | FIN, ACK | RST, 0].map(read), [Some(7), Some(7), None, None]);
        }
    }

    #[test]
    fn a_damaged_packet_is_not_given_a_good_checksum() {
        for (_, mut packet, _) in ENDS.map(arriving) {
            *packet.last_mut().unwrap() ^= 1;
            assert_eq!(prepare(&mut packet), None);
        }
    }

    #[test]
    fn an_icmp_error_belongs_to_the_flow_that_it_quotes_and_a_redirect_to_none() {
        let (flow, outer, start) = arriving(ENDS[0]);
        for (kind, expected) in [(3, Some(flow)), (5, None)] {
            let mut packet =
                [&outer[..start], &[kind, 0, 0, 0, 0, 0, 0, 0], &Segment::default().packet(&flow)[..28]].concat();
            (packet[3], packet[9]) = (packet.len() as u8, ICMP);
            assert_eq!(prepare(&mut packet), expected);
        }
    }

    #[test]
    fn no_packet_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        for (_, packet, start) in ENDS.map(arriving) {
            for _ in 0..50_000 {
                let mut packet = packet.clone();
                for _ in 0..random.usize(1..4) {
                    let at = random.usize(..packet.len());
                    packet[at] = if random.bool() { random.u8(..) } else { random.u8(..60) };
                }
                if let Some(header) = Header::parse(&packet).filter(|header| header.end >= start) {
                    packet[start + 16..][..2].copy_from_slice(&header.pseudo_sum().to_be_bytes());
                }
                packet.truncate(random.usize(..2 * packet.len()));
                acknowledgement(&packet);
                prepare(&mut packet);
            }
        }
    }
}
