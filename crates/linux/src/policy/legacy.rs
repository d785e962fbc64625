//! The tables of legacy iptables and ip6tables, as `ip_tables.h` and `ip6_tables.h` lay them out.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{fs, iter};

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use sidelane_policy::Value::Field as Of;
use sidelane_policy::{Base, Chain, Direction, End, Field, Hook, Rule, Step, Table, Test, Tool, Verdict};

use super::nfnetlink::Nfnetlink;
use super::xtables::Extension;
use crate::netlink::{field, name, number};
use crate::sockopt::Opt;

const GET_INFO: u32 = 64;
const GET_ENTRIES: u32 = 65;
/// The length of a table's name, and of an extension's header.
const HEADER: usize = 32;
/// That of the question that comes before the entries.
const ENTRIES: usize = 40;

/// What differs between IPv4 and IPv6.
#[derive(PartialEq, Eq)]
struct Layout {
    tool: Tool,
    list: &'static str,
    family: AddressFamily,
    level: i32,
    address_len: usize,
    /// Where an entry has its flags, its target's offset and its matches.
    flags: usize,
    target: usize,
    matches: usize,
    goto: u8,
}

const LAYOUTS: &[Layout] = &[
    Layout {
        tool: Tool::Iptables,
        list: "/proc/thread-self/net/ip_tables_names",
        family: AddressFamily::INET,
        level: libc::IPPROTO_IP,
        address_len: 4,
        flags: 82,
        target: 88,
        matches: 112,
        goto: 2,
    },
    Layout {
        tool: Tool::Ip6tables,
        list: "/proc/thread-self/net/ip6_tables_names",
        family: AddressFamily::INET6,
        level: libc::IPPROTO_IPV6,
        address_len: 16,
        flags: 131,
        target: 140,
        matches: 168,
        goto: 4,
    },
];

/// A table as the kernel gives it, without its counters.
#[derive(PartialEq, Eq)]
pub struct Image {
    layout: &'static Layout,
    /// `struct ipt_getinfo`: its name, its hooks, where each one's chain begins and has its policy, and its size.
    outline: [u8; 84],
    entries: Vec<u8>,
}

/// Every table that exists.
pub fn images() -> Result<Vec<Image>> {
    let mut images = Vec::new();
    for layout in LAYOUTS {
        // Asking about a table creates it, so only those that are listed are asked about.
        let names = match fs::read_to_string(layout.list) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            names => names.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?,
        };
        for name in names.lines() {
            images.push(Image::read(layout, name)?);
        }
    }
    Ok(images)
}

