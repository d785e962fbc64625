//! The shapes of link that flows are promoted on, and those that they are not.

use std::net::SocketAddr;

use sidelane_flow::Reason;
use sidelane_testbed::{Link, Network};
use sidelane_tests::{Echoes, Middle, PATIENCE, PORT, Pair, Rig, duplex};

use crate::serve;

#[test]
fn flows_by_a_gateway_are_bypassed() {
    let (rig, _router) = Middle::routing();
    let (rig, _server) = serve(rig);
    for ip in [rig.server.ipv4().into(), rig.server.ipv6().into()] {
        Pair::bypassing(&rig.client, &rig.server, SocketAddr::new(ip, PORT)).tcp.finish();
    }
}

#[test]
fn one_server_is_bypassed_on_several_interfaces() {
    let rig = Rig::new();
    crate::changes::add_second_link(&rig);
    let (rig, _server) = serve(rig);
    let addresses = [rig.server.address(PORT), SocketAddr::from(([198, 18, 1, 2], PORT))];
    let mut pairs = addresses.map(|address| Pair::new(&rig.client, address));
    for _ in 0..2 {
        pairs.iter_mut().for_each(|pair| pair.tcp.await_bypass(&rig.server));
    }
    // A wildcard socket's replies come from the address of the interface that they leave by.
    pairs[0].udp.await_bypass(&rig.server);
    pairs[1].udp.echo(500);
    pairs[0].udp.await_bypass(&rig.server);
    assert!(rig.server.has_xdp() && rig.server.ip("link show server1").contains("prog/xdp"));
}

#[test]
fn flows_on_every_queue_are_bypassed() {
    let (rig, _server) = serve(Rig::with(Link { queues: 4, mtu: 1500 }));
    let mut pairs: Vec<Pair> = (0..12).map(|_| rig.bypassing(PORT)).collect();
    pairs.iter_mut().for_each(|pair| pair.await_bypass(&rig.server));
}

#[test]
fn jumbo_frames_are_bypassed() {
    let rig = Rig::with(Link { queues: 1, mtu: 9000 });
    rig.client.ethtool("-K client0 tso off gso off");
    let (rig, _server) = serve(rig);
    let mut pair = rig.bypassing(PORT);
    let before = rig.server.counters().kernel_packets();
    assert!((0..200).all(|step| pair.udp.is_echoed(8972 - 35 * step, PATIENCE)));
    duplex(&pair.tcp.stream, 60_000, |read| read < 5_000_000).unwrap();
    let carried = rig.server.counters().kernel_packets() - before;
    assert!(carried < 20, "the kernel received {carried} packets");
}

#[test]
fn another_xdp_program_keeps_its_interface_until_it_leaves() {
    let rig = Rig::new();
    rig.write("pass.c", "__attribute__((section(\"xdp\"))) int pass(void *packet) { return 2; }");
    rig.start(&rig.server, "clang -O2 -target bpf -c pass.c").wait().success();
    rig.start(&rig.server, "ip link set server0 xdpgeneric object pass.o section xdp").wait().success();
    let theirs = rig.server.ip("link show server0");

    let (rig, server) = serve(rig);
    let mut pair = Pair::new(&rig.client, rig.server.address(PORT));
    pair.assert_in_kernel(&rig.server);
    assert_eq!(rig.server.ip("link show server0"), theirs);
    assert!(server.stderr().contains(Reason::OtherXdpProgram.cause()), "{}", server.stderr());

    rig.server.ip("link set server0 xdpgeneric off");
    pair.await_bypass(&rig.server);
}

/// VLANs and bonds come under the same rule, that the route must leave by a plain interface.
#[test]
fn flows_by_a_bridge_or_a_macvlan_stay_in_the_kernel() {
    let bridge = ["link add server0 type bridge", "link set lower master server0"];
    for steps in [&bridge[..], &["link add server0 link lower type macvlan"]] {
        let network = || {
            Network::wired_by(|client, server| {
                let peer = format!("name lower netns {} index 12", server.namespace_path());
                client.ip(&format!("link add name client0 index 11 type veth peer {peer}"));
                server.ip("link set lower up");
                steps.iter().for_each(|step| _ = server.ip(step));
            })
        };
        let (rig, _server) = serve(Rig::on(network));
        let mut pair = Pair::new(&rig.client, rig.server.address(PORT));
        pair.assert_in_kernel(&rig.server);
        assert!(!rig.server.ip("link show").contains("prog/xdp"), "{steps:?}");
        pair.tcp.finish();
    }
}
