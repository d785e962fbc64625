//! Finding and repairing losses.

use std::time::Duration;

use sidelane_flow::Snapshot;

use super::noise;
use super::rig::*;
use crate::{Segment, Trouble};

/// A connection with ten full segments in flight.
fn busy(snapshot: &Snapshot) -> Rig {
    let mut rig = Rig::with(snapshot, &no_delay());
    rig.send(&noise(4, 10 * MSS));
    assert_eq!(rig.spans(), full(0..10));
    rig
}

/// The same on a path of 40 ms, just as the first ACK is due.
fn distant() -> Rig {
    let mut rig = busy(&Snapshot { round_trip: ms(40), ..snapshot() });
    rig.wait(ms(40));
    rig
}

#[test]
fn a_lost_last_segment_costs_milliseconds() {
    let mut rig = Rig::new();
    rig.send(b"lost");
    rig.sent();
    rig.wait(ms(4));
    assert_eq!((rig.only().payload, rig.connection.info().retransmits), (b"lost".to_vec(), 1));
}

#[test]
fn a_lost_tail_is_sent_again_as_soon_as_the_probe_is_answered() {
    let mut rig = busy(&snapshot());
    rig.wait(ms(4));
    assert_eq!(rig.spans(), full(9..10));
    rig.wait(Duration::from_micros(20));
    sack(&mut rig, 0, &[(9, 10)]);
    assert_eq!(rig.spans(), full(0..2));
    sack(&mut rig, 2, &[(9, 10)]);
    assert_eq!(rig.spans(), full(2..5));
    sack(&mut rig, 5, &[(9, 10)]);
    assert_eq!((rig.spans(), rig.window()), (full(5..9), 14));
}

#[test]
fn without_sack_the_probe_is_the_oldest_segment_and_its_ack_shows_the_rest_lost() {
    let mut rig = busy(&Snapshot { sack: false, ..snapshot() });
    rig.wait(ms(4));
    let probe = rig.only();
    rig.wait(Duration::from_micros(20));
    rig.input(stamped(peer(0, at(1), b""), 1, probe.timestamps.unwrap().value));
    assert_eq!((probe.seq, rig.spans(), rig.window()), (0, full(1..3), 14));
}

#[test]
fn the_probe_is_new_data_if_only_the_congestion_window_held_that_back() {
    let mut rig = Rig::new();
    rig.send(&[0; 30 * MSS]);
    rig.sent();
    rig.wait(ms(4));
    assert_eq!((rig.spans(), rig.connection.info().retransmits), (full(20..21), 0));
}

#[test]
fn a_probe_costs_window_only_if_it_repaired_a_loss() {
    for (report, window) in [(&[][..], 14), (&[(0, 1)], 20)] {
        let mut rig = Rig::new();
        rig.send(&[0; MSS]);
        rig.wait(ms(5));
        sack(&mut rig, 1, report);
        rig.send(&[0; MSS]);
        sack(&mut rig, 2, &[]);
        assert_eq!(rig.window(), window);
    }
}

#[test]
fn one_sack_shows_a_loss_after_a_quarter_of_the_round_trip() {
    let mut rig = distant();
    sack(&mut rig, 0, &[(1, 2)]);
    rig.wait(ms(10) - Duration::from_nanos(1));
    rig.assert_silent();
    rig.wait(Duration::from_nanos(1));
    assert_eq!(rig.spans(), full(0..1));
}

#[test]
fn three_small_segments_beyond_a_gap_show_a_loss_at_once() {
    let mut rig = Rig::with(&Snapshot { round_trip: ms(40), ..snapshot() }, &no_delay());
    (0..4).for_each(|byte| rig.send(&[byte]));
    rig.wait(ms(40));
    for end in 2..=4 {
        rig.sent();
        rig.input(Segment { sack: &blocks(&[(1, end)]), ..peer(0, 0, b"") });
        assert_eq!(rig.connection.info().retransmits, u32::from(end == 4));
    }
    assert_eq!(rig.only().payload, [0]);
}

#[test]
fn once_the_path_has_reordered_three_sacks_are_not_enough() {
    let mut rig = distant();
    sack(&mut rig, 0, &[(1, 2)]);
    sack(&mut rig, 2, &[]);
    sack(&mut rig, 2, &[(3, 10)]);
    rig.wait(ms(9));
    rig.assert_silent();
    rig.wait(ms(1));
    assert_eq!(rig.spans(), full(2..3));
}

#[test]
fn a_lost_retransmission_is_found_without_a_timeout() {
    let mut rig = distant();
    sack(&mut rig, 0, &[(1, 10)]);
    rig.send(&[0; MSS]);
    assert_eq!(rig.spans(), [full(0..1), full(10..11)].concat());
    rig.wait(ms(40));
    sack(&mut rig, 0, &[(1, 11)]);
    assert_eq!((rig.spans(), rig.window()), (full(0..1), 14));
}

#[test]
fn a_retransmission_is_not_lost_because_older_data_arrives() {
    let mut rig = distant();
    for end in 4..=10 {
        sack(&mut rig, 0, &[(1, end)]);
        rig.wait(ms(5));
    }
    assert_eq!(rig.spans(), full(0..1));
}

#[test]
fn a_reported_duplicate_undoes_the_reduction_and_widens_the_reordering_window() {
    let mut rig = distant();
    sack(&mut rig, 0, &[(1, 10)]);
    sack(&mut rig, 10, &[]);
    assert_eq!((rig.spans(), rig.window()), (full(0..1), 14));
    sack(&mut rig, 10, &[(0, 1)]);
    assert_eq!(rig.window(), 20);
    rig.send(&[0; 5 * MSS]);
    rig.sent();
    rig.wait(ms(40));
    sack(&mut rig, 10, &[(11, 15)]);
    rig.wait(ms(19));
    rig.assert_silent();
    rig.wait(ms(1));
    assert_eq!(rig.spans(), full(10..11));
}

