//! The same conversation, with the short ways on and off. Nobody may be able to tell: not the program, not the peer,
//! not the counters.

use std::io::IoSlice;

use fastrand::Rng;
use sidelane_flow::port::Source;
use sidelane_flow::{Counters, Flow, Reason};
use sidelane_lane::express::{self, Spin};
use sidelane_lane::{Direction, Port, Sink, SlotKey};

use crate::rig::*;

const SEEDS: u64 = 60;
const SPIN: Spin<fn() -> bool> = Spin { looks: 1, goes_on: || false };

/// All that can be seen of one step.
#[derive(Debug, PartialEq)]
struct Seen {
    read: (Option<Flow>, Vec<u8>),
    written: usize,
    sent: Vec<Vec<u8>>,
    captured: Vec<Vec<u8>>,
    sockets: Vec<(u32, Counters, Option<Reason>)>,
}

/// A program with two connections and a UDP socket.
struct Program {
    host: Host,
    has_short_way: bool,
    /// How often each of the five short ways has worked.
    hits: [u32; 5],
}

impl Program {
    /// Takes in frames until one has gone to `sink`.
    fn drive(&mut self, mut sink: Option<Sink<'_>>) -> Option<(usize, Flow)> {
        let Host { lane, rx } = &mut self.host;
        if self.has_short_way {
            return lane.drive(rx, lane.now, sink);
        }
        loop {
            let frame = rx.receive()?;
            lane.wire.capture_received(frame.bytes);
            if let Some(delivered) = lane.input(frame, sink.as_mut()) {
                return Some(delivered);
            }
        }
    }

    fn try_short<T>(&mut self, way: usize, attempt: impl FnOnce(&mut Host) -> Option<T>) -> Option<T> {
        self.has_short_way.then(|| attempt(&mut self.host)).flatten().inspect(|_| self.hits[way] += 1)
    }

    fn read(&mut self, key: SlotKey, most: usize) -> Vec<u8> {
        let (mut buffer, is_waiting) = (vec![0; most], self.host.lane.slots[key].has_unread());
        let short = self.try_short(usize::from(is_waiting), |Host { lane, rx }| match is_waiting {
            true => express::read_waiting(lane, rx, key, &mut buffer, 1).map(|(len, _)| len),
            false => express::read(lane, rx, key, &mut buffer, 1, SPIN).ok(),
        });
        if let Some(len) = short {
            return buffer[..len].to_vec();
        }
        let delivered = if is_waiting { None } else { self.drive(Some(Sink { key, buffer: &mut buffer })) };
        buffer.truncate(delivered.map_or(0, |(len, _)| len));
        self.host.lane.slots[key].kind.tcp().count(Direction::Receive, buffer.len());
        if self.host.lane.slots[key].kind.tcp().connection.unread() < most - buffer.len() {
            self.drive(None);
        }
        let rest = self.host.read(key, most - buffer.len());
        [buffer, rest].concat()
    }

    fn receive(&mut self, key: SlotKey) -> (Option<Flow>, Vec<u8>) {
        let (mut buffer, is_waiting) = ([0; 1000], self.host.lane.slots[key].has_unread());
        let short = self.try_short(2 + usize::from(is_waiting), |Host { lane, rx }| match is_waiting {
            true => express::receive_waiting(lane, key, &mut buffer),
            false => express::receive(lane, rx, key, &mut buffer, SPIN).ok(),
        });
        match short
            .map(|(len, flow, _)| (len, flow))
            .or_else(|| if is_waiting { None } else { self.drive(Some(Sink { key, buffer: &mut buffer })) })
        {
            Some((len, flow)) => (Some(flow), buffer[..len].to_vec()),
            None => self.host.dequeue(key).map_or((None, Vec::new()), |(flow, bytes)| (Some(flow), bytes)),
        }
    }

