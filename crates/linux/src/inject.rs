//! Raw sockets: packets for this host's kernel, and resets for a peer.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::sockopt::set_txtime;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, TxTimeFlags, ipproto,
    sendmsg_addr,
};
use rustix::time::ClockId;
use sidelane_flow::Stamp;

use crate::packet::{RST, Segment};
use crate::routing::{LOOPBACK, Query};
use crate::sockopt::{IP_HDRINCL, SO_BINDTOIFINDEX, SO_MARK, SO_PRIORITY};
use crate::{Error, Step};

/// The priority by which our BPF programs know a packet that is given to this host, as `wire.h` has it.
const INJECTED: u32 = 0x51de_1a9e;
/// That of a segment which a frozen socket's filter admits.
pub(crate) const PAST_FILTER: u32 = INJECTED + 1;
/// That of a group's datagram that is meant for one socket.
const AIMED: u32 = INJECTED + 2;

/// Gives packets to this host's kernel as if they had arrived. They pass the firewall as loopback traffic.
pub struct Injector {
    ipv4: OwnedFd,
    ipv6: Result<OwnedFd, Errno>,
}

impl Injector {
    /// Opens one for the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        Ok(Self { ipv4: raw_socket(AddressFamily::INET)?, ipv6: raw_socket(AddressFamily::INET6) })
    }

    /// Delivers a packet addressed to `local`, whatever the routing rules say.
    pub fn deliver(&self, packet: &[u8], local: IpAddr) -> Result<(), Error> {
        self.send(LOOPBACK, INJECTED, packet, loopback(local))
    }

    /// The same, for a socket that is frozen.
    pub(crate) fn deliver_past_filter(&self, packet: &[u8], local: IpAddr) -> Result<(), Error> {
        self.send(LOOPBACK, PAST_FILTER, packet, loopback(local))
    }

    /// Gives a group's datagram to the socket that is aimed at, whatever this host has joined. The loopback interface must
    /// have our programs for groups.
    pub fn deliver_aimed(&self, packet: &[u8], group: IpAddr) -> Result<(), Error> {
        self.send(LOOPBACK, AIMED, packet, loopback(group))
    }

    /// Delivers a packet so that `IP_PKTINFO` names `interface`. The route must
    /// [stay local](crate::routing::Routing::stays_local).
    pub fn deliver_by(&self, interface: u32, packet: &[u8], local: IpAddr) -> Result<(), Error> {
        self.send(interface, INJECTED, packet, local)
    }

    fn send(&self, interface: u32, priority: u32, packet: &[u8], toward: IpAddr) -> Result<(), Error> {
        let socket = if toward.is_ipv4() { Ok(&self.ipv4) } else { self.ipv6.as_ref().map_err(|&errno| errno) };
        let socket = socket.step("opening a raw IPv6 socket")?;
        SO_BINDTOIFINDEX.set(socket.as_fd(), interface as i32)?;
        SO_PRIORITY.set(socket.as_fd(), priority)?;
        send(socket, packet, toward)
    }
}

/// The route follows the address that is given to the call, and not the one in the header.
fn loopback(local: IpAddr) -> IpAddr {
    if local.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

/// Gives a group's datagram to the socket that is aimed at, by `interface`, as the looped-back copy of one that is sent.
///
/// The interface must have our programs for groups, which know both by their priority. A hop limit of
/// zero would keep it off the link only while this host is a member.
pub fn loop_back(interface: u32, packet: &[u8], group: IpAddr, time: Option<Stamp>) -> Result<(), Error> {
    let socket = match group {
        // For any other protocol, the route asks the source filters about our own address, and then makes no copy.
        IpAddr::V4(_) => {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            rustix::net::socket_with(AddressFamily::INET, SocketType::RAW, flags, Some(ipproto::IGMP))
        }
        IpAddr::V6(_) => raw_socket(AddressFamily::INET6),
    };
    let socket = socket.step("opening a raw socket")?;
    if group.is_ipv4() {
        IP_HDRINCL.set(socket.as_fd(), 1)?;
    }
    SO_PRIORITY.set(socket.as_fd(), AIMED)?;
    SO_BINDTOIFINDEX.set(socket.as_fd(), interface as i32)?;
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(TxTime(1))];
    let mut controls = SendAncillaryBuffer::new(&mut room);
    if let Some(time) = time {
        // The copy keeps a time of departure by this clock, and its reader takes that for the time of arrival.
        set_txtime(&socket, ClockId::Realtime, TxTimeFlags::empty()).step("SO_TXTIME")?;
        controls.push(SendAncillaryMessage::TxTime(time.since_epoch().as_nanos() as u64));
    }
    match sendmsg_addr(&socket, &SocketAddr::new(group, 0), &[IoSlice::new(packet)], &mut controls, SendFlags::empty())
    {
        Err(errno @ Errno::MSGSIZE) => Err(errno).step("sending a raw packet"),
        // The original is dropped, so any other failure says nothing of the copy.
        _ => Ok(()),
    }
}

/// Resets the peer of a connection that this host no longer has, by the route for the flow's addresses and mark.
///
/// The peer obeys only the sequence number that it expects (RFC 5961, section 3.2). If that lies between these two, it
/// answers with an ACK, and the kernel answers that with the exact reset.
pub fn reset(query: &Query, [least, greatest]: [u32; 2]) -> Result<(), Error> {
    let Query { flow, mark, .. } = query;
    let family = if flow.local().is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = raw_socket(family).step("opening a raw socket")?;
    SO_MARK.set(socket.as_fd(), *mark)?;
    rustix::net::bind(&socket, &SocketAddr::new(flow.local().ip(), 0)).step("binding a raw socket")?;
    [greatest].into_iter().chain((least != greatest).then_some(least)).try_for_each(|sequence| {
        send(&socket, &Segment { sequence, flags: RST, ..Segment::default() }.packet(flow), flow.remote().ip())
    })
}

fn raw_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, Some(ipproto::RAW))
}

fn send(socket: &OwnedFd, packet: &[u8], toward: IpAddr) -> Result<(), Error> {
    rustix::net::sendto(socket, packet, SendFlags::empty(), &SocketAddr::new(toward, 0))
        .map(drop)
        .step("sending a raw packet")
}
