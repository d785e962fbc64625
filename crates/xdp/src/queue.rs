//! One queue of an interface: its UMEM, and the anchor socket that keeps it bound while lanes come and go.

use std::fs::File;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::sockopt::{set_xdp_rx_ring_size, set_xdp_tx_ring_size};
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, SocketAddrXdpWithSharedUmem};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};
use sidelane_ring::shared::{FRAME, Layout, Pool, SharedBoard, TX_FRAMES};
use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{Socket, Umem};

use crate::error::{Doing, Error};
use crate::plan::Plan;

/// How long to wait for a queue or a hook that its last user is still letting go of. That takes about 20 ms.
const PATIENCE: Duration = Duration::from_millis(300);

/// A bound queue.
pub(crate) struct Queue {
    pub pool: Pool,
    /// The file behind the UMEM. The agent never touches that memory, since a client could truncate it.
    pub memory: OwnedFd,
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
    pub board: &'a Arc<SharedBoard>,
}

impl Queue {
    pub fn bind(number: u32, binding: Binding<'_>) -> Result<Self, Error> {
        let Binding { index, name, flags, plan, board } = binding;
        let layout = plan.layout;
        let name = name.parse().doing("use the interface's name")?;
        let config = SocketConfig::builder()
            .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
            .bind_flags(flags | BindFlags::XDP_USE_NEED_WAKEUP)
            .rx_queue_size(ring_size(2))
            // The anchor sends nothing, but a zero-copy driver gathers every lane's descriptors in an array of this size.
            .tx_queue_size(ring_size(LARGEST_TX_BATCH))
            .build();
        let (umem, start) = create_umem(layout)?;
        // SAFETY: the first socket of a UMEM, with no program to be loaded for it.
        let (_tx, rx, _rings) =
            while_busy(|| unsafe { Socket::new(config, &umem, &name, number) }.doing("bind a queue"))?;
        // SAFETY: `rx` keeps the descriptor open until this function returns.
        let socket = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
        fcntl_setfd(socket, FdFlags::CLOEXEC).doing("keep a queue's socket")?;

        // Until the fill ring has frames, a zero-copy queue drops even the host's packets.
        let pool = Pool::map(socket, board.clone(), number, layout)?;
        pool.reset();
        pool.grow(plan.idle);
        pool.wake(socket);

        // xsk-rs maps anonymous memory, and this is the only name that it has.
        let path = format!("/proc/self/map_files/{start:x}-{:x}", start + page_rounded(layout.bytes()));
        let memory = File::options().read(true).write(true).open(path).doing("share a UMEM through /proc")?.into();
        // The kernel holds the UMEM's pages from here on, so xsk-rs's own mappings can go.
        let anchor = socket.try_clone_to_owned().doing("keep a queue's socket")?;
        let address = SocketAddrXdp::new(SocketAddrXdpFlags::XDP_SHARED_UMEM, index, number);
        Ok(Self { pool, memory, anchor, address })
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

/// A UMEM, and the address at which it is mapped.
fn create_umem(layout: Layout) -> Result<(Umem, usize), Error> {
    const ACTION: &str = "create a UMEM";
    let config = UmemConfig::builder()
        .frame_size(FrameSize::new(FRAME as u32).doing(ACTION)?)
        .fill_queue_size(ring_size(layout.fill_slots()))
        .comp_queue_size(ring_size(layout.completion_slots()))
        .build()
        .doing(ACTION)?;
    let count = NonZeroU32::new((page_rounded(layout.bytes()) / FRAME) as u32).expect("a layout has frames");
    let (umem, frames) = Umem::new(config, count, false).doing(ACTION)?;
    // SAFETY: the frame is of this UMEM, and neither the kernel nor anyone else has it yet.
    let start = unsafe { umem.data(&frames[0]) }.contents().as_ptr().addr() - frames[0].addr();
    Ok((umem, start))
}

fn ring_size(slots: u32) -> QueueSize {
    QueueSize::new(slots).expect("ring sizes are powers of two")
}

fn page_rounded(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

/// Repeats `attempt` for a short while as long as it finds its object busy.
pub(crate) fn while_busy<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Err(error) if error.errno() == Some(Errno::BUSY) && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}
