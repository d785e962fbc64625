//! A process has a fixed number of lanes, so a socket names its lane by a number and a wait names its lanes by a word.

/// The most lanes in one process.
pub(crate) const MOST_LANES: usize = u64::BITS as usize;

/// Some of the process's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneSet(pub(crate) u64);

impl LaneSet {
    pub(crate) const EMPTY: Self = Self(0);

    #[inline]
    pub(crate) fn of(lane: usize) -> Self {
        Self(1 << lane)
    }

    pub(crate) fn without(self, lane: usize) -> Self {
        Self(self.0 & !Self::of(lane).0)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(crate) fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let lane = self.0.trailing_zeros() as usize;
            self.0 &= self.0.checked_sub(1)?;
            Some(lane)
        })
    }
}

impl std::ops::BitOr for LaneSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl std::ops::BitOrAssign for LaneSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
