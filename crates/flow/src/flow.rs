//! What identifies a flow, and the way that its frames leave the host.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

/// A transport protocol. The discriminant is its IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum Protocol {
    /// TCP.
    Tcp = 6,
    /// UDP.
    Udp = 17,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}

/// A 5-tuple, seen from this host.
///
/// IPv4 addresses are held v4-mapped, so a dual-stack socket and the frames on the wire name the same flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Flow {
    local_ip: Ipv6Addr,
    remote_ip: Ipv6Addr,
    local_port: u16,
    remote_port: u16,
    protocol: Protocol,
}

impl Flow {
    /// The flow between two endpoints.
    #[inline(always)]
    pub fn new(protocol: Protocol, local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            local_ip: mapped(local.ip()),
            remote_ip: mapped(remote.ip()),
            local_port: local.port(),
            remote_port: remote.port(),
            protocol,
        }
    }

    /// The transport protocol.
    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// This host's end, in the address family of the wire.
    #[inline(always)]
    pub fn local(&self) -> SocketAddr {
        SocketAddr::new(canonical(self.local_ip.into()), self.local_port)
    }

    /// The peer's end, in the address family of the wire.
    #[inline(always)]
    pub fn remote(&self) -> SocketAddr {
        SocketAddr::new(canonical(self.remote_ip.into()), self.remote_port)
    }

    /// The same flow as the peer sees it.
    pub fn reversed(&self) -> Self {
        Self::new(self.protocol, self.remote(), self.local())
    }
}

/// The first 12 bytes of a v4-mapped address. The standard library's conversions go through them one by one.
const MAPPED: u128 = u128::from_le_bytes([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 0, 0, 0]);

/// An address as IPv6 has it.
#[inline(always)]
pub fn mapped(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => (MAPPED | u128::from(u32::from_le_bytes(ip.octets())) << 96).to_le_bytes().into(),
        IpAddr::V6(ip) => ip,
    }
}

/// An address as the wire has it.
#[inline(always)]
pub fn canonical(ip: IpAddr) -> IpAddr {
    let IpAddr::V6(six) = ip else { return ip };
    let bits = u128::from_le_bytes(six.octets());
    if bits << 32 == MAPPED << 32 { ((bits >> 96) as u32).to_le_bytes().into() } else { ip }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} to {}", self.protocol, self.local(), self.remote())
    }
}

/// How a flow's frames leave: the outcome of a route and neighbour lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    /// The index of the interface.
    pub interface: u32,
    /// The interface's own Ethernet address.
    pub source: [u8; 6],
    /// The next hop's Ethernet address.
    pub next_hop: [u8; 6],
    /// The largest IP packet that the path carries.
    pub mtu: u16,
}

/// The Ethernet address of a multicast group (RFC 1112, section 6.4, and RFC 2464, section 7). Other addresses have none.
pub fn group_address(group: IpAddr) -> Option<[u8; 6]> {
    let address = match group {
        IpAddr::V4(ip) => {
            let [_, b, c, d] = ip.octets();
            [0x01, 0x00, 0x5e, b & 0x7f, c, d]
        }
        IpAddr::V6(ip) => {
            let [.., a, b, c, d] = ip.octets();
            [0x33, 0x33, a, b, c, d]
        }
    };
    group.is_multicast().then_some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_mapped_as_the_standard_library_does() {
        for text in ["::", "::1", "::192.0.2.1", "::ffff:192.0.2.1", "1::ffff:192.0.2.1", "::1:ffff:192.0.2.1"] {
            let ip: Ipv6Addr = text.parse().unwrap();
            assert_eq!(canonical(ip.into()), ip.to_canonical());
            assert_eq!(mapped(canonical(ip.into())), ip);
        }
    }

    #[test]
    fn a_dual_stack_socket_and_the_wire_name_the_same_flow() {
        let flow = |a: &str, b: &str| Flow::new(Protocol::Tcp, a.parse().unwrap(), b.parse().unwrap());
        let mapped = flow("[::ffff:192.0.2.1]:80", "[::ffff:192.0.2.2]:999");
        assert_eq!(mapped, flow("192.0.2.1:80", "192.0.2.2:999"));
        assert_eq!(mapped.reversed().to_string(), "tcp 192.0.2.2:999 to 192.0.2.1:80");
    }
}
