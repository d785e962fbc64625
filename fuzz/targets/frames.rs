//! Frames from the network into `parse` and a live connection, between the application's calls and hand-overs.
//!
//! Each byte of either stream is a function of its sequence number, so a byte that is misplaced shows at once.
#![no_main]

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use arbitrary::Arbitrary;
use sidelane_flow::{Flow, Options, Path, Protocol, Snapshot, Time, WindowScales};
use sidelane_stack::{Body, Checksums, Connection, Expected, MAX_FRAME, Wire, parse};

const PATH: Path = Path { interface: 1, source: [2; 6], next_hop: [4; 6], mtu: 1500 };
const ETHERNET: usize = 14;
const IPV4: usize = 20;
const ACK: u8 = 0x10;

#[derive(Arbitrary, Debug)]
struct Case<'a> {
    sack: bool,
    no_delay: bool,
    timestamp: Option<u32>,
    ours: u32,
    theirs: u32,
    scale: u8,
    /// `SO_RCVBUF`, if the application chose it.
    receive_buffer: Option<u16>,
    steps: Vec<Step<'a>>,
}

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    /// Any bytes. A fuzzer seldom hits on a checksum, so those of IPv4 and ICMP may be mended.
    Frame {
        bytes: &'a [u8],
        mend: bool,
    },
    Segment(Forgery<'a>),
    Write {
        len: u16,
        more: bool,
    },
    Read {
        len: u16,
        peek: bool,
    },
    Wait {
        exponent: u8,
    },
    Clog(bool),
    HandOver,
}

/// A well-formed segment. Its numbers count from what the application has read and the peer has acknowledged.
#[derive(Arbitrary, Debug)]
struct Forgery<'a> {
    seq: Offset,
    ack: Offset,
    flags: Option<u8>,
    window: u16,
    len: u16,
    options: TcpOptions<'a>,
    /// Whether a receive is waiting for it.
    awaited: bool,
}

#[derive(Arbitrary, Debug)]
enum Offset {
    None,
    Near(i16),
    Far(u32),
}

#[derive(Arbitrary, Debug)]
enum TcpOptions<'a> {
    Bytes(&'a [u8]),
    Known { timestamps: (u32, u32), blocks: [Option<(u16, u16)>; 3] },
}

impl Offset {
    fn from(&self, base: u32) -> u32 {
        match *self {
            Self::None => base,
            Self::Near(offset) => base.wrapping_add_signed(offset.into()),
            Self::Far(offset) => base.wrapping_add(offset),
        }
    }
}

impl TcpOptions<'_> {
    fn bytes(&self, oldest: u32) -> Vec<u8> {
        match self {
            Self::Bytes(bytes) => bytes[..bytes.len().min(40) & !3].to_vec(),
            Self::Known { timestamps: (value, echo), blocks } => {
                let edges = blocks.iter().flatten().flat_map(|&(start, end)| [start, end]);
                let sack: Vec<u8> = edges.flat_map(|edge| oldest.wrapping_add(edge.into()).to_be_bytes()).collect();
                let kind = [1, 1, 5, 2 + sack.len() as u8];
                let kind = if sack.is_empty() { &[][..] } else { &kind };
                [&[1, 1, 8, 10], &value.to_be_bytes(), &echo.to_be_bytes(), kind, &sack].concat()
            }
        }
    }
}

fn stream(seq: u32, len: usize) -> Vec<u8> {
    (0..len as u32).map(|at| (seq.wrapping_add(at).wrapping_mul(0x9e37_79b1) >> 24) as u8).collect()
}

fn sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).fold(0, |total, pair| {
        let total = u32::from(total) + word(pair);
        (total + (total >> 16)) as u16
    })
}

fn seal(bytes: &mut [u8], field: usize) {
    bytes[field..field + 2].fill(0);
    let checksum = !sum(bytes);
    bytes[field..field + 2].copy_from_slice(&checksum.to_be_bytes());
}

fn mend(frame: &mut [u8]) -> Option<()> {
    let ip = frame.get_mut(ETHERNET..).filter(|ip| ip.len() >= IPV4 && ip[0] >> 4 == 4)?;
    let (header, rest) = ip.split_at_mut_checked((usize::from(ip[0] & 0xf) * 4).max(IPV4))?;
    seal(header, 10);
    (header[9] == 1 && rest.len() >= 4).then(|| seal(rest, 2))
}

