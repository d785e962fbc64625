//! Where a lane's frames come from: what the rings offer, and what a test can offer in their place.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

/// A frame that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// From its destination address on. One that another process has damaged may have none.
    pub bytes: &'a [u8],
    /// Whether the kernel vouches for its TCP or UDP checksum, whose field may then hold anything.
    pub is_verified: bool,
}

/// Gives frames, in the order of their arrival.
pub trait Source {
    /// Whether there is a frame.
    fn has_frame(&self) -> bool;

    /// Looks until there is a frame, at most `looks` times and for as long as `goes_on`.
    fn peek(&mut self, looks: u32, goes_on: impl Fn() -> bool) -> Option<impl Peek>;

    /// Takes the next frame.
    fn receive(&mut self) -> Option<Frame<'_>>;
}

/// The next frame of a [`Source`]. It stays the next unless it is taken.
pub trait Peek {
    /// The frame.
    fn frame(&self) -> Frame<'_>;

    /// Whether no frame is known to be behind it.
    fn is_last(&self) -> bool;

    /// Steps over it.
    fn take(self);
}

/// What the ingress program counts of the packets that it passes to the kernel.
pub trait Latches {
    /// The count for one socket. While it is not zero, that socket's datagrams go to the kernel too.
    fn latch(&self, index: u32) -> Option<&AtomicU32>;

    /// The count of TCP packets for the whole lane. Their flows' latches were counted up first.
    fn missed(&self) -> u32;

    /// False only if no frame that arrived before this call is unread.
    fn has_backlog(&self) -> bool;

    /// How many datagrams the filter of the member with this latch has dropped, as it had a copy of each.
    fn filtered(&self, latch: u32) -> u32;

    /// A count that changes when the host joins a group, and when its routes change.
    fn changes(&self) -> u32;
}

impl<L: Latches> Latches for Arc<L> {
    #[inline]
    fn latch(&self, index: u32) -> Option<&AtomicU32> {
        L::latch(self, index)
    }

    #[inline]
    fn missed(&self) -> u32 {
        L::missed(self)
    }

    fn has_backlog(&self) -> bool {
        L::has_backlog(self)
    }

    fn filtered(&self, latch: u32) -> u32 {
        L::filtered(self, latch)
    }

    #[inline]
    fn changes(&self) -> u32 {
        L::changes(self)
    }
}
