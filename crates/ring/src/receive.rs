//! Reading frames, and giving them back.

mod peek;

use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use rustix::net::xdp::XdpDescOptions;

pub use self::peek::Peeked;
use crate::lane::{Lane, Queue};
use crate::shared::{FRAME, Gauge};
use crate::{MAX_RECEIVE, Mode, Transmitter};

/// How many frames one queue may give before the others get a turn.
const TURN: u32 = 16;

/// The kernel's `XDP_PACKET_HEADROOM`: where in its frame a packet starts.
const HEADROOM: usize = 256;

/// The receiving side of a lane.
pub struct Receiver<F> {
    lane: Arc<Lane<F>>,
    accounts: Box<[Account]>,
    /// The queue to look at first, and how many frames it has given in a row.
    current: usize,
    streak: u32,
    /// A bit for each queue with frames that were read and not given back.
    owing: u64,
    /// An eighth of a ring: how many frames may be held, and how far a limit may lag.
    batch: u32,
    joined: Box<[u8]>,
}

/// What the receiver remembers about one RX ring.
struct Account {
    /// The index of the first descriptor that has not been given back.
    returned: u32,
    /// What `returned` was when the gauge's limit last moved.
    announced: u32,
    /// How far the gauge's count is ahead of the ring's producer, because of packets that the kernel dropped.
    drift: u32,
}

impl<F> Receiver<F> {
    pub(crate) fn new(lane: Arc<Lane<F>>) -> Self {
        let starts = lane.queues.iter().map(|queue| queue.cursor.load(Relaxed));
        let accounts = starts.map(|start| Account { returned: start, announced: start, drift: 0 }).collect();
        let (batch, joined) = (lane.grant.ring.div_ceil(8), vec![0; MAX_RECEIVE].into());
        Self { lane, accounts, current: 0, streak: 0, owing: 0, batch, joined }
    }
}

impl<F: AsFd> Receiver<F> {
    /// The next whole frame from any queue.
    #[inline(always)]
    pub fn receive(&mut self) -> Option<&[u8]> {
        // SAFETY: the bytes are in the UMEM or in `joined`, and are not reused before the next call.
        self.advance().map(|(frame, _)| unsafe { frame.as_ref() })
    }

    /// As [`Self::receive`], for a frame that may be changed and sent on.
    #[inline]
    pub fn lend(&mut self) -> Option<Lent<'_, F>> {
        self.advance().map(|(bytes, is_joined)| Lent { rx: self, bytes, is_joined })
    }

    /// Steps over the next whole frame. Gives its bytes, and whether they were joined from several descriptors.
    #[inline(always)]
    fn advance(&mut self) -> Option<(NonNull<[u8]>, bool)> {
        // Each round takes a descriptor, and only damaged ones make another round.
        for _ in 0..self.lane.grant.ring {
            let (number, unread) = self.choose_or_poll()?;
            let cursor = self.step(number);
            let queue = &self.lane.queues[number];
            let (bytes, is_joined) = describe(queue, cursor);
            if let Some(frame) = if is_joined { join(queue, bytes, unread - 1, &mut self.joined) } else { bytes } {
                return Some((frame, is_joined));
            }
        }
        None
    }

    /// Steps over the next descriptor of a queue, and gives its index.
    #[inline(always)]
    fn step(&mut self, number: usize) -> u32 {
        let cursor = self.lane.queues[number].cursor.load(Relaxed);
        if cursor.wrapping_sub(self.accounts[number].returned) >= self.batch {
            self.give_back(number);
        }
        self.owing |= 1 << number;
        self.lane.queues[number].cursor.store(cursor.wrapping_add(1), Relaxed);
        cursor
    }

    /// Gives back the frames that were read, and prepares for the next. Call it after a kick and before a wait.
    #[inline]
    pub fn recycle(&mut self) {
        while self.owing != 0 {
            self.give_back(self.owing.trailing_zeros() as usize);
        }
        if self.lane.words().refused.load(Relaxed) != 0 {
            self.correct_drift();
        }
    }

    /// A queue that has descriptors to read, and how many.
    #[inline(always)]
    fn choose(&mut self) -> Option<(usize, u32)> {
        let queues = &self.lane.queues;
        if let [only] = &**queues {
            return Some((0, only.unread())).filter(|(_, unread)| *unread != 0);
        }
        for _ in 0..queues.len() + usize::from(self.streak >= TURN) {
            if self.streak < TURN {
                let unread = queues[self.current].unread();
                if unread != 0 {
                    self.streak += 1;
                    return Some((self.current, unread));
                }
            }
            self.streak = 0;
            self.current = if self.current + 1 == queues.len() { 0 } else { self.current + 1 };
        }
        None
    }

    #[inline(always)]
    fn choose_or_poll(&mut self) -> Option<(usize, u32)> {
        match self.choose() {
            None if self.lane.grant.busy_polls => self.choose_after_polling(),
            chosen => chosen,
        }
    }

    #[inline(never)]
    fn choose_after_polling(&mut self) -> Option<(usize, u32)> {
        if self.lane.run_driver() { self.choose() } else { None }
    }

    fn give_back(&mut self, number: usize) {
        self.owing &= !(1 << number);
        let (queue, account) = (&self.lane.queues[number], &mut self.accounts[number]);
        let cursor = queue.cursor.load(Relaxed);
        let last_len = queue.rx.slot(cursor.wrapping_sub(1)).len.load(Relaxed) as usize;
        while account.returned != cursor {
            if let Some(address) = queue.rx.take(account.returned) {
                queue.pool.give_back(address);
            }
            account.returned = account.returned.wrapping_add(1);
        }
        if self.lane.grant.mode == Mode::ZeroCopy {
            queue.pool.wake(self.lane.sockets[number].as_fd());
        } else {
            let expected = (queue.pool.upcoming() as usize).wrapping_add(HEADROOM);
            queue.expected.store(expected, Relaxed);
            // A frame has left the caches since its last turn, and the kernel would wait for memory to write it.
            (0..last_len.min(FRAME)).step_by(64).for_each(|line| queue.umem.prefetch(expected.wrapping_add(line)));
        }
        if cursor.wrapping_sub(account.announced) >= self.batch {
            self.move_limit(number, false);
        }
    }

    #[cold]
    fn correct_drift(&mut self) {
        if !self.lane.is_closed() && self.lane.words().refused.swap(0, AcqRel) != 0 {
            (0..self.accounts.len()).for_each(|number| self.move_limit(number, true));
        }
    }

    /// Tells the XDP program how much room a ring has.
    ///
    /// Packets that are counted and not yet in the ring look like drift, and believing in too much of it would
    /// overfill the ring. So the estimate falls at any time, but rises only after a datagram was `refused`.
    fn move_limit(&mut self, number: usize, refused: bool) {
        let (lane, account) = (&*self.lane, &mut self.accounts[number]);
        if lane.is_closed() {
            return;
        }
        let (rx, gauge) = (&lane.queues[number].rx, &lane.board.gauges[lane.grant.lane as usize][number]);
        let produced = rx.producer().load(Acquire);
        let drift = gauge.redirected.load(Acquire).wrapping_sub(produced);
        if refused || drift.wrapping_sub(account.drift).cast_signed() < 0 {
            account.drift = drift;
        }
        account.announced = account.returned;
        gauge.limit.store(account.returned.wrapping_add(account.drift).wrapping_add(Gauge::room(rx.size())), Release);
    }
}

