//! The pipes of a lane, which then has no rings.

use std::sync::Arc;

use sidelane_lane::SlotKey;

use super::piped::{End, Piped};

/// What a thread that spins on a lane looks at.
pub(crate) type Ends = Arc<[Arc<End>]>;

#[derive(Default)]
pub(crate) struct Pipes {
    /// By slot.
    all: Vec<Option<Box<Piped>>>,
    ends: Ends,
    /// The slot of each of those.
    keys: Vec<SlotKey>,
}

impl Pipes {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn ends(&self) -> Ends {
        self.ends.clone()
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, key: SlotKey) -> Option<&mut Piped> {
        self.all.get_mut(key)?.as_deref_mut()
    }

    /// The one at this `index`, which is below the length, and its slot.
    #[inline(always)]
    pub(crate) fn nth(&mut self, index: usize) -> (SlotKey, &mut Piped) {
        let key = self.keys[index];
        (key, self.get(key).expect("a listed slot has a pipe"))
    }

    #[inline(always)]
    pub(super) fn has_news(&self, index: usize) -> bool {
        self.ends[index].has_news()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Piped> {
        self.all.iter_mut().flatten().map(Box::as_mut)
    }

    /// Puts a pipe in a slot, or takes it out.
    pub(super) fn replace(&mut self, key: SlotKey, piped: Option<Box<Piped>>) -> Option<Box<Piped>> {
        self.all.resize_with(self.all.len().max(key + 1), || None);
        let old = std::mem::replace(&mut self.all[key], piped);
        self.keys = (0..self.all.len()).filter(|key| self.all[*key].is_some()).collect();
        self.ends = self.all.iter().flatten().map(|piped| piped.end.clone()).collect();
        old
    }
}
