//! The stack, with frames in memory for a link.

use std::hint::black_box;
use std::io::{IoSlice, IoSliceMut};

use criterion::{BenchmarkId, Criterion, Throughput};
use sidelane_flow::{Flow, Options, Path, Protocol, Snapshot, Time, WindowScales};
use sidelane_stack::{Body, Checksums, Connection, Datagrams, MAX_FRAME, Wire, parse};

const SIZES: [usize; 3] = [32, 256, 1400];
const PATH: Path = Path { interface: 2, source: [2; 6], next_hop: [4; 6], mtu: 1500 };

fn flow(protocol: Protocol) -> Flow {
    Flow::new(protocol, ([198, 18, 0, 1], 1).into(), ([198, 18, 0, 2], 2).into())
}

/// A link that keeps the last frame.
pub struct Slot {
    bytes: [u8; MAX_FRAME],
    len: usize,
}

impl Slot {
    pub fn new() -> Self {
        Self { bytes: [0; MAX_FRAME], len: 0 }
    }

    pub fn frame(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Wire for Slot {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.len = len;
        fill(&mut self.bytes[..len]);
        true
    }
}

/// One message of a ping-pong: sent by one connection, then parsed, taken in and read by the other.
pub fn tcp(criterion: &mut Criterion) {
    let scales = WindowScales { send: 7, receive: 7 };
    let snapshot = Snapshot { snd_wnd: 65_535, rcv_wnd: 65_535, mss: 1460, scales, sack: true, ..Snapshot::default() };
    let adopt = |flow| Connection::adopt(flow, &PATH, &snapshot, &Options::default(), Time(0)).expect("adopting");
    for size in SIZES {
        let [mut first, mut second] = [flow(Protocol::Tcp), flow(Protocol::Tcp).reversed()].map(adopt);
        let (mut sender, mut receiver) = (&mut first, &mut second);
        let (mut forth, mut back, mut now) = (Slot::new(), Slot::new(), Time(0));
        let (message, mut buffer) = (vec![7; size], vec![0; MAX_FRAME]);
        criterion.bench_function(&format!("stack/tcp message/{size}"), |bencher| {
            bencher.iter(|| {
                now.0 += 1000;
                sender.send(&[IoSlice::new(black_box(&message))], false, now, &mut forth);
                let packet = parse(forth.frame(), Checksums::Finished).expect("a sound frame");
                let Body::Tcp(segment) = packet.body else { panic!("not TCP") };
                let mut len = receiver.input_into(&segment, &mut buffer, now, &mut back);
                if len == 0 {
                    len = receiver.recv(&mut [IoSliceMut::new(&mut buffer)], false);
                }
                assert_eq!(len, size);
                std::mem::swap(&mut sender, &mut receiver);
            });
        });
    }
}

/// One datagram, framed and then parsed.
pub fn udp(criterion: &mut Criterion) {
    let (mut datagrams, mut link) = (Datagrams::new(flow(Protocol::Udp), &PATH, &Options::default()), Slot::new());
    for size in SIZES {
        let message = vec![7; size];
        criterion.bench_function(&format!("stack/udp message/{size}"), |bencher| {
            bencher.iter(|| {
                assert!(datagrams.send(&[IoSlice::new(black_box(&message))], &mut link));
                black_box(parse(link.frame(), Checksums::Finished).expect("a sound frame"));
            });
        });
    }
}

/// Parsing a datagram. All that grows with its size is the checksum.
pub fn checksums(criterion: &mut Criterion) {
    let (mut datagrams, mut link) = (Datagrams::new(flow(Protocol::Udp), &PATH, &Options::default()), Slot::new());
    let mut group = criterion.benchmark_group("checksum");
    for size in SIZES {
        assert!(datagrams.send(&[IoSlice::new(&vec![7; size])], &mut link));
        group.throughput(Throughput::Bytes(size as u64));
        group.bench_function(BenchmarkId::new("parse and verify", size), |bencher| {
            bencher.iter(|| assert!(parse(black_box(link.frame()), Checksums::Finished).is_ok()));
        });
    }
}
