//! The address that `IP_PKTINFO` gives with a group's datagram, for a reply to its source.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};

use hashbrown::HashMap;
use sidelane_linux::socket::reply_address;

/// The most sources that are remembered. One more makes it start over.
const SOURCES: usize = 4096;

/// The kernel's answers by source and interface, and the host's count of changes for which they hold.
#[derive(Default)]
pub(crate) struct Replies(RefCell<(BySource, u32)>);

type BySource = HashMap<(IpAddr, u32), IpAddr>;

impl Replies {
    #[inline(never)]
    pub(crate) fn to(&self, source: IpAddr, interface: u32, changes: u32) -> IpAddr {
        let (known, as_of) = &mut *self.0.borrow_mut();
        if std::mem::replace(as_of, changes) != changes || known.len() >= SOURCES {
            known.clear();
        }
        let ask = || reply_address(source, interface).unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        *known.entry((source, interface)).or_insert_with(ask)
    }
}
