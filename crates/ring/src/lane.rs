//! What the three handles of a lane share.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::grant::Grant;
use crate::mapped::MappedRing;
use crate::queues::{Port, Queue, find_watched};
use crate::shared::{Board, Gauges, LaneWords, Shared};

pub(crate) struct Lane<F> {
    pub source: Source,
    /// Beside queues, a mapped ring has the frames that are copied at tcx even then: those with a note.
    pub beside: Option<MappedRing>,
    /// One for each of the source's queues. In `tc` mode, just the one that sends.
    pub ports: Box<[Port<F>]>,
    /// Which of them sends.
    pub tx_port: usize,
    /// Readable when a sleeper should wake.
    pub waker: Option<F>,
    /// In `tc` mode, an epoll set with the agent's wake-up socket. It is not readable, but makes a `poll` look again.
    pub wakeups: Option<F>,
    pub board: Arc<Shared<Board>>,
    pub grant: Grant,
    /// For busy polling: whether a frame has been read since the rings were last found empty.
    pub has_read: AtomicBool,
}

/// Where a lane's frames arrive.
pub(crate) enum Source {
    Mapped(MappedRing),
    Queues(Box<[Queue]>, Shared<Gauges>),
    Nowhere,
}

impl<F> Lane<F> {
    #[inline]
    pub fn words(&self) -> &LaneWords {
        &self.board.lanes[self.grant.lane as usize]
    }

    /// Its mapped ring, in any mode.
    #[inline]
    pub fn mapped(&self) -> Option<&MappedRing> {
        if let Source::Mapped(ring) = &self.source { Some(ring) } else { self.beside.as_ref() }
    }

    /// Whether the agent has taken the lane back, so that its frames and gauges may be another's.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.words().tenancy.load(Relaxed) != self.grant.tenancy
    }
}

impl<F: AsFd> Lane<F> {
    /// The first queue from `start` on that has a frame, if need be after a run of the driver.
    #[inline(always)]
    pub fn find_frame(&self, queues: &[Queue], start: usize, is_spin: bool) -> Option<usize> {
        let has_frame = |number: usize| match is_spin {
            true => queues[number].awaits_frame(&self.ports[number].umem),
            false => queues[number].unread() != 0,
        };
        match find_watched(self.words(), queues.len(), start, has_frame) {
            None if self.grant.busy_polls => self.find_by_polling(queues, start),
            found => found,
        }
    }

    /// Preferred busy polling: the thread that waits runs the NIC's driver, in place of an interrupt.
    #[inline(never)]
    fn find_by_polling(&self, queues: &[Queue], start: usize) -> Option<usize> {
        // The first look after a frame is spared, since the answer to that frame has yet to go out.
        if self.has_read.load(Relaxed) {
            self.has_read.store(false, Relaxed);
            return None;
        }
        // An idle queue keeps its interrupt, and costs no system call.
        self.ports[self.tx_port].run_driver();
        find_watched(self.words(), queues.len(), start, |number| {
            if number != self.tx_port {
                self.ports[number].run_driver();
            }
            queues[number].unread() != 0
        })
    }

    /// Whether there is a frame. A spin also fetches ahead.
    #[inline(always)]
    pub fn has_frame(&self, is_spin: bool) -> bool {
        match &self.source {
            Source::Mapped(ring) if is_spin => ring.awaits_frame(),
            Source::Mapped(ring) => ring.has_frame(),
            Source::Queues(queues, _) => {
                self.beside.as_ref().is_some_and(MappedRing::has_frame) || self.find_frame(queues, 0, is_spin).is_some()
            }
            Source::Nowhere => false,
        }
    }
}
