//! Which BPF programs are loaded, and where they are attached. Asking changes nothing.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use sidelane_policy::Direction;

use crate::netlink::{number, text};
use crate::sockopt::check;

// Attach types.
pub const CGROUP_INGRESS: u32 = 0;
pub const CGROUP_EGRESS: u32 = 1;
pub const TCX_INGRESS: u32 = 46;
pub const TCX_EGRESS: u32 = 47;

/// The ids of the programs at an interface's index or a cgroup's descriptor. A cgroup has its ancestors' too.
pub fn attached(target: u32, attach_type: u32) -> Result<Vec<u32>> {
    const PROG_QUERY: i32 = 16;
    #[repr(C)]
    struct Query {
        target: [u32; 4],
        ids: u64,
        count: [u32; 2],
        /// The kernel writes a revision here, whatever size it is told.
        rest: [u64; 4],
    }
    let mut ids = [0u32; 64];
    let is_effective = attach_type <= CGROUP_EGRESS;
    let (target, count) = ([target, attach_type, is_effective.into(), 0], [ids.len() as u32, 0]);
    let mut query = Query { target, ids: ids.as_mut_ptr() as u64, count, rest: [0; 4] };
    // SAFETY: this is the command's part of `bpf_attr`, and it points to room for as many ids as it says.
    check(unsafe { libc::syscall(libc::SYS_bpf, PROG_QUERY, &raw mut query, size_of_val(&query)) } as i32)?;
    Ok(ids.into_iter().take(query.count[0] as usize).collect())
}

/// Those at the attach types of ingress and egress.
pub fn attached_both_ways(target: u32, [ingress, egress]: [u32; 2]) -> Result<Vec<(Direction, u32)>> {
    let arriving = attached(target, ingress)?.into_iter().map(|id| (Direction::In, id));
    Ok(arriving.chain(attached(target, egress)?.into_iter().map(|id| (Direction::Out, id))).collect())
}

/// The commands that list one kind of object, and that open one by its id. Only `CAP_SYS_ADMIN` is told.
#[derive(Clone, Copy)]
struct Kind(i32, i32);
const PROGRAMS: Kind = Kind(11, 13);
const LINKS: Kind = Kind(31, 30);

/// The ids of all the machine's programs.
pub fn loaded() -> Result<Vec<u32>> {
    PROGRAMS.ids()
}

/// A program's type and name.
pub fn describe(id: u32) -> Option<(u32, String)> {
    /// Where `bpf_prog_info` has the name.
    const NAME: usize = 64;
    let info = PROGRAMS.info::<{ NAME + 16 }>(id)?;
    Some((number(&info, 0)?, text(&info[NAME..])))
}

/// The address family, the hook and the program of each of the machine's links at netfilter.
pub fn netfilter_links() -> Vec<(u32, u32, u32)> {
    const NETFILTER: u32 = 10;
    let parse = |id| {
        let info = LINKS.info::<32>(id).filter(|info| number(info, 0) == Some(NETFILTER))?;
        Some((number(&info, 16)?, number(&info, 20)?, number(&info, 8)?))
    };
    LINKS.ids().unwrap_or_default().into_iter().filter_map(parse).collect()
}

impl Kind {
    fn ids(self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        loop {
            let mut step = [ids.last().copied().unwrap_or(0), 0u32];
            // SAFETY: this is the command's part of `bpf_attr`: an id, and room for the next.
            match check(unsafe { libc::syscall(libc::SYS_bpf, self.0, &raw mut step, size_of_val(&step)) } as i32) {
                Ok(()) => ids.push(step[1]),
                Err(Errno::NOENT) => return Ok(ids),
                Err(errno) => return Err(errno),
            }
        }
    }

    fn info<const N: usize>(self, id: u32) -> Option<[u8; N]> {
        const OBJ_GET_INFO_BY_FD: i32 = 15;
        #[repr(C)]
        struct InfoRequest {
            fd: i32,
            len: u32,
            info: u64,
        }
        let mut info = [0u8; N];
        // SAFETY: each command gets the start of its `bpf_attr`. The first returns a new descriptor, and the second
        // writes only `info`, whose pointers to more are null.
        let status = unsafe {
            let fd = libc::syscall(libc::SYS_bpf, self.1, &raw const id, size_of_val(&id));
            let fd = OwnedFd::from_raw_fd(i32::try_from(fd).ok().filter(|fd| *fd >= 0)?);
            let mut request = InfoRequest { fd: fd.as_raw_fd(), len: N as u32, info: info.as_mut_ptr() as u64 };
            libc::syscall(libc::SYS_bpf, OBJ_GET_INFO_BY_FD, &raw mut request, size_of_val(&request))
        };
        (status == 0).then_some(info)
    }
}
