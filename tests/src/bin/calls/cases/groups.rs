//! Multicast, as far as one process can show it.

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rustix::net::{AddressFamily, SocketType, netdevice};

use super::prelude::*;
use super::timestamps::{stamps, timed};
use crate::transcript::{Address, Outcome};

cases![
    every_way_to_read,
    bound_to_the_group,
    packet_info_only_if_asked,
    many_groups_on_one_socket,
    many_sockets_on_one_port,
    only_its_own_groups,
    leaving,
    source_specific,
    blocking_a_source,
    link_local_source,
    unicast_beside_a_group,
    two_subscribers,
    bound_to_the_device,
    counted_drops,
    unread_on_a_shared_port,
    unread_after_leaving,
    unread_with_timestamps,
    unread_at_a_fork,
    unread_at_a_spawn,
    unread_before_newer_at_a_spawn,
    kept_across_an_exec,
    no_drops_are_told_for_copies,
    waiting_for_the_first,
    a_batch_right_after_the_join,
    sending,
    sending_with_a_local_subscriber,
];

const PORT: u16 = 7400;

/// A group, in the form that the socket under test uses.
fn group(number: u8) -> Address {
    let ipv4 = Ipv4Addr::new(239, 18, 0, number);
    let ip = match scene().local {
        IpAddr::V4(_) => ipv4.into(),
        _ if scene().carries_ipv4() => ipv4.to_ipv6_mapped().into(),
        _ => IpAddr::from(Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0x18, number.into())),
    };
    Address((ip, PORT).into())
}

fn level() -> c_int {
    if scene().carries_ipv4() { SOL_IP } else { SOL_IPV6 }
}

fn interface() -> u32 {
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None).unwrap();
    netdevice::name_to_index(socket, &scene().interface).unwrap()
}

/// Sets an option that takes a `group_req`, or with a second address a `group_source_req`.
fn request(socket: Fd, name: c_int, addresses: &[Address]) -> Outcome<()> {
    let mut bytes = [interface().to_ne_bytes(), [0; 4]].concat();
    for address in addresses {
        let end = bytes.len() + size_of::<sockaddr_storage>();
        bytes.extend(match address.canonical().ip() {
            IpAddr::V4(ip) => [&(AF_INET as u16).to_ne_bytes()[..], &[0; 2], &ip.octets()].concat(),
            IpAddr::V6(ip) => [&(AF_INET6 as u16).to_ne_bytes()[..], &[0; 6], &ip.octets()].concat(),
        });
        bytes.resize(end, 0);
    }
    socket.set_bytes(level(), name, &bytes)
}

/// An `ip_mreq` or `ipv6_mreq` for the only interface of the host with this address.
fn old_request(group: Address, host: IpAddr) -> Vec<u8> {
    match (group.canonical().ip(), host.to_canonical()) {
        (IpAddr::V4(group), IpAddr::V4(host)) => [group.octets(), host.octets()].concat(),
        (IpAddr::V6(group), _) => [&group.octets()[..], &[0; 4]].concat(),
        _ => unreachable!("a scene has one family"),
    }
}

fn by_family<T>(ipv4: T, ipv6: T) -> T {
    if scene().carries_ipv4() { ipv4 } else { ipv6 }
}

fn at_group(group: Address) -> Fd {
    open(Address(group.canonical()))
}

fn open(address: Address) -> Fd {
    let socket = Fd::socket(if address.0.is_ipv4() { AF_INET } else { AF_INET6 }, SOCK_DGRAM).unwrap();
    socket.set(SOL_SOCKET, SO_REUSEADDR, 1).unwrap();
    socket.bind(address).unwrap();
    socket
}

fn wildcard() -> Fd {
    let any = if scene().local.is_ipv4() { IpAddr::from([0u8; 4]) } else { IpAddr::from([0u8; 16]) };
    open(Address((any, PORT).into()))
}

fn joined(socket: Fd, group: Address) -> Fd {
    request(socket, MCAST_JOIN_GROUP, &[group]).unwrap();
    socket
}

