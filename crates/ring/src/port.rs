//! The rings, as a lane sees them.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Acquire;

use sidelane_flow::port::{Frame, Latches, Peek, Source};

use crate::receive::{Peeked, Receiver};
use crate::watch::Watch;

impl<F: AsFd> Source for Receiver<F> {
    #[inline(always)]
    fn has_frame(&self) -> bool {
        self.has_frame()
    }

    #[inline(always)]
    fn peek(&mut self, looks: u32, goes_on: impl Fn() -> bool) -> Option<impl Peek> {
        self.peek(looks, goes_on)
    }

    #[inline(always)]
    fn receive(&mut self) -> Option<Frame<'_>> {
        self.receive()
    }
}

impl<F: AsFd> Peek for Peeked<'_, F> {
    #[inline(always)]
    fn frame(&self) -> Frame<'_> {
        self.frame()
    }

    #[inline(always)]
    fn is_last(&self) -> bool {
        self.is_last()
    }

    #[inline(always)]
    fn take(self) {
        self.take();
    }
}

impl<F: AsFd> Latches for Watch<F> {
    #[inline]
    fn latch(&self, index: u32) -> Option<&AtomicU32> {
        self.latch(index)
    }

    #[inline]
    fn missed(&self) -> u32 {
        self.missed()
    }

    fn has_backlog(&self) -> bool {
        self.has_backlog()
    }

    fn filtered(&self, latch: u32) -> u32 {
        self.copies(latch).map_or(0, |copies| copies.filtered.load(Acquire))
    }

    #[inline]
    fn changes(&self) -> u32 {
        self.changes()
    }
}
