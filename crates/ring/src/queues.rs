//! A lane's AF_XDP sockets, one on each queue: reading their frames, and giving them back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::net::{RecvFlags, recv};

use crate::shared::{Descriptor, FRAME, Gauge, HEADROOM, LaneWords, Mapping, Pool, Ring};

/// Means nothing to an epoll set, so it can tell ours from a program's.
const MARK: OFlags = OFlags::APPEND;

/// One descriptor to sleep on for all of a lane's sockets.
///
/// Each `poll` of a zero-copy socket wakes its driver, by an interrupt on most. An epoll set polls only the sockets that
/// have had frames.
pub fn new_epoll() -> rustix::io::Result<OwnedFd> {
    let set = epoll::create(CreateFlags::CLOEXEC)?;
    fcntl_setfl(&set, MARK).map(|()| set)
}

pub(crate) fn fill_epoll<'a>(
    set: impl AsFd,
    mut sockets: impl Iterator<Item = BorrowedFd<'a>>,
) -> rustix::io::Result<()> {
    sockets.try_for_each(|socket| epoll::add(&set, socket, EventData::new_u64(0), EventFlags::IN))
}

/// Whether an epoll set is a lane's, and so holds none of the program's sockets.
pub fn is_lane_epoll(set: BorrowedFd<'_>) -> bool {
    fcntl_getfl(set).is_ok_and(|flags| flags.contains(MARK))
}

/// A lane's socket on one queue, and that queue's frames.
pub(crate) struct Port<F> {
    pub socket: F,
    pub umem: Mapping,
    pub pool: Pool,
}

impl<F: AsFd> Port<F> {
    /// Under preferred busy polling, has the driver take what the NIC holds.
    pub fn run_driver(&self) {
        // AF_XDP ignores `PEEK`. It protects a socket that the application has just put at this number. The call fails
        // only on a link that is down.
        let _ = recv(&self.socket, &mut [0u8; 0], RecvFlags::DONTWAIT | RecvFlags::PEEK);
    }
}

/// The RX ring of a [`Port`]. Only the lane's receiver writes these words.
pub(crate) struct Queue {
    pub rx: Ring<Descriptor>,
    /// The index of the next descriptor to read. The ring's own consumer follows when frames are recycled.
    pub cursor: AtomicU32,
    /// Where in the UMEM the next frame is expected.
    expected: AtomicUsize,
    /// The index of the first descriptor that has not been given back.
    returned: AtomicU32,
    /// What `returned` was when the gauge's limit last moved.
    announced: AtomicU32,
    /// How far the gauge's count is ahead of the ring's producer, because of frames that the kernel dropped.
    drift: AtomicU32,
}

impl Queue {
    pub fn new(rx: Ring<Descriptor>, pool: &Pool) -> Self {
        let start = || rx.consumer().load(Acquire).into();
        // Until there is a guess, point at headroom that nothing writes.
        let expected = pool.first_rx_address().into();
        Self { cursor: start(), returned: start(), announced: start(), drift: 0.into(), expected, rx }
    }

    #[inline(always)]
    pub fn unread(&self) -> u32 {
        self.rx.producer().load(Acquire).wrapping_sub(self.cursor.load(Relaxed))
    }

    /// Whether there is a frame, for a spin.
    #[inline(always)]
    pub fn awaits_frame(&self, umem: &Mapping) -> bool {
        // Another core writes the frame, the descriptor and the producer, in that order. A spin that asks for all
        // three waits for them together, which saves 200 to 300 ns on a veth.
        let expected = self.expected.load(Relaxed);
        umem.prefetch(expected);
        umem.prefetch(expected.wrapping_add(64));
        self.rx.prefetch(self.cursor.load(Relaxed));
        self.unread() != 0
    }

