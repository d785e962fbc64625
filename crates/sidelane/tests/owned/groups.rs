//! Multicast on the direct level.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use sidelane::direct::{Event, Stack};
use sidelane_testbed::{Host, Network};

use crate::rig::*;

const GROUPS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(239, 18, 0, 1)), IpAddr::V6(Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0x18, 1))];

fn next(stack: &mut Stack) -> (SocketAddr, Vec<u8>) {
    until(stack, |_, event| match event {
        Event::Datagram { from, bytes, .. } => Some((from, bytes.to_vec())),
        event => panic!("{event:?}"),
    })
}

fn by_kernel(host: &Host, way: &str) -> u64 {
    ["Udp", "Udp6"].map(|name| host.counters().get(&format!("{name}{way}Datagrams"))).iter().sum()
}

#[test]
fn a_stack_joins_a_group_for_all_sources_or_some_and_leaves_it() {
    let Network { client, server } = &Network::new();
    let mut stack = stack(server);
    let join = |stack: &mut Stack, group, sources: &[IpAddr]| server.run(|| stack.join(group, sources));
    for (family, group) in FAMILIES.into_iter().zip(GROUPS.map(|ip| SocketAddr::new(ip, 7000))) {
        let peer = client.run(|| UdpSocket::bind((family(client), 0)).unwrap());
        for sources in [vec![], vec![family(client)]] {
            let socket = join(&mut stack, group, &sources).unwrap();
            assert_eq!(join(&mut stack, group, &[]).unwrap_err().kind(), ErrorKind::AddrInUse);
            for len in 0..300 {
                peer.send_to(&pattern(len), group).unwrap();
                assert_eq!(next(&mut stack), (peer.local_addr().unwrap(), pattern(len)));
            }
            stack.unbind(socket);
        }
        assert_eq!(by_kernel(server, "In"), 0);

        let (wrong, other) = (join(&mut stack, group, &[family(server)]).unwrap(), SocketAddr::new(group.ip(), 7001));
        let right = join(&mut stack, other, &[]).unwrap();
        peer.send_to(b"filtered", group).and_then(|_| peer.send_to(b"wanted", other)).unwrap();
        assert_eq!(next(&mut stack).1, b"wanted");
        [wrong, right].into_iter().for_each(|socket| stack.unbind(socket));
    }
    assert_eq!(join(&mut stack, server.address(7000), &[]).unwrap_err().kind(), ErrorKind::InvalidInput);
    let elsewhere = client.run(|| stack.join((GROUPS[0], 7000).into(), &[])).unwrap_err();
    assert!(elsewhere.to_string().contains("namespace"), "{elsewhere}");
}

#[test]
fn a_stack_sends_to_a_group() {
    let Network { client, server } = &Network::new();
    let mut stack = stack(server);
    for (family, group) in FAMILIES.into_iter().zip(GROUPS.map(|ip| SocketAddr::new(ip, 7000))) {
        let peer = client.run(|| UdpSocket::bind(group).unwrap());
        match group.ip() {
            IpAddr::V4(ip) => peer.join_multicast_v4(&ip, &client.ipv4()),
            IpAddr::V6(ip) => peer.join_multicast_v6(&ip, 0),
        }
        .and_then(|()| peer.set_read_timeout(Some(PATIENCE)))
        .unwrap();
        let socket = stack.bind((family(server), 0).into()).unwrap();
        let mut send = |len: usize| {
            let mut heard = vec![0; len + 1];
            stack.send_to(socket, &pattern(len), group).and_then(|_| stack.poll(|_, _| Ok(()))).unwrap();
            assert_eq!(peer.recv_from(&mut heard).unwrap(), (len, socket.local_addr()));
            assert_eq!(heard[..len], pattern(len));
        };
        assert!(sidelane_testbed::eventually(PATIENCE, || {
            let before = by_kernel(server, "Out");
            (0..300).for_each(&mut send);
            by_kernel(server, "Out") == before
        }));
    }
}
