//! UDP.

use rustix::net::SocketType;

use super::prelude::*;

cases![
    boundaries,
    truncation,
    empty,
    vectored,
    batched,
    many_peers,
    packet_info,
    header_fields,
    traffic_class_of_each,
    may_be_fragmented,
    largest_unfragmented,
    oversized,
    fragments_keep_their_place,
    built_in_pieces,
    segmentation_offload,
    segments_of_one_call,
    merging_is_allowed,
    bound_to_the_device,
    counted_drops,
    port_unreachable,
    port_unreachable_in_a_batch,
    port_unreachable_unconnected,
    strangers_are_not_heard,
    connecting_elsewhere,
    readiness,
    shut_down,
    port_reused_after_close,
];

fn boundaries() {
    for open in [udp, udp_unconnected] {
        let (s, peer) = open();
        for datagram in [&b"one"[..], b"second", b"3"] {
            peer.send(datagram);
        }
        see!(s.ioctl(FIONREAD, 0), s.recv_from(99, MSG_PEEK), s.read(99), s.ioctl(FIONREAD, 0));
        see!(s.recv(99, MSG_WAITALL), s.recv_from_chk(99, 99), s.recv(99, MSG_DONTWAIT), s.ioctl(FIONREAD, 0));
        see!(during(|| s.recv_from(99, 0), || peer.send(b"later")), s.remote());
        see!(s.send_to(b"to", 0, peer.address()), peer.recv(99), s.ioctl(TIOCOUTQ, 0));
        see!(s.set_timeout(SO_RCVTIMEO, 10), s.read(9));
        in_lane(s, &peer);
    }
}

fn truncation() {
    let (s, peer) = udp();
    (0..5).for_each(|_| peer.send(b"0123456789"));
    see!(s.recv_from(0, MSG_PEEK | MSG_TRUNC), s.recv_from(4, 0), s.recv_from(4, MSG_TRUNC));
    see!(s.recvmsg(&[2, 2], 0, 0), s.recvmsg(&[2, 2], 0, MSG_TRUNC), s.read(0), s.recv(0, 0), s.recv(9, MSG_DONTWAIT));
    in_lane(s, &peer);
}

fn empty() {
    let (s, peer) = udp();
    peer.send(b"");
    peer.send(b"next");
    see!(s.ready(), s.ioctl(FIONREAD, 0), s.recv_from(9, 0), s.recv_from(9, 0));
    see!(s.send(b"", 0), peer.recv(9), s.write(b""), peer.recv(9), s.sendmsg(&[], None, &[], 0), peer.recv(9));
    see!(s.writev(&[b""], None), peer.hears_nothing());
    in_lane(s, &peer);
}

fn vectored() {
    let (s, peer) = udp();
    see!(s.writev(&[b"a", b"", b"bcd"], None), peer.recv(99));
    see!(s.sendmsg(&[b"ab", b"cde"], Some(peer.address()), &[], 0), peer.recv(99));
    peer.send(b"abcde");
    peer.send(b"fghij");
    see!(s.readv(&[1, 0, 9], None), s.recvmsg(&[3, 3], 64, 0));
    in_lane(s, &peer);
}

fn batched() {
    let (s, peer) = udp_unconnected();
    let to = Some(peer.address());
    see!(s.sendmmsg(&[(b"one", to), (b"", to), (b"three", to)], 0), peer.recv(9), peer.recv(9), peer.recv(9));
    (0..5).for_each(|number| peer.send(&[b'0' + number; 4]));
    see!(s.recvmmsg(&[9, 2], 0), s.recvmmsg(&[9; 8], MSG_WAITFORONE), s.recvmmsg(&[9], MSG_DONTWAIT));
    peer.send(b"first");
    see!(during(|| s.recvmmsg(&[9, 9], 0), || peer.send(b"second")));
    in_lane(s, &peer);
    see!(s.sendmmsg(&[(b"sent", to), (b"nowhere", None), (b"unsent", to)], 0), peer.recv(9), s.send(b"nowhere", 0));
    promoted(s, &peer);
}

