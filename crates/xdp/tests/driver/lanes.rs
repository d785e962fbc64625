//! Many lanes on one interface, and what they leave behind.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidelane_flow::Reason;
use sidelane_ring::shared::{LANES, Ring};
use sidelane_testbed::{Link, eventually};
use sidelane_xdp::{Health, Kind};

use crate::rig::{PATIENCE, Rig, V4, answer, read};

#[test]
fn every_lane_receives_on_every_queue_and_transmits() {
    let mut rig = Rig::with(Link { queues: 4, mtu: 1500 }, Kind::Nic);
    assert_eq!(rig.interface.queues(), 4);
    for _ in 0..5 {
        let mut lane = rig.lane();
        let mut queues = HashSet::new();
        // The peer picks its queue by a hash of the flow.
        for _ in 0..80 {
            let udp = rig.udp(V4, &lane);
            udp.peer.send(b"where?").unwrap();
            let mut fds: Vec<_> = lane.watch.sockets().iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            poll(&mut fds, Some(&Timespec::try_from(PATIENCE).unwrap())).unwrap();
            queues.insert(fds.iter().position(|fd| !fd.revents().is_empty()).unwrap());
            let frame = lane.next();
            lane.push(&answer(&frame, &udp.flow, b"here"));
            lane.tx.kick();
            assert_eq!(read(&udp.peer), b"here");
            rig.interface.unsteer(&udp.flow);
        }
        assert_eq!(queues.len(), 4);
    }
}

#[test]
fn lanes_that_never_read_do_not_starve_the_last() {
    let mut rig = Rig::new();
    let stopped: Vec<_> = (1..LANES).map(|_| rig.lane()).collect();
    let mut lane = rig.lane();
    assert_eq!(rig.network.server.run(|| rig.interface.open_lane()).unwrap_err().reason(), Reason::TooManyLanes);
    for other in &stopped {
        let udp = rig.udp(V4, other);
        (0..other.grant.ring + 10).for_each(|_| assert_eq!(udp.peer.send(b"").unwrap(), 0));
        rig.interface.unsteer(&udp.flow);
    }
    let udp = rig.udp(V4, &lane);
    (0..3000u32).for_each(|number| drop(udp.deliver(&mut lane, &number.to_be_bytes())));
    assert_eq!(rig.interface.tend(), Health::Sound);
}

#[test]
fn lanes_on_one_queue_work_side_by_side() {
    let mut rig = Rig::new();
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
}

#[test]
fn a_thousand_lanes_leave_no_frame_behind() {
    let mut rig = Rig::new();
    let mut keeper = rig.lane();
    let udp = rig.udp(V4, &keeper);
    let frame = udp.deliver(&mut keeper, b"");
    let start = rig.interface.frames().next().unwrap();
    for round in 0..1000u32 {
        let mut lane = rig.lane();
        rig.interface.steer(&udp.flow, lane.grant.lane, udp.latch).unwrap();
        (0..5).for_each(|_| assert_eq!(udp.peer.send(b"unread").unwrap(), 6));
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
}

fn xdp_sockets(rig: &Rig) -> u32 {
    let table = rig.network.server.run(|| fs::read_to_string("/proc/thread-self/net/protocols").unwrap());
    let row = table.lines().find(|row| row.starts_with("XDP ")).unwrap();
    row.split_whitespace().nth(2).unwrap().parse().unwrap()
}

#[test]
fn lost_frames_are_replaced_until_none_is_left() {
    let mut rig = Rig::new();
    let starved = (0..1000).any(|_| {
        let lane = rig.lane();
        let udp = rig.udp(V4, &lane);
        (0..300).for_each(|_| assert_eq!(udp.peer.send(b"").unwrap(), 0));
        // As a client does that is killed between taking a frame and giving it back.
        let rx = Ring::rx(lane.watch.sockets()[0].as_fd(), lane.grant.ring).unwrap();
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
    let mut rig = Rig::new();
    let server = rig.network.server.interface();
    let mut lane = rig.lane();
    rig.network.server.ip(&format!("link set {server} down"));
    while lane.tx.push(60, |frame| frame.fill(0)) {}
    assert!(lane.tx.unsent());
    rig.interface.close_lane(lane.grant.lane);
    let mut next = std::iter::repeat_with(|| rig.lane()).find(|next| next.grant.lane == lane.grant.lane).unwrap();
    rig.network.server.ip(&format!("link set {server} up"));
    (0..1000).for_each(|_| next.push(&[0; 60]));
}
