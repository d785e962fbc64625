//! Writing frames, and getting the kernel to send them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use sidelane_flow::Mode;

use crate::MAX_TRANSMIT;
use crate::lane::Lane;
use crate::queues::Port;
use crate::shared::{Descriptor, Ring, TX_FRAMES};

/// How many frames the kernel copies in one system call.
const COPY_BATCH: usize = 32;

/// How long a lane waits for any of its frames, when the kernel has taken them all in copy mode.
///
/// Linux 6.12 enters a completion before it sends the frame, and after a send that it could not make cancels the newest
/// entry, which may be another lane's. That lane's frame never completes, and this one's does while still unsent.
const LOST_AFTER: Duration = Duration::from_millis(100);

/// The transmitting side of a lane. All of its frames leave by one queue, in order.
pub struct Transmitter<F> {
    lane: Arc<Lane<F>>,
    /// It has a slot for each frame, so it has room whenever a frame is free, unless received ones are sent too.
    ring: Ring<Descriptor>,
    first_frame: u32,
    produced: u32,
    /// A bit for each free frame. The lowest is used first, so that few frames are in use and stay in the cache.
    free: u128,
    /// A bit for each frame that it has.
    own: u128,
    /// Whether it has ever sent a received frame.
    forwards: bool,
    /// Since when the kernel has had all of its frames.
    starved_since: Option<Instant>,
}

impl<F> Transmitter<F> {
    pub(crate) fn new(lane: Arc<Lane<F>>, ring: Ring<Descriptor>) -> Self {
        let frames = lane.grant.layout.tx_place(lane.grant.lane).1;
        let own = u128::MAX >> (TX_FRAMES - frames.len() as u32);
        let produced = ring.producer().load(Acquire);
        Self { lane, ring, first_frame: frames.start, produced, free: own, own, forwards: false, starved_since: None }
    }
}

#[cfg(test)]
impl<F> Transmitter<F> {
    /// As the kernel does when it sends.
    pub(crate) fn take_all(&self) {
        self.ring.consumer().store(self.produced, Release);
    }
}