fn publish(peer: &Peer, group: Address, bytes: &[u8]) {
    assert_eq!(peer.fd().send_to(bytes, 0, Address(group.canonical())), Ok(bytes.len()));
}

/// Sends a few datagrams to each group, which its socket must read without asking for the sender.
fn burst(peer: &Peer, feeds: &[(Fd, Address)]) {
    for round in 0..4 {
        for (number, (socket, group)) in feeds.iter().enumerate() {
            publish(peer, *group, &[round, number as u8]);
            assert_eq!(socket.recv(9, 0).unwrap().0, [round, number as u8]);
        }
    }
}

#[track_caller]
fn fed(feeds: &[(Fd, Address)]) -> Peer {
    let peer = Peer::new(SocketType::DGRAM);
    promoted_by(|| burst(&peer, feeds));
    peer
}

fn every_way_to_read() {
    let s = joined(wildcard(), group(1));
    let peer = fed(&[(s, group(1))]);
    (0..6).for_each(|number| publish(&peer, group(1), &[number; 5]));
    see!(s.ready(), s.ioctl(FIONREAD, 0), s.recv_from(9, MSG_PEEK), s.read(9), s.recv_from(2, MSG_TRUNC));
    see!(s.recvmsg(&[2, 9], 128, 0), s.recvmmsg(&[9; 4], MSG_DONTWAIT), s.recv(9, MSG_DONTWAIT));
    see!(during(|| s.recv_from(9, 0), || publish(&peer, group(1), b"later")));
    stayed();
}

fn bound_to_the_group() {
    let s = at_group(group(1));
    let name = by_family(IP_ADD_MEMBERSHIP, IPV6_ADD_MEMBERSHIP);
    see!(s.set_bytes(level(), name, &old_request(group(1), scene().local)));
    let peer = Peer::new(SocketType::DGRAM);
    promoted_by(|| {
        (0..4).for_each(|number| publish(&peer, group(1), &[number]));
        assert_eq!(s.recvmmsg(&[9; 4], 0).unwrap(), [0, 1, 2, 3].map(|number| (Bytes(vec![number]), 0, 0)));
    });
    burst(&peer, &[(s, group(1))]);
    stayed();
}

fn packet_info_only_if_asked() {
    let (s, peer) = (joined(wildcard(), group(1)), Peer::new(SocketType::DGRAM));
    let (level, name) = if scene().local.is_ipv4() { (SOL_IP, IP_PKTINFO) } else { (SOL_IPV6, IPV6_RECVPKTINFO) };
    (0..2).for_each(|_| publish(&peer, group(1), b"first"));
    see!(s.recvmsg(&[9], 128, 0), s.recvmsg(&[9], 0, 0), s.get(level, name));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
    see!(s.set(level, name, 1));
    publish(&peer, group(1), b"where");
    see!(s.recvmsg(&[9], 128, 0));
    stayed();
}

fn many_groups_on_one_socket() {
    let s = wildcard();
    let feeds: Vec<_> = (1..=20).map(|number| (joined(s, group(number)), group(number))).collect();
    let peer = fed(&feeds);
    (1..=20).rev().for_each(|number| publish(&peer, group(number), &[number]));
    see!(s.recvmmsg(&[9; 21], MSG_DONTWAIT));
    stayed();
}

/// A socket that gets one group only, although others are on its port.
fn exclusive(group: Address) -> Fd {
    joined(at_group(group), group)
}

fn many_sockets_on_one_port() {
    let feeds: Vec<_> = (1..=30).map(|number| (exclusive(group(number)), group(number))).collect();
    burst(&fed(&feeds), &feeds);
    stayed();
}

fn only_its_own_groups() {
    let feeds = [1, 2].map(group).map(|group| match scene().carries_ipv4() {
        true => {
            let socket = wildcard();
            socket.set(SOL_IP, IP_MULTICAST_ALL, 0).unwrap();
            (joined(socket, group), group)
        }
        false => (exclusive(group), group),
    });
    burst(&fed(&feeds), &feeds);
    stayed();
}

