//! A UDP socket's multicast options, and learning where a datagram from the kernel was sent to.
//!
//! Only packet information tells that. The option is turned on for one call at a time, while no call of the program's
//! can be in the kernel, so the program never gets a control message that it did not ask for.

use std::io::IoSliceMut;
use std::net::IpAddr;
use std::sync::Arc;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use rustix::io::Errno;
use sidelane_flow::{Protocol, Reason};
use sidelane_linux::received::{self, Received};

use crate::os::sys;
use crate::promotion::established;
use crate::runtime;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::switch::link::Link;
use crate::switch::{groups, lending, udp};

/// What an option changes.
pub(super) enum Change {
    /// What the socket gets of this group, or else of those that only others have joined.
    Membership(Option<IpAddr>),
    /// How it sends to groups.
    Sending,
}

impl Change {
    pub(super) fn by(level: i32, name: i32, value: &[u8]) -> Option<Self> {
        use libc::*;
        // `group_req` and its kin have a socket address after the interface. The older structs begin with the group.
        const ADDRESS: usize = align_of::<sockaddr_storage>();
        let ipv4 = |at: usize| Some(IpAddr::from(*value.get(at..)?.first_chunk::<4>()?));
        let ipv6 = |at: usize| Some(IpAddr::from(*value.get(at..)?.first_chunk::<16>()?));
        Some(match (level, name) {
            (IPPROTO_IP, IP_ADD_MEMBERSHIP..=IP_MSFILTER) => Self::Membership(ipv4(0)),
            (IPPROTO_IP, MCAST_JOIN_GROUP..=MCAST_MSFILTER) => Self::Membership(ipv4(ADDRESS + 4)),
            (IPPROTO_IPV6, IPV6_ADD_MEMBERSHIP | IPV6_DROP_MEMBERSHIP) => Self::Membership(ipv6(0)),
            (IPPROTO_IPV6, MCAST_JOIN_GROUP..=MCAST_MSFILTER) => Self::Membership(ipv6(ADDRESS + 8)),
            (IPPROTO_IP, IP_MULTICAST_ALL) | (IPPROTO_IPV6, IPV6_MULTICAST_ALL) => Self::Membership(None),
            (IPPROTO_IP, IP_MULTICAST_IF | IP_MULTICAST_TTL | IP_MULTICAST_LOOP) => Self::Sending,
            (IPPROTO_IPV6, IPV6_MULTICAST_IF | IPV6_MULTICAST_HOPS | IPV6_MULTICAST_LOOP) => Self::Sending,
            _ => return None,
        })
    }
}

/// `setsockopt`, for an option that makes this `change`.
pub(super) fn set_group_option(
    socket: &Arc<Socket>,
    change: &Change,
    level: i32,
    name: i32,
    value: &[u8],
) -> Result<(), Errno> {
    let mut link = runtime::current().link.lock();
    lending::recall(&mut link, [&**socket]);
    let &Change::Membership(group) = change else {
        stop_sending(&mut link, socket);
        sys::set_option(socket.fd(), level, name, value)?;
        if (level, name) == (IPPROTO_IP, libc::IP_MULTICAST_IF) {
            // Of its three forms only `ip_mreqn` has an index.
            let index = value.get(8..).and_then(<[u8]>::first_chunk);
            socket.record.lock().group_interface = Some(index.map_or(0, |index| u32::from_ne_bytes(*index)));
        }
        return Ok(());
    };
    sys::set_option(socket.fd(), level, name, value)?;
    group.inspect(|group| socket.note_membership(Some(*group)));
    // Until the agent knows, the kernel may be kept from what the socket now wants. So the call lasts that long.
    if groups::regroup(&mut link, socket, Some(group.into_iter().collect())) != Ok(true) {
        drop(link);
        established(socket);
    }
    Ok(())
}

/// Leaves the socket's flows to groups to the kernel, which must carry each again before it is promoted.
fn stop_sending(link: &mut Link, socket: &Socket) {
    if let Place::Lane(lane, key) = socket.place.get()
        && let Some(mut engine) = link.lanes.all[lane].lock()
    {
        let flows: Vec<_> =
            engine.slots[key].kind.udp().flows().filter(|flow| flow.remote().ip().is_multicast()).collect();
        if !flows.is_empty() {
            udp::unsteer(link, engine, key, flows, Reason::UnusualCall);
        }
    }
    if let Some(candidates) = &mut socket.record.lock().candidates {
        candidates.forget(|peer| peer.ip().is_multicast());
    }
}

/// Learns what can be learnt of a socket whose options were set unseen.
pub(super) fn adopt_groups(socket: &Socket) {
    socket.record.lock().group_interface = None;
    if socket.protocol() == Protocol::Udp && sidelane_linux::socket::may_be_member(sys::borrow(socket.fd())) {
        socket.note_membership(None);
    }
}

/// Takes a datagram from the kernel's half of a socket whose lane is held. It comes with its destination if the caller `asks`.
pub(super) fn receive_aside(
    socket: &Socket,
    parts: &mut [IoSliceMut<'_>],
    flags: i32,
    asks: bool,
) -> Result<Received, Errno> {
    // That of IPv6 covers a dual-stack socket's IPv4 datagrams too.
    let (level, name, is_on) = match socket.is_ipv6() {
        true => (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, socket.habits.packet_info().ipv6),
        false => (IPPROTO_IP, libc::IP_PKTINFO, socket.habits.packet_info().ipv4),
    };
    let switch = |on: i32| sys::set_option(socket.fd(), level, name, &on.to_ne_bytes());
    let is_lent = asks && !is_on && switch(1).is_ok();
    let outcome = received::receive(socket.fd(), parts, flags);
    if is_lent {
        // It fails only if the descriptor has gone.
        let _ = switch(0);
    }
    outcome
}
