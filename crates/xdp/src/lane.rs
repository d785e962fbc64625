//! The agent's side of a lane: its sockets, and getting its frames back when it closes.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};
use sidelane_ring::Mode;
use sidelane_ring::shared::{Descriptor, Layout, Ring, TX_FRAMES};

use crate::busy;
use crate::error::Error;
use crate::queue::Queue;

/// How many milliseconds a closed lane's last frames get to complete.
const LAST_COMPLETION: u32 = 250;

/// A lane's sockets. Dropping it reclaims the lane's frames, and blocks for some milliseconds for each queue.
pub(crate) struct Lane {
    /// By queue.
    pub sockets: Vec<OwnedFd>,
    rx: Vec<Ring<Descriptor>>,
    tx: Ring<Descriptor>,
    tx_queue: usize,
    tx_frames: Range<u32>,
    queues: Arc<[Queue]>,
}

impl Lane {
    /// Opens a socket on each queue, and puts as many more frames in circulation as their RX rings hold.
    pub fn open(queues: &Arc<[Queue]>, layout: Layout, number: u32, ring: u32) -> Result<Self, Error> {
        let (tx_queue, first_frame) = layout.tx_place(number);
        let sockets = queues.iter().zip(0..).map(|(queue, index)| queue.share(ring, index == tx_queue));
        let sockets = sockets.collect::<Result<Vec<_>, _>>()?;
        let rx = sockets.iter().map(|socket| Ring::rx(socket.as_fd(), ring)).collect::<Result<_, _>>()?;
        let tx = Ring::tx(sockets[tx_queue as usize].as_fd(), TX_FRAMES)?;
        for queue in queues.iter() {
            queue.pool.grow(ring);
            queue.pool.wake(queue.anchor.as_fd());
        }
        let tx_frames = first_frame..first_frame + TX_FRAMES;
        Ok(Self { sockets, rx, tx, tx_queue: tx_queue as usize, tx_frames, queues: queues.clone() })
    }

    /// Turns on busy polling for the queues that allow it. Returns whether any does.
    pub fn prefer_busy_polling(&self, mode: Mode, budget: u16) -> bool {
        let prefer = |socket| busy::check(socket, mode).and_then(|()| busy::prefer(socket, budget));
        self.sockets.iter().map(AsFd::as_fd).filter(|socket| prefer(*socket).is_ok()).count() > 0
    }

    fn reclaim_received(&self) {
        for (queue, rx) in self.queues.iter().zip(&self.rx) {
            queue.pool.shrink(rx.size());
            rx.entries().filter_map(|index| rx.take(index)).for_each(|address| queue.pool.give_back(address));
            queue.pool.wake(queue.anchor.as_fd());
        }
    }

    fn reclaim_transmitted(&self) {
        // A forked child may keep the socket open. Nothing may be left for it to send once the frames are another's.
        let pool = &self.queues[self.tx_queue].pool;
        self.tx.entries().for_each(|index| pool.give_back(self.tx.slot(index).address.swap(u64::MAX, Relaxed)));
        for _ in 0..LAST_COMPLETION {
            if pool.reap(self.tx_frames.start, u128::MAX) == 0 {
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
        let socket = self.sockets[self.tx_queue].as_fd();
        busy::end(socket);
        self.tx.flush(socket);
        await_running_programs();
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
