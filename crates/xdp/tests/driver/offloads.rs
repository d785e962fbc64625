//! What only an skb has, in `tc` mode: merged packets, and checksums that were never finished.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, Protocol, SendFlags, SocketType, socket};
use sidelane_flow::{Flow, Mode};
use sidelane_testbed::{Host, Link};

use crate::rig::{Lane, PATIENCE, Rig, V4, V6, answer, checksum, index_of, read, set_option, transport};

fn set_segment(socket: &impl AsRawFd, size: usize) {
    set_option(socket, libc::SOL_UDP, libc::UDP_SEGMENT, &(size as i32).to_ne_bytes());
}

/// The payload of a frame whose lengths and IP checksum are as a wire would have had them, and whose UDP checksum is
/// as a sender leaves it unfinished.
#[track_caller]
fn payload(frame: &[u8]) -> &[u8] {
    let (udp, length) = (transport(frame).1, |at: usize| usize::from(u16::from_be_bytes([frame[at], frame[at + 1]])));
    if frame[14] >> 4 == 4 {
        assert_eq!((length(16), length(38), checksum(&frame[14..34])), (20 + udp.len(), udp.len(), [0, 0]));
    } else {
        assert_eq!((length(18), length(58)), (udp.len(), udp.len()));
    }
    let addresses = if frame[14] >> 4 == 4 { &frame[26..34] } else { &frame[22..54] };
    assert_eq!(udp[6..8], checksum(&[addresses, &[0, 17], &udp[4..6]].concat()).map(|byte| !byte));
    &udp[8..]
}

#[test]
fn merged_datagrams_are_split_as_the_kernel_splits_them() {
    let mut rig = Rig::new(Mode::Tc);
    let mut lane = rig.lane();
    let mut random = fastrand::Rng::with_seed(1);
    for family in [V4, V6] {
        let (udp, (plain, plain_peer)) = (rig.udp(family, &lane), rig.sockets(family));
        set_option(&plain, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(8i32 << 20).to_ne_bytes());
        for _ in 0..300 {
            let most = 1400 >> random.u8(..8);
            let size = random.usize(1..=most);
            let mut bytes = vec![0; random.usize(1..=(64 * size).min(65_000))];
            random.fill(&mut bytes);
            for peer in [&udp.peer, &plain_peer] {
                set_segment(peer, size);
                peer.send(&bytes).unwrap();
            }
            for _ in bytes.chunks(size) {
                assert_eq!(payload(&lane.next()), read(&plain), "{} bytes by {size}", bytes.len());
            }
        }
        assert_eq!((lane.count(udp.latch), lane.watch.has_backlog()), (0, false));
    }
}

#[test]
fn a_merged_packet_that_finds_the_ring_full_goes_to_the_kernel_whole() {
    let mut rig = Rig::new(Mode::Tc);
    let mut lane = rig.lane();
    let udp = rig.udp(V4, &lane);
    set_option(&udp.ours, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(64i32 << 20).to_ne_bytes());
    set_segment(&udp.peer, 32);
    let datagram = |number: u32| number.to_be_bytes().repeat(8);
    for first in (0..12_000).step_by(30) {
        udp.peer.send(&(first..first + 30).flat_map(datagram).collect::<Vec<_>>()).unwrap();
    }
    let copied = 12_000 - lane.rearm(udp.latch);
    assert!((8000..8192).contains(&copied), "{copied}");
    (0..copied).for_each(|number| assert_eq!(payload(&lane.next()), datagram(number)));
    (copied..12_000).for_each(|number| assert_eq!(read(&udp.ours), datagram(number)));
}

#[test]
fn a_tunnels_merged_packet_is_left_for_the_kernel_to_split() {
    let mut rig = Rig::new(Mode::Tc);
    let lane = rig.lane();
    let (client, server) = (&rig.network.client, &rig.network.server);
    let end = server.run(|| UdpSocket::bind(server.address(4789)).unwrap());
    end.set_read_timeout(Some(PATIENCE)).unwrap();
    let tunnel = format!("vxlan id 7 dstport 4789 srcport 5000 5001 remote {}", server.ipv4());
    client.ip(&format!("link add tunnel up arp off type {tunnel}"));
    client.ip("address add 198.18.7.1/24 dev tunnel");
    let sender = client.run(|| UdpSocket::bind("198.18.7.1:0").unwrap());
    rig.steer(&Flow::new(sidelane_flow::Protocol::Udp, server.address(4789), client.address(5000)), &lane);
    set_segment(&sender, 700);
    sender.send_to(&[7; 2000], "198.18.7.2:9").unwrap();
    assert_eq!([(); 3].map(|()| read_ipv4(&end)), [700, 700, 600].map(|len| 8 + 42 + len));
}

/// The length of the next VXLAN datagram that holds IPv4.
fn read_ipv4(socket: &UdpSocket) -> usize {
    std::iter::repeat_with(|| read(socket)).find(|datagram| datagram[20..22] == [8, 0]).unwrap().len()
}

