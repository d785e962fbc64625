//! Data that arrived beyond a gap, and the SACK blocks that report it (RFC 2018) and what arrived twice (RFC 2883).

use arrayvec::ArrayVec;
use smoltcp::storage::Assembler;

use super::buffer::Incoming;
use super::sequence::{after, distance};

/// As many blocks as fit a header without timestamps.
pub(super) const MAX_BLOCKS: usize = 4;

/// The sequence numbers of a block's first byte and of the byte after its last.
type Block = (u32, u32);

pub(super) struct Reassembly {
    /// The blocks that grew last, the latest first. It is empty only if nothing is held.
    latest: ArrayVec<Block, MAX_BLOCKS>,
    /// What arrived twice, for the next bare ACK to report.
    pub duplicate: Option<Block>,
    /// Offsets from the next byte that is expected.
    held: Box<Assembler>,
}

impl Reassembly {
    pub fn new() -> Self {
        Self { latest: ArrayVec::new(), duplicate: None, held: Box::new(Assembler::new()) }
    }

    #[inline(always)]
    pub fn has_gap(&self) -> bool {
        !self.latest.is_empty()
    }

    /// Stores `payload`, which starts `offset` after `next`, the end of `unread`. Returns how much longer that has
    /// become. What finds no memory, or would open one gap too many, is left for the peer to send again.
    pub fn add(&mut self, unread: &mut Incoming, next: u32, offset: usize, payload: &[u8]) -> usize {
        let (held, end) = (&mut self.held, offset + payload.len());
        if let Some((from, to)) = held.iter_data().find(|&(from, to)| from < end && offset < to) {
            self.duplicate.get_or_insert((after(next, from.max(offset)), after(next, to.min(end))));
        }
        if !unread.reserve(end) {
            return 0;
        }
        let Ok(grown) = held.add_then_remove_front(offset, payload.len()) else { return 0 };
        unread.write_beyond(offset, payload);
        unread.extend(grown);

        let blocks = || held.iter_data().map(|(from, to)| (after(next, grown + from), after(next, grown + to)));
        let around = |seq| blocks().find(|&(from, to)| distance(from, seq) >= 0 && distance(seq, to) > 0);
        let earlier = self.latest.take();
        let recent = [after(next, offset)].into_iter().chain(earlier.iter().map(|block| block.0)).filter_map(around);
        for block in recent.chain(blocks()) {
            if !self.latest.contains(&block) && self.latest.try_push(block).is_err() {
                break;
            }
        }
        grown
    }

    /// The blocks for an ACK, in the order in which they matter.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        self.duplicate.into_iter().chain(self.latest.iter().copied())
    }

    /// Forgets what is held.
    pub fn clear(&mut self) {
        self.latest.clear();
        self.held.clear();
    }
}
