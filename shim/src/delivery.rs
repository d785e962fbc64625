//! The kernel's side of signals: their actions, the thread's mask, and letting in those that were put off.

use std::ffi::c_int;
use std::ptr;

use libc::sigaction;
use syscalls::{Sysno, syscall};

use crate::real;

pub const LAST: c_int = 64;

/// What the handlers that were put off mean for the call that they interrupted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handled {
    None,
    /// All had `SA_RESTART`.
    Restarting,
    Interrupting,
}

pub fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Installs `new` in the kernel if given, and returns what was there.
pub fn exchange(signal: c_int, new: Option<&sigaction>) -> Option<sigaction> {
    // SAFETY: all zeros is a valid action, and both pointers are valid. A handler in `new` is the program's or ours.
    unsafe {
        let mut old = std::mem::zeroed();
        (real::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &raw mut old) == 0).then_some(old)
    }
}

pub fn change_mask(how: c_int, signals: u64) {
    // SAFETY: the kernel reads one word.
    let _ = unsafe { syscall!(Sysno::rt_sigprocmask, how, &raw const signals, 0, 8) };
}

/// Lets in the `blocked` ones of the signals that were put off.
#[cold]
pub fn deliver(put_off: u64, blocked: u64) -> Handled {
    let restarts = |signal| exchange(signal, None).is_some_and(|action| action.sa_flags & libc::SA_RESTART != 0);
    let all_restart = (1..=LAST).filter(|signal| put_off & bit(*signal) != 0).all(restarts);
    change_mask(libc::SIG_UNBLOCK, blocked);
    if all_restart { Handled::Restarting } else { Handled::Interrupting }
}

/// Lets in the pending signals that `mask` does not block.
#[cold]
pub fn deliver_under(mask: u64) {
    let mut no_time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointers are to live values of the types that the call takes.
    let _ = unsafe { syscall!(Sysno::ppoll, 0, 0, &raw mut no_time, &raw const mask, 8) };
}
