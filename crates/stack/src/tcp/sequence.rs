//! Arithmetic on sequence numbers and timestamps, which wrap.

/// How far `to` lies after `from`; negative if before.
#[inline(always)]
pub(super) fn distance(from: u32, to: u32) -> isize {
    to.wrapping_sub(from) as i32 as isize
}

/// The number `len` after `seq`.
#[inline(always)]
pub(super) fn after(seq: u32, len: usize) -> u32 {
    seq.wrapping_add(len as u32)
}
