//! A queue of bytes whose memory follows its use.
//!
//! It starts in a small ring, so that requests and replies keep to the same cache lines. A burst moves it to a larger
//! one, which was set aside untouched. Only a queue that outgrows that too allocates. Each change is
//! committed to the connection's checkpoint.

use std::mem;
use std::ops::{Deref, DerefMut};

use sidelane_checkpoint::{Block, Checkpoint, Queue, SMALLEST_BLOCK as SMALL};
use smoltcp::storage::RingBuffer;

use super::commit::commit_long;
use super::sequence::after;

const SET_ASIDE: usize = 256 << 10;
/// The most that a queue may hold.
pub(super) const MAX_CAPACITY: usize = 1 << 29;

/// The bytes that are not acknowledged, sent or not.
pub(super) type Outgoing = Buffer<true>;
/// The bytes that are not read.
pub(super) type Incoming = Buffer<false>;

pub(super) struct Buffer<const IS_OUTGOING: bool> {
    /// It is dropped before the rings that it names.
    pub checkpoint: Checkpoint,
    /// The sequence number of the first byte.
    first: u32,
    ring: Ring,
    /// The small ring while a large one is in use, and otherwise the one that is set aside.
    spare: Ring,
    /// Whether the small ring would have been too small since the last [`Self::shrink`].
    was_busy: bool,
}

impl<const IS_OUTGOING: bool> Buffer<IS_OUTGOING> {
    /// A queue that holds `parts` from the sequence number `first` on, if the memory can be had.
    pub fn new(checkpoint: Checkpoint, first: u32, parts: &[&[u8]]) -> Option<Self> {
        let (mut ring, spare) = (Ring::new(&checkpoint, SMALL)?, Ring::new(&checkpoint, SET_ASIDE)?);
        // The first message is spared a page fault.
        ring.get_unallocated(0, SMALL).fill(0);
        let mut buffer = Self { checkpoint, first, ring, spare, was_busy: false };
        buffer.reserve(parts.iter().map(|part| part.len()).sum()).then(|| {
            parts.iter().for_each(|part| buffer.push(part));
            buffer
        })
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.ring.len()
    }

    pub fn capacity(&self) -> usize {
        self.ring.capacity()
    }

    #[inline]
    pub fn is_large(&self) -> bool {
        self.capacity() > SMALL
    }

