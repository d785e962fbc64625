//! Taking datagrams out of a UDP socket, as the packets that would put them back.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidelane_flow::{Flow, Protocol};

use crate::received::receive;
use crate::sockopt::*;
use crate::{Error, packet};

/// A datagram that has arrived.
pub struct Arrived {
    /// Its destination.
    pub to: IpAddr,
    /// The index of the interface that it came by, or zero.
    pub interface: u32,
    /// Its IP packet.
    pub packet: Vec<u8>,
}

impl Arrived {
    /// Each datagram of a `payload` that came on the sender's `flow`, merged from pieces of `segment_size` or not.
    pub fn split(flow: Flow, interface: u32, class: u8, payload: &[u8], segment_size: usize) -> Vec<Self> {
        let one = |piece| Self { to: flow.remote().ip(), interface, packet: packet::datagram(&flow, class, piece) };
        if segment_size == 0 { vec![one(payload)] } else { payload.chunks(segment_size).map(one).collect() }
    }
}

/// Empties the queue of the socket that is `bound` there, unless it has an error, which a receive would use up.
pub fn take(fd: BorrowedFd<'_>, bound: SocketAddr) -> Result<Vec<Arrived>, Error> {
    let mut events = [PollFd::new(&fd, PollFlags::IN)];
    if poll(&mut events, Some(&Timespec::default())) != Ok(1) || events[0].revents().contains(PollFlags::ERR) {
        return Ok(Vec::new());
    }
    let option = if bound.is_ipv6() { IPV6_RECVPKTINFO } else { IP_PKTINFO };
    let (own, mut buffer, mut all) = (option.get(fd)?, vec![0; usize::from(u16::MAX)], Vec::new());
    option.set(fd, 1)?;
    // After a shutdown a receive gives nothing, from nobody.
    while let Ok(received) = receive(fd.as_raw_fd(), &mut [std::io::IoSliceMut::new(&mut buffer)], 0)
        && let Some((from, arrival)) = received.from.zip(received.arrival)
    {
        let flow = Flow::new(Protocol::Udp, from, (arrival.to, bound.port()).into());
        let (payload, segment_size) = (&buffer[..received.len], received.segment_size.into());
        all.extend(Arrived::split(flow, arrival.interface, received.traffic_class, payload, segment_size));
    }
    option.set(fd, own).map(|()| all)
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