/// Checks every frame that the connection sends.
struct Inspector {
    clogged: bool,
}

impl Wire for Inspector {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(len <= MAX_FRAME.min(ETHERNET + usize::from(PATH.mtu)));
        if self.clogged {
            return false;
        }
        let mut frame = vec![0xa5; len];
        fill(&mut frame);
        let packet = parse(&frame, Checksums::Finished).expect("a frame of ours is malformed");
        let Body::Tcp(segment) = packet.body else { panic!("a frame of ours is not TCP") };
        let seq = u32::from_be_bytes(*packet.ip[IPV4 + 4..].first_chunk().unwrap());
        assert!(segment.payload == stream(seq, segment.payload.len()), "wrong bytes were sent");
        true
    }
}

struct Session {
    connection: Connection,
    wire: Inspector,
    options: Options,
    now: Time,
    /// The sequence numbers of the next byte to be written and of the next to be read.
    written: u32,
    read: u32,
}

fn flow() -> Flow {
    Flow::new(Protocol::Tcp, ([192, 0, 2, 1], 80).into(), ([192, 0, 2, 2], 999).into())
}

/// What the short way takes for a frame of `flow`, `parse` must take as the same.
fn check_expected(frame: &[u8], flow: Flow) {
    for checksums in [Checksums::Finished, Checksums::MaybeUnfinished, Checksums::Verified] {
        let (expected, is_verified) = (Expected::new(&flow, checksums), checksums == Checksums::Verified);
        sidelane_stack::alleged_flow(frame);
        let body = match flow.protocol() {
            Protocol::Tcp => expected.segment(frame, is_verified).map(Body::Tcp),
            Protocol::Udp => expected.datagram(frame, is_verified).map(Body::Udp),
        };
        if let Some(body) = body {
            assert_eq!(parse(frame, checksums).map(|packet| (packet.flow, packet.body)), Ok((flow, body)));
        }
    }
}

impl Session {
    fn check_read(&mut self, bytes: &[u8], peek: bool) {
        assert!(bytes == stream(self.read, bytes.len()), "wrong bytes were read");
        self.read = self.read.wrapping_add(if peek { 0 } else { bytes.len() as u32 });
    }

    fn forge(&self, forgery: &Forgery<'_>) -> Vec<u8> {
        let oldest = self.written.wrapping_sub(self.connection.queued() as u32);
        let seq = forgery.seq.from(self.read.wrapping_add(self.connection.unread() as u32));
        let (options, payload) = (forgery.options.bytes(oldest), stream(seq, usize::from(forgery.len % 4096)));
        let mut tcp = [999u16.to_be_bytes(), 80u16.to_be_bytes()].concat();
        tcp.extend([seq, forgery.ack.from(oldest)].into_iter().flat_map(u32::to_be_bytes));
        tcp.extend([(5 + options.len() as u8 / 4) << 4, forgery.flags.unwrap_or(ACK)]);
        tcp.extend([&forgery.window.to_be_bytes()[..], &[0; 4], &options, &payload].concat());
        let (addresses, len) = ([192, 0, 2, 2, 192, 0, 2, 1], tcp.len() as u16);
        let pseudo = sum(&[&addresses[..], &[0, 6], &len.to_be_bytes()].concat());
        tcp[16..18].copy_from_slice(&pseudo.to_be_bytes());
        let [high, low] = (len + IPV4 as u16).to_be_bytes();
        let mut ip = [&[0x45, 0, high, low, 0, 0, 0, 0, 64, 6, 0, 0][..], &addresses].concat();
        seal(&mut ip, 10);
        [&[0; 12][..], &[8, 0], &ip, &tcp].concat()
    }

