//! The matches and targets of iptables, which are the same under nftables and legacy tables.
//!
//! Their layouts are those of `linux/netfilter/xt_*.h`.

use sidelane_policy::End::{Destination, Source};
use sidelane_policy::Value::Field as Of;
use sidelane_policy::{End, Field, Step, Test, Tool, Value, Verdict};

use super::ipset;
use super::nfnetlink::Nfnetlink;
use crate::netlink::{field, number, text};

/// A match or a target.
#[derive(Clone, Copy)]
pub struct Extension<'a> {
    pub name: &'a [u8],
    pub revision: u32,
    pub data: &'a [u8],
}

/// The length of the addresses in a table of iptables or ip6tables. Others, such as ebtables', have other extensions.
pub fn address_len(tool: Tool) -> Option<usize> {
    match tool {
        Tool::Iptables | Tool::Nftables(2) => Some(4),
        Tool::Ip6tables | Tool::Nftables(10) => Some(16),
        Tool::Nftables(_) => None,
    }
}

impl Extension<'_> {
    pub fn as_match(self, tool: Tool, socket: &mut Nfnetlink) -> Step {
        const RCHECK: u8 = 1;
        if self.name == b"recent" && self.byte(8) != Some(RCHECK) {
            return Step::act("recent");
        }
        Step::If(address_len(tool).and_then(|len| self.test(len, socket)).unwrap_or(Test::Unknown))
    }

    pub fn as_target(self) -> Step {
        let unless = match (self.name, self.revision) {
            // The last changes only a SYN.
            (b"LOG" | b"NFLOG" | b"TRACE" | b"AUDIT" | b"CHECKSUM" | b"TCPMSS", _) => return Step::If(Test::ALWAYS),
            (b"REJECT", _) => return Step::Verdict(Verdict::Drop),
            (b"NOTRACK", _) => return Step::Untrack,
            (b"CT", _) if self.short(0).is_some_and(|flags| flags & 3 != 0) => return Step::Untrack,
            (b"MARK", 2) => self.leaves_as_it_is(Field::Mark),
            (b"CONNMARK", 1) if self.byte(12) == Some(0) => self.leaves_as_it_is(Field::ConnectionMark),
            // Saving or restoring.
            (b"CONNMARK", 1 | 2) if self.data.starts_with(&[0; 4]) => {
                Some(Test::All([Field::Mark, Field::ConnectionMark].map(|mark| Of(mark).is(&[0; 4])).into()))
            }
            _ => None,
        };
        Step::Act(text(self.name), unless.unwrap_or(Test::NEVER))
    }

    /// `--set-xmark`.
    fn leaves_as_it_is(self, mark: Field) -> Option<Test> {
        let (xor, kept) = (self.data.get(..4)?, !number(self.data, 4)?);
        Some(Test::Equal(Of(mark), Value::Masked(Of(mark).into(), kept.to_ne_bytes().into(), xor.into())))
    }

    fn test(self, address_len: usize, socket: &mut Nfnetlink) -> Option<Test> {
        let marked =
            |mark| Some(Of(mark).masked(self.data.get(4..8)?).is(self.data.get(..4)?).inverted_if(self.byte(8)? != 0));
        Some(match (self.name, self.revision) {
            (b"comment", _) => Test::ALWAYS,
            // A lane is given no packet with an extension header.
            (b"rt" | b"frag" | b"hbh" | b"dst" | b"srh", _) => Test::NEVER,
            (b"udp", 0) => self.ports(self.byte(8)?)?,
            (b"tcp", 0) => {
                let [option, mask, flags, inverted] = field(self.data, 8)?;
                let flags = Of(Field::Transport(13, 1)).masked(&[mask]).is(&[flags]).inverted_if(inverted & 4 != 0);
                Test::All(vec![self.ports(inverted)?, flags, if option == 0 { Test::ALWAYS } else { Test::Unknown }])
            }
            (b"multiport", 1) => self.multiport()?,
            (b"iprange", 1) => self.address_ranges(address_len)?,
            (b"addrtype", 1) => self.address_types(address_len)?,
            (b"state", 0) => Of(Field::State).has_any(self.data.get(..4)?),
            (b"conntrack", 2 | 3) => self.conntrack()?,
            (b"mark", 1) => marked(Field::Mark)?,
            (b"connmark", 1) => Test::All(vec![Test::Tracked, marked(Field::ConnectionMark)?]),
            // Only `--uid-owner`.
            (b"owner", 1) if self.byte(16)? == 1 => {
                let [low, high] = [number(self.data, 0)?, number(self.data, 4)?].map(u32::to_be_bytes);
                Value::Reordered(Of(Field::Owner).into(), 4).within(&low, &high).inverted_if(self.byte(17)? & 1 != 0)
            }
            (b"pkttype", 0) => {
                Of(Field::PacketType).is(&[number(self.data, 0)? as u8]).inverted_if(number(self.data, 4)? != 0)
            }
            (b"rpfilter", 0) => Of(Field::HasReversePath).is(&[1]).inverted_if(self.byte(0)? & 8 != 0),
            // No flow under IPsec is promoted, so only `--pol none` matches.
            (b"policy", 0) => Test::NEVER.inverted_if(self.short(304)? & 4 != 0),
            (b"set", 1..=4) => self.set(address_len, socket)?,
            _ => return None,
        })
    }

    fn ports(self, inverted: u8) -> Option<Test> {
        let range =
            |end, at, bit| Some(ports(end, self.short(at)?, self.short(at + 2)?).inverted_if(inverted & bit != 0));
        Some(Test::All(vec![range(Source, 0, 1)?, range(Destination, 4, 2)?]))
    }

    fn multiport(self) -> Option<Test> {
        let ends = *[&[Source][..], &[Destination], &[Source, Destination]].get(usize::from(self.byte(0)?))?;
        let (mut ranges, mut first) = (Vec::new(), 0);
        while first < self.byte(1)?.into() {
            let last = first + usize::from(self.byte(32 + first)? != 0);
            let (low, high) = (self.short(2 + 2 * first)?, self.short(2 + 2 * last)?);
            ranges.extend(ends.iter().map(|end| ports(*end, low, high)));
            first = last + 1;
        }
        Some(Test::Any(ranges).inverted_if(self.byte(47)? != 0))
    }

    fn address_ranges(self, len: usize) -> Option<Test> {
        let (flags, address) = (self.byte(64)?, |at| self.data.get(at..at + len));
        let range = |(end, at, bit): (End, usize, u8)| {
            Some(
                Of(Field::address(end, len)).within(address(at)?, address(at + 16)?).inverted_if(flags & bit << 4 != 0),
            )
        };
        let given = [(Source, 0, 1), (Destination, 32, 2)].into_iter().filter(|(.., bit)| flags & bit != 0);
        given.map(range).collect::<Option<_>>().map(Test::All)
    }

    fn address_types(self, address_len: usize) -> Option<Test> {
        // The other flags limit it to an interface.
        let inverted = number(self.data, 4).filter(|flags| *flags < 4)?;
        let mut tests = Vec::new();
        for (end, types, bit) in [(Source, self.short(0)?, 1), (Destination, self.short(2)?, 2)] {
            // For IPv6 the other types overlap.
            if address_len == 16 && ![0, 1 << libc::RTN_LOCAL, 1 << libc::RTN_MULTICAST].contains(&types) {
                return None;
            }
            let given = (0..16u32).filter(|kind| types & 1 << kind != 0);
            let any = Test::Any(given.map(|kind| Of(Field::AddressType(end)).is(&kind.to_ne_bytes())).collect());
            tests.extend((types != 0).then(|| any.inverted_if(inverted & bit != 0)));
        }
        Some(Test::All(tests))
    }

    fn conntrack(self) -> Option<Test> {
        const STATE: u16 = 1;
        const STATE_ALIAS: u16 = 1 << 13;
        let (given, inverted, states) = (self.short(146)?, self.short(148)?, u32::from(self.short(150)?));
        // Two bits for NAT, which no promoted flow has, come before that of `UNTRACKED`.
        let states = (states & 0xf) | (states >> 2 & 0x40);
        let state = Of(Field::State).has_any(&states.to_ne_bytes()).inverted_if(inverted & STATE != 0);
        let tests =
            [(given & STATE != 0).then_some(state), (given & !(STATE | STATE_ALIAS) != 0).then_some(Test::Unknown)];
        Some(Test::All(tests.into_iter().flatten().collect()))
    }

    fn set(self, address_len: usize, socket: &mut Nfnetlink) -> Option<Test> {
        const RETURN_NOMATCH: u8 = 0x80;
        let [dimensions, flags] = field(self.data, 2)?;
        // Later revisions can compare an element's counters.
        let is_special = self.revision >= 3
            && (self.data.get(8..40)? != [0; 32] || number(self.data, 40)? & u32::from(RETURN_NOMATCH) != 0);
        if is_special || flags & RETURN_NOMATCH != 0 {
            return None;
        }
        let ends: Vec<_> =
            (1..=dimensions.min(6)).map(|at| if flags & 1 << at != 0 { Source } else { Destination }).collect();
        Some(ipset::membership(socket, self.short(0)?, &ends, address_len)?.inverted_if(flags & 1 != 0))
    }

    fn byte(self, offset: usize) -> Option<u8> {
        self.data.get(offset).copied()
    }

    fn short(self, offset: usize) -> Option<u16> {
        field(self.data, offset).map(u16::from_ne_bytes)
    }
}

fn ports(end: End, low: u16, high: u16) -> Test {
    Of(Field::port(end)).within(&low.to_be_bytes(), &high.to_be_bytes())
}
