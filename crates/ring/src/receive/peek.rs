//! Looking at the next frame before taking it, for a reader that expects a certain one.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::{Receiver, describe};

/// The most looks in a row under busy polling, where each is a system call.
const POLLS: u32 = 8;

/// The next descriptor of one queue. It stays the next unless it is [taken](Self::take).
pub struct Peeked<'a, F> {
    rx: &'a mut Receiver<F>,
    number: usize,
    unread: u32,
}

impl<F: AsFd> Receiver<F> {
    /// Whether there is a frame. Unlike a spin's look, this fetches nothing ahead.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.lane.finds(|queue| queue.rx.producer().load(Acquire) != queue.cursor.load(Relaxed))
    }

    /// Looks at the rings until there is a frame, at most `looks` times and for as long as `goes_on`.
    #[inline(always)]
    pub fn peek(&mut self, looks: u32, goes_on: impl Fn() -> bool) -> Option<Peeked<'_, F>> {
        for _ in 0..if self.lane.grant.busy_polls { looks.min(POLLS) } else { looks } {
            if let Some((number, unread)) = self.choose_or_poll() {
                return Some(Peeked { rx: self, number, unread });
            }
            if !goes_on() {
                break;
            }
        }
        None
    }
}

impl<'a, F: AsFd> Peeked<'a, F> {
    /// The frame, unless it is damaged or lies in several descriptors.
    #[inline(always)]
    pub fn frame(&self) -> Option<&[u8]> {
        let queue = &self.rx.lane.queues[self.number];
        let (bytes, goes_on) = describe(queue, queue.cursor.load(Relaxed));
        // SAFETY: the bytes are in the UMEM, in a frame that is not given back while the receiver is borrowed.
        bytes.filter(|_| !goes_on).map(|bytes| unsafe { bytes.as_ref() })
    }

    /// Whether no frame was behind it on its queue.
    #[inline(always)]
    pub fn is_last(&self) -> bool {
        self.unread == 1
    }

    /// Steps over a descriptor that gave a [`frame`](Self::frame).
    #[inline(always)]
    pub fn take(self) {
        self.rx.step(self.number);
    }
}
