//! Watching a lane from any thread.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::lane::{Lane, Source};
use crate::mapped::Sleep;
use crate::shared::Copies;

/// Looks at a lane without a lock.
pub struct Watch<F>(pub(crate) Arc<Lane<F>>);

impl<F> Clone for Watch<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: AsFd> Watch<F> {
    /// Whether the receiver would give a frame. Under busy polling, looking again and again runs the driver.
    #[inline]
    pub fn pending(&self) -> bool {
        self.0.has_frame(true)
    }

    /// As [`Watch::pending`], but false only if no frame that arrived before this call is unread, on whichever CPU.
    /// That takes the ring's state from the writers' cache, so it is not for a spin.
    pub fn has_backlog(&self) -> bool {
        match &self.0.source {
            Source::Mapped(ring) => ring.has_backlog(),
            _ => self.0.beside.as_ref().is_some_and(|ring| ring.has_backlog()) || self.0.has_frame(false),
        }
    }
}

impl<F> Watch<F> {
    /// What to sleep on, once the receiver is [armed](crate::Receiver::arm) in the same way.
    ///
    /// `poll` must get them in this order. A wake-up that comes before it has got to the first is found in the second.
    #[inline]
    pub fn wakers(&self, sleep: Sleep) -> impl Iterator<Item = &F> {
        self.0.wakeups.iter().filter(move |_| sleep == Sleep::InPoll).chain(&self.0.waker)
    }

    /// Whether the rings are [vacant](crate::Rings::vacant).
    pub fn is_vacant(&self) -> bool {
        self.0.waker.is_none()
    }

    /// The AF_XDP socket that sends.
    pub fn socket(&self) -> Option<&F> {
        self.0.ports.get(self.0.tx_port).map(|port| &port.socket)
    }

    /// A latch: the count of packets passed to the kernel. While it is not zero, datagrams go there too.
    #[inline]
    pub fn latch(&self, index: u32) -> Option<&AtomicU32> {
        self.0.board.latches.get(index as usize)
    }

    /// What becomes of the datagrams that the member with this latch has had copies of.
    #[inline]
    pub fn copies(&self, latch: u32) -> Option<&Copies> {
        self.0.board.copies.get(latch as usize)
    }

    /// A count that changes when the host joins a group, and when its routes change.
    #[inline]
    pub fn changes(&self) -> u32 {
        self.0.board.changes.load(Acquire)
    }

    /// How many TCP packets for this lane were passed to the kernel. Their flows' latches were counted up first.
    #[inline]
    pub fn missed(&self) -> u32 {
        self.0.words().missed.load(Acquire)
    }

    /// How many frames were dropped for want of room. Those of a UDP socket never are.
    #[inline]
    pub fn dropped(&self) -> u32 {
        self.0.words().dropped.load(Relaxed)
    }
}
