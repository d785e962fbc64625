//! Recovery from loss, and the congestion window.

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

fn segments_allowed(rig: &Rig) -> usize {
    rig.connection.info().congestion_window as usize / MSS
}

/// The peer acknowledges up to the segment `ack`, and holds the segments in `held`.
fn sack(rig: &mut Rig, ack: usize, held: &[(usize, usize)]) {
    let held: Vec<_> = held.iter().map(|(start, end)| (start * MSS, end * MSS)).collect();
    rig.input(Segment { sack: &blocks(&held), ..peer(0, at(ack), b"") });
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
    let probe = rig.only();
    rig.input(stamped(peer(0, at(1), b""), 1, probe.timestamps.unwrap().value));
    let sent = rig.sent();
    assert_eq!(sent.into_iter().flat_map(|sent| sent.payload).collect::<Vec<_>>(), noise(4, 10 * MSS)[MSS..]);
    assert_eq!(segments_allowed(&rig), 10);
}

#[test]
fn an_ack_that_is_only_late_costs_no_window() {
    let mut rig = busy(&snapshot());
    rig.wait(ms(40));
    assert_eq!(rig.spans(), [(0, MSS); 3]);
    rig.input(stamped(peer(0, at(2), b""), 1, OUR_CLOCK));
    rig.assert_silent();
    assert!(segments_allowed(&rig) >= 20);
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
    assert_eq!((rig.spans(), segments_allowed(&rig)), (vec![], 10));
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
    assert_eq!((rig.spans(), segments_allowed(&rig)), (full(4..5), 10));
}

#[test]
fn a_long_silence_collapses_the_window_and_then_is_trouble() {
    let mut rig = busy(&snapshot());
    rig.wait(Duration::from_secs(1));
    assert_eq!((segments_allowed(&rig), rig.connection.trouble()), (1, None));
    rig.wait(Duration::from_secs(2));
    assert_eq!((rig.spans(), rig.connection.trouble()), (vec![(0, MSS); 9], Some(Trouble::Loss)));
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
    rig.wait(ms(4));
    assert_eq!(rig.spans(), full(1..2));
}

#[test]
fn the_window_is_inherited_and_grows_only_while_it_is_used() {
    let mut rig = Rig::new();
    rig.send(&[0; 30 * MSS]);
    assert_eq!(rig.spans(), full(0..20));
    rig.input(peer(0, at(20), b""));
    assert_eq!((rig.spans(), segments_allowed(&rig)), (full(20..30), 40));
    rig.input(peer(0, at(30), b""));
    assert_eq!(segments_allowed(&rig), 40);
}