    fn receive(&mut self, forgery: &Forgery<'_>) {
        let frame = self.forge(forgery);
        let packet = parse(&frame, Checksums::MaybeUnfinished).expect("a sound segment was refused");
        let Body::Tcp(segment) = packet.body else { panic!("a segment was taken for something else") };
        assert_eq!(packet.flow, flow());
        check_expected(&frame, flow());
        if forgery.awaited {
            let mut buffer = [0; 2000];
            let len = self.connection.input_into(&segment, &mut buffer, self.now, &mut self.wire);
            self.check_read(&buffer[..len], false);
        } else {
            self.connection.input(&segment, self.now, &mut self.wire);
        }
    }

    /// Returns `None` once the connection cannot go on.
    fn step(mut self, step: &Step<'_>) -> Option<Self> {
        match *step {
            Step::Frame { bytes, mend: mended } => {
                let mut frame = bytes.to_vec();
                mended.then(|| mend(&mut frame));
                let (strict, lax) = (parse(&frame, Checksums::Finished), parse(&frame, Checksums::MaybeUnfinished));
                assert!(strict.is_err() || lax.is_ok());
                check_expected(&frame, lax.map_or(flow(), |packet| packet.flow));
                if let Ok(Body::Tcp(mut segment)) = lax.map(|packet| packet.body) {
                    // Its payload is not the stream's. `Step::Segment` brings the data.
                    segment.payload = &[];
                    self.connection.input(&segment, self.now, &mut self.wire);
                }
            }
            Step::Segment(ref forgery) => self.receive(forgery),
            Step::Write { len, more } => {
                let bytes = stream(self.written, usize::from(len % 16_384));
                let is_sent = !more && len % 2 == 0 && self.connection.send_at_once(&bytes, self.now, &mut self.wire);
                let parts = [IoSlice::new(&bytes)];
                let taken =
                    if is_sent { bytes.len() } else { self.connection.send(&parts, more, self.now, &mut self.wire) };
                self.written = self.written.wrapping_add(taken as u32);
            }
            Step::Read { len, peek } => {
                let (mut bytes, unread) = (vec![0; len.into()], self.connection.unread());
                let len = self.connection.recv(&mut [IoSliceMut::new(&mut bytes)], peek);
                assert_eq!(len, unread.min(bytes.len()));
                self.check_read(&bytes[..len], peek);
            }
            Step::Wait { exponent } => self.now = self.now + Duration::from_micros(1 << (exponent % 28)),
            Step::Clog(clogged) => self.wire.clogged = clogged,
            Step::HandOver => {
                let snapshot = self.connection.export(self.now, &mut self.wire);
                let queue = [&snapshot.unacknowledged[..], &snapshot.unsent].concat();
                assert_eq!(snapshot.snd_una.wrapping_add(queue.len() as u32), self.written);
                assert_eq!(snapshot.rcv_nxt.wrapping_sub(snapshot.unread.len() as u32), self.read);
                assert!(queue == stream(snapshot.snd_una, queue.len()));
                assert!(snapshot.unread == stream(self.read, snapshot.unread.len()));
                self.connection = Connection::adopt(flow(), &PATH, &snapshot, &self.options, self.now).ok()?;
            }
        }
        assert!(self.connection.poll(self.now, &mut self.wire) > self.now, "a poll asks for another at once");
        Some(self)
    }
}

libfuzzer_sys::fuzz_target!(|case: Case<'_>| {
    let snapshot = Snapshot {
        snd_una: case.ours,
        snd_wnd: 30_000,
        rcv_nxt: case.theirs,
        rcv_wnd: 1024,
        mss: 1460,
        scales: WindowScales { send: case.scale % 15, receive: case.scale / 32 },
        sack: case.sack,
        timestamp: case.timestamp,
        round_trip: Duration::from_micros(20),
        congestion_window: 14_600,
        ..Snapshot::default()
    };
    let options = Options {
        no_delay: case.no_delay,
        send_buffer: 40_000,
        receive_buffer: case.receive_buffer.unwrap_or(0).into(),
        is_receive_buffer_locked: case.receive_buffer.is_some(),
        ..Options::default()
    };
    let now = Time(1 << 32);
    let connection = Connection::adopt(flow(), &PATH, &snapshot, &options, now).expect("a sound snapshot was refused");
    let wire = Inspector { clogged: false };
    let session = Session { connection, wire, options, now, written: case.ours, read: case.theirs };
    case.steps.iter().chain([&Step::HandOver]).try_fold(session, Session::step);
});