fn many_peers() {
    let (s, address) = bound(SOCK_DGRAM);
    let peers: Vec<_> = (0..24).map(|_| udp_peer(address)).collect();
    promoted_by(|| peers.iter().for_each(|peer| ping_pong(s, peer)));
    peers.iter().rev().for_each(|peer| peer.send(b"hello"));
    for _ in &peers {
        let (_, bytes, from) = s.recv_from(9, 0).unwrap();
        see!(bytes, from, s.send_to(format!("{from:?}").as_bytes(), 0, from.unwrap()));
    }
    peers.iter().for_each(|peer| see!(peer.recv(99)));
    stayed();

    // A newcomer's datagram comes through the kernel, and must wake a reader that watches the ring.
    let newcomer = udp_peer(address);
    see!(during(|| s.recv_from(9, 0), || newcomer.send(b"new")));
    promoted(s, &newcomer);
}

fn packet_info() {
    let (s, peer) = udp_unconnected();
    let (level, name) = if scene().local.is_ipv4() { (SOL_IP, IP_PKTINFO) } else { (SOL_IPV6, IPV6_RECVPKTINFO) };
    see!(s.set(level, name, 1));
    (0..3).for_each(|_| peer.send(b"where"));
    let message = s.recvmsg(&[9], 128, 0).unwrap();
    see!(message, s.recvmsg(&[9], 20, 0), s.recvmsg(&[9], 0, 0));
    see!(s.sendmsg(&[b"from here"], Some(peer.address()), &message.control, 0), peer.recv(99), s.set(level, name, 0));
    peer.send(b"plain");
    see!(s.recvmsg(&[9], 128, 0));
    in_lane(s, &peer);
}

fn header_fields() {
    let (s, peer) = udp();
    let (level, hops, class) =
        if scene().carries_ipv4() { (SOL_IP, IP_TTL, IP_TOS) } else { (SOL_IPV6, IPV6_UNICAST_HOPS, IPV6_TCLASS) };
    let send = || see!(s.write(b"look"));
    see!(peer.header_of(send), s.set(level, hops, 7), s.set(level, class, 0x28), peer.header_of(send));
    in_lane(s, &peer);
}

fn traffic_class_of_each() {
    let (s, peer) = udp();
    let (level, class, report) =
        if scene().carries_ipv4() { (SOL_IP, IP_TOS, IP_RECVTOS) } else { (SOL_IPV6, IPV6_TCLASS, IPV6_RECVTCLASS) };
    see!(s.set(level, report, 1), peer.fd().set(level, class, 0x2a));
    promoted(s, &peer);
    peer.send(b"marked");
    see!(s.recvmsg(&[9], 128, MSG_PEEK), s.recvmsg(&[9], 16, 0));
    let control = |value: c_int| [(level, class, Bytes(value.to_ne_bytes().into()))];
    see!(peer.header_of(|| see!(s.sendmsg(&[b"look"], None, &control(0x02), 0))));
    see!(peer.header_of(|| see!(s.write(b"look"))));
    in_lane(s, &peer);
    see!(peer.header_of(|| see!(s.sendmsg(&[b"look"], None, &control(0x12), 0))));
    see!(s.sendmsg(&[b"look"], None, &control(256), 0));
}

/// As name servers ask, lest a forged error lower their path MTU.
fn may_be_fragmented() {
    let (s, peer) = udp();
    see!(s.set(SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_OMIT), s.set(SOL_IPV6, IPV6_MTU, 1280));
    promoted(s, &peer);
    see!(s.write(&noise(1400)), peer.recv(2000), s.write(&noise(3000)), peer.recv(4000));
    promoted(s, &peer);
}

fn largest_payload() -> usize {
    1500 - 8 - if scene().carries_ipv4() { 20 } else { 40 }
}

fn largest_unfragmented() {
    let (s, peer) = udp();
    peer.send(&noise(largest_payload()));
    see!(s.read(2000), s.write(&noise(largest_payload())), peer.recv(2000));
    in_lane(s, &peer);
}

fn oversized() {
    let (s, peer) = udp();
    for len in [largest_payload() + 1, 65_507] {
        see!(s.write(b"before"), s.write(&noise(len)), s.write(b"after"));
        see!(peer.recv(70_000), peer.recv(70_000), peer.recv(70_000));
    }
    see!(s.write(&noise(65_528)), s.write(&noise(70_000)));
    promoted(s, &peer);
    let (level, name) = if scene().carries_ipv4() { (SOL_IP, IP_MTU_DISCOVER) } else { (SOL_IPV6, IPV6_MTU_DISCOVER) };
    see!(s.set(level, name, IP_PMTUDISC_DO), s.write(&noise(largest_payload() + 1)), s.write(b"fits"), peer.recv(9));
}

