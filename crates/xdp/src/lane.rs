//! The agent's side of a lane: its rings and sockets, and getting its frames back when it closes.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};
use sidelane_ring::shared::{Descriptor, Gauge, Gauges, LaneWords, Layout, Ring, Shared, TX_FRAMES};

use crate::busy;
use crate::error::Error;
use crate::mapped::{Arrays, Entry};
use crate::queue::Queue;
use crate::wakeup::Wakeup;

/// How many milliseconds a closed lane's last frames get to complete.
const LAST_COMPLETION: u32 = 250;

/// A queue loses its frames if this many were redirected to it and none has arrived after [`LOOKS`] looks.
const LOST: u32 = 3;
const LOOKS: u32 = 5;

/// A lane's sockets. Dropping it reclaims the lane's frames, and blocks for some milliseconds for each queue.
pub(crate) struct Lane {
    /// By queue. In `tc` mode, just the one that sends.
    pub sockets: Vec<OwnedFd>,
    pub ring: Entry<2>,
    /// In `tc` mode. An AF_XDP socket wakes its sleepers itself.
    pub wakeup: Option<Wakeup>,
    source: Source,
    tx: Ring<Descriptor>,
    tx_queue: usize,
    tx_frames: Range<u32>,
    queues: Arc<[Queue]>,
}

enum Source {
    Mapped,
    Queues(Vec<Rx>, Shared<Gauges>),
}

/// An RX ring, and how its producer keeps up with its gauge.
struct Rx {
    ring: Ring<Descriptor>,
    /// Both counts as they were when the producer was last seen to move.
    produced: u32,
    redirected: u32,
    looks: u32,
}

impl Lane {
    /// Opens a socket that sends, and makes a mapped ring.
    pub fn with_ring(queues: &Arc<[Queue]>, layout: Layout, number: u32, rings: &Arrays<2>) -> Result<Self, Error> {
        let socket = queues[layout.tx_place(number).0 as usize].share(None, true)?;
        let tx = Ring::tx(socket.as_fd(), TX_FRAMES)?;
        // Last, since undoing it blocks.
        let ring = rings.add_ring(number)?;
        Ok(Self::new(queues, layout.tx_place(number), vec![socket], (ring, Source::Mapped), tx))
    }

    /// Opens a socket on each queue, and puts as many more frames in circulation as their RX rings hold.
    pub fn with_sockets(
        queues: &Arc<[Queue]>,
        layout: Layout,
        number: u32,
        ring: u32,
        (gauges, rings): (BorrowedFd<'_>, &Arrays<2>),
    ) -> Result<Self, Error> {
        let tx_queue = layout.tx_place(number).0;
        let sockets = queues.iter().zip(0..).map(|(queue, index)| queue.share(Some(ring), index == tx_queue));
        let sockets = sockets.collect::<Result<Vec<_>, _>>()?;
        let map =
            |socket: &OwnedFd| Ok(Rx { ring: Ring::rx(socket.as_fd(), ring)?, produced: 0, redirected: 0, looks: 0 });
        let rx = sockets.iter().map(map).collect::<Result<_, Error>>()?;
        let tx = Ring::tx(sockets[tx_queue as usize].as_fd(), TX_FRAMES)?;
        let gauges = Shared::<Gauges>::map(gauges, number, "the gauges")?;
        let mapped = rings.add_ring(number)?;
        for (queue, gauge) in queues.iter().zip(&gauges.0) {
            gauge.redirected.store(0, Release);
            gauge.limit.store(Gauge::room(ring), Release);
            queue.pool.grow(ring);
            queue.wake();
        }
        Ok(Self::new(queues, layout.tx_place(number), sockets, (mapped, Source::Queues(rx, gauges)), tx))
    }

    fn new(
        queues: &Arc<[Queue]>,
        (tx_queue, tx_frames): (u32, Range<u32>),
        sockets: Vec<OwnedFd>,
        (ring, source): (Entry<2>, Source),
        tx: Ring<Descriptor>,
    ) -> Self {
        Self { sockets, ring, wakeup: None, source, tx, tx_queue: tx_queue as usize, tx_frames, queues: queues.clone() }
    }

    /// Each socket after the file of its UMEM.
    pub fn ports(&self) -> impl Iterator<Item = &OwnedFd> {
        let first = if matches!(self.source, Source::Mapped) { self.tx_queue } else { 0 };
        self.queues[first..].iter().zip(&self.sockets).flat_map(|(queue, socket)| [&queue.memory.file, socket])
    }

    /// Turns on busy polling. Returns whether any queue allows it.
    pub fn prefer_busy_polling(&self, budget: u16) -> bool {
        self.sockets.iter().filter(|socket| busy::prefer(socket.as_fd(), budget).is_ok()).count() > 0
    }

    /// Spares the lane's spins the queues that have had nothing for it since the last call.
    pub fn forget_idle_queues(&self, words: &LaneWords) {
        if let Source::Queues(rx, _) = &self.source {
            words.forget_idle(|number| rx.get(number).is_some_and(|rx| rx.ring.entries().len() > 0));
        }
    }

    /// Looks whether the kernel drops what the XDP program redirects, as it does without a count on some drivers.
    pub fn is_losing_frames(&mut self) -> bool {
        let Source::Queues(rx, gauges) = &mut self.source else { return false };
        for (rx, gauge) in rx.iter_mut().zip(&gauges.0) {
            let (produced, redirected) = (rx.ring.producer().load(Acquire), gauge.redirected.load(Acquire));
            if produced != rx.produced {
                (rx.produced, rx.redirected, rx.looks) = (produced, redirected, 0);
            }
            rx.looks += u32::from(redirected.wrapping_sub(rx.redirected) >= LOST);
        }
        rx.iter().any(|rx| rx.looks >= LOOKS)
    }

    fn reclaim_received(&self) {
        let Source::Queues(rx, _) = &self.source else { return };
        await_running_programs();
        for (queue, Rx { ring, .. }) in self.queues.iter().zip(rx) {
            queue.pool.shrink(ring.size());
            ring.entries().filter_map(|index| ring.take(index)).for_each(|address| queue.pool.give_back(address));
            queue.wake();
        }
    }

    fn reclaim_transmitted(&self) {
        // A forked child may keep the socket open. Nothing may be left for it to send once the frames are another's.
        let pool = &self.queues[self.tx_queue].pool;
        self.tx.entries().for_each(|index| pool.give_back(self.tx.slot(index).address.swap(u64::MAX, Relaxed)));
        for _ in 0..LAST_COMPLETION {
            if pool.reap(self.tx_frames.start, u128::MAX >> (TX_FRAMES - self.tx_frames.len() as u32)) == 0 {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
        self.tx_frames.clone().for_each(|frame| pool.write_off(frame));
    }
}

impl Drop for Lane {
    /// The sockets must be out of the XDP program's map by now.
    fn drop(&mut self) {
        let socket = self.sockets.get(self.tx_queue).unwrap_or(&self.sockets[0]).as_fd();
        busy::end(socket);
        self.tx.flush(socket);
        self.reclaim_received();
        self.reclaim_transmitted();
    }
}

/// Returns once every XDP program that is running now has finished and published its frames.
fn await_running_programs() {
    // This command waits for an RCU grace period. A kernel with `nohz_full` refuses it.
    if membarrier(MembarrierCommand::Global).is_err() {
        thread::sleep(Duration::from_millis(50));
    }
}
