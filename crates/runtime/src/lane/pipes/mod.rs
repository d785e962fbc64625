//! The pipes of a lane, which then has no rings.

mod datagrams;
mod end;
mod stream;

use std::sync::Arc;

use sidelane_lane::SlotKey;

pub(crate) use self::datagrams::{PeerPipe, PipedUdp};
pub(crate) use self::end::{End, OwnLatch, PipeBell};
pub(crate) use self::stream::Piped;
use super::side::Side;

/// What a thread that spins on a lane looks at.
pub(crate) type Ends = Arc<[Arc<End>]>;

#[derive(Default)]
pub(crate) struct Pipes {
    /// By slot.
    streams: Vec<Option<Box<Piped>>>,
    datagrams: Vec<Option<Box<PipedUdp>>>,
    ends: Ends,
    /// The slot of each of those.
    keys: Vec<SlotKey>,
    /// Their bells, and the connections' sockets.
    pub(crate) bells: Option<Side>,
}

impl Pipes {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn ends(&self) -> &Ends {
        &self.ends
    }

    /// That of a connection.
    #[inline(always)]
    pub(crate) fn get(&mut self, key: SlotKey) -> Option<&mut Piped> {
        self.streams.get_mut(key)?.as_deref_mut()
    }

    /// Those of a UDP socket.
    #[inline(always)]
    pub(crate) fn of_udp(&mut self, key: SlotKey) -> Option<&mut PipedUdp> {
        self.datagrams.get_mut(key)?.as_deref_mut()
    }

    /// The slot of the one at this `index`, which is below the length.
    #[inline(always)]
    pub(super) fn key(&self, index: usize) -> SlotKey {
        self.keys[index]
    }

    /// Those of all connections.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Piped> {
        self.streams.iter_mut().flatten().map(Box::as_mut)
    }

    /// Changes what a slot has.
    pub(super) fn edit<R>(
        &mut self,
        key: SlotKey,
        edit: impl FnOnce(&mut Option<Box<Piped>>, &mut Option<Box<PipedUdp>>) -> R,
    ) -> R {
        let slots = self.streams.len().max(key + 1);
        self.streams.resize_with(slots, || None);
        self.datagrams.resize_with(slots, || None);
        let outcome = edit(&mut self.streams[key], &mut self.datagrams[key]);
        let ends_of = |key: SlotKey| {
            let peers = self.datagrams[key].iter().flat_map(|udp| udp.peers.values().map(|pipe| &pipe.end));
            self.streams[key].iter().map(|piped| &piped.end).chain(peers).map(move |end| (key, end.clone()))
        };
        let (keys, ends): (_, Vec<_>) = (0..slots).flat_map(ends_of).unzip();
        (self.keys, self.ends) = (keys, ends.into());
        outcome
    }
}
