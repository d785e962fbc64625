//! What is known of the packets that a lane would carry for a flow.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};

use sidelane_flow::{Flow, Protocol};

use crate::bits::Bits;
use crate::control::Device;
use crate::rule::{Direction, End, Field, Value};
use crate::truth::Truth;

// The bits of `ct state`.
const INVALID: u32 = 1;
const ESTABLISHED: u32 = 2;
const RELATED: u32 = 4;
const NEW: u32 = 8;
const UNTRACKED: u32 = 64;

// Those of `ct status`.
const EXPECTED: u32 = 1;
const SEEN_REPLY: u32 = 2;
const ASSURED: u32 = 4;

// TCP's flags, and where they are.
const FIN: u8 = 1;
const RST: u8 = 4;
const PSH: u8 = 8;
const ACK: u8 = 16;
const FLAGS_AT: usize = 13;

/// A flow that is to be judged.
#[derive(Clone, Copy, Debug)]
pub struct Subject {
    /// The flow. Either address may be a group's. A group's source, or its port, may be zero for any.
    pub flow: Flow,
    /// The ways in which its packets go. A group's go only one.
    pub directions: &'static [Direction],
    /// The socket's user.
    pub owner: u32,
    /// `SO_MARK`.
    pub mark: u32,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub traffic_class: u8,
    /// Whether an unmarked packet to the peer would leave by the flow's interface.
    pub is_symmetric: bool,
    /// Its conntrack entry, if it has one yet.
    pub connection: Option<Connection>,
}

/// A conntrack entry without NAT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The way that its first packet went.
    pub original: Direction,
    /// `ct status`.
    pub status: u32,
    /// `ct mark`.
    pub mark: u32,
    /// Whether a helper reads its payload, as that of FTP does.
    pub has_helper: bool,
}

impl Subject {
    /// The values of `ct state` that its packets can have.
    pub(crate) fn states(&self, direction: Direction) -> &'static [u32] {
        let is_answerable = !self.flow.local().ip().is_multicast() && !self.flow.remote().ip().is_multicast();
        match self.connection {
            None if self.flow.local().ip().is_multicast() => &[NEW],
            // Conntrack may pick a connection up in mid-stream, or refuse to.
            None => &[NEW, ESTABLISHED, INVALID],
            Some(entry) if entry.status & SEEN_REPLY != 0 || entry.original != direction => &[ESTABLISHED],
            Some(entry) if entry.status & EXPECTED != 0 => &[RELATED, ESTABLISHED],
            Some(_) if is_answerable => &[NEW, ESTABLISHED],
            Some(_) => &[NEW],
        }
    }

    /// The TCP flags that they can have. The kernel opens and closes, but a lane hears the peer close.
    pub(crate) fn flags(&self, direction: Direction) -> &'static [u8] {
        match direction {
            Direction::In => &[ACK | PSH, ACK, ACK | FIN, ACK | FIN | PSH, ACK | RST, RST],
            Direction::Out => &[ACK | PSH, ACK],
        }
    }
}

/// One kind of a flow's packets, on its way through the hooks.
pub(crate) struct Packet<'a> {
    pub subject: &'a Subject,
    pub direction: Direction,
    /// `None` below the flow's own interface, where a frame may have a tag and leave by any port.
    pub device: Option<&'a Device>,
    pub is_past_conntrack: bool,
    pub is_untracked: Truth,
    state: u32,
    flags: u8,
    /// Whether a rule has looked. If none has, other states or flags would fare the same.
    pub state_was_read: Cell<bool>,
    pub flags_were_read: Cell<bool>,
}

impl<'a> Packet<'a> {
    pub fn new(subject: &'a Subject, direction: Direction, state: u32, flags: u8) -> Self {
        Self {
            subject,
            direction,
            device: None,
            is_past_conntrack: false,
            is_untracked: Truth::No,
            state,
            flags,
            state_was_read: Cell::new(false),
            flags_were_read: Cell::new(false),
        }
    }

    /// Whether NAT chains would see it.
    pub fn makes_entry(&self) -> bool {
        self.subject.connection.is_none() && self.state == NEW && self.is_untracked != Truth::Yes
    }

    pub fn is_tracked(&self) -> Truth {
        self.state_was_read.set(true);
        !self.is_untracked & (self.is_past_conntrack && self.state != INVALID).into()
    }

    pub fn value(&self, value: &Value) -> Bits {
        match value {
            Value::Field(field) => self.field(*field),
            Value::Constant(bytes) => Bits::known(bytes),
            Value::Unknown(len) => Bits::unknown(*len),
            Value::Masked(value, mask, xor) => self.value(value).masked(mask, xor),
            Value::Reordered(value, size) => self.value(value).reordered(*size),
            Value::Joined(parts, len) => {
                parts.iter().fold(Bits::known(&[]), |bits, part| bits.join(&self.value(part))).slice(0, *len)
            }
        }
    }

