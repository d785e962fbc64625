//! The steering maps: which flows go to which lanes, and which are muted.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{Array, HashMap, IterableMap, Map, MapData, MapError};
use aya::{Ebpf, Pod};
use rustix::io::Errno;
use sidelane_flow::{Flow, mapped};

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
pub(crate) const MUTED: u16 = 1;
/// The kernel gets none of the flow's packets, however unusual.
pub(crate) const RAW: u16 = 2;
/// The time of arrival is written over each frame's destination address.
pub(crate) const STAMPED: u16 = 4;
/// Each frame has a note with the NIC's time. A stamped one has that time there too.
pub(crate) const NOTED: u16 = 8;
/// The lane gets a datagram only if the kernel would give it to the owner of the latch.
pub(crate) const CONTESTED: u16 = 16;

/// `struct route`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Route {
    pub latch: u16,
    pub lane: u16,
    pub flags: u16,
    /// Under XDP, frames to any other address are left to the kernel.
    pub mac: [u8; 6],
}

// SAFETY: with addresses of 4 or 16 bytes it has no padding, and any bits are valid.
unsafe impl<const N: usize> Pod for Key<N> {}
// SAFETY: it has no padding, and any bits are valid.
unsafe impl Pod for Route {}

type Table<const N: usize> = HashMap<MapData, Key<N>, Route>;

struct Tables {
    /// IPv4 has a map of its own, because a short key is hashed faster.
    v4: Table<4>,
    v6: Table<16>,
    /// Its one value counts the edits, each of which ends what the programs remember of the maps.
    editions: Array<MapData, u64>,
    edition: u64,
}

pub(crate) struct Steering(RefCell<Tables>);

impl Steering {
    pub fn of(object: &mut Ebpf) -> Result<Self, Error> {
        let mut take = |name| object.take_map(name).expect("the programs define the map");
        Self::new(take("flows4"), take("flows6"), take("editions"))
    }

    pub fn new(v4: Map, v6: Map, editions: Map) -> Result<Self, Error> {
        const ACTION: &str = "use the steering map";
        let (v4, v6) = (v4.try_into().doing(ACTION)?, v6.try_into().doing(ACTION)?);
        let editions: Array<_, u64> = editions.try_into().doing(ACTION)?;
        let edition = editions.get(&0, 0).doing(ACTION)?;
        Ok(Self(RefCell::new(Tables { v4, v6, editions, edition })))
    }

    /// Copies of the maps' descriptors, in the order of [`Steering::new`].
    pub fn fds(&self) -> io::Result<Vec<OwnedFd>> {
        let Tables { v4, v6, editions, .. } = &*self.0.borrow();
        [v4.map(), v6.map(), editions.map()].iter().map(|map| map.fd().as_fd().try_clone_to_owned()).collect()
    }

    /// Replaces the flow's route, or the lack of one, with what `change` makes of it.
    pub fn edit(&self, flow: &Flow, change: impl FnOnce(Option<Route>) -> Option<Route>) -> Result<(), Error> {
        let Tables { v4, v6, editions, edition } = &mut *self.0.borrow_mut();
        let outcome = match (flow.remote().ip(), flow.local().ip()) {
            (IpAddr::V4(remote), IpAddr::V4(local)) => edit(v4, flow, remote.octets(), local.octets(), change),
            (remote, local) => edit(v6, flow, mapped(remote).octets(), mapped(local).octets(), change),
        };
        *edition += 1;
        let outcome = outcome.and(editions.set(0, *edition, 0)).doing("edit the steering map");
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
