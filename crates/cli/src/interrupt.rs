//! Ending a command in good order at Ctrl-C.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

static HAS_COME: AtomicBool = AtomicBool::new(false);

/// Whether `SIGINT` or `SIGTERM` has come since [`catch`].
#[inline]
pub fn has_come() -> bool {
    HAS_COME.load(Relaxed)
}

/// The first signal is only noted. A second kills, for when the command is stuck, as on a pipe that nobody reads.
pub fn catch() {
    extern "C" fn note(_: libc::c_int) {
        HAS_COME.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: all zeros is a valid action, and the handler only stores to an atomic.
        unsafe {
            let action = libc::sigaction {
                sa_sigaction: note as *const () as usize,
                sa_flags: libc::SA_RESETHAND,
                ..mem::zeroed()
            };
            libc::sigaction(signal, &raw const action, ptr::null_mut());
        }
    }
}
