//! Routes, links, neighbours and firewalls.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_agent::Config;
use sidelane_control::{Notice, Reply, Request};
use sidelane_flow::{Ending, Reason};
use sidelane_ring::Control;
use sidelane_ring::shared::Shared;
use sidelane_testbed::{Network, Process, eventually};

use crate::connection::InLane;
use crate::faults::assert_reset;
use crate::rig::*;
use crate::udp::{catch, rearm};

/// Drops whatever conntrack does not know or expect, but for new flows from the client and neighbour discovery.
const STATEFUL: &str = "table inet wall {
    chain in { type filter hook input priority 0; policy drop; ct state established,related accept;
        meta l4proto ipv6-icmp accept; ct state new tcp flags syn accept; ct state new meta l4proto udp accept; }
    chain out { type filter hook output priority 0; policy drop; ct state established,related accept;
        meta l4proto ipv6-icmp accept; ct state new meta l4proto udp accept; }
}";

fn behind(script: &str) -> Rig {
    let network = Network::new();
    network.server.nft(script);
    network.server.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0");
    Rig::with(network, Config::default())
}

#[test]
fn a_change_recalls_only_the_flows_that_it_affects_and_they_live_on() {
    let rig = Rig::new();
    let (mut client, server) = (rig.client(), &rig.network.server);
    let (v4, v6) = (rig.tcp(V4), rig.tcp(V6));
    let changes = [
        (&v4, "route add 198.18.0.1 dev server0 mtu 1000", "route delete 198.18.0.1"),
        (&v4, "rule add to 198.18.0.1 ipproto tcp prohibit", "rule delete to 198.18.0.1"),
        (&v4, "neighbour replace 198.18.0.1 dev server0 lladdr 2:0:0:0:0:9", "neighbour flush dev server0 nud all"),
        (&v4, "address delete 198.18.0.2/24 dev server0", "address add 198.18.0.2/24 dev server0"),
        (&v6, "route add unreachable fd00:18::1", "route delete fd00:18::1"),
        (&v6, "address delete fd00:18::2/64 dev server0 ", "address add fd00:18::2/64 dev server0 nodad"),
    ];
    for (affected, change, undo) in changes {
        let other = if std::ptr::eq(affected, &v4) { &v6 } else { &v4 };
        let [frozen, bystander] = [affected, other].map(|(ours, _)| client.freeze(ours).unwrap());
        server.ip("route replace 192.0.2.0/24 dev server0");
        client.assert_no_notice(20);
        server.ip(change);
        assert_eq!(client.recalled(Reason::PathChanged), [frozen.flow], "{change}");
        client.assert_no_notice(20);
        client.thaw(frozen);
        client.thaw(bystander);
        server.ip(undo);
        [&v4, &v6].into_iter().for_each(|(ours, peer)| assert_talks(ours, peer));
    }
}

#[test]
fn a_connection_outlives_a_flap_and_a_new_mtu_and_is_promoted_again() {
    let rig = Rig::new();
    let (mut client, server) = (rig.client(), &rig.network.server);
    server.sysctl("net.ipv6.conf.server0.keep_addr_on_down", "1");
    for (family, change, mtu) in [(V4, "down", 1500), (V6, "down", 1500), (V4, "mtu 1400", 1400)] {
        let (ours, peer) = rig.tcp(family);
        let frozen = client.freeze(&ours).unwrap();
        server.ip(&format!("link set server0 {change}"));
        assert_eq!(client.recalled(Reason::PathChanged), [frozen.flow]);
        client.thaw(frozen);
        server.ip("link set server0 up");
        assert_talks(&ours, &peer);

        let frozen = client.freeze(&ours).unwrap();
        assert_eq!(frozen.path.mtu, mtu);
        let mut lane = InLane::adopt(&mut client, frozen);
        lane.converse(&peer, 10);
        let frozen = lane.export();
        client.thaw(frozen);
    }
}

#[test]
fn an_interface_that_goes_is_given_up_even_by_a_client_that_is_slow() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    (&peer).write_all(b"unread").unwrap();
    let frozen = client.freeze(&ours).unwrap();
    rig.network.server.ip("link delete server0");
    let interface = frozen.path.interface;
    let is_detach = |notice| matches!(notice, Notice::Detach { interface: gone } if gone == interface);
    // The link goes down before it goes, which may be reported first.
    assert!(is_detach(client.notice()) || is_detach(client.notice()));
    client.assert_no_notice(1000);
    client.thaw(frozen);
    client.close_lanes();
    assert_eq!(read(&ours, 6), b"unread");
    assert_eq!(client.open_lane(interface).unwrap_err().reason, Reason::NoInterface);
}

#[test]
fn a_bridge_is_attached_and_its_port_is_not() {
    let rig = Rig::new();
    let (mut client, server) = (rig.client(), &rig.network.server);
    server.ip("link add name bridge0 up type bridge");
    server.ip("link set server0 master bridge0");
    server.ip("address flush dev server0");
    server.ip("address add 198.18.0.2/24 dev bridge0");
    let (ours, _peer) = rig.tcp(V4);
    client.freeze(&ours).unwrap();
    assert_eq!(server.attached(), ["bridge0"]);
    assert_eq!(Client::greet(rig.dial().into(), &["server0"]).unwrap().obstacle.unwrap().reason, Reason::NotEthernet);
}

