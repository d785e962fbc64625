//! What attaching does to the host.

use std::net::{Ipv4Addr, SocketAddr};

use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_ring::Mode;
use sidelane_ring::shared::LATCHES;
use sidelane_testbed::{Link, Network};
use sidelane_xdp::{Health, Kind};

use crate::rig::{Rig, V4, V6, attach, read};

#[test]
fn other_traffic_goes_on() {
    let mut rig = Rig::new();
    let lane = rig.lane();
    for family in [V4, V6] {
        let _steered = rig.udp(family, &lane);
        rig.network.client.ip("neighbour flush all");
        rig.network.client.tool("busybox", &format!("ping -c 1 -W 10 {}", family(&rig.network.server)));
        let (ours, peer) = rig.sockets(family);
        peer.send(b"plain").unwrap();
        assert_eq!(read(&ours), b"plain");
    }
    assert!(!lane.watch.pending());
}

#[test]
fn an_interface_has_one_holder_and_is_left_clean() {
    let network = Network::new();
    let server = &network.server;
    for (kind, mode, other) in [(Kind::Veth, Mode::Generic, Kind::Nic), (Kind::Nic, Mode::Copy, Kind::Veth)] {
        let interface = attach(server, kind).unwrap();
        assert_eq!(interface.mode(), mode);
        assert!(server.has_xdp());
        for kind in [kind, other] {
            assert_eq!(attach(server, kind).err().unwrap().reason(), Reason::OtherXdpProgram);
        }
        drop(interface);
        assert!(!server.has_xdp());
        assert_eq!(server.run(|| tcx_egress_programs(server.interface())), 0);
    }
}

fn tcx_egress_programs(interface: &str) -> usize {
    use aya::programs::{SchedClassifier, TcAttachType};
    SchedClassifier::query_tcx(interface, TcAttachType::Egress).unwrap().1.len()
}

#[test]
fn a_driver_without_native_xdp_gets_generic() {
    let network = Network::new();
    network.server.ip("link add name plain index 77 type bridge");
    let interface = network.server.run(|| sidelane_xdp::Interface::attach(77, "plain", Kind::Nic)).unwrap();
    assert_eq!((interface.mode(), interface.queues()), (Mode::Generic, 1));
}

#[test]
fn too_many_queues_and_a_missing_interface_are_named() {
    let network = Network::with(Link { queues: 65, mtu: 1500 });
    assert!(attach(&network.server, Kind::Veth).err().unwrap().to_string().contains("65 queues"));
    let missing = network.server.run(|| sidelane_xdp::Interface::attach(999, "none", Kind::Nic));
    assert_eq!(missing.err().unwrap().reason(), Reason::NoInterface);
}

#[test]
fn an_interface_may_vanish_under_its_lanes() {
    let mut rig = Rig::new();
    let mut lane = rig.lane();
    rig.network.server.ip(&format!("link delete {}", rig.network.server.interface()));
    lane.push(&[0; 60]);
    lane.tx.kick();
    assert!(lane.tx.unsent() && lane.rx.receive().is_none());
    assert!(rig.network.server.run(|| rig.interface.open_lane()).is_err());
    assert_eq!(rig.interface.tend(), Health::Sound);
}

#[test]
fn full_maps_are_refused_with_a_reason() {
    let mut rig = Rig::new();
    let lane = rig.lane().grant.lane;
    let flow = |n: u32| {
        let end = SocketAddr::from((Ipv4Addr::from_bits(0xc612_0000 + n), 1));
        Flow::new(Protocol::Tcp, end, end)
    };
    for number in 0..LATCHES {
        let latch = rig.interface.new_latch(false).unwrap();
        rig.interface.steer(&flow(number), lane, latch).unwrap();
    }
    assert_eq!(rig.interface.new_latch(false).unwrap_err().reason(), Reason::TooManyFlows);
    assert_eq!(rig.interface.steer(&flow(LATCHES), lane, 0).unwrap_err().reason(), Reason::TooManyFlows);
    rig.interface.unsteer(&flow(7));
    rig.interface.free_latch(7);
    assert!(rig.interface.steer(&flow(LATCHES), lane, 7).is_err());
    assert!(rig.interface.steer(&flow(LATCHES), lane + 1, 0).is_err());
    assert_eq!(rig.interface.new_latch(false).unwrap(), 7);
    rig.interface.steer(&flow(LATCHES), lane, 7).unwrap();
}
