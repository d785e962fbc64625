//! Opening and closing without the kernel.

use std::time::Duration;

use sidelane_flow::{Options, Time};

use super::rig::{Rig, ms, peer};
use super::{Frames, PATH, flow, segment};
use crate::segment::{ACK, FIN, SYN};
use crate::{Checksums, Closing, Handshake, Opening, Packet, Segment, parse, refuse};

fn packet(frame: &[u8]) -> Packet<'_> {
    parse(frame, Checksums::Finished).unwrap()
}

fn input(handshake: &mut Handshake, frame: &[u8], wire: &mut Frames) -> Opening {
    handshake.input(&packet(frame), &Options::default(), Time(1000), wire)
}

fn only(wire: &mut Frames) -> Vec<u8> {
    assert_eq!(wire.sent.len(), 1);
    wire.sent.drain(..).next().unwrap()
}

#[test]
fn a_syn_is_repeated_with_doubling_pauses_and_given_up_after_63_seconds() {
    let (mut handshake, mut wire) = (Handshake::connect(flow(false), &PATH, 1, Time(0)), Frames::new());
    let polls = std::iter::successors(Some(Time(0)), |&now| handshake.poll(now, &mut wire));
    assert_eq!(Vec::from_iter(polls.map(|time| time.since(Time(0)).as_secs())), [0, 1, 3, 7, 15, 31, 63]);
    assert!(wire.sent.len() == 6 && wire.sent.iter().all(|frame| segment(frame).flags == SYN));
}

#[test]
fn both_ends_may_open_at_once() {
    let flows = [flow(true), flow(true).reversed()];
    let mut ends =
        flows.map(|flow| (Handshake::connect(flow, &PATH, flow.local().port().into(), Time(0)), Frames::new()));
    ends.iter_mut().for_each(|(end, wire)| _ = end.poll(Time(0), wire));
    for is_last in [false, true] {
        let sent = ends.each_mut().map(|(_, wire)| only(wire));
        for ((end, wire), frame) in ends.iter_mut().zip(sent.iter().rev()) {
            assert_eq!(matches!(input(end, frame, wire), Opening::Established(_)), is_last);
        }
    }
}

#[test]
fn no_syn_panics_either_end_of_a_handshake() {
    let (mut random, mut wire, mut established) = (fastrand::Rng::with_seed(1), Frames::new(), 0);
    for round in 0..3000 {
        let mut active = Handshake::connect(flow(round % 2 == 0), &PATH, random.u64(..), Time(0));
        active.poll(Time(0), &mut wire);
        let syn = only(&mut wire);
        // The options are spoilt behind the checksum's back.
        let mut spoil = |frame: &[u8]| {
            let mut ip = packet(frame).ip.to_vec();
            let at = ip.len() - random.usize(1..=20);
            ip[at] = if random.bool() { random.u8(..) } else { random.u8(..5) };
            ip
        };
        let ip = spoil(&syn);
        let mut passive = Handshake::accept(&Packet { ip: &ip, ..packet(&syn) }, &PATH, 7, Time(0)).unwrap();
        passive.poll(Time(0), &mut wire);
        let answer = only(&mut wire);
        let ip = spoil(&answer);
        let outcome = active.input(&Packet { ip: &ip, ..packet(&answer) }, &Options::default(), Time(9), &mut wire);
        if let Opening::Established(mut connection) = outcome {
            connection.poll(Time(9), &mut wire);
            established +=
                usize::from(matches!(input(&mut passive, &only(&mut wire), &mut wire), Opening::Established(_)));
        }
    }
    assert!(established > 2500, "{established}");
}

#[test]
fn only_a_reset_that_answers_our_syn_refuses() {
    let mut wire = Frames::new();
    let [mut ours, mut other] = [1, 2].map(|secret| Handshake::connect(flow(false), &PATH, secret, Time(0)));
    ours.poll(Time(0), &mut wire);
    refuse(&packet(&only(&mut wire)), &PATH, &mut wire);
    let reset = only(&mut wire);
    assert!(matches!(input(&mut other, &reset, &mut wire), Opening::Pending));
    assert!(matches!(input(&mut ours, &reset, &mut wire), Opening::Refused));
    refuse(&packet(&reset), &PATH, &mut wire);
    assert!(wire.sent.is_empty(), "a reset is never answered");
}

#[test]
fn the_fin_follows_the_data_and_time_wait_yields_only_to_a_later_syn() {
    let (mut rig, mut closing) = (Rig::new(), Closing::default());
    rig.send(b"last");
    assert_eq!(closing.poll(&mut rig.connection, rig.now, &mut rig.wire), Time::NEVER);
    assert_eq!(rig.only().payload, b"last");
    rig.input(peer(0, 4, &[]));
    for _ in 0..3 {
        rig.now = closing.poll(&mut rig.connection, rig.now, &mut rig.wire);
        let fin = rig.only();
        assert_eq!((fin.seq, fin.flags), (4, FIN | ACK));
        closing.observe(&rig.connection, &peer(0, 4, &[]));
        assert!(!closing.is_acknowledged());
    }
    let fin = Segment { flags: FIN | ACK, ..peer(0, 5, &[]) };
    closing.observe(&rig.connection, &fin);
    rig.input(fin);
    assert!(closing.is_acknowledged() && rig.only().ack == 1);

    let mut remains = closing.time_wait(&rig.connection).unwrap();
    let syn = |seq| Segment { flags: SYN, ..peer(seq, 0, &[]) };
    for (segment, pause) in [(fin, Duration::ZERO), (syn(-5), ms(20))] {
        assert!(!remains.input(&segment, rig.now + pause, &mut rig.wire));
        let ack = rig.only();
        assert_eq!((ack.seq, ack.ack), (5, 1));
    }
    assert!(remains.input(&syn(500), rig.now, &mut rig.wire));
}
