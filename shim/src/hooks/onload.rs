//! The extension calls of programs that were built for Onload.
//!
//! Such a program links a library of stubs, which gives way to these names. For all other calls its stubs stay in force:
//! they ignore stack names and options, and refuse the rest.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};

use sidelane_runtime::thread;

use super::extensions::sidelane_v1_is_accelerated;
use crate::{inside, life};

#[repr(C)]
pub struct Stat {
    stack: i32,
    /// The caller frees it.
    name: *mut c_char,
    endpoint: i32,
    state: i32,
}

/// The kinds of spinning are numbered. The first and the last stand for all.
const LAST_KIND: c_int = 16;
const ALL: c_uint = (1 << LAST_KIND) - 2;
/// Those of a UDP and a TCP receive, `select`, `poll` and `epoll_wait`.
const WAITS: c_uint = 1 << 1 | 1 << 3 | 1 << 8 | 1 << 9 | 1 << 11;

thread_local! {
    static KINDS: Cell<c_uint> = const { Cell::new(ALL) };
}

hooks! {
    fn onload_is_present() -> c_int {
        1
    }

    fn onload_fd_stat(fd: c_int, stat: *mut Stat) -> c_int {
        let is_accelerated = sidelane_v1_is_accelerated(fd);
        if is_accelerated != 0 && !stat.is_null() {
            stat.write(Stat { stack: 0, name: libc::strdup(c"sidelane".as_ptr()), endpoint: fd, state: 0 });
        }
        is_accelerated
    }

    fn onload_fd_check_feature(_fd: c_int, feature: c_int) -> c_int {
        // The first is the warming send, and the next two are about transmit timestamps.
        match feature {
            0 => 1,
            1 | 2 => 0,
            _ => -libc::EOPNOTSUPP,
        }
    }

    fn onload_thread_set_spin(kind: c_int, spins: c_int) -> c_int {
        let kinds = match kind {
            0 | LAST_KIND => ALL,
            1..LAST_KIND => 1 << kind,
            _ => return -libc::EINVAL,
        };
        KINDS.set(if spins == 0 { KINDS.get() & !kinds } else { KINDS.get() | kinds });
        if kinds & WAITS != 0 && life::is_enabled() {
            inside::run(|| thread::current().choose_spin(KINDS.get() & WAITS != 0));
        }
        0
    }

    fn onload_thread_get_spin(kinds: *mut c_uint) -> c_int {
        kinds.write(KINDS.get());
        0
    }
}