impl<F: AsFd> Transmitter<F> {
    /// Queues a frame of `len` bytes for the next [`kick`](Self::kick). `fill` must write all of them.
    ///
    /// Gives false, without calling `fill`, if no frame can be freed, if the agent has closed the lane, or if `len` is
    /// zero or above [`MAX_TRANSMIT`].
    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.push_or_rehearse(len, fill, false)
    }

    /// As [`push`](Self::push). A rehearsal runs the same code to warm the caches, and leaves the frame free.
    #[inline(always)]
    pub fn push_or_rehearse(&mut self, len: usize, fill: impl FnOnce(&mut [u8]), is_rehearsal: bool) -> bool {
        if !(1..=MAX_TRANSMIT).contains(&len) || self.lane.is_closed() || (self.free == 0 && !self.make_room()) {
            return false;
        }
        if self.forwards && !self.has_slot() {
            return false;
        }
        let Some(port) = self.lane.ports.get(self.lane.tx_port) else { return false };
        let frame = self.first_frame + self.free.trailing_zeros();
        let address = port.pool.address(frame);
        let Some(mut bytes) = port.umem.bytes(address, len) else { return false };
        // SAFETY: the frame is this lane's and free, so nothing else reads or writes it.
        fill(unsafe { bytes.as_mut() });
        if is_rehearsal {
            self.ring.prefetch(self.produced);
            // With nothing to send, this only warms the way into the kernel.
            let _ = wake(self.socket());
            return true;
        }
        self.free &= self.free - 1;
        port.pool.launch(frame);
        self.produce(address, len);
        true
    }

    /// Whether so many frames can be queued now.
    pub fn has_room_for(&mut self, count: usize) -> bool {
        let has_room = |tx: &Self| tx.free.count_ones() as usize >= count;
        if !has_room(self) {
            self.kick();
            self.reap();
        }
        has_room(self) && !self.lane.is_closed()
    }

    #[inline]
    pub(crate) fn sends_from(&self, lane: &Arc<Lane<F>>, queue: usize) -> bool {
        Arc::ptr_eq(&self.lane, lane) && self.lane.tx_port == queue
    }

    /// Whether the ring is open and has a free slot, after a kick if need be.
    #[inline]
    pub(crate) fn has_slot(&self) -> bool {
        let has_slot = || self.produced.wrapping_sub(self.ring.consumer().load(Acquire)) < self.ring.size();
        if !has_slot() {
            self.port().pool.complete();
            self.insist();
        }
        has_slot() && !self.lane.is_closed()
    }

    /// Queues an RX frame that has left its ring. Its completion takes it to the fill ring.
    #[inline]
    pub(crate) fn push_received(&mut self, address: u64, len: usize) {
        self.forwards = true;
        self.produce(address, len);
    }

    #[inline(always)]
    fn produce(&mut self, address: u64, len: usize) {
        let descriptor = self.ring.slot(self.produced);
        descriptor.address.store(address, Relaxed);
        descriptor.len.store(len as u32, Relaxed);
        self.produced = self.produced.wrapping_add(1);
        self.ring.producer().store(self.produced, Release);
    }

    /// Has the kernel send what was pushed.
    #[inline(always)]
    pub fn kick(&mut self) {
        if !self.unsent() {
            return;
        }
        if self.lane.grant.mode != Mode::ZeroCopy {
            self.ring.flush(self.socket());
        } else if self.lane.grant.busy_polls {
            self.kick_by_polling();
        } else if self.ring.needs_wakeup() {
            let _ = wake(self.socket());
        }
    }

    /// With its interrupt held back, a driver that has not asked to be woken may still not run for a while.
    #[inline(never)]
    fn kick_by_polling(&self) {
        let _ = wake(self.socket());
        if self.unsent() && self.ring.needs_wakeup() {
            rouse(self.socket());
        }
    }

    /// Has the driver send and complete what it can, whether or not it has asked for that.
    #[cold]
    fn insist(&self) {
        self.ring.flush(self.socket());
        if self.lane.grant.busy_polls {
            rouse(self.socket());
        }
    }

    /// Frees the frames that the kernel has finished with. Call it after a kick.
    #[inline]
    pub fn reap(&mut self) {
        if self.free != self.own || self.forwards {
            self.free = self.own & !self.port().pool.reap(self.first_frame, self.own & !self.free);
            if self.free != 0 {
                self.starved_since = None;
                self.free &= if self.unsent() { !self.unsent_frames() } else { u128::MAX };
            }
        }
    }

    /// Those of its own frames that are still in the ring, whatever has been said of their completion.
    #[cold]
    fn unsent_frames(&self) -> u128 {
        let (pool, address) = (&self.port().pool, |index| self.ring.slot(index).address.load(Relaxed));
        let frames = self.ring.entries().filter_map(|index| pool.frame_of(address(index)));
        frames.fold(0, |set, frame| set | 1u128.unbounded_shl(frame.wrapping_sub(self.first_frame)))
    }

    /// How many frames the kernel has yet to take.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.produced.wrapping_sub(self.ring.consumer().load(Relaxed)) as usize
    }

    /// Whether the kernel has yet to take some frames, so that another kick is due.
    #[inline]
    pub fn unsent(&self) -> bool {
        self.ring.consumer().load(Relaxed) != self.produced
    }

    #[inline]
    fn port(&self) -> &Port<F> {
        &self.lane.ports[self.lane.tx_port]
    }

    #[inline]
    fn socket(&self) -> BorrowedFd<'_> {
        self.port().socket.as_fd()
    }

    #[cold]
    fn make_room(&mut self) -> bool {
        self.reap();
        if self.free == 0 {
            // Even with nothing unsent: some drivers look for completions only when they are woken.
            self.insist();
            self.reap();
        }
        if self.free != 0 || self.unsent() || self.lane.grant.mode == Mode::ZeroCopy {
            self.starved_since = None;
        } else if self.starved_since.get_or_insert_with(Instant::now).elapsed() > LOST_AFTER {
            (0..self.own.count_ones()).for_each(|frame| self.port().pool.write_off(self.first_frame + frame));
            (self.free, self.starved_since) = (self.own, None);
        }
        self.free != 0
    }
}

impl Ring<Descriptor> {
    /// Has the kernel take as much of this TX ring as it will.
    #[inline(always)]
    pub fn flush(&self, socket: BorrowedFd<'_>) {
        let waiting = self.entries().len();
        let (mut batches, mut drops) = (waiting / COPY_BATCH, waiting);
        loop {
            let allowance = match wake(socket) {
                // The call's batch is used up, or the device is busy.
                Err(Errno::AGAIN) => &mut batches,
                // The device dropped a frame, and the call stopped there.
                Err(Errno::BUSY) => &mut drops,
                _ => return,
            };
            let Some(left) = allowance.checked_sub(1) else { return };
            *allowance = left;
        }
    }
}

#[inline]
fn wake(socket: BorrowedFd<'_>) -> rustix::io::Result<usize> {
    send(socket, &[], SendFlags::DONTWAIT)
}

/// Wakes a zero-copy driver for a socket that prefers busy polling.
///
/// A send on such a socket wakes nothing: it runs the NAPI that the socket was bound with. That sends no frame if the
/// driver transmits from another NAPI, as virtio-net does, or has since replaced it. A poll always wakes the driver.
#[inline(never)]
fn rouse(socket: BorrowedFd<'_>) {
    let _ = poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&Timespec::default()));
}