fn fragments_keep_their_place() {
    for open in [udp, udp_unconnected] {
        let (s, peer) = open();
        let lens = [10, 5000, 11, 12, 30_000, largest_payload() + 1, 13];
        lens.into_iter().for_each(|len| peer.send(&noise(len)));
        lens.into_iter().for_each(|_| see!(s.ready(), s.ioctl(FIONREAD, 0), s.recv_from(65_536, 0)));
        see!(during(|| s.read(65_536), || peer.send(&noise(4000))));
        promoted(s, &peer);
    }
}

fn built_in_pieces() {
    let (s, peer) = udp();
    see!(s.send(b"one ", MSG_MORE), s.send(b"whole", 0), peer.recv(99));
    promoted(s, &peer);
    see!(s.set(SOL_UDP, UDP_CORK, 1), s.write(b"cor"), s.write(b"ked"), s.set(SOL_UDP, UDP_CORK, 0), peer.recv(99));
}

fn segmentation_offload() {
    let (s, peer) = udp();
    peer.fd().set(SOL_UDP, UDP_SEGMENT, 4).unwrap();
    peer.send(b"aaaabbbbcc");
    see!(s.read(99), s.read(99), s.read(99));
    promoted(s, &peer);
    see!(s.set(SOL_UDP, UDP_SEGMENT, 4), s.write(b"ddddeeeef"), peer.recv(99), peer.recv(99), peer.recv(99));
    in_lane(s, &peer);
}

fn segments_of_one_call() {
    let (s, peer) = udp();
    let control = |size: u16| [(SOL_UDP, UDP_SEGMENT, Bytes(size.to_ne_bytes().into()))];
    see!(s.sendmsg(&[b"one"], None, &control(4), 0), peer.recv(99));
    in_lane(s, &peer);
    see!(s.sendmsg(&[b"aaa", b"abbbbc"], None, &control(4), 0), peer.recv(99), peer.recv(99), peer.recv(99));
    in_lane(s, &peer);
    see!(s.sendmsg(&[&noise(1000)], None, &control(1), 0), s.sendmsg(&[&noise(4000)], None, &control(2000), 0));
    while !peer.hears_nothing() {
        see!(peer.recv(4000));
    }
    promoted(s, &peer);
}

fn merging_is_allowed() {
    let (s, peer) = udp();
    peer.send(b"alone");
    see!(s.set(SOL_UDP, UDP_GRO, 1), s.get(SOL_UDP, UDP_GRO), s.recvmsg(&[99], 64, 0));
    in_lane(s, &peer);
}

fn bound_to_the_device() {
    let (s, peer) = udp();
    see!(s.set_bytes(SOL_SOCKET, SO_BINDTODEVICE, scene().interface.as_bytes()));
    promoted(s, &peer);
    in_lane(s, &peer);
    see!(s.set_bytes(SOL_SOCKET, SO_BINDTODEVICE, b"lo"));
    peer.send(b"astray");
    see!(s.recv(9, MSG_DONTWAIT));
}

fn counted_drops() {
    let (s, peer) = udp();
    see!(s.set(SOL_SOCKET, SO_RXQ_OVFL, 1), s.set(SOL_SOCKET, SO_RCVBUF, 4096));
    promoted(s, &peer);
    overflow(s, |bytes| peer.send(bytes));
    promoted(s, &peer);
    in_lane(s, &peer);
}

/// Floods a socket that has `SO_RXQ_OVFL`. Whatever it keeps, both counts of its drops must make up the rest.
pub(super) fn overflow(s: Fd, send: impl Fn(&[u8])) {
    const FLOOD: u32 = 3000;
    let in_meminfo = || s.get_as::<[u32; 9]>(SOL_SOCKET, SO_MEMINFO).unwrap()[SK_MEMINFO_DROPS as usize];
    let mut lost = 0;
    for _ in 0..2 {
        (0..FLOOD).for_each(|_| send(&[0; 1000]));
        lost += FLOOD - std::iter::from_fn(|| s.recv(9, MSG_DONTWAIT).ok()).count() as u32;
        send(b"next");
        let counted = (SOL_SOCKET, SO_RXQ_OVFL, Bytes(lost.to_ne_bytes().into()));
        see!(lost > 0, in_meminfo() == lost, s.recvmsg(&[9], 64, 0).unwrap().control == [counted]);
    }
}

