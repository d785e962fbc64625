//! Which sources the kernel accepts a group's datagrams from, and whether it forwards them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};

use libc::{RTM_GETADDR, RTM_GETRULE};
use linux_raw_sys::netlink::NLM_F_DUMP;
use netlink_packet_route::route::RouteAttribute;
use rustix::io::Result;

use super::messages::RouteEntry;
use crate::netlink::{Attributes, Netlink, Request};

/// The most of the main routing table that is read.
const TABLE_BYTES: u64 = 64 << 10;
/// The rules for the tables `local`, `main` and `default`.
const USUAL_RULES: usize = 3;

/// What the kernel does with the groups' datagrams that an interface brings.
#[derive(Clone, Copy, Debug)]
pub struct Intake {
    /// Whether `rp_filter` accepts every IPv4 source.
    pub accepts_any: bool,
    /// Whether a multicast router forwards those of IPv4, and those of IPv6.
    pub forwards: [bool; 2],
}

impl Intake {
    pub(super) fn read(socket: &mut Netlink, name: &str) -> Self {
        // Either the interface's own value or that for all may be the greater.
        let setting = |family, option| {
            let read = |name| fs::read_to_string(format!("/proc/sys/net/{family}/conf/{name}/{option}")).ok();
            ["all", name].into_iter().map(|name| read(name)?.trim().parse::<u8>().ok()).max().flatten()
        };
        let accepts_any = match setting("ipv4", "rp_filter") {
            Some(0) => true,
            Some(2) => routes_everywhere(socket, name),
            _ => false,
        };
        Self { accepts_any, forwards: ["ipv4", "ipv6"].map(|family| setting(family, "mc_forwarding") > Some(0)) }
    }
}

/// Whether loose filtering finds a way back to any source: there is a default route, nothing that refuses an address, and
/// the interface has one of its own.
fn routes_everywhere(socket: &mut Netlink, name: &str) -> bool {
    let (mut table, mut rules) = (String::new(), 0);
    let len = File::open("/proc/thread-self/net/route").and_then(|it| it.take(TABLE_BYTES).read_to_string(&mut table));
    let listed = socket.ask_all(Request::new(RTM_GETRULE, NLM_F_DUMP, &header(12)), |_| rules += 1);
    let rows: Vec<Vec<_>> = table.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
    len.is_ok_and(|len| (len as u64) < TABLE_BYTES)
        && (listed, rules) == (Ok(()), USUAL_RULES)
        && rows.iter().all(|row| row.first() != Some(&"*"))
        && rows.iter().any(|row| row.get(7) == Some(&"00000000"))
        && rows.iter().any(|row| row.first() == Some(&name))
}

/// The fixed part of a request about IPv4.
fn header(len: usize) -> Vec<u8> {
    [libc::AF_INET as u8].into_iter().chain(std::iter::repeat(0)).take(len).collect()
}

/// Whether the kernel takes in what `source` sends to a group that the host has joined on `interface`.
pub(super) fn accepts(socket: &mut Netlink, source: IpAddr, group: IpAddr, interface: u32) -> bool {
    let attributes = vec![RouteAttribute::Source(source.into()), RouteAttribute::Iif(interface)];
    source.is_ipv6() || RouteEntry::ask(socket, group, 0, attributes).is_ok()
}

pub(super) fn local_addresses(socket: &mut Netlink) -> Result<HashSet<Ipv4Addr>> {
    let mut all = HashSet::new();
    let note = |body: &[u8]| all.extend(Attributes::after(8, body).array::<4>(libc::IFA_LOCAL).map(Ipv4Addr::from));
    socket.ask_all(Request::new(RTM_GETADDR, NLM_F_DUMP, &header(8)), note).map(|()| all)
}
