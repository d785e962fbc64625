//! Received frames, for as long as they are the caller's.

use std::ops::{Deref, DerefMut};

use sidelane_stack::Wire;
use sidelane_stats::{Counters, Entry};

use super::input::{Bytes, Input};
use crate::egress::Egress;
use crate::lease::Lease;

/// The most frames in a batch, so that a flood cannot hold back what was queued.
const BATCH: u32 = 64;

/// A port's egress, and the counts of its frames. They reach the stats file after the kick.
pub(super) struct Exit {
    pub(super) egress: Egress,
    counters: Counters,
}

impl Exit {
    pub(super) fn new(egress: Egress) -> Self {
        Self { egress, counters: Counters::default() }
    }

    #[inline]
    pub(super) fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let is_queued = self.egress.transmit(len, fill);
        self.count(is_queued, len)
    }

    #[inline]
    fn count(&mut self, is_queued: bool, len: usize) -> bool {
        if is_queued {
            self.counters += Counters::sent(len);
        }
        is_queued
    }

    #[inline]
    pub(super) fn note_received(&mut self, frame: &[u8]) {
        self.counters += Counters::received(frame.len());
        self.egress.ledger.capture(false, frame);
    }

    #[inline]
    pub(super) fn count_drops(&mut self, lease: &Lease) {
        self.counters.drops += u64::from(lease.watch.dropped().wrapping_sub(self.counters.drops as u32));
    }

    #[inline]
    pub(super) fn report(&self, entry: &Entry) {
        self.egress.ledger.set(entry, self.counters);
    }
}

/// Up to 64 frames, lent one after the other. Dropping it sends all that was queued, with one system call at most.
pub struct Batch<'a> {
    input: &'a mut Input,
    exit: &'a mut Exit,
    left: u32,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(super) fn new(input: &'a mut Input, exit: &'a mut Exit, has_frames: bool) -> Self {
        Self { input, exit, left: if has_frames { BATCH } else { 0 } }
    }

    /// The next frame. The one before goes back to the interface, so it cannot be kept:
    ///
    /// ```compile_fail,E0499
    /// # fn keep(mut batch: sidelane::frames::Batch<'_>) -> Option<u8> {
    /// let first = batch.next_frame()?;
    /// let second = batch.next_frame()?;
    /// Some(first[0] ^ second[0])
    /// # }
    /// ```
    #[inline]
    pub fn next_frame(&mut self) -> Option<Frame<'_>> {
        self.left = self.left.checked_sub(1)?;
        let bytes = self.input.next_frame()?;
        self.exit.note_received(&bytes);
        Some(Frame { bytes, exit: self.exit })
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.exit.egress.kick();
    }
}

/// A received frame, from its destination address on and without the frame check sequence.
///
/// It is as a wire would have had it: what the kernel had merged is split, and checksums are finished.
pub struct Frame<'a> {
    bytes: Bytes<'a>,
    exit: &'a mut Exit,
}

impl Frame<'_> {
    /// Exchanges the source and destination Ethernet addresses.
    #[inline]
    pub fn swap_addresses(&mut self) {
        if let Some(addresses) = self.first_chunk_mut::<12>() {
            let (destination, source) = addresses.split_at_mut(6);
            destination.swap_with_slice(source);
        }
    }

    /// Queues the frame on the interface that it came by. Returns false, and drops it, as [`Port::send`] would.
    ///
    /// Under native XDP it is not copied, if it came on the queue that the port sends on. It is gone afterwards:
    ///
    /// ```compile_fail,E0382
    /// # fn reuse(frame: sidelane::frames::Frame<'_>) -> u8 {
    /// frame.forward();
    /// frame[0]
    /// # }
    /// ```
    ///
    /// [`Port::send`]: super::Port::send
    #[inline]
    pub fn forward(self) -> bool {
        let len = self.bytes.len();
        match self.bytes {
            Bytes::Whole(frame) => {
                let is_queued = self.exit.egress.forward(frame);
                self.exit.count(is_queued, len)
            }
            Bytes::Piece(frame) => self.exit.push(len, |copy| copy.copy_from_slice(frame)),
        }
    }

    /// Queues a new frame of `len` bytes, as [`Port::send_with`] does. `fill` gets this frame and then the new one.
    ///
    /// [`Port::send_with`]: super::Port::send_with
    #[inline]
    pub fn reply_with(&mut self, len: usize, fill: impl FnOnce(&[u8], &mut [u8])) -> bool {
        self.exit.push(len, |reply| fill(&self.bytes, reply))
    }
}

impl Deref for Frame<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Frame<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}
