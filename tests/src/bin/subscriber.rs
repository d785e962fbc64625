//! Reads numbered datagrams from groups, and fails unless each feed's come once and in order.
//!
//! `subscriber PORT GROUP%INTERFACE...` joins them all on one socket, which is bound to the wildcard address, or to the
//! group if there is only one. `GROUP+COUNT` stands for so many groups in a row. A datagram is the feed's number
//! and a sequence number. At an empty one it prints how many it has had of each feed. Another of one byte is an order.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};

use libc::{SO_RCVBUFFORCE, SOL_SOCKET};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

fn parse(word: &str) -> Option<impl Iterator<Item = (IpAddr, u32)> + use<>> {
    let (groups, index) = word.split_once('%')?;
    let (ip, count) = groups.split_once('+').unwrap_or((groups, "1"));
    let (first, index): (IpAddr, u32) = (ip.parse().ok()?, index.parse().ok()?);
    Some((0..count.parse::<u32>().ok()?).map(move |step| match first {
        IpAddr::V4(ip) => (Ipv4Addr::from_bits(ip.to_bits() + step).into(), index),
        IpAddr::V6(ip) => (Ipv6Addr::from_bits(ip.to_bits() + u128::from(step)).into(), index),
    }))
}

fn main() -> io::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let port: u16 = arguments.next().and_then(|port| port.parse().ok()).expect("a port");
    let groups: Vec<_> = arguments.flat_map(|word| parse(&word).expect("GROUP%INTERFACE")).collect();
    let address = match groups[..] {
        [(group, _)] => SocketAddr::new(group, port),
        [(IpAddr::V4(_), _), ..] => (Ipv4Addr::UNSPECIFIED, port).into(),
        _ => (Ipv6Addr::UNSPECIFIED, port).into(),
    };
    let mut socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_reuse_address(true)?;
    // Unlike `SO_RCVBUF`, it is not capped by a setting of the whole machine.
    let room: libc::c_int = 32 << 20;
    // SAFETY: the value is an `int`, as the option has it.
    let answer =
        unsafe { libc::setsockopt(socket.as_raw_fd(), SOL_SOCKET, SO_RCVBUFFORCE, (&raw const room).cast(), 4) };
    assert_eq!(answer, 0);
    socket.bind(&address.into())?;
    for (group, index) in groups {
        match group {
            IpAddr::V4(group) => socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(index))?,
            IpAddr::V6(group) => socket.join_multicast_v6(&group, index)?,
        }
    }
    println!("joined");

    let (mut counts, mut datagram) = (BTreeMap::<u8, u32>::new(), [0; 5]);
    loop {
        match (socket.read(&mut datagram)?, datagram) {
            (0, _) => break,
            (1, [b'w', ..]) => {
                let start = Instant::now();
                while start.elapsed() < Duration::from_millis(100) {}
            }
            (1, [b's', ..]) => assert!(Command::new("true").status()?.success()),
            (_, [feed, sequence @ ..]) => {
                let count = counts.entry(feed).or_default();
                assert_eq!(u32::from_be_bytes(sequence), *count, "in feed {feed}");
                *count += 1;
            }
        }
    }
    println!("{counts:?}");
    Ok(())
}
