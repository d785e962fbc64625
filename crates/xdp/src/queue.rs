//! One queue of an interface: its UMEM, and the anchor socket that keeps it bound while lanes come and go.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{
    set_xdp_rx_ring_size, set_xdp_tx_ring_size, set_xdp_umem_completion_ring_size, set_xdp_umem_fill_ring_size,
};
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use sidelane_flow::Mode;
use sidelane_ring::shared::{Pool, TX_FRAMES, XDP_LANES};

use crate::error::{Doing, Error};
use crate::memory::{Memory, Placement};
use crate::plan::Plan;

/// How long to wait for a queue or a hook that its last user is still letting go of. That takes about 20 ms.
pub(crate) const PATIENCE: Duration = Duration::from_millis(300);

/// A bound queue.
pub(crate) struct Queue {
    pub pool: Pool,
    pub memory: Memory,
    pub anchor: OwnedFd,
    address: SocketAddrXdp,
}

/// What all queues of an interface are bound with.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub index: u32,
    pub mode: Mode,
    pub plan: Plan,
    pub placement: Placement,
    /// How long another process may take to close its sockets on a queue.
    pub grace: Duration,
    pub ledgers: BorrowedFd<'a>,
}

impl Queue {
    pub fn bind(
        number: u32,
        Binding { index, mode, plan, placement, grace, ledgers }: Binding<'_>,
    ) -> Result<Self, Error> {
        let (layout, is_zero_copy) = (plan.layout, mode == Mode::ZeroCopy);
        let anchor = new_socket().doing("open an AF_XDP socket")?;
        let memory = Memory::new(anchor.as_fd(), layout, placement)?;
        let size_rings = || {
            set_xdp_umem_fill_ring_size(&anchor, layout.fill_slots())?;
            set_xdp_umem_completion_ring_size(&anchor, layout.completion_slots())?;
            set_xdp_rx_ring_size(&anchor, 2)?;
            // The anchor sends nothing, but a zero-copy driver gathers every lane's descriptors in an array of this size.
            set_xdp_tx_ring_size(&anchor, if is_zero_copy { XDP_LANES * TX_FRAMES } else { 2 })
        };
        size_rings().doing("make a queue's rings")?;

        // A zero-copy driver takes its buffers at the bind. One that finds none may never ask again, as igb does on
        // Linux 6.18, and the host then receives nothing.
        let pool = Pool::map(anchor.as_fd(), ledgers, number, layout)?;
        pool.reset();
        pool.grow(plan.idle);

        // Left to choose, a driver may give zero-copy, which sends nothing without an XDP program.
        let copying = if is_zero_copy { SocketAddrXdpFlags::XDP_ZEROCOPY } else { SocketAddrXdpFlags::XDP_COPY };
        let address = SocketAddrXdp::new(copying | SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP, index, number);
        while_busy(PATIENCE + grace, || bind(&anchor, &address).doing("bind a queue"))?;
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, index, number);
        Ok(Self { pool, memory, anchor, address })
    }

    /// One more socket on the anchor's UMEM. A zero-copy driver scans every TX ring, so only one that sends has any.
    pub fn share(&self, rx_ring: Option<u32>, transmits: bool) -> Result<OwnedFd, Error> {
        let open = || {
            let socket = new_socket()?;
            rx_ring.map(|size| set_xdp_rx_ring_size(&socket, size)).transpose()?;
            transmits.then(|| set_xdp_tx_ring_size(&socket, TX_FRAMES)).transpose()?;
            let address =
                SocketAddrXdpWithSharedUmem { addr: self.address.clone(), shared_umem_fd: self.anchor.as_fd() };
            bind(&socket, &address).map(|()| socket)
        };
        open().doing("open a lane's socket")
    }

    /// Tells a zero-copy driver that ran out of frames that there are new ones.
    pub fn wake(&self) {
        self.pool.wake(self.anchor.as_fd());
    }
}

fn new_socket() -> Result<OwnedFd, Errno> {
    socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// Repeats `attempt` as long as it finds its object busy, for at most `patience`.
pub(crate) fn while_busy<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let deadline = Instant::now() + patience;
    loop {
        match attempt() {
            Err(error) if error.errno() == Some(Errno::BUSY) && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}
