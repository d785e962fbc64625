//! One smoltcp socket, in a world of its own.
//!
//! The socket talks to a made-up peer at fixed addresses, whose window is always open, on a clock that stands still.
//! It holds both byte streams, reassembles what arrives, reports SACK blocks and cuts the segments to send. Positions
//! cross this boundary as offsets from the head of a stream, so the sequence numbers on the wire never reach it.

use std::alloc::{self, Layout};
use std::net::Ipv4Addr;
use std::ops::Range;

use sidelane_flow::Reason;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet, SocketStorage};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{CongestionControl, Socket, SocketBuffer};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{HardwareAddress, IpCidr};

use crate::MAX_FRAME;
use crate::framing::{IPV4_LEN, put};
use crate::segment::{ACK, SYN, Segment, TCP_LEN};

const LOCAL: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const REMOTE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PORT: u16 = 1;
const HEADERS_LEN: usize = IPV4_LEN + TCP_LEN;
/// The longest packet that is a bare ACK, with a SACK block.
const REPLY_LEN: usize = 64;
/// Longer than smoltcp's longest retransmission timeout.
const PAST_ANY_TIMEOUT: Duration = Duration::from_secs(61);
/// The most that a stream may hold. smoltcp panics at 1 GiB.
const MAX_CAPACITY: usize = 1 << 29;

pub(super) struct Engine {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    clock: Instant,
    /// The socket's own number for the oldest byte that it has to send.
    snd_una: u32,
    /// The socket's own number for the next byte that it expects.
    rcv_nxt: u32,
    /// How far beyond `rcv_nxt` the socket is known to accept data.
    window: usize,
    /// The packet that the socket sent last. It waits here while the wire is full.
    staged: [u8; MAX_FRAME],
    /// The socket's own number for the first byte of the staged payload.
    staged_seq: u32,
    staged_len: usize,
}

impl Engine {
    /// An established socket that can hold the given bytes each way, and cuts segments of `mss` bytes.
    pub fn new(receive_capacity: usize, send_capacity: usize, mss: u16) -> Result<Box<Self>, Reason> {
        let buffers = (buffer(receive_capacity + 2 * rounding(receive_capacity))?, buffer(send_capacity)?);
        let mut socket = Socket::new(buffers.0, buffers.1);
        socket.set_congestion_control(CongestionControl::None);
        socket.set_nagle_enabled(false);
        let mut interface = Interface::new(Config::new(HardwareAddress::Ip), &mut Link::default(), Instant::ZERO);
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(LOCAL.into(), 24)]));
        socket.connect(interface.context(), (REMOTE, PORT), (LOCAL, PORT)).map_err(|_| Reason::Fault)?;
        let mut sockets = SocketSet::new(vec![SocketStorage::EMPTY]);
        let handle = sockets.add(socket);
        let mut engine = Box::new(Self {
            interface,
            sockets,
            handle,
            clock: Instant::ZERO,
            snd_una: 0,
            rcv_nxt: 1,
            window: 0,
            staged: [0; MAX_FRAME],
            staged_seq: 0,
            staged_len: 0,
        });
        engine.stage().ok_or(Reason::Fault)?;
        engine.snd_una = engine.staged_seq.wrapping_add(1);

        // The options are the MSS, the largest window scale, and SACK permitted.
        let [high, low] = mss.to_be_bytes();
        let mut syn_ack = [0; HEADERS_LEN + 12];
        put(&mut syn_ack, HEADERS_LEN, [2, 4, high, low, 1, 3, 3, 14, 1, 1, 4, 2]);
        engine.inject(&mut syn_ack, 0, SYN | ACK, 12);
        engine.reopen_window();
        engine.acknowledge(0);
        engine.socket().may_send().then_some(engine).ok_or(Reason::Fault)
    }

    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// Appends to the stream to send. The caller keeps within the capacity.
    pub fn enqueue(&mut self, bytes: &[u8]) {
        let taken = self.socket().send_slice(bytes);
        debug_assert_eq!(taken, Ok(bytes.len()));
    }

    /// Drops `len` bytes from the head of the stream to send.
    pub fn acknowledge(&mut self, len: usize) {
        self.snd_una = self.snd_una.wrapping_add(len as u32);
        self.inject(&mut [0; HEADERS_LEN], self.rcv_nxt, ACK, 0);
        if self.staged_range().end <= 0 {
            (self.staged_seq, self.staged_len) = (self.snd_una, 0);
        }
    }

    /// The segment that starts `offset` bytes into the stream to send, or its rest if one spans that point.
    ///
    /// Going back makes the socket time out and start again from the head, so it costs as much as `offset` is large.
    pub fn segment_at(&mut self, offset: usize) -> &[u8] {
        let offset = offset as isize;
        if offset < self.staged_range().start {
            self.clock += PAST_ANY_TIMEOUT;
        }
        while !self.staged_range().contains(&offset) {
            if self.stage().is_none_or(|len| len == 0) {
                debug_assert!(false, "the socket has nothing at offset {offset}");
                return &[];
            }
        }
        &self.staged[HEADERS_LEN..][(offset - self.staged_range().start) as usize..self.staged_len]
    }

    fn staged_range(&self) -> Range<isize> {
        let start = self.staged_seq.wrapping_sub(self.snd_una) as i32 as isize;
        start..start + self.staged_len as isize
    }

    /// Has the socket send one packet, and returns the length of its payload.
    fn stage(&mut self) -> Option<usize> {
        let mut link = Link { out: &mut self.staged, ..Link::default() };
        self.interface.poll_egress(self.clock, &mut link, &mut self.sockets);
        let segment = link.sent()?;
        (self.staged_seq, self.staged_len) = (segment.seq, segment.payload.len());
        Some(self.staged_len)
    }

    /// Takes `payload`, which belongs `offset` bytes after the end of the received stream and within the capacity.
    ///
    /// Returns how much longer the stream has become, and a block held beyond its new end, as offsets from there.
    pub fn receive(&mut self, offset: usize, payload: &[u8]) -> (usize, Option<Range<u32>>) {
        if offset + payload.len() > self.window {
            self.reopen_window();
        }
        let before = self.socket().recv_queue();
        let (mut packet, mut held) = ([0; MAX_FRAME], None);
        let mut seq = self.rcv_nxt.wrapping_add(offset as u32);
        for piece in payload.chunks(MAX_FRAME - HEADERS_LEN) {
            let packet = &mut packet[..HEADERS_LEN + piece.len()];
            packet[HEADERS_LEN..].copy_from_slice(piece);
            held = self.inject(packet, seq, ACK, 0);
            seq = seq.wrapping_add(piece.len() as u32);
        }
        let grown = self.socket().recv_queue() - before;
        self.rcv_nxt = self.rcv_nxt.wrapping_add(grown as u32);
        self.window = self.window.saturating_sub(grown);
        (grown, held)
    }

    /// The socket accepts only what its last ACK offered. A byte that it already has draws a new ACK and no data.
    fn reopen_window(&mut self) {
        self.inject(&mut [0; HEADERS_LEN + 1], self.rcv_nxt.wrapping_sub(1), ACK, 0);
        let socket = self.socket();
        self.window = (socket.recv_capacity() - socket.recv_queue()).saturating_sub(rounding(socket.recv_capacity()));
    }

    /// Lends `take` the first contiguous received bytes, and consumes as many as it returns.
    pub fn consume(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let taken = self.socket().recv(|bytes| {
            let len = take(bytes).min(bytes.len());
            (len, len)
        });
        taken.unwrap_or(0)
    }

    /// Copies the first received bytes without consuming them.
    pub fn peek(&mut self, buffer: &mut [u8]) -> usize {
        self.socket().peek_slice(buffer).unwrap_or(0)
    }

    /// Fills in the zeroed or reused headers of `packet` and gives it to the socket. Returns the reply's SACK block.
    fn inject(&mut self, packet: &mut [u8], seq: u32, flags: u8, options_len: u8) -> Option<Range<u32>> {
        let [high, low] = (packet.len() as u16).to_be_bytes();
        put(packet, 0, [0x45, 0, high, low, 0, 0, 0, 0, 64, 6]);
        put(packet, 12, REMOTE.octets());
        put(packet, 16, LOCAL.octets());
        let tcp = &mut packet[IPV4_LEN..];
        put(tcp, 0, PORT.to_be_bytes());
        put(tcp, 2, PORT.to_be_bytes());
        put(tcp, 4, seq.to_be_bytes());
        put(tcp, 8, self.snd_una.to_be_bytes());
        put(tcp, 12, [(TCP_LEN as u8 + options_len) << 2, flags, 0xff, 0xff]);
        let mut link = Link { inbound: Some(packet), out: &mut [0; REPLY_LEN], sent: 0 };
        self.interface.poll_ingress_single(self.clock, &mut link, &mut self.sockets);
        let reply = link.sent()?;
        reply.sack_blocks().next().map(|(start, end)| start.wrapping_sub(reply.ack)..end.wrapping_sub(reply.ack))
    }
}

