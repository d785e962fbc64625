//! Which of this host's UDP sockets may receive a group's datagrams, and which groups the host has joined.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::{fs, io};

use linux_raw_sys::netlink::NETLINK_ADD_MEMBERSHIP;
use linux_raw_sys::netlink::rtnetlink_groups::{RTNLGRP_IPV4_MCADDR, RTNLGRP_IPV6_MCADDR};
use rustix::io::Errno;
use sidelane_flow::Flow;

use crate::multicast::is_in_the_way;
use crate::netlink::{Netlink, address, field, number};
use crate::sockopt::Opt;
use crate::{Error, Step, backlog, diag};

// From `linux/inet_diag.h`.
const V6ONLY: u16 = 11;
const CONNECTED: u8 = 1;
/// Each question has the kernel walk its whole table, so beyond this many ports it is asked once, for all.
const PORTS_BY_NAME: usize = 8;

/// The way to ask.
pub struct Subscribers(Result<Netlink, Errno>);

impl Subscribers {
    /// Opens the calling thread's namespace's.
    pub fn open() -> Self {
        Self(Netlink::open(Some(rustix::net::netlink::SOCK_DIAG), &[]))
    }

    /// The inode of the socket that would get a unicast flow's datagrams by an interface.
    pub fn receiver_of(&mut self, flow: &Flow, interface: u32) -> Option<u64> {
        self.0.as_mut().ok()?.ask(diag::of_flow(flow, interface), diag::inode).ok().map(u64::from)
    }

    /// Lists the sockets on these ports. The kernel needs `udp_diag` for that.
    pub fn census(&mut self, ports: &HashSet<u16>) -> Result<HashMap<u16, Vec<Receiver>>, Errno> {
        let requests = self.0.as_mut().map_err(|errno| *errno)?;
        let questions = if ports.len() > PORTS_BY_NAME { &HashSet::from([0]) } else { ports };
        let mut census: HashMap<_, Vec<_>> = HashMap::new();
        for (port, family) in questions.iter().flat_map(|port| [(port, libc::AF_INET), (port, libc::AF_INET6)]) {
            requests.ask_all(diag::on_port(family, *port), |body| {
                if let Some(receiver) = Receiver::parse(body).filter(|it| ports.contains(&it.bound.port())) {
                    census.entry(receiver.bound.port()).or_default().push(receiver);
                }
            })?;
        }
        Ok(census)
    }
}

/// A UDP socket of any process.
#[derive(Clone, Copy, Debug)]
pub struct Receiver {
    /// Identifies it.
    pub cookie: u64,
    bound: SocketAddr,
    takes_ipv4: bool,
}

impl Receiver {
    fn parse(body: &[u8]) -> Option<Self> {
        let len = if i32::from(*body.first()?) == libc::AF_INET { 4 } else { 16 };
        // A connected socket may have the wildcard address again when it disconnects.
        let ip = if *body.get(1)? == CONNECTED { &[0; 16][..len] } else { body.get(8..8 + len)? };
        let bound = (address(ip)?.to_canonical(), u16::from_be_bytes(field(body, 4)?)).into();
        let cookie = u64::from(number(body, 48)?) << 32 | u64::from(number(body, 44)?);
        let takes_ipv4 = diag::attributes(body).get(V6ONLY).and_then(<[u8]>::first) != Some(&1);
        Some(Self { cookie, bound, takes_ipv4 })
    }

    /// Whether it gets a group's datagrams, or could after a join or a change of device, which nothing would announce.
    pub fn may_receive(&self, group: IpAddr) -> bool {
        is_in_the_way(self.bound.ip(), self.takes_ipv4, 0, group, 0)
    }
}

/// Each group that the host has joined, with the index of its interface.
pub fn joined() -> io::Result<HashSet<(u32, IpAddr)>> {
    let read = |table| fs::read_to_string(format!("/proc/thread-self/net/{table}"));
    // A kernel without IPv6 lacks the second.
    let (ipv4, ipv6) = (read("igmp")?, read("igmp6").unwrap_or_default());
    Ok(igmp(&ipv4).chain(ipv6.lines().filter_map(mld)).collect())
}

/// A line for each interface, and under it an indented one for each group.
fn igmp(table: &str) -> impl Iterator<Item = (u32, IpAddr)> {
    let mut interface = 0;
    table.lines().filter_map(move |line| {
        let first = line.split_whitespace().next()?;
        if !line.starts_with('\t') {
            interface = first.parse().ok()?;
            return None;
        }
        Some((interface, Ipv4Addr::from(u32::from_str_radix(first, 16).ok()?.to_ne_bytes()).into()))
    })
}

fn mld(line: &str) -> Option<(u32, IpAddr)> {
    let mut words = line.split_whitespace();
    Some((words.next()?.parse().ok()?, Ipv6Addr::from(u128::from_str_radix(words.nth(1)?, 16).ok()?).into()))
}

/// Has a BPF program run within each call by which the host joins or leaves a group, for as long as it is kept.
pub struct JoinAlarm {
    _socket: Netlink,
}

impl JoinAlarm {
    /// It fails before Linux 6.14, which announces neither.
    pub fn set(program: BorrowedFd<'_>) -> Result<Self, Error> {
        let socket = Netlink::open(None, &[]).step("opening a netlink socket")?;
        backlog::filter(socket.as_fd(), program)?;
        let subscribe = Opt::<u32>::new("NETLINK_ADD_MEMBERSHIP", libc::SOL_NETLINK, NETLINK_ADD_MEMBERSHIP);
        [RTNLGRP_IPV4_MCADDR, RTNLGRP_IPV6_MCADDR]
            .into_iter()
            .try_for_each(|it| subscribe.set(socket.as_fd(), it as u32))?;
        Ok(Self { _socket: socket })
    }
}
