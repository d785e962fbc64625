//! Datagrams: each reaches the lane or the kernel's socket, and the latch says which.

use std::io::ErrorKind;

use sidelane_flow::Mode;
use sidelane_testbed::{Link, eventually};

use crate::rig::{PATIENCE, Rig, V4, V6, add_ip_options, answer, in_each_mode, read, set_option, transport};

#[test]
fn frames_go_both_ways_and_the_kernel_sees_none() {
    for (mode, mtu) in [(Mode::Tc, 1500), (Mode::Copy, 1500), (Mode::Tc, 9000), (Mode::Copy, 3046)] {
        let mut rig = Rig::with(Link { queues: 1, mtu }, mode);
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
    in_each_mode(|mut rig| {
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
    });
}

#[test]
fn a_closed_latch_passes_and_counts() {
    in_each_mode(|mut rig| {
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
    });
}

#[test]
fn fragments_and_options_close_the_latch() {
    in_each_mode(|mut rig| {
        let lane = rig.lane();
        for family in [V4, V6] {
            let udp = rig.udp(family, &lane);
            udp.peer.send(&[1; 5000]).unwrap();
            udp.peer.send(b"after").unwrap();
            assert_eq!((read(&udp.ours), read(&udp.ours)), (vec![1; 5000], b"after".to_vec()));
            assert_eq!(lane.rearm(udp.latch), 2);

            add_ip_options(&udp.peer, &udp.flow);
            udp.peer.send(b"options").unwrap();
            assert_eq!(read(&udp.ours), b"options");
            assert_eq!((lane.rearm(udp.latch), lane.watch.pending()), (1, false));
        }
    });
}

#[test]
fn a_ring_that_fills_loses_no_datagram() {
    // A mapped ring has 1 MiB in lines of 64 bytes, and frees them late. Frames may fill three quarters of an RX ring,
    // and its limit lags by less than an eighth.
    let cases = [
        (Mode::Tc, 9000, [(4, 15_360..=16_384), (8000, 121..=130)]),
        (Mode::Copy, 3000, [(4, 640..=768), (2900, 640..=768)]),
    ];
    for (mode, mtu, sizes) in cases {
        let mut rig = Rig::with(Link { queues: 1, mtu }, mode);
        let mut lane = rig.lane();
        let (udp, barrier) = (rig.udp(V4, &lane), rig.barrier());
        set_option(&udp.ours, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, &(64i32 << 20).to_ne_bytes());
        for (len, room) in sizes.iter().chain(&sizes) {
            let (payload, count) = (|number: u32| number.to_be_bytes().repeat(len / 4), room.end() + 500);
            for number in 0..count {
                assert_eq!(udp.peer.send(&payload(number)).unwrap(), *len);
                barrier();
            }
            let taken = count - lane.rearm(udp.latch);
            assert!(room.contains(&taken), "{taken} of {len} bytes in {mode} mode");
            (0..taken).for_each(|number| assert_eq!(transport(&lane.next()).1[8..], payload(number)));
            (taken..count).for_each(|number| assert_eq!(read(&udp.ours), payload(number)));
        }
    }
}

#[test]
fn an_icmp_error_about_a_steered_flow_goes_to_its_lane() {
    in_each_mode(|mut rig| {
        let mut lane = rig.lane();
        for (family, protocol, unreachable) in [(V4, 1, [3, 3]), (V6, 58, [1, 4])] {
            let udp = rig.udp(family, &lane);
            // Closing it would not do: a child that another test is starting may hold a copy.
            udp.peer.connect((udp.flow.local().ip(), 9)).unwrap();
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
    });
}

#[test]
fn a_frame_for_another_address_is_not_redirected() {
    in_each_mode(|mut rig| {
        let lane = rig.lane();
        let udp = rig.udp(V4, &lane);
        let (client, server) = (&rig.network.client, &rig.network.server);
        client.ip(&format!("neighbour replace {} lladdr 02:00:00:00:00:99 dev {}", server.ipv4(), client.interface()));
        udp.peer.send(b"astray").unwrap();
        assert!(eventually(PATIENCE, || lane.count(udp.latch) == 1));
        assert!(!lane.watch.pending());
    });
}

#[test]
fn each_packet_follows_the_latest_edit_among_more_flows_than_the_program_remembers() {
    in_each_mode(|mut rig| {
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
    });
}
