//! Calls by which a program gives up what the runtime needs.

use std::ffi::{c_int, c_uint};

use libc::{RLIMIT_NPROC, pid_t, rlimit};
use sidelane_flow::Reason;
use sidelane_runtime::process;

use crate::{inside, life, notice, real, signals, table};

hooks! {
    fn setrlimit | setrlimit64(resource: c_uint, limit: *const rlimit) -> c_int {
        before_limiting(resource, limit);
        real::setrlimit(resource, limit)
    }

    fn prlimit | prlimit64(process: pid_t, resource: c_uint, limit: *const rlimit, old: *mut rlimit) -> c_int {
        before_limiting(resource, limit);
        real::prlimit(process, resource, limit, old)
    }

    fn prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int {
        // A null filter only asks whether there are filters.
        if option == libc::PR_SET_SECCOMP && (a as c_uint == libc::SECCOMP_MODE_STRICT || b != 0) {
            before_sandboxing();
        }
        real::prctl(option, a, b, c, d)
    }
}

/// A server may forbid itself new threads, as haproxy does, so ours is started while it still can be.
unsafe fn before_limiting(resource: c_uint, limit: *const rlimit) {
    // SAFETY: the limit is null or valid.
    let limit = unsafe { limit.as_ref() };
    if resource == RLIMIT_NPROC && limit.is_some_and(|limit| limit.rlim_cur < 64) && life::is_enabled() {
        inside::run(process::keep_thread);
    }
}

/// The filter that the program installs knows nothing of our system calls, and may kill it for one.
pub fn before_sandboxing() {
    life::summarise_for_good();
    if life::is_enabled() {
        inside::run(|| {
            notice::explain(&Reason::Sandboxed);
            life::disable();
            process::withdraw(Reason::Sandboxed);
            signals::unwrap_all();
            table::forget_all();
        });
    }
}
