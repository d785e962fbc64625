//! How much of a link a bulk transfer gets, in virtual time.

use std::io::IoSlice;
use std::time::Duration;

use sidelane_flow::{Options, Snapshot, Time};

use super::link::{Link, Quality};
use super::rig::{MSS, buffers, ms, snapshot};
use super::{Frames, PATH, flow, for_each_seed, noise, segment};
use crate::Connection;

/// 100 Mbit/s and a round trip of 10 ms, behind a queue of as much.
const METRO: Quality =
    Quality { loss: 0, duplication: 0, reordering: 0, lateness: 0, delay: 5_000_000, byte_time: 80, queue: 10_000_000 };

/// The same rate with a round trip of 100 ms, so that the path holds 1.2 MB.
const OCEAN: Quality = Quality { delay: 50_000_000, queue: 200_000_000, ..METRO };

struct Outcome {
    /// In bytes a second.
    goodput: f64,
    /// The goodput as a share of what the link can carry.
    share: f64,
    /// The segments that the link lost, and those that were sent again.
    lost: u32,
    resent: u32,
    /// The window that the receiver ended with.
    window: u32,
}

/// Sends as fast as it can for `span`, to a reader that keeps up and checks every byte.
fn transfer(seed: u64, quality: Quality, sack: bool, span: Duration) -> Outcome {
    let round_trip = Duration::from_nanos(2 * quality.delay);
    transfer_with(seed, quality, &Snapshot { sack, round_trip, ..snapshot() }, &Options::default(), span)
}

fn transfer_with(seed: u64, quality: Quality, like: &Snapshot, options: &Options, span: Duration) -> Outcome {
    let (snd_una, rcv_nxt) = (seed as u32, seed as u32);
    let snapshot = Snapshot { snd_una, rcv_nxt, snd_wnd: 1024, congestion_window: 0, ..like.clone() };
    let mut ends = [flow(false), flow(false).reversed()]
        .map(|flow| Connection::adopt(flow, &PATH, &snapshot, options, Time(0)).unwrap());
    // The stream repeats after a prime number of bytes.
    const PERIOD: usize = 65_521;
    let stream = noise(seed, PERIOD).repeat(2);
    let (mut link, mut wire, mut deadlines) = (Link::new(seed, quality), Frames::new(), [Time(0); 2]);
    let (mut now, mut written, mut read) = (Time(0), 0, 0);
    while now < Time(0) + span {
        let arrival = link.receive(now);
        let us = arrival.as_ref().map_or(usize::from(deadlines[1] <= now), |(to, _)| *to);
        if let Some((_, frame)) = arrival {
            ends[us].input(&segment(&frame), now, &mut wire);
        }
        while us == 0 && ends[0].writable() {
            written += ends[0].send(&[IoSlice::new(&stream[written % PERIOD..][..PERIOD])], false, now, &mut wire);
        }
        while ends[us].unread() > 0 {
            read += ends[us].recv_with(|bytes| {
                let len = bytes.len().min(PERIOD);
                assert!(bytes[..len] == stream[read % PERIOD..][..len], "wrong bytes at {read}");
                len
            });
        }
        deadlines[us] = ends[us].poll(now, &mut wire);
        assert_eq!(ends[us].trouble(), None);
        wire.sent.drain(..).for_each(|frame| link.send(1 - us, frame, now));
        now = link.next_arrival().min(deadlines[0]).min(deadlines[1]);
    }
    let (goodput, lost, resent) = (read as f64 / span.as_secs_f64(), link.lost[1], ends[0].info().retransmits);
    let share = goodput / (1e9 / quality.byte_time as f64 * MSS as f64 / 1514.0);
    println!("{quality:?}: {:.1} Mbit/s, share {share:.3}, {lost} lost, {resent} sent again", goodput * 8e-6);
    Outcome { goodput, share, lost, resent, window: ends[0].info().snd_wnd }
}

#[test]
fn a_clean_link_is_filled_and_its_shallow_queue_costs_little() {
    // Slow start overshoots by more holes than NewReno can repair without a timeout.
    for (sack, share) in [(true, 0.95), (false, 0.6)] {
        let outcome = transfer(0, Quality { queue: 5_000_000, ..METRO }, sack, ms(3000));
        assert!(outcome.share > share && outcome.lost > 0);
    }
}

#[test]
fn both_buffers_grow_to_fill_a_long_path_whether_or_not_its_round_trip_is_known() {
    for round_trip in [ms(100), Duration::ZERO] {
        let outcome = transfer_with(0, OCEAN, &Snapshot { round_trip, ..snapshot() }, &Options::default(), ms(3000));
        // Slow start takes the first second.
        assert!(outcome.share > 0.6 && (1_200_000..4_000_000).contains(&outcome.window));
    }
}

#[test]
fn a_short_path_keeps_the_first_window() {
    let outcome = transfer(0, Quality { delay: 20_000, byte_time: 1, ..METRO }, true, ms(10));
    assert!(outcome.share > 0.9 && outcome.window == 256 << 10);
}

#[test]
fn a_buffer_that_the_application_chose_bounds_what_a_round_trip_carries() {
    for (send, receive) in [(100_000, 2 << 20), (2 << 20, 100_000), (2 << 20, 400_000)] {
        let like = Snapshot { round_trip: ms(100), ..snapshot() };
        let outcome = transfer_with(0, OCEAN, &like, &buffers(send, receive), ms(3000));
        let share = outcome.goodput * 0.1 / f64::from(send.min(receive));
        assert!((0.6..1.0).contains(&share) && outcome.window <= receive, "{share}");
    }
}

#[test]
fn random_loss_leaves_what_reno_would_get_and_only_the_lost_is_sent_again() {
    for_each_seed(1, |seed| {
        for (loss, sack) in [(10, true), (10, false), (50, true)] {
            let outcome = transfer(seed, Quality { loss, ..METRO }, sack, ms(5000));
            // The formula of Mathis and others, which knows no timeouts.
            let chance = f64::from(loss) / 1000.0;
            let reno = MSS as f64 / 0.01 * (1.5 / chance).sqrt();
            assert!(outcome.goodput > 0.7 * reno);
            assert!(!sack || outcome.resent <= outcome.lost + outcome.lost / 8 + 2);
        }
    });
}

#[test]
fn reordering_and_duplication_are_not_taken_for_loss() {
    for_each_seed(1, |seed| {
        for (reordering, lateness, duplication) in [(100, 2_000_000, 0), (20, 8_000_000, 0), (0, 0, 100)] {
            let quality = Quality { reordering, lateness, duplication, queue: 50_000_000, ..METRO };
            let outcome = transfer(seed, quality, true, ms(1000));
            assert!(outcome.share > 0.85 && outcome.resent < 20);
        }
    });
}
