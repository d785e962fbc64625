//! Calls by which a program gives up what the runtime needs.

use std::ffi::{c_int, c_uint};

use libc::{RLIMIT_NPROC, pid_t, rlimit, uid_t};
use rustix::io::Errno;
use rustix::process::geteuid;
use sidelane_flow::Reason;
use sidelane_runtime::process;

use crate::errno::{errno, fail};
use crate::{inside, life, locking, real};

hooks! {
    fn setrlimit | setrlimit64(resource: c_uint, limit: *const rlimit) -> c_int {
        before_limiting(resource, limit);
        real::setrlimit(resource, limit)
    }

    fn prlimit | prlimit64(process: pid_t, resource: c_uint, limit: *const rlimit, old: *mut rlimit) -> c_int {
        before_limiting(resource, limit);
        real::prlimit(process, resource, limit, old)
    }

    fn mlockall(flags: c_int) -> c_int {
        let pass_on = || match real::mlockall(flags) {
            0 => Ok(()),
            _ => Err(Errno::from_raw_os_error(errno().get())),
        };
        let served = (!life::is_sandboxed()).then(|| inside::run(|| locking::lock_all(flags, pass_on))).flatten();
        served.unwrap_or_else(pass_on).map_or_else(fail, |()| 0)
    }

    fn setuid(user: uid_t) -> c_int {
        before_becoming(user);
        real::setuid(user)
    }

    fn seteuid(effective: uid_t) -> c_int {
        before_becoming(effective);
        real::seteuid(effective)
    }

    fn setreuid(user: uid_t, effective: uid_t) -> c_int {
        before_becoming(effective);
        real::setreuid(user, effective)
    }

    fn setresuid(user: uid_t, effective: uid_t, saved: uid_t) -> c_int {
        before_becoming(effective);
        real::setresuid(user, effective, saved)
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

/// Root loses `CAP_IPC_LOCK` with its effective user, which -1 leaves as it is.
fn before_becoming(effective: uid_t) {
    if locking::has_locked_ours()
        && !life::is_sandboxed()
        && ![0, uid_t::MAX].contains(&effective)
        && geteuid().is_root()
    {
        inside::run(locking::make_room);
    }
}

/// The filter that the program installs knows nothing of our system calls, and may kill it for one.
pub fn before_sandboxing() {
    life::note_sandbox();
    if life::is_enabled() {
        inside::run(|| life::withdraw(Reason::Sandboxed));
    }
}
