//! Reading frames from wherever they arrive.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use sidelane_flow::Mode;
use sidelane_flow::port::Frame;

use crate::lane::{Lane, Source};
use crate::mapped::{MappedRing, Sleep};
use crate::transmit::Transmitter;

/// How many frames one queue may give before the others get a turn.
const TURN: u32 = 16;

/// Stands for the mapped ring beside the queues.
const BESIDE: usize = usize::MAX;
/// The most looks in a row under busy polling, where each is a system call.
const POLLS: u32 = 8;

/// The receiving side of a lane.
pub struct Receiver<F> {
    lane: Arc<Lane<F>>,
    /// The queue that gave the last frame, and how many it has given in a row.
    current: usize,
    streak: u32,
    /// Whether it has frames that were read and not given back. No other queue has.
    is_owing: bool,
    /// Whether the last frame was from the ring beside the queues, which takes turns with them.
    was_beside: bool,
}

impl<F> Receiver<F> {
    pub(crate) fn new(lane: Arc<Lane<F>>) -> Self {
        Self { lane, current: 0, streak: 0, is_owing: false, was_beside: false }
    }
}

impl<F: AsFd> Receiver<F> {
    /// Whether there is a frame. Unlike a spin's look, this fetches nothing ahead.
    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.lane.has_frame(false)
    }

    /// Has the next frame of a mapped ring fetched from its writer's core, while the caller does something else.
    #[inline(always)]
    pub fn fetch_ahead(&self) {
        if let Source::Mapped(ring) = &self.lane.source {
            ring.fetch_ahead();
        }
    }

    /// Looks at the rings until there is a frame, at most `looks` times and for as long as `goes_on`.
    #[inline(always)]
    pub fn peek(&mut self, looks: u32, goes_on: impl Fn() -> bool) -> Option<Peeked<'_, F>> {
        let (queue, (bytes, is_verified)) = match &self.lane.source {
            Source::Mapped(ring) => {
                spin(
                    looks,
                    goes_on,
                    #[inline(always)]
                    || ring.awaits_frame().then_some(()),
                )?;
                // SAFETY: a lane has one receiver, and its last frame was borrowed from it.
                (0, unsafe { ring.frame() })
            }
            Source::Queues(queues, _) => {
                let looks = if self.lane.grant.busy_polls { looks.min(POLLS) } else { looks };
                let start = self.current + usize::from(self.streak >= TURN);
                let beside = self.lane.beside.as_ref();
                let has_frame_beside = || beside.is_some_and(MappedRing::has_frame);
                let queue = spin(
                    looks,
                    goes_on,
                    #[inline(always)]
                    || match !self.was_beside && has_frame_beside() {
                        true => Some(BESIDE),
                        false => {
                            self.lane.find_frame(queues, start, true).or_else(|| has_frame_beside().then_some(BESIDE))
                        }
                    },
                )?;
                match beside.filter(|_| queue == BESIDE) {
                    // SAFETY: as above.
                    Some(ring) => (queue, unsafe { ring.frame() }),
                    None => (queue, (queues[queue].frame(&self.lane.ports[queue].umem), false)),
                }
            }
            Source::Nowhere => return None,
        };
        Some(Peeked { rx: self, bytes, is_verified, queue })
    }

    /// The next frame.
    #[inline(always)]
    pub fn receive(&mut self) -> Option<Frame<'_>> {
        let Peeked { rx, bytes, is_verified, queue } = self.peek(1, || false)?;
        rx.step(queue, bytes.len());
        // SAFETY: the bytes are not given back before the receiver's next call.
        Some(Frame { bytes: unsafe { bytes.as_ref() }, is_verified })
    }

    /// As [`Self::receive`], for a frame that may be changed and sent on.
    #[inline]
    pub fn lend(&mut self) -> Option<Lent<'_, F>> {
        let Peeked { rx, bytes, is_verified, queue } = self.peek(1, || false)?;
        let segment_size = if let Source::Mapped(ring) = &rx.lane.source { ring.segment_size() } else { 0 };
        rx.step(queue, bytes.len());
        Some(Lent { rx, bytes, is_verified, segment_size })
    }

    #[inline(always)]
    fn step(&mut self, queue: usize, len: usize) {
        match &self.lane.source {
            Source::Mapped(ring) => ring.step(len),
            Source::Queues(..) if queue == BESIDE => {
                self.was_beside = true;
                self.lane.beside.iter().for_each(|ring| ring.step(len));
            }
            Source::Queues(queues, _) => {
                if self.is_owing && (queue != self.current || queues[queue].holds_too_many()) {
                    self.give_back();
                }
                self.streak = if queue == self.current && self.streak < TURN { self.streak + 1 } else { 1 };
                (self.current, self.is_owing, self.was_beside) = (queue, true, false);
                self.lane.has_read.store(true, Relaxed);
                queues[queue].step();
            }
            Source::Nowhere => {}
        }
    }

    /// Gives back the frames that were read, and prepares for the next. Call it after a kick and before a wait.
    #[inline]
    pub fn recycle(&mut self) {
        if let Source::Mapped(ring) = &self.lane.source {
            return ring.recycle();
        }
        self.lane.beside.iter().for_each(MappedRing::recycle);
        if std::mem::take(&mut self.is_owing) {
            self.give_back();
        }
        if self.lane.words().refused.load(Relaxed) != 0 {
            self.correct_drift();
        }
    }

    /// Has a [waker](crate::Watch::wakers) become readable at the next frame. Returns false if there may be one
    /// already, so that the caller must not sleep.
    pub fn arm(&mut self, sleep: Sleep) -> bool {
        self.recycle();
        self.lane.mapped().is_none_or(|ring| ring.arm(sleep))
    }

    fn give_back(&self) {
        let lane = &*self.lane;
        let Source::Queues(queues, gauges) = &lane.source else { return };
        let (queue, port) = (&queues[self.current], &lane.ports[self.current]);
        queue.take_read(&port.pool).inspect(|newest| port.pool.give_back(*newest));
        if lane.grant.mode == Mode::ZeroCopy {
            port.pool.wake(port.socket.as_fd());
        } else {
            queue.expect_next(port);
        }
        if queue.is_limit_behind() && !lane.is_closed() {
            queue.move_limit(&gauges.0[self.current], false);
        }
    }

    #[cold]
    fn correct_drift(&self) {
        if let Source::Queues(queues, gauges) = &self.lane.source
            && !self.lane.is_closed()
            && self.lane.words().refused.swap(0, AcqRel) != 0
        {
            queues.iter().zip(&gauges.0).for_each(|(queue, gauge)| queue.move_limit(gauge, true));
        }
    }
}

