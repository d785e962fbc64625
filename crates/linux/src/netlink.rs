//! Netlink, one request at a time. The families that netlink-packet-route lacks have their attributes as slices.

use std::iter;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use linux_raw_sys::netlink::{NLA_F_NESTED, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use netlink_packet_core::Emitable;
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
/// The most that the kernel puts in one datagram.
const DATAGRAM: usize = 32 << 10;

/// A request being built.
pub struct Request(Vec<u8>);

impl Request {
    /// A message of type `kind` that starts with its family's fixed header.
    pub fn new(kind: u16, flags: u32, fixed: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(192);
        bytes.resize(HEADER, 0);
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&((flags | NLM_F_REQUEST) as u16).to_ne_bytes());
        bytes.extend_from_slice(fixed);
        Self(bytes)
    }

    /// The same for a whole message.
    pub fn of(kind: u16, flags: u32, message: &impl Emitable) -> Self {
        let mut bytes = vec![0; message.buffer_len()];
        message.emit(&mut bytes);
        Self::new(kind, flags, &bytes)
    }

    pub fn with(self, kind: u16, value: &[u8]) -> Self {
        self.attribute(kind, |mut request| {
            request.0.extend_from_slice(value);
            request
        })
    }

    pub fn with_name(self, kind: u16, name: &[u8]) -> Self {
        self.with(kind, &[name, &[0]].concat())
    }

    pub fn with_address(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.with(kind, &address.octets()),
            IpAddr::V6(address) => self.with(kind, &address.octets()),
        }
    }

    pub fn nest(self, kind: u16, inner: impl FnOnce(Self) -> Self) -> Self {
        self.attribute(kind | NLA_F_NESTED as u16, inner)
    }

    fn attribute(mut self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        self.0.extend([[0; 2], kind.to_ne_bytes()].as_flattened());
        let Self(mut bytes) = fill(self);
        let length = (bytes.len() - start) as u16;
        bytes[start..][..2].copy_from_slice(&length.to_ne_bytes());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        Self(bytes)
    }
}

/// The attributes of a message or of a nest.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(&'a [u8]);

impl<'a> Attributes<'a> {
    /// Those after a fixed header of this length.
    pub fn after(fixed: usize, body: &'a [u8]) -> Self {
        Self(body.get(fixed..).unwrap_or_default())
    }

    /// The type and the value of each.
    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        let mut rest = self.0;
        iter::from_fn(move || {
            let (length, kind) = (u16::from_ne_bytes(field(rest, 0)?) as usize, u16::from_ne_bytes(field(rest, 2)?));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((kind & libc::NLA_TYPE_MASK as u16, value))
        })
    }

    /// The members of a list of nests.
    pub fn nests(self) -> impl Iterator<Item = Self> {
        self.all().map(|(_, value)| Self(value))
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.all().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    pub fn nest(self, kind: u16) -> Option<Self> {
        self.get(kind).map(Self)
    }

    pub fn name(self, kind: u16) -> Option<&'a [u8]> {
        self.get(kind).map(name)
    }

    pub fn big_endian(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.try_into().ok()
    }
}

/// The `N` bytes at `offset`.
pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// The 32-bit number in the host's byte order at `offset`.
pub fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    field(bytes, offset).map(u32::from_ne_bytes)
}

/// A C string's bytes, without its end.
pub fn name(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// A C string, for people.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(name(bytes)).into_owned()
}

/// Four or sixteen bytes as an address.
pub fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// The `AF_` number of an address.
pub fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

/// A socket for requests, or for events.
pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
    sequence: u32,
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Netlink {
    /// Opens a socket that hears the multicast groups with these numbers, each from 1 to 32.
    pub fn open(protocol: Option<Protocol>, groups: &[u32]) -> Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()))?;
        // A socket that is connected to the kernel takes no other sender's datagrams.
        rustix::net::connect(&socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(Self { socket, buffer: Vec::with_capacity(DATAGRAM), sequence: 0 })
    }

    /// Like [`Netlink::open`], for a protocol that the kernel may have been built without.
    pub fn open_optional(protocol: Protocol, groups: &[u32]) -> Result<Option<Self>> {
        match Self::open(Some(protocol), groups) {
            Err(Errno::PROTONOSUPPORT) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Shows `each` the body of every answer. The kernel answers within the call that sends, so this never waits.
    pub fn ask_all(&mut self, Request(mut bytes): Request, mut each: impl FnMut(&[u8])) -> Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let length = bytes.len() as u32;
        // `NLM_F_MULTI` on the answer does not tell: conntrack sets it on a single one too.
        let is_dump = u32::from(u16::from_ne_bytes([bytes[6], bytes[7]])) & NLM_F_DUMP == NLM_F_DUMP;
        bytes[..4].copy_from_slice(&length.to_ne_bytes());
        bytes[8..12].copy_from_slice(&self.sequence.to_ne_bytes());
        rustix::net::send(&self.socket, &bytes, SendFlags::empty())?;
        loop {
            self.receive()?;
            for message in messages(&self.buffer).filter(|message| message.sequence == self.sequence) {
                if matches!(message.kind.into(), NLMSG_ERROR | NLMSG_DONE) {
                    return outcome(number(message.body, 0).unwrap_or(0).cast_signed());
                }
                each(message.body);
                if !is_dump {
                    return Ok(());
                }
            }
        }
    }

    /// Parses the one answer to a request.
    pub fn ask<T>(&mut self, request: Request, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T> {
        let mut answer = None;
        self.ask_all(request, |body| answer = parse(body))?;
        answer.ok_or(Errno::BADMSG)
    }

    /// Shows `each` the type and body of the events that wait. Returns whether some were lost.
    pub fn events(&mut self, mut each: impl FnMut(u16, &[u8])) -> bool {
        let mut lost = false;
        // Bounded, so that a storm of events cannot hold the caller.
        for _ in 0..1024 {
            match self.receive() {
                Ok(()) => messages(&self.buffer).for_each(|message| each(message.kind, message.body)),
                Err(Errno::AGAIN) => break,
                Err(_) => lost = true,
            }
        }
        lost
    }

    fn receive(&mut self) -> Result<()> {
        self.buffer.clear();
        rustix::net::recv(&self.socket, spare_capacity(&mut self.buffer), RecvFlags::empty()).map(drop)
    }
}

/// ipset has errors of its own, beyond those that an [`Errno`] can hold.
fn outcome(code: i32) -> Result<()> {
    const NOT_IN_SET: u32 = 4103;
    const OUTSIDE_BITMAP: u32 = 4352;
    match code.min(0).unsigned_abs() {
        0 => Ok(()),
        errno @ ..4096 => Err(Errno::from_raw_os_error(errno.cast_signed())),
        NOT_IN_SET | OUTSIDE_BITMAP => Err(Errno::NODATA),
        _ => Err(Errno::PROTO),
    }
}

struct Message<'a> {
    kind: u16,
    sequence: u32,
    body: &'a [u8],
}

fn messages(mut rest: &[u8]) -> impl Iterator<Item = Message<'_>> {
    iter::from_fn(move || {
        let length = number(rest, 0)? as usize;
        let kind = u16::from_ne_bytes(field(rest, 4)?);
        let message = Message { kind, sequence: number(rest, 8)?, body: rest.get(HEADER..length)? };
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}
