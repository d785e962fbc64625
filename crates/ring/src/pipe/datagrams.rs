//! Datagrams in a pipe, each behind a header.
//!
//! Closing a way stops only its writer. The reader takes what is left, since no datagram goes back to its sender.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::{Closed, Head, JOINED, PIPE_BYTES, SHIFT, STARTED, Way, advance};
use crate::Error;
use crate::shared::{Atomics, Shared};

const HEADER: usize = 8;
/// Each datagram begins a cache line, so that a small one crosses between cores in one piece.
const LINE: usize = 64;
/// What a datagram costs of its reader's buffer beside its bytes. The kernel charges more.
const OVERHEAD: usize = 512 - LINE;
/// A send is let in while there is any room, so the ring keeps this much for the last.
const SPARE: usize = 128 << 10;

#[repr(C, align(128))]
struct Line(AtomicU32);

#[repr(C)]
struct Words {
    count: Line,
    tickets: Line,
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Words {}

/// What orders the datagrams of one UDP socket. All who write to its pipes map it.
///
/// The socket's filter counts here whatever enters the kernel's queue. Until the reader has taken those and reset the
/// count, writers send by the kernel too. Otherwise each datagram draws a ticket, which orders it among the pipes.
pub struct Latch(Shared<Words>);

impl Latch {
    /// The size of its file, which begins with the count.
    pub const BYTES: usize = size_of::<Words>();

    /// Maps that.
    pub fn map(file: BorrowedFd<'_>) -> Result<Self, Error> {
        Shared::map(file, 0, "a latch").map(Self)
    }

    #[cfg(test)]
    pub(super) fn plain() -> Self {
        Self(Shared::plain())
    }

    /// The count.
    #[inline(always)]
    pub fn count(&self) -> &AtomicU32 {
        &self.0.count.0
    }
}

/// What is known of a datagram before its payload.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The length of the payload.
    pub len: usize,
    /// Its traffic class.
    pub class: u8,
    ticket: u32,
}

impl Header {
    /// Whether it was sent before another to the same socket.
    #[inline]
    pub fn precedes(&self, other: &Self) -> bool {
        self.ticket.wrapping_sub(other.ticket).cast_signed() < 0
    }

    #[inline(always)]
    fn span(&self) -> u64 {
        (HEADER + self.len).next_multiple_of(LINE) as u64
    }
}

/// The books of a way's writer.
#[derive(Default)]
pub struct Outbox {
    head: u64,
    /// The head before what is staged.
    shown: u64,
    count: u32,
    /// What is left of the reader's buffer, at the least.
    credit: usize,
}

impl Outbox {
    /// How many datagrams it has sent.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Whether the reader's buffer has room. If so, datagrams of 64 KB in all may be [staged](Self::stage).
    #[inline(always)]
    pub fn has_room(&mut self, way: Way<'_>) -> bool {
        if self.credit == 0 || way.is_cold(self.head) {
            let bytes = self.head.wrapping_sub(way.tail()).min(PIPE_BYTES as u64) as usize;
            let count = self.count.wrapping_sub(way.reader.datagrams.load(Relaxed)).min(PIPE_BYTES as u32) as usize;
            self.credit = (way.window() as usize).min(PIPE_BYTES - SPARE).saturating_sub(bytes + count * OVERHEAD);
            (bytes == 0).then(|| way.rewind(self.head));
        }
        self.credit > 0
    }

    /// Adds a datagram of `len` bytes for the socket that has `latch`. The reader does not see it yet.
    #[inline(always)]
    pub fn stage(&mut self, way: Way<'_>, latch: &Latch, class: u8, parts: &[IoSlice<'_>], len: u16) {
        let header = Header { len: len.into(), class, ticket: latch.0.tickets.0.fetch_add(1, SeqCst) };
        let word = u64::from(header.ticket) << 32 | u64::from(class) << 16 | u64::from(len);
        way.copy_in(self.head, &[IoSlice::new(&word.to_ne_bytes())], HEADER);
        way.copy_in(self.head + HEADER as u64, parts, header.len);
        (self.head, self.count) = (self.head + header.span(), self.count.wrapping_add(1));
        self.credit = self.credit.saturating_sub(header.span() as usize + OVERHEAD);
    }

    /// Shows the reader all that is staged, or none of it. Returns whether the reader wants the bell.
    #[inline(always)]
    pub fn publish(&mut self, way: Way<'_>) -> Result<bool, Closed> {
        let shown = std::mem::replace(&mut self.shown, self.head);
        advance(&way.writer.head, shown << SHIFT | JOINED | STARTED, self.head, false, || true)
    }
}

/// The books of a way's reader.
#[derive(Default)]
pub struct Inbox {
    tail: u64,
    count: u32,
}

impl Inbox {
    /// The position of the next datagram.
    #[inline(always)]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    /// Its header, if all of it lies before `head`.
    #[inline(always)]
    pub fn next(&self, way: Way<'_>, head: Head) -> Option<Header> {
        let unread = head.position().checked_sub(self.tail).filter(|bytes| (1..=PIPE_BYTES as u64).contains(bytes))?;
        let mut word = [0; HEADER];
        way.peek(self.tail, HEADER, &mut [IoSliceMut::new(&mut word)]);
        let word = u64::from_ne_bytes(word);
        let header = Header { len: (word as u16).into(), class: (word >> 16) as u8, ticket: (word >> 32) as u32 };
        (header.span() <= unread).then_some(header)
    }

    /// Copies what fits of its payload, and moves on. The writer has the room once that is [shown](Self::show).
    #[inline(always)]
    pub fn take(&mut self, way: Way<'_>, header: &Header, buffer: &mut [u8]) {
        way.peek(self.tail + HEADER as u64, header.len, &mut [IoSliceMut::new(buffer)]);
        (self.tail, self.count) = (self.tail + header.span(), self.count.wrapping_add(1));
    }

    /// Tells the writer how far it has come, and how much `room` its buffer has.
    #[inline(always)]
    pub fn show(&self, way: Way<'_>, room: usize) {
        way.set_window(room.min(PIPE_BYTES) as u32);
        way.reader.datagrams.store(self.count, Relaxed);
        way.reader.tail.store(self.tail << SHIFT, Release);
    }
}
