//! What is accepted from the peer, and how it is acknowledged.

use std::time::Duration;

use sidelane_flow::{Ending, Options, Snapshot};

use super::noise;
use super::rig::*;
use crate::segment::{ACK, FIN, RST, SYN, URG};
use crate::{Segment, Trouble};

fn flagged(segment: Segment<'_>, flags: u8) -> Segment<'_> {
    Segment { flags, ..segment }
}

fn small_buffer() -> Rig {
    Rig::with(&snapshot(), &buffers(100_000, 4096))
}

#[test]
fn the_ack_rides_on_the_reply() {
    let mut rig = Rig::new();
    for round in 0..3 {
        let mut buffer = [0; 8];
        let request = peer(4 * round, 4 * round, b"ping");
        assert_eq!(rig.connection.input_into(&request, &mut buffer, rig.now, &mut rig.wire), 4);
        assert!(buffer.starts_with(b"ping") && !rig.connection.wants_poll());
        rig.send(b"pong");
        rig.wait(ms(1));
        let reply = rig.only();
        assert_eq!((reply.seq, reply.ack, &reply.payload[..]), (4 * round, 4 * round + 4, &b"pong"[..]));
    }
}

#[test]
fn prediction_never_overtakes_unread_bytes_or_overruns_the_buffer() {
    let mut rig = Rig::new();
    assert_eq!(rig.connection.input_into(&peer(0, 0, b"abc"), &mut [0; 2], rig.now, &mut rig.wire), 0);
    assert_eq!(rig.connection.input_into(&peer(3, 0, b"d"), &mut [0; 2], rig.now, &mut rig.wire), 0);
    assert_eq!(rig.read(), b"abcd");
}

#[test]
fn a_predicted_segment_releases_held_data_without_a_poll() {
    let mut rig = Rig::with(&snapshot(), &Options::default());
    rig.send(b"a");
    rig.send(b"b");
    assert_eq!(rig.connection.input_into(&peer(0, 1, b"x"), &mut [0], rig.now, &mut rig.wire), 1);
    assert_eq!(rig.spans(), [(0, 1), (1, 1)]);
}

#[test]
fn without_a_reply_the_ack_leaves_within_a_millisecond_or_on_demand() {
    let mut rig = Rig::new();
    rig.input(peer(0, 0, b"a"));
    rig.wait(Duration::from_micros(100));
    rig.assert_silent();
    rig.wait(Duration::from_micros(900));
    assert_eq!(rig.only().ack, 1);
    rig.input(peer(1, 0, b"b"));
    rig.connection.quick_ack();
    rig.poll();
    assert_eq!(rig.only().ack, 2);
}

#[test]
fn the_ack_of_a_request_waits_until_that_is_read_but_not_for_long() {
    for is_read in [true, false] {
        let mut rig = Rig::new();
        rig.send(b"pong");
        rig.only();
        rig.input(peer(0, 4, b"ping"));
        rig.wait(ms(15));
        rig.assert_silent();
        if is_read {
            rig.read();
            rig.poll();
            rig.assert_silent();
            rig.wait(Duration::from_micros(500));
        } else {
            rig.wait(ms(6));
        }
        assert_eq!(rig.only().ack, 4);
    }
}

#[test]
fn a_late_answer_carries_the_ack_though_it_is_written_under_a_cork() {
    let mut rig = Rig::new();
    rig.send(b"pong");
    rig.only();
    rig.input(peer(0, 4, b"ping"));
    rig.wait(ms(2));
    rig.read();
    rig.connection.set_options(&Options { cork: true, ..Options::default() });
    rig.poll();
    rig.send(b"head");
    rig.send(b"body");
    rig.connection.set_options(&Options::default());
    rig.poll();
    let answer = rig.only();
    assert_eq!((answer.ack, answer.payload.len()), (4, 8));
}

#[test]
fn a_second_full_segment_is_acknowledged_at_once() {
    let mut rig = Rig::new();
    rig.input(peer(0, 0, &[1; MSS]));
    rig.assert_silent();
    rig.connection.input(&peer(at(1), 0, &[2; MSS]), rig.now, &mut rig.wire);
    assert!(rig.connection.wants_poll());
    rig.poll();
    assert_eq!(rig.only().ack, at(2));
}

#[test]
fn unsplit_segments_fill_the_whole_window_again_and_again() {
    let (mut rig, data) = (Rig::new(), noise(1, 256 << 10));
    for round in 0..3 {
        for (index, piece) in data.chunks(65_000).enumerate() {
            rig.input(peer((round * data.len() + index * 65_000) as isize, 0, piece));
        }
        rig.wait(ms(1));
        assert_eq!(rig.sent().last().unwrap().window, 0);
        assert!(rig.read() == data && rig.connection.wants_poll());
        rig.poll();
        assert_eq!(rig.only().window, data.len());
    }
}

#[test]
fn the_window_doubles_with_what_is_read_in_a_round_trip_up_to_6_mb() {
    let mut rig = Rig::with(&Snapshot { round_trip: ms(50), ..snapshot() }, &no_delay());
    let (mut seq, mut windows) = (0, vec![256 << 10]);
    for ack in 0..12 {
        rig.wait(ms(50));
        for _ in 0..windows[windows.len() - 1] >> 15 {
            rig.connection.input_into(&peer(seq, ack, &[0; 1 << 15]), &mut [0; 1 << 15], rig.now, &mut rig.wire);
            seq += 1 << 15;
        }
        rig.connection.input(&peer(seq - 1, ack, &[0; 2]), rig.now, &mut rig.wire);
        seq += rig.read().len() as isize;
        rig.poll();
        rig.send(b"x");
        rig.input(peer(seq, ack + 1, b""));
        windows.push(rig.sent().last().unwrap().window);
    }
    windows.dedup();
    assert_eq!(windows, [256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20, 6 << 20]);
}

#[test]
fn a_buffer_that_is_chosen_later_opens_the_window_at_once_and_never_takes_it_back() {
    let mut rig = Rig::new();
    rig.set_options(buffers(100_000, 1 << 20));
    assert_eq!(rig.only().window, 1 << 20);
    rig.set_options(buffers(100_000, 8192));
    rig.input(peer(0, 0, &noise(1, (1 << 20) - 1024)));
    assert_eq!((rig.only().window, rig.read().len()), (1024, (1 << 20) - 1024));
    rig.poll();
    assert_eq!(rig.only().window, 8192);
}

#[test]
fn gaps_and_duplicates_are_reported_at_once() {
    let mut rig = Rig::new();
    rig.input(peer(4, 0, b"ef"));
    assert_eq!(rig.only().sack, [(4, 6)]);
    rig.input(peer(0, 0, b"ab"));
    assert!(matches!(rig.only(), Sent { ack: 2, sack, .. } if sack == [(4, 6)]));
    rig.input(peer(1, 0, b"bcd"));
    assert!(matches!(rig.only(), Sent { ack: 6, sack, .. } if sack == [(1, 2)]));
    rig.input(peer(0, 0, b"XX"));
    assert!(matches!(rig.only(), Sent { ack: 6, sack, .. } if sack == [(0, 2)]));
    assert_eq!(rig.read(), b"abcdef");
}

#[test]
fn sack_blocks_come_latest_first_and_as_many_as_fit() {
    for (timestamp, fitting) in [(Some(1), 3), (None, 4)] {
        let mut rig = Rig::with(&Snapshot { timestamp, ..snapshot() }, &no_delay());
        let mut report = |seq, len| {
            rig.input(peer(seq, 0, &vec![0; len]));
            rig.only().sack
        };
        for seq in [10, 50, 30, 20, 40, 41, 42, 43] {
            report(seq, 1);
        }
        assert_eq!(report(44, 1), [(40, 45), (20, 21), (30, 31), (50, 51)][..fitting]);
        assert_eq!(report(21, 9), [(20, 31), (40, 45), (50, 51), (10, 11)][..fitting]);
        assert_eq!(report(0, 10), [(20, 31), (40, 45), (50, 51)]);
    }
}

#[test]
fn a_duplicate_beyond_a_gap_is_reported_once_and_before_its_block() {
    let mut rig = Rig::new();
    rig.input(peer(10, 0, b"abcd"));
    rig.input(peer(20, 0, b"x"));
    rig.sent();
    rig.input(peer(12, 0, b"cde"));
    assert_eq!(rig.only().sack, [(12, 14), (10, 15), (20, 21)]);
    rig.input(peer(21, 0, b"y"));
    assert_eq!(rig.only().sack, [(20, 22), (10, 15)]);
}

#[test]
fn a_segment_that_opens_one_gap_too_many_is_neither_kept_nor_reported() {
    let (mut rig, data) = (Rig::new(), noise(1, 66));
    for at in (1..66).step_by(2) {
        rig.input(peer(at as isize, 0, &data[at..=at]));
        assert_eq!(rig.only().sack[0].0, at.min(63) as isize);
    }
    for at in (0..66).step_by(2) {
        rig.input(peer(at as isize, 0, &data[at..=at]));
    }
    assert_eq!(rig.read(), data[..65]);
}

#[test]
fn what_is_held_beyond_a_gap_survives_the_growth_of_the_buffer_and_a_long_wait() {
    let (mut rig, data) = (Rig::with(&Snapshot { rcv_wnd: 1 << 20, ..snapshot() }, &no_delay()), noise(1, 600_000));
    let arrive = |rig: &mut Rig, from: usize, to: usize| rig.input(peer(from as isize, 0, &data[from..to]));
    arrive(&mut rig, 0, 3000);
    assert_eq!(rig.connection.recv_with(|_| 2999), 2999);
    for (from, to) in [(4000, 5000), (5000, 200_000), (200_000, 600_000)] {
        arrive(&mut rig, from, to);
    }
    rig.wait(Duration::from_secs(60));
    arrive(&mut rig, 3000, 4000);
    assert!(rig.read() == data[2999..]);
}

#[test]
fn a_fin_behind_trimmed_data_is_not_taken() {
    let (mut rig, data) = (small_buffer(), noise(2, 5000));
    rig.input(flagged(peer(0, 0, &data), ACK | FIN));
    assert_eq!((rig.only().ack, rig.connection.ending()), (4096, Ending::Open));
    assert_eq!(rig.read(), data[..4096]);
    rig.poll();
    rig.input(flagged(peer(0, 0, &data), ACK | FIN));
    assert_eq!((rig.read(), rig.connection.ending()), (data[4096..].to_vec(), Ending::Closed));
}

#[test]
fn a_fin_beyond_a_gap_waits_for_it_and_needs_no_window() {
    let mut rig = small_buffer();
    rig.input(flagged(peer(4096, 0, b""), ACK | FIN));
    assert_eq!((rig.only().ack, rig.connection.ending()), (0, Ending::Open));
    rig.input(peer(0, 0, &[7; 4096]));
    assert_eq!((rig.only().ack, rig.connection.ending()), (4097, Ending::Closed));
}

#[test]
fn after_a_fin_unread_bytes_last_and_sending_goes_on() {
    let mut rig = Rig::new();
    rig.input(flagged(peer(0, 0, &[7; 5000]), ACK | FIN));
    rig.input(peer(5001, 0, b"late"));
    rig.wait(Duration::from_secs(600));
    rig.sent();
    rig.send(b"answer");
    assert_eq!(rig.only().ack, 5001);
    rig.input(peer(5001, 6, b""));
    let snapshot = rig.export();
    assert_eq!((snapshot.ending, snapshot.rcv_nxt), (Ending::Closed, THEIRS.wrapping_add(5000)));
    assert_eq!((snapshot.unread, snapshot.unacknowledged), (vec![7; 5000], vec![]));
}

#[test]
fn only_a_reset_with_the_exact_number_is_taken() {
    let mut rig = Rig::new();
    rig.input(peer(0, 0, &[7; 5000]));
    rig.sent();
    rig.input(flagged(peer(1 << 20, 0, b""), RST));
    rig.assert_silent();
    rig.input(flagged(peer(5001, 0, b""), RST));
    assert_eq!((rig.only().ack, rig.connection.ending()), (5000, Ending::Open));
    rig.input(flagged(peer(5000, 0, b""), RST));
    assert_eq!(rig.connection.ending(), Ending::Reset { closed: false });
    assert_eq!(rig.write(b"x", false), 0);
    rig.assert_silent();
    assert_eq!(rig.connection.recv_with(|_| 1), 1);
    assert_eq!(rig.export().unread, [7; 4999]);
}

#[test]
fn a_reset_after_a_fin_may_carry_either_number() {
    for seq in [0, 1] {
        let mut rig = Rig::new();
        rig.input(flagged(peer(0, 0, b""), ACK | FIN));
        rig.input(flagged(peer(seq, 0, b""), RST));
        assert_eq!(rig.connection.ending(), Ending::Reset { closed: true });
    }
}

#[test]
fn a_syn_an_impossible_ack_and_a_probe_each_draw_one_ack_and_change_nothing() {
    let syn = flagged(peer(0, 0, b"x"), SYN);
    for segment in [syn, peer(0, 1, b"x"), peer(0, -1 << 20, b"x"), peer(-1, 0, b""), peer(-1 << 30, 9, b"")] {
        let mut rig = Rig::new();
        rig.input(segment);
        assert!(matches!(rig.only(), Sent { seq: 0, ack: 0, flags: ACK, .. }));
        rig.input(segment);
        rig.assert_silent();
        rig.wait(ms(4));
        rig.input(segment);
        assert_eq!((rig.only().ack, rig.connection.unread(), rig.connection.ending()), (0, 0, Ending::Open));
    }
}

#[test]
fn an_old_ack_does_not_cost_a_segment_its_data() {
    let mut rig = Rig::new();
    rig.send(b"hello");
    rig.input(peer(0, 5, b""));
    rig.input(Segment { window: 0, ..peer(0, 2, &[7; 5000]) });
    assert_eq!((rig.read(), rig.connection.info().snd_wnd), (vec![7; 5000], 1000 << SCALE));
}

#[test]
fn an_old_timestamp_is_rejected_across_the_wrap_until_it_means_nothing() {
    let mut rig = Rig::new();
    rig.input(stamped(peer(0, 0, b"a"), u32::MAX - 5, 0));
    rig.wait(ms(1));
    rig.input(stamped(peer(1, 0, b"b"), 5, 0));
    rig.input(stamped(peer(2, 0, b"X"), u32::MAX - 4, 0));
    assert_eq!((rig.read(), rig.sent().last().unwrap().ack), (b"ab".to_vec(), 2));
    rig.wait(Duration::from_secs(25 * 86_400));
    rig.input(stamped(peer(2, 0, b"c"), u32::MAX - 100, 0));
    assert_eq!(rig.read(), b"c");
}

#[test]
fn a_delayed_ack_echoes_the_earliest_timestamp_that_it_covers() {
    let mut rig = Rig::new();
    rig.input(stamped(peer(0, 0, b"a"), 100, 0));
    rig.input(stamped(peer(1, 0, b"b"), 101, 0));
    rig.wait(ms(1));
    assert_eq!(rig.only().timestamps.unwrap().echo, 100);
}

#[test]
fn urgent_data_is_left_to_the_next_owner() {
    let mut rig = Rig::new();
    rig.input(flagged(peer(0, 0, b"!"), ACK | URG));
    assert_eq!((rig.connection.trouble(), rig.connection.unread()), (Some(Trouble::Urgent), 0));
    assert_eq!(rig.export().rcv_nxt, THEIRS);
}
