//! A UDP socket.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use sidelane_flow::Protocol;

use super::batch::{self, Datagram};
use super::common::{handle_conversions, socket_methods};
use super::handle::Handle;
use super::{each_address, invalid};
use crate::Error;

/// A UDP socket, as [`std::net::UdpSocket`].
///
/// The kernel carries the first datagram from each peer and the first to it, so that the firewall has its say. Only
/// then is that flow accelerated, so ask for its [`acceleration`](Self::acceleration) after the first exchange.
///
/// ```no_run
/// use sidelane::net::UdpSocket;
///
/// let socket = UdpSocket::bind("0.0.0.0:7000")?;
/// let mut buffer = [0; 1500];
/// let (len, peer) = socket.recv_from(&mut buffer)?;
/// socket.send_to(&buffer[..len], peer)?;
/// socket.acceleration()?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct UdpSocket(pub(crate) Handle);

impl UdpSocket {
    /// Binds to the first of the addresses that can be bound. Port 0 lets the kernel choose.
    pub fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        each_address(addr, |address| {
            let handle = Handle::open(address, Protocol::Udp)?;
            handle.bind(address).map(|()| Self(handle))
        })
    }

    /// Sets the peer to which [`send`](Self::send) sends, and the only one from which it receives.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<()> {
        each_address(addr, |address| self.0.connect(address))
    }

    /// Sends a datagram to the connected peer.
    #[inline]
    pub fn send(&self, buf: &[u8]) -> io::Result<usize> {
        self.0.send(&[IoSlice::new(buf)], None)
    }

    /// Sends a datagram to the first of the addresses.
    #[inline]
    pub fn send_to<A: ToSocketAddrs>(&self, buf: &[u8], addr: A) -> io::Result<usize> {
        let to = addr.to_socket_addrs()?.next().ok_or_else(|| invalid("no addresses to send data to"))?;
        self.0.send(&[IoSlice::new(buf)], Some(to))
    }

    /// Receives a datagram. What does not fit in `buf` is lost.
    #[inline]
    pub fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.receive(&mut [IoSliceMut::new(buf)], false).map(|(len, _)| len)
    }

    /// Receives a datagram with its sender. What does not fit in `buf` is lost.
    #[inline]
    pub fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0.receive(&mut [IoSliceMut::new(buf)], false).and_then(with_sender)
    }

    /// [`recv_from`](Self::recv_from), with the time of arrival if [timestamps](Self::set_timestamps) are on.
    #[inline]
    pub fn recv_from_timestamped(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr, Option<SystemTime>)> {
        let received = self.0.receive_with(&mut [IoSliceMut::new(buf)], 0)?;
        with_sender((received.len, received.from)).map(|(len, from)| (len, from, received.time.map(Into::into)))
    }

    /// Waits for a datagram, and takes those behind it that have come too, as `recvmmsg` does with `MSG_WAITFORONE`.
    /// Returns how many of `datagrams` it has filled, which is at most 1,024.
    #[inline]
    pub fn recv_batch(&self, datagrams: &mut [Datagram]) -> io::Result<usize> {
        batch::receive(&self.0, datagrams)
    }

    /// Sends each payload to its address, or else to the connected peer. In a lane they share one system call.
    ///
    /// As `sendmmsg` does, it returns how many it has sent, which is at most 1,024, and fails only if the first does.
    #[inline]
    pub fn send_batch(&self, datagrams: &[(&[u8], Option<SocketAddr>)]) -> io::Result<usize> {
        batch::send(&self.0, datagrams)
    }

    /// Says that the descriptor which [`as_fd`](AsFd::as_fd) or `as_raw_fd` gave is no longer used, so that the
    /// socket's flows are promoted again with their next datagrams. It fails while the descriptor has a duplicate.
    pub fn accelerate(&self) -> Result<(), Error> {
        self.0.reclaim()
    }

    /// [`recv`](Self::recv) that leaves the datagram for the next call.
    pub fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.0.receive(&mut [IoSliceMut::new(buf)], true).map(|(len, _)| len)
    }

    /// [`recv_from`](Self::recv_from) that leaves the datagram for the next call.
    pub fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.0.receive(&mut [IoSliceMut::new(buf)], true).and_then(with_sender)
    }

    /// Sets `SO_BROADCAST`, which allows sending to a broadcast address.
    pub fn set_broadcast(&self, broadcast: bool) -> io::Result<()> {
        self.set_option(SOL_SOCKET, libc::SO_BROADCAST, broadcast.into())
    }

    /// Reads `SO_BROADCAST`.
    pub fn broadcast(&self) -> io::Result<bool> {
        self.0.int_option(SOL_SOCKET, libc::SO_BROADCAST).map(|on| on != 0)
    }

    /// Sets `IP_MULTICAST_LOOP`, with which this host's own subscribers get what the socket sends to a group.
    pub fn set_multicast_loop_v4(&self, multicast_loop_v4: bool) -> io::Result<()> {
        self.set_option(IPPROTO_IP, libc::IP_MULTICAST_LOOP, multicast_loop_v4.into())
    }

    /// Reads `IP_MULTICAST_LOOP`.
    pub fn multicast_loop_v4(&self) -> io::Result<bool> {
        self.0.int_option(IPPROTO_IP, libc::IP_MULTICAST_LOOP).map(|on| on != 0)
    }

    /// Sets `IP_MULTICAST_TTL`, the time to live of what the socket sends to a group.
    pub fn set_multicast_ttl_v4(&self, multicast_ttl_v4: u32) -> io::Result<()> {
        self.set_option(IPPROTO_IP, libc::IP_MULTICAST_TTL, multicast_ttl_v4 as i32)
    }

    /// Reads `IP_MULTICAST_TTL`.
    pub fn multicast_ttl_v4(&self) -> io::Result<u32> {
        self.0.int_option(IPPROTO_IP, libc::IP_MULTICAST_TTL).map(|ttl| ttl as u32)
    }

    /// Sets `IPV6_MULTICAST_LOOP`, with which this host's own subscribers get what the socket sends to a group.
    pub fn set_multicast_loop_v6(&self, multicast_loop_v6: bool) -> io::Result<()> {
        self.set_option(IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP, multicast_loop_v6.into())
    }

    /// Reads `IPV6_MULTICAST_LOOP`.
    pub fn multicast_loop_v6(&self) -> io::Result<bool> {
        self.0.int_option(IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP).map(|on| on != 0)
    }

    /// Joins a group on the interface with this address, or on the kernel's choice if it is unspecified.
    pub fn join_multicast_v4(&self, multiaddr: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.change_membership(IPPROTO_IP, libc::IP_ADD_MEMBERSHIP, &multiaddr.octets(), interface.octets())
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, multiaddr: &Ipv4Addr, interface: &Ipv4Addr) -> io::Result<()> {
        self.change_membership(IPPROTO_IP, libc::IP_DROP_MEMBERSHIP, &multiaddr.octets(), interface.octets())
    }

    /// Joins a group on the interface with this index, or on the kernel's choice if it is zero.
    pub fn join_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.change_membership(IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP, &multiaddr.octets(), interface.to_ne_bytes())
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()> {
        self.change_membership(IPPROTO_IPV6, libc::IPV6_DROP_MEMBERSHIP, &multiaddr.octets(), interface.to_ne_bytes())
    }

    /// Joins a group for what `source` sends to it, on the interface with this index, or on the kernel's choice if it
    /// is zero. Each call adds a source.
    pub fn join_multicast_source(&self, multiaddr: IpAddr, source: IpAddr, interface: u32) -> io::Result<()> {
        self.change_source(libc::MCAST_JOIN_SOURCE_GROUP, multiaddr, source, interface)
    }

    /// Undoes [`join_multicast_source`](Self::join_multicast_source).
    pub fn leave_multicast_source(&self, multiaddr: IpAddr, source: IpAddr, interface: u32) -> io::Result<()> {
        self.change_source(libc::MCAST_LEAVE_SOURCE_GROUP, multiaddr, source, interface)
    }

    /// Sets `IP_MULTICAST_IF`: what the socket sends to a group leaves by the interface with this address.
    pub fn set_multicast_if_v4(&self, interface: &Ipv4Addr) -> io::Result<()> {
        self.0.set_option(IPPROTO_IP, libc::IP_MULTICAST_IF, &interface.octets())
    }

    /// Sets `IPV6_MULTICAST_IF`: what the socket sends to a group leaves by the interface with this index.
    pub fn set_multicast_if_v6(&self, interface: u32) -> io::Result<()> {
        self.set_option(IPPROTO_IPV6, libc::IPV6_MULTICAST_IF, interface as i32)
    }

    /// Sets `IPV6_MULTICAST_HOPS`, the hop limit of what the socket sends to a group.
    pub fn set_multicast_hops_v6(&self, hops: u32) -> io::Result<()> {
        self.set_option(IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS, hops as i32)
    }

    /// A `group_source_req` is the interface, and two socket addresses at their alignment.
    fn change_source(&self, name: i32, group: IpAddr, source: IpAddr, interface: u32) -> io::Result<()> {
        let mut request = interface.to_ne_bytes().to_vec();
        request.resize(align_of::<libc::sockaddr_storage>(), 0);
        for address in [group, source] {
            let end = request.len() + size_of::<libc::sockaddr_storage>();
            request.extend(match address {
                IpAddr::V4(ip) => [&(libc::AF_INET as u16).to_ne_bytes()[..], &[0; 2], &ip.octets()].concat(),
                IpAddr::V6(ip) => [&(libc::AF_INET6 as u16).to_ne_bytes()[..], &[0; 6], &ip.octets()].concat(),
            });
            request.resize(end, 0);
        }
        self.0.set_option(if group.is_ipv4() { IPPROTO_IP } else { IPPROTO_IPV6 }, name, &request)
    }

    /// Both `ip_mreq` and `ipv6_mreq` are the group, then four bytes for the interface.
    fn change_membership(&self, level: i32, name: i32, group: &[u8], interface: [u8; 4]) -> io::Result<()> {
        self.0.set_option(level, name, &[group, &interface].concat())
    }

    socket_methods!();
}

#[inline]
fn with_sender((len, from): (usize, Option<SocketAddr>)) -> io::Result<(usize, SocketAddr)> {
    Ok((len, from.ok_or_else(|| invalid("the datagram has no Internet sender"))?))
}

handle_conversions!(UdpSocket, Protocol::Udp);

impl fmt::Debug for UdpSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.show(f.debug_struct("UdpSocket"), None)
    }
}
