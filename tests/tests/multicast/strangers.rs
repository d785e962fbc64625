//! Plain sockets that come while a group is bypassed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use rustix::process::Signal;
use sidelane_testbed::Network;
use sidelane_tests::{AUTO, LATENCY, PORT, Rig, Tracer, agent_pid};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use crate::feed::{BURST, FIRST, Feed, PATIENCE, groups, rig, subscribe};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Joined,
    /// The wildcard address gets whatever the host has joined.
    Unjoined,
    AtTheGroup,
    OnTheDevice,
    DualStack,
    ReusingThePort,
}

/// Checks that a socket gets every datagram from now on.
#[track_caller]
fn hears_all(socket: &UdpSocket, feed: &mut Feed, what: &str) {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..BURST {
        let mut datagram = [0; 5];
        feed.send_at_once();
        socket.recv(&mut datagram).unwrap_or_else(|error| panic!("{what} misses {}: {error}", feed.group));
        assert_eq!(datagram[1..], (feed.sent - 1).to_be_bytes());
    }
}

#[track_caller]
fn arrive_late(rig: &Rig, feed: &mut Feed, way: Way) -> UdpSocket {
    let address = match (way, feed.group) {
        (Way::AtTheGroup, group) => group,
        (Way::DualStack, _) | (_, SocketAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED, PORT).into(),
        _ => (Ipv4Addr::UNSPECIFIED, PORT).into(),
    };
    let socket = rig.server.run(|| Socket::new(Domain::for_address(address), Type::DGRAM, None)).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_reuse_port(way == Way::ReusingThePort).unwrap();
    socket.bind_device((way == Way::OnTheDevice).then_some(b"server0")).unwrap();
    socket.bind(&address.into()).unwrap();
    match feed.group.ip() {
        _ if way == Way::Unjoined => {}
        IpAddr::V4(group) => socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(FIRST.1)).unwrap(),
        IpAddr::V6(group) => socket.join_multicast_v6(&group, FIRST.1).unwrap(),
    }
    let socket = socket.into();
    hears_all(&socket, feed, &format!("{way:?}"));
    socket
}

#[test]
fn a_plain_latecomer_misses_nothing_and_the_kernel_is_spared_again_when_it_leaves() {
    use Way::*;
    let rig = rig();
    for (group, profile) in groups(1).into_iter().zip([LATENCY, AUTO]) {
        let subscriber = subscribe(&rig, Some(profile), &[(group, FIRST)]);
        let mut feed = Feed::new(&rig, 0, group, FIRST);
        for way in [Joined, Unjoined, AtTheGroup, OnTheDevice, DualStack, ReusingThePort] {
            feed.await_bypass(&rig);
            drop(arrive_late(&rig, &mut feed, way));
        }
        feed.await_bypass(&rig);
        Feed::finish(&[&feed], [subscriber]);
    }
}

/// The kernel tends to give the newcomer the memory of the one that has gone.
#[test]
fn it_misses_nothing_when_it_takes_the_place_of_another_socket() {
    let (rig, [other, _]) = (rig(), groups(2));
    for (group, way) in groups(1).into_iter().zip([Way::Joined, Way::ReusingThePort]) {
        let subscriber = subscribe(&rig, Some(LATENCY), &[(group, FIRST)]);
        let mut feed = Feed::new(&rig, 0, group, FIRST);
        for _ in 0..5 {
            let bystander = rig.server.run(|| Socket::new(Domain::IPV4, Type::DGRAM, None)).unwrap();
            bystander.set_reuse_address(true).and(bystander.bind(&SocketAddr::new(other, PORT).into())).unwrap();
            (0..3).for_each(|_| feed.await_bypass(&rig));
            drop(bystander);
            // Its memory is freed after a grace period.
            std::thread::sleep(std::time::Duration::from_millis(50));
            drop(arrive_late(&rig, &mut feed, way));
        }
        Feed::finish(&[&feed], [subscriber]);
    }
}

#[test]
fn it_misses_nothing_while_the_subscriber_and_the_agent_stand_still() {
    let (rig, [group, _]) = (rig(), groups(1));
    let (subscriber, mut feed) = (subscribe(&rig, Some(LATENCY), &[(group, FIRST)]), Feed::new(&rig, 0, group, FIRST));
    feed.await_bypass(&rig);
    subscriber.signal(Signal::STOP);
    // Unlike a signal, a tracer stops a single thread, as a wait for one of the kernel's locks does.
    let tracer = Tracer::seize(agent_pid(&rig.server).unwrap());
    let _latecomer = arrive_late(&rig, &mut feed, Way::Joined);
    drop(tracer);
    subscriber.signal(Signal::CONT);
    (0..BURST).for_each(|_| feed.send());
    Feed::finish(&[&feed], [subscriber]);
}

#[test]
fn a_container_on_a_macvlan_misses_nothing_of_the_interface_below() {
    for group in groups(9) {
        let (rig, spare) = (rig(), Network::new());
        let ours = subscribe(&rig, Some(LATENCY), &[(group, FIRST)]);
        let mut feed = Feed::new(&rig, 1, group, FIRST);
        feed.await_bypass(&rig);

        let (container, index, namespace) = (&spare.client, 31, spare.client.namespace_path());
        rig.server.ip(&format!("link add name inner index {index} link server0 netns {namespace} type macvlan"));
        // A join reaches a macvlan's own filter only after it has returned, so the kernel by itself could miss the first.
        container.ip("link set inner up allmulticast on");
        container.ip("address add 198.18.0.9/24 dev inner");
        container.ip("address flush dev client0");
        let theirs = container.run(|| UdpSocket::bind(feed.group)).unwrap();
        match group {
            IpAddr::V4(group) => theirs.join_multicast_v4(&group, &Ipv4Addr::new(198, 18, 0, 9)).unwrap(),
            IpAddr::V6(group) => theirs.join_multicast_v6(&group, index).unwrap(),
        }
        let [_, before] = feed.counted(&rig);
        hears_all(&theirs, &mut feed, "the container");
        Feed::finish(&[&feed], [ours]);
        assert_eq!(feed.counted(&rig)[1], before, "ours has read from the kernel");
    }
}
