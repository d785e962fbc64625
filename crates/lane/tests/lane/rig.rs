//! A driver without I/O, and a link between two of them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use sidelane_flow::port::{Frame, Latches, Peek, Source};
use sidelane_flow::{Flow, Options, Path, Protocol, Snapshot, Time, WindowScales};
use sidelane_lane::{Direction, Kind, Lane, Peer, Port, SlotKey, Socket, Tcp, Udp};
use sidelane_stack::{Checksums, Connection, Datagrams, Wire, framed, udp_packet};

pub const PATH: Path = Path { interface: 2, source: [2; 6], next_hop: [4; 6], mtu: 1500 };
pub const STEP: Duration = Duration::from_millis(1);
const START: Time = Time(1_000_000_000);

pub fn near(port: u16) -> SocketAddr {
    ([198, 18, 0, 1], port).into()
}

pub fn far(port: u16) -> SocketAddr {
    ([198, 18, 0, 2], port).into()
}

pub fn options() -> Options {
    Options { no_delay: true, ..Options::default() }
}

/// What a socket was last shown, and what its kernel half would answer.
#[derive(Default)]
pub struct Fake {
    pub readiness: Cell<u32>,
    pub news: Cell<u32>,
    pub kernel_readiness: u32,
    pub kernel_drops: u32,
    pub is_kernel_sending: bool,
}

impl Socket for Fake {
    fn publish(&self, readiness: u32, happened: u32) {
        self.readiness.set(readiness);
        self.news.set(self.news.get() | happened);
    }

    fn kernel_readiness(&self) -> u32 {
        self.kernel_readiness
    }

    fn kernel_drops(&self) -> u32 {
        self.kernel_drops
    }

    fn is_kernel_sending(&self) -> bool {
        self.is_kernel_sending
    }
}

#[derive(Default)]
pub struct Exit {
    queued: Vec<Vec<u8>>,
    /// The frames that were kicked.
    pub sent: Vec<Vec<u8>>,
    pub captured: RefCell<Vec<Vec<u8>>>,
}

impl Wire for Exit {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut frame = vec![0; len];
        fill(&mut frame);
        self.queued.push(frame);
        true
    }
}

impl Port for Exit {
    fn kick(&mut self) {
        self.sent.append(&mut self.queued);
    }

    fn capture_received(&self, frame: &[u8]) {
        self.captured.borrow_mut().push(frame.to_vec());
    }
}

/// Every socket has latch 0.
#[derive(Default)]
pub struct Board {
    pub latch: AtomicU32,
    pub missed: u32,
    pub has_backlog: bool,
    pub filtered: u32,
    pub changes: u32,
}

impl Latches for Board {
    fn latch(&self, _: u32) -> Option<&AtomicU32> {
        Some(&self.latch)
    }

    fn missed(&self) -> u32 {
        self.missed
    }

    fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    fn filtered(&self, _: u32) -> u32 {
        self.filtered
    }

    fn changes(&self) -> u32 {
        self.changes
    }
}

#[derive(Default)]
pub struct Ring {
    pub frames: VecDeque<Vec<u8>>,
    last: Vec<u8>,
}

pub fn frame(bytes: &[u8]) -> Frame<'_> {
    Frame { bytes, is_verified: false }
}

impl Source for Ring {
    fn has_frame(&self) -> bool {
        !self.frames.is_empty()
    }

    fn peek(&mut self, _: u32, _: impl Fn() -> bool) -> Option<impl Peek> {
        self.has_frame().then_some(self)
    }

    fn receive(&mut self) -> Option<Frame<'_>> {
        self.last = self.frames.pop_front()?;
        Some(frame(&self.last))
    }
}

impl Peek for &mut Ring {
    fn frame(&self) -> Frame<'_> {
        frame(&self.frames[0])
    }

    fn is_last(&self) -> bool {
        self.frames.len() == 1
    }

    fn take(self) {
        self.frames.pop_front();
    }
}

pub struct Host {
    pub lane: Lane<Fake, Exit, Board>,
    pub rx: Ring,
}

impl Host {
    pub fn new() -> Self {
        Self { lane: Lane::new(Exit::default(), Board::default(), Checksums::Finished, START), rx: Ring::default() }
    }

    /// Takes on a connection whose peer's first byte is numbered as its own.
    pub fn promote(&mut self, local: SocketAddr, remote: SocketAddr) -> SlotKey {
        let (flow, now) = (Flow::new(Protocol::Tcp, local, remote), self.lane.now);
        let snapshot = Snapshot {
            snd_una: u32::MAX - 5000,
            snd_wnd: 65_535,
            rcv_nxt: u32::MAX - 5000,
            rcv_wnd: 65_535,
            mss: 1460,
            scales: WindowScales { send: 7, receive: 7 },
            sack: true,
            timestamp: Some(1),
            round_trip: 2 * STEP,
            congestion_window: 14_600,
            ..Snapshot::default()
        };
        let connection = Connection::adopt(flow, &PATH, &snapshot, &options(), now).unwrap();
        let tcp = Tcp::new(flow, connection, PATH, options(), 0, Checksums::Finished, now);
        let key = self.lane.insert(Fake::default(), Kind::Tcp(Box::new(tcp)), now);
        self.lane.route(flow, key, now);
        key
    }