    fn send(&mut self, key: SlotKey, bytes: &[u8], port: Option<u16>) -> usize {
        let to = port.map(far);
        if self.try_short(4, |host| express::send(&mut host.lane, key, bytes, to, true).then_some(())).is_some() {
            self.host.lane.touch(key);
            return bytes.len();
        }
        let Some(to) = to else { return self.host.write(key, bytes) };
        let lane = &mut self.host.lane;
        let slot = &mut lane.slots[key];
        let udp = slot.kind.udp();
        let Some((_, headers)) = udp.headers(&slot.socket, &lane.watch, to, bytes.len(), lane.now) else { return 0 };
        assert!(headers.send(&[IoSlice::new(bytes)], &mut lane.wire));
        udp.count_out(1, bytes.len());
        bytes.len()
    }
}

/// Loses, repeats, damages and reorders a few frames.
fn carry(frames: Vec<Vec<u8>>, to: &mut Ring, random: &mut Rng) {
    for mut frame in frames {
        match random.u8(..120) {
            0 => {}
            1 => to.frames.extend([frame.clone(), frame]),
            2 => to.frames.push_front(frame),
            3 => {
                *frame.last_mut().unwrap() ^= 1;
                to.frames.push_back(frame);
            }
            _ => to.frames.push_back(frame),
        }
    }
}

fn converse(seed: u64, has_short_way: bool) -> (Vec<Seen>, [u32; 5]) {
    let (mut random, mut link) = (Rng::with_seed(seed), Link::new());
    let streams = [link.connect(4000), link.connect(4001)];
    let socket = link.near.steer(near(53), &[far(1), far(2)]);
    link.pass(100 * STEP);
    let (mut peer, mut program) = (link.far, Program { host: link.near, has_short_way, hits: [0; 5] });
    let step = |number: u32| {
        let ((ours, theirs), port) = (streams[usize::from(random.u8(..8) == 0)], 1 + u16::from(random.u8(..8) == 0));
        let most = if random.u8(..10) == 0 { 5000 } else { 300 };
        let bytes: Vec<_> = (0..random.u32(1..most)).map(|at| (at + number) as u8).collect();
        let (mut read, mut written, is_tcp) = ((None, Vec::new()), 0, random.u8(..3) > 0);
        for _ in 0..[0, 1, 1, 1, 2][random.usize(..5)] {
            match is_tcp {
                true => _ = peer.write(theirs, &bytes),
                false => {
                    program.host.rx.frames.push_back(datagram(near(53), far(port), &bytes[..bytes.len().min(1400)]))
                }
            }
        }
        peer.run();
        streams.iter().for_each(|(_, theirs)| _ = peer.read(*theirs, 5000));
        carry(std::mem::take(&mut peer.lane.wire.sent), &mut program.host.rx, &mut random);
        match (random.u8(..5), is_tcp) {
            (0, true) => written = program.send(ours, &bytes, None),
            (0, false) => written = program.send(socket, &bytes, Some(port)),
            (_, true) => read.1 = program.read(ours, *random.choice(&[bytes.len(), 100, 20_000, 20_000]).unwrap()),
            (_, false) => read = program.receive(socket),
        }
        program.drive(None);
        program.host.settle();
        while number.is_multiple_of(8) && program.host.dequeue(socket).is_some() {}
        let (lane, pause) = (&mut program.host.lane, *random.choice(&[0, 1, 1, 50]).unwrap() * STEP);
        let sent = std::mem::take(&mut lane.wire.sent);
        let segments = sent.iter().filter(|frame| frame[23] == 6).cloned().collect();
        carry(segments, &mut peer.rx, &mut random);
        lane.advance(lane.now + pause);
        peer.lane.advance(lane.now);
        let sockets = lane.slots.iter().map(|(_, slot)| (slot.socket.readiness.get(), slot.counters(), slot.eviction));
        Seen { read, written, sent, captured: lane.wire.captured.take(), sockets: sockets.collect() }
    };
    ((0..300).map(step).collect(), program.hits)
}

#[test]
fn the_short_ways_change_nothing_that_can_be_seen() {
    let mut total = [0; 5];
    for seed in 0..SEEDS {
        let ((short, hits), (general, _)) = (converse(seed, true), converse(seed, false));
        for (step, (short, general)) in short.iter().zip(&general).enumerate() {
            assert_eq!(short, general, "seed {seed}, step {step}");
        }
        total = std::array::from_fn(|way| total[way] + hits[way]);
    }
    assert!(total.iter().all(|hits| *hits > 200), "a short way was hardly taken: {total:?}");
}
