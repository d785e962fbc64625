//! Firewall rules, in one form for nftables and iptables.

use std::fmt;
use std::sync::Arc;

/// The way that a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the socket.
    In,
    /// From it.
    Out,
}

/// One of a packet's two addresses or ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// Its sender's.
    Source,
    /// Its receiver's.
    Destination,
}

/// Something that a rule reads. Each has the length and the byte order that nftables gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// An offset and a length, from the Ethernet header.
    Link(usize, usize),
    /// The same, from the IP header.
    Network(usize, usize),
    /// The same, from the TCP or UDP header.
    Transport(usize, usize),
    /// `meta protocol`.
    EtherType,
    /// `meta nfproto`.
    Family,
    /// `meta l4proto`.
    Protocol,
    /// `meta mark`.
    Mark,
    /// `meta pkttype`.
    PacketType,
    /// `meta skuid`.
    Owner,
    /// `meta iif` or `meta oif`.
    Index(Direction),
    /// `meta iifname` or `meta oifname`.
    Name(Direction),
    /// `ct state`.
    State,
    /// `ct status`.
    Status,
    /// `ct mark`.
    ConnectionMark,
    /// `ct direction`.
    IsReply,
    /// `fib saddr type` or `fib daddr type`.
    AddressType(End),
    /// `fib saddr . iif oif`.
    ReversePath,
    /// `fib saddr . iif oif exists`.
    HasReversePath,
}

impl Field {
    /// An address in the IP header, where those have this length.
    pub fn address(end: End, len: usize) -> Self {
        Self::Network(if len == 4 { 12 } else { 8 } + if end == End::Source { 0 } else { len }, len)
    }

    /// A port.
    pub fn port(end: End) -> Self {
        Self::Transport(if end == End::Source { 0 } else { 2 }, 2)
    }
}

/// What a rule computes from a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// A field as it is.
    Field(Field),
    /// These bytes.
    Constant(Vec<u8>),
    /// This many bytes that cannot be told.
    Unknown(usize),
    /// A value, a mask to AND it with, and bytes to XOR that with.
    Masked(Box<Value>, Vec<u8>, Vec<u8>),
    /// A value with each group of this many bytes in the other of the host's and the network's order.
    Reordered(Box<Value>, usize),
    /// The first so many bytes of these values, each padded to a multiple of four.
    Joined(Vec<Value>, usize),
}

impl Value {
    /// Only the bits of `mask`.
    pub fn masked(self, mask: &[u8]) -> Self {
        Self::Masked(self.into(), mask.into(), vec![0; mask.len()])
    }

    /// Whether it is `bytes`.
    pub fn is(self, bytes: &[u8]) -> Test {
        Test::Equal(self, Self::Constant(bytes.into()))
    }

    /// Whether it has any of the bits of `mask`.
    pub fn has_any(self, mask: &[u8]) -> Test {
        self.masked(mask).is(&vec![0; mask.len()]).inverted_if(true)
    }

    /// Whether it is from `low` to `high`, as a big-endian number.
    pub fn within(self, low: &[u8], high: &[u8]) -> Test {
        Test::Within(self, low.into(), high.into())
    }
}

/// A condition on a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Test {
    /// The two are the same.
    Equal(Value, Value),
    /// See [`Value::within`].
    Within(Value, Vec<u8>, Vec<u8>),
    /// The value is in the set or, if the flag is set, is not.
    Member(Arc<Set>, Value, bool),
    /// Conntrack has attached an entry to the packet.
    Tracked,
    /// This does not hold.
    Not(Box<Test>),
    /// Each of these holds.
    All(Vec<Test>),
    /// One of these holds.
    Any(Vec<Test>),
    /// It cannot be told, as of a rate limit or a quota.
    Unknown,
}

impl Test {
    /// What always holds.
    pub const ALWAYS: Self = Self::All(Vec::new());
    /// What never does.
    pub const NEVER: Self = Self::Any(Vec::new());

    /// The opposite, or else the same.
    pub fn inverted_if(self, is_inverted: bool) -> Self {
        if is_inverted { Self::Not(self.into()) } else { self }
    }
}

