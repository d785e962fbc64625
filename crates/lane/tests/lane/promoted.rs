//! Connections that came from the kernel: their readiness, and their requests to go back.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_flow::port::Frame;
use sidelane_flow::{Flow, Reason, Time};
use sidelane_lane::{BUDGET, Lent, Sink, SlotKey, ready};

use crate::rig::*;

/// A link whose connection has come to rest, with its near and its far end.
fn connected() -> (Link, SlotKey, SlotKey) {
    let mut link = Link::new();
    let (ours, theirs) = link.connect(4000);
    link.pass(100 * STEP);
    (link, ours, theirs)
}

fn segment_of(host: &mut Host, key: SlotKey, bytes: &[u8]) -> Vec<u8> {
    host.write(key, bytes);
    host.settle();
    host.lane.wire.sent.pop().unwrap()
}

fn strays(host: &mut Host) -> Vec<Vec<u8>> {
    host.lane.take_strays().into_iter().map(|(_, packet): (Flow, _)| packet).collect()
}

#[test]
fn each_frame_makes_only_its_own_socket_readable() {
    let mut link = Link::new();
    let ends: Vec<_> = (0..50).map(|port| link.connect(4000 + port)).collect();
    ends.iter().step_by(7).for_each(|(_, theirs)| _ = link.far.write(*theirs, &theirs.to_be_bytes()));
    link.pass(5 * STEP);
    for (number, (ours, theirs)) in ends.into_iter().enumerate() {
        let expected = if number % 7 == 0 { &theirs.to_be_bytes()[..] } else { &[] };
        assert_eq!(link.near.readiness(ours), ready::OUT | (u32::from(number % 7 == 0) * ready::IN));
        assert_eq!(link.near.read(ours, 100), expected);
    }
}

#[test]
fn a_drive_stops_at_the_payload_that_went_to_its_sink_and_at_its_budget() {
    let (mut link, ours, theirs) = connected();
    link.near.rx.frames.extend([b"one", b"two"].map(|word| segment_of(&mut link.far, theirs, word)));
    let (Host { lane, rx }, mut buffer) = (&mut link.near, [0; 8]);
    let delivered = lane.drive(rx, lane.now, Some(Sink { key: ours, buffer: &mut buffer }));
    assert_eq!((delivered.map(|(len, _)| &buffer[..len]), rx.frames.len()), (Some(&b"one"[..]), 1));
    rx.frames.extend(vec![rx.frames[0].clone(); BUDGET + 4]);
    lane.drive(rx, lane.now, None);
    assert_eq!(rx.frames.len(), 5);
}

#[test]
fn a_payload_is_lent_only_while_nothing_is_ahead_of_it() {
    let (mut link, ours, theirs) = connected();
    let [one, two, six] = [b"one", b"two", b"six"].map(|word| segment_of(&mut link.far, theirs, word));
    let lane = &mut link.near.lane;
    assert_eq!(lane.lend(frame(&one), |_| true), Some(Lent::Bytes(lane.slots.handle(ours), b"one")));
    assert_eq!([lane.lend(frame(&two), |_| false), lane.lend(frame(&six), |_| true)], [None, None]);
    assert_eq!(link.near.read(ours, 100), b"twosix");
}

#[test]
fn a_full_buffer_is_followed_by_news_of_room() {
    let (mut link, ours, theirs) = connected();
    while link.near.write(ours, &[7; 100_000]) > 0 {
        link.pass(20 * STEP);
    }
    link.near.settle();
    link.near.lane.slots[ours].socket.news.take();
    assert_eq!(link.near.readiness(ours), 0);
    while !link.far.read(theirs, 1 << 20).is_empty() {
        link.pass(20 * STEP);
    }
    assert_eq!((link.near.readiness(ours), link.near.lane.slots[ours].socket.news.get()), (ready::OUT, ready::OUT));
}

#[test]
fn a_timer_sends_a_lost_segment_again_and_an_idle_lane_has_none() {
    let (mut link, ours, theirs) = connected();
    segment_of(&mut link.near, ours, b"lost");
    link.pass(Duration::from_secs(5));
    assert_eq!(link.far.read(theirs, 100), b"lost");
    assert_eq!(link.near.lane.slots[ours].counters().retransmits, 1);
    assert_eq!((link.near.lane.next_timer(), link.near.lane.take_evicted()), (Time::NEVER, vec![]));
}

#[test]
fn lasting_loss_and_packets_at_the_frozen_socket_are_reasons_to_leave() {
    for (kernel_drops, reason) in [(1, Reason::Loss), (2, Reason::Asymmetric)] {
        let (mut link, ours, _) = connected();
        (link.is_cut, link.near.lane.slots[ours].socket.kernel_drops) = (true, kernel_drops);
        link.near.write(ours, b"lost");
        link.pass(Duration::from_secs(30));
        assert_eq!([(); 2].map(|()| link.near.lane.take_has_requests()), [true, false]);
        assert_eq!([(); 2].map(|()| link.near.lane.take_evicted()), [vec![(ours, reason)], vec![]]);
    }
}

