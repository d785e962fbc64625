//! The frames of one queue, and the fill and completion rings that all of its lanes share.
//!
//! Every operation is lock-free, and each of its steps leaves a state that any other process can go on from. A
//! process that is killed between two steps loses at most the one frame in its hand, and never enters one twice.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::net::{RecvFlags, recv};

use super::layout::MOST_TX_FRAMES;
use super::{Atomics, FRAME, Layout, MAX_FRAMES, Ring, Shared};
use crate::Error;

/// The bits of a fill entry that the kernel masks off. They hold the lap of the ring in which it was written.
const LAP: u64 = FRAME as u64 - 1;

/// The low bit of a TX frame's state. The state only ever counts up, so the other bits are a generation.
const IN_FLIGHT: u32 = 1;

/// Honest contention ends long before this many rounds; a process that scribbles on the ring might never let it.
const PATIENCE: u32 = 1 << 16;

/// What the agent and the clients record about the frames of one queue.
#[repr(C, align(128))]
pub struct Ledger {
    /// The state of each TX frame.
    states: [AtomicU32; MOST_TX_FRAMES as usize],
    /// A bit for each RX frame that is out of circulation.
    parked: [AtomicU64; MAX_FRAMES as usize / 64],
    /// How many more frames circulate than should. Only the kernel can take one from the fill ring, so they are
    /// parked as they come back.
    surplus: AtomicU32,
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Ledger {}

/// One process's view of a queue's frames.
pub struct Pool {
    fill: Ring<AtomicU64>,
    completion: Ring<AtomicU64>,
    ledger: Shared<Ledger>,
    /// The logarithm of a frame's size.
    shift: u32,
    rx: Range<u32>,
}

impl Pool {
    /// Maps the rings through any socket of the queue, and its ledger from the file of them all.
    pub fn map(socket: BorrowedFd<'_>, ledgers: BorrowedFd<'_>, queue: u32, layout: Layout) -> Result<Self, Error> {
        if !layout.is_valid() {
            return Err(Error::Grant("the layout does not fit a ledger"));
        }
        let fill = Ring::fill(socket, layout.fill_slots())?;
        let completion = Ring::completion(socket, layout.completion_slots())?;
        let ledger = Shared::map(ledgers, queue, "a ledger")?;
        Ok(Self { fill, completion, ledger, shift: layout.frame.ilog2(), rx: layout.rx() })
    }

    /// Where a frame starts in the UMEM.
    #[inline(always)]
    pub fn address(&self, frame: u32) -> u64 {
        u64::from(frame) << self.shift
    }

    #[inline]
    pub(crate) fn frame_of(&self, address: u64) -> Option<u32> {
        u32::try_from(address >> self.shift).ok()
    }

    /// Starts the ledger of a new UMEM, with every RX frame parked.
    pub fn reset(&self) {
        let ledger = &self.ledger;
        ledger.surplus.store(0, Relaxed);
        ledger.parked.iter().for_each(|word| word.store(0, Relaxed));
        self.rx.clone().for_each(|frame| self.park(frame));
    }

    /// How many frames wait in the fill ring. The kernel reports late what it has taken.
    pub fn level(&self) -> u32 {
        self.fill.entries().len() as u32
    }

    /// How many RX frames are out of circulation.
    pub fn parked(&self) -> u32 {
        self.ledger.parked.iter().map(|word| word.load(Relaxed).count_ones()).sum()
    }

    /// Has `count` more frames circulate, as far as there are any.
    pub fn grow(&self, count: u32) {
        let surplus = self.ledger.surplus.swap(0, AcqRel);
        self.shrink(surplus.saturating_sub(count));
        self.unpark(count.saturating_sub(surplus));
    }

    /// Has `count` fewer frames circulate.
    pub fn shrink(&self, count: u32) {
        self.ledger.surplus.fetch_add(count, AcqRel);
    }

    /// Moves up to `count` parked frames to the fill ring.
    pub fn unpark(&self, count: u32) {
        let claim = |frame: &u32| {
            let (word, bit) = self.parking_place(*frame);
            word.load(Relaxed) & bit != 0 && word.fetch_and(!bit, AcqRel) & bit != 0
        };
        self.rx.clone().filter(claim).take(count as usize).for_each(|frame| self.enter(frame));
    }

    /// Takes back the RX frame that holds `address`. The caller must have taken it off its RX ring.
    #[inline]
    pub fn give_back(&self, address: u64) {
        let Some(frame) = self.frame_of(address).filter(|frame| self.rx.contains(frame)) else { return };
        let surplus = &self.ledger.surplus;
        let seen = surplus.load(Relaxed);
        if seen != 0 && surplus.compare_exchange(seen, seen - 1, AcqRel, Relaxed).is_ok() {
            self.park(frame);
        } else {
            self.enter(frame);
        }
    }