fn leaving() {
    let s = joined(joined(wildcard(), group(1)), group(2));
    let peer = fed(&[(s, group(1)), (s, group(2))]);
    publish(&peer, group(1), b"before");
    see!(request(s, MCAST_LEAVE_GROUP, &[group(1)]), request(s, MCAST_LEAVE_GROUP, &[group(1)]));
    publish(&peer, group(1), b"after");
    see!(s.recv(9, 0), s.recv(9, MSG_DONTWAIT));
    promoted_by(|| burst(&peer, &[(s, group(2))]));
    publish(&peer, group(1), b"after");
    see!(s.recv(9, MSG_DONTWAIT), request(s, MCAST_JOIN_GROUP, &[group(1)]));
    promoted_by(|| burst(&peer, &[(s, group(1)), (s, group(2))]));
    let name = by_family(IP_DROP_MEMBERSHIP, IPV6_DROP_MEMBERSHIP);
    see!(s.set_bytes(level(), name, &old_request(group(2), scene().local)));
    publish(&peer, group(2), b"after");
    see!(s.recv(9, MSG_DONTWAIT));
}

fn source_specific() {
    let (s, peer) = (wildcard(), Peer::new(SocketType::DGRAM));
    let (other, source) = (Address((scene().local, 0).into()), peer.address());
    see!(request(s, MCAST_JOIN_SOURCE_GROUP, &[group(1), other]));
    publish(&peer, group(1), b"filtered");
    see!(s.recv(9, MSG_DONTWAIT), request(s, MCAST_JOIN_SOURCE_GROUP, &[group(1), source]));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
    publish(&peer, group(1), b"unread");
    see!(fork(|| {}).wait(), s.recv_from(9, MSG_DONTWAIT));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
    see!(request(s, MCAST_LEAVE_SOURCE_GROUP, &[group(1), source]));
    publish(&peer, group(1), b"filtered");
    see!(s.recv(9, MSG_DONTWAIT));
}

fn blocking_a_source() {
    let s = joined(wildcard(), group(1));
    let peer = fed(&[(s, group(1))]);
    see!(request(s, MCAST_BLOCK_SOURCE, &[group(1), peer.address()]));
    publish(&peer, group(1), b"blocked");
    see!(s.recv(9, MSG_DONTWAIT), request(s, MCAST_UNBLOCK_SOURCE, &[group(1), peer.address()]));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
}

/// IPv6 takes a link-local source for a link-local group, and names the interface with it.
fn link_local_source() {
    let near = by_family(IpAddr::from([224, 0, 0, 118]), Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x118).into());
    let any = by_family(scene().peer.to_canonical(), Ipv6Addr::UNSPECIFIED.into());
    let (near, peer) = (Address((near, PORT).into()), Peer::at(SocketType::DGRAM, (any, 0).into()));
    let s = joined(wildcard(), near);
    promoted_by(|| burst(&peer, &[(s, near)]));
    publish(&peer, near, b"near");
    see!(s.recv_from(9, 0).map(|(_, _, from)| from.map(|mut from| {
        from.0.set_port(0);
        from.0
    })));
    stayed();
}

fn unicast_beside_a_group() {
    let s = joined(wildcard(), group(1));
    let peer = Peer::new(SocketType::DGRAM);
    let feeds = [(s, group(1)), (s, Address((scene().local, PORT).into()))];
    promoted_by(|| burst(&peer, &feeds));
    see!(request(s, MCAST_LEAVE_GROUP, &[group(1)]));
    burst(&peer, &feeds[1..]);
    stayed();
}

fn two_subscribers() {
    let first = joined(wildcard(), group(1));
    let peer = fed(&[(first, group(1))]);
    publish(&peer, group(1), b"early");
    let second = joined(wildcard(), group(1));
    (0..3).for_each(|number| publish(&peer, group(1), &[number]));
    see!(first.recvmmsg(&[9; 5], MSG_DONTWAIT), second.recvmmsg(&[9; 5], MSG_DONTWAIT), first.close());
    promoted_by(|| burst(&peer, &[(second, group(1))]));
}

