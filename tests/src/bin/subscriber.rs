//! Reads numbered datagrams from groups, and fails unless each group's come once and in order.
//!
//! `subscriber PORT GROUP%INTERFACE...` joins them all on one socket, which is bound to the wildcard address, or to the
//! group if there is only one. A datagram is the feed's number and a sequence number. At an empty one it prints how many
//! it has had of each feed.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

fn main() -> io::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let port: u16 = arguments.next().and_then(|port| port.parse().ok()).expect("a port");
    let parse = |word: &str| word.split_once('%').and_then(|(ip, index)| ip.parse().ok().zip(index.parse().ok()));
    let groups: Vec<(IpAddr, u32)> = arguments.map(|word| parse(&word).expect("GROUP%INTERFACE")).collect();
    let address = match groups[..] {
        [(group, _)] => SocketAddr::new(group, port),
        [(IpAddr::V4(_), _), ..] => (Ipv4Addr::UNSPECIFIED, port).into(),
        _ => (Ipv6Addr::UNSPECIFIED, port).into(),
    };
    let mut socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_recv_buffer_size(4 << 20)?;
    socket.bind(&address.into())?;
    for (group, index) in groups {
        match group {
            IpAddr::V4(group) => socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(index))?,
            IpAddr::V6(group) => socket.join_multicast_v6(&group, index)?,
        }
    }
    println!("joined");

    let (mut counts, mut datagram) = (BTreeMap::<u8, u32>::new(), [0; 5]);
    while socket.read(&mut datagram)? > 0 {
        let [feed, sequence @ ..] = datagram;
        let count = counts.entry(feed).or_default();
        assert_eq!(u32::from_be_bytes(sequence), *count, "in feed {feed}");
        *count += 1;
    }
    println!("{counts:?}");
    Ok(())
}
