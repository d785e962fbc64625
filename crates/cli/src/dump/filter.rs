//! The part of tcpdump's filter language that selects flows, with the meanings of pcap-filter(7).

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::headers::{Headers, TCP, UDP};

/// Parsing and matching recurse, at worst once a word.
const MOST_WORDS: usize = 1000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("expected {0}, but found `{1}`")]
    Unexpected(&'static str, String),
    #[error("expected {0} at the end")]
    Unfinished(&'static str),
    #[error("it has more than {MOST_WORDS} words")]
    TooLong,
}

#[derive(Debug, PartialEq)]
pub enum Filter {
    Everything,
    Outbound(bool),
    Ipv6(bool),
    Protocol(u8),
    Addresses(Side, RangeInclusive<IpAddr>),
    Ports(Side, RangeInclusive<u16>),
    Not(Box<Self>),
    And(Box<[Self; 2]>),
    Or(Box<[Self; 2]>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Source,
    Destination,
    Either,
    Both,
}

impl Side {
    fn is_in<T: PartialOrd>(self, range: &RangeInclusive<T>, pair: [T; 2]) -> bool {
        let [source, destination] = pair.map(|value| range.contains(&value));
        match self {
            Self::Source => source,
            Self::Destination => destination,
            Self::Either => source || destination,
            Self::Both => source && destination,
        }
    }
}

impl Filter {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let signs = [("(", " ( "), (")", " ) "), ("!", " not "), ("&&", " and "), ("||", " or ")];
        let text = signs.into_iter().fold(text.to_owned(), |text, (sign, word)| text.replace(sign, word));
        let words: Vec<_> = text.split_whitespace().collect();
        match words.len() {
            0 => return Ok(Self::Everything),
            1..=MOST_WORDS => {}
            _ => return Err(Error::TooLong),
        }
        let mut parser = Parser { words: &words, last: None };
        let filter = parser.expression()?;
        if parser.words.is_empty() { Ok(filter) } else { Err(parser.expected("`and` or `or`")) }
    }

    pub fn matches(&self, frame: &[u8], outbound: bool) -> bool {
        self.holds(Headers::parse(frame).as_ref(), outbound)
    }

    fn holds(&self, headers: Option<&Headers>, outbound: bool) -> bool {
        match (self, headers) {
            (Self::Everything, _) => true,
            (Self::Outbound(wanted), _) => outbound == *wanted,
            (Self::Not(inner), _) => !inner.holds(headers, outbound),
            (Self::And(both), _) => both.iter().all(|inner| inner.holds(headers, outbound)),
            (Self::Or(both), _) => both.iter().any(|inner| inner.holds(headers, outbound)),
            (_, None) => false,
            (Self::Ipv6(wanted), Some(headers)) => headers.addresses[0].is_ipv6() == *wanted,
            (Self::Protocol(wanted), Some(headers)) => headers.protocol == *wanted,
            (Self::Addresses(side, range), Some(headers)) => side.is_in(range, headers.addresses),
            (Self::Ports(side, range), Some(headers)) => headers.ports.is_some_and(|ports| side.is_in(range, ports)),
        }
    }
}

/// The words before a value, as in `tcp dst port`.
#[derive(Clone, Copy)]
struct Qualifiers<'a> {
    protocol: Option<&'a str>,
    side: Side,
    kind: &'a str,
}

struct Parser<'a> {
    words: &'a [&'a str],
    /// A bare value takes these, as in `port 80 or 443`.
    last: Option<Qualifiers<'a>>,
}

impl<'a> Parser<'a> {
    fn take(&mut self, any: &[&str]) -> Option<&'a str> {
        self.words.first().filter(|word| any.contains(word))?;
        self.words.split_off_first().copied()
    }

    fn expected(&self, what: &'static str) -> Error {
        self.words.first().map_or(Error::Unfinished(what), |word| Error::Unexpected(what, (*word).into()))
    }

    /// `and` and `or` bind equally, from the left.
    fn expression(&mut self) -> Result<Filter, Error> {
        let mut filter = self.term()?;
        while let Some(word) = self.take(&["and", "or"]) {
            let both = Box::new([filter, self.term()?]);
            filter = if word == "and" { Filter::And(both) } else { Filter::Or(both) };
        }
        Ok(filter)
    }

    fn term(&mut self) -> Result<Filter, Error> {
        match self.take(&["not", "(", "inbound", "outbound"]) {
            Some("not") => Ok(Filter::Not(Box::new(self.term()?))),
            Some("(") => {
                let inner = self.expression()?;
                self.take(&[")"]).map(|_| inner).ok_or_else(|| self.expected("`)`"))
            }
            Some(direction) => Ok(Filter::Outbound(direction == "outbound")),
            None => self.primitive(),
        }
    }

    fn primitive(&mut self) -> Result<Filter, Error> {
        let (protocol, side) = (self.take(&["tcp", "udp", "ip", "ip6"]), self.side());
        let qualifiers = match (protocol, side, self.take(&["host", "net", "port", "portrange"])) {
            (Some(protocol), None, None) => return Ok(of_protocol(protocol)),
            (None, None, None) => self.last.ok_or_else(|| self.expected("a word such as `host`, `port` or `tcp`"))?,
            (_, _, kind) => Qualifiers { protocol, side: side.unwrap_or(Side::Either), kind: kind.unwrap_or("host") },
        };
        self.last = Some(qualifiers);
        if matches!(self.words, ["(" | "not", ..]) {
            return self.term();
        }
        let Qualifiers { protocol, side, kind } = qualifiers;
        let filter = match kind {
            "host" => Filter::Addresses(side, self.value("an IP address", |word| word.parse().ok().map(|ip| ip..=ip))?),
            "net" => Filter::Addresses(side, self.value("a network such as `192.0.2.0/24`", network)?),
            "port" => {
                Filter::Ports(side, self.value("a port number", |word| word.parse().ok().map(|port| port..=port))?)
            }
            _ => Filter::Ports(side, self.value("ports such as `9000-9099`", port_range)?),
        };
        Ok(protocol.into_iter().fold(filter, |filter, protocol| Filter::And(Box::new([of_protocol(protocol), filter]))))
    }

    fn side(&mut self) -> Option<Side> {
        let (side, rest) = match self.words {
            ["src", "or", "dst", rest @ ..] | ["dst", "or", "src", rest @ ..] => (Side::Either, rest),
            ["src", "and", "dst", rest @ ..] | ["dst", "and", "src", rest @ ..] => (Side::Both, rest),
            ["src", rest @ ..] => (Side::Source, rest),
            ["dst", rest @ ..] => (Side::Destination, rest),
            _ => return None,
        };
        self.words = rest;
        Some(side)
    }

    fn value<T>(&mut self, what: &'static str, parse: impl Fn(&str) -> Option<T>) -> Result<T, Error> {
        let value = self.words.first().and_then(|word| parse(word)).ok_or_else(|| self.expected(what))?;
        self.words = &self.words[1..];
        Ok(value)
    }
}

