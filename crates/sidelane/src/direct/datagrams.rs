//! The I/O of a UDP port: asking for its peers' paths, and the kernel's socket, which carries what the lane cannot.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;
use std::time::Duration;

use sidelane_control::Request;
use sidelane_flow::{Flow, Options, Protocol, Reason, Time};
use sidelane_lane::{Kind, Peer, SlotKey, Udp};
use sidelane_linux::multicast;
use sidelane_runtime::now;
use sidelane_stack::{Datagrams, Sum};

use super::record::{self, Binding, Lane, Origin, Record, Slot};
use crate::lease::{Lease, fault, reason_of};

/// The most peers whose paths a port remembers. One more makes it start over.
const PEERS: usize = 1024;
/// How long the kernel sends to a peer whose next hop is being sought, and to one that the lane cannot reach.
const RESOLVING: Duration = Duration::from_millis(1);
const UNREACHABLE: Duration = Duration::from_secs(1);
/// What is sent to a group stays on the link unless the program says otherwise, as on any socket.
const GROUP_HOP_LIMIT: u8 = 1;
const MAX_DATAGRAM: usize = u16::MAX as usize;
/// Room for the datagrams that come by the rings while the kernel's are read.
pub(super) const QUEUE_BYTES: u32 = 4 << 20;

pub(super) fn bind(lane: &mut Lane, lease: &mut Lease, local: SocketAddr) -> io::Result<(SocketAddr, SlotKey)> {
    let (local, latch, socket) = lease.reserve(Protocol::Udp, local)?;
    Ok((local, insert(lane, socket.ok_or_else(fault)?.into(), local, Some(latch))))
}

/// Adds a port whose kernel half is `socket`.
pub(super) fn insert(lane: &mut Lane, socket: UdpSocket, local: SocketAddr, latch: Option<u32>) -> SlotKey {
    let binding = Binding { socket, drops: 0, reads: 0, hop_limit: None, asked: Default::default() };
    let entry = Some(lane.wire.ledger.enter(Some(Protocol::Udp), Some(local), None));
    let record = Record { entry, ..Record::new(Origin::Bound(Box::new(binding))) };
    let udp = Udp::on_port(&record, local, latch, &Options { receive_buffer: QUEUE_BYTES, ..Options::default() });
    lane.insert(record, Kind::Udp(Box::new(udp)), lane.now)
}

pub(super) fn unbind(lane: &mut Lane, lease: &mut Lease, local: SocketAddr, key: SlotKey) {
    let mut slot = lane.remove(key);
    forget_peers(&mut slot, lease, local);
    record::retire(&mut slot, &mut lane.wire.ledger);
    let udp = slot.kind.udp();
    let member = udp.latch.filter(|_| udp.is_member());
    drop(slot);
    lease.tell(&member.map_or(Request::Release(Protocol::Udp, local), |latch| Request::Unsubscribe(lease.lane, latch)));
}

/// Sends `len` bytes from `local`, whose slot is at `key`.
#[inline]
pub(super) fn send(
    lane: &mut Lane,
    lease: &mut Lease,
    (local, key): (SocketAddr, SlotKey),
    len: usize,
    to: SocketAddr,
    fill: impl FnOnce(&mut [u8]) -> Sum,
) -> io::Result<()> {
    loop {
        let slot = &mut lane.slots[key];
        let udp = slot.kind.udp();
        if let Some((_, headers)) = udp.headers(&slot.socket, &lane.watch, to, len, lane.now) {
            let is_sent = headers.send_in_place(len, fill, &mut lane.wire);
            lane.wire.kick();
            if is_sent {
                udp.count_out(1, len);
            }
            lane.touch(key);
            return if is_sent { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) };
        }
        if udp.take_outdated(to) {
            doubt_peer(slot, to);
        }
        if to.ip().is_multicast() && slot.socket.binding().hop_limit.is_none() {
            prepare_for_groups(slot.socket.binding(), lease.lane.interface, GROUP_HOP_LIMIT)?;
        }
        if find_peer(slot, lease, local, to) {
            continue;
        }
        if len > MAX_DATAGRAM {
            return Err(rustix::io::Errno::MSGSIZE.into());
        }
        let mut bytes = vec![0; len];
        fill(&mut bytes);
        // Only a peer with a path could see it overtaken. One for any other may wait in the kernel for seconds.
        let udp = slot.kind.udp();
        udp.kernel_has_sent |= udp.peers.contains_key(&to);
        return slot.socket.binding().socket.send_to(&bytes, to).map(drop);
    }
}

