//! A queue's UMEM: in huge pages where there are enough, and on the NIC's NUMA node.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;

use libc::{MPOL_BIND, MPOL_PREFERRED, c_int, c_ulong};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};
use sidelane_ring::shared::{LARGEST_PAGE, Layout};

use crate::error::{Doing, Error};

/// Where an interface's memory should be, as far as it can be had.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// The NUMA node.
    pub node: Option<usize>,
    /// Whether the frames are in huge pages.
    pub huge_pages: bool,
}

/// A file of at least `len` bytes that no client can resize.
pub fn sealed_file(name: &str, len: usize, flags: MemfdFlags) -> Result<OwnedFd, Errno> {
    let file = memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    let page = fstat(&file)?.st_blksize as usize;
    // A UMEM would waste most of a larger one.
    if flags.contains(MemfdFlags::HUGETLB) && page > LARGEST_PAGE {
        return Err(Errno::NOMEM);
    }
    ftruncate(&file, len.next_multiple_of(page) as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The file behind a UMEM. The kernel holds its pages, and the agent never touches them.
pub(crate) struct Memory {
    pub file: OwnedFd,
    pub is_huge: bool,
}

impl Memory {
    /// Makes the UMEM of `socket`. Small pages on the node go before huge ones elsewhere.
    pub fn new(
        socket: BorrowedFd<'_>,
        layout: Layout,
        Placement { node, huge_pages }: Placement,
    ) -> Result<Self, Error> {
        if huge_pages {
            // Under this policy the kernel refuses the mapping unless the node itself has enough of them.
            let _bound = node.and_then(|node| Policy::set(MPOL_BIND, node));
            if let Ok(file) = register(socket, layout, MemfdFlags::HUGETLB) {
                return Ok(Self { file, is_huge: true });
            }
        }
        Ok(Self { file: register(socket, layout, MemfdFlags::empty()).doing("create a UMEM")?, is_huge: false })
    }
}

fn register(socket: BorrowedFd<'_>, layout: Layout, flags: MemfdFlags) -> Result<OwnedFd, Errno> {
    let file = sealed_file("sidelane-umem", layout.bytes(), flags)?;
    let len = fstat(&file)?.st_size as usize;
    // SAFETY: the kernel chooses the address, and nothing but the kernel uses the mapping before it is unmapped.
    unsafe {
        let start = mmap(ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, &file, 0)?;
        let (addr, flags) = (start.addr() as u64, XdpUmemRegFlags::empty());
        let region =
            XdpUmemReg { addr, len: len as u64, chunk_size: layout.frame, headroom: 0, flags, tx_metadata_len: 0 };
        set_xdp_umem_reg(socket, region).and(munmap(start, len)).map(|()| file)
    }
}

/// A bit for each node. No kernel has more than 1,024.
type Nodes = [c_ulong; 1024 / c_ulong::BITS as usize];

/// The kernel reads one bit fewer than it is told.
const MAX_NODE: c_ulong = 1024 + 1;

/// Where the calling thread's new pages come from. Dropping it restores the policy from before.
pub(crate) struct Policy {
    mode: c_int,
    nodes: Nodes,
}

impl Policy {
    /// Takes them from `node` while it has any. `None` if a cpuset or a seccomp filter forbids that.
    pub fn prefer(node: usize) -> Option<Self> {
        Self::set(MPOL_PREFERRED, node)
    }

    fn set(mode: c_int, node: usize) -> Option<Self> {
        let (mut wanted, bits) = (Nodes::default(), c_ulong::BITS as usize);
        *wanted.get_mut(node / bits)? = 1 << (node % bits);
        let (mut before, mut nodes) = (0, Nodes::default());
        let (no_address, no_flags): (*const u8, c_ulong) = (ptr::null(), 0);
        // SAFETY: the kernel writes a mode, and no more bits than `nodes` has.
        let status = unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut before, &raw mut nodes, MAX_NODE, no_address, no_flags)
        };
        (status == 0 && set_policy(mode, &wanted)).then(|| Self { mode: before, nodes })
    }
}

impl Drop for Policy {
    fn drop(&mut self) {
        set_policy(self.mode, &self.nodes);
    }
}

fn set_policy(mode: c_int, nodes: &Nodes) -> bool {
    // SAFETY: the kernel reads no more bits than `nodes` has.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, nodes.as_ptr(), MAX_NODE) == 0 }
}