fn of_protocol(name: &str) -> Filter {
    match name {
        "tcp" => Filter::Protocol(TCP),
        "udp" => Filter::Protocol(UDP),
        _ => Filter::Ipv6(name == "ip6"),
    }
}

fn port_range(word: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = word.split_once('-').unwrap_or((word, word));
    let (first, last): (u16, u16) = (first.parse().ok()?, last.parse().ok()?);
    Some(first.min(last)..=first.max(last))
}

/// The first and last address of `ADDRESS/BITS`.
fn network(word: &str) -> Option<RangeInclusive<IpAddr>> {
    let (address, bits) = word.split_once('/')?;
    let bits: u32 = bits.parse().ok()?;
    match address.parse().ok()? {
        IpAddr::V4(address) if bits <= 32 => {
            let (number, hosts) = (address.to_bits(), u32::MAX.unbounded_shr(bits));
            Some(IpAddr::V4((number & !hosts).into())..=IpAddr::V4((number | hosts).into()))
        }
        IpAddr::V6(address) if bits <= 128 => {
            let (number, hosts) = (address.to_bits(), u128::MAX.unbounded_shr(bits));
            Some(IpAddr::V6((number & !hosts).into())..=IpAddr::V6((number | hosts).into()))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn frame(protocol: u8, from: &str, to: &str) -> Vec<u8> {
        let [from, to] = [from, to].map(|end| end.parse::<SocketAddr>().unwrap());
        let header = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                [&[8, 0, 0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol, 0, 0][..], &from.octets(), &to.octets()].concat()
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                [&[0x86, 0xdd, 0x60, 0, 0, 0, 0, 0, protocol, 64][..], &from.octets(), &to.octets()].concat()
            }
            _ => unreachable!("both ends are of one family"),
        };
        [&[0; 12][..], &header, &from.port().to_be_bytes(), &to.port().to_be_bytes()].concat()
    }

    #[test]
    fn filters_select_as_in_tcpdump() {
        let frames = [
            ('a', frame(TCP, "192.0.2.1:4000", "192.0.2.7:80")),
            ('b', frame(UDP, "198.51.100.1:53", "192.0.2.1:4001")),
            ('c', frame(TCP, "[2001:db8::1]:443", "[2001:db8:1::2]:4002")),
            ('d', vec![0; 13]),
        ];
        for (text, expected) in [
            ("", "abcd"),
            ("tcp", "ac"),
            ("ip", "ab"),
            ("ip6", "c"),
            ("not udp", "acd"),
            ("outbound", "a"),
            ("host 192.0.2.1", "ab"),
            ("src 192.0.2.1", "a"),
            ("ip dst host 192.0.2.1", "b"),
            ("src and dst net 192.0.2.0/24", "a"),
            ("src or dst net 0.0.0.0/0", "ab"),
            ("dst net 2001:db8:1::/48", "c"),
            ("port 80 or 53", "ab"),
            ("tcp port 53 or 80", "a"),
            ("port (53 or 443)", "bc"),
            ("dst portrange 4000-4002", "bc"),
            ("udp or tcp and port 80", "a"),
            ("udp||(tcp&&!port 443)", "ab"),
            ("not port 80 and ip", "b"),
        ] {
            let filter = Filter::parse(text).unwrap();
            let chosen = frames.iter().filter(|(name, frame)| filter.matches(frame, *name == 'a'));
            assert_eq!(chosen.map(|(name, _)| name).collect::<String>(), expected, "{text}");
        }
    }

    #[test]
    fn a_cut_frame_has_no_ports() {
        let (whole, filter) = (frame(TCP, "192.0.2.1:4000", "192.0.2.7:80"), Filter::parse("port 80").unwrap());
        assert!((0..whole.len()).all(|length| !filter.matches(&whole[..length], false)));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            ("prot 80", "but found `prot`"),
            ("port 70000", "expected a port number, but found `70000`"),
            ("host", "expected an IP address at the end"),
            ("net 192.0.2.0/33", "expected a network"),
            ("(tcp", "expected `)` at the end"),
            ("tcp udp", "expected `and` or `or`, but found `udp`"),
            (&"(".repeat(2000), "more than 1000 words"),
        ] {
            let error = Filter::parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
