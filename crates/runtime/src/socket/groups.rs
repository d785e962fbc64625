//! A UDP socket's multicast options, and learning which group a datagram from the kernel was sent to.
//!
//! Only packet information tells that. The option is turned on for one call at a time, while no call of the program's
//! can be in the kernel, so the program never gets a control message that it did not ask for.

use std::io::IoSliceMut;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6};
use rustix::io::Errno;
use sidelane_flow::{Profile, Protocol};

use super::transfer::{Begun, Clock, Transfer};
use super::{Direction, Party, Received, Record, Socket, Visit, Wreck};
use crate::lane::{Engine, SlotKey};
use crate::os::clock::now;
use crate::os::sys;
use crate::{Stop, process, switch};

/// While a member is in the kernel, this many datagrams in a row are looked at, and then none for a while. In a row,
/// so that groups which take turns are all seen.
const GLANCES: u32 = 32;
const REST: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Groups {
    /// Whether the socket has ever joined a group.
    joined: AtomicBool,
    /// How many more datagrams are looked at before the program's own call reads them.
    glances: AtomicU32,
}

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

impl Socket {
    /// `setsockopt`, for an option that makes this `change`.
    pub(super) fn set_group_option(&self, change: &Change, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
        let set = || {
            sys::set_option(self.fd(), level, name, value)?;
            if (level, name) == (IPPROTO_IP, libc::IP_MULTICAST_IF) {
                // Of its three forms only `ip_mreqn` has an index.
                let index = value.get(8..).and_then(<[u8]>::first_chunk);
                self.record.lock().group_interface = Some(index.map_or(0, |index| u32::from_ne_bytes(*index)));
            }
            Ok(())
        };
        switch::groups::revise(self, |party| change.affects(party), set).inspect(|()| {
            if matches!(change, Change::Membership(_)) {
                self.note_membership();
            }
        })
    }

    /// Learns what can be learnt of a socket whose options were set unseen.
    pub(super) fn adopt_groups(&self) {
        self.record.lock().group_interface = None;
        if self.protocol == Protocol::Udp && sidelane_linux::socket::may_be_member(sys::borrow(self.fd())) {
            self.note_membership();
        }
    }

    fn note_membership(&self) {
        self.groups.joined.store(true, Relaxed);
        if process::settings().profile == Profile::Latency {
            self.groups.glances.store(GLANCES, Relaxed);
        }
    }

    #[inline]
    pub(super) fn has_joined(&self) -> bool {
        self.groups.joined.load(Relaxed)
    }

    /// Whether the next receive must begin with [`Socket::receive`], even though the socket is in the kernel.
    #[inline]
    pub fn wants_next_datagram(&self) -> bool {
        self.groups.glances.load(Relaxed) > 0
    }

    /// Counts a datagram whose destination is not known. Once the socket has earned a lane, the next are looked at.
    pub(super) fn count_unidentified(&self, record: &mut Record, bytes: usize) {
        if record.count_for_socket(bytes) && !self.wants_next_datagram() {
            let now = now();
            if now >= record.next_glances && record.may_try() {
                record.next_glances = now + REST;
                self.groups.glances.store(GLANCES, Relaxed);
            }
        }
    }

    /// Waits as a receive with these flags would, and promotes the flow of the next datagram, which stays unread.
    #[cold]
    pub(super) fn glance(self: &Arc<Self>, flags: i32) -> Result<(), Stop> {
        if sys::events(self.fd()) == 0 {
            let may_wait = || self.habits.patience(Direction::Receive, flags) != Some(Duration::ZERO);
            if !may_wait() {
                return Ok(());
            }
            process::prepare_for_promotion();
            self.read_habits();
            self.transfer(&mut Readable, flags, Some(Begun::now(self, Direction::Receive, flags)))?;
        }
        let peek = || {
            let (level, name) = self.packet_info_option();
            // A receive would take a pending error, which is the program's.
            let is_plain = sys::events(self.fd()) == super::ready::IN;
            let is_on = sys::int_option(self.fd(), level, name).ok().filter(|_| is_plain)? != 0;
            self.receive_informed(is_on, &mut [], libc::MSG_PEEK | libc::MSG_TRUNC).ok()
        };
        match switch::groups::exclusively(self, peek) {
            None => {}
            Some(Ok(received)) => {
                self.groups.glances.store(self.groups.glances.load(Relaxed).saturating_sub(1), Relaxed);
                received.inspect(|received| Visit::aside(self).finish_with(received));
            }
            Some(Err(refusal)) => {
                self.groups.glances.store(0, Relaxed);
                self.record.lock().note(refusal.reason);
            }
        }
        Ok(())
    }

    /// Takes a datagram from the kernel's half of a socket whose lane is held. It comes with its destination
    /// if the caller `asks`, and always for a member.
    pub(super) fn receive_aside(
        &self,
        parts: &mut [IoSliceMut<'_>],
        flags: i32,
        asks: bool,
    ) -> Result<Received, Errno> {
        let wanted = self.packet_info();
        self.receive_informed(
            !(asks || self.has_joined()) || if self.ipv6 { wanted.ipv6 } else { wanted.ipv4 },
            parts,
            flags,
        )
    }

    fn receive_informed(&self, is_on: bool, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
        let (level, name) = self.packet_info_option();
        let switch = |on: i32| sys::set_option(self.fd(), level, name, &on.to_ne_bytes());
        let is_lent = !is_on && switch(1).is_ok();
        let outcome = sys::receive(self.fd(), parts, flags);
        if is_lent {
            // It fails only if the descriptor has gone.
            let _ = switch(0);
        }
        outcome
    }

    /// That of IPv6 covers a dual-stack socket's IPv4 datagrams too.
    fn packet_info_option(&self) -> (i32, i32) {
        if self.ipv6 { (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO) } else { (IPPROTO_IP, libc::IP_PKTINFO) }
    }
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
