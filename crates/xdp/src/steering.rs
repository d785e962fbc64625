//! The steering maps: which flows go to which lanes, and which are muted.

use std::net::IpAddr;

use aya::Pod;
use aya::maps::{HashMap, Map, MapData, MapError};
use rustix::io::Errno;
use sidelane_flow::Flow;

use crate::error::{Doing, Error};

/// `struct key4` or `struct key6`, for addresses of `N` bytes.
#[derive(Clone, Copy)]
#[repr(C)]
struct Key<const N: usize> {
    remote: [u8; N],
    local: [u8; N],
    remote_port: [u8; 2],
    local_port: [u8; 2],
    protocol: u32,
}

/// What the kernel sends on the flow is dropped.
pub(crate) const MUTED: u8 = 1;
/// The kernel gets none of the flow's packets, however unusual.
pub(crate) const RAW: u8 = 2;
/// The time of arrival is written over each frame's destination address.
pub(crate) const STAMPED: u8 = 4;
/// The flow's datagrams go to the kernel, and its latch counts them.
pub(crate) const DIVERTED: u8 = 8;

/// `struct route`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Route {
    pub latch: u32,
    pub lane: u8,
    pub flags: u8,
    /// Frames to any other address are left to the kernel.
    pub mac: [u8; 6],
}

// SAFETY: with addresses of 4 or 16 bytes it has no padding, and any bits are valid.
unsafe impl<const N: usize> Pod for Key<N> {}
// SAFETY: it has no padding, and any bits are valid.
unsafe impl Pod for Route {}

type Table<const N: usize> = HashMap<MapData, Key<N>, Route>;

/// IPv4 has a map of its own, because a short key is hashed faster.
pub(crate) struct Steering {
    v4: Table<4>,
    v6: Table<16>,
}

impl Steering {
    pub fn new(v4: Map, v6: Map) -> Result<Self, Error> {
        const ACTION: &str = "use the steering map";
        Ok(Self { v4: v4.try_into().doing(ACTION)?, v6: v6.try_into().doing(ACTION)? })
    }

    /// Replaces the flow's route, or the lack of one, with what `change` makes of it.
    pub fn edit(&mut self, flow: &Flow, change: impl FnOnce(Option<Route>) -> Option<Route>) -> Result<(), Error> {
        let mapped = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let outcome = match (flow.remote().ip(), flow.local().ip()) {
            (IpAddr::V4(remote), IpAddr::V4(local)) => {
                edit(&mut self.v4, flow, remote.octets(), local.octets(), change)
            }
            (remote, local) => edit(&mut self.v6, flow, mapped(remote), mapped(local), change),
        };
        let outcome = outcome.doing("edit the steering map");
        outcome.map_err(|error| if error.errno() == Some(Errno::TOOBIG) { Error::MapFull } else { error })
    }
}

fn edit<const N: usize>(
    table: &mut Table<N>,
    flow: &Flow,
    remote: [u8; N],
    local: [u8; N],
    change: impl FnOnce(Option<Route>) -> Option<Route>,
) -> Result<(), MapError> {
    let (remote_port, local_port) = (flow.remote().port().to_be_bytes(), flow.local().port().to_be_bytes());
    let key = Key { remote, local, remote_port, local_port, protocol: flow.protocol() as u32 };
    let old = table.get(&key, 0).ok();
    match change(old) {
        Some(route) => table.insert(key, route, 0),
        None if old.is_some() => table.remove(&key),
        None => Ok(()),
    }
}
