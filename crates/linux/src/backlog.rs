//! Taking datagrams out of a UDP socket, as the packets that would put them back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;
use sidelane_flow::{Flow, Protocol, Stamp};

use crate::candidate::peer;
use crate::inject::Injector;
use crate::received::{Received, receive};
use crate::sockopt::*;
use crate::{Error, packet};

/// A datagram that has arrived.
pub struct Arrived {
    /// Its destination.
    pub to: IpAddr,
    /// The index of the interface that it came by, or zero.
    pub interface: u32,
    /// When it came, if its socket asks for that.
    pub time: Option<Stamp>,
    /// Its IP packet.
    pub packet: Vec<u8>,
}

impl Arrived {
    /// Each datagram of a `payload` that came on the sender's `flow`, merged from pieces of `segment_size` or not.
    pub fn split(
        flow: Flow,
        (interface, time): (u32, Option<Stamp>),
        class: u8,
        payload: &[u8],
        segment_size: usize,
    ) -> Vec<Self> {
        let one =
            |piece| Self { to: flow.remote().ip(), interface, time, packet: packet::datagram(&flow, class, piece) };
        if segment_size == 0 { vec![one(payload)] } else { payload.chunks(segment_size).map(one).collect() }
    }
}

/// Empties the queue of the socket that is `bound` there, whose arrivals must be held back. It keeps its pending error.
pub fn take(fd: BorrowedFd<'_>, bound: SocketAddr, injector: &Injector) -> Result<Vec<Arrived>, Error> {
    /// More can come only in a flood of them.
    const ERRORS: usize = 1000;
    let option = if bound.is_ipv6() { IPV6_RECVPKTINFO } else { IP_PKTINFO };
    let (own, mut buffer, mut all) = (option.get(fd)?, vec![0; usize::from(u16::MAX)], Vec::new());
    let mut errors = Vec::new();
    option.set(fd, 1)?;
    loop {
        match receive(fd.as_raw_fd(), &mut [std::io::IoSliceMut::new(&mut buffer)], 0) {
            Ok(received @ Received { from: Some(from), arrival: Some(arrival), .. }) => {
                let flow = Flow::new(Protocol::Udp, from, (arrival.to, bound.port()).into());
                let (payload, segment_size) = (&buffer[..received.len], received.segment_size.into());
                let arrival = (arrival.interface, received.time);
                all.extend(Arrived::split(flow, arrival, received.traffic_class, payload, segment_size));
            }
            Err(errno) if errno != Errno::AGAIN && errors.len() < ERRORS => errors.push(errno),
            // After a shutdown a receive gives nothing, from nobody.
            _ => break,
        }
    }
    // The datagrams matter more.
    let _ = errors.pop().map(|errno| restore_error(fd, bound, errno, injector));
    let _ = option.set(fd, own);
    Ok(all)
}

/// Gives a socket the error that a receive has used up, by an ICMP message. That is too large for the socket's buffer, or
/// it would make a second entry in the error queue.
fn restore_error(fd: BorrowedFd<'_>, bound: SocketAddr, errno: Errno, injector: &Injector) -> Result<(), Error> {
    const OVER_LEAST_BUFFER: usize = 8192;
    let at = |ip: IpAddr| SocketAddr::new(ip, bound.port());
    let ends = match peer(fd) {
        Some(peer) => vec![(bound, peer)],
        // Another socket might get it. This one has `IP_RECVERR`, so its error queue still tells.
        None if SO_REUSEADDR.get(fd)? != 0 || SO_REUSEPORT.get(fd)? != 0 => Vec::new(),
        None if !bound.ip().is_unspecified() => vec![(bound, bound)],
        None => [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            .into_iter()
            .filter(|ip: &IpAddr| if ip.is_ipv4() { IPV6_V6ONLY.read(fd) != Ok(1) } else { bound.is_ipv6() })
            .map(|ip| (at(ip), at(ip)))
            .collect(),
    };
    let (size, locks) = (SO_RCVBUF.get(fd)?, SO_BUF_LOCK.get(fd)?);
    SO_RCVBUF.set(fd, 0)?;
    for flow in ends.into_iter().map(|(local, remote)| Flow::new(Protocol::Udp, local, remote)) {
        packet::error(&flow, errno, OVER_LEAST_BUFFER).map(|packet| injector.deliver(&packet, flow.local().ip()));
    }
    SO_RCVBUFFORCE.set(fd, size / 2).and_then(|()| SO_BUF_LOCK.set(fd, locks))
}

/// Does `work` while the socket counts as none of a `SO_REUSEPORT` group, among which the kernel would choose anew.
pub fn apart<R>(fd: BorrowedFd<'_>, work: impl FnOnce() -> R) -> R {
    let was_shared = SO_REUSEPORT.read(fd) == Ok(1) && SO_REUSEPORT.set(fd, 0).is_ok();
    let outcome = work();
    // It fails only if the descriptor has gone.
    was_shared.then(|| SO_REUSEPORT.set(fd, 1));
    outcome
}

/// Has `program` decide on each datagram before it enters the queue.
pub fn filter(fd: BorrowedFd<'_>, program: BorrowedFd<'_>) -> Result<(), Error> {
    SO_ATTACH_BPF.set(fd, program.as_raw_fd())
}

/// Ends that, if it has a filter.
pub fn unfilter(fd: BorrowedFd<'_>) {
    let _ = SO_DETACH_FILTER.set(fd, 0);
}

/// How many datagrams the socket's buffer holds at most, as the kernel charges each with its bookkeeping.
pub fn capacity(fd: BorrowedFd<'_>) -> usize {
    SO_RCVBUF.read(fd).map_or(0, |bytes| bytes as usize / 512 + 1)
}
