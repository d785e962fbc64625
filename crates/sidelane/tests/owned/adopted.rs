//! Connections that come from the kernel and go back.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::Duration;

use sidelane::Reason;
use sidelane::direct::{Event, Stack};
use sidelane_testbed::{Bypass, Network};

use crate::rig::*;

/// The server's end, and the peer's.
fn pair(network: &Network, address: IpAddr) -> (TcpStream, TcpStream) {
    let listener = network.server.run(|| TcpListener::bind((address, 0)).unwrap());
    let peer = network.client.run(|| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    (patient(listener.accept().unwrap().0), patient(peer))
}

fn handed_back(stack: &mut Stack) -> (TcpStream, Reason) {
    until(
        stack,
        |_, event| if let Event::HandedBack { socket, reason, .. } = event { Some((socket, reason)) } else { None },
    )
}

fn assert_talks(ours: &TcpStream, peer: &TcpStream) {
    for (mut from, mut to) in [(ours, peer), (peer, ours)] {
        let mut word = [0; 5];
        from.write_all(b"hello").and_then(|()| to.read_exact(&mut word)).unwrap();
        assert_eq!(&word, b"hello");
    }
}

#[test]
fn an_adopted_connection_is_bypassed_and_closed_by_the_kernel() {
    let network = &Network::new();
    let mut stack = stack(&network.server);
    for family in FAMILIES {
        let (ours, peer) = pair(network, family(&network.server));
        stack.adopt(ours).unwrap();
        let (bypass, mut echo) = (Bypass::start(&network.server, &network.client), Echo::default());
        beside(&mut stack, || assert_echoes(peer, 10_000), |sockets, event| echo.handle(sockets, event));
        assert!(bypass.share() > 0.9, "{}", bypass.share());
    }
}

#[test]
fn unread_bytes_come_and_go_with_the_connection() {
    let network = &Network::new();
    let (mut stack, (ours, mut peer)) = (stack(&network.server), pair(network, network.server.ipv4().into()));
    peer.write_all(b"before").unwrap();
    ours.peek(&mut [0]).unwrap();
    let stream = stack.adopt(ours).unwrap();
    until(&mut stack, |_, event| matches!(event, Event::Data { bytes: b"before", .. }).then_some(()));
    stack.set_paused(stream, true).unwrap();
    let write = || peer.write_all(b"during").map(|()| std::thread::sleep(Duration::from_millis(50)));
    beside(&mut stack, write, |_, event| panic!("{event:?}")).unwrap();
    let (mut ours, mut word) = (stack.hand_back(stream).unwrap(), [0; 6]);
    ours.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"during");
    assert_talks(&ours, &peer);
}

#[test]
fn the_poll_obeys_a_firewall_change_and_a_stopping_agent() {
    let network = &Network::new();
    let service = Service::start(&network.server, Default::default());
    let (mut stack, (ours, peer)) = (stack(&network.server), pair(network, network.server.ipv4().into()));
    stack.adopt(ours).unwrap();
    network.server.nft("table inet t { chain c { type filter hook input priority 0; quota over 9 mbytes drop; }; }");
    let (ours, reason) = handed_back(&mut stack);
    assert_eq!(reason, Reason::Policy);
    assert_talks(&ours, &peer);

    network.server.nft("flush ruleset");
    stack.adopt(ours).unwrap();
    service.terminate();
    let (ours, reason) = handed_back(&mut stack);
    assert_eq!(reason, Reason::AgentGone);
    assert_talks(&ours, &peer);
    assert!(stack.poll(|_, _| Ok(())).is_err());
    assert_talks(&stack.adopt(ours).unwrap_err().socket, &peer);
}

#[test]
fn a_freeze_that_is_cut_short_leaves_the_connection_as_it_was() {
    for option in [libc::TCP_REPAIR, libc::TCP_REPAIR_QUEUE] {
        let network = &Network::new();
        let _service = Service::dying_at(&network.server, option);
        let (mut stack, (ours, peer)) = (stack(&network.server), pair(network, network.server.ipv4().into()));
        assert_talks(&stack.adopt(ours).unwrap_err().socket, &peer);
    }
}

#[test]
fn a_thaw_that_is_cut_short_is_finished_by_the_standby() {
    // The smaller MTU leaves a lane too little room for a segment, so `adopt` itself thaws.
    for mtu in [1500, 70] {
        let network = &Network::new();
        network.server.ip(&format!("route add {} dev server0 mtu lock {mtu}", network.client.ipv4()));
        let _service = Service::dying_at(&network.server, libc::TCP_CORK);
        let (mut stack, (ours, peer)) = (stack(&network.server), pair(network, network.server.ipv4().into()));
        let adopted = stack.adopt(ours);
        assert_eq!(adopted.is_ok(), mtu == 1500);
        assert_talks(&adopted.map_or_else(|refused| refused.socket, |it| stack.hand_back(it).unwrap()), &peer);
    }
}

#[test]
fn a_connection_whose_packets_arrive_by_another_interface_is_handed_back() {
    let network = &Network::new();
    let Network { client, server } = network;
    let mut stack = stack(server);
    client.ip(&format!("link add client1 index 21 type veth peer server1 index 22 netns {}", server.namespace_path()));
    for (host, name, address) in [(client, "client1", "198.18.1.1"), (server, "server1", "198.18.1.2")] {
        for scope in ["all", name, host.interface()] {
            host.sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), "0");
        }
        host.ip(&format!("address add {address}/24 dev {name}"));
        host.ip(&format!("link set {name} up"));
    }
    client.ip(&format!("route add {} via 198.18.1.2 src {}", server.ipv4(), client.ipv4()));
    // A stream that only receives has no timer that would notice.
    for is_sending in [true, false] {
        let (ours, mut peer) = pair(network, server.ipv4().into());
        let (stream, mut word) = (stack.adopt(ours).unwrap(), [0; 5]);
        if is_sending {
            _ = stack.send(stream, b"early").unwrap()
        } else {
            peer.write_all(b"early").unwrap()
        }
        let (ours, reason) = handed_back(&mut stack);
        assert_eq!(reason, Reason::Asymmetric);
        if is_sending { &peer } else { &ours }.read_exact(&mut word).unwrap();
        assert_eq!(&word, b"early");
        assert_talks(&ours, &peer);
    }
}
