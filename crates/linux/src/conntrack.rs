//! Connection tracking, which sees none of a promoted flow's packets and must accept them again afterwards.

use std::io;
use std::time::Duration;

use linux_raw_sys::netlink::NLM_F_ACK;
use rustix::io::Errno;
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_policy::{Connection, Direction};

use crate::netlink::{Attributes, Netlink, Request, address, family};
use crate::{Error, Step};

// From `linux/netfilter/nfnetlink_conntrack.h`.
const UPDATE: u16 = 0x100;
const GET: u16 = 0x101;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_HELP: u16 = 5;
const CTA_TIMEOUT: u16 = 7;
const CTA_MARK: u16 = 8;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_IP_V4: [u16; 2] = [1, 2];
const CTA_IP_V6: [u16; 2] = [3, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;

/// The status bits of source and destination NAT, and of sequence numbers that are rewritten.
const NAT: u32 = 0x70;
/// Flags and their mask: accept any sequence number, and forget the highest ACK, which resets are checked against.
const LIBERAL: [u8; 2] = [0x08, 0x28];

const ESTABLISHED_TIMEOUT: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established";
/// The kernel's default for an unanswered UDP flow, in seconds.
const SHORTEST_LIFETIME: u32 = 30;

/// A flow's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// How long it had to live when it was found.
    pub remaining: Duration,
    /// How long it lives after [`Conntrack::refresh`].
    pub lifetime: Duration,
    /// What rules can read of it.
    pub connection: Connection,
}

/// The table of the default zone. A rule that gives a flow another keeps it in the kernel.
pub struct Conntrack {
    requests: Option<Netlink>,
    established_timeout: Option<u32>,
    /// Whether the kernel lacks the module. Each request would have it run `modprobe` again.
    absent: bool,
}

impl Conntrack {
    /// Opens the calling thread's namespace's.
    pub fn open() -> io::Result<Self> {
        let requests = Netlink::open_optional(rustix::net::netlink::NETFILTER, &[])?;
        Ok(Self { requests, established_timeout: None, absent: false })
    }

    /// Has what was learnt about the kernel learnt again, as is due when the firewall changes.
    pub fn forget_settings(&mut self) {
        (self.established_timeout, self.absent) = (None, false);
    }

    /// The flow's entry, if it is tracked. A NATed flow is an error.
    pub fn find(&mut self, flow: &Flow) -> Result<Option<Entry>, Error> {
        let Some(requests) = self.requests.as_mut().filter(|_| !self.absent) else { return Ok(None) };
        let answer = requests.ask(request(GET, 0, flow), |body| {
            let entry = Attributes::after(4, body);
            let (tuple, number) = (entry.nest(CTA_TUPLE_ORIG)?, |kind| entry.big_endian(kind));
            let (_, source) = tuple.nest(CTA_TUPLE_IP)?.all().next()?;
            let original = if address(source)? == flow.local().ip() { Direction::Out } else { Direction::In };
            let connection = Connection {
                original,
                status: number(CTA_STATUS)?,
                mark: number(CTA_MARK).unwrap_or(0),
                has_helper: entry.get(CTA_HELP).is_some(),
            };
            Some((connection, number(CTA_TIMEOUT).unwrap_or(0)))
        });
        let (connection, remaining) = match answer {
            Err(Errno::NOENT) => return Ok(None),
            Err(Errno::INVAL | Errno::OPNOTSUPP) => {
                self.absent = true;
                return Ok(None);
            }
            answer => answer.step("looking up the conntrack entry")?,
        };
        if connection.status & NAT != 0 {
            return Err(Reason::Nat.into());
        }
        // While data is in flight a connection's entry has only minutes, too few for one that goes idle afterwards.
        if flow.protocol() == Protocol::Tcp && self.established_timeout.is_none() {
            self.established_timeout =
                std::fs::read_to_string(ESTABLISHED_TIMEOUT).ok().and_then(|text| text.trim().parse().ok());
        }
        let usual = self.established_timeout.filter(|_| flow.protocol() == Protocol::Tcp).unwrap_or(0);
        let seconds = |count: u32| Duration::from_secs(count.into());
        Ok(Some(Entry {
            remaining: seconds(remaining),
            lifetime: seconds(remaining.max(usual).max(SHORTEST_LIFETIME)),
            connection,
        }))
    }

    /// Renews an entry, and has it accept a connection's packets wherever their sequence numbers have got to.
    /// Returns whether it was still there.
    pub fn refresh(&mut self, flow: &Flow, entry: &Entry) -> bool {
        let mut update =
            request(UPDATE, NLM_F_ACK, flow).with(CTA_TIMEOUT, &(entry.lifetime.as_secs() as u32).to_be_bytes());
        if flow.protocol() == Protocol::Tcp {
            update = update.nest(CTA_PROTOINFO, |info| {
                info.nest(CTA_PROTOINFO_TCP, |tcp| {
                    tcp.with(CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, &LIBERAL).with(CTA_PROTOINFO_TCP_FLAGS_REPLY, &LIBERAL)
                })
            });
        }
        self.requests.as_mut().is_some_and(|requests| requests.ask_all(update, |_| {}).is_ok())
    }
}

/// The kernel finds an entry by either of its tuples, whichever side opened the flow.
fn request(kind: u16, flags: u32, flow: &Flow) -> Request {
    let (local, remote) = (flow.local(), flow.remote());
    let [source, destination] = if local.is_ipv4() { CTA_IP_V4 } else { CTA_IP_V6 };
    Request::new(kind, flags, &[family(local.ip()), 0, 0, 0]).nest(CTA_TUPLE_ORIG, |tuple| {
        tuple.nest(CTA_TUPLE_IP, |ip| ip.with_address(source, local.ip()).with_address(destination, remote.ip())).nest(
            CTA_TUPLE_PROTO,
            |ports| {
                ports
                    .with(CTA_PROTO_NUM, &[flow.protocol() as u8])
                    .with(CTA_PROTO_SRC_PORT, &local.port().to_be_bytes())
                    .with(CTA_PROTO_DST_PORT, &remote.port().to_be_bytes())
            },
        )
    })
}
