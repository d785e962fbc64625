//! As much of an Ethernet frame as a filter can ask about.

use std::net::IpAddr;

pub const TCP: u8 = 6;
pub const UDP: u8 = 17;

/// Of each pair, the source comes first.
pub struct Headers {
    pub addresses: [IpAddr; 2],
    pub protocol: u8,
    pub ports: Option<[u16; 2]>,
}

impl Headers {
    /// `None` unless the frame holds an IP header. Like tcpdump, it does not look behind IPv6 extension headers.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(14..)?;
        let (addresses, protocol, payload) = match field(frame, 12)? {
            [0x08, 0x00] => {
                let is_first_fragment = u16::from_be_bytes(field(packet, 6)?) & 0x1fff == 0;
                let payload = packet.get(usize::from(packet[0] & 0xf) * 4..).filter(|_| is_first_fragment);
                ([field::<4>(packet, 12)?, field(packet, 16)?].map(IpAddr::from), packet[9], payload)
            }
            [0x86, 0xdd] => {
                ([field::<16>(packet, 8)?, field(packet, 24)?].map(IpAddr::from), packet[6], packet.get(40..))
            }
            _ => return None,
        };
        let ports = payload.filter(|_| [TCP, UDP].contains(&protocol)).and_then(|payload| field(payload, 0));
        Some(Self { addresses, protocol, ports: ports.map(|[a, b, c, d]| [[a, b], [c, d]].map(u16::from_be_bytes)) })
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