fn bound_to_the_device() {
    let [here, elsewhere] = [&scene().interface[..], "lo"].map(|name| {
        let socket = wildcard();
        see!(socket.set_bytes(SOL_SOCKET, SO_BINDTODEVICE, name.as_bytes()));
        socket
    });
    let peer = fed(&[(joined(here, group(1)), group(1))]);
    burst(&peer, &[(here, group(1))]);
    stayed();
    see!(elsewhere.recv(9, MSG_DONTWAIT));
}

/// One socket's overflow is nothing to the other.
fn counted_drops() {
    let [slow, keen] = [0; 2].map(|_| joined(wildcard(), group(1)));
    see!(slow.set(SOL_SOCKET, SO_RXQ_OVFL, 1), slow.set(SOL_SOCKET, SO_RCVBUF, 4096));
    let peer = Peer::new(SocketType::DGRAM);
    let send = |bytes: &[u8]| {
        publish(&peer, group(1), bytes);
        assert_eq!(keen.recv(2000, 0).unwrap().0, bytes);
    };
    let both = || {
        send(b"both");
        assert_eq!(slow.recv(9, 0).unwrap().0, b"both");
    };
    promoted_by(both);
    super::datagrams::overflow(slow, send);
    promoted_by(both);
}

/// What one socket has left unread goes back to it alone.
fn unread_on_a_shared_port() {
    let [first, second] = [0; 2].map(|_| joined(wildcard(), group(1)));
    let peer = Peer::new(SocketType::DGRAM);
    promoted_by(|| {
        publish(&peer, group(1), b"both");
        [first, second].into_iter().for_each(|socket| assert_eq!(socket.recv(9, 0).unwrap().0, b"both"));
    });
    [1, 2, 3, 3000, 5].into_iter().for_each(|len| publish(&peer, group(1), &noise(len)));
    see!(first.recv(9, 0), fork(|| see!(first.recv(9, 0), second.recv(9, 0))).wait());
    see!(first.recvmmsg(&[9; 9], MSG_DONTWAIT), second.recvmmsg(&[9; 9], MSG_DONTWAIT));
}

fn unread_after_leaving() {
    let s = joined(wildcard(), group(1));
    let peer = fed(&[(s, group(1))]);
    (0..3).for_each(|number| publish(&peer, group(1), &[number]));
    see!(request(s, MCAST_LEAVE_GROUP, &[group(1)]), fork(|| see!(s.recv_from(9, MSG_DONTWAIT))).wait());
    see!(s.recvmmsg(&[9; 9], MSG_DONTWAIT));
}

fn unread_with_timestamps() {
    let s = joined(wildcard(), group(1));
    see!(s.set(SOL_SOCKET, SO_TIMESTAMPNS, 1));
    let peer = fed(&[(s, group(1))]);
    pause();
    let sent = [1, 2, 3000].map(|len| timed(|| publish(&peer, group(1), &noise(len))));
    pause();
    see!(s.set(SOL_SOCKET, SO_NO_CHECK, 0), sent.each_ref().map(|sent| stamps(s, 3000, 0, sent)));
}

fn unread_at_a_fork() {
    let s = joined(wildcard(), group(1));
    let peer = fed(&[(s, group(1))]);
    let listener = subscriber_on_peer(group(1));
    peer.fd().set(level(), by_family(IP_MULTICAST_LOOP, IPV6_MULTICAST_LOOP), 0).unwrap();
    (0..3).for_each(|number| publish(&peer, group(1), &[number]));
    see!(fork(|| see!(s.recv_from(9, 0))).wait(), s.recvmmsg(&[9; 3], MSG_DONTWAIT), listener.hears_nothing());
    promoted_by(|| burst(&peer, &[(s, group(1))]));
}

