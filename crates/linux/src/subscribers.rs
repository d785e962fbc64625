//! Which of this host's UDP sockets may receive a group's datagrams. The kernel announces neither a bind nor a second
//! join, so it must be asked again and again.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::{fs, io};

use rustix::io::Errno;
use sidelane_flow::{Flow, Reason, group_address};

use crate::netlink::{Netlink, address, field};
use crate::{Error, diag};

// From `linux/inet_diag.h`.
const V6ONLY: u16 = 11;
const SOCKOPT: u16 = 22;
const MULTICAST_ALL: u8 = if cfg!(target_endian = "little") { 1 << 6 } else { 1 << 1 };

/// Each question has the kernel walk its whole table, so beyond this many ports it is asked once, for all.
const PORTS_BY_NAME: usize = 8;

/// The way to ask.
pub struct Subscribers(Result<Netlink, Errno>);

impl Subscribers {
    /// Opens the calling thread's namespace's.
    pub fn open() -> Self {
        Self(Netlink::open(Some(rustix::net::netlink::SOCK_DIAG), &[]))
    }

    /// The inode of the socket that would get a unicast flow's datagrams.
    pub fn receiver_of(&mut self, flow: &Flow) -> Option<u64> {
        self.0.as_mut().ok()?.ask(diag::of_flow(flow), diag::inode).ok().map(u64::from)
    }

    /// Lists the sockets on these ports.
    pub fn census(&mut self, ports: &HashSet<u16>) -> Result<Census, Error> {
        let unknown = Error::Stay(Reason::SharedGroup, "the kernel does not list UDP sockets; it needs udp_diag");
        let requests = self.0.as_mut().map_err(|_| unknown)?;
        let questions = if ports.len() > PORTS_BY_NAME { &HashSet::from([0]) } else { ports };
        let mut census = Census::default();
        for (port, family) in questions.iter().flat_map(|port| [(port, libc::AF_INET), (port, libc::AF_INET6)]) {
            let note = |body: &[u8]| {
                if let Some((bound, receiver)) = Receiver::parse(body).filter(|(at, _)| ports.contains(&at.port())) {
                    census.sockets.entry(bound).or_default().push(receiver);
                }
            };
            requests.ask_all(diag::on_port(family, *port), note).map_err(|_| unknown)?;
        }
        Ok(census)
    }
}

struct Receiver {
    inode: u32,
    takes_ipv4: bool,
    /// `IP_MULTICAST_ALL`: it gets the IPv4 groups that others have joined.
    takes_all: bool,
}

impl Receiver {
    fn parse(body: &[u8]) -> Option<(SocketAddr, Self)> {
        let len = if i32::from(*body.first()?) == libc::AF_INET { 4 } else { 16 };
        let bound = (address(body.get(8..8 + len)?)?.to_canonical(), u16::from_be_bytes(field(body, 4)?));
        let first_byte = |kind| diag::attributes(body).get(kind)?.first().copied();
        let takes_all = first_byte(SOCKOPT).is_none_or(|options| options & MULTICAST_ALL != 0);
        Some((bound.into(), Self { inode: diag::inode(body)?, takes_ipv4: first_byte(V6ONLY) != Some(1), takes_all }))
    }
}

type Members = HashMap<(u32, IpAddr), u32>;

/// The sockets on some ports, at one moment.
#[derive(Default)]
pub struct Census {
    sockets: HashMap<SocketAddr, Vec<Receiver>>,
    /// How many sockets have joined each group on each interface. It is read only if the ports leave a doubt.
    members: OnceCell<Option<Members>>,
    /// How often each interface has been asked for each Ethernet group address, where that is more than once.
    requests: OnceCell<HashMap<(u32, [u8; 6]), usize>>,
}

