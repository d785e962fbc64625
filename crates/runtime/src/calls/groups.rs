//! A UDP socket's multicast options, and learning which group a datagram from the kernel was sent to.
//!
//! Only packet information tells that. The option is turned on for one call at a time, while no call of the program's
//! can be in the kernel, so the program never gets a control message that it did not ask for.

use std::io::IoSliceMut;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use rustix::io::Errno;
use sidelane_control::Refusal;
use sidelane_flow::{Protocol, Reason};
use sidelane_lane::{Direction, ready};

use super::transfer::{Begun, Clock, Transfer, transfer};
use crate::entry::Stop;
use crate::lane::{Engine, SlotKey};
use crate::os::sys;
use crate::state::candidates::Party;
use crate::state::place::Place;
use crate::state::record::Wreck;
use crate::state::socket::Socket;
use crate::switch::{lending, moves, udp};
use crate::visit::Visit;
use crate::{background, runtime};
use sidelane_linux::received::{self, Received};

/// What an option changes.
pub(super) enum Change {
    /// What the socket gets of this group.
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
            (IPPROTO_IP, IP_MULTICAST_IF | IP_MULTICAST_TTL | IP_MULTICAST_LOOP) => Self::Sending,
            (IPPROTO_IPV6, IPV6_MULTICAST_IF | IPV6_MULTICAST_HOPS | IPV6_MULTICAST_LOOP) => Self::Sending,
            _ => return None,
        })
    }

    fn affects(&self, party: &Party) -> bool {
        match self {
            Self::Membership(group) => group.is_some() && party.group == *group,
            Self::Sending => party.remote.ip().is_multicast(),
        }
    }
}

/// `setsockopt`, for an option that makes this `change`.
pub(super) fn set_group_option(
    socket: &Socket,
    change: &Change,
    level: i32,
    name: i32,
    value: &[u8],
) -> Result<(), Errno> {
    let set = || {
        sys::set_option(socket.fd(), level, name, value)?;
        if (level, name) == (IPPROTO_IP, libc::IP_MULTICAST_IF) {
            // Of its three forms only `ip_mreqn` has an index.
            let index = value.get(8..).and_then(<[u8]>::first_chunk);
            socket.record.lock().group_interface = Some(index.map_or(0, |index| u32::from_ne_bytes(*index)));
        }
        Ok(())
    };
    revise(socket, |party| change.affects(party), set).inspect(|()| {
        if matches!(change, Change::Membership(_)) {
            socket.note_membership();
        }
    })
}

/// Learns what can be learnt of a socket whose options were set unseen.
pub(super) fn adopt_groups(socket: &Socket) {
    socket.record.lock().group_interface = None;
    if socket.protocol() == Protocol::Udp && sidelane_linux::socket::may_be_member(sys::borrow(socket.fd())) {
        socket.note_membership();
    }
}

/// Waits as a receive with these flags would, and promotes the flow of the next datagram, which stays unread.
#[cold]
pub(super) fn glance(socket: &Arc<Socket>, flags: i32) -> Result<(), Stop> {
    if sys::events(socket.fd()) == 0 {
        let may_wait = || socket.habits.patience(Direction::Receive, flags) != Some(Duration::ZERO);
        if !may_wait() {
            return Ok(());
        }
        runtime::current().prepare();
        socket.read_habits();
        transfer(socket, &mut Readable, flags, Some(Begun::now(socket, Direction::Receive, flags)))?;
    }
    let peek = || {
        let (level, name) = packet_info_option(socket);
        // A receive would take a pending error, which is the program's.
        let is_plain = sys::events(socket.fd()) == ready::IN;
        let is_on = sys::int_option(socket.fd(), level, name).ok().filter(|_| is_plain)? != 0;
        receive_informed(socket, is_on, &mut [], libc::MSG_PEEK | libc::MSG_TRUNC).ok()
    };
    match exclusively(socket, peek) {
        None => {}
        Some(Ok(received)) => {
            socket.glances.store(socket.glances.load(Relaxed).saturating_sub(1), Relaxed);
            received.inspect(|received| Visit::aside(socket).finish_with(received));
        }
        Some(Err(refusal)) => {
            socket.glances.store(0, Relaxed);
            socket.record.lock().note(refusal.reason);
        }
    }
    Ok(())
}