#[inline(always)]
fn spin<T>(looks: u32, goes_on: impl Fn() -> bool, look: impl Fn() -> Option<T>) -> Option<T> {
    for _ in 0..looks {
        match look() {
            None if goes_on() => {}
            outcome => return outcome,
        }
    }
    None
}

/// The next frame, for a reader that expects a certain one. It stays the next unless it is [taken](Self::take).
pub struct Peeked<'a, F> {
    rx: &'a mut Receiver<F>,
    bytes: NonNull<[u8]>,
    is_verified: bool,
    queue: usize,
}

impl<F: AsFd> Peeked<'_, F> {
    /// The frame.
    #[inline(always)]
    pub fn frame(&self) -> Frame<'_> {
        // SAFETY: the bytes are not given back while the receiver is borrowed.
        Frame { bytes: unsafe { self.bytes.as_ref() }, is_verified: self.is_verified }
    }

    /// Whether no frame is behind it on its ring.
    #[inline(always)]
    pub fn is_last(&self) -> bool {
        match &self.rx.lane.source {
            Source::Mapped(ring) => ring.is_last(self.bytes.len()),
            Source::Queues(queues, _) => match self.rx.lane.beside.as_ref().filter(|_| self.queue == BESIDE) {
                Some(ring) => ring.is_last(self.bytes.len()),
                None => queues[self.queue].unread() == 1,
            },
            Source::Nowhere => true,
        }
    }

    /// Steps over it.
    #[inline(always)]
    pub fn take(self) {
        self.rx.step(self.queue, self.bytes.len());
    }
}

/// The frame that a [`Receiver`] gave last.
pub struct Lent<'a, F> {
    rx: &'a mut Receiver<F>,
    bytes: NonNull<[u8]>,
    /// As [`Frame::is_verified`].
    pub is_verified: bool,
    /// If the kernel held several segments as this one packet, the payload of each. Otherwise zero.
    pub segment_size: usize,
}

impl<F: AsFd> Lent<'_, F> {
    /// Queues the frame as [`Transmitter::push`] would. It is not copied if it lies in the UMEM that `tx` sends from.
    #[inline]
    pub fn forward(self, tx: &mut Transmitter<F>) -> bool {
        let (lane, number, len) = (&self.rx.lane, self.rx.current, self.len());
        match &lane.source {
            Source::Queues(queues, _)
                if !self.rx.was_beside && (1..=crate::MAX_TRANSMIT).contains(&len) && tx.sends_from(lane, number) =>
            {
                // The frame leaves the RX ring before it enters the TX ring, so that a kill cannot leave it in both.
                let address = tx.has_slot().then(|| queues[number].take_read(&lane.ports[number].pool)).flatten();
                address.map(|address| tx.push_received(address, len)).is_some()
            }
            _ => tx.push(len, |frame| frame.copy_from_slice(&self)),
        }
    }
}

impl<F> Deref for Lent<'_, F> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are not given back while the receiver is borrowed.
        unsafe { self.bytes.as_ref() }
    }
}

impl<F> DerefMut for Lent<'_, F> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and until then the kernel does not touch them.
        unsafe { self.bytes.as_mut() }
    }
}
