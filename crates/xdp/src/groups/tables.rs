//! The maps that say who gets a group's datagrams, and from which sources.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use aya::maps::{HashMap, MapData, RingBuf};
use aya::{Ebpf, Pod};
use rustix::io::Errno;
use sidelane_flow::{canonical, mapped};
use sidelane_ring::shared::{Atomics, Shared};

use crate::error::{Doing, Error};
use crate::programs::descriptor;

/// The most sockets in one audience.
pub const READERS: usize = 64;
const ACTION: &str = "edit the tables of groups";

/// A group and a port, on an interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel {
    /// The group and the port.
    pub group: SocketAddr,
    /// The index of the interface.
    pub interface: u32,
}

/// A member's socket, and where its copies go. It is `struct reader`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Reader {
    /// The low half of the socket's cookie.
    pub cookie: u32,
    /// Its lane's [post](super::Post).
    pub post: u16,
    /// Its latch.
    pub latch: u16,
}

/// Who gets what a channel has from one source, or from all that have no audience of their own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Audience {
    /// At most [`READERS`].
    pub readers: Vec<Reader>,
    /// Whether the host's policy would pass whatever it gets. Otherwise each flow needs a verdict.
    pub is_open: bool,
    /// Whether another socket may be owed its datagrams.
    pub has_outsider: bool,
    /// Whether some source of the channel has an audience of its own.
    pub has_sources: bool,
    /// Whether a reader wants the host's time of arrival.
    pub wants_time: bool,
    /// Whether one wants the NIC's.
    pub wants_hardware_time: bool,
}

/// `struct channel`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Key {
    group: [u8; 16],
    source: [u8; 16],
    interface: u32,
    port: [u8; 2],
    source_port: [u8; 2],
}

impl Key {
    fn new(Channel { group, interface }: Channel, source: Option<IpAddr>, source_port: u16) -> Self {
        let (source, port) = (source.map_or([0; 16], |source| mapped(source).octets()), group.port().to_be_bytes());
        Self { group: mapped(group.ip()).octets(), source, interface, port, source_port: source_port.to_be_bytes() }
    }

    fn parse(bytes: &[u8]) -> Option<(Channel, SocketAddr)> {
        let (&[group, source], &[a, b, c, d, e, f, g, h]) = bytes.as_chunks() else { return None };
        let end = |ip: [u8; 16], port| SocketAddr::new(canonical(Ipv6Addr::from(ip).into()), u16::from_be_bytes(port));
        Some((Channel { group: end(group, [e, f]), interface: u32::from_ne_bytes([a, b, c, d]) }, end(source, [g, h])))
    }
}

/// `struct audience`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Value {
    count: u32,
    flags: u32,
    sum: u64,
    readers: [Reader; READERS],
}

