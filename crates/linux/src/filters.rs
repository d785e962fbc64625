//! Socket filters of a few instructions, which are loaded without a compiler. Each returns how many bytes are kept.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::inject::PAST_FILTER;
use crate::sockopt::check;

const KEEP_ALL: [u8; 8] = [0xb4, 0, 0, 0, 0xff, 0xff, 0xff, 0xff];
const EXIT: [u8; 8] = [0x95, 0, 0, 0, 0, 0, 0, 0];

/// One that drops all that comes from a wire.
pub(crate) fn drop_all() -> io::Result<OwnedFd> {
    let [a, b, c, d] = PAST_FILTER.to_le_bytes();
    load(&[
        [0x61, 0x12, 32, 0, 0, 0, 0, 0], // r2 = skb->priority
        [0xb7, 0, 0, 0, 0, 0, 0, 0],     // r0 = 0
        [0x55, 0x02, 1, 0, a, b, c, d],  // if r2 != PAST_FILTER, skip one
        KEEP_ALL,
        EXIT,
    ])
}

/// One that counts each packet in the first word of an `array`, which skips zero when it wraps.
pub fn counting(array: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    const ONE: [u8; 8] = [0xb4, 0x02, 0, 0, 1, 0, 0, 0]; // w2 = 1
    const ADD: [u8; 8] = [0xc3, 0x21, 0, 0, 1, 0, 0, 0]; // w2 = fetch_add(r1, w2)
    let [a, b, c, d] = array.as_raw_fd().to_le_bytes();
    load(&[
        [0x18, 0x21, 0, 0, a, b, c, d], // r1 = the array's value
        [0; 8],
        ONE,
        ADD,
        [0x56, 0x02, 2, 0, 0xff, 0xff, 0xff, 0xff], // if w2 != -1, skip two
        ONE,
        ADD,
        KEEP_ALL,
        EXIT,
    ])
}

fn load(program: &[[u8; 8]]) -> io::Result<OwnedFd> {
    /// The start of `union bpf_attr` for `BPF_PROG_LOAD`.
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
    }
    const PROG_LOAD: libc::c_long = 5;
    const SOCKET_FILTER: u32 = 1;
    let (count, instructions) = (program.len() as u32, program.as_ptr() as u64);
    let load = Load { kind: SOCKET_FILTER, count, instructions, licence: c"MIT".as_ptr() as u64 };
    // SAFETY: the kernel only reads `load` and what it points to, all of which outlives the call.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &raw const load, size_of::<Load>()) } as i32;
    check(fd)?;
    // SAFETY: the descriptor is new and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
