//! Many lanes on one interface, and what they leave behind.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use sidelane_flow::{Mode, Reason};
use sidelane_ring::Sleep;
use sidelane_ring::shared::{Board, Gauges, LANES, Ring, Shared, XDP_LANES};
use sidelane_testbed::{Link, allow_files, eventually};
use sidelane_xdp::Health;

use crate::rig::{Lane, PATIENCE, Rig, V4, answer, can_read, in_each_mode, read};

#[test]
fn every_lane_receives_on_every_queue_and_transmits() {
    for (mode, queues, lanes) in [(Mode::Copy, 4, 5), (Mode::Tc, 4, 5), (Mode::Copy, 70, 1)] {
        let mut rig = Rig::with(Link { queues, mtu: 1500 }, mode);
        assert_eq!(rig.interface.queues(), queues);
        let server = &rig.network.server;
        // The peer picks its queue by a hash of the flow.
        let busy = |rig: &Rig| {
            let counts = rig.network.server.ethtool("-S server0");
            counts.lines().filter(|line| line.contains("xdp_redirect") && !line.ends_with(" 0")).count() as u32
        };
        assert_eq!(server.has_xdp(), mode == Mode::Copy);
        for _ in 0..lanes {
            let mut lane = rig.lane();
            for _ in 0..20 * queues {
                let udp = rig.udp(V4, &lane);
                assert!(lane.rx.arm(Sleep::InEpoll));
                udp.peer.send(b"where?").unwrap();
                assert!(lane.sleep(Sleep::InEpoll, PATIENCE));
                let frame = lane.next();
                lane.push(&answer(&frame, &udp.flow, b"here"));
                lane.tx.kick();
                assert_eq!(read(&udp.peer), b"here");
                rig.interface.unsteer(&udp.flow);
            }
        }
        assert_eq!(busy(&rig), if mode == Mode::Copy { queues } else { 0 });
    }
}

#[test]
fn a_spin_looks_only_at_the_queues_that_have_lately_had_frames() {
    let mut rig = Rig::with(Link { queues: 16, mtu: 1500 }, Mode::Copy);
    let (grant, fds) = rig.network.server.run(|| rig.interface.open_lane()).unwrap();
    let board = Shared::<Board>::map(fds[0].as_fd(), 0, "the board").unwrap();
    let watched = || board.lanes[grant.lane as usize].watched(0).count_ones();
    let mut lane = Lane::map(grant.clone(), fds);
    let flows: Vec<_> = (0..50).map(|_| rig.udp(V4, &lane)).collect();
    assert_eq!(watched(), 0);
    flows.iter().for_each(|udp| drop(udp.deliver(&mut lane, b"once")));
    assert!(watched() > 8);
    for _ in 0..40 {
        flows[0].deliver(&mut lane, b"busy");
        assert_eq!(rig.interface.tend(), Health::Sound);
    }
    assert_eq!(watched(), 1);
    flows.iter().for_each(|udp| drop(udp.deliver(&mut lane, b"again")));
}

#[test]
fn a_queue_whose_redirects_never_arrive_is_found() {
    let mut rig = Rig::new(Mode::Copy);
    let (grant, fds) = rig.network.server.run(|| rig.interface.open_lane()).unwrap();
    let gauges = Shared::<Gauges>::map(fds[4].as_fd(), grant.lane, "the gauges").unwrap();
    let mut lane = Lane::map(grant, fds);
    let udp = rig.udp(V4, &lane);
    // No driver here drops a redirect, so the count is moved as if one had. A few lost among many that come are no fault.
    for _ in 0..10 {
        gauges.0[0].redirected.fetch_add(3, SeqCst);
        udp.deliver(&mut lane, b"arrives");
        assert_eq!(rig.interface.tend(), Health::Sound);
    }
    gauges.0[0].redirected.fetch_add(3, SeqCst);
    assert_eq!((1..10).find(|_| rig.interface.tend() == Health::Lossy), Some(5));
}

#[test]
fn lanes_that_never_read_do_not_starve_the_last() {
    in_each_mode(|mut rig| {
        let count = if rig.interface.setup().mode == Mode::Tc { LANES } else { XDP_LANES };
        allow_files(10 * count as usize);
        let stopped: Vec<_> = (1..count).map(|_| rig.lane()).collect();
        let mut lane = rig.lane();
        assert_eq!(rig.network.server.run(|| rig.interface.open_lane()).unwrap_err().reason(), Reason::TooManyLanes);
        for other in &stopped {
            let udp = rig.udp(V4, other);
            (0..other.grant.ring + 10).for_each(|_| assert_eq!(udp.peer.send(b"").unwrap(), 0));
            rig.interface.unsteer(&udp.flow);
        }
        let udp = rig.udp(V4, &lane);
        for number in 0..3000u32 {
            let frame = udp.deliver(&mut lane, &number.to_be_bytes());
            lane.push(&answer(&frame, &udp.flow, &number.to_be_bytes()));
            lane.tx.kick();
            assert_eq!(read(&udp.peer), number.to_be_bytes());
        }
        assert_eq!(rig.interface.tend(), Health::Sound);
    });
}

