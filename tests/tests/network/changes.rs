//! Routes, neighbours, addresses and links that change under live flows.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use sidelane_flow::Reason;
use sidelane_testbed::{Host, eventually};
use sidelane_tests::{Echoes, Middle, PATIENCE, PORT, Pair, Rig, duplex};

use crate::serve;

/// Joins the hosts once more, by `client1` and `server1` in 198.18.1.0/24.
pub fn add_second_link(rig: &Rig) {
    let peer = format!("name server1 netns {} index 22", rig.server.namespace_path());
    rig.client.ip(&format!("link add name client1 index 21 type veth peer {peer}"));
    for (host, name, address) in [(&rig.client, "client1", "198.18.1.1"), (&rig.server, "server1", "198.18.1.2")] {
        host.sysctl("net.ipv4.conf.all.rp_filter", "0");
        host.sysctl(&format!("net.ipv4.conf.{name}.rp_filter"), "0");
        host.ip(&format!("address add {address}/24 dev {name}"));
        host.ip(&format!("link set {name} up"));
    }
    assert!(eventually(PATIENCE, || rig.server.ip("link show server1").contains("state UP")));
}

fn route_by_second_link(rig: &Rig) {
    rig.server.ip(&format!("route add {} via 198.18.1.1 src {}", rig.client.ipv4(), rig.server.ipv4()));
    rig.client.ip(&format!("route add {} via 198.18.1.2 src {}", rig.server.ipv4(), rig.client.ipv4()));
}

/// Makes `change` while the connection is busy both ways. Then both flows must work.
#[track_caller]
fn under_traffic(pair: &mut Pair, change: impl FnOnce() + Send) {
    thread::scope(|scope| {
        let (mut change, mut changing, mut settled_at) = (Some(change), None, None);
        let more = |read| {
            changing = changing.take().or(change.take_if(|_| read > 50_000).map(|change| scope.spawn(change)));
            let is_done = changing.as_ref().is_some_and(|changing| changing.is_finished());
            !is_done || read < *settled_at.get_or_insert(read) + 200_000
        };
        duplex(&pair.tcp.stream, 40_000, more).unwrap();
    });
    pair.udp.recover();
}

fn frames_sent(host: &Host, interface: &str) -> u64 {
    host.run(|| sidelane_testbed::Counters::read(interface)).unwrap().frames_sent()
}

#[test]
fn flows_follow_a_new_route_to_another_interface() {
    let (rig, _server) = serve(Rig::new());
    add_second_link(&rig);
    let mut pair = rig.bypassing(PORT);
    under_traffic(&mut pair, || route_by_second_link(&rig));
    pair.await_bypass(&rig.server);
    let before = frames_sent(&rig.server, "server1");
    pair.echo(100);
    assert!(frames_sent(&rig.server, "server1") >= before + 200, "replies still leave by the old route");
}

#[test]
fn a_connection_whose_packets_arrive_by_another_interface_keeps_moving() {
    let (rig, _server) = serve(Rig::new());
    add_second_link(&rig);
    let mut pair = rig.bypassing(PORT);
    rig.client.ip(&format!("route add {} via 198.18.1.2 src {}", rig.server.ipv4(), rig.client.ipv4()));
    rig.server.sysctl("net.ipv4.conf.server0.rp_filter", "0");
    rig.client.sysctl("net.ipv4.conf.client0.rp_filter", "0");
    // The server is silent until it hears something, so no timer of its own helps it.
    let is_given_up = || {
        pair.echo(50);
        rig.start(&rig.server, "./sidelane status").wait().stdout.contains(Reason::AlwaysAsymmetric.cause())
    };
    assert!(eventually(2 * PATIENCE, is_given_up));
    pair.tcp.assert_in_kernel(&rig.server);
}

#[test]
fn flows_follow_a_new_ethernet_address_at_either_end() {
    let (rig, _server) = serve(Rig::new());
    let mut pair = rig.bypassing(PORT);
    for (host, address) in [(&rig.client, "02:00:00:00:00:0a"), (&rig.server, "02:00:00:00:00:0b")] {
        host.sysctl(&format!("net.ipv4.conf.{}.arp_notify", host.interface()), "1");
        under_traffic(&mut pair, || _ = host.ip(&format!("link set {} address {address}", host.interface())));
        pair.await_bypass(&rig.server);
    }
    under_traffic(&mut pair, || _ = rig.server.ip("neighbour flush all"));
    pair.await_bypass(&rig.server);
}

