//! What a thread asks of the scheduler.

use syscalls::{Sysno, syscall};

use crate::seccomp::Call::Optional;
use crate::seccomp::first_forbidden;

/// Lets the calling thread take its core as soon as it wakes, from any that has the usual time slice. The threads that it
/// starts have that one. Before Linux 6.12 this does nothing.
pub fn take_short_turns() {
    const SHORTEST_SLICE_NANOS: u64 = 100_000;
    if first_forbidden(&[Optional(Sysno::sched_getattr), Optional(Sysno::sched_setattr)]).is_some() {
        return;
    }
    // SAFETY: all zeros is a valid value, and each call reads or writes no more than its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let is_known = syscall!(Sysno::sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0).is_ok();
        if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_flags |= libc::SCHED_FLAG_RESET_ON_FORK as u64;
            attributes.sched_runtime = SHORTEST_SLICE_NANOS;
            let _ = syscall!(Sysno::sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
