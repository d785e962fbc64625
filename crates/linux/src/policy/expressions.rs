//! Turns an nftables rule, which is a program over registers, into steps over values.
//!
//! The numbers of each expression's attributes are those of `linux/netfilter/nf_tables.h`.

use sidelane_policy::Value::Field as Of;
use sidelane_policy::{Direction, End, Field, Step, Table, Test, Value, Verdict};

use super::nfnetlink::{Nfnetlink, verdict};
use super::sets;
use super::xtables::Extension;
use crate::netlink::{Attributes, text};

/// The registers hold this many words of four bytes.
const WORDS: usize = 16;
/// The most values that one is made of. Copying between registers could make their number grow exponentially.
const MOST_PARTS: usize = 256;

/// A value in the registers, its length, and how many values it is made of.
#[derive(Clone)]
struct Held(Value, usize, usize);

struct Decoder<'a> {
    socket: &'a mut Nfnetlink,
    table: &'a Table,
    /// Each value is at its first word.
    registers: [Option<Held>; WORDS],
    steps: Vec<Step>,
}

/// An expression that is not understood is taken to act on the packet.
pub fn decode(socket: &mut Nfnetlink, table: &Table, expressions: Attributes<'_>) -> Vec<Step> {
    let mut decoder = Decoder { socket, table, registers: Default::default(), steps: Vec::new() };
    for expression in expressions.nests() {
        let name = expression.name(1).unwrap_or_default();
        if decoder.expression(name, expression.nest(2).unwrap_or_default()).is_none() {
            decoder.steps.push(Step::act(&text(name)));
        }
    }
    decoder.steps
}

