//! When bytes go out, and what the socket options do.

use std::io::IoSlice;
use std::time::Duration;

use sidelane_flow::{KeepAlive, Options, Snapshot, Time};

use super::noise;
use super::rig::*;
use crate::segment::{ACK, FIN, RST};
use crate::{Segment, Trouble};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn only_a_small_segment_in_flight_holds_back_another() {
    let mut rig = Rig::with(&snapshot(), &Options::default());
    rig.send(&[0; MSS + 10]);
    assert_eq!(rig.spans(), [(0, MSS), (at(1), 10)]);
    rig.send(b"ab");
    rig.send(b"cd");
    rig.input(peer(0, at(1), b""));
    assert_eq!((rig.spans(), rig.connection.unsent(), rig.connection.queued()), (vec![], 4, 14));
    rig.input(peer(0, at(1) + 10, b""));
    assert_eq!(rig.only().payload, b"abcd");
    rig.send(b"e");
    rig.set_options(no_delay());
    assert_eq!(rig.only().payload, b"e");
}

#[test]
fn the_end_of_the_ring_does_not_cut_a_segment() {
    for before_end in [9, 10] {
        let queued = Snapshot { unacknowledged: vec![0; (256 << 10) - before_end], snd_wnd: 1 << 20, ..snapshot() };
        let mut rig = Rig::with(&queued, &Options::default());
        rig.input(peer(0, queued.unacknowledged.len() as isize - 1, b""));
        rig.write(&noise(1, 20), true);
        rig.send(&noise(2, 10));
        assert_eq!(rig.only().payload, [noise(1, 20), noise(2, 10)].concat());
    }
}

#[test]
fn the_cork_and_more_hold_a_partial_segment_for_200_ms() {
    for (cork, more) in [(true, false), (false, true)] {
        let mut rig = Rig::with(&snapshot(), &Options { cork, ..no_delay() });
        rig.write(&[0; MSS + 1], more);
        assert_eq!(rig.spans(), full(0..1));
        rig.input(peer(0, at(1), b""));
        rig.wait(ms(199));
        rig.write(b"b", more);
        rig.assert_silent();
        rig.wait(ms(1));
        assert_eq!(rig.spans(), [(at(1), 2)]);
        rig.write(b"c", more);
        rig.assert_silent();
        rig.set_options(no_delay());
        if more {
            rig.send(b"");
        }
        assert_eq!(rig.only().payload, b"c");
    }
}

#[test]
fn a_sliver_of_window_is_not_filled_while_an_ack_is_to_come() {
    let mut rig = Rig::with(&Snapshot { snd_wnd: 2 * MSS as u32 + 100, ..snapshot() }, &no_delay());
    rig.send(&[0; 10 * MSS]);
    assert_eq!(rig.spans(), full(0..2));
    rig.input(Segment { window: 1, ..peer(0, at(2), b"") });
    assert_eq!(rig.spans(), [(at(2), 128)]);
}

#[test]
fn a_shut_window_is_probed_for_as_long_as_the_peer_answers() {
    let mut rig = Rig::with(&Snapshot { snd_wnd: 0, ..snapshot() }, &no_delay());
    rig.send(b"waiting");
    for _ in 0..100 {
        rig.wait(ms(500));
        let probes = rig.spans();
        assert!((1..8).contains(&probes.len()) && probes.iter().all(|&probe| probe == (-1, 0)), "{probes:?}");
        rig.input(Segment { window: 0, ..peer(0, 0, b"") });
        assert_eq!(rig.connection.trouble(), None);
    }
    rig.wait(2 * SECOND);
    assert_eq!(rig.connection.trouble(), Some(Trouble::Loss));
    rig.sent();
    rig.input(peer(0, 0, b""));
    assert_eq!((rig.only().payload, rig.connection.trouble()), (b"waiting".to_vec(), None));
}

#[test]
fn a_shut_window_behind_the_peers_fin_is_probed_and_may_still_open() {
    let mut rig = Rig::with(&Snapshot { snd_wnd: 0, ..snapshot() }, &no_delay());
    rig.send(b"waiting");
    rig.input(Segment { window: 0, flags: ACK | FIN, ..peer(0, 0, b"") });
    rig.sent();
    rig.wait(ms(500));
    let probes = rig.spans();
    assert!((1..8).contains(&probes.len()) && probes.iter().all(|&probe| probe == (-1, 0)), "{probes:?}");
    rig.input(peer(1, 0, b""));
    let sent = rig.only();
    assert_eq!((sent.payload, sent.flags & FIN), (b"waiting".to_vec(), 0));
}