/// At least what the socket's window scale rounds off a window, given the size of its buffer.
fn rounding(capacity: usize) -> usize {
    capacity / (1 << 14) + 1
}

/// A buffer whose pages cost nothing until they are written.
///
/// It is not zeroed, because glibc's `calloc` touches the pages of a block that it takes from its heap.
fn buffer(len: usize) -> Result<SocketBuffer<'static>, Reason> {
    let layout = Layout::array::<u8>(len).ok().filter(|_| (1..=MAX_CAPACITY).contains(&len)).ok_or(Reason::NoMemory)?;
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc::alloc(layout) };
    if start.is_null() {
        return Err(Reason::NoMemory);
    }
    // A `Vec<u8>` must not hold uninitialised bytes. Assembly may write whatever it can reach, so from here on the
    // compiler takes them as written. smoltcp's ring never shows them: it reads only what it has been given.
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", in(reg) start, options(nostack, preserves_flags)) };
    // SAFETY: the global allocator gave us `len` bytes, with the layout of a `Vec<u8>` of that capacity.
    Ok(SocketBuffer::new(unsafe { Vec::from_raw_parts(start, len, len) }))
}

/// The device for one call into smoltcp: at most one packet in and one out.
#[derive(Default)]
struct Link<'a> {
    inbound: Option<&'a [u8]>,
    out: &'a mut [u8],
    sent: usize,
}

impl Link<'_> {
    fn sent(&self) -> Option<Segment<'_>> {
        Segment::read(self.out.get(IPV4_LEN..self.sent)?)
    }
}

struct Inbound<'a>(&'a [u8]);

struct Outbound<'a>(&'a mut [u8], &'a mut usize);

impl phy::Device for Link<'_> {
    type RxToken<'a>
        = Inbound<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outbound<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Inbound<'_>, Outbound<'_>)> {
        Some((Inbound(self.inbound.take()?), Outbound(self.out, &mut self.sent)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outbound<'_>> {
        Some(Outbound(self.out, &mut self.sent))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MAX_FRAME;
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

impl phy::RxToken for Inbound<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outbound<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        *self.1 = len;
        write(&mut self.0[..len])
    }
}