/// Takes a datagram from the kernel's half of a socket whose lane is held. It comes with its destination
/// if the caller `asks`, and always for a member.
pub(super) fn receive_aside(
    socket: &Socket,
    parts: &mut [IoSliceMut<'_>],
    flags: i32,
    asks: bool,
) -> Result<Received, Errno> {
    let wanted = socket.habits.packet_info();
    receive_informed(
        socket,
        !(asks || socket.has_joined()) || if socket.is_ipv6() { wanted.ipv6 } else { wanted.ipv4 },
        parts,
        flags,
    )
}

fn receive_informed(socket: &Socket, is_on: bool, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
    let (level, name) = packet_info_option(socket);
    let switch = |on: i32| sys::set_option(socket.fd(), level, name, &on.to_ne_bytes());
    let is_lent = !is_on && switch(1).is_ok();
    let outcome = received::receive(socket.fd(), parts, flags);
    if is_lent {
        // It fails only if the descriptor has gone.
        let _ = switch(0);
    }
    outcome
}

/// That of IPv6 covers a dual-stack socket's IPv4 datagrams too.
fn packet_info_option(socket: &Socket) -> (i32, i32) {
    if socket.is_ipv6() { (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO) } else { (IPPROTO_IP, libc::IP_PKTINFO) }
}

/// Makes a `change` after which the kernel may treat some of the socket's flows differently. They go back to the kernel
/// first, and must be carried by it again before they are steered. The socket's other flows stay in their lane.
fn revise<R>(socket: &Socket, is_affected: impl Fn(&Party) -> bool, change: impl FnOnce() -> R) -> R {
    let mut link = runtime::current().link.lock();
    lending::recall(&mut link, [socket]);
    if let Place::Lane(lane, key) = socket.place.get()
        && let Some(mut engine) = link.lanes.all[lane].lock()
    {
        let flows: Vec<_> = engine.slots[key].kind.udp().flows().filter(|flow| is_affected(&Party::of(flow))).collect();
        if !flows.is_empty() {
            udp::unsteer(&mut link, engine, key, flows, Reason::UnusualCall);
        }
    }
    if let Some(candidates) = &mut socket.record.lock().candidates {
        candidates.forget(is_affected);
    }
    change()
}

/// Calls `look` on a socket in the kernel, while no other thread or process can make a call on it. Gives `None`
/// rather than wait for another flow's switch.
fn exclusively<R>(socket: &Arc<Socket>, look: impl FnOnce() -> R) -> Option<Result<R, Refusal>> {
    let runtime = runtime::current();
    runtime.prepare();
    let mut link = runtime.link.mutex.try_lock()?;
    let outcome = link.admit().and_then(|()| moves::with_claim(&mut link, socket, |_| Ok(look())));
    // It is the background thread that hears when a forked socket is ours alone.
    let needs_tending = outcome.is_err() && link.needs_tending();
    drop(link);
    if needs_tending {
        background::start(runtime);
    }
    Some(outcome)
}

/// Waits until the kernel has something for a receive, or the socket has moved.
struct Readable;

impl Transfer for Readable {
    const DIRECTION: Direction = Direction::Receive;

    fn in_lane(&mut self, _: &Socket, _: &mut Engine, _: SlotKey, _: &mut Clock) -> Result<bool, Errno> {
        Ok(true)
    }

    fn in_kernel(&mut self, socket: &Socket, _: &mut Visit) -> Result<Option<bool>, Errno> {
        Ok(Some(sys::events(socket.fd()) != 0))
    }

    fn in_wreck(&mut self, _: &mut Wreck) -> Result<(), Errno> {
        unreachable!("only a connection is wrecked")
    }

    fn has_progress(&self) -> bool {
        false
    }
}