#[test]
fn a_reduction_stands_unless_every_retransmission_was_needless() {
    let mut rig = distant();
    sack(&mut rig, 0, &[(2, 10)]);
    sack(&mut rig, 10, &[]);
    sack(&mut rig, 10, &[(0, 1)]);
    sack(&mut rig, 10, &[(10, 11), (10, 12)]);
    assert_eq!((rig.spans(), rig.window()), (full(0..2), 14));
}

#[test]
fn an_old_echo_undoes_a_timeout() {
    let mut rig = busy(&snapshot());
    rig.wait(ms(300));
    assert_eq!(rig.window(), 1);
    rig.sent();
    rig.input(stamped(peer(0, at(2), b""), 1, OUR_CLOCK));
    assert_eq!((rig.spans(), rig.window()), (vec![], 20));
}

#[test]
fn neither_a_retransmission_nor_what_the_previous_owner_sent_is_timed() {
    let mut rig = Rig::with(&Snapshot { unacknowledged: vec![0; 10], ..snapshot() }, &no_delay());
    rig.wait(ms(1));
    rig.input(peer(0, 10, b""));
    rig.send(b"x");
    rig.wait(ms(5));
    rig.input(peer(0, 11, b""));
    assert_eq!(rig.connection.info().round_trip, snapshot().round_trip);
}

#[test]
fn a_peer_that_sacks_every_other_byte_still_gets_them_all() {
    let (mut rig, data) = (Rig::new(), noise(4, 20 * MSS));
    rig.send(&data);
    rig.wire.room = 0;
    for start in (1..data.len()).step_by(2).rev() {
        rig.input(Segment { sack: &blocks(&[(start, start + 1)]), ..peer(0, 0, b"") });
    }
    rig.wire.room = usize::MAX;
    rig.sent();
    let mut received = Vec::<u8>::new();
    for _ in 0..1000 {
        rig.wait(ms(1));
        for sent in rig.sent() {
            let known = received.len().checked_sub(sent.seq as usize);
            received.extend(known.and_then(|known| sent.payload.get(known..)).unwrap_or_default());
        }
        rig.input(peer(0, received.len() as isize, b""));
    }
    assert!(received == data);
}

#[test]
fn an_ack_that_is_only_late_costs_no_window() {
    let mut rig = busy(&snapshot());
    rig.wait(ms(40));
    assert_eq!(rig.spans(), [full(9..10), full(0..1), full(0..1)].concat());
    rig.input(stamped(peer(0, at(2), b""), 1, OUR_CLOCK));
    rig.assert_silent();
    assert!(rig.window() >= 20);
}

#[test]
fn a_round_trip_that_has_grown_is_learnt_despite_the_probes() {
    let mut rig = Rig::new();
    for round in 0..4 {
        rig.sent();
        rig.send(b"x");
        rig.wait(ms(50));
        rig.input(peer(0, round + 1, b""));
        for _ in 1..rig.wire.sent.len() {
            rig.input(Segment { sack: &blocks(&[(round as usize, round as usize + 1)]), ..peer(0, round + 1, b"") });
        }
    }
    assert_eq!(rig.spans(), [(3, 1)]);
}

#[test]
fn only_the_holes_between_sack_blocks_are_sent_again() {
    let mut rig = busy(&snapshot());
    sack(&mut rig, 0, &[(1, 2)]);
    rig.assert_silent();
    sack(&mut rig, 0, &[(5, 10), (1, 3)]);
    assert_eq!(rig.spans(), [full(0..1), full(3..5)].concat());
    sack(&mut rig, 3, &[(5, 10)]);
    sack(&mut rig, 10, &[]);
    assert_eq!((rig.spans(), rig.window()), (vec![], 14));
}

#[test]
fn what_the_peer_drops_after_a_sack_is_sent_again() {
    let mut rig = busy(&snapshot());
    sack(&mut rig, 0, &[(1, 10)]);
    assert_eq!(rig.spans(), full(0..1));
    sack(&mut rig, 1, &[]);
    assert_eq!(rig.spans(), full(1..10));
}

#[test]
fn without_sack_the_third_duplicate_and_each_partial_ack_resend_one_segment() {
    let mut rig = busy(&Snapshot { sack: false, ..snapshot() });
    for expected in [vec![], vec![], full(0..1), vec![]] {
        rig.input(peer(0, 0, b""));
        assert_eq!(rig.spans(), expected);
    }
    rig.input(peer(0, at(4), b""));
    assert_eq!((rig.spans(), rig.window()), (full(4..5), 14));
}

#[test]
fn a_long_silence_collapses_the_window_and_then_is_trouble() {
    let mut rig = busy(&snapshot());
    rig.wait(Duration::from_secs(1));
    assert_eq!((rig.window(), rig.connection.trouble()), (1, None));
    rig.wait(Duration::from_secs(2));
    assert_eq!(rig.spans(), [full(9..10), vec![(0, MSS); 8]].concat());
    assert_eq!(rig.connection.trouble(), Some(Trouble::Loss));
    rig.input(peer(0, at(1), b""));
    assert_eq!((rig.spans(), rig.connection.trouble()), (full(1..3), None));
}

#[test]
fn data_in_flight_keeps_a_timer_through_a_window_that_shuts_and_opens() {
    let mut rig = busy(&snapshot());
    rig.input(Segment { window: 0, ..peer(0, at(1), b"") });
    rig.wait(ms(100));
    rig.sent();
    rig.input(peer(0, at(1), b""));
    rig.wait(ms(12));
    assert_eq!(rig.spans(), [full(9..10), full(1..2)].concat());
}
