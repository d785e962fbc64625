//! One queue of an interface: its UMEM, and the anchor socket that keeps it bound while lanes come and go.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::sockopt::{set_xdp_rx_ring_size, set_xdp_tx_ring_size};
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use sidelane_ring::shared::{Pool, SharedBoard, TX_FRAMES};
use xsk_rs::Socket;
use xsk_rs::config::{BindFlags, LibxdpFlags, QueueSize, SocketConfig};

use crate::error::{Doing, Error};
use crate::memory::{Memory, Placement};
use crate::plan::Plan;

/// How long to wait for a queue or a hook that its last user is still letting go of. That takes about 20 ms.
pub(crate) const PATIENCE: Duration = Duration::from_millis(300);

/// A bound queue.
pub(crate) struct Queue {
    pub pool: Pool,
    /// The file behind the UMEM. The agent never touches that memory, since a client could truncate it.
    pub memory: OwnedFd,
    pub is_huge: bool,
    pub anchor: OwnedFd,
    address: SocketAddrXdp,
}

/// What all queues of an interface are bound with.
#[derive(Clone, Copy)]
pub(crate) struct Binding<'a> {
    pub index: u32,
    pub name: &'a str,
    pub flags: BindFlags,
    pub plan: Plan,
    pub placement: Placement,
    /// How long another process may take to close its sockets on a queue.
    pub grace: Duration,
    /// Whether the last attempt to bind had huge pages and failed, as it does for each mode that the driver lacks.
    pub gave_up_huge: &'a Cell<bool>,
    pub board: &'a Arc<SharedBoard>,
}

impl Queue {
    pub fn bind(number: u32, binding: Binding<'_>) -> Result<Self, Error> {
        let Binding { index, name, flags, plan, placement, grace, gave_up_huge, board } = binding;
        let layout = plan.layout;
        let name = name.parse().doing("use the interface's name")?;
        let config = SocketConfig::builder()
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags | BindFlags::XDP_USE_NEED_WAKEUP)
            .rx_queue_size(ring_size(2))
            // The anchor sends nothing, but a zero-copy driver gathers every lane's descriptors in an array of this size.
            .tx_queue_size(ring_size(LARGEST_TX_BATCH))
            .build();
        let Memory { umem, file: memory, is_huge } = Memory::new(layout, placement, gave_up_huge.take())?;
        // SAFETY: the first socket of a UMEM, with no program to be loaded for it.
        let (_tx, rx, _rings) =
            while_busy(PATIENCE + grace, || unsafe { Socket::new(config, &umem, &name, number) }.doing("bind a queue"))
                .inspect_err(|_| gave_up_huge.set(is_huge))?;
        // SAFETY: `rx` keeps the descriptor open until this function returns.
        let socket = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
        fcntl_setfd(socket, FdFlags::CLOEXEC).doing("keep a queue's socket")?;

        // Until the fill ring has frames, a zero-copy queue drops even the host's packets.
        let pool = Pool::map(socket, board.clone(), number, layout)?;
        pool.reset();
        pool.grow(plan.idle);
        pool.wake(socket);

        // The kernel holds the UMEM's pages from here on, so xsk-rs's own mappings can go.
        let anchor = socket.try_clone_to_owned().doing("keep a queue's socket")?;
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, index, number);
        Ok(Self { pool, memory, is_huge, anchor, address })
    }

    /// One more socket on the anchor's UMEM. xsk-rs would find the interface by a name that may since have changed,
    /// and give every socket a TX ring for the driver to scan.
    pub fn share(&self, ring: u32, transmits: bool) -> Result<OwnedFd, Error> {
        let open = || {
            let socket = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
            set_xdp_rx_ring_size(&socket, ring)?;
            if transmits {
                set_xdp_tx_ring_size(&socket, TX_FRAMES)?;
            }
            let address =
                SocketAddrXdpWithSharedUmem { addr: self.address.clone(), shared_umem_fd: self.anchor.as_fd() };
            bind(&socket, &address).map(|()| socket)
        };
        open().doing("open a lane's socket")
    }
}

/// Every lane's TX frames together.
const LARGEST_TX_BATCH: u32 = sidelane_ring::shared::LANES * TX_FRAMES;

pub(crate) fn ring_size(slots: u32) -> QueueSize {
    QueueSize::new(slots).expect("ring sizes are powers of two")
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