/// What ends a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next rule.
    Continue,
    /// On to the next base chain.
    Accept,
    /// A drop or a reject.
    Drop,
    /// Back to the calling chain.
    Return,
    /// To a chain that returns here.
    Jump(Arc<Chain>),
    /// To a chain that returns to this one's caller.
    Goto(Arc<Chain>),
}

/// A part of a rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// The rule goes on only if this holds.
    If(Test),
    /// The rule ends.
    Verdict(Verdict),
    /// The rule ends with the verdict that a map has for the value.
    Map(Arc<Set>, Value),
    /// `notrack`.
    Untrack,
    /// The named statement changes the packet, its way or the firewall's state, unless the test holds.
    Act(String, Test),
}

impl Step {
    /// A statement that always has an effect, or whose effect is not known.
    pub fn act(name: &str) -> Self {
        Self::Act(name.into(), Test::NEVER)
    }
}

/// One rule of a chain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// As `nft --handle` shows it.
    pub handle: Option<u64>,
    /// What it does, in order.
    pub steps: Vec<Step>,
}

/// What holds a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tool {
    /// nftables, with the `NFPROTO_` number of the table's family.
    Nftables(u8),
    /// Legacy iptables.
    Iptables,
    /// Legacy ip6tables.
    Ip6tables,
}

/// Names a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Table {
    /// What holds it.
    pub tool: Tool,
    /// Its name, which need not be UTF-8.
    pub name: Vec<u8>,
}

/// Names a chain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Chain {
    /// Its table.
    pub table: Table,
    /// Its name there.
    pub name: Vec<u8>,
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = match self.table.tool {
            Tool::Nftables(1) => "nftables table inet",
            Tool::Nftables(2) => "nftables table ip",
            Tool::Nftables(5) => "nftables table netdev",
            Tool::Nftables(7) => "nftables table bridge",
            Tool::Nftables(10) => "nftables table ip6",
            Tool::Nftables(_) => "nftables table",
            Tool::Iptables => "iptables-legacy table",
            Tool::Ip6tables => "ip6tables-legacy table",
        };
        write!(f, "chain {} in {table} {}", self.name.escape_ascii(), self.table.name.escape_ascii())
    }
}

/// Names a set.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Set {
    /// A set or a map of nftables.
    Nftables {
        /// Its table.
        table: Table,
        /// Its name there.
        name: Vec<u8>,
        /// Whether its elements last as long as the rules that use it.
        is_constant: bool,
    },
    /// An ipset.
    Ipset {
        /// Its name.
        name: Vec<u8>,
        /// Its type, such as `hash:ip,port`.
        kind: String,
        /// The length of its addresses.
        address_len: usize,
    },
}

/// What a set has for a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Element {
    /// Nothing.
    Absent,
    /// An element. Only that of a verdict map has another verdict than [`Verdict::Continue`].
    Present(Verdict),
    /// An element with a limit or a quota of its own, or the set cannot be asked.
    Unknown,
}

/// Where packets enter a base chain, in the order in which they get there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "they are netfilter's names")]
pub enum Hook {
    Ingress,
    Prerouting,
    Input,
    Output,
    Postrouting,
    /// The bridge family's output and postrouting.
    Bridge,
    Egress,
}

impl Hook {
    /// The hook with this number in the IP families. That for forwarding sees no socket's packets.
    pub fn of_ip(number: u32) -> Option<Self> {
        *[Some(Self::Prerouting), Some(Self::Input), None, Some(Self::Output), Some(Self::Postrouting)]
            .get(number as usize)?
    }
}

/// A chain that is attached to a hook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base {
    /// The chain.
    pub chain: Arc<Chain>,
    /// The hook.
    pub hook: Hook,
    /// Its place there.
    pub priority: i32,
    /// At ingress and egress, how the names of its devices begin. A whole name ends with a zero.
    pub devices: Vec<Vec<u8>>,
    /// Whether it sees only the packet that makes a conntrack entry.
    pub is_nat: bool,
    /// Whether its policy is to drop.
    pub drops: bool,
}