/// Puts a frame on the link as a wire would bring it, with no word on its checksum.
fn inject(host: &Host, frame: &[u8]) {
    let index = index_of(host).cast_signed();
    host.run(|| {
        let socket = socket(AddressFamily::PACKET, SocketType::RAW, None::<Protocol>).unwrap();
        // SAFETY: all zeros is a valid address, whose pointer and length the call gets.
        let status = unsafe {
            let address =
                libc::sockaddr_ll { sll_family: libc::AF_PACKET as u16, sll_ifindex: index, ..std::mem::zeroed() };
            libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
        };
        assert_eq!((status, rustix::net::send(&socket, frame, SendFlags::empty())), (0, Ok(frame.len())));
    });
}

#[track_caller]
fn next_verdict(lane: &mut Lane) -> (Vec<u8>, bool) {
    lane.await_frame();
    lane.rx.receive().map(|frame| (frame.bytes.to_vec(), frame.is_verified)).unwrap()
}

#[test]
fn an_unfinished_checksum_is_vouched_for_only_where_the_kernel_would_take_it() {
    let mut rig = Rig::new(Mode::Tc);
    let mut lane = rig.lane();
    for family in [V4, V6] {
        let udp = rig.udp(family, &lane);
        udp.peer.send(b"unfinished").unwrap();
        let (unfinished, is_verified) = next_verdict(&mut lane);
        assert!(is_verified);

        // The same bytes from a wire are a damaged datagram, and must stay one.
        let client = &rig.network.client;
        inject(client, &unfinished);
        assert_eq!(next_verdict(&mut lane), (unfinished.clone(), false));
        let reply = answer(&unfinished, &udp.flow, b"");
        let finished = answer(&reply, &udp.flow.reversed(), b"finished");
        inject(client, &finished);
        assert_eq!(next_verdict(&mut lane), (finished.clone(), false));

        rig.interface.unsteer(&udp.flow);
        [&unfinished, &finished].iter().for_each(|frame| inject(client, frame));
        assert_eq!(read(&udp.ours), b"finished");
    }
}

/// A router's copy of a packet belongs to no socket, as one from virtio-net does not.
#[test]
fn an_unfinished_checksum_is_vouched_for_behind_a_router() {
    let mut rig = Rig::new(Mode::Tc);
    let mut lane = rig.lane();
    let far = sidelane_testbed::Network::new();
    let (sender, router, server) = (&far.client, &rig.network.client, &rig.network.server);
    sender.ip("link delete client0");
    router.ip(&format!(
        "link add name uplink index 21 type veth peer name downlink netns {} index 22",
        sender.namespace_path()
    ));
    for (host, link, number) in [(router, "uplink", 1), (sender, "downlink", 2)] {
        host.ip(&format!("address add 198.18.1.{number}/24 dev {link}"));
        host.ip(&format!("link set dev {link} up"));
    }
    router.sysctl("net.ipv4.ip_forward", "1");
    sender.ip("route add default via 198.18.1.1");
    let peer = sender.run(|| UdpSocket::bind("198.18.1.2:0").unwrap());
    let local = server.address(7000);
    rig.steer(&Flow::new(sidelane_flow::Protocol::Udp, local, peer.local_addr().unwrap()), &lane);
    peer.send_to(b"routed", local).unwrap();
    let (frame, is_verified) = next_verdict(&mut lane);
    assert!(is_verified && payload(&frame) == b"routed");
}

#[test]
fn what_gro_has_merged_is_split_again() {
    for feature in ["rx-udp-gro-forwarding", "rx-gro-list"] {
        let mut rig = Rig::with(Link::default(), Mode::Tc);
        let (client, server) = (&rig.network.client, &rig.network.server);
        // The sender's device splits each call, and the receiver's merges what then comes in one go.
        client.ethtool("-K client0 tso off tx-udp-segmentation off");
        server.ethtool(&format!("-K server0 gro on {feature} on"));
        let mut lane = rig.lane();
        let udp = rig.udp(V4, &lane);
        set_segment(&udp.peer, 500);
        let bytes: Vec<u8> = (0..9900u32).map(|number| (number / 7) as u8).collect();
        udp.peer.send(&bytes).unwrap();
        let frames: Vec<_> = bytes.chunks(500).map(|_| lane.next()).collect();
        assert!(frames.iter().map(|frame| payload(frame)).eq(bytes.chunks(500)), "{feature}");
        assert_eq!(lane.count(udp.latch), 0);

        rig.interface.unsteer(&udp.flow);
        let before = rig.network.server.counters().get("IpInDelivers");
        udp.peer.send(&bytes).unwrap();
        assert!(bytes.chunks(500).all(|datagram| read(&udp.ours) == datagram));
        assert!(rig.network.server.counters().get("IpInDelivers") - before < 20, "{feature} merges nothing");
    }
}