impl Decoder<'_> {
    fn expression(&mut self, name: &[u8], data: Attributes<'_>) -> Option<()> {
        let (number, bytes) = (|kind| data.big_endian(kind), |kind| data.nest(kind)?.get(1));
        let length = |kind| number(kind).map(|len| len as usize);
        let extension = || Some(Extension { name: data.name(1)?, revision: number(2)?, data: data.get(3)? });
        let step = match name {
            b"counter" | b"log" | b"last" => return Some(()),
            b"limit" | b"quota" | b"connlimit" => Step::If(Test::Unknown),
            b"numgen" | b"hash" | b"rt" | b"socket" | b"osf" | b"xfrm" | b"tunnel" | b"inner" => {
                self.registers = Default::default();
                Step::If(Test::Unknown)
            }
            b"reject" => Step::Verdict(Verdict::Drop),
            b"notrack" => Step::Untrack,
            b"dynset" => Step::act(&format!("update @{}", data.name(1)?.escape_ascii())),
            b"match" => extension()?.as_match(self.table.tool, self.socket),
            b"target" => extension()?.as_target(),
            b"immediate" if number(1)? == 0 => Step::Verdict(verdict(data.nest(2)?, self.table)?),
            b"immediate" => return self.load(number(1)?, Value::Constant(bytes(2)?.into()), bytes(2)?.len()),
            b"payload" if number(1).is_none() => Step::act("payload set"),
            b"payload" => {
                let header = [Field::Link, Field::Network, Field::Transport].get(length(2)?).copied();
                let (offset, len) = (length(3)?, length(4)?);
                return self.load_field(number(1)?, header.map(|header| (header(offset, len), len)));
            }
            b"meta" => return self.meta(data),
            b"ct" => return self.conntrack(data),
            b"fib" => return self.load_field(number(1)?, fib(number(2)?, number(3)?)),
            // A lane is given no packet with IPv6 extension headers or IPv4 options.
            b"exthdr" if [0, 2].contains(&number(6)?) && number(5)? == 0 => Step::If(Test::NEVER),
            b"exthdr" if [0, 2].contains(&number(6)?) => return self.load(number(1)?, Value::Constant(vec![0]), 1),
            b"exthdr" => return self.load_field(number(1)?, None),
            b"bitwise" if number(6).unwrap_or(0) != 0 => return self.load_field(number(2)?, None),
            b"bitwise" => {
                let (Held(value, len, parts), mask, xor) = (self.read(number(1)?, length(3)?)?, bytes(4)?, bytes(5)?);
                return self.store(number(2)?, Held(Value::Masked(value.into(), mask.into(), xor.into()), len, parts));
            }
            b"byteorder" => {
                let Held(value, len, parts) = self.read(number(1)?, length(4)?)?;
                return self.store(number(2)?, Held(Value::Reordered(value.into(), length(5)?), len, parts));
            }
            b"cmp" => Step::If(compare(self.read(number(1)?, bytes(3)?.len())?.0, number(2)?, bytes(3)?)?),
            b"range" => {
                let Held(value, ..) = self.read(number(1)?, bytes(3)?.len())?;
                Step::If(value.within(bytes(3)?, bytes(4)?).inverted_if(number(2)? != 0))
            }
            b"lookup" => {
                let sets::Outline { set, key_len, .. } = sets::outline(self.socket, self.table, data.name(1)?)?;
                let Held(key, ..) = self.read(number(2)?, key_len)?;
                match number(3) {
                    Some(0) => Step::Map(set, key),
                    destination => {
                        destination.map_or(Some(()), |register| self.load_field(register, None))?;
                        Step::If(Test::Member(set, key, number(5).unwrap_or(0) != 0))
                    }
                }
            }
            b"objref" if number(1).is_some() => object(number(1)?),
            b"objref" => {
                let sets::Outline { set, key_len, objects } = sets::outline(self.socket, self.table, data.name(4)?)?;
                self.steps.push(Step::If(Test::Member(set, self.read(number(3)?, key_len)?.0, false)));
                object(objects?)
            }
            _ => return None,
        };
        self.steps.push(step);
        Some(())
    }

    fn meta(&mut self, data: Attributes<'_>) -> Option<()> {
        let key = data.big_endian(2)?.cast_signed();
        let field = match key {
            libc::NFT_META_PROTOCOL => Some((Field::EtherType, 2)),
            libc::NFT_META_MARK => Some((Field::Mark, 4)),
            libc::NFT_META_IIF => Some((Field::Index(Direction::In), 4)),
            libc::NFT_META_OIF => Some((Field::Index(Direction::Out), 4)),
            libc::NFT_META_IIFNAME => Some((Field::Name(Direction::In), 16)),
            libc::NFT_META_OIFNAME => Some((Field::Name(Direction::Out), 16)),
            libc::NFT_META_SKUID => Some((Field::Owner, 4)),
            libc::NFT_META_NFPROTO => Some((Field::Family, 1)),
            libc::NFT_META_L4PROTO => Some((Field::Protocol, 1)),
            libc::NFT_META_PKTTYPE => Some((Field::PacketType, 1)),
            libc::NFT_META_NFTRACE if data.get(1).is_none() => return Some(()),
            _ => None,
        };
        match data.big_endian(3) {
            Some(source) => self.assign("meta set", field, source),
            None => self.load_field(data.big_endian(1)?, field),
        }
    }

    fn conntrack(&mut self, data: Attributes<'_>) -> Option<()> {
        let key = data.big_endian(2)?.cast_signed();
        let field = match key {
            libc::NFT_CT_STATE => Some((Field::State, 4)),
            libc::NFT_CT_DIRECTION => Some((Field::IsReply, 1)),
            libc::NFT_CT_STATUS => Some((Field::Status, 4)),
            libc::NFT_CT_MARK => Some((Field::ConnectionMark, 4)),
            _ => None,
        };
        if let Some(source) = data.big_endian(4) {
            return self.assign(if key == libc::NFT_CT_ZONE { "ct zone set" } else { "ct set" }, field, source);
        }
        if key != libc::NFT_CT_STATE {
            self.steps.push(Step::If(Test::Tracked));
        }
        self.load_field(data.big_endian(1)?, field)
    }

    /// To give a field the value that it has is no act.
    fn assign(&mut self, name: &str, field: Option<(Field, usize)>, source: u32) -> Option<()> {
        let unless = match field {
            Some((field, len)) => Test::Equal(Of(field), self.read(source, len)?.0),
            None => Test::NEVER,
        };
        self.steps.push(Step::Act(name.into(), unless));
        Some(())
    }

    /// What is no known field may have any length.
    fn load_field(&mut self, register: u32, field: Option<(Field, usize)>) -> Option<()> {
        let (value, len) = field.map_or((Value::Unknown(4 * WORDS), 4 * WORDS), |(field, len)| (Of(field), len));
        self.load(register, value, len)
    }

    fn load(&mut self, register: u32, value: Value, len: usize) -> Option<()> {
        self.store(register, Held(value, len, 1))
    }

    /// A value that is overwritten in part is forgotten as a whole.
    fn store(&mut self, register: u32, held: Held) -> Option<()> {
        let first = word(register)?;
        for (at, other) in self.registers.iter_mut().enumerate() {
            other.take_if(|other| at < first + held.1.div_ceil(4) && first < at + other.1.div_ceil(4));
        }
        self.registers[first] = Some(held);
        Some(())
    }

    fn read(&self, register: u32, len: usize) -> Option<Held> {
        let (first, mut values, mut filled, mut parts) = (word(register)?, Vec::new(), 0, 1);
        while filled < len {
            match self.registers.get(first + filled / 4) {
                Some(Some(Held(value, own, more))) if parts + more < MOST_PARTS && *own > 0 => {
                    if (filled, *own) == (0, len) {
                        return Some(Held(value.clone(), len, more + 1));
                    }
                    values.push(value.clone());
                    (filled, parts) = (filled + own.next_multiple_of(4), parts + more);
                }
                _ => return Some(Held(Value::Unknown(len), len, 1)),
            }
        }
        Some(Held(Value::Joined(values, len), len, parts))
    }
}

