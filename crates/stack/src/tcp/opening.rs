//! The three-way handshake (RFC 9293, section 3.5), for connections that the kernel never sees.

use std::time::Duration;

use sidelane_flow::{Flow, Options, Path, Reason, Snapshot, Time, WindowScales};
use smoltcp::wire::{TcpOption, TcpPacket, TcpSeqNumber};

use super::connection::Connection;
use super::cubic::INITIAL_SEGMENTS;
use super::sequence::{after, distance};
use super::timestamps::Clock;
use crate::checksum::{fold, sum};
use crate::framing::{Framing, IPV6_LEN};
use crate::segment::{ACK, FIN, RST, SYN, Segment, TCP_LEN, options};
use crate::{Body, Packet, Wire};

/// RFC 6298, section 2.1. It doubles with each SYN.
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);
/// How many SYNs are sent, over 63 s.
const ATTEMPTS: u32 = 6;
/// Enough for the window that a connection offers.
const SCALE: u8 = 7;
/// A SYN's window is never scaled.
const WINDOW: u16 = u16::MAX;

/// What a SYN's options offer.
#[derive(Clone, Copy)]
struct Offer {
    mss: u16,
    scale: Option<u8>,
    sack: bool,
    timestamps: bool,
}

/// A connection that is being opened.
pub struct Handshake {
    flow: Flow,
    path: Path,
    framing: Framing,
    clock: Clock,
    /// The sequence number of our SYN.
    first: u32,
    /// The sequence number after the peer's SYN, and its options, once it has come.
    peer: Option<(u32, Offer)>,
    attempts: u32,
    sent_at: Time,
    due: Time,
}

/// What a segment did to a [`Handshake`].
pub enum Opening {
    /// Nothing is decided.
    Pending,
    /// The connection is open. Unless the segment was a SYN, it may carry data and is to be input too.
    Established(Box<Connection>),
    /// The peer sent a reset.
    Refused,
    /// The connection cannot be carried.
    Failed(Reason),
}

impl Handshake {
    /// An active open, whose SYN goes out at the first poll. Nobody else must be able to guess `secret`.
    pub fn connect(flow: Flow, path: &Path, secret: u64, now: Time) -> Self {
        // RFC 6528: a later connection between the same ports starts later in the sequence space.
        let first = (secret as u32).wrapping_add((now.0 / 64) as u32);
        let clock = Clock::new(Some(((secret >> 32) as u32).wrapping_add((now.0 / 1_000_000) as u32)), now);
        let framing = Framing::new(flow, path, 0, Options::default().hop_limit);
        Self { flow, path: *path, framing, clock, first, peer: None, attempts: 0, sent_at: now, due: now }
    }

    /// A passive open, if `packet` is a SYN that asks for one. Its data is left for the peer to send again.
    pub fn accept(packet: &Packet<'_>, path: &Path, secret: u64, now: Time) -> Option<Self> {
        let Body::Tcp(segment) = &packet.body else { return None };
        let remote = packet.flow.remote();
        let is_unicast = !remote.ip().is_multicast() && !remote.ip().is_unspecified() && path.next_hop[0] & 1 == 0;
        (segment.is_opening() && is_unicast).then(|| {
            let mut handshake = Self::connect(packet.flow, path, secret, now);
            handshake.take_syn(packet, segment, now);
            handshake
        })
    }

    /// Sends our SYN if it is due. Returns when to poll again, or `None` once the peer has been given up.
    pub fn poll(&mut self, now: Time, wire: &mut impl Wire) -> Option<Time> {
        if self.due <= now {
            if self.attempts >= ATTEMPTS {
                return None;
            }
            self.send_syn(now, wire);
            self.due = now + FIRST_TIMEOUT * (1 << self.attempts);
            (self.attempts, self.sent_at) = (self.attempts + 1, now);
        }
        Some(self.due)
    }

    /// Takes a packet of this flow. The connection gets `options`.
    pub fn input(&mut self, packet: &Packet<'_>, options: &Options, now: Time, wire: &mut impl Wire) -> Opening {
        let Body::Tcp(segment) = &packet.body else { return Opening::Pending };
        let has = |flag| segment.flags & flag != 0;
        let answers_us = has(ACK) && segment.ack == after(self.first, 1);
        if has(RST) {
            let is_exact = self.peer.map_or(answers_us, |(next, _)| segment.seq == next);
            return if is_exact { Opening::Refused } else { Opening::Pending };
        }
        if has(ACK) && !answers_us {
            refuse(packet, &self.path, wire);
            return Opening::Pending;
        }
        if has(SYN) && self.peer.is_none() {
            self.take_syn(packet, segment, now);
        }
        let Some((next, offer)) = self.peer else { return Opening::Pending };
        let offset = distance(next, after(segment.seq, has(SYN).into()));
        if answers_us && (0..=WINDOW as isize).contains(&offset) {
            return self.establish(segment, next, offer, options, now);
        }
        // The peer has repeated its SYN, or both ends are opening at once.
        if has(SYN) && offset == 0 {
            self.send_syn(now, wire);
        }
        Opening::Pending
    }

    /// Whether `sequence`, as an ICMP error quotes it, is that of our SYN.
    pub fn has_sent(&self, sequence: u32) -> bool {
        sequence == self.first
    }