/// The frame that a [`Receiver`] gave last.
pub struct Lent<'a, F> {
    rx: &'a mut Receiver<F>,
    bytes: NonNull<[u8]>,
    is_joined: bool,
}

impl<F: AsFd> Lent<'_, F> {
    /// Queues the frame as [`Transmitter::push`] would. It is not copied if it lies in one piece in the UMEM that `tx`
    /// sends from.
    #[inline]
    pub fn forward(self, tx: &mut Transmitter<F>) -> bool {
        let (number, len) = (self.rx.current, self.len());
        if self.is_joined || len == 0 || !tx.sends_from(&self.rx.lane, number) {
            return tx.push(len, |frame| frame.copy_from_slice(&self));
        }
        if !tx.has_slot() {
            return false;
        }
        // The frame leaves the RX ring before it enters the TX ring, so that a kill cannot leave it in both.
        let (queue, account) = (&self.rx.lane.queues[number], &mut self.rx.accounts[number]);
        let (cursor, mut newest) = (queue.cursor.load(Relaxed), None);
        while account.returned != cursor {
            if let Some(earlier) = std::mem::replace(&mut newest, queue.rx.take(account.returned)) {
                queue.pool.give_back(earlier);
            }
            account.returned = account.returned.wrapping_add(1);
        }
        newest.map(|address| tx.push_received(address, len)).is_some()
    }
}

impl<F> Deref for Lent<'_, F> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are in the UMEM or in `joined`, and are not reused while the receiver is borrowed.
        unsafe { self.bytes.as_ref() }
    }
}

impl<F> DerefMut for Lent<'_, F> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the kernel does not touch a frame between the RX ring and the fill ring.
        unsafe { self.bytes.as_mut() }
    }
}

/// The bytes of a descriptor unless it is damaged, and whether its packet goes on.
#[inline(always)]
fn describe(queue: &Queue, cursor: u32) -> (Option<NonNull<[u8]>>, bool) {
    let descriptor = queue.rx.slot(cursor);
    let (address, len) = (descriptor.address.load(Relaxed), descriptor.len.load(Relaxed) as usize);
    let bytes = queue.umem.bytes(address, len).filter(|_| len <= FRAME);
    (bytes, descriptor.options.load(Relaxed) & XdpDescOptions::XDP_PKT_CONTD.bits() != 0)
}

/// Copies a chain of descriptors into `joined`. The kernel publishes whole packets, so a chain that does not end
/// within the `unread` descriptors after its `first` is damaged.
fn join(queue: &Queue, first: Option<NonNull<[u8]>>, unread: u32, joined: &mut [u8]) -> Option<NonNull<[u8]>> {
    let mut append = |len: Option<usize>, bytes: Option<NonNull<[u8]>>| {
        let (start, bytes) = (len?, bytes?);
        // SAFETY: the bytes are in the UMEM, in a frame that has not been given back.
        joined.get_mut(start..start + bytes.len())?.copy_from_slice(unsafe { bytes.as_ref() });
        Some(start + bytes.len())
    };
    let mut len = append(Some(0), first);
    for _ in 0..unread.min(queue.rx.size()) {
        let cursor = queue.cursor.load(Relaxed);
        queue.cursor.store(cursor.wrapping_add(1), Relaxed);
        let (bytes, goes_on) = describe(queue, cursor);
        len = append(len, bytes);
        if !goes_on {
            return Some(NonNull::from(&mut joined[..len?]));
        }
    }
    None
}