/// The new program gets them, whether or not this one has been reading.
fn unread_at_a_spawn() {
    let [unread, read] = [2, 1].map(|number| joined(at_group(group(number)), group(number)));
    let peer = fed(&[(read, group(1))]);
    for (socket, group) in [(unread, group(2)), (read, group(1))] {
        [b"one", b"two"].into_iter().for_each(|bytes| publish(&peer, group, bytes));
        let line = format!("bash -c 'test $(dd count=1 status=none iflag=nonblock <&{}) = one'", socket.0);
        see!(process::system(&CString::new(line).unwrap()), socket.recv(9, MSG_DONTWAIT));
        promoted_by(|| burst(&peer, &[(socket, group)]));
    }
    promoted_by(|| burst(&peer, &[(read, group(1)), (unread, group(2))]));
}

/// It gets them ahead of those that have come since it was started, accelerated or not.
fn unread_before_newer_at_a_spawn() {
    let s = joined(at_group(group(1)), group(1));
    let peer = fed(&[(s, group(1))]);
    let (gate, opener) = Fd::pipe();
    s.set(SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20).unwrap();
    for (shell, backlog) in [("bash", 0), ("env -u LD_PRELOAD bash", 300)] {
        let looped = loopback_counters();
        publish(&peer, group(1), b"one");
        (0..backlog).for_each(|_| publish(&peer, group(1), b"\n"));
        let read = format!("dd count={} status=none <&{} | tr -d \"\\n\"", backlog + 2, s.0);
        let child = process::spawn(&format!("{shell} -c 'read <&{}; test $({read}) = onetwo'", gate.0), None, false);
        [&b"two"[..], b"three"].into_iter().for_each(|bytes| publish(&peer, group(1), bytes));
        see!(opener.write(b"\n"), child.wait(), s.recv(9, MSG_DONTWAIT), s.recv(9, MSG_DONTWAIT));
        see!(loopback_counters() == looped);
        promoted_by(|| burst(&peer, &[(s, group(1))]));
    }
}

fn loopback_counters() -> String {
    let all = std::fs::read_to_string("/proc/net/dev").unwrap();
    all.lines().find(|line| line.trim_start().starts_with("lo:")).unwrap().to_owned()
}

fn kept_across_an_exec() {
    let s = joined(at_group(group(1)), group(1));
    let peer = fed(&[(s, group(1))]);
    [b"one", b"two"].into_iter().for_each(|bytes| publish(&peer, group(1), bytes));
    see!(fork(|| see!(exec(Exec::Ve, SHELL, "exit 3"))).wait(), s.recv(9, MSG_DONTWAIT));
    let script = format!("test $(dd count=1 status=none <&{}) = two", s.0);
    see!(fork(|| see!(exec(Exec::Ve, SHELL, &script))).wait(), s.recv(9, MSG_DONTWAIT));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
    // The new program finds what is unread at once.
    publish(&peer, group(1), b"two");
    let script = script.replace("dd", "dd iflag=nonblock");
    see!(fork(|| see!(exec(Exec::Ve, SHELL, &script))).wait(), s.recv(9, MSG_DONTWAIT));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
}

/// Beside a socket that stays in the kernel, that counts each datagram which the other has had by its lane as dropped.
fn no_drops_are_told_for_copies() {
    let [s, plain] = [0; 2].map(|_| joined(wildcard(), group(1)));
    see!(s.set(SOL_SOCKET, SO_RXQ_OVFL, 1), s.set(level(), by_family(IP_PKTINFO, IPV6_RECVPKTINFO), 1));
    let peer = fed(&[(s, group(1))]);
    see!(plain.set(SOL_SOCKET, SO_NO_CHECK, 1));
    for len in [1, 3000, 1, 1, 3000, 1] {
        publish(&peer, group(1), &noise(len));
    }
    see!(s.set(SOL_SOCKET, SO_NO_CHECK, 1), s.recvmsg(&[9], 256, 0).map(|message| message.control));
    see!(s.recvmmsg(&[9; 9], MSG_DONTWAIT));
}

