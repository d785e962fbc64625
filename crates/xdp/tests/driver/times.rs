//! The notes of a flow that asks for the NIC's times. A veth tells XDP its times, but has taken none.

use rustix::time::{DynamicClockId, clock_gettime_dynamic};
use sidelane_flow::note::{self, Note};
use sidelane_flow::{Mode, Stamp, Timestamps};
use sidelane_testbed::Network;
use sidelane_xdp::{Interface, Setup};

use crate::rig::{Rig, V4, V6, index_of, transport};

fn now() -> u64 {
    std::time::Duration::try_from(clock_gettime_dynamic(DynamicClockId::Tai).unwrap()).unwrap().as_nanos() as u64
}

#[test]
fn a_noted_flow_comes_by_af_xdp_if_the_driver_tells_its_times_and_else_by_an_skb() {
    for (tells_times, family) in [(true, V4), (true, V6), (false, V4)] {
        let network = Network::new();
        let (index, setup) = (index_of(&network.server), Setup { tells_times, ..Mode::Copy.into() });
        let mut rig = Rig { interface: network.server.run(|| Interface::attach(index, setup)).unwrap(), network };
        assert_eq!(rig.interface.why_untimed(), None);
        let mut lane = rig.lane();
        let udp = rig.udp(family, &lane);
        let plain = udp.deliver(&mut lane, b"plain");
        let stamps = Timestamps { software: true, hardware: true, ..Timestamps::default() };
        rig.interface.steer_stamping(&udp.flow, lane.grant.lane, udp.latch, stamps).unwrap();

        let redirected = rig.network.server.redirected();
        let longest = 1514 - (plain.len() - b"plain".len());
        for len in 0..=longest {
            let (payload, sent_at) = (Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(len)), now());
            udp.peer.send(&payload).unwrap();
            let frame = lane.next();
            let note = Note::of(&frame).expect("it has a note");
            assert!((sent_at..now()).contains(&note.time));
            assert_eq!((note.hardware_time, note.interface), (None, index));
            assert_eq!(frame[1..14], plain[1..14]);
            assert_eq!(transport(&frame[..frame.len() - note::LEN]).1[8..], payload);
        }
        let by_af_xdp = rig.network.server.redirected() - redirected;
        assert_eq!((by_af_xdp, lane.count(udp.latch)), (if tells_times { longest as u64 + 1 } else { 0 }, 0));

        if !tells_times {
            rig.network.server.offer_stamped(&plain, index, 1_000_000_007);
            assert_eq!(Note::of(&lane.next()).unwrap().hardware_time, Stamp::new(1, 7));
        }
    }
}