    /// Takes on a UDP socket with these peers.
    pub fn steer(&mut self, local: SocketAddr, peers: &[SocketAddr]) -> SlotKey {
        let (socket, now) = (Fake::default(), self.lane.now);
        let udp = Udp::new(&socket, None, &options());
        let key = self.lane.insert(socket, Kind::Udp(Box::new(udp)), now);
        self.lane.slots[key].kind.udp().set_latch(0);
        peers.iter().for_each(|remote| self.lane.route(Flow::new(Protocol::Udp, local, *remote), key, now));
        peers.iter().for_each(|remote| self.meet(key, local, *remote));
        key
    }

    pub fn meet(&mut self, key: SlotKey, local: SocketAddr, remote: SocketAddr) {
        let (flow, last_used) = (Flow::new(Protocol::Udp, local, remote), self.lane.now);
        let headers = Some(Datagrams::new(flow, &PATH, &options()));
        let peer = Peer {
            flow,
            path: PATH,
            headers,
            inbound: true,
            is_unconfirmed: false,
            hop_limit: None,
            guard: None,
            last_used,
        };
        self.lane.slots[key].kind.udp().peers.insert(remote, peer);
    }

    pub fn settle(&mut self) {
        self.lane.settle(self.lane.now, |_, _, _, _| None);
    }

    /// Takes in all frames, and settles.
    pub fn run(&mut self) {
        while self.rx.has_frame() {
            self.lane.drive(&mut self.rx, self.lane.now, None);
        }
        self.settle();
    }

    pub fn write(&mut self, key: SlotKey, bytes: &[u8]) -> usize {
        let taken = self.lane.send(key, &[IoSlice::new(bytes)], false);
        let tcp = self.lane.slots[key].kind.tcp();
        tcp.wants_room |= taken < bytes.len();
        tcp.count(Direction::Send, taken);
        self.lane.touch(key);
        taken
    }

    /// Reads up to `most` of the bytes that a connection holds.
    pub fn read(&mut self, key: SlotKey, most: usize) -> Vec<u8> {
        let (tcp, mut bytes) = (self.lane.slots[key].kind.tcp(), vec![0; most]);
        let len = tcp.connection.recv(&mut [IoSliceMut::new(&mut bytes)], false);
        tcp.count(Direction::Receive, len);
        self.lane.touch(key);
        bytes[..len].to_vec()
    }

    /// The next of a UDP socket's queued datagrams.
    pub fn dequeue(&mut self, key: SlotKey) -> Option<(Flow, Vec<u8>)> {
        let (slot, mut bytes) = (&mut self.lane.slots[key], [0; 2000]);
        let (len, flow, _) = slot.kind.udp().queue.read(&mut [IoSliceMut::new(&mut bytes)], false)?;
        slot.kind.udp().show(&slot.socket, 0);
        Some((flow, bytes[..len].to_vec()))
    }

    pub fn readiness(&self, key: SlotKey) -> u32 {
        self.lane.slots[key].socket.readiness.get()
    }
}

pub struct Link {
    pub near: Host,
    pub far: Host,
    pub is_cut: bool,
}

impl Link {
    pub fn new() -> Self {
        Self { near: Host::new(), far: Host::new(), is_cut: false }
    }

    /// Promotes both ends of a connection.
    pub fn connect(&mut self, port: u16) -> (SlotKey, SlotKey) {
        (self.near.promote(near(port), far(80)), self.far.promote(far(80), near(port)))
    }

    /// Lets `span` pass. Each frame takes a step to cross.
    pub fn pass(&mut self, span: Duration) {
        let end = self.near.lane.now + span;
        while self.near.lane.now < end {
            self.near.run();
            self.far.run();
            let [out, back] = [&mut self.near, &mut self.far].map(|host| std::mem::take(&mut host.lane.wire.sent));
            let is_quiet = self.is_cut || (out.is_empty() && back.is_empty());
            let mut next = self.near.lane.now + STEP;
            if is_quiet {
                next = next.max(end.min(self.near.lane.next_timer()).min(self.far.lane.next_timer()));
            } else {
                self.far.rx.frames.extend(out);
                self.near.rx.frames.extend(back);
            }
            self.near.lane.advance(next);
            self.far.lane.advance(next);
        }
    }
}

/// The frame of a datagram that arrives.
pub fn datagram(local: SocketAddr, remote: SocketAddr, payload: &[u8]) -> Vec<u8> {
    framed([[2; 6], [4; 6]], &udp_packet(Flow::new(Protocol::Udp, local, remote), 0, payload))
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    let sum = (sum & 0xffff) + (sum >> 16);
    (!((sum + (sum >> 16)) as u16)).to_be_bytes()
}

/// A router's answer to a frame that was `sent`: it is too big for `mtu`, or else its host is unreachable.
pub fn icmp_error(sent: &[u8], mtu: Option<u16>) -> Vec<u8> {
    let (quote, [high, low]) = (&sent[14..42], mtu.unwrap_or(0).to_be_bytes());
    let mut message = [&[3, if mtu.is_some() { 4 } else { 1 }, 0, 0, 0, 0, high, low], quote].concat();
    let mut header = [&[0x45, 0, 0, 56, 0, 0, 0, 0, 64, 1, 0, 0, 198, 18, 0, 9], &quote[12..16]].concat();
    for (bytes, at) in [(&mut message, 2), (&mut header, 10)] {
        let sum = checksum(bytes);
        bytes[at..at + 2].copy_from_slice(&sum);
    }
    framed([[2; 6], [4; 6]], &[header, message].concat())
}
