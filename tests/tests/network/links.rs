//! The shapes of link that flows are promoted on, and those that they are not.

use std::net::SocketAddr;

use sidelane_flow::Mode;
use sidelane_testbed::{Link, Network};
use sidelane_tests::{Echoes, Middle, PATIENCE, PORT, Pair, Rig, duplex};

use crate::serve;

#[test]
fn flows_by_a_gateway_are_bypassed() {
    let (rig, _router) = Rig::around(Middle::routing);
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
    assert_eq!(rig.server.attached().len(), 2);
}

#[test]
fn flows_on_every_queue_are_bypassed() {
    for (mode, queues) in [(Mode::Tc, 4), (Mode::Tc, 300), (Mode::Copy, 4), (Mode::Copy, 130)] {
        let (rig, _server) = serve(Rig::with(Link { queues, mtu: 1500 }).in_mode(mode));
        let mut pairs: Vec<Pair> = (0..12).map(|_| rig.bypassing(PORT)).collect();
        pairs.iter_mut().for_each(|pair| pair.await_bypass(&rig.server));
    }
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
fn another_xdp_program_keeps_its_place_and_what_it_passes_is_bypassed() {
    // Asking for native XDP must not replace it either.
    let rig = Rig::new().in_mode(Mode::Copy);
    rig.write("pass.c", "__attribute__((section(\"xdp\"))) int pass(void *packet) { return 2; }");
    rig.start(&rig.server, "clang -O2 -target bpf -c pass.c").wait().success();
    rig.start(&rig.server, "ip link set server0 xdpdrv object pass.o section xdp").wait().success();
    let theirs = rig.server.ip("link show server0");

    let (rig, _server) = serve(rig);
    rig.bypassing(PORT).tcp.finish();
    assert_eq!(rig.server.ip("link show server0"), theirs);
    let status = rig.start(&rig.server, "./sidelane status").wait().success().stdout;
    assert!(status.contains("server0 is in tc mode: another XDP program"), "{status}");
}

/// VLANs and bonds need modules that not every kernel has, so the guest's tests have those.
#[test]
fn flows_by_a_bridge_or_a_macvlan_are_bypassed() {
    let bridge = ["link add server0 type bridge", "link set lower master server0"];
    for steps in [&bridge[..], &["link add server0 link lower type macvlan"]] {
        let network = || {
            Network::wired_by(|client, server| {
                let peer = format!("name lower netns {} index 12", server.namespace_path());
                client.ip(&format!("link add name client0 index 11 type veth peer {peer}"));
                // Or the device below a macvlan answers for its address too, and may get its packets.
                server.sysctl("net.ipv4.conf.all.arp_ignore", "1");
                server.ip("link set lower up");
                steps.iter().for_each(|step| _ = server.ip(step));
            })
        };
        let (rig, _server) = serve(Rig::on(network));
        for ip in [rig.server.ipv4().into(), rig.server.ipv6().into()] {
            let pair = Pair::bypassing(&rig.client, &rig.server, SocketAddr::new(ip, PORT));
            duplex(&pair.tcp.stream, 60_000, |read| read < 5_000_000).unwrap();
            pair.tcp.finish();
        }
        assert_eq!(rig.server.attached(), ["server0"], "{steps:?}");
        let doctor = rig.start(&rig.server, "./sidelane doctor").wait().success().stdout;
        assert!(doctor.contains("interface server0") && doctor.contains("attached in tc mode"), "{doctor}");
    }
}