#[test]
fn a_packet_that_the_rings_missed_evicts_its_connection() {
    let (mut link, ours, _) = connected();
    link.near.lane.watch.missed = 1;
    link.near.settle();
    assert_eq!(link.near.lane.take_evicted(), []);
    link.near.lane.watch.latch.store(1, SeqCst);
    link.near.lane.watch.missed = 2;
    link.near.settle();
    assert_eq!(link.near.lane.take_evicted(), [(ours, Reason::Unsteerable)]);
}

#[test]
fn an_icmp_error_goes_to_the_kernel_once_its_connection_has() {
    let (mut link, ours, _) = connected();
    let error = icmp_error(&segment_of(&mut link.near, ours, b"far"), None);
    link.near.lane.input(frame(&error), None);
    assert_eq!(link.near.lane.take_evicted(), [(ours, Reason::IcmpError)]);
    assert!(strays(&mut link.near).is_empty());
    link.near.lane.remove(ours);
    assert_eq!(strays(&mut link.near), [&error[14..]]);
}

#[test]
fn urgent_data_and_all_behind_it_is_left_to_the_kernel() {
    let (mut link, ours, theirs) = connected();
    let [mut urgent, behind] = [b"now", b"two"].map(|word| segment_of(&mut link.far, theirs, word));
    urgent[14 + 20 + 13] |= 0x20;
    link.near.lane.input(Frame { bytes: &urgent, is_verified: true }, None);
    link.near.rx.frames.push_back(behind.clone());
    link.near.run();
    assert_eq!(link.near.lane.take_evicted(), [(ours, Reason::UrgentData)]);
    assert!(!link.near.lane.remove(ours).has_unread());
    assert_eq!(strays(&mut link.near), [&urgent[14..], &behind[14..]]);
}

#[test]
fn only_a_run_of_bad_frames_is_a_reason_to_leave() {
    let (mut link, ours, theirs) = connected();
    let good = segment_of(&mut link.far, theirs, b"good");
    let bad = [&good[..good.len() - 1], b"!"].concat();
    link.near.rx.frames.extend([&bad, &bad, &good, &bad, &bad].map(Vec::clone));
    link.near.run();
    assert_eq!((link.near.lane.take_evicted(), link.near.lane.slots[ours].counters().drops), (vec![], 4));
    link.near.lane.input(frame(&bad), None);
    assert_eq!(link.near.lane.take_evicted(), [(ours, Reason::BadFrames)]);
}

#[test]
fn frames_that_came_before_the_promotion_are_not_lost() {
    let mut link = Link::new();
    let theirs = link.far.promote(far(80), near(4000));
    link.far.write(theirs, b"early");
    link.pass(3 * STEP);
    let ours = link.near.promote(near(4000), far(80));
    assert_eq!(link.near.read(ours, 100), b"early");
}

#[test]
fn a_key_that_is_used_again_inherits_nothing() {
    let (mut link, ours, theirs) = connected();
    let (handle, late) = (link.near.lane.slots.handle(ours), segment_of(&mut link.far, theirs, b"late"));
    link.near.write(ours, b"pending");
    link.near.lane.evict(ours, Reason::Quiet);
    link.near.lane.remove(ours);
    assert_eq!(link.near.promote(near(4001), far(80)), ours);
    link.near.rx.frames.push_back(late);
    link.near.run();
    assert_eq!((link.near.lane.slots.resolve(handle), link.near.lane.take_evicted()), (None, vec![]));
    assert_eq!((link.near.readiness(ours), strays(&mut link.near).len()), (ready::OUT, 1));
}

#[test]
fn a_review_sees_the_transfers_and_may_evict() {
    let (mut link, ours, _) = connected();
    link.near.write(ours, b"one");
    link.near.write(ours, b"two");
    let (lane, now) = (&mut link.near.lane, Time(9_000_000_000));
    assert_eq!(lane.unsettled_since(), lane.now);
    lane.settle(now, |_, _, transfers, _| (transfers == 2).then_some(Reason::Bulk));
    assert_eq!((lane.unsettled_since(), lane.slots[ours].last_used), (Time::NEVER, now));
    assert_eq!(lane.take_evicted(), [(ours, Reason::Bulk)]);
}

#[test]
fn a_sleep_is_short_only_for_an_ack_that_no_answer_is_expected_to_carry() {
    let (mut link, ours, theirs) = connected();
    let sleep_after_reading = |link: &mut Link| {
        link.near.rx.frames.push_back(segment_of(&mut link.far, theirs, b"ping"));
        link.near.run();
        assert_eq!(link.near.read(ours, 100), b"ping");
        link.near.settle();
        link.near.lane.alarm().since(link.near.lane.now)
    };
    assert_eq!(sleep_after_reading(&mut link), Duration::from_micros(500));
    link.near.write(ours, b"pong");
    link.pass(2 * STEP);
    assert_eq!(sleep_after_reading(&mut link), Duration::from_millis(4));
}