#[test]
fn the_neighbour_of_a_bypassed_flow_is_confirmed_and_its_silence_noticed() {
    let rig = Rig::new();
    let (mut client, server, (ours, _peer)) = (rig.client(), &rig.network.server, rig.tcp(V4));
    server.sysctl("net.ipv4.neigh.server0.delay_first_probe_time", "0");
    server.sysctl("net.ipv4.neigh.server0.retrans_time_ms", "20");
    let flow = client.freeze(&ours).unwrap().flow;
    let age = || server.ip("neighbour change 198.18.0.1 dev server0 nud stale");
    age();
    assert!(eventually(PATIENCE, || server.ip("neighbour show 198.18.0.1").contains("REACHABLE")));
    client.assert_no_notice(20);

    rig.network.client.ip("address flush dev client0");
    age();
    assert_eq!(client.recalled(Reason::PathChanged), [flow]);
}

#[test]
fn a_change_to_the_firewall_recalls_only_the_flows_that_it_touches() {
    let rig = behind(STATEFUL);
    let (mut client, server, (tcp, _peer), (udp, peer)) = (rig.client(), &rig.network.server, rig.tcp(V4), rig.udp(V6));
    let remote = peer.local_addr().unwrap();
    let flows = [client.freeze(&tcp).unwrap().flow, client.steer(&udp, remote, true, None).unwrap().flow];
    let many: Vec<_> = (0..5000).map(|number| format!("10.0.{}.{}", number / 256, number % 256)).collect();
    server.nft("add set inet wall banned { type ipv4_addr; }; insert rule inet wall in ip saddr @banned drop");
    server.nft(&format!("add element inet wall banned {{ {} }}", many.join(",")));
    client.assert_no_notice(150);
    server.nft("add element inet wall banned { 198.18.0.1 }");
    assert_eq!(client.recalled(Reason::Policy), flows[..1]);
    server.nft("insert rule inet wall out meta l4proto udp reject");
    assert_eq!(client.recalled(Reason::Policy), flows[1..]);
    let refusal = client.steer(&udp, remote, false, None).unwrap_err();
    assert!(refusal.detail.ends_with("of chain out in nftables table inet wall would drop its packets"), "{refusal}");
    server.nft("flush ruleset");
    client.assert_no_notice(150);
}

#[test]
fn a_flow_that_is_older_than_a_stateful_firewall_waits_in_the_kernel_until_conntrack_knows_it() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    let frozen = client.freeze(&ours).unwrap();
    rig.network.server.nft(&STATEFUL.replace("udp accept", "{ tcp, udp } accept"));
    assert_eq!(client.recalled(Reason::Policy), [frozen.flow]);
    client.thaw(frozen);
    assert_talks(&ours, &peer);
    client.freeze(&ours).unwrap();
}

#[test]
fn a_table_that_ends_with_its_process_stops_counting() {
    let rig = Rig::new();
    let (mut client, server, (ours, _peer)) = (rig.client(), &rig.network.server, rig.tcp(V4));
    let mut nft = Process::spawn(server.command("nft").arg("--interactive").stdin(Stdio::piped()), PATIENCE);
    let mut input = nft.take_stdin();
    writeln!(input, "table ip t {{ flags owner; chain c {{ type filter hook input priority 0; policy drop; }}; }}")
        .unwrap();
    assert!(eventually(PATIENCE, || server.nft("list ruleset").contains("policy drop")));
    assert_eq!(client.refusal(&ours), Reason::Policy);
    drop((input, nft));
    assert!(eventually(PATIENCE, || client.freeze(&ours).is_ok()));
}

#[test]
fn a_stateful_firewall_passes_a_flow_after_hand_back_and_the_reset_after_a_death() {
    let rig = behind(STATEFUL);
    for family in [V4, V6] {
        let (mut client, (ours, peer), (doomed, doomed_peer)) = (rig.client(), rig.tcp(family), rig.tcp(family));
        let frozen = client.freeze(&ours).unwrap();
        let mut lane = InLane::adopt(&mut client, frozen);
        lane.converse(&peer, 2000);
        let frozen = lane.export();
        client.thaw(frozen);
        assert_talks(&ours, &peer);

        let frozen = client.freeze(&doomed).unwrap();
        InLane::adopt(&mut client, frozen).converse(&doomed_peer, 2000);
        drop(client);
        assert_reset(&doomed_peer);
    }
}

#[test]
fn conntrack_entries_do_not_expire_under_a_bypassed_flow() {
    let rig = behind(STATEFUL);
    rig.network.server.sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", "3");
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    let frozen = client.freeze(&ours).unwrap();
    client.assert_no_notice(4000);
    client.thaw(frozen);
    assert_talks(&ours, &peer);
}

