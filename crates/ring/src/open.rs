//! Opening a lane.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use sidelane_flow::Mode;

use crate::error::Error;
use crate::grant::Grant;
use crate::lane::{Lane, Source};
use crate::mapped::MappedRing;
use crate::queues::{Port, Queue, fill_epoll, new_epoll};
use crate::receive::Receiver;
use crate::shared::{
    Board, Descriptor, FRAME, LARGEST_PAGE, Layout, Mapping, Pool, QUEUES, Ring, Shared, TX_FRAMES, XDP_LANES,
};
use crate::transmit::Transmitter;
use crate::watch::Watch;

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

/// Every descriptor that a lane needs. Mapping it takes no further one, so any thread may do that.
pub struct Descriptors<F> {
    granted: Vec<F>,
    set: F,
}

impl<F> Descriptors<F> {
    /// Of those that came with a grant, each wrapped by `keep`.
    pub fn new(fds: Vec<OwnedFd>, mut keep: impl FnMut(OwnedFd) -> F) -> Result<Self, Error> {
        let granted = fds.into_iter().map(&mut keep).collect();
        Ok(Self { granted, set: keep(new_epoll().map_err(Error::Epoll)?) })
    }

    /// Takes out the last that came with the grant.
    pub fn pop(&mut self) -> Result<F, Error> {
        self.granted.pop().ok_or(Error::Grant("it came with too few descriptors"))
    }
}

/// Maps the lane that `grant` describes, with the descriptors that came with it.
pub fn open(grant: &Grant, fds: Vec<OwnedFd>) -> Result<Rings<OwnedFd>, Error> {
    map(grant, Descriptors::new(fds, |fd| fd)?, None)
}

/// As [`open`], for a lane that may also read a `group_ring`. The descriptors that it has no further use for are closed.
pub fn map<F: AsFd>(
    grant: &Grant,
    Descriptors { granted: fds, set }: Descriptors<F>,
    group_ring: Option<F>,
) -> Result<Rings<F>, Error> {
    let (layout, is_tc) = (grant.layout, grant.mode == Mode::Tc);
    let queues = if is_tc { 0..=0 } else { layout.tx_queues..=QUEUES };
    if !layout.is_valid() || grant.lane >= layout.lanes || !queues.contains(&grant.queues) {
        return Err(Error::Grant("its numbers are out of range"));
    }
    let (tx_queue, tx_frames) = layout.tx_place(grant.lane);
    let mut fds = fds.into_iter();
    let mut next = || fds.next().ok_or(Error::Grant("it came with too few descriptors"));
    let (board, ledgers) = (next()?, next()?);
    let board = Arc::new(Shared::map(board.as_fd(), 0, "the board")?);
    let map_port = |umem: F, socket: F, queue| {
        let (umem, pool) =
            (map_umem(umem.as_fd(), layout)?, Pool::map(socket.as_fd(), ledgers.as_fd(), queue, layout)?);
        Ok::<_, Error>(Port { socket, umem, pool })
    };
    let (ring, bell) = (next()?, next()?);
    let mut ring = MappedRing::map(ring.as_fd(), bell.as_fd()).map_err(|errno| Error::Map("the ring", errno))?;
    group_ring.map_or(Ok(()), |group| ring.join(group.as_fd())).map_err(|errno| Error::Map("the group ring", errno))?;
    let (source, beside, ports, tx_port, waker) = if is_tc {
        let port = map_port(next()?, next()?, tx_queue)?;
        port.umem.populate(port.pool.address(tx_frames.start) as usize..port.pool.address(tx_frames.end) as usize);
        (Source::Mapped(ring), None, Box::from([port]), 0, bell)
    } else {
        let gauges = Shared::map(next()?.as_fd(), grant.lane, "the gauges")?;
        let ports = (0..grant.queues).map(|queue| map_port(next()?, next()?, queue)).collect::<Result<Box<_>, _>>()?;
        ports.iter().for_each(|port| port.umem.populate(0..layout.bytes()));
        let queues = ports.iter().map(|port| Ok(Queue::new(Ring::rx(port.socket.as_fd(), grant.ring)?, &port.pool)));
        let source = Source::Queues(queues.collect::<Result<_, Error>>()?, gauges);
        // The bell stays in the set for as long as it is mapped.
        fill_epoll(&set, ports.iter().map(|port| port.socket.as_fd()).chain([bell.as_fd()])).map_err(Error::Epoll)?;
        (source, Some(ring), ports, tx_queue as usize, set)
    };
    let tx = Ring::tx(ports[tx_port].socket.as_fd(), TX_FRAMES)?;
    let (waker, wakeups, grant) = (Some(waker), is_tc.then(next).transpose()?, grant.clone());
    Ok(Rings::new(Lane { source, beside, ports, tx_port, waker, wakeups, board, grant, has_read: false.into() }, tx))
}

fn map_umem(file: BorrowedFd<'_>, layout: Layout) -> Result<Mapping, Error> {
    // Touching a mapping beyond the end of its file would raise SIGBUS.
    let size = rustix::fs::fstat(file).map_or(0, |stat| stat.st_size as usize);
    if size < layout.bytes() {
        return Err(Error::Grant("a UMEM is smaller than its layout"));
    }
    // Huge pages are advised on and unmapped only whole, and the file ends with the last of them.
    let len = size.min(layout.bytes().next_multiple_of(LARGEST_PAGE));
    Mapping::new(file, 0, len).map_err(|errno| Error::Map("a UMEM", errno))
}

impl<F> Rings<F> {
    fn new(lane: Lane<F>, tx: Ring<Descriptor>) -> Self {
        let lane = Arc::new(lane);
        Self { rx: Receiver::new(lane.clone()), tx: Transmitter::new(lane.clone(), tx), watch: Watch(lane) }
    }

    /// Rings to take the place of a lane's, which have no socket, receive nothing and refuse to send.
    ///
    /// A queue cannot be bound anew while any process has one of its sockets open or mapped.
    pub fn vacant(Watch(lane): &Watch<F>) -> Result<Self, Error> {
        Self::nowhere(lane.board.clone(), lane.grant.clone())
    }

    /// The same for a lane that has only pipes, with what describes it.
    pub fn for_pipes() -> Result<(Grant, Self), Error> {
        let board = Shared::anonymous().map_err(|errno| Error::Map("the board", errno))?;
        let grant = Grant {
            lane: 0,
            queues: 0,
            mode: Mode::Pipe,
            why: None,
            unfinished_checksums: false,
            busy_polls: false,
            is_unguarded: false,
            ring: 0,
            layout: Layout { frame: FRAME as u32, lanes: XDP_LANES, tx_queues: 1, rx_frames: 0 },
            tenancy: 0,
        };
        Self::nowhere(Arc::new(board), grant.clone()).map(|rings| (grant, rings))
    }

    fn nowhere(board: Arc<Shared<Board>>, grant: Grant) -> Result<Self, Error> {
        let tx = Ring::anonymous(1).map_err(|errno| Error::Map("a TX ring", errno))?;
        let (ports, has_read) = (Box::default(), false.into());
        Ok(Self::new(
            Lane {
                source: Source::Nowhere,
                beside: None,
                ports,
                tx_port: 0,
                waker: None,
                wakeups: None,
                board,
                grant,
                has_read,
            },
            tx,
        ))
    }
}

#[cfg(test)]
mod tests;