#[test]
fn nothing_that_a_client_can_map_holds_another_lanes_arriving_frame() {
    const SECRET: &[u8] = b"an order that only its addressee may read";
    let holds_secret = |fds: &[OwnedFd]| fds.iter().any(|fd| can_read(fd.as_fd(), SECRET));
    for (mode, is_private) in [(Mode::Tc, true), (Mode::Copy, false)] {
        let mut rig = Rig::new(mode);
        let mut open = || rig.network.server.run(|| rig.interface.open_lane()).unwrap();
        let ((former, formers), (_, neighbours)) = (open(), open());
        rig.interface.close_lane(former.lane);
        // The addressee gets the number that the first had, who has kept its descriptors.
        let mut lane = rig.lane_numbered(former.lane);
        rig.udp(V4, &lane).deliver(&mut lane, SECRET);
        assert_eq!([holds_secret(&formers), holds_secret(&neighbours)], [!is_private; 2], "in {mode} mode");
    }
}

#[test]
fn lanes_on_one_queue_work_side_by_side() {
    in_each_mode(|mut rig| {
        thread::scope(|scope| {
            for id in 0..4 {
                let mut lane = rig.lane();
                let udp = rig.udp(V4, &lane);
                scope.spawn(move || {
                    for number in 0..10_000u32 {
                        let payload = (number * 4 + id).to_be_bytes();
                        let frame = udp.deliver(&mut lane, &payload);
                        lane.push(&answer(&frame, &udp.flow, &payload));
                        lane.tx.kick();
                        lane.tx.reap();
                        assert_eq!(read(&udp.peer), payload);
                    }
                });
            }
        });
        let frames = rig.interface.frames().next().unwrap();
        assert_eq!(frames.ready + frames.parked, frames.total);
    });
}

#[test]
fn a_thousand_lanes_leave_no_frame_behind() {
    in_each_mode(|mut rig| {
        let mut keeper = rig.lane();
        let (udp, barrier) = (rig.udp(V4, &keeper), rig.barrier());
        let frame = udp.deliver(&mut keeper, b"");
        let start = rig.interface.frames().next().unwrap();
        for round in 0..1000u32 {
            let mut lane = rig.lane();
            rig.interface.steer(&udp.flow, lane.grant.lane, udp.latch).unwrap();
            (0..5).for_each(|_| assert_eq!(udp.peer.send(b"unread").unwrap(), 6));
            barrier();
            // One frame is read and not recycled, and one is pushed and not kicked.
            assert!(lane.rx.receive().is_some());
            lane.push(&answer(&frame, &udp.flow, &round.to_be_bytes()));
            rig.interface.close_lane(lane.grant.lane);
            assert_eq!(read(&udp.peer), round.to_be_bytes());
            // A client that runs on must harm nobody.
            assert!(!lane.tx.push(60, |_| panic!("the frame is no longer the lane's")));
            lane.rx.recycle();
        }
        rig.interface.steer(&udp.flow, keeper.grant.lane, udp.latch).unwrap();
        let settled = eventually(PATIENCE, || {
            (0..2000).for_each(|_| drop(udp.deliver(&mut keeper, b"")));
            rig.interface.frames().next() == Some(start)
        });
        assert!(settled, "{start:?} became {:?}", rig.interface.frames().next());
        assert!(eventually(PATIENCE, || xdp_sockets(&rig) == 2), "only the anchor and the keeper's should be open");
    });
}

fn xdp_sockets(rig: &Rig) -> u32 {
    let table = rig.network.server.run(|| fs::read_to_string("/proc/thread-self/net/protocols").unwrap());
    let row = table.lines().find(|row| row.starts_with("XDP ")).unwrap();
    row.split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn lost_frames_are_replaced_until_none_is_left() {
    let mut rig = Rig::new(Mode::Copy);
    let starved = (0..1000).any(|_| {
        let lane = rig.lane();
        let udp = rig.udp(V4, &lane);
        (0..300).for_each(|_| assert_eq!(udp.peer.send(b"").unwrap(), 0));
        lane.await_frame();
        // As a client does that is killed between taking a frame and giving it back.
        let rx = Ring::rx(lane.watch.socket().unwrap().as_fd(), lane.grant.ring).unwrap();
        assert!(rx.entries().filter_map(|index| rx.take(index)).count() > 0, "the queue had no frame");
        let health = rig.interface.tend();
        rig.interface.unsteer(&udp.flow);
        rig.interface.close_lane(lane.grant.lane);
        health == Health::Starved
    });
    assert!(starved);
    assert_eq!(rig.interface.frames().next().unwrap().parked, 0);
}

#[test]
fn frames_that_could_not_be_sent_are_freed_with_their_lane() {
    in_each_mode(|mut rig| {
        let server = rig.network.server.interface();
        let mut lane = rig.lane();
        rig.network.server.ip(&format!("link set {server} down"));
        while lane.tx.push(60, |frame| frame.fill(0)) {}
        assert!(lane.tx.unsent());
        rig.interface.close_lane(lane.grant.lane);
        let mut next = rig.lane_numbered(lane.grant.lane);
        rig.network.server.ip(&format!("link set {server} up"));
        (0..1000).for_each(|_| next.push(&[0; 60]));
    });
}