#[test]
fn a_full_wire_loses_nothing_and_is_retried_soon() {
    let (mut rig, data) = (Rig::new(), noise(3, 10 * MSS));
    rig.wire.room = 3;
    rig.send(&data);
    assert!(rig.deadline <= rig.now + Duration::from_micros(100));
    rig.wire.room = usize::MAX;
    rig.wait(Duration::from_micros(100));
    assert_eq!(rig.sent().into_iter().flat_map(|sent| sent.payload).collect::<Vec<_>>(), data);
    assert_eq!(rig.connection.info().retransmits, 0);
}

#[test]
fn a_wire_that_stays_full_is_trouble() {
    let mut rig = Rig::new();
    rig.wire.room = 0;
    rig.send(b"x");
    rig.wait(3 * SECOND);
    assert_eq!(rig.connection.trouble(), Some(Trouble::Loss));
}

#[test]
fn a_stale_clock_at_the_send_does_not_shorten_the_timer() {
    let mut rig = Rig::new();
    let stale = rig.now;
    rig.wait(SECOND);
    rig.connection.send(&[IoSlice::new(b"x")], false, stale, &mut rig.wire);
    rig.poll();
    assert_eq!((rig.spans(), rig.deadline), (vec![(0, 1)], rig.now + ms(4)));
    rig.wait(Duration::from_micros(20));
    rig.input(peer(0, 1, b""));
    assert_eq!((rig.connection.info().round_trip, rig.deadline), (Duration::from_micros(20), Time::NEVER));
}

#[test]
fn a_full_buffer_is_writable_again_once_a_third_is_free() {
    let mut rig = Rig::with(&snapshot(), &buffers(30_000, 100_000));
    assert_eq!((rig.write(&[0; 40_000], false), rig.write(b"x", false)), (30_000, 0));
    rig.input(peer(0, 9_000, b""));
    assert!(!rig.connection.writable());
    rig.input(peer(0, 10_000, b""));
    assert!(rig.connection.writable());
}

#[test]
fn keep_alive_probes_and_gives_up_as_configured() {
    let keep_alive = KeepAlive { enabled: true, idle: 10 * SECOND, interval: SECOND, probes: 3 };
    let mut rig = Rig::with(&snapshot(), &Options { keep_alive, ..no_delay() });
    rig.wait(10 * SECOND);
    assert_eq!(rig.spans(), [(-1, 0)]);
    rig.input(peer(0, 0, b""));
    rig.wait(13 * SECOND - ms(1));
    assert_eq!((rig.spans(), rig.connection.trouble()), (vec![(-1, 0); 3], None));
    rig.wait(ms(1));
    assert_eq!((rig.connection.trouble(), rig.deadline), (Some(Trouble::TimedOut), Time::NEVER));
}

#[test]
fn the_user_timeout_spares_an_idle_connection() {
    let mut rig = Rig::with(&snapshot(), &Options { user_timeout: Some(ms(300)), ..no_delay() });
    rig.wait(3600 * SECOND);
    rig.send(b"x");
    rig.wait(ms(299));
    assert_eq!(rig.connection.trouble(), None);
    rig.wait(ms(1));
    assert_eq!(rig.connection.trouble(), Some(Trouble::TimedOut));
}

#[test]
fn the_traffic_class_and_hop_limit_reach_the_header_without_ecn() {
    let mut rig = Rig::new();
    rig.set_options(Options { traffic_class: 0xbb, hop_limit: 9, ..no_delay() });
    rig.send(b"x");
    assert_eq!((rig.wire.sent[0][15], rig.wire.sent[0][22]), (0xb8, 9));
    assert_eq!(rig.only().payload, b"x");
}

#[test]
fn our_reset_finds_the_number_that_the_peer_expects() {
    let mut rig = Rig::new();
    rig.input(peer(0, 0, b"kept"));
    rig.send(b"abcd");
    rig.sent();
    rig.wire.room = 0;
    rig.connection.reset(&mut rig.wire);
    rig.wire.room = usize::MAX;
    rig.poll();
    rig.input(peer(4, 2, b""));
    let resets: Vec<_> = rig.sent().iter().map(|sent| (sent.seq, sent.flags)).collect();
    assert_eq!(resets, [4, 0, 2].map(|seq| (seq, RST | ACK)));
    assert_eq!((rig.read(), rig.deadline), (b"kept".to_vec(), Time::NEVER));
}
