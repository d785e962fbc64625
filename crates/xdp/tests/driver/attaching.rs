//! What attaching does to the host.

use std::net::{Ipv4Addr, SocketAddr};

use sidelane_flow::{Flow, Mode, Protocol, Reason};
use sidelane_ring::shared::LATCHES;
use sidelane_testbed::{Link, Network, eventually};
use sidelane_xdp::{Health, Interface};

use crate::rig::{MODES, PATIENCE, Rig, V4, V6, attach, in_each_mode, read};

#[test]
fn other_traffic_goes_on() {
    in_each_mode(|mut rig| {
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
    });
}

#[test]
fn an_interface_has_one_holder_and_is_left_clean() {
    let network = Network::new();
    let server = &network.server;
    for mode in MODES {
        let interface = attach(server, mode).unwrap();
        assert_eq!((server.is_attached(), server.has_xdp()), (true, mode == Mode::Copy));
        for other in MODES {
            assert_eq!(attach(server, other).err().unwrap().reason(), Reason::OtherXdpProgram);
            assert_eq!(server.has_xdp(), mode == Mode::Copy);
        }
        drop(interface);
        // A child that another test is starting may hold a copy of the link.
        assert!(eventually(PATIENCE, || !server.is_attached()));
    }
}

#[test]
fn a_mode_that_the_driver_refuses_leaves_nothing() {
    let network = Network::new();
    let server = &network.server;
    server.ip("link add name plain index 77 type bridge");
    assert_eq!(attach(server, Mode::ZeroCopy).err().unwrap().reason(), Reason::DriverRefused);
    assert_eq!(server.run(|| Interface::attach(77, Mode::Copy.into())).err().unwrap().reason(), Reason::DriverRefused);
    assert_eq!(server.attached(), [""; 0]);
    assert_eq!(server.run(|| Interface::attach(77, Mode::Tc.into())).unwrap().queues(), 1);
}

#[test]
fn what_native_xdp_cannot_take_and_a_missing_interface_are_named() {
    for (queues, mtu, words) in [(257, 1500, "257 queues"), (1, 3047, "MTU of 3047")] {
        let network = Network::with(Link { queues, mtu });
        assert!(attach(&network.server, Mode::Copy).err().unwrap().to_string().contains(words));
        assert!(attach(&network.server, Mode::Tc).is_ok());
        let missing = network.server.run(|| Interface::attach(999, Mode::Tc.into()));
        assert_eq!(missing.err().unwrap().reason(), Reason::NoInterface);
    }
}

#[test]
fn an_interface_may_vanish_under_its_lanes() {
    in_each_mode(|mut rig| {
        let mut lane = rig.lane();
        rig.network.server.ip(&format!("link delete {}", rig.network.server.interface()));
        lane.push(&[0; 60]);
        lane.tx.kick();
        assert!(lane.tx.unsent() && lane.rx.receive().is_none());
        assert!(rig.network.server.run(|| rig.interface.open_lane()).is_err());
        assert_eq!(rig.interface.tend(), Health::Sound);
    });
}

#[test]
fn full_maps_are_refused_with_a_reason() {
    let mut rig = Rig::new(Mode::Tc);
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