impl Census {
    /// Whether any socket may get what `interface` has for `group`, beside the `member` with this inode.
    pub fn has_receiver(&self, group: SocketAddr, interface: u32, member: Option<u64>) -> bool {
        let is_ipv4 = group.is_ipv4();
        let addresses = [Some(group.ip()), Some(Ipv6Addr::UNSPECIFIED.into()), is_ipv4.then_some([0; 4].into())];
        let bound = addresses.into_iter().flatten().filter_map(|ip| self.sockets.get(&(ip, group.port()).into()));
        let is_other = |socket: &&Receiver| member != Some(socket.inode.into()) && (socket.takes_ipv4 || !is_ipv4);
        bound.flatten().filter(is_other).any(|socket| {
            // The kernel does not show `IPV6_MULTICAST_ALL`.
            let takes_all = socket.takes_all || !is_ipv4;
            (takes_all && member.is_some()) || self.members(group.ip(), interface) > u32::from(member.is_some())
        })
    }

    /// Whether another socket may get a group's datagram that the one which is `bound` there gets.
    pub fn has_rival(&self, bound: SocketAddr) -> bool {
        let own = bound.ip().to_canonical();
        let overlaps = |ip: IpAddr| ip == own || ip.is_unspecified() || (own.is_unspecified() && ip.is_multicast());
        self.sockets.iter().filter(|(at, _)| overlaps(at.ip())).map(|(_, sockets)| sockets.len()).sum::<usize>() > 1
    }

    /// Whether a device that is stacked on `interface` has joined `group`, as a container's macvlan may have. Its sockets
    /// cannot be seen from here, but it has asked the interface for the group's Ethernet address.
    pub fn is_joined_above(&self, group: IpAddr, interface: u32) -> bool {
        let address = group_address(group);
        let repeated = || read("dev_mcast").unwrap_or_default().lines().filter_map(requests).collect();
        let is_ours = |(index, group): &&(u32, IpAddr)| *index == interface && group_address(*group) == address;
        // Many groups have one address, and each that the interface itself has joined asks once.
        (address.and_then(|address| self.requests.get_or_init(repeated).get(&(interface, address)))).is_some_and(
            |&count| self.all_members().is_none_or(|members| count > members.keys().filter(is_ours).count()),
        )
    }

    fn members(&self, group: IpAddr, interface: u32) -> u32 {
        self.all_members().map_or(u32::MAX, |members| members.get(&(interface, group)).copied().unwrap_or(0))
    }

    fn all_members(&self) -> Option<&Members> {
        let members = self.members.get_or_init(|| {
            // A kernel without IPv6 lacks the second.
            let (ipv4, ipv6) = (read("igmp").ok()?, read("igmp6").unwrap_or_default());
            Some(igmp(&ipv4).chain(ipv6.lines().filter_map(mld)).collect())
        });
        members.as_ref()
    }
}

fn read(table: &str) -> io::Result<String> {
    fs::read_to_string(format!("/proc/thread-self/net/{table}"))
}

/// A line of `dev_mcast` whose count is above one.
fn requests(line: &str) -> Option<((u32, [u8; 6]), usize)> {
    let mut words = line.split_whitespace();
    let (interface, count) = (words.next()?.parse().ok()?, words.nth(1)?.parse().ok().filter(|count| *count > 1)?);
    let [_, _, address @ ..] = u64::from_str_radix(words.nth(1)?, 16).ok()?.to_be_bytes();
    Some(((interface, address), count))
}

/// A line for each interface, and under it an indented one for each group.
fn igmp(table: &str) -> impl Iterator<Item = ((u32, IpAddr), u32)> {
    let mut interface = 0;
    table.lines().filter_map(move |line| {
        let mut words = line.split_whitespace();
        if !line.starts_with('\t') {
            interface = words.next()?.parse().ok()?;
            return None;
        }
        let group = u32::from_str_radix(words.next()?, 16).ok()?.to_ne_bytes();
        Some(((interface, group.into()), words.next()?.parse().ok()?))
    })
}

fn mld(line: &str) -> Option<((u32, IpAddr), u32)> {
    let mut words = line.split_whitespace();
    let interface = words.next()?.parse().ok()?;
    let group = Ipv6Addr::from(u128::from_str_radix(words.nth(1)?, 16).ok()?);
    Some(((interface, group.into()), words.next()?.parse().ok()?))
}