    fn field(&self, field: Field) -> Bits {
        let number = |number: Option<u32>| number.map_or(Bits::unknown(4), |number| Bits::known(&number.to_ne_bytes()));
        let byte = |byte: Option<u8>| byte.map_or(Bits::unknown(1), |byte| Bits::known(&[byte]));
        let Subject { flow, connection, .. } = self.subject;
        let (is_in, is_ipv4) = (self.direction == Direction::In, flow.local().is_ipv4());
        let is_symmetric = is_in && self.subject.is_symmetric;
        let ether_type = if is_ipv4 { [0x08, 0x00] } else { [0x86, 0xdd] };
        match field {
            Field::Link(offset, len) if is_in => Bits::unknown(14).with(12, &ether_type).slice(offset, len),
            Field::Link(_, len) => Bits::unknown(len),
            Field::Network(offset, len) => self.network(offset, len),
            Field::Transport(offset, len) => self.transport(offset, len),
            Field::EtherType => self.device.map_or(Bits::unknown(2), |_| Bits::known(&ether_type)),
            Field::Family => Bits::known(&[if is_ipv4 { 2 } else { 10 }]),
            Field::Protocol => Bits::known(&[flow.protocol() as u8]),
            Field::Mark => number(Some(if is_in { 0 } else { self.subject.mark })),
            Field::PacketType => byte(is_in.then_some(if flow.local().ip().is_multicast() { 2 } else { 0 })),
            Field::Owner => number((!is_in).then_some(self.subject.owner)),
            Field::Index(direction) if direction != self.direction => number(Some(0)),
            Field::Index(_) => number(self.device.map(|device| device.index)),
            Field::Name(direction) if direction != self.direction => Bits::known(&[0; 16]),
            Field::Name(_) => {
                self.device.map_or(Bits::unknown(16), |it| Bits::known(&[0; 16]).with(0, it.name.as_bytes()))
            }
            Field::State => number(match (self.is_untracked, self.is_tracked()) {
                (Truth::Yes, _) => Some(UNTRACKED),
                (Truth::Maybe, _) => None,
                (Truth::No, Truth::Yes) => Some(self.state),
                (Truth::No, _) => Some(INVALID),
            }),
            Field::Status => connection.map_or(Bits::unknown(4), |Connection { status, .. }| {
                Bits::unknown(4).between(0, &status.to_ne_bytes(), &(status | SEEN_REPLY | ASSURED).to_ne_bytes())
            }),
            Field::ConnectionMark => number(Some(connection.map_or(0, |entry| entry.mark))),
            Field::IsReply => byte(connection.map(|entry| (entry.original != self.direction).into())),
            // `RTN_MULTICAST`, `RTN_LOCAL` and `RTN_UNICAST`.
            Field::AddressType(end) if self.end(end).ip().is_multicast() => number(Some(5)),
            Field::AddressType(end) => number(Some(if self.end(end) == flow.local() { 2 } else { 1 })),
            Field::ReversePath => number(self.device.filter(|_| is_symmetric).map(|device| device.index)),
            Field::HasReversePath => byte(is_symmetric.then_some(1)),
        }
    }

    fn end(&self, end: End) -> SocketAddr {
        let flow = &self.subject.flow;
        if (end == End::Source) == (self.direction == Direction::Out) { flow.local() } else { flow.remote() }
    }

    /// A lane is given no fragment, and no packet with options or extension headers. So the transport header follows.
    fn network(&self, offset: usize, len: usize) -> Bits {
        let protocol = [self.subject.flow.protocol() as u8];
        let [least, most] = if self.direction == Direction::Out { [self.subject.traffic_class; 2] } else { [0, 0xff] };
        let (header, header_len) = match (self.end(End::Source).ip(), self.end(End::Destination).ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let fixed = Bits::unknown(20).between(0, &[0x45, least], &[0x45, most]).between(6, &[0, 0], &[0x40, 0]);
                (fixed.with(9, &protocol).with(12, unless_zero(&source.octets())).with(16, &destination.octets()), 20)
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                let [least, most] = [[0x60 | least >> 4, least << 4], [0x60 | most >> 4, most << 4 | 0xf]];
                let fixed = Bits::unknown(40).between(0, &least, &most).with(6, &protocol);
                (fixed.with(8, unless_zero(&source.octets())).with(24, &destination.octets()), 40)
            }
            _ => return Bits::unknown(len),
        };
        offset.checked_sub(header_len).map_or_else(|| header.slice(offset, len), |offset| self.transport(offset, len))
    }

    fn transport(&self, offset: usize, len: usize) -> Bits {
        let [source, destination] = [End::Source, End::Destination].map(|end| self.end(end).port().to_be_bytes());
        let mut header = Bits::unknown(20).with(0, unless_zero(&source)).with(2, &destination);
        if self.subject.flow.protocol() == Protocol::Tcp && (offset..offset.saturating_add(len)).contains(&FLAGS_AT) {
            self.flags_were_read.set(true);
            header = header.between(FLAGS_AT - 1, &[0, self.flags], &[0xf0, self.flags]);
        }
        header.slice(offset, len)
    }
}

/// The bytes that are known of a source's address or port.
fn unless_zero(bytes: &[u8]) -> &[u8] {
    if bytes.iter().all(|byte| *byte == 0) { &[] } else { bytes }
}
