//! Connections that the lane opens and closes by itself.

use std::time::Duration;

use sidelane_flow::{Flow, Protocol};
use sidelane_lane::{Backlog, Failure, Kind, Notice, SlotKey, ready};
use sidelane_stack::TIME_WAIT;

use crate::rig::*;

#[derive(Debug, PartialEq)]
enum Heard {
    Acceptable,
    Ended(Option<Failure>),
    Unused,
}

fn heard(host: &mut Host) -> Vec<Heard> {
    let plain = |notice| match notice {
        Notice::Acceptable(_) => Heard::Acceptable,
        Notice::Ended { failure, .. } => Heard::Ended(failure),
        Notice::Unused(_) => Heard::Unused,
    };
    std::iter::from_fn(|| host.lane.next_notice()).map(plain).collect()
}

fn listening(backlog: Backlog) -> Link {
    let mut link = Link::new();
    link.far.lane.endpoint().listen(far(80), backlog, options(), PATH);
    link
}

fn dial(link: &mut Link, port: u16) -> SlotKey {
    let mut endpoint = link.near.lane.endpoint();
    let key = endpoint.connect(Fake::default(), Flow::new(Protocol::Tcp, near(port), far(80)), options(), PATH);
    endpoint.set_path(key, PATH);
    key
}

/// Gives the near and the far end.
fn open(link: &mut Link, port: u16) -> (SlotKey, SlotKey) {
    let ours = dial(link, port);
    link.pass(5 * STEP);
    assert_eq!(heard(&mut link.far), [Heard::Acceptable]);
    (ours, link.far.lane.endpoint().accept(far(80)).unwrap())
}

fn close_both(link: &mut Link, (ours, theirs): (SlotKey, SlotKey)) {
    link.near.lane.endpoint().close(ours);
    link.pass(100 * STEP);
    link.far.lane.endpoint().close(theirs);
    link.pass(100 * STEP);
    assert_eq!(heard(&mut link.far), [Heard::Ended(None)]);
}

#[test]
fn a_connection_lives_from_its_handshake_to_the_end_of_time_wait() {
    let mut link = listening(Backlog::default());
    let (ours, theirs) = open(&mut link, 4000);
    link.near.write(ours, b"last");
    link.near.lane.endpoint().shutdown(ours);
    link.pass(500 * STEP);
    assert_eq!(link.far.readiness(theirs), ready::IN | ready::OUT | ready::PEER_CLOSED);
    assert_eq!(link.far.read(theirs, 100), b"last");
    close_both(&mut link, (ours, theirs));
    link.pass(TIME_WAIT - Duration::from_secs(1));
    assert!(matches!(link.near.lane.slots[ours].kind, Kind::TimeWait(_)));
    assert_eq!((link.near.lane.slots[ours].counters().bytes_out, heard(&mut link.near)), (4, vec![]));
    link.pass(Duration::from_secs(2));
    assert_eq!(heard(&mut link.near), [Heard::Ended(None), Heard::Unused]);
    assert!(link.near.lane.slots.is_empty() && link.far.lane.slots.is_empty());
}

#[test]
fn a_new_syn_reopens_a_flow_in_time_wait() {
    let mut link = listening(Backlog::default());
    let (ours, theirs) = open(&mut link, 4000);
    link.far.lane.endpoint().close(theirs);
    link.pass(100 * STEP);
    link.near.lane.endpoint().close(ours);
    link.pass(100 * STEP);
    assert!(matches!(link.far.lane.slots[theirs].kind, Kind::TimeWait(_)));
    dial(&mut link, 4000);
    link.pass(5 * STEP);
    assert_eq!(heard(&mut link.far), [Heard::Ended(None), Heard::Acceptable]);
}

#[test]
fn only_so_many_connections_stay_in_time_wait() {
    let mut link = listening(Backlog { established: 600, half_open: 600 });
    let ours: Vec<_> = (0..520).map(|port| dial(&mut link, 4000 + port)).collect();
    link.pass(5 * STEP);
    ours.into_iter().for_each(|key| link.near.lane.endpoint().close(key));
    link.pass(100 * STEP);
    while let Some(key) = link.far.lane.endpoint().accept(far(80)) {
        link.far.lane.endpoint().close(key);
    }
    link.pass(100 * STEP);
    assert_eq!((link.near.lane.slots.len(), link.far.lane.slots.len()), (512, 0));
}

#[test]
fn a_handshake_is_refused_complained_of_or_given_up() {
    let mut link = listening(Backlog::default());
    open(&mut link, 3999);
    link.far.lane.endpoint().unlisten(far(80));
    assert!(link.far.lane.endpoint().is_draining(far(80)));
    dial(&mut link, 4000);
    link.pass(5 * STEP);
    assert_eq!(heard(&mut link.near), [Heard::Ended(Some(Failure::Refused)), Heard::Unused]);

    link.is_cut = true;
    dial(&mut link, 4001);
    link.near.settle();
    let error = icmp_error(&link.near.lane.wire.sent.pop().unwrap(), None);
    link.near.lane.input(frame(&error), None);
    assert_eq!(heard(&mut link.near), [Heard::Ended(Some(Failure::Unreachable)), Heard::Unused]);

    dial(&mut link, 4002);
    link.pass(Duration::from_secs(64));
    assert_eq!(heard(&mut link.near), [Heard::Ended(Some(Failure::TimedOut)), Heard::Unused]);
}

