//! Opening a lane, and watching it from any thread.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustix::net::sockopt::xdp_statistics;

use crate::shared::{Descriptor, LANES, LARGEST_PAGE, LaneWords, Mapping, Pool, QUEUES, Ring, SharedBoard, TX_FRAMES};
use crate::{Error, Grant, Receiver, Transmitter};

/// The three handles of a lane. Its memory stays mapped until the last of them is dropped.
///
/// A forked child inherits none of the memory: it may drop the handles, and do nothing else with them.
pub struct Rings<F> {
    /// Receives.
    pub rx: Receiver<F>,
    /// Transmits.
    pub tx: Transmitter<F>,
    /// Looks on, without a lock.
    pub watch: Watch<F>,
}

/// Maps the lane that `grant` describes. Each AF_XDP socket is wrapped by `keep`; the other descriptors are closed.
pub fn open<F: AsFd>(grant: &Grant, fds: Vec<OwnedFd>, mut keep: impl FnMut(OwnedFd) -> F) -> Result<Rings<F>, Error> {
    let layout = grant.layout;
    if grant.lane >= LANES || grant.queues > QUEUES || !layout.is_valid() || layout.tx_queues > grant.queues {
        return Err(Error::Grant("its numbers are out of range"));
    }
    if fds.len() != 1 + 2 * grant.queues as usize {
        return Err(Error::Grant("it came with the wrong number of descriptors"));
    }
    let board = Arc::new(SharedBoard::map(fds[0].as_fd())?);
    let map_queue = |(pair, queue): (&[OwnedFd], u32)| {
        let (umem, socket) = (pair[0].as_fd(), pair[1].as_fd());
        // Touching a mapping beyond the end of its file would raise SIGBUS.
        let size = rustix::fs::fstat(umem).map_or(0, |stat| stat.st_size as usize);
        if size < layout.bytes() {
            return Err(Error::Grant("a UMEM is smaller than its layout"));
        }
        // Huge pages are advised on and unmapped only whole, and the file ends with the last of them.
        let len = size.min(layout.bytes().next_multiple_of(LARGEST_PAGE));
        let umem = Mapping::new(umem, 0, len).map_err(|errno| Error::Map("a UMEM", errno))?;
        Ok(Queue::new(Ring::rx(socket, grant.ring)?, umem, Pool::map(socket, board.clone(), queue, layout)?))
    };
    let queues = fds[1..].chunks(2).zip(0..).map(map_queue).collect::<Result<_, _>>()?;
    let tx = Ring::tx(fds[2 + 2 * layout.tx_place(grant.lane).0 as usize].as_fd(), TX_FRAMES)?;
    let sockets: Vec<_> = fds.into_iter().skip(2).step_by(2).collect();
    let sockets = sockets.into_iter().map(&mut keep).collect();
    Ok(Rings::new(Lane { queues, board, sockets, grant: grant.clone(), read_at_last_look: 0.into() }, tx))
}

impl<F> Rings<F> {
    fn new(lane: Lane<F>, tx: Ring<Descriptor>) -> Self {
        let lane = Arc::new(lane);
        Self { rx: Receiver::new(lane.clone()), tx: Transmitter::new(lane.clone(), tx), watch: Watch(lane) }
    }
}

/// What the three handles share.
pub(crate) struct Lane<F> {
    pub queues: Box<[Queue]>,
    pub board: Arc<SharedBoard>,
    pub sockets: Box<[F]>,
    pub grant: Grant,
    /// For busy polling: the sum of the cursors when the rings were last found empty.
    pub read_at_last_look: AtomicU32,
}

impl<F> Lane<F> {
    #[inline]
    pub fn words(&self) -> &LaneWords {
        &self.board.lanes[self.grant.lane as usize]
    }

    /// Whether the agent has taken the lane back, so that its frames and gauges may be another's.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.words().tenancy.load(Relaxed) != self.grant.tenancy
    }
}

/// The lane's part of one queue.
pub(crate) struct Queue {
    pub rx: Ring<Descriptor>,
    /// The index of the next descriptor to read. The ring's own consumer follows when frames are recycled.
    pub cursor: AtomicU32,
    /// Where in the UMEM the next frame is expected.
    pub expected: AtomicUsize,
    pub umem: Mapping,
    pub pool: Pool,
}

impl Queue {
    fn new(rx: Ring<Descriptor>, umem: Mapping, pool: Pool) -> Self {
        // Until there is a guess, point at headroom that nothing writes.
        let expected = AtomicUsize::new(pool.first_rx_address());
        Self { cursor: rx.consumer().load(Acquire).into(), expected, rx, umem, pool }
    }

    /// How many descriptors are unread.
    #[inline(always)]
    pub fn unread(&self) -> u32 {
        let cursor = self.cursor.load(Relaxed);
        // Another core writes the frame, the descriptor and the producer, in that order. A spin that asks for all
        // three waits for them together, which saves 200 to 300 ns on a veth.
        let expected = self.expected.load(Relaxed);
        self.umem.prefetch(expected);
        self.umem.prefetch(expected.wrapping_add(64));
        self.rx.prefetch(cursor);
        self.rx.producer().load(Acquire).wrapping_sub(cursor)
    }
}

/// Looks at a lane without a lock.
pub struct Watch<F>(Arc<Lane<F>>);

impl<F> Clone for Watch<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: AsFd> Watch<F> {
    /// Whether [`Receiver::receive`] would give a frame. Under busy polling, looking again and again runs the driver.
    #[inline]
    pub fn pending(&self) -> bool {
        self.0.finds(|queue| queue.unread() != 0)
    }

    /// How many packets the kernel has dropped for want of room in the rings, or of a frame. It asks each queue.
    pub fn dropped(&self) -> u64 {
        let counts = self.0.sockets.iter().filter_map(|socket| xdp_statistics(socket).ok());
        counts.map(|counts| counts.rx_dropped + counts.rx_ring_full.unwrap_or(0)).sum()
    }
}

impl<F> Watch<F> {
    /// The sockets to sleep on. After [`Receiver::recycle`], `POLLIN` means that a frame is pending.
    #[inline]
    pub fn sockets(&self) -> &[F] {
        &self.0.sockets
    }

    /// Rings to take the place of this lane's, which have no queue or socket, receive nothing and refuse to send.
    ///
    /// A queue cannot be bound anew while any process has one of its sockets open or mapped.
    pub fn vacant(&self) -> Result<Rings<F>, Error> {
        let tx = Ring::anonymous(1).map_err(|errno| Error::Map("a TX ring", errno))?;
        let grant = Grant { queues: 0, busy_polls: false, ..self.0.grant.clone() };
        let (queues, sockets, board) = (Box::default(), Box::default(), self.0.board.clone());
        Ok(Rings::new(Lane { queues, board, sockets, grant, read_at_last_look: 0.into() }, tx))
    }

    /// A latch: the count of packets passed to the kernel. While it is not zero, datagrams are not redirected.
    #[inline]
    pub fn latch(&self, index: u32) -> Option<&AtomicU32> {
        self.0.board.latches.get(index as usize)
    }

    /// How many TCP packets for this lane were passed to the kernel. Their flows' latches were counted up first.
    #[inline]
    pub fn missed(&self) -> u32 {
        self.0.words().missed.load(Acquire)
    }
}

#[cfg(test)]
mod tests;
