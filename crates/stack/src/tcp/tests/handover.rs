//! Adoption and export.

use std::io::IoSlice;

use sidelane_flow::{Ending, Options, Path, Reason, Snapshot, Time, WindowScales};

use super::rig::*;
use super::{Frames, PATH, flow, noise, segment};
use crate::segment::Timestamps;
use crate::{Connection, MAX_FRAME};

#[test]
fn a_snapshot_comes_back_as_it_went_in() {
    for len in [0, 10, 5000, 5 << 20] {
        let (unread, unacknowledged, unsent) = (noise(1, len), noise(2, len), noise(3, len));
        let before = Snapshot { unread, unacknowledged, unsent, rcv_wnd: 4 << 20, ..snapshot() };
        assert!(Rig::adopt(&before, &no_delay()).export() == before, "with queues of {len} bytes");
    }
}

#[test]
fn an_ack_is_owed_at_adoption_and_paid_at_export() {
    let mut rig = Rig::adopt(&snapshot(), &no_delay());
    assert!(rig.connection.wants_poll());
    rig.poll();
    assert_eq!(rig.only().window, 256 << 10);
    rig.input(peer(0, 0, b"abc"));
    rig.connection.export(rig.now, &mut rig.wire);
    assert_eq!(rig.wire.sent.iter().map(|frame| segment(frame).ack).collect::<Vec<_>>(), [THEIRS.wrapping_add(3)]);
}

#[test]
fn the_timestamp_clock_goes_on_and_echoes_nothing_until_it_hears() {
    let mut rig = Rig::new();
    rig.wait(ms(3));
    rig.send(b"a");
    assert_eq!(rig.only().timestamps, Some(Timestamps { value: 1, echo: 0 }));
    rig.input(stamped(peer(0, 1, b""), 3 << 30, 1));
    rig.send(b"b");
    assert_eq!(rig.only().timestamps, Some(Timestamps { value: 1, echo: 3 << 30 }));
    rig.now = rig.now + ms(2);
    assert_eq!(rig.export().timestamp, Some(3));
}

#[test]
fn an_ack_for_bytes_that_the_kernel_called_unsent_is_taken() {
    let unsent = noise(5, 9000);
    let mut rig = Rig::adopt(&Snapshot { unsent: unsent.clone(), ..snapshot() }, &no_delay());
    rig.input(peer(0, 8000, b"data"));
    assert_eq!((rig.only().payload, rig.read()), (unsent[8000..].to_vec(), b"data".to_vec()));
}

#[test]
fn an_ack_is_taken_from_a_peer_that_has_forgotten_what_it_sent() {
    let mut rig = Rig::new();
    rig.send(b"abc");
    rig.input(peer(-100, 3, b""));
    assert_eq!(rig.connection.queued(), 0);
}

#[test]
fn a_promise_of_32_mb_is_kept_and_not_renewed() {
    let promised = Snapshot { rcv_wnd: 32 << 20, scales: WindowScales { send: SCALE, receive: 10 }, ..snapshot() };
    let (mut rig, piece) = (Rig::with(&promised, &no_delay()), noise(6, 1 << 15));
    for index in 0..1024 {
        rig.input(peer(index << 15, 0, &piece));
        assert_eq!(isize::try_from(segment(&rig.wire.sent.pop().unwrap()).window), Ok((1023 - index) << 5));
    }
    assert!(rig.read().chunks(piece.len()).eq([&piece[..]; 1024]));
    assert_eq!(rig.export().rcv_wnd, 256 << 10);
}

#[test]
fn small_segments_and_hand_overs_do_not_move_the_edge_of_the_window() {
    let mut snapshot = Snapshot { rcv_wnd: 300_000, ..snapshot() };
    for index in 0..200 {
        let mut rig = Rig::with(&snapshot, &no_delay());
        rig.input(peer(index, 0, b"x"));
        snapshot = rig.export();
    }
    assert_eq!((snapshot.unread.len(), snapshot.rcv_wnd), (200, 299_800));
}

#[test]
fn segments_fit_the_peer_the_path_and_the_frame() {
    for (ipv6, mtu, mss, frame) in
        [(false, 1500, 536, 590), (false, 1400, 1460, 1414), (true, 1500, 1460, 1514), (true, 9000, 8940, MAX_FRAME)]
    {
        let (path, mut wire) = (Path { mtu, ..PATH }, Frames::new());
        let snapshot = Snapshot { mss, ..snapshot() };
        let mut connection = Connection::adopt(flow(ipv6), &path, &snapshot, &no_delay(), Time(0)).unwrap();
        connection.send(&[IoSlice::new(&[0; 9000])], false, Time(0), &mut wire);
        assert_eq!(wire.sent.iter().map(Vec::len).max(), Some(frame));
        assert_eq!(connection.export(Time(0), &mut wire).mss, mss);
    }
}

#[test]
fn a_snapshot_that_cannot_be_continued_is_refused_with_a_reason() {
    let refusal = |snapshot| Connection::adopt(flow(false), &PATH, &snapshot, &Options::default(), Time(0)).err();
    assert_eq!(refusal(Snapshot { ending: Ending::Closed, ..snapshot() }), Some(Reason::Closing));
    assert_eq!(refusal(Snapshot { mss: 0, ..snapshot() }), Some(Reason::Fault));
    assert_eq!(refusal(Snapshot { scales: WindowScales { send: 15, receive: 0 }, ..snapshot() }), Some(Reason::Fault));
    let scales = WindowScales { send: 0, receive: 14 };
    assert_eq!(refusal(Snapshot { rcv_wnd: u32::MAX, scales, ..snapshot() }), Some(Reason::NoMemory));
}
