//! Steering datagrams, and giving them back.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use sidelane_control::{Packet, Request};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_stack::udp_packet;
use sidelane_testbed::eventually;

use crate::rig::*;

/// Opens a latch, and returns what it held.
pub fn rearm(client: &Client, latch: u32) -> u32 {
    client.lanes[0].1.watch.latch(latch).unwrap().swap(0, SeqCst)
}

#[track_caller]
pub fn catch(client: &mut Client, peer: &UdpSocket, payload: &[u8]) -> Vec<Packet> {
    peer.send(payload).unwrap();
    assert!(eventually(PATIENCE, || client.lanes[0].1.watch.pending()), "the datagram was not steered");
    let caught = client.caught();
    assert!(caught.len() == 1 && caught[0].ends_with(payload));
    caught
}

#[track_caller]
fn assert_in_kernel(ours: &UdpSocket, peer: &UdpSocket) {
    peer.send(b"plain").unwrap();
    assert_eq!(datagram(ours), b"plain");
}

#[test]
fn a_flow_is_steered_in_steps_and_its_unread_datagrams_go_back() {
    let rig = Rig::new();
    let mut client = rig.client();
    for family in [V4, V6] {
        let (ours, peer) = rig.udp(family);
        let remote = peer.local_addr().unwrap();
        let outbound = client.steer(&ours, remote, false, None).unwrap();
        assert_eq!((outbound.inbound, rearm(&client, outbound.latch)), (false, 1));
        assert_in_kernel(&ours, &peer);

        let both = client.steer(&ours, remote, true, Some(outbound.latch)).unwrap();
        assert_eq!((both.flow, both.latch, both.inbound), (outbound.flow, outbound.latch, true));
        let unread = [catch(&mut client, &peer, b"first"), catch(&mut client, &peer, b"second")].concat();
        let late = catch(&mut client, &peer, b"late");
        client.order(&Request::Unsteer(vec![both.flow]));
        peer.send(b"third").unwrap();
        let unread = unread.into_iter().map(|packet| (client.lanes[0].0.interface, None, packet)).collect();
        client.ask(&Request::Prepend(unread), &[ours.as_fd()]).unwrap();
        client.order(&Request::Reinject(late));
        assert_eq!(ours.peek_from(&mut [0]).unwrap().1, remote);
        assert_eq!([(); 4].map(|()| datagram(&ours)), [&b"first"[..], b"second", b"third", b"late"]);
        assert_in_kernel(&ours, &peer);
    }
    client.close_lanes();
}

#[test]
fn the_peers_of_a_wildcard_socket_share_a_latch_until_the_last_goes() {
    let rig = Rig::new();
    let (mut client, server) = (rig.client(), &rig.network.server);
    let ours = server.run(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 53)).unwrap());
    let peers = [V4, V6].map(|family| {
        let peer = rig.udp(family).1;
        peer.connect((family(server), 53)).unwrap();
        peer
    });
    let [a, b] = peers.each_ref().map(|peer| peer.local_addr().unwrap());
    let first = client.steer(&ours, a, true, None).unwrap();
    let second = client.steer(&ours, b, true, Some(first.latch)).unwrap();
    assert_eq!([first.flow.local(), second.flow.local()], [server.address(53), (server.ipv6(), 53).into()]);

    assert_in_kernel(&ours, &peers[1]);
    assert_eq!(rearm(&client, first.latch), 2, "it starts closed, and counts what it passes");
    client.order(&Request::Unsteer(vec![first.flow]));
    assert_in_kernel(&ours, &peers[0]);
    catch(&mut client, &peers[1], b"still steered");

    let other = rig.udp(V4).0;
    assert!(client.steer(&other, a, true, Some(first.latch)).is_err(), "the latch is another socket's");
    assert_eq!(rig.client().steer(&ours, b, true, None).unwrap_err().reason, Reason::InUse);
    client.order(&Request::Unsteer(vec![second.flow]));
    assert!(client.steer(&ours, a, true, Some(first.latch)).is_err(), "the latch has gone");
}

#[test]
fn only_what_the_kernel_would_deliver_and_send_plainly_is_steered() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (rig.client(), rig.udp(V4));
    let mut refusal = |remote: &str| client.steer(&ours, remote.parse().unwrap(), true, None).unwrap_err().reason;
    assert_eq!(refusal("198.18.0.255:9"), Reason::NotUnicast);
    assert_eq!(refusal("239.1.1.1:9"), Reason::NotUnicast);
    assert_eq!(refusal("198.18.0.2:9"), Reason::Loopback);
    assert_eq!(refusal("198.18.0.9:9"), Reason::NoNeighbour);
    assert_eq!(refusal("198.19.0.1:9"), Reason::NoRoute);
    assert_eq!(refusal("[fd00:18::1]:9"), Reason::NoRoute);

    ours.connect(rig.network.client.address(9)).unwrap();
    assert!(!client.steer(&ours, peer.local_addr().unwrap(), true, None).unwrap().inbound);
}

#[test]
fn a_client_reinjects_only_for_its_own_flows() {
    let rig = Rig::new();
    let (mut owner, mut other, (ours, peer)) = (rig.client(), rig.client(), rig.udp(V4));
    let flow = owner.steer(&ours, peer.local_addr().unwrap(), true, None).unwrap().flow;
    let stranger = Flow::new(Protocol::Udp, flow.local(), SocketAddr::from((Ipv4Addr::new(198, 18, 0, 7), 7)));
    let forged = || vec![udp_packet(flow, 0, b"forged").into()];
    other.order(&Request::Reinject(forged()));
    other.ask(&Request::Prepend(vec![(1, None, forged().remove(0))]), &[rig.udp(V4).0.as_fd()]).unwrap();
    owner
        .order(&Request::Reinject(vec![udp_packet(stranger, 0, b"forged").into(), udp_packet(flow, 0, b"own").into()]));
    assert_eq!(datagram(&ours), b"own");
}

#[test]
fn a_caught_icmp_error_reaches_the_socket() {
    let rig = Rig::new();
    let mut client = rig.client();
    for family in [V4, V6] {
        let (ours, peer) = rig.udp(family);
        ours.connect(peer.local_addr().unwrap()).unwrap();
        client.steer(&ours, peer.local_addr().unwrap(), true, None).unwrap();
        drop(peer);
        let provokes = || ours.send(b"anyone?").is_ok() && client.lanes[0].1.watch.pending();
        assert!(eventually(PATIENCE, provokes));
        let caught = client.caught();
        client.order(&Request::Reinject(caught));
        assert_eq!(ours.recv(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    }
}
