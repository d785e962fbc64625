//! Two connections over a bad link, handed over at random, under the calling rules of the public interface.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use fastrand::Rng;
use sidelane_flow::{Ending, Flow, Options, Path, Snapshot, Time, WindowScales};

use super::link::{Link, Quality};
use super::{Frames, PATH, flow, for_each_seed, noise, pick, segment};
use crate::Connection;
use crate::tcp::sequence::{after, distance};

const MICROSECOND: u64 = 1_000;
const MILLISECOND: u64 = 1_000_000;

/// Any number, often one that is about to wrap.
fn wrapping(random: &mut Rng, within: u32) -> u32 {
    let anywhere = random.u32(..);
    pick(random, &[0, 1 << 31, anywhere]).wrapping_sub(random.u32(..within))
}

/// The chances of each fault at the ends, in thousandths.
#[derive(Clone, Copy, Debug)]
struct Faults {
    full_wire: u32,
    handover: u32,
}

struct End {
    connection: Option<Connection>,
    flow: Flow,
    options: Options,
    outgoing: Vec<u8>,
    written: usize,
    read: usize,
    poll_at: Time,
    act_at: Time,
    /// The furthest that this end has let the other send.
    edge: u32,
    scale: u8,
}

struct World {
    random: Rng,
    faults: Faults,
    path: Path,
    now: Time,
    ends: [End; 2],
    link: Link,
    largest_write: usize,
    short_cuts: bool,
}

impl World {
    fn new(seed: u64, short_cuts: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let rng = &mut random;
        let link = Link::new(rng.u64(..), Quality::any(rng));
        let faults = Faults { full_wire: pick(rng, &[0, 0, 50, 500]), handover: pick(rng, &[0, 5, 100]) };
        let path = Path { mtu: pick(rng, &[1280, 1500, 1500, 9000]), ..PATH };
        let (now, flow) = (Time(rng.u64(..1 << 60)), flow(rng.bool()));
        let (largest_write, mss) = (pick(rng, &[40, 2000, 100_000]), pick(rng, &[536, 1460, 8960]));
        let (sack, timestamps) = (rng.u8(..4) > 0, rng.u8(..4) > 0);
        let firsts = [wrapping(rng, 50_000), wrapping(rng, 50_000)];
        let scales = [(); 2].map(|()| pick(rng, &[0, 7, 10, 14]));
        let windows = [(); 2].map(|()| pick(rng, &[0, 1000, 65_535]));
        let ends = [0, 1].map(|us| {
            let snapshot = Snapshot {
                snd_una: firsts[us],
                snd_wnd: windows[1 - us],
                rcv_nxt: firsts[1 - us],
                rcv_wnd: windows[us],
                mss,
                scales: WindowScales { send: scales[1 - us], receive: scales[us] },
                sack,
                timestamp: timestamps.then(|| wrapping(rng, 100)),
                ..Snapshot::default()
            };
            let options = Options {
                no_delay: rng.bool(),
                send_buffer: pick(rng, &[0, 87_040, 1 << 20]),
                receive_buffer: pick(rng, &[0, 20_000, 1 << 20]),
                is_send_buffer_locked: rng.bool(),
                is_receive_buffer_locked: rng.u8(..4) > 0,
                ..Options::default()
            };
            let flow = if us == 0 { flow } else { flow.reversed() };
            End {
                connection: Some(adopt(flow, &path, &snapshot, &options, now, short_cuts)),
                flow,
                options,
                outgoing: noise(rng.u64(..), rng.usize(..(100 * largest_write).min(600_000))),
                written: 0,
                read: 0,
                poll_at: now,
                act_at: now,
                edge: after(snapshot.rcv_nxt, windows[us] as usize),
                scale: scales[us],
            }
        });
        Self { random, faults, path, now, ends, link, largest_write, short_cuts }
    }

    fn chance(&mut self, thousandths: u32) -> bool {
        self.random.u32(..1000) < thousandths
    }

    fn connection(&mut self, us: usize) -> &mut Connection {
        self.ends[us].connection.as_mut().unwrap()
    }

