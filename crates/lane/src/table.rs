//! A lane's sockets: which one a flow goes to, and which have work to do, now or later.

use std::net::SocketAddr;
use std::ops::{Deref, Index, IndexMut};

use hashbrown::HashMap;
use sidelane_flow::{Flow, Protocol, Time};
use slab::Slab;

use crate::slot::{Kind, Slot};
pub use crate::timers::SlotKey;
use crate::timers::Timers;

/// Names a slot for good: once that has gone, it names no other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle {
    key: SlotKey,
    serial: u64,
}

impl Handle {
    /// The key that the slot has, or had.
    #[inline]
    pub fn key(self) -> SlotKey {
        self.key
    }
}

/// The slots of a lane, by key. Only adding one allocates.
pub struct Table<S> {
    slots: Slab<Slot<S>>,
    flows: HashMap<Flow, SlotKey>,
    /// The UDP sockets that get all datagrams to their address.
    ports: HashMap<SocketAddr, SlotKey>,
    /// The members of groups, by latch.
    pub(crate) members: HashMap<u32, SlotKey>,
    /// The flow of the last frame, for as long as it goes to that slot.
    pub(crate) last_flow: Option<(Flow, SlotKey)>,
    /// Slots with work put off.
    dirty: Vec<SlotKey>,
    pub(crate) timers: Timers,
    serial: u64,
}

impl<S> Table<S> {
    pub(crate) fn new() -> Self {
        let (slots, flows, ports, members, dirty, timers) = Default::default();
        Self { slots, flows, ports, members, last_flow: None, dirty, timers, serial: 0 }
    }

    pub(crate) fn insert(&mut self, socket: S, kind: Kind, now: Time) -> SlotKey {
        if let Kind::Udp(udp) = &kind {
            self.ports.extend(udp.port().map(|local| (local, self.slots.vacant_key())));
        }
        self.serial += 1;
        let key = self.slots.insert(Slot::new(socket, kind, self.serial, now));
        self.timers.reserve(self.slots.capacity());
        self.dirty.reserve(self.slots.capacity());
        self.touch(key);
        key
    }

    pub(crate) fn remove(&mut self, key: SlotKey) -> Slot<S> {
        let slot = self.slots.remove(key);
        match &slot.kind {
            Kind::Udp(udp) => match udp.port() {
                Some(local) => _ = self.ports.remove(&local),
                None => udp.flows().for_each(|flow| self.unroute(&flow)),
            },
            kind => kind.flow().iter().for_each(|flow| self.unroute(flow)),
        }
        if matches!(&slot.kind, Kind::Udp(udp) if udp.is_member()) {
            self.members.retain(|_, member| *member != key);
        }
        self.last_flow = None;
        if slot.is_dirty {
            self.dirty.retain(|other| *other != key);
        }
        self.timers.clear(key);
        slot
    }

    pub(crate) fn route(&mut self, flow: Flow, key: SlotKey) {
        self.flows.insert(flow, key);
        self.last_flow = None;
    }

    pub(crate) fn unroute(&mut self, flow: &Flow) {
        self.flows.remove(flow);
        self.last_flow = None;
    }

    pub(crate) fn is_routed(&self, flow: &Flow) -> bool {
        self.flows.contains_key(flow)
    }

    /// The slot that a flow's frames go to.
    pub(crate) fn find(&self, flow: &Flow) -> Option<SlotKey> {
        let port = || self.find_port(flow.local()).filter(|_| flow.protocol() == Protocol::Udp);
        self.flows.get(flow).copied().or_else(port)
    }

    /// As [`Self::find`], for a flow whose next frame is then expected.
    #[inline]
    pub(crate) fn follow(&mut self, flow: &Flow) -> Option<SlotKey> {
        match self.last_flow {
            Some((last, key)) if last == *flow => Some(key),
            _ => self.find(flow).inspect(|key| self.last_flow = Some((*flow, *key))),
        }
    }

    /// The UDP socket that gets all datagrams to `local`.
    fn find_port(&self, local: SocketAddr) -> Option<SlotKey> {
        self.ports.get(&local).copied()
    }

    /// The member of groups that has this latch.
    #[inline]
    pub fn member(&self, latch: u32) -> Option<SlotKey> {
        self.members.get(&latch).copied()
    }

    /// The slot at `key`, if there is one.
    #[inline]
    pub fn get_mut(&mut self, key: SlotKey) -> Option<&mut Slot<S>> {
        self.slots.get_mut(key)
    }

    /// The lasting name of the slot at `key`.
    #[inline]
    pub fn handle(&self, key: SlotKey) -> Handle {
        Handle { key, serial: self.slots[key].serial }
    }

    /// The key of a slot that is still there.
    #[inline]
    pub fn resolve(&self, Handle { key, serial }: Handle) -> Option<SlotKey> {
        self.slots.get(key).filter(|slot| slot.serial == serial).map(|_| key)
    }

    /// The keys of the slots that are `is_sought`, for a caller that changes the table as it goes through them.
    pub fn select(&self, is_sought: impl Fn(&Slot<S>) -> bool) -> Vec<SlotKey> {
        self.slots.iter().filter(|(_, slot)| is_sought(slot)).map(|(key, _)| key).collect()
    }

    #[inline(always)]
    pub(crate) fn touch(&mut self, key: SlotKey) {
        if !std::mem::replace(&mut self.slots[key].is_dirty, true) {
            self.dirty.push(key);
        }
    }

    #[inline]
    pub(crate) fn touch_due(&mut self, now: Time) {
        while let Some(key) = self.timers.pop_due(now) {
            self.touch(key);
        }
    }

    #[inline]
    pub(crate) fn pop_dirty(&mut self) -> Option<SlotKey> {
        self.dirty.pop().inspect(|key| self.slots[*key].is_dirty = false)
    }
}

impl<S> Deref for Table<S> {
    type Target = Slab<Slot<S>>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.slots
    }
}

impl<S> Index<SlotKey> for Table<S> {
    type Output = Slot<S>;

    #[inline(always)]
    fn index(&self, key: SlotKey) -> &Slot<S> {
        &self.slots[key]
    }
}

impl<S> IndexMut<SlotKey> for Table<S> {
    #[inline(always)]
    fn index_mut(&mut self, key: SlotKey) -> &mut Slot<S> {
        &mut self.slots[key]
    }
}
