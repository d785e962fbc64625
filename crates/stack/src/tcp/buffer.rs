//! A queue of bytes whose memory follows its use.
//!
//! It starts in a small ring, so that requests and replies keep to the same cache lines. A burst moves it to a larger
//! one, which was set aside untouched. Only a queue that outgrows that too allocates.

use std::alloc::{self, Layout};
use std::mem;

type Ring = smoltcp::storage::RingBuffer<'static, u8>;

const SMALL: usize = 4096;
const SET_ASIDE: usize = 256 << 10;
/// The most that a queue may hold.
pub(super) const MAX_CAPACITY: usize = 1 << 29;

pub(super) struct Buffer {
    ring: Ring,
    /// The small ring while a large one is in use, and otherwise the one that is set aside.
    spare: Ring,
    /// Whether the small ring would have been too small since the last [`Self::shrink`].
    was_busy: bool,
}

impl Buffer {
    /// A queue that holds `parts`, if the memory can be had.
    pub fn new(parts: &[&[u8]]) -> Option<Self> {
        let mut buffer = Self { ring: Ring::new(vec![0; SMALL]), spare: untouched(SET_ASIDE)?, was_busy: false };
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
            let Some(larger) = untouched(total.next_power_of_two()) else { return false };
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
        if shrinks && let Some(fresh) = untouched(SET_ASIDE) {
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
    }

    /// Appends `bytes`, for which room is reserved. Nothing may lie beyond the end of the queue.
    #[inline(always)]
    pub fn push(&mut self, bytes: &[u8]) {
        // An empty ring starts over, and knowing that spares a division.
        if self.ring.is_empty() {
            self.ring.enqueue_many(bytes.len()).copy_from_slice(bytes);
        } else {
            self.write_beyond(0, bytes);
            self.extend(bytes.len());
        }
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
    #[inline]
    pub fn extend(&mut self, len: usize) {
        self.ring.enqueue_unallocated(len);
    }

    /// Drops the first `len` bytes. Nothing may lie beyond the end of the queue.
    #[inline(always)]
    pub fn discard(&mut self, len: usize) {
        if len == self.len() { self.ring.clear() } else { self.ring.dequeue_allocated(len) }
    }

    /// Lends `take` the first contiguous bytes, and drops as many as it returns.
    #[inline(always)]
    pub fn consume(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        self.ring.dequeue_many_with(|bytes| (take(bytes).min(bytes.len()), ())).0
    }

    /// Moves the first bytes to `target`, and returns how many.
    #[inline(always)]
    pub fn read(&mut self, target: &mut [u8]) -> usize {
        let len = self.consume(|bytes| copy(bytes, target));
        if len == target.len() || self.len() == 0 { len } else { len + self.ring.dequeue_slice(&mut target[len..]) }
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
}

#[inline(always)]
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

/// A ring whose pages cost nothing until they are written.
///
/// It is not zeroed, because glibc's `calloc` touches the pages of a block that it takes from its heap.
fn untouched(len: usize) -> Option<Ring> {
    let layout = Layout::array::<u8>(len).ok().filter(|_| (1..=MAX_CAPACITY).contains(&len))?;
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc::alloc(layout) };
    if start.is_null() {
        return None;
    }
    // A `Vec<u8>` must not hold uninitialised bytes. Assembly may write whatever it can reach, so from here on the
    // compiler takes them as written. They are never shown: a queue grows only over what it has been given.
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", in(reg) start, options(nostack, preserves_flags)) };
    // SAFETY: the global allocator gave us `len` bytes, with the layout of a `Vec<u8>` of that capacity.
    Some(Ring::new(unsafe { Vec::from_raw_parts(start, len, len) }))
}