    /// Runs `call` with a wire that may be nearly full, and puts what it sent on the link.
    fn with_wire<T>(&mut self, us: usize, call: impl FnOnce(&mut End, Time, &mut Frames) -> T) -> T {
        let mut wire = Frames::new();
        if self.chance(self.faults.full_wire) {
            wire.room = self.random.usize(..3);
        }
        let result = call(&mut self.ends[us], self.now, &mut wire);
        for frame in wire.sent {
            assert!(frame.len() <= 14 + usize::from(self.path.mtu));
            let (sent, limit) = (segment(&frame), self.ends[1 - us].edge);
            assert!(distance(after(sent.seq, sent.payload.len()), limit) >= 0, "sent beyond the window");
            let end = &mut self.ends[us];
            let edge = after(sent.ack, usize::from(sent.window) << end.scale);
            assert!(distance(end.edge, edge) > -(1 << end.scale), "the window shrank");
            end.edge = after(end.edge, distance(end.edge, edge).max(0) as usize);
            self.link.send(1 - us, frame, self.now);
        }
        result
    }

    fn poll(&mut self, us: usize) {
        let deadline = self.with_wire(us, |end, now, wire| end.connection.as_mut().unwrap().poll(now, wire));
        assert!(deadline > self.now && !self.connection(us).wants_poll());
        assert!(
            self.connection(us).transmitter.timers.is_waiting() || self.connection(us).queued() == 0,
            "bytes are queued with no timer"
        );
        self.ends[us].poll_at = deadline;
    }

    fn check(&mut self, us: usize, bytes: &[u8], consumed: bool) {
        let at = self.ends[us].read;
        assert!(at + bytes.len() <= self.ends[1 - us].written, "read more than was written");
        assert!(bytes == &self.ends[1 - us].outgoing[at..at + bytes.len()], "wrong bytes at {at}");
        self.ends[us].read += if consumed { bytes.len() } else { 0 };
    }

    fn deliver(&mut self, us: usize, frame: &[u8]) {
        let mut buffer = vec![0; pick(&mut self.random, &[0, 0, 100, 4000])];
        let len = self.with_wire(us, |end, now, wire| {
            let connection = end.connection.as_mut().unwrap();
            if buffer.is_empty() {
                connection.input(&segment(frame), now, wire);
                return 0;
            }
            connection.input_into(&segment(frame), &mut buffer, now, wire)
        });
        self.check(us, &buffer[..len], true);
        // The poll comes after the batch, or after a predicted segment only when the caller next idles.
        let wait = if len > 0 { self.random.u64(..300 * MICROSECOND) } else { self.random.u64(..2) };
        self.ends[us].poll_at = self.ends[us].poll_at.min(Time(self.now.0 + wait));
    }

    fn write(&mut self, us: usize) {
        let end = &self.ends[us];
        let len = self.random.usize(..=self.largest_write).min(end.outgoing.len() - end.written);
        let (cut, more, staleness) = (self.random.usize(..=len), self.chance(50), self.random.u64(..MILLISECOND));
        self.with_wire(us, |end, now, wire| {
            let (first, second) = end.outgoing[end.written..][..len].split_at(cut);
            let (parts, stale) = ([IoSlice::new(first), IoSlice::new(second)], Time(now.0.saturating_sub(staleness)));
            let connection = end.connection.as_mut().unwrap();
            let is_sent =
                !more && cut % 2 == 0 && connection.send_at_once(&end.outgoing[end.written..][..len], stale, wire);
            end.written += if is_sent { len } else { connection.send(&parts, more, stale, wire) };
        });
        self.poll(us);
    }

    fn read(&mut self, us: usize) {
        let mut buffer = vec![0; self.random.usize(..=2 * self.largest_write)];
        let expected = buffer.len().min(self.connection(us).unread());
        let (cut, way) = (self.random.usize(..=buffer.len()), self.random.u8(..5));
        let connection = self.connection(us);
        let len = match way {
            0 => connection.recv_with(|bytes| {
                let len = bytes.len().min(buffer.len());
                buffer[..len].copy_from_slice(&bytes[..len]);
                len
            }),
            1 | 2 => connection.recv(&mut [IoSliceMut::new(&mut buffer)], way == 2),
            _ => {
                let (first, second) = buffer.split_at_mut(cut);
                connection.recv(&mut [IoSliceMut::new(first), IoSliceMut::new(second)], way == 4)
            }
        };
        assert!(len == expected || (way == 0 && (1..expected).contains(&len)));
        self.check(us, &buffer[..len], way != 2 && way != 4);
        if self.connection(us).wants_poll() {
            self.poll(us);
        }
    }