#[test]
fn a_full_backlog_makes_a_peer_try_again() {
    let mut link = listening(Backlog { established: 1, half_open: 8 });
    let [_, second] = [4000, 4001].map(|port| (dial(&mut link, port), link.pass(5 * STEP)).0);
    assert_eq!((heard(&mut link.far), link.near.readiness(second)), (vec![Heard::Acceptable], 0));
    link.far.lane.endpoint().accept(far(80)).unwrap();
    link.pass(Duration::from_secs(2));
    assert_eq!((heard(&mut link.far), link.near.readiness(second)), (vec![Heard::Acceptable], ready::OUT));
}

#[test]
fn the_oldest_handshake_makes_way_and_unlistening_resets_the_rest() {
    let mut link = listening(Backlog { established: 8, half_open: 2 });
    let ours = [4000, 4001, 4002].map(|port| (dial(&mut link, port), link.near.settle()).0);
    link.pass(5 * STEP);
    assert_eq!(heard(&mut link.far), [Heard::Ended(None), Heard::Acceptable, Heard::Acceptable]);
    assert!(ours[1..].iter().all(|key| link.near.readiness(*key) == ready::OUT));
    link.far.lane.endpoint().unlisten(far(80));
    link.pass(5 * STEP);
    assert_eq!(heard(&mut link.far), [Heard::Ended(None), Heard::Ended(None), Heard::Unused]);
    assert!(ours[1..].iter().all(|key| link.near.readiness(*key) == ready::BROKEN));
}

#[test]
fn data_for_a_closed_connection_resets_it() {
    let mut link = listening(Backlog::default());
    let (ours, theirs) = open(&mut link, 4000);
    link.near.lane.endpoint().close(ours);
    link.pass(100 * STEP);
    link.far.write(theirs, b"unread");
    link.pass(5 * STEP);
    assert_eq!(link.far.readiness(theirs), ready::BROKEN);
    assert_eq!(heard(&mut link.near), [Heard::Ended(None), Heard::Unused]);
}

#[test]
fn it_outlasts_loss_and_follows_a_smaller_mtu() {
    let mut link = listening(Backlog::default());
    let (ours, theirs) = open(&mut link, 4000);
    link.near.write(ours, &[7; 1400]);
    link.near.settle();
    let error = icmp_error(&link.near.lane.wire.sent.pop().unwrap(), Some(600));
    link.near.lane.input(frame(&error), None);
    link.is_cut = true;
    link.pass(Duration::from_secs(10));
    link.is_cut = false;
    link.pass(Duration::from_secs(60));
    assert_eq!(link.far.read(theirs, 2000), [7; 1400]);
    assert!(link.far.lane.wire.captured.take().iter().all(|frame| frame.len() <= 614));
    assert!(!link.near.lane.take_has_requests());
}

#[test]
fn a_strangers_bad_frames_count_against_no_connection() {
    let mut link = listening(Backlog::default());
    let (_, promoted) = link.connect(4000);
    link.pass(5 * STEP);
    dial(&mut link, 4001);
    link.near.settle();
    let mut syn = link.near.lane.wire.sent.pop().unwrap();
    *syn.last_mut().unwrap() ^= 1;
    link.far.rx.frames.extend(vec![syn; 5]);
    link.far.run();
    assert_eq!((link.far.lane.slots[promoted].counters().drops, link.far.lane.take_evicted()), (0, vec![]));
}

#[test]
fn no_frame_panics_a_lane() {
    for seed in 0..200 {
        let (mut random, mut link) =
            (fastrand::Rng::with_seed(seed), listening(Backlog { established: 2, half_open: 2 }));
        let ends = open(&mut link, 4000);
        link.near.write(ends.0, b"data");
        link.pass(5 * STEP);
        link.far.read(ends.1, 4);
        close_both(&mut link, ends);
        link.connect(4001);
        link.far.steer(far(80), &[near(4000)]);
        link.pass(5 * STEP);
        let mut frames = [link.near.lane.wire.captured.take(), link.far.lane.wire.captured.take()].concat();
        frames.push(datagram(far(80), near(4000), b"datagram"));
        frames.extend(frames.iter().map(|sent| icmp_error(sent, Some(0))).collect::<Vec<_>>());
        for _ in 0..300 {
            let mut bytes = random.choice(&frames).unwrap().clone();
            let at = random.usize(..bytes.len());
            bytes[at] ^= 1 << random.u8(..8);
            bytes.truncate(if random.u8(..10) == 0 { at } else { usize::MAX });
            let (frame, lane) = (
                sidelane_flow::port::Frame { bytes: &bytes, is_verified: true },
                if random.bool() { &mut link.near.lane } else { &mut link.far.lane },
            );
            if random.bool() {
                _ = lane.input(frame, None)
            } else {
                _ = lane.lend(frame, |_| true)
            }
            link.pass(random.u32(..2) * STEP);
        }
        link.far.lane.endpoint().unlisten(far(80));
        link.pass(3 * TIME_WAIT);
        assert_eq!(heard(&mut link.far).last(), Some(&Heard::Unused), "seed {seed}");
    }
}