    /// The bytes of the next descriptor. A damaged one has none.
    #[inline(always)]
    pub fn frame(&self, umem: &Mapping) -> NonNull<[u8]> {
        let descriptor = self.rx.slot(self.cursor.load(Relaxed));
        let (address, len) = (descriptor.address.load(Relaxed), descriptor.len.load(Relaxed) as usize);
        let none = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        umem.bytes(address, len).filter(|_| len <= 2 * FRAME).unwrap_or(none)
    }

    /// Whether an eighth of the ring has been read since `mark`: that many frames may be held, and a limit may lag so far.
    #[inline(always)]
    fn is_far_from(&self, mark: &AtomicU32) -> bool {
        self.cursor.load(Relaxed).wrapping_sub(mark.load(Relaxed)) >= self.rx.size().div_ceil(8)
    }

    #[inline(always)]
    pub fn holds_too_many(&self) -> bool {
        self.is_far_from(&self.returned)
    }

    #[inline]
    pub fn is_limit_behind(&self) -> bool {
        self.is_far_from(&self.announced)
    }

    #[inline(always)]
    pub fn step(&self) {
        self.cursor.store(self.cursor.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Takes the frames that were read off the ring. Gives back all but the newest, whose address it returns.
    #[inline]
    pub fn take_read(&self, pool: &Pool) -> Option<u64> {
        let (cursor, mut index, mut newest) = (self.cursor.load(Relaxed), self.returned.load(Relaxed), None);
        while index != cursor {
            if let Some(earlier) = std::mem::replace(&mut newest, self.rx.take(index)) {
                pool.give_back(earlier);
            }
            index = index.wrapping_add(1);
        }
        self.returned.store(cursor, Relaxed);
        newest
    }

    /// In copy mode: fetches the frame that the kernel will write next, as far as the last one was long. It has left
    /// the caches since its last turn, and the kernel would wait for memory.
    #[inline]
    pub fn expect_next<F>(&self, port: &Port<F>) {
        let last_len = self.rx.slot(self.cursor.load(Relaxed).wrapping_sub(1)).len.load(Relaxed) as usize;
        let expected = (port.pool.upcoming() as usize).wrapping_add(HEADROOM);
        self.expected.store(expected, Relaxed);
        (0..last_len.min(FRAME)).step_by(64).for_each(|line| port.umem.prefetch(expected.wrapping_add(line)));
    }

    /// Tells the XDP program how much room the ring has.
    ///
    /// Frames that are counted and not yet in the ring look like drift, and believing in too much of it would
    /// overfill the ring. So the estimate falls at any time, but rises only after a frame was `refused`.
    pub fn move_limit(&self, gauge: &Gauge, refused: bool) {
        let produced = self.rx.producer().load(Acquire);
        let drift = gauge.redirected.load(Acquire).wrapping_sub(produced);
        if refused || drift.wrapping_sub(self.drift.load(Relaxed)).cast_signed() < 0 {
            self.drift.store(drift, Relaxed);
        }
        let returned = self.returned.load(Relaxed);
        self.announced.store(returned, Relaxed);
        let limit = returned.wrapping_add(self.drift.load(Relaxed)).wrapping_add(Gauge::room(self.rx.size()));
        gauge.limit.store(limit, Release);
    }
}

/// The first of `count` queues, from `start` on and then from zero, that is not idle and that is `wanted`.
#[inline(always)]
pub(crate) fn find_watched(
    words: &LaneWords,
    count: usize,
    start: usize,
    wanted: impl Fn(usize) -> bool,
) -> Option<usize> {
    if count == 1 {
        return wanted(0).then_some(0);
    }
    let mut earlier = None;
    for word in 0..count.div_ceil(64) {
        let mut bits = words.watched(word);
        while bits != 0 {
            let number = 64 * word + bits.trailing_zeros() as usize;
            bits &= bits - 1;
            if number < count && (number >= start || earlier.is_none()) && wanted(number) {
                if number >= start {
                    return Some(number);
                }
                earlier = Some(number);
            }
        }
    }
    earlier
}
