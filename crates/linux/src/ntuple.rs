//! A NIC's table of receive rules, as `ethtool -N` edits it. Most calls take the RTNL lock and wait for firmware.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Errno;
use sidelane_flow::{Flow, Protocol};

use crate::ethtool::{Ethtool, Reading};
use crate::netlink::{address, field, number};

// From `linux/ethtool.h`.
const FLAG_NTUPLE: u32 = 1 << 27;
const TCP_V4_FLOW: u32 = 1;
const TCP_V6_FLOW: u32 = 5;
/// Some drivers add this to the type of every rule that they show.
const FLOW_EXT: u32 = 1 << 31;
const LOC_SPECIAL: u32 = 1 << 31;
const LOC_ANY: u32 = u32::MAX;

#[derive(Clone, Copy)]
enum Command {
    Count = 0x2e,
    Get = 0x2f,
    List = 0x30,
    Delete = 0x31,
    Insert = 0x32,
}

// Offsets in `struct ethtool_rxnfc`, and its size.
const DATA: usize = 8;
const FLOW_TYPE: usize = 16;
const VALUES: usize = 20;
const MASKS: usize = 92;
const RING_COOKIE: usize = 168;
const LOCATION: usize = 176;
const RULE_COUNT: usize = 184;
const LOCATIONS: usize = 188;
const SIZE: usize = 192;

/// Room for rules that are added between counting and listing.
const LATECOMERS: u32 = 64;

/// A rule that sends one TCP connection's arriving packets to a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// The connection.
    pub flow: Flow,
    /// The queue. Larger numbers stand for other actions, such as dropping.
    pub queue: u64,
}

/// Why a NIC takes no rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The driver has no table.
    #[error("its driver has no n-tuple rules")]
    Unsupported,
    /// The feature is off.
    #[error("its n-tuple rules are off; turn them on with `ethtool -K NAME ntuple on`")]
    Off,
    /// Every location is taken.
    #[error("its table of rules is full")]
    Full,
    /// The driver refused a command.
    #[error("its driver refused: {0}")]
    Refused(Errno),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        if errno == Errno::NOSPC { Self::Full } else { Self::Refused(errno) }
    }
}

/// One NIC's table.
pub struct Table(Ethtool);

impl Table {
    /// Opens that of an interface of the calling thread's namespace.
    pub fn open(index: u32) -> Result<Self, Error> {
        let table = Self(Ethtool::open(index)?);
        let (is_on, counted) = (table.0.read(Reading::Flags)?[1] & FLAG_NTUPLE != 0, table.count());
        match counted {
            Err(Errno::OPNOTSUPP | Errno::INVAL) => Err(Error::Unsupported),
            _ if !is_on => Err(Error::Off),
            counted => Ok(counted.map(|_| table)?),
        }
    }

    /// The locations that hold a rule.
    pub fn locations(&self) -> Result<Vec<u32>, Error> {
        Ok(self.list(self.count()?.0)?.0)
    }

    /// The rule at a location, unless it is vacant or has another shape.
    pub fn get(&self, location: u32) -> Result<Option<Rule>, Error> {
        match self.ask(Command::Get, Request::at(location)) {
            Ok(answer) => Ok(answer.rule()),
            Err(Errno::NOENT | Errno::INVAL) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Adds a rule, and returns its location: the driver's choice, or else the last free one, whose priority is lowest.
    pub fn insert(&self, rule: &Rule) -> Result<u32, Error> {
        let (count, counted_size) = self.count()?;
        let location = if counted_size & LOC_SPECIAL != 0 {
            LOC_ANY
        } else {
            // A location that is in use would be overwritten.
            let (taken, size) = self.list(count)?;
            (0..size).rev().find(|location| taken.binary_search(location).is_err()).ok_or(Error::Full)?
        };
        Ok(self.ask(Command::Insert, Request::at(location).with_rule(rule))?.word(LOCATION))
    }

    /// Deletes the rule at a location, unless another has taken its place.
    pub fn remove(&self, location: u32, rule: &Rule) -> Result<(), Error> {
        if self.get(location)? == Some(*rule) {
            self.ask(Command::Delete, Request::at(location))?;
        }
        Ok(())
    }

    /// The number of rules, and the table's size with its flag.
    fn count(&self) -> Result<(u32, u32), Errno> {
        self.ask(Command::Count, Request::at(0)).map(|answer| (answer.word(RULE_COUNT), answer.data()))
    }

    /// The locations in use, in order, and the table's size.
    fn list(&self, count: u32) -> Result<(Vec<u32>, u32), Errno> {
        let room = count.saturating_add(LATECOMERS);
        let mut request = Request(vec![0; SIZE + room as usize * size_of::<u32>()]);
        request.put(RULE_COUNT, &room.to_ne_bytes());
        let answer = self.ask(Command::List, request)?;
        let places = (LOCATIONS..).step_by(size_of::<u32>()).take(answer.word(RULE_COUNT).min(room) as usize);
        let mut taken: Vec<_> = places.map(|at| answer.word(at)).collect();
        taken.sort_unstable();
        Ok((taken, answer.data() & !LOC_SPECIAL))
    }

    fn ask(&self, command: Command, mut request: Request) -> Result<Request, Errno> {
        request.put(0, &(command as u32).to_ne_bytes());
        // SAFETY: each command takes an `ethtool_rxnfc`, and a list has room for the count that it gives.
        unsafe { self.0.run(request.0.as_mut_ptr()) }.map(|()| request)
    }
}

/// A `struct ethtool_rxnfc`, and the locations that follow it.
struct Request(Vec<u8>);

impl Request {
    fn at(location: u32) -> Self {
        let mut request = Self(vec![0; SIZE]);
        request.put(LOCATION, &location.to_ne_bytes());
        request
    }

    fn with_rule(mut self, Rule { flow, queue }: &Rule) -> Self {
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let ports = [flow.remote().port(), flow.local().port()].map(u16::to_be_bytes).concat();
        let values = [octets(flow.remote()), octets(flow.local()), ports].concat();
        self.put(FLOW_TYPE, &if flow.local().is_ipv4() { TCP_V4_FLOW } else { TCP_V6_FLOW }.to_ne_bytes());
        self.put(VALUES, &values);
        // A bit that is set must match. The `ethtool` command shows masks the other way round.
        self.0[MASKS..][..values.len()].fill(0xff);
        self.put(RING_COOKIE, &queue.to_ne_bytes());
        self
    }

    fn rule(&self) -> Option<Rule> {
        let len = match self.word(FLOW_TYPE) & !FLOW_EXT {
            TCP_V4_FLOW => 4,
            TCP_V6_FLOW => 16,
            _ => return None,
        };
        let end = |place: usize| {
            let ip = address(&self.0[VALUES + place * len..][..len])?;
            Some(SocketAddr::new(ip, u16::from_be_bytes(field(&self.0, VALUES + 2 * len + 2 * place)?)))
        };
        let queue = u64::from_ne_bytes(field(&self.0, RING_COOKIE)?);
        let rule = Rule { flow: Flow::new(Protocol::Tcp, end(1)?, end(0)?), queue };
        self.0[MASKS..][..2 * len + 4].iter().all(|mask| *mask == 0xff).then_some(rule)
    }

    fn put(&mut self, at: usize, bytes: &[u8]) {
        self.0[at..][..bytes.len()].copy_from_slice(bytes);
    }

    fn word(&self, at: usize) -> u32 {
        number(&self.0, at).unwrap_or_default()
    }

    fn data(&self) -> u32 {
        field(&self.0, DATA).map_or(0, u64::from_ne_bytes) as u32
    }
}