    fn take_syn(&mut self, packet: &Packet<'_>, segment: &Segment<'_>, now: Time) {
        self.peer = Some((after(segment.seq, 1), Offer::read(packet, segment)));
        self.clock.record(segment, now);
    }

    fn establish(&self, segment: &Segment<'_>, next: u32, offer: Offer, options: &Options, now: Time) -> Opening {
        let scales = offer.scale.map_or_else(WindowScales::default, |send| WindowScales { send, receive: SCALE });
        let snapshot = Snapshot {
            snd_una: after(self.first, 1),
            snd_wnd: u32::from(segment.window) << if segment.flags & SYN == 0 { scales.send } else { 0 },
            rcv_nxt: next,
            rcv_wnd: WINDOW.into(),
            mss: offer.mss,
            scales,
            sack: offer.sack,
            timestamp: self.clock.stamp(now).filter(|_| offer.timestamps).map(|stamps| stamps.value),
            // Karn's rule.
            round_trip: if self.attempts == 1 { now.since(self.sent_at) } else { Duration::ZERO },
            congestion_window: INITIAL_SEGMENTS as u32 * u32::from(offer.mss.min(self.mss())),
            ..Snapshot::default()
        };
        match Connection::adopt(self.flow, &self.path, &snapshot, options, now) {
            Ok(mut connection) => {
                // Linux checks the timestamp that the handshake's last ACK echoes.
                connection.transmitter.clock.record(segment, now);
                Opening::Established(Box::new(connection))
            }
            Err(reason) => Opening::Failed(reason),
        }
    }

    fn mss(&self) -> u16 {
        self.framing.room(&self.path).saturating_sub(TCP_LEN) as u16
    }

    /// A SYN that the wire has no room for counts as lost.
    fn send_syn(&mut self, now: Time, wire: &mut impl Wire) {
        const LEN: usize = TCP_LEN + 20;
        let everything = Offer { mss: 0, scale: Some(0), sack: true, timestamps: true };
        let (ack, offer) = self.peer.unwrap_or((0, everything));
        let mut header = [0; LEN];
        let mut syn = TcpPacket::new_unchecked(&mut header);
        syn.set_header_len(LEN as u8);
        syn.set_syn(true);
        syn.set_ack(self.peer.is_some());
        syn.set_seq_number(TcpSeqNumber(self.first.cast_signed()));
        syn.set_ack_number(TcpSeqNumber(ack.cast_signed()));
        syn.set_window_len(WINDOW);
        let stamps = self.clock.stamp(now).filter(|_| offer.timestamps);
        let agreed = [
            Some(TcpOption::MaxSegmentSize(self.mss())),
            offer.sack.then_some(TcpOption::SackPermitted),
            stamps.map(|stamps| TcpOption::TimeStamp { tsval: stamps.value, tsecr: stamps.echo }),
            Some(TcpOption::NoOperation),
            offer.scale.map(|_| TcpOption::WindowScale(SCALE)),
        ];
        agreed.iter().flatten().fold(syn.options_mut(), |rest, option| option.emit(rest));
        wire.transmit(self.framing.len() + LEN, |frame| {
            let (segment, total) = self.framing.write(frame);
            segment[4..].copy_from_slice(&header[4..]);
            TcpPacket::new_unchecked(segment).set_checksum(!fold(total + sum(&header[4..])));
        });
    }
}

impl Offer {
    fn read(packet: &Packet<'_>, segment: &Segment<'_>) -> Self {
        // RFC 9293, section 3.7.1, gives the MSS of a peer that announces none.
        let (ip_len, mss) = match packet.ip.first() {
            Some(first) if first >> 4 == 4 => (usize::from(first & 0xf) * 4, 536),
            _ => (IPV6_LEN, 1220),
        };
        let mut offer = Self { mss, scale: None, sack: false, timestamps: segment.timestamps.is_some() };
        let end = packet.ip.len().saturating_sub(segment.payload.len());
        for (option, _) in options(packet.ip.get(ip_len + TCP_LEN..end).unwrap_or_default()) {
            match option {
                TcpOption::MaxSegmentSize(mss) => offer.mss = mss,
                // RFC 7323, section 2.3.
                TcpOption::WindowScale(shift) => offer.scale = Some(shift.min(14)),
                TcpOption::SackPermitted => offer.sack = true,
                _ => {}
            }
        }
        offer
    }
}

/// Answers a segment that belongs to no connection with a reset (RFC 9293, section 3.5.2).
pub fn refuse(packet: &Packet<'_>, path: &Path, wire: &mut impl Wire) {
    let Body::Tcp(segment) = &packet.body else { return };
    let len = segment.payload.len() + (segment.flags & (SYN | FIN)).count_ones() as usize;
    let reset = match segment.flags & (RST | ACK) {
        _ if path.next_hop[0] & 1 != 0 => return,
        0 => Segment { ack: after(segment.seq, len), flags: RST | ACK, ..Segment::default() },
        ACK => Segment { seq: segment.ack, flags: RST, ..Segment::default() },
        _ => return,
    };
    reset.transmit(&mut Framing::new(packet.flow, path, 0, Options::default().hop_limit), wire);
}
