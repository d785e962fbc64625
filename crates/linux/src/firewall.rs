//! Notices changes to the firewall.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::netlink::Netlink;
use crate::sockopt::Opt;

/// `NFT_MSG_NEWGEN`, which ends every transaction.
const NEW_GENERATION: u16 = 0xa0f;
/// `IPT_SO_GET_INFO`, and the same for IPv6.
const GET_INFO: u32 = 64;

/// `struct ipt_getinfo`: a table's name, the offsets of its chains, and its count of rules and size.
type Outline = [u8; 84];

/// The firewall of the opening thread's namespace.
pub struct Firewall {
    events: Option<Netlink>,
    legacy: Vec<Outline>,
}

impl Firewall {
    /// Starts to follow it.
    pub fn open() -> io::Result<Self> {
        let events = Netlink::open_optional(rustix::net::netlink::NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        Ok(Self { events, legacy: legacy_tables() })
    }

    /// Readable when [`Firewall::nftables_changed`] should be called.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    /// Whether the nftables rules have changed since the last call.
    pub fn nftables_changed(&mut self) -> bool {
        let mut changed = false;
        let lost =
            self.events.as_mut().is_some_and(|events| events.events(|kind, _| changed |= kind == NEW_GENERATION));
        changed || lost
    }

    /// Whether a legacy iptables table has changed its shape since the last call. These announce nothing, and a rule
    /// replaced by another of the same size goes unseen.
    pub fn legacy_changed(&mut self) -> bool {
        let before = std::mem::replace(&mut self.legacy, legacy_tables());
        before != self.legacy
    }
}

fn legacy_tables() -> Vec<Outline> {
    let families = [("ip", AddressFamily::INET, libc::IPPROTO_IP), ("ip6", AddressFamily::INET6, libc::IPPROTO_IPV6)];
    let mut outlines = Vec::new();
    for (prefix, family, level) in families {
        // Asking about a table creates it, so only those that are listed are asked about.
        let names = std::fs::read_to_string(format!("/proc/thread-self/net/{prefix}_tables_names")).unwrap_or_default();
        outlines.extend(names.lines().filter_map(|name| {
            let socket = rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
            let mut outline: Outline = [0; _];
            outline.get_mut(..name.len())?.copy_from_slice(name.as_bytes());
            Opt::new("IPT_SO_GET_INFO", level, GET_INFO).exchange(socket.as_fd(), &mut outline).ok()?;
            Some(outline)
        }));
    }
    outlines
}
