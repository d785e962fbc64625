//! Datagrams: each reaches the lane or the kernel's socket, and the latch says which.

use std::io::ErrorKind;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidelane_testbed::{Link, eventually};
use sidelane_xdp::Kind;

use crate::rig::{PATIENCE, Rig, V4, V6, add_ip_options, answer, read, set_option, transport};

#[test]
fn frames_go_both_ways_and_the_kernel_sees_none() {
    for (kind, mtu) in [(Kind::Veth, 1500), (Kind::Nic, 1500), (Kind::Veth, 9000), (Kind::Nic, 9000)] {
        let mut rig = Rig::with(Link { queues: 1, mtu }, kind);
        let mut lane = rig.lane();
        for family in [V4, V6] {
            let udp = rig.udp(family, &lane);
            let before = rig.network.server.counters().kernel_packets();
            for len in (0..mtu as usize - 48).step_by(41) {
                let payload: Vec<u8> = (0..len).map(|i| (i * 7 + len) as u8).collect();
                let frame = udp.deliver(&mut lane, &payload);
                let reply = &payload[..len.min(1400)];
                lane.push(&answer(&frame, &udp.flow, reply));
                assert!(lane.tx.unsent());
                lane.tx.kick();
                assert!(!lane.tx.unsent());
                assert_eq!(read(&udp.peer), reply);
            }
            assert_eq!(rig.network.server.counters().kernel_packets(), before);
            assert_eq!(lane.count(udp.latch), 0);
        }
    }
}

#[test]
fn one_kick_sends_a_burst_in_order() {
    let mut rig = Rig::new();
    let mut lane = rig.lane();
    let udp = rig.udp(V4, &lane);
    set_option(&udp.peer, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(8i32 << 20).to_ne_bytes());
    let frame = udp.deliver(&mut lane, b"");
    for burst in [31u32, 32, 33, 64, 127, 128, 129, 1000] {
        (0..burst).for_each(|number| lane.push(&answer(&frame, &udp.flow, &number.to_be_bytes())));
        lane.tx.kick();
        assert!(!lane.tx.unsent());
        (0..burst).for_each(|number| assert_eq!(read(&udp.peer), number.to_be_bytes()));
    }
}

#[test]
fn a_socket_is_readable_only_while_a_frame_is_pending() {
    let mut rig = Rig::new();
    let mut lane = rig.lane();
    let (udp, watch) = (rig.udp(V4, &lane), lane.watch.clone());
    let readable = |tv_sec| {
        let mut fds = [PollFd::new(&watch.sockets()[0], PollFlags::IN)];
        poll(&mut fds, Some(&Timespec { tv_sec, tv_nsec: 0 })).unwrap() == 1
    };
    assert!(!readable(0));
    udp.peer.send(b"wake").unwrap();
    assert!(readable(10) && watch.pending());
    assert!(lane.rx.receive().is_some());
    assert!(!watch.pending());
    lane.rx.recycle();
    assert!(!readable(0));
}

#[test]
fn a_closed_latch_passes_and_counts() {
    let mut rig = Rig::new();
    let mut lane = rig.lane();
    let udp = rig.udp(V4, &lane);
    let latch = rig.interface.new_latch(true).unwrap();
    rig.interface.steer(&udp.flow, lane.grant.lane, latch).unwrap();
    for _ in 0..3 {
        udp.peer.send(b"kernel").unwrap();
        assert_eq!(read(&udp.ours), b"kernel");
    }
    assert_eq!(lane.rearm(latch), 4);
    udp.deliver(&mut lane, b"lane");

    rig.interface.unsteer(&udp.flow);
    udp.peer.send(b"kernel again").unwrap();
    assert_eq!(read(&udp.ours), b"kernel again");
    assert_eq!((lane.count(latch), lane.watch.missed(), lane.watch.pending()), (0, 0, false));
}