impl Image {
    fn read(layout: &'static Layout, name: &str) -> Result<Self> {
        let socket = rustix::net::socket_with(layout.family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let mut outline = [0; 84];
        outline.get_mut(..name.len()).ok_or(Errno::NAMETOOLONG)?.copy_from_slice(name.as_bytes());
        Opt::new("IPT_SO_GET_INFO", layout.level, GET_INFO).exchange(socket.as_fd(), &mut outline)?;
        let mut entries = [&outline[..HEADER], &outline[80..]].concat();
        entries.resize(ENTRIES + number(&outline, 80).unwrap_or(0) as usize, 0);
        Opt::new("IPT_SO_GET_ENTRIES", layout.level, GET_ENTRIES).exchange_all(socket.as_fd(), &mut entries)?;
        entries.drain(..ENTRIES);
        let mut image = Self { layout, outline, entries };
        for offset in image.entries().map(|(offset, _)| offset).collect::<Vec<_>>() {
            image.entries[offset + layout.matches - 16..][..16].fill(0);
        }
        Ok(image)
    }

    /// Each entry, with its offset.
    fn entries(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let mut next = 0;
        iter::from_fn(move || {
            let len = short(&self.entries, next + self.layout.target + 2).filter(|len| *len >= self.layout.matches)?;
            let offset = next;
            next += len;
            Some((offset, self.entries.get(offset..next)?))
        })
    }

    /// Adds its chains to those given, and returns its base chains.
    pub fn decode(&self, socket: &mut Nfnetlink, chains: &mut HashMap<Arc<Chain>, Arc<[Rule]>>) -> Option<Vec<Base>> {
        const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
        let table = Table { tool: self.layout.tool, name: name(&self.outline[..HEADER]).into() };
        let chain = |name: &[u8]| Arc::new(Chain { table: table.clone(), name: name.into() });
        let (mut starts, mut policies, mut bases) = (BTreeMap::new(), Vec::new(), Vec::new());
        let hooks = number(&self.outline, HEADER)?;
        for hook in (0..5).filter(|hook| hooks & 1 << hook != 0) {
            let [start, policy] = [36, 56].map(|list| number(&self.outline, list + 4 * hook).map(|at| at as usize));
            let chain = chain(BUILT_IN[hook].as_bytes());
            starts.insert(start?, chain.clone());
            policies.push(policy?);
            let drops = self.target(self.entries.get(policy?..)?).and_then(standard) != Some(ACCEPT);
            let (is_nat, devices) = (table.name == b"nat", Vec::new());
            let base = |hook| Base { chain, hook, priority: priority(&table.name, hook), devices, is_nat, drops };
            bases.extend(Hook::of_ip(hook as u32).map(base));
        }
        // Each of the user's chains follows an entry that holds its name.
        for (offset, entry) in self.entries() {
            if let Extension { name: b"ERROR", data, .. } = self.target(entry)? {
                starts.insert(offset + entry.len(), chain(name(data)));
            }
        }
        let mut rules: HashMap<_, Vec<_>> = starts.values().map(|chain| (chain.clone(), Vec::new())).collect();
        for (offset, entry) in self.entries().filter(|(offset, _)| !policies.contains(offset)) {
            if self.target(entry)?.name != b"ERROR" {
                let steps = self.steps(socket, offset, entry, &starts)?;
                rules.get_mut(starts.range(..=offset).next_back()?.1)?.push(Rule { handle: None, steps });
            }
        }
        chains.extend(rules.into_iter().map(|(chain, rules)| (chain, rules.into())));
        Some(bases)
    }

    fn target<'a>(&self, entry: &'a [u8]) -> Option<Extension<'a>> {
        extension(entry.get(short(entry, self.layout.target)?..)?)
    }

    fn steps(
        &self,
        socket: &mut Nfnetlink,
        offset: usize,
        entry: &[u8],
        starts: &BTreeMap<usize, Arc<Chain>>,
    ) -> Option<Vec<Step>> {
        let mut steps = vec![Step::If(self.selector(entry)?)];
        let mut matches = entry.get(self.layout.matches..short(entry, self.layout.target)?)?;
        while !matches.is_empty() {
            let next = extension(matches)?;
            steps.push(next.as_match(self.layout.tool, socket));
            matches = &matches[HEADER + next.data.len()..];
        }
        let (target, is_goto) = (self.target(entry)?, entry.get(self.layout.flags)? & self.layout.goto != 0);
        steps.push(match standard(target) {
            None => target.as_target(),
            Some(DROP) => Step::Verdict(Verdict::Drop),
            Some(ACCEPT) => Step::Verdict(Verdict::Accept),
            Some(RETURN) => Step::Verdict(Verdict::Return),
            Some(to) if to as usize == offset + entry.len() => Step::Verdict(Verdict::Continue),
            Some(to) => match starts.get(&(to as usize)).cloned() {
                Some(chain) => Step::Verdict(if is_goto { Verdict::Goto(chain) } else { Verdict::Jump(chain) }),
                None => Step::act("QUEUE"),
            },
        });
        Some(steps)
    }

    /// What every entry has: addresses, interfaces and a protocol, each with a bit that inverts it.
    fn selector(&self, entry: &[u8]) -> Option<Test> {
        let (len, [flags, inverted]) = (self.layout.address_len, field(entry, self.layout.flags)?);
        let mut tests = Vec::new();
        for (field, at, size, bit) in [
            (Field::address(End::Source, len), 0, len, 0x08),
            (Field::address(End::Destination, len), len, len, 0x10),
            (Field::Name(Direction::In), 4 * len, 16, 0x01),
            (Field::Name(Direction::Out), 4 * len + 16, 16, 0x02),
        ] {
            let (value, mask) = (entry.get(at..at + size)?, entry.get(at + 2 * size..at + 3 * size)?);
            if inverted & bit != 0 || mask.iter().any(|byte| *byte != 0) {
                let value: Vec<u8> = value.iter().zip(mask).map(|(value, mask)| value & mask).collect();
                tests.push(Of(field).masked(mask).is(&value).inverted_if(inverted & bit != 0));
            }
        }
        let protocol = short(entry, 4 * len + 64)? as u8;
        tests.extend((protocol != 0).then(|| Of(Field::Protocol).is(&[protocol]).inverted_if(inverted & 0x40 != 0)));
        // `--fragment`.
        tests.extend((len == 4 && flags & 1 != 0).then(|| Test::NEVER.inverted_if(inverted & 0x20 != 0)));
        Some(Test::All(tests))
    }
}

// The standard target's verdicts. One that is not negative is an entry's offset.
const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

fn standard(target: Extension<'_>) -> Option<i32> {
    number(target.data, 0).filter(|_| target.name.is_empty()).map(u32::cast_signed)
}

fn extension(bytes: &[u8]) -> Option<Extension<'_>> {
    let data = bytes.get(HEADER..short(bytes, 0)?)?;
    Some(Extension { name: name(&bytes[2..HEADER - 1]), revision: bytes[HEADER - 1].into(), data })
}

fn priority(table: &[u8], hook: Hook) -> i32 {
    match table {
        b"raw" => libc::NF_IP_PRI_RAW,
        b"mangle" => libc::NF_IP_PRI_MANGLE,
        b"nat" if matches!(hook, Hook::Prerouting | Hook::Output) => libc::NF_IP_PRI_NAT_DST,
        b"nat" => libc::NF_IP_PRI_NAT_SRC,
        b"security" => libc::NF_IP_PRI_SECURITY,
        _ => libc::NF_IP_PRI_FILTER,
    }
}

fn short(bytes: &[u8], offset: usize) -> Option<usize> {
    field(bytes, offset).map(|bytes| u16::from_ne_bytes(bytes).into())
}
