//! Peers and snapshots that make no sense, and the short cuts against the plain path.

use std::time::Duration;

use fastrand::Rng;
use sidelane_flow::{KeepAlive, Options, Path, Snapshot, Time, WindowScales};

use super::rig::*;
use super::{Frames, PATH, flow, noise, pick};
use crate::segment::{ACK, FIN, Timestamps};
use crate::{Connection, Segment};

/// A number at, near or far from `centre`.
fn around(random: &mut Rng, centre: u32) -> u32 {
    let spread = pick(random, &[0, 0, 0, 0, 2, 3000, 300_000, i32::MAX]);
    centre.wrapping_add_signed(random.i32(-spread..=spread))
}

/// One random call or segment.
fn step(random: &mut Rng, rig: &mut Rig, data: &[u8]) {
    let longest = pick(random, &[0, 10, 1500, 1500, 10_000]);
    let payload = &data[random.usize(..100)..][..random.usize(..=longest)];
    let (oldest, flight) = (rig.connection.transmitter.sender.oldest, rig.connection.transmitter.sender.flight as u32);
    let [ack, edges @ ..] = [(); 5].map(|()| {
        let within = random.u32(..=flight);
        let centre = oldest.wrapping_add(pick(random, &[0, flight, within]));
        around(random, centre)
    });
    let sack = edges.map(u32::to_be_bytes);
    let (flags, window) = (random.u8(..), random.u16(..));
    let segment = Segment {
        seq: around(random, rig.connection.receiver.next),
        ack,
        flags: if random.u8(..100) == 0 { pick(random, &[flags, ACK | FIN]) } else { ACK },
        window: pick(random, &[0, 1, 1000, 1000, window]),
        timestamps: random.bool().then(|| Timestamps { value: around(random, 7), echo: around(random, OUR_CLOCK) }),
        sack: &sack.as_flattened()[..pick(random, &[0, 0, 8, 16])],
        payload,
    };
    let (action, more, span) = (random.u8(..10), random.u8(..8) == 0, Duration::from_micros(1 << random.u8(..20)));
    match action {
        0..5 => rig.input(segment),
        5..8 => _ = rig.write(payload, more),
        8 => rig.wait(span),
        _ => _ = rig.read(),
    }
}

#[test]
fn no_segment_panics_a_connection_or_spoils_what_it_sends() {
    let data = noise(0, 11_000);
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let options = Options {
            no_delay: random.bool(),
            is_receive_buffer_locked: random.bool(),
            ..buffers(200_000, random.u32(..200_000))
        };
        let mut rig = Rig::with(&Snapshot { sack: random.bool(), ..snapshot() }, &options);
        for _ in 0..300 {
            step(&mut random, &mut rig, &data);
        }
        let (sent, queued, unread) = (rig.sent(), rig.connection.queued(), rig.connection.unread());
        let exported = rig.export();
        let queue = [exported.unacknowledged, exported.unsent].concat();
        assert_eq!((queue.len(), exported.unread.len()), (queued, unread), "seed {seed}");
        // However often and however cut a byte was sent, it was the same, and so is what remains queued.
        let start = exported.snd_una.wrapping_sub(OURS) as usize;
        let mut stream = vec![None; start + queued];
        let pieces = sent.iter().filter(|sent| !sent.payload.is_empty()).map(|sent| (sent.seq as usize, &sent.payload));
        for (at, piece) in pieces.chain([(start, &queue)]) {
            let same = stream[at..at + piece.len()]
                .iter_mut()
                .zip(piece)
                .all(|(seen, &byte)| *seen.get_or_insert(byte) == byte);
            assert!(same, "seed {seed}");
        }
    }
}

#[test]
fn the_short_cuts_receive_and_acknowledge_as_the_plain_path_does() {
    let data = noise(0, 11_000);
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let mut rigs = [Rig::new(), Rig::new()];
        rigs[1].connection.has_short_cuts = false;
        for _ in 0..100 {
            let longest = pick(&mut random, &[40, MSS, 6000]);
            let (request, reply) = (&data[1..][..random.usize(..=longest)], &data[..random.usize(..=longest)]);
            let seq = around(&mut random, rigs[0].connection.receiver.next);
            let ack = rigs[0].connection.transmitter.sender.next();
            let segment = stamped(Segment { seq, ack, ..peer(0, 0, request) }, around(&mut random, 7), 0);
            let (room, reads, writes) = (random.usize(..2 * longest), random.bool(), random.bool());
            let [short, plain] = rigs.each_mut().map(|rig| {
                let mut received = vec![0; if reads { room } else { 0 }];
                let len = rig.connection.input_into(&segment, &mut received, rig.now, &mut rig.wire);
                received.truncate(len);
                if reads {
                    received.extend(rig.read());
                }
                rig.poll();
                if writes {
                    rig.send(reply);
                }
                rig.wait(Duration::from_micros(300));
                let last = (rig.connection.receiver.next, rig.connection.transmitter.sender.next());
                rig.input(Segment { seq: last.0, ack: last.1, ..peer(0, 0, b"") });
                // Only the plain path may have a large buffer to give up, much later.
                (received, rig.sent(), rig.connection.info(), rig.deadline.min(rig.now + ms(5000)))
            });
            assert!(short == plain, "seed {seed}");
        }
        let [short, plain] = rigs.map(Rig::export);
        assert_eq!(short, plain, "seed {seed}");
    }
}

#[test]
fn no_snapshot_or_option_panics_adoption() {
    let mut adopted = 0;
    for seed in 0..2000 {
        let random = &mut Rng::with_seed(seed);
        let mut number = || random.u32(..) >> random.u32(..32) | pick(random, &[0, 0, 0, u32::MAX]);
        let mut span = || pick(&mut Rng::with_seed(number().into()), &[Duration::ZERO, ms(1), Duration::MAX]);
        let (round_trip, idle, interval, user_timeout) = (span(), span(), span(), Some(span()));
        let snapshot = Snapshot {
            snd_una: number(),
            snd_wnd: number(),
            unacknowledged: vec![1; number() as usize % 9000],
            unsent: vec![2; number() as usize % 9000],
            rcv_nxt: number(),
            rcv_wnd: number(),
            unread: vec![3; number() as usize % 9000],
            mss: number() as u16,
            scales: WindowScales { send: number() as u8 % 17, receive: number() as u8 % 17 },
            timestamp: Some(number()),
            round_trip,
            congestion_window: number(),
            ..snapshot()
        };
        let keep_alive = KeepAlive { enabled: true, idle, interval, probes: number() as u8 };
        let options =
            Options { keep_alive, user_timeout, is_receive_buffer_locked: seed % 3 > 0, ..buffers(number(), number()) };
        let (path, now) = (Path { mtu: number() as u16, ..PATH }, Time(u64::from(number()) << 30));
        let Ok(mut connection) = Connection::adopt(flow(seed % 2 == 0), &path, &snapshot, &options, now) else {
            continue;
        };
        let mut wire = Frames::new();
        for now in [now, now + ms(5), now + ms(5000)] {
            assert!(connection.poll(now, &mut wire) > now, "seed {seed}");
        }
        let exported = connection.export(now, &mut wire);
        assert_eq!(exported.unread, snapshot.unread);
        assert_eq!(
            [exported.unacknowledged, exported.unsent].concat(),
            [snapshot.unacknowledged, snapshot.unsent].concat()
        );
        adopted += 1;
    }
    assert!(adopted > 500, "only {adopted} were adopted");
}