#[test]
fn an_address_that_is_removed_falls_silent_until_it_returns() {
    let (rig, _server) = serve(Rig::new());
    let mut pair = rig.bypassing(PORT);
    let address = format!("{}/24 dev server0", rig.server.ipv4());
    rig.server.ip(&format!("address delete {address}"));
    assert!(eventually(PATIENCE, || !pair.udp.is_echoed(10, Duration::from_millis(200))));
    under_traffic_after(&mut pair, || _ = rig.server.ip(&format!("address add {address}")));
    pair.await_bypass(&rig.server);

    under_traffic(&mut pair, || {
        rig.server.ip(&format!("address delete {address}"));
        rig.server.ip(&format!("address add {address}"));
    });
    pair.await_bypass(&rig.server);
}

/// Has bytes wait on a path that is broken, until `mend` has run.
#[track_caller]
fn under_traffic_after(pair: &mut Pair, mend: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(mend);
        duplex(&pair.tcp.stream, 40_000, |read| read < 200_000).unwrap();
    });
    pair.udp.recover();
}

#[test]
fn flows_follow_the_mtu_down_and_up() {
    let (rig, _server) = serve(Rig::new());
    let mut pair = rig.bypassing(PORT);
    for mtu in [1280, 4000] {
        let set = |host: &Host| _ = host.ip(&format!("link set {} mtu {mtu}", host.interface()));
        under_traffic(&mut pair, || [&rig.server, &rig.client].into_iter().for_each(set));
        assert!(pair.udp.is_echoed(1400, PATIENCE));
        pair.await_bypass(&rig.server);
        duplex(&pair.tcp.stream, 40_000, |read| read < 200_000).unwrap();
    }
}

#[test]
fn flows_outlive_a_shrinking_path_mtu() {
    let (rig, Middle(router)) = Rig::around(Middle::routing);
    let (rig, _server) = serve(rig);
    let ips = [rig.server.ipv4().into(), rig.server.ipv6().into()];
    for (ip, peer) in ips.into_iter().zip([rig.client.ipv4().to_string(), rig.client.ipv6().to_string()]) {
        let mut pair = Pair::bypassing(&rig.client, &rig.server, SocketAddr::new(ip, PORT));
        // Only the way back narrows, so that only the server has anything to learn.
        under_traffic(&mut pair, || {
            router.ip(&format!("route delete {peer} dev near"));
            router.ip(&format!("route add {peer} dev near mtu lock 1300"));
        });
        assert!(rig.server.ip(&format!("route get {peer}")).contains("mtu 1300"));
        assert!(eventually(PATIENCE, || pair.udp.is_echoed(1400, Duration::from_millis(500))));
        pair.await_bypass(&rig.server);
        let errors = || ["IcmpInMsgs", "Icmp6InPktTooBigs"].map(|name| rig.server.counters().get(name));
        let before = errors();
        duplex(&pair.tcp.stream, 40_000, |read| read < 200_000).unwrap();
        assert_eq!(errors(), before, "the lane has forgotten the path's MTU");
    }
}

#[test]
fn flows_outlive_a_link_that_flaps() {
    let (rig, _server) = serve(Rig::new());
    let mut pair = rig.bypassing(PORT);
    for host in [&rig.server, &rig.client] {
        under_traffic(&mut pair, || {
            host.ip(&format!("link set {} down", host.interface()));
            thread::sleep(Duration::from_millis(50));
            host.ip(&format!("link set {} up", host.interface()));
        });
        pair.await_bypass(&rig.server);
    }
}

#[test]
fn flows_outlive_a_link_that_disappears() {
    let (rig, _server) = serve(Rig::new());
    add_second_link(&rig);
    route_by_second_link(&rig);
    let mut pair = rig.bypassing(PORT);
    assert!(!rig.server.is_attached());
    under_traffic(&mut pair, || _ = rig.server.ip("link delete server1"));
    pair.await_bypass(&rig.server);
    assert!(rig.server.is_attached());
    pair.tcp.echo(10);
    pair.tcp.finish();
}