    fn hand_over(&mut self, us: usize) {
        let mut snapshot = self.with_wire(us, |end, now, wire| end.connection.take().unwrap().export(now, wire));
        assert_eq!(after(snapshot.rcv_nxt, snapshot.rcv_wnd as usize), self.ends[us].edge);
        let Options { is_receive_buffer_locked, receive_buffer, .. } = self.ends[us].options;
        // The first promise may be larger than a chosen buffer, and a reader of 600 KB cannot earn more than twice that.
        let most = if is_receive_buffer_locked { receive_buffer.max(65_535) } else { 1_200_000 };
        assert!(snapshot.unread.len() as u32 + snapshot.rcv_wnd <= most, "the window grew");
        // A kernel that is being frozen may have sent more than it says.
        if self.chance(300) {
            let forgotten = snapshot.unacknowledged.split_off(self.random.usize(..=snapshot.unacknowledged.len()));
            snapshot.unsent.splice(..0, forgotten);
        }
        let end = &mut self.ends[us];
        end.connection = Some(adopt(end.flow, &self.path, &snapshot, &end.options, self.now, self.short_cuts));
        self.poll(us);
    }

    fn act(&mut self, us: usize) {
        if self.chance(self.faults.handover) {
            self.hand_over(us);
        }
        if self.chance(20) {
            let (cork, no_delay) = (self.chance(200), self.random.bool());
            let options = Options { cork, no_delay, ..self.ends[us].options };
            self.ends[us].options = options;
            self.connection(us).set_options(&options);
            self.poll(us);
        }
        if self.random.bool() {
            self.write(us)
        } else {
            self.read(us)
        }
        // A long pause lets the window fill.
        let longest = if self.chance(10) { 50 * MILLISECOND } else { self.link.quality.delay.max(50 * MICROSECOND) };
        self.ends[us].act_at = Time(self.now.0 + self.random.u64(1..longest));
    }

    /// Runs until every byte has been read and acknowledged. Returns the time that it took.
    fn run(&mut self) -> Duration {
        let (start, mut progress) = (self.now, (self.now, [0; 2]));
        loop {
            let left = [0, 1].map(|us| self.ends[1 - us].outgoing.len() - self.ends[us].read);
            if left == [0; 2] && (0..2).all(|us| self.connection(us).queued() == 0) {
                return self.now.since(start);
            }
            if left != progress.1 {
                progress = (self.now, left);
            }
            // Heavy loss can defeat many tries in a row. After 2 s of that the link heals, and progress must follow.
            let stalled = self.now.since(progress.0);
            if stalled > Duration::from_secs(2) && self.link.quality.loss >= 50 {
                (self.link.quality.loss, progress.0) = (0, self.now + Duration::from_secs(4));
            }
            assert!(
                stalled < Duration::from_secs(3),
                "stalled with {left:?} bytes left under {:?}",
                (self.faults, self.link.quality)
            );

            let arrival = self.link.next_arrival();
            self.now = self.ends.iter().fold(arrival, |next, end| next.min(end.poll_at).min(end.act_at));
            if let Some((us, frame)) = self.link.receive(self.now) {
                self.deliver(us, &frame);
                continue;
            }
            for us in 0..2 {
                if self.ends[us].poll_at <= self.now {
                    self.poll(us);
                }
                if self.ends[us].act_at <= self.now {
                    self.act(us);
                }
                assert_eq!(self.connection(us).ending(), Ending::Open);
            }
        }
    }
}

fn adopt(flow: Flow, path: &Path, snapshot: &Snapshot, options: &Options, now: Time, short_cuts: bool) -> Connection {
    let mut connection = Connection::adopt(flow, path, snapshot, options, now).unwrap();
    connection.has_short_cuts = short_cuts;
    connection
}

#[test]
fn every_byte_arrives_once_and_in_order_whatever_the_link_does() {
    for_each_seed(200, |seed| _ = World::new(seed, seed % 4 != 0).run());
}