#[test]
fn nated_flows_stay_in_the_kernel() {
    let rig = behind(
        "table inet nat {
            chain pre { type nat hook prerouting priority -100; tcp dport 81 redirect to :80; }
            chain post { type nat hook postrouting priority 100; udp dport 9 masquerade to :4000; }
        }",
    );
    let (mut client, server) = (rig.client(), &rig.network.server);
    let listener = server.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).unwrap());
    let (redirected, direct) = (rig.connect(&listener, server.address(81)), rig.connect(&listener, server.address(80)));
    assert_eq!(client.refusal(&redirected.0), Reason::Nat);
    assert_talks(&redirected.0, &redirected.1);
    client.freeze(&direct.0).unwrap();

    let (udp, remote) = (rig.udp(V4).0, rig.network.client.address(9));
    udp.send_to(b"masked", remote).unwrap();
    assert_eq!(client.steer(&udp, remote, true, None).unwrap_err().reason, Reason::Nat);
}

#[test]
fn an_ipsec_policy_recalls_and_refuses_the_flows_that_it_selects() {
    let rig = Rig::new();
    let (mut client, (covered, _peer), (other, _other_peer)) = (rig.client(), rig.tcp(V4), rig.tcp(V6));
    let [frozen, _] = [&covered, &other].map(|socket| client.freeze(socket).unwrap());
    rig.network.server.ip("xfrm policy add dst 198.18.0.0/24 dir out action allow");
    assert_eq!(client.recalled(Reason::Ipsec), [frozen.flow]);
    client.thaw(frozen);
    assert_eq!(client.refusal(&covered), Reason::Ipsec);
}

/// Has the server's traffic to itself, 127.0.0.1 included, leave by the link and be routed back by the client.
fn hairpin(Network { client, server }: &Network) {
    let settings = [("route_localnet", "1"), ("accept_local", "1"), ("rp_filter", "0"), ("send_redirects", "0")];
    for (host, (setting, value)) in [client, server].into_iter().flat_map(|host| settings.map(|pair| (host, pair))) {
        host.sysctl(&format!("net.ipv4.conf.all.{setting}"), value);
        host.sysctl(&format!("net.ipv4.conf.{}.{setting}", host.interface()), value);
    }
    client.ip("address flush dev lo");
    client.sysctl("net.ipv4.ip_forward", "1");
    client.ip("route add 127.0.0.0/8 via 198.18.0.2");
    server.tool("busybox", "ping -c 1 198.18.0.1");
    server.ip("route add 127.0.0.0/8 via 198.18.0.1 src 127.0.0.1 table 10");
    server.ip("rule add pref 10 iif lo lookup 10");
    server.ip("rule add pref 20 lookup local");
    server.ip("rule delete pref 0");
}

#[test]
fn policy_routing_decides_and_reinjection_stays_local_all_the_same() {
    let rig = Rig::new();
    hairpin(&rig.network);
    let (mut client, mut second, server) = (rig.client(), rig.client(), &rig.network.server);
    let listener = server.run(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 80)).unwrap());
    let peer = patient(server.run(|| TcpStream::connect_timeout(&listener.local_addr().unwrap(), PATIENCE).unwrap()));
    let ours = patient(listener.accept().unwrap().0);
    let frozen = client.freeze(&ours).unwrap();
    let mut lane = InLane::adopt(&mut client, frozen);
    lane.converse(&peer, 10);
    let far_end = second.freeze(&peer).unwrap();
    second.thaw(far_end);
    drop(peer);
    lane.drive_until(|lane| lane.connection.ending() == Ending::Closed);
    let frozen = lane.export();
    client.thaw(frozen);
    assert_eq!(ours.peek(&mut [0]).unwrap(), 0);
    assert!(server.tool("ss", "-Htn sport = :80").contains("CLOSE-WAIT"), "the FIN must have been replayed");

    let [ours, peer] = [(); 2].map(|()| server.run(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap()));
    peer.connect(ours.local_addr().unwrap()).unwrap();
    ours.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let latch = client.steer(&ours, peer.local_addr().unwrap(), true, None).unwrap().latch;
    rearm(&client, latch);
    client.caught();
    let caught = catch(&mut client, &peer, b"round the bend");
    client.order(&Request::Reinject(caught));
    assert_eq!(datagram(&ours), b"round the bend");
}

#[test]
fn wake_up_sockets_rest_while_a_chain_is_at_the_ingress_hook() {
    let rig = Rig::new();
    let (mut client, server) = (rig.client(), &rig.network.server);
    let interface = client.freeze(rig.tcp(V4).0).unwrap().path.interface;
    client.requests.send(&Request::OpenLane { interface }, &[]).unwrap();
    let (_, fds) = client.requests.wait::<Reply>(PATIENCE).unwrap();
    let ring = Shared::<Control>::map(fds[2].as_fd(), 0, "the ring").unwrap();
    let is_in_use = || ring.wakeups.limit.load(SeqCst) as i32 > 0;
    for family in ["netdev", "inet"] {
        assert!(eventually(PATIENCE, is_in_use));
        server
            .nft(&format!("table {family} t {{ chain c {{ type filter hook ingress device server0 priority 0; }}; }}"));
        assert!(eventually(PATIENCE, || !is_in_use()));
        server.nft(&format!("delete table {family} t"));
    }
}
