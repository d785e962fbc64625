//! A map for keys that mostly repeat.

use std::hash::Hash;
use std::ops::{Deref, DerefMut};

use hashbrown::DefaultHashBuilder;
use indexmap::IndexMap;

/// A map that tries the entry which it found last before it hashes.
pub struct Recent<K, V> {
    map: IndexMap<K, V, DefaultHashBuilder>,
    last: usize,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { map: IndexMap::default(), last: 0 }
    }
}

impl<K: Copy + Eq + Hash, V> Recent<K, V> {
    /// The value of `key`.
    #[inline(always)]
    pub fn find(&mut self, key: K) -> Option<&mut V> {
        if !matches!(self.map.get_index(self.last), Some((last, _)) if *last == key) {
            self.last = self.look_up(key)?;
        }
        self.map.get_index_mut(self.last).map(|(_, value)| value)
    }

    #[inline(never)]
    fn look_up(&self, key: K) -> Option<usize> {
        self.map.get_index_of(&key)
    }
}

impl<K, V> Deref for Recent<K, V> {
    type Target = IndexMap<K, V, DefaultHashBuilder>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.map
    }
}

impl<K, V> DerefMut for Recent<K, V> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.map
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_that_has_moved_or_gone_is_not_mistaken_for_the_last() {
        let mut map = Recent::default();
        map.extend([(1, 'a'), (2, 'b'), (3, 'c')]);
        assert_eq!(map.find(1), Some(&mut 'a'));
        map.swap_remove(&1);
        assert_eq!([1, 3, 2, 2].map(|key| map.find(key).copied()), [None, Some('c'), Some('b'), Some('b')]);
    }
}