fn port_unreachable() {
    let (s, peer) = udp();
    let (address, port) = (s.local().unwrap(), peer.address().0.port());
    drop(peer);
    see!(s.write(b"lost"), s.await_ready(POLLIN), s.recv(9, MSG_DONTWAIT), s.recv(9, MSG_DONTWAIT));
    see!(s.write(b"lost"), s.await_ready(POLLIN), s.write(b"refused"));
    see!(s.write(b"lost"), s.await_ready(POLLIN), s.error(), s.ready());
    see!(during(|| s.read(9), || assert_eq!(s.write(b"lost"), Ok(4))));
    promoted(s, &Peer::on_port(SocketType::DGRAM, port).connect(address));
}

/// The batch ends with what it has, and the error is the next call's.
fn port_unreachable_in_a_batch() {
    let (s, peer) = udp();
    peer.send(b"last");
    drop(peer);
    let provoke = || {
        while s.recv(9, MSG_PEEK | MSG_DONTWAIT).is_ok() {}
        assert_eq!(s.write(b"lost"), Ok(4));
    };
    see!(s.await_ready(POLLIN), during(|| s.recvmmsg(&[9, 9], 0), provoke), s.recv(9, MSG_DONTWAIT));
}

fn port_unreachable_unconnected() {
    let (s, peer) = udp_unconnected();
    let gone = peer.address();
    drop(peer);
    see!(s.send_to(b"lost", 0, gone), poll(&[(s, POLLIN)], 20), s.send_to(b"lost", 0, gone), s.error());
}

fn strangers_are_not_heard() {
    let (s, peer) = udp();
    let stranger = udp_peer(s.local().unwrap());
    stranger.send(b"stranger");
    peer.send(b"friend");
    see!(s.recv_from(9, 0), s.recv(9, MSG_DONTWAIT), s.send_to(b"aside", 0, stranger.address()));
    promoted(s, &peer);
}

fn connecting_elsewhere() {
    let (s, first) = udp();
    let second = Peer::new(SocketType::DGRAM).connect(s.local().unwrap());
    first.send(b"queued");
    see!(s.connect(second.address()), s.remote(), s.recv_from(9, MSG_DONTWAIT));
    first.send(b"too late");
    see!(s.recv(9, MSG_DONTWAIT), s.write(b"second"), second.recv(9));
    promoted(s, &second);
    see!(s.disconnect(), s.write(b"nowhere"), s.remote());
}

fn readiness() {
    let (s, peer) = udp();
    let (level, edge) = (Epoll::of(s, EPOLLIN | EPOLLOUT), Epoll::of(s, EPOLLIN | EPOLLET));
    see!(s.ready(), level.wait(0), edge.wait(0), during(|| edge.wait(FOREVER), || peer.send(b"one")), edge.wait(0));
    peer.send(b"two");
    see!(edge.wait(0), s.read(9), level.wait(0), select([&[s]; 3], 0), s.read(9), level.wait(0));
    in_lane(s, &peer);
    see!(during(|| edge.wait(FOREVER), || peer.send(&noise(3000))), s.read(4000));
    promoted(s, &peer);
}

fn shut_down() {
    let (s, peer) = udp();
    peer.send(b"queued");
    see!(s.shutdown(SHUT_WR), s.send(b"no", MSG_NOSIGNAL), s.read(9));
    see!(during(|| s.read(9), || s.shutdown(SHUT_RD).unwrap()), s.ready());
}

fn port_reused_after_close() {
    let (s, peer) = udp();
    let address = s.local().unwrap();
    see!(s.close());
    peer.send(b"nobody");
    see!(peer.error());
    let (s, peer) = (socket(SOCK_DGRAM), peer.addressed());
    see!(s.bind(address));
    promoted(s, &peer);
}