    /// Makes room for `len` more bytes. Returns false if the memory cannot be had.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> bool {
        self.len() + len <= SMALL || self.reserve_large(self.len() + len)
    }

    #[inline(never)]
    fn reserve_large(&mut self, total: usize) -> bool {
        self.was_busy = true;
        if total <= self.capacity() {
            return true;
        }
        if total > self.spare.capacity() {
            let Some(larger) = Ring::new(&self.checkpoint, total) else { return false };
            let idle = mem::replace(&mut self.spare, larger);
            if self.is_large() {
                self.swap(self.capacity());
                self.spare = idle;
                return true;
            }
        }
        self.swap(SMALL);
        true
    }

    /// Goes back to the small ring if it has been enough since the last call, and says so. Nothing may lie beyond the
    /// end of the queue.
    pub fn shrink(&mut self) -> bool {
        let shrinks = !mem::take(&mut self.was_busy) && self.is_large() && self.len() <= SMALL;
        if shrinks && let Some(fresh) = Ring::new(&self.checkpoint, SET_ASIDE) {
            self.swap(self.len());
            self.spare = fresh;
        }
        shrinks
    }

    /// Moves to the spare ring with the first `extent` bytes, which may reach beyond the end of the queue.
    fn swap(&mut self, extent: usize) {
        mem::swap(&mut self.ring, &mut self.spare);
        let (len, old) = (self.spare.len(), &mut self.spare);
        old.enqueue_unallocated(extent - len);
        let copied = old.dequeue_slice(self.ring.get_unallocated(0, extent));
        debug_assert_eq!(copied, extent);
        old.clear();
        self.ring.enqueue_unallocated(len);
        self.commit_place(0);
    }

    /// Appends `bytes`, for which room is reserved. Nothing may lie beyond the end of the queue.
    #[inline(always)]
    pub fn push(&mut self, bytes: &[u8]) {
        // An empty ring starts over, and knowing that spares a division.
        if self.ring.is_empty() {
            self.ring.enqueue_many(bytes.len()).copy_from_slice(bytes);
            self.commit_place(0);
        } else {
            self.write_beyond(0, bytes);
            self.ring.enqueue_unallocated(bytes.len());
        }
        self.commit_span();
    }

    /// Stores `bytes`, for which room is reserved, `offset` after the end of the queue.
    #[inline]
    pub fn write_beyond(&mut self, offset: usize, bytes: &[u8]) {
        let first = copy(bytes, self.ring.get_unallocated(offset, bytes.len()));
        if first < bytes.len() {
            self.ring.get_unallocated(offset + first, bytes.len() - first).copy_from_slice(&bytes[first..]);
        }
    }

    /// Takes `len` bytes that were stored beyond the end into the queue.
    pub fn extend(&mut self, len: usize) {
        if len > 0 {
            self.ring.enqueue_unallocated(len);
            self.commit_place(self.ring.head());
            self.commit_span();
        }
    }

    /// Drops the first `len` bytes. Nothing may lie beyond the end of the queue.
    #[inline(always)]
    pub fn discard(&mut self, len: usize) {
        if len == self.len() {
            self.ring.clear()
        } else {
            self.ring.dequeue_allocated(len)
        }
        self.advance(len);
    }

    /// The first byte is now `len` further on. In an empty queue, that counts bytes which were read from their frame.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        self.first = after(self.first, len);
        self.commit_span();
    }

    /// Lends `take` the first contiguous bytes, and drops as many as it returns.
    #[inline(always)]
    pub fn consume(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        let len = self.ring.dequeue_many_with(|bytes| (take(bytes).min(bytes.len()), ())).0;
        self.advance(len);
        len
    }

    /// Moves the first bytes to `target`, and returns how many.
    #[inline(always)]
    pub fn read(&mut self, target: &mut [u8]) -> usize {
        let len = self.consume(|bytes| copy(bytes, target));
        if len == target.len() || self.len() == 0 {
            len
        } else {
            len + self.consume(|bytes| copy(bytes, &mut target[len..]))
        }
    }

    /// The `len` bytes at `offset`, in two pieces if the ring ends among them.
    #[inline(always)]
    pub fn pieces(&self, offset: usize, len: usize) -> [&[u8]; 2] {
        let first = self.ring.get_allocated(offset, len);
        [first, if first.len() == len { &[] } else { self.ring.get_allocated(offset + first.len(), len - first.len()) }]
    }

    /// Copies the bytes at `offset` to `target`, and returns how many.
    pub fn peek(&mut self, offset: usize, target: &mut [u8]) -> usize {
        self.ring.read_allocated(offset, target)
    }

    #[inline(always)]
    fn record(&self) -> &Queue {
        if IS_OUTGOING { &self.checkpoint.outgoing } else { &self.checkpoint.incoming }
    }

    #[inline(always)]
    fn commit_span(&self) {
        commit_long(&self.record().span, (self.len() as u64) << 32 | u64::from(self.first));
    }

    /// The first byte lies at `head` in the ring.
    #[inline(always)]
    fn commit_place(&self, head: usize) {
        commit_long(&self.record().place, self.ring.block.place(self.first.wrapping_sub(head as u32)).word());
    }
}

#[inline(always)]
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

/// A ring in a block of a checkpoint.
struct Ring {
    bytes: RingBuffer<'static, u8>,
    block: Block,
}

impl Ring {
    fn new(checkpoint: &Checkpoint, len: usize) -> Option<Self> {
        let block = if len <= MAX_CAPACITY { checkpoint.block(len)? } else { return None };
        // SAFETY: the bytes are the block's owner's alone. The ring is never parted from it, and is dropped first.
        Some(Self { bytes: RingBuffer::new(unsafe { block.bytes().as_mut() }), block })
    }

    /// Where in the block the first byte lies. There must be one.
    fn head(&self) -> usize {
        self.get_allocated(0, 1).as_ptr().addr() - self.block.bytes().addr().get()
    }
}

impl Deref for Ring {
    type Target = RingBuffer<'static, u8>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.bytes
    }
}

impl DerefMut for Ring {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.bytes
    }
}
