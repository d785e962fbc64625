//! How the congestion window moves.

use std::time::Duration;

use sidelane_flow::{Options, Snapshot, Time};

use super::rig::*;
use crate::tcp::cubic::Cubic;

const ROUND_TRIP: Duration = Duration::from_millis(100);

/// Acknowledges a window's worth in each round, a segment at a time, and returns the segments that it ends with.
fn rounds(cubic: &mut Cubic, now: &mut Time, count: usize, round_trip: Duration) -> usize {
    for _ in 0..count {
        let segments = cubic.window() / MSS;
        for _ in 0..segments {
            *now = *now + round_trip / segments as u32;
            cubic.grow(MSS, segments.max(cubic.window() / MSS) * MSS, Some(round_trip), round_trip, *now);
        }
    }
    cubic.window() / MSS
}

fn after_loss_at(segments: usize) -> (Cubic, Time) {
    let mut cubic = Cubic::new(segments * MSS, MSS);
    cubic.reduce();
    (cubic, Time(0))
}

#[test]
fn the_window_is_inherited_and_grows_only_while_it_is_used() {
    let mut rig = Rig::new();
    rig.send(&[0; 30 * MSS]);
    assert_eq!(rig.spans(), full(0..20));
    rig.input(peer(0, at(20), b""));
    assert_eq!((rig.spans(), rig.window()), (full(20..30), 40));
    rig.input(peer(0, at(30), b""));
    assert_eq!(rig.window(), 40);
}

#[test]
fn a_batch_of_acks_counts_in_full() {
    let mut rig = Rig::new();
    rig.send(&[0; 20 * MSS]);
    for index in 1..=20 {
        rig.connection.input(&peer(0, at(index), b""), rig.now, &mut rig.wire);
    }
    assert_eq!(rig.window(), 40);
}

#[test]
fn in_recovery_seven_segments_go_out_for_ten_that_arrive() {
    let snapshot = Snapshot { congestion_window: 80 * MSS as u32, ..snapshot() };
    let mut rig = Rig::with(&snapshot, &Options { send_buffer: 1 << 20, ..no_delay() });
    rig.send(&[0; 200 * MSS]);
    rig.sent();
    let mut sent = Vec::new();
    for end in 4..44 {
        rig.input(crate::Segment { window: 4000, sack: &blocks(&[(MSS, end * MSS)]), ..peer(0, 0, b"") });
        sent.push(rig.sent().len());
    }
    assert_eq!((rig.window(), sent[0]), (56, 2));
    assert!(sent[1..].windows(10).all(|ten| ten.iter().sum::<usize>() == 7 && !ten.contains(&2)), "{sent:?}");
}

#[test]
fn after_a_loss_the_window_follows_the_cubic_curve() {
    let (mut cubic, mut now) = after_loss_at(1000);
    assert_eq!(cubic.window(), 700 * MSS);
    let to_plateau = (300.0f64 / 0.4).cbrt();
    for second in 1..=16 {
        let expected = 0.4 * (f64::from(second) - to_plateau).powi(3) + 1000.0;
        let window = rounds(&mut cubic, &mut now, 10, ROUND_TRIP) as f64;
        assert!((window - expected).abs() < 5.0, "{window} after {second} s, not {expected}");
    }
}

#[test]
fn on_a_short_path_the_window_grows_as_fast_as_renos() {
    let (mut cubic, mut now) = after_loss_at(100);
    assert_eq!(rounds(&mut cubic, &mut now, 50, ms(1)), 96);
    assert_eq!(rounds(&mut cubic, &mut now, 50, ms(1)), 142);
}

#[test]
fn a_loss_short_of_the_plateau_lowers_it() {
    let (mut cubic, mut now) = after_loss_at(1000);
    cubic.reduce();
    assert_eq!(rounds(&mut cubic, &mut now, 64, ROUND_TRIP).abs_diff(595) / 2, 0);
}

#[test]
fn time_in_which_the_window_is_not_used_does_not_count() {
    let [busy, paused] = [0, 60_000].map(|pause| {
        let (mut cubic, mut now) = after_loss_at(1000);
        rounds(&mut cubic, &mut now, 10, ROUND_TRIP);
        rounds(&mut cubic, &mut (now + ms(pause)), 40, ROUND_TRIP)
    });
    assert!(paused.abs_diff(busy) < 10, "{paused} against {busy}");
}

#[test]
fn a_round_trip_that_rises_ends_slow_start_unless_it_falls_again() {
    let [high, fallen] = [120, 100].map(|later| {
        let (mut cubic, mut now) = (Cubic::new(0, MSS), Time(0));
        assert_eq!(rounds(&mut cubic, &mut now, 2, ROUND_TRIP), 40);
        rounds(&mut cubic, &mut now, 2, ms(120));
        [4, 1].map(|count| rounds(&mut cubic, &mut now, count, ms(later)))
    });
    assert!(high[1] < 200 && high[1] - high[0] <= 2, "{high:?}");
    assert!(fallen[1] >= 2 * fallen[0], "{fallen:?}");
}

#[test]
fn a_window_that_has_long_been_unused_starts_again() {
    let mut rig = Rig::new();
    rig.send(&[0; 20 * MSS]);
    rig.input(peer(0, at(20), b""));
    rig.wait(Duration::from_secs(19));
    assert_eq!(rig.window(), 40);
    rig.wait(Duration::from_secs(1));
    assert_eq!((rig.window(), rig.deadline), (10, Time::NEVER));
}