#[test]
fn fragments_merged_datagrams_and_options_close_the_latch() {
    let mut rig = Rig::new();
    let mut lane = rig.lane();
    assert!(rig.interface.steers_udp());
    for family in [V4, V6] {
        let udp = rig.udp(family, &lane);
        udp.peer.send(&[1; 5000]).unwrap();
        udp.peer.send(b"after").unwrap();
        assert_eq!((read(&udp.ours), read(&udp.ours)), (vec![1; 5000], b"after".to_vec()));
        assert_eq!(lane.rearm(udp.latch), 2);

        for (segment, count) in [(100, 3), (1200, 40)] {
            set_option(&udp.peer, libc::SOL_UDP, libc::UDP_SEGMENT, &(segment as i32).to_ne_bytes());
            udp.peer.send(&vec![2; segment * count]).unwrap();
            (0..count).for_each(|_| assert_eq!(read(&udp.ours), vec![2; segment]));
            assert_eq!(lane.rearm(udp.latch), 1);
            udp.deliver(&mut lane, b"too short to be merged");
        }

        add_ip_options(&udp.peer, &udp.flow);
        udp.peer.send(b"options").unwrap();
        assert_eq!(read(&udp.ours), b"options");
        assert_eq!((lane.rearm(udp.latch), lane.watch.pending()), (1, false));
    }
}

#[test]
fn a_ring_that_fills_loses_no_datagram() {
    let mut rig = Rig::with(Link { queues: 1, mtu: 9000 }, Kind::Veth);
    let mut lane = rig.lane();
    let udp = rig.udp(V4, &lane);
    set_option(&udp.ours, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(64i32 << 20).to_ne_bytes());
    for (len, descriptors) in [(4, 1), (8000, 5), (4, 1)] {
        let payload = |number: u32| number.to_be_bytes().repeat(len / 4);
        (0..1500).for_each(|number| assert_eq!(udp.peer.send(&payload(number)).unwrap(), len));
        let redirected = 1500 - lane.rearm(udp.latch);
        // Datagrams may fill three quarters of the ring, and the limit lags by less than an eighth.
        let ring = lane.grant.ring;
        assert!((ring * 5 / 8 / descriptors..=ring * 3 / 4 / descriptors).contains(&redirected), "{redirected}");
        (0..redirected).for_each(|number| assert_eq!(transport(&lane.next()).1[8..], payload(number)));
        (redirected..1500).for_each(|number| assert_eq!(read(&udp.ours), payload(number)));
    }
}

#[test]
fn an_icmp_error_about_a_steered_flow_goes_to_its_lane() {
    let mut rig = Rig::new();
    let mut lane = rig.lane();
    for (family, protocol, unreachable) in [(V4, 1, [3, 3]), (V6, 58, [1, 4])] {
        let udp = rig.udp(family, &lane);
        drop(udp.peer);
        udp.ours.send(b"anyone?").unwrap();
        let frame = lane.next();
        assert_eq!((transport(&frame).0, &transport(&frame).1[..2]), (protocol, &unreachable[..]));
        assert!(frame.ends_with(b"anyone?") && udp.ours.take_error().unwrap().is_none());

        rig.interface.unsteer(&udp.flow);
        udp.ours.send(b"anyone?").unwrap();
        let refused =
            || udp.ours.take_error().unwrap().is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        assert!(eventually(PATIENCE, refused));
    }
}

#[test]
fn a_frame_for_another_address_is_not_redirected() {
    let mut rig = Rig::new();
    let lane = rig.lane();
    let udp = rig.udp(V4, &lane);
    let (client, server) = (&rig.network.client, &rig.network.server);
    client.ip(&format!("neighbour replace {} lladdr 02:00:00:00:00:99 dev {}", server.ipv4(), client.interface()));
    udp.peer.send(b"astray").unwrap();
    assert!(eventually(PATIENCE, || lane.count(udp.latch) == 1));
    assert!(!lane.watch.pending());
}

#[test]
fn each_packet_follows_the_latest_edit_among_more_flows_than_the_program_remembers() {
    let mut rig = Rig::new();
    let mut lanes = [rig.lane(), rig.lane()];
    let mut flows: Vec<_> = (0..40).map(|number| (rig.udp([V4, V6][number % 2], &lanes[0]), Some(0))).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let (udp, lane) = &mut flows[random.usize(..40)];
        for _ in 0..3 {
            match *lane {
                Some(lane) => _ = udp.deliver(&mut lanes[lane], b"steered"),
                None => assert_eq!(udp.peer.send(b"passed").map(|_| read(&udp.ours)).unwrap(), b"passed"),
            }
            if random.u8(..10) == 0 {
                *lane = [None, Some(0), Some(1)][random.usize(..3)];
                match *lane {
                    Some(lane) => rig.interface.steer(&udp.flow, lanes[lane].grant.lane, udp.latch).unwrap(),
                    None => rig.interface.unsteer(&udp.flow),
                }
            }
        }
    }
}
