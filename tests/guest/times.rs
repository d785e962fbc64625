//! The XDP program that asks the driver for a frame's time. No NIC here has one, so each is only said to.

use std::net::UdpSocket;

use sidelane_flow::note::{self, Note};
use sidelane_flow::{Flow, Mode, Protocol, Timestamps};
use sidelane_testbed::{Network, eventually};
use sidelane_tests::{PATIENCE, PORT};
use sidelane_xdp::{Interface, Setup};

use crate::machine::{attribute, modes, rig};

#[test]
fn a_frame_of_any_size_comes_whole_and_with_its_note() {
    let rig = rig();
    let Network { client, server } = &*rig;
    let index = attribute(server, server.interface(), "ifindex") as u32;
    let mode = if modes()[0] == "zero-copy" { Mode::ZeroCopy } else { Mode::Copy };
    let mut interface = server.run(|| Interface::attach(index, Setup { tells_times: true, ..mode.into() })).unwrap();
    assert_eq!(interface.why_untimed(), None);
    let (grant, fds) = server.run(|| interface.open_lane()).unwrap();
    let mut rx = sidelane_ring::open(&grant, fds).unwrap().rx;
    let flow = Flow::new(Protocol::Udp, server.address(PORT), client.address(PORT));
    let (latch, stamps) = (interface.new_latch(false).unwrap(), Timestamps { hardware: true, ..Timestamps::default() });
    interface.steer_stamping(&flow, grant.lane, latch, stamps).unwrap();

    let peer = client.run(|| UdpSocket::bind(flow.remote())).unwrap();
    for len in [18, 86, 87, 700, 1400, 1472] {
        let payload = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(len));
        // The link may still be coming up.
        let has_come = || {
            let _ = peer.send_to(&payload, flow.local());
            let is_whole = |frame: &[u8]| frame[42..frame.len() - note::LEN] == payload;
            let note = std::iter::from_fn(|| rx.receive().map(|frame| frame.bytes.to_vec())).find(|it| is_whole(it));
            rx.recycle();
            note.is_some_and(|frame| Note::of(&frame).is_some_and(|note| note.interface == index))
        };
        assert!(eventually(PATIENCE, has_come), "no frame of {len} bytes came in {mode} mode");
    }
}