    /// Tells a zero-copy driver that ran out of frames that there are new ones.
    pub fn wake(&self, socket: BorrowedFd<'_>) {
        if self.fill.needs_wakeup() {
            // It fails only on a link that is down, and the driver refills when that comes up.
            let _ = recv(socket, &mut [0u8; 0], RecvFlags::DONTWAIT);
        }
    }

    /// The address of the frame that the kernel will take next.
    #[inline]
    pub(crate) fn upcoming(&self) -> u64 {
        self.fill.slot(self.fill.consumer().load(Relaxed)).load(Relaxed) & !LAP
    }

    pub(crate) fn first_rx_address(&self) -> usize {
        self.address(self.rx.start) as usize
    }

    fn parking_place(&self, frame: u32) -> (&AtomicU64, u64) {
        (&self.ledger.parked[frame as usize / 64], 1 << (frame % 64))
    }

    fn park(&self, frame: u32) {
        let (word, bit) = self.parking_place(frame);
        word.fetch_or(bit, AcqRel);
    }

    /// The mark of the lap that `index` is in. Zero, as in an untouched slot, is the lap before the first.
    #[inline]
    fn lap(&self, index: u32) -> u64 {
        (u64::from(index >> self.fill.size().trailing_zeros()) + 1) & LAP
    }

    /// Enters a frame in the fill ring: claims the producer's slot by marking it with this lap, then moves the
    /// producer. Whoever finds the slot claimed moves the producer on the claimant's behalf.
    #[inline]
    fn enter(&self, frame: u32) {
        let producer = self.fill.producer();
        for _ in 0..PATIENCE {
            let index = producer.load(Acquire);
            let (slot, lap) = (self.fill.slot(index), self.lap(index));
            let seen = slot.load(Acquire);
            // Unless the index still holds, `seen` may be an entry of a later lap that the kernel has yet to read.
            if producer.load(Acquire) != index {
                continue;
            }
            let entry = self.address(frame) | lap;
            let entered = seen & LAP != lap && slot.compare_exchange(seen, entry, AcqRel, Acquire).is_ok();
            let _ = producer.compare_exchange(index, index.wrapping_add(1), AcqRel, Relaxed);
            if entered {
                return;
            }
        }
    }

    /// Records that a TX frame is about to enter its lane's TX ring.
    #[inline(always)]
    pub(crate) fn launch(&self, frame: u32) {
        let state = &self.ledger.states[frame as usize];
        state.store(state.load(Relaxed) | IN_FLIGHT, Release);
    }

    /// Of the TX frames that `flying` has bits for, counted from `first`, those that the kernel may still read.
    #[inline]
    pub fn reap(&self, first: u32, flying: u128) -> u128 {
        self.complete();
        let (mut unchecked, mut still) = (flying, 0);
        while unchecked != 0 {
            let bit = unchecked.trailing_zeros();
            still |= u128::from(self.ledger.states[(first + bit) as usize].load(Acquire) & IN_FLIGHT) << bit;
            unchecked &= unchecked - 1;
        }
        // Whoever freed a frame just now may have stalled before moving the consumer. If the frame were sent again
        // with its old entry still in the ring, that entry would end the new flight.
        self.complete();
        still
    }

    /// Frees a TX frame whose completion will never come.
    pub fn write_off(&self, frame: u32) {
        let state = &self.ledger.states[frame as usize];
        land(state, state.load(Acquire));
    }

    /// Frees the TX frames that the kernel has finished with, whichever lanes they belong to. A received frame that
    /// was sent on goes back to the fill ring.
    #[inline]
    pub(crate) fn complete(&self) {
        let consumer = self.completion.consumer();
        for index in self.completion.entries() {
            let address = self.completion.slot(index).load(Acquire);
            let state = self.frame_of(address).and_then(|frame| self.ledger.states.get(frame as usize));
            let seen = state.map(|state| (state, state.load(Acquire)));
            // While the entry is in the ring its frame is not sent again, so `seen` is of this flight or its end.
            if consumer.load(Acquire) != index {
                continue;
            }
            if let Some((state, seen)) = seen {
                land(state, seen);
            }
            if consumer.compare_exchange(index, index.wrapping_add(1), AcqRel, Acquire).is_ok() {
                self.give_back(address);
            }
        }
    }
}

/// Ends the flight that `seen` shows, unless another process already has.
#[inline]
fn land(state: &AtomicU32, seen: u32) {
    if seen & IN_FLIGHT != 0 {
        let _ = state.compare_exchange(seen, seen.wrapping_add(1), AcqRel, Acquire);
    }
}

#[cfg(test)]
pub(crate) mod tests;