impl Value {
    fn new(key: Key, audience: &Audience) -> Self {
        let Audience { readers, is_open, has_outsider, has_sources, wants_time, wants_hardware_time } = audience;
        let mut readers = readers[..readers.len().min(READERS)].to_vec();
        readers.sort_by_key(|reader| reader.post);
        let (count, shares) = (readers.len(), readers.windows(2).any(|pair| pair[0].post != pair[1].post));
        let flags = [is_open, has_outsider, has_sources, wants_time, wants_hardware_time, &shares];
        let flags = flags.into_iter().rev().fold(0, |flags, flag| flags << 1 | u32::from(*flag));
        let mut bytes =
            [&key.group[..], &key.source, &key.interface.to_ne_bytes(), &key.port, &key.source_port].concat();
        for Reader { cookie, post, latch } in &readers {
            bytes.extend([&cookie.to_ne_bytes()[..], &post.to_ne_bytes(), &latch.to_ne_bytes()].concat());
        }
        // As `find_audience` adds it up.
        let mix = |sum: u64, word: &[u8; 8]| {
            (sum ^ sum >> 29 ^ u64::from_ne_bytes(*word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let sum = bytes.as_chunks().0.iter().fold(u64::from(flags) << 32 | count as u64, mix);
        Self {
            count: count as u32,
            flags,
            sum,
            readers: std::array::from_fn(|at| readers.get(at).copied().unwrap_or_default()),
        }
    }
}

// SAFETY: it has no padding, and any bits are valid.
unsafe impl Pod for Key {}
// SAFETY: as above.
unsafe impl Pod for Value {}
// SAFETY: as above.
unsafe impl Pod for Reader {}

/// Counts the edits, each of which outdates what the programs remember of the maps.
#[repr(C)]
struct Edition(AtomicU64);

// SAFETY: it is an atomic.
unsafe impl Atomics for Edition {}

impl Edition {
    fn set<K: Pod, V: Pod>(&self, map: &mut HashMap<MapData, K, V>, key: K, value: Option<V>) -> Result<(), Error> {
        let outcome = value.map(|value| map.insert(key, value, 0)).unwrap_or_else(|| map.remove(&key)).doing(ACTION);
        self.0.fetch_add(1, SeqCst);
        match outcome.as_ref().err().and_then(Error::errno) {
            Some(Errno::NOENT) => Ok(()),
            Some(Errno::TOOBIG) => Err(Error::MapFull),
            _ => outcome,
        }
    }
}

/// The maps. It is readable when there is a [question](Tables::question).
pub struct Tables {
    audiences: HashMap<MapData, Key, Value>,
    verdicts: HashMap<MapData, Key, u32>,
    questions: RingBuf<MapData>,
    locals: HashMap<MapData, [u8; 4], u32>,
    members: HashMap<MapData, u64, Reader>,
    edition: Shared<Edition>,
}

impl AsFd for Tables {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.questions.as_fd()
    }
}

impl Tables {
    pub(super) fn of(object: &mut Ebpf) -> Result<Self, Error> {
        let mut take = |name| object.take_map(name).expect("the programs define the map");
        Ok(Self {
            audiences: take("audiences").try_into().doing(ACTION)?,
            verdicts: take("verdicts").try_into().doing(ACTION)?,
            questions: take("questions").try_into().doing(ACTION)?,
            locals: take("locals").try_into().doing(ACTION)?,
            members: take("members").try_into().doing(ACTION)?,
            edition: Shared::map(descriptor(take("editions"))?.as_fd(), 0, "the edition")?,
        })
    }

    /// Sets or removes the audience of one of a channel's sources, or that of the rest.
    pub fn set_audience(
        &mut self,
        channel: Channel,
        source: Option<IpAddr>,
        to: Option<&Audience>,
    ) -> Result<(), Error> {
        let key = Key::new(channel, source, 0);
        self.edition.set(&mut self.audiences, key, to.map(|audience| Value::new(key, audience)))
    }

    /// Says whether what a source sends to a channel may skip the kernel, or forgets that.
    pub fn set_verdict(&mut self, channel: Channel, source: SocketAddr, passes: Option<bool>) -> Result<(), Error> {
        self.edition.set(&mut self.verdicts, Key::new(channel, Some(source.ip()), source.port()), passes.map(u32::from))
    }

    /// Tells the filter of the socket with this cookie where to count, or not to.
    pub fn set_member(&mut self, cookie: u64, reader: Option<Reader>) -> Result<(), Error> {
        self.edition.set(&mut self.members, cookie, reader)
    }

    /// Leaves to the kernel whatever claims to come from these addresses.
    pub fn set_locals(&mut self, addresses: &HashSet<Ipv4Addr>) -> Result<(), Error> {
        addresses.iter().try_for_each(|address| self.edition.set(&mut self.locals, address.octets(), Some(1)))?;
        let gone: Vec<_> = self.locals.keys().flatten().filter(|known| !addresses.contains(&(*known).into())).collect();
        gone.into_iter().try_for_each(|address| self.edition.set(&mut self.locals, address, None))
    }

    /// The next flow that has had a datagram and no verdict: its channel and its source.
    pub fn question(&mut self) -> Option<(Channel, SocketAddr)> {
        Key::parse(&self.questions.next()?)
    }
}