/// Registers 1 to 4 have four words each, and those from 8 have one.
fn word(register: u32) -> Option<usize> {
    match register as usize {
        wide @ 1..=4 => Some(4 * (wide - 1)),
        narrow => narrow.checked_sub(8).filter(|word| *word < WORDS),
    }
}

fn compare(value: Value, operator: u32, bytes: &[u8]) -> Option<Test> {
    let (least, most) = (vec![0; bytes.len()], vec![0xff; bytes.len()]);
    let operator = operator.cast_signed();
    let test = match operator {
        libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ => value.is(bytes),
        libc::NFT_CMP_LTE | libc::NFT_CMP_GT => value.within(&least, bytes),
        libc::NFT_CMP_GTE | libc::NFT_CMP_LT => value.within(bytes, &most),
        _ => return None,
    };
    Some(test.inverted_if([libc::NFT_CMP_NEQ, libc::NFT_CMP_GT, libc::NFT_CMP_LT].contains(&operator)))
}

fn fib(result: u32, flags: u32) -> Option<(Field, usize)> {
    const OIF: u32 = 1;
    const TYPE: u32 = 3;
    const SADDR: u32 = 1;
    const DADDR: u32 = 2;
    const MARK: u32 = 4;
    const IIF: u32 = 8;
    const PRESENT: u32 = 32;
    match (result, flags & !MARK) {
        (TYPE, SADDR) => Some((Field::AddressType(End::Source), 4)),
        (TYPE, DADDR) => Some((Field::AddressType(End::Destination), 4)),
        (OIF, flags) if flags & !IIF == SADDR => Some((Field::ReversePath, 4)),
        (OIF, flags) if flags & !IIF == SADDR | PRESENT => Some((Field::HasReversePath, 1)),
        _ => None,
    }
}

/// The use of a named object of this type.
fn object(kind: u32) -> Step {
    const COUNTER: u32 = 1;
    const QUOTA: u32 = 2;
    const LIMIT: u32 = 4;
    const CONNLIMIT: u32 = 5;
    match kind {
        COUNTER => Step::If(Test::ALWAYS),
        QUOTA | LIMIT | CONNLIMIT => Step::If(Test::Unknown),
        _ => Step::act("objref"),
    }
}