/// Asks for the path to a peer that has none, unless that was done lately. Returns whether it has one now.
#[cold]
fn find_peer(slot: &mut Slot, lease: &mut Lease, local: SocketAddr, to: SocketAddr) -> bool {
    let asked = &slot.socket.binding().asked;
    if slot.kind.udp().peers.contains_key(&to) || asked.get(&to).is_some_and(|again| now() < *again) {
        return false;
    }
    if asked.len() >= PEERS {
        forget_peers(slot, lease, local);
    }
    let flow = Flow::new(Protocol::Udp, local, to);
    // The kernel has the right error for an address that makes no sense.
    let is_plain = flow.remote() == to && to.is_ipv4() == local.is_ipv4() && to.port() != 0;
    let again = match is_plain.then(|| lease.path(flow)) {
        Some(Ok((path, guard))) => {
            let hop_limit = slot.socket.binding().hop_limit.filter(|_| to.ip().is_multicast());
            let options =
                Options { hop_limit: hop_limit.unwrap_or(Options::default().hop_limit), ..Options::default() };
            let (headers, last_used) = (Some(Datagrams::new(flow, &path, &options)), now());
            let peer = Peer { flow, path, headers, inbound: true, is_unconfirmed: false, hop_limit, guard, last_used };
            slot.kind.udp().peers.insert(to, peer);
            Time(0)
        }
        Some(Err(error)) if matches!(reason_of(&error), Some(Reason::NoNeighbour | Reason::Attaching)) => {
            now() + RESOLVING
        }
        _ => now() + UNREACHABLE,
    };
    slot.socket.binding().asked.insert(to, again);
    again == Time(0)
}

/// Has the next datagram to `peer` ask for its path.
pub(super) fn doubt_peer(slot: &mut Slot, peer: SocketAddr) {
    slot.kind.udp().peers.swap_remove(&peer);
    slot.socket.binding().asked.entry(peer).and_modify(|again| *again = Time(0));
}

pub(super) fn forget_peers(slot: &mut Slot, lease: &mut Lease, local: SocketAddr) {
    slot.kind.udp().peers.clear();
    let flows = slot.socket.binding().asked.drain().map(|(peer, _)| Flow::new(Protocol::Udp, local, peer));
    lease.tell(&Request::Unroute(flows.collect()));
}

/// Copies the next datagram that could not be lent from its frame. Gives its length and its sender.
pub(super) fn read(lane: &mut Lane, key: SlotKey, buffer: &mut [u8]) -> Option<(usize, SocketAddr)> {
    if lane.slots[key].kind.udp().take_straggler() {
        lane.ask_kernel(key, lane.now, false);
    }
    let udp = lane.slots[key].kind.udp();
    if udp.is_kernels_turn(&lane.watch) {
        // Behind a closed latch the rings hold older datagrams, so a poll must come first.
        if udp.is_latched(&lane.watch) && lane.watch.has_backlog() {
            lane.touch(key);
            return None;
        }
        if let Some(datagram) = read_kernel(lane, key, buffer) {
            return Some(datagram);
        }
    }
    let (len, flow, _) = lane.slots[key].kind.udp().queue.read(&mut [IoSliceMut::new(buffer)], false)?;
    Some((len, flow.remote()))
}

fn read_kernel(lane: &mut Lane, key: SlotKey, buffer: &mut [u8]) -> Option<(usize, SocketAddr)> {
    let Slot { socket, kind, .. } = &mut lane.slots[key];
    let datagram = socket.binding().socket.recv_from(buffer).ok();
    datagram.inspect(|(_, from)| kind.udp().account(*from, None, 1, &lane.watch));
    if !(datagram.is_some() && kind.udp().is_assured_of_more(socket, &lane.watch)) {
        lane.ask_kernel(key, lane.now, false);
    }
    let Slot { socket, kind, .. } = &mut lane.slots[key];
    // A reader that stays behind never finds the socket empty.
    socket.binding().reads = socket.binding().reads.wrapping_add(1);
    if socket.binding().reads == 0 || !kind.udp().kernel_readable {
        let drops = kind.udp().kernel_losses(socket, &lane.watch);
        kind.udp().counters.drops +=
            u64::from(drops.wrapping_sub(std::mem::replace(&mut socket.binding().drops, drops)));
        lane.touch(key);
    }
    datagram
}

/// Has what the kernel sends to groups for a port leave as the lane's does.
pub(super) fn prepare_for_groups(binding: &mut Binding, interface: u32, hop_limit: u8) -> io::Result<()> {
    multicast::send_by(binding.socket.as_fd(), binding.socket.local_addr()?.is_ipv6(), interface, hop_limit)?;
    binding.hop_limit = Some(hop_limit);
    Ok(())
}