fn a_batch_right_after_the_join() {
    let (s, peer) = (wildcard(), Peer::new(SocketType::DGRAM));
    see!(s.set(SOL_SOCKET, SO_TIMESTAMPNS, 1), s.set(level(), by_family(IP_PKTINFO, IPV6_RECVPKTINFO), 1));
    see!(s.fcntl(F_SETFL, O_NONBLOCK));
    joined(s, group(1));
    (0..3).for_each(|number| publish(&peer, group(1), &[number]));
    see!(s.recvmmsg(&[9; 5], 0), s.recvmmsg(&[9; 5], 0));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
}

fn waiting_for_the_first() {
    let (s, peer) = (joined(wildcard(), group(1)), Peer::new(SocketType::DGRAM));
    see!(s.recv(9, MSG_DONTWAIT), s.set_timeout(SO_RCVTIMEO, 10), s.recv(9, 0), s.set_timeout(SO_RCVTIMEO, 0));
    see!(during(|| s.recv_from(9, 0), || publish(&peer, group(1), b"at last")));
    promoted_by(|| burst(&peer, &[(s, group(1))]));
}

fn subscriber_on_peer(group: Address) -> Peer {
    let peer = Peer::at(SocketType::DGRAM, group.canonical());
    let name = by_family(IP_ADD_MEMBERSHIP, IPV6_ADD_MEMBERSHIP);
    peer.fd().set_bytes(level(), name, &old_request(group, scene().peer)).unwrap();
    peer
}

/// A socket that sends to groups by the interface, which it names by its index.
fn sender() -> Fd {
    let (s, _) = bound(SOCK_DGRAM);
    let index = interface().to_ne_bytes();
    let (name, value) =
        by_family((IP_MULTICAST_IF, [[0; 4], [0; 4], index].concat()), (IPV6_MULTICAST_IF, index.into()));
    s.set_bytes(level(), name, &value).unwrap();
    s
}

fn send_burst(s: Fd, peer: &Peer) {
    for round in 0..4 {
        assert_eq!(s.send_to(&[round], 0, group(1)), Ok(1));
        assert_eq!(peer.recv(9).unwrap().0, [round]);
    }
}

fn sending() {
    let (s, peer) = (sender(), subscriber_on_peer(group(1)));
    let send = || see!(s.send_to(b"look", 0, group(1)));
    promoted_by(|| send_burst(s, &peer));
    see!(s.set(level(), by_family(IP_TTL, IPV6_UNICAST_HOPS), 9), peer.header_of(send));
    stayed();
    see!(s.set(level(), by_family(IP_MULTICAST_TTL, IPV6_MULTICAST_HOPS), 7), peer.header_of(send));
    promoted_by(|| send_burst(s, &peer));
    see!(peer.header_of(send), s.send_to(b"from", 0, group(1)), peer.fd().recv_from(9, 0));
    stayed();
    if let IpAddr::V4(address) = scene().local.to_canonical() {
        see!(s.set_bytes(SOL_IP, IP_MULTICAST_IF, &address.octets()));
    }
    see!(s.connect(group(1)));
    promoted_by(|| (0..4).for_each(|_| assert_eq!((s.send(b"c", 0), peer.recv(9).unwrap().0), (Ok(1), b"c".into()))));
}

fn sending_with_a_local_subscriber() {
    let (s, peer) = (sender(), subscriber_on_peer(group(1)));
    promoted_by(|| send_burst(s, &peer));
    let local = joined(wildcard(), group(1));
    let (level, name) =
        if scene().local.is_ipv4() { (SOL_IP, IP_MULTICAST_LOOP) } else { (SOL_IPV6, IPV6_MULTICAST_LOOP) };
    send_burst(s, &peer);
    see!(local.recvmmsg(&[9; 5], MSG_DONTWAIT), s.set(level, name, 0));
    promoted_by(|| send_burst(s, &peer));
    see!(local.recv(9, MSG_DONTWAIT), s.set(level, name, 1));
    send_burst(s, &peer);
    see!(local.recvmmsg(&[9; 5], MSG_DONTWAIT), local.close());
    promoted_by(|| send_burst(s, &peer));
}
