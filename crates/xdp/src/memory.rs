//! A queue's UMEM: in huge pages where there are enough, and on the NIC's NUMA node.

use std::fs::{self, File};
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use libc::{MPOL_BIND, MPOL_PREFERRED, c_int, c_ulong};
use sidelane_ring::shared::{FRAME, LARGEST_PAGE, Layout};
use xsk_rs::Umem;
use xsk_rs::config::{FrameSize, UmemConfig};

use crate::error::{Doing, Error};
use crate::queue::ring_size;

/// How long the kernel gets to free the pages of a UMEM that was closed. It does so after an RCU grace period.
const RELEASE: Duration = Duration::from_secs(1);

/// Where an interface's memory should be, as far as it can be had.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// The NUMA node.
    pub node: Option<usize>,
    /// Whether the frames are in huge pages.
    pub huge_pages: bool,
}

/// A UMEM whose pages are all present.
pub(crate) struct Memory {
    pub umem: Umem,
    /// The file behind it.
    pub file: OwnedFd,
    pub is_huge: bool,
}

impl Memory {
    /// Small pages on the node go before huge ones elsewhere. `expects_huge` is for when some have just been given up.
    pub fn new(layout: Layout, Placement { node, huge_pages }: Placement, expects_huge: bool) -> Result<Self, Error> {
        if let Some(page) = huge_pages.then(huge_page_size).flatten() {
            // Under this policy the kernel refuses the mapping unless the node itself has enough of them.
            let _bound = node.and_then(|node| Policy::set(MPOL_BIND, node));
            let deadline = Instant::now() + RELEASE;
            loop {
                match Self::in_pages(layout, page, true) {
                    Ok(memory) => return Ok(memory),
                    Err(_) if expects_huge && Instant::now() < deadline => thread::sleep(Duration::from_millis(5)),
                    Err(_) => break,
                }
            }
        }
        Self::in_pages(layout, rustix::param::page_size(), false)
    }

    fn in_pages(layout: Layout, page: usize, is_huge: bool) -> Result<Self, Error> {
        const ACTION: &str = "create a UMEM";
        let config = UmemConfig::builder()
            .frame_size(FrameSize::new(FRAME as u32).doing(ACTION)?)
            .fill_queue_size(ring_size(layout.fill_slots()))
            .comp_queue_size(ring_size(layout.completion_slots()))
            .build()
            .doing(ACTION)?;
        let len = layout.bytes().next_multiple_of(page);
        let count = NonZeroU32::new((len / FRAME) as u32).expect("a layout has frames");
        let (umem, frames) = Umem::new(config, count, is_huge).doing(ACTION)?;
        // SAFETY: the frame is of this UMEM, and neither the kernel nor anyone else has it yet.
        let start = unsafe { umem.data(&frames[0]) }.contents().as_ptr().addr() - frames[0].addr();
        // xsk-rs maps anonymous memory, and this is the only name that it has.
        let path = format!("/proc/self/map_files/{start:x}-{:x}", start + len);
        let file = File::options().read(true).write(true).open(path).doing("share a UMEM through /proc")?.into();
        Ok(Self { umem, file, is_huge })
    }
}

/// The default size, which is the only one that xsk-rs asks for, unless a UMEM would waste most of such a page.
fn huge_page_size() -> Option<usize> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let size = table.lines().find_map(|line| line.strip_prefix("Hugepagesize:")?.strip_suffix("kB"))?;
    Some(size.trim().parse::<usize>().ok()? * 1024).filter(|size| (1..=LARGEST_PAGE).contains(size))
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
