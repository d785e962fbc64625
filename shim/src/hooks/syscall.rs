//! `syscall()`: the calls that have hooks go to them, and all others straight to the kernel.

use std::ffi::{c_int, c_long, c_uint};

use libc::{CLONE_FILES, CLONE_THREAD, CLONE_VM};
use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_runtime::process;

use super::{descriptors, detours, epoll, limits, poll, processes, receive, select, send, sockets};
use crate::call::fail;
use crate::{inside, start};

hooks! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        // Allocators come here before anything is set up, and locks on every contention.
        if number == libc::SYS_futex || !start::is_enabled() {
            return raw(number, [a, b, c, d, e, f]);
        }
        route(number, [a, b, c, d, e, f])
    }
}

/// # Safety
/// The system call's own contract is kept.
#[inline]
unsafe fn raw(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> c_long {
    // SAFETY: the caller vouches for it.
    match unsafe { syscalls::raw::syscall6(number as usize, a, b, c, d, e, f) } as c_long {
        error @ -4095..0 => fail(Errno::from_raw_os_error(-error as c_int)),
        result => result,
    }
}

/// # Safety
/// The system call's own contract is kept.
unsafe fn route(number: c_long, arguments: [usize; 6]) -> c_long {
    let [a, b, c, d, e, f] = arguments;
    /// Calls a hook with the registers cast to its parameters' types.
    macro_rules! to {
        ($hook:path: $($argument:ident)*) => { $hook($($argument as _),*) as c_long };
    }
    // SAFETY: each hook has the contract of its system call.
    unsafe {
        let call = || raw(number, arguments);
        match number {
            libc::SYS_read => to!(receive::read: a b c),
            libc::SYS_readv => to!(receive::readv: a b c),
            libc::SYS_recvfrom => to!(receive::recvfrom: a b c d e f),
            libc::SYS_recvmsg => to!(receive::recvmsg: a b c),
            libc::SYS_recvmmsg => to!(receive::recvmmsg: a b c d e),
            libc::SYS_write => to!(send::write: a b c),
            libc::SYS_writev => to!(send::writev: a b c),
            libc::SYS_sendto => to!(send::sendto: a b c d e f),
            libc::SYS_sendmsg => to!(send::sendmsg: a b c),
            libc::SYS_sendmmsg => to!(send::sendmmsg: a b c d),
            libc::SYS_sendfile => to!(send::sendfile: a b c d),
            libc::SYS_splice => to!(detours::splice: a b c d e f),
            libc::SYS_preadv2 => to!(detours::preadv2: a b c d f),
            libc::SYS_pwritev2 => to!(detours::pwritev2: a b c d f),
            libc::SYS_socket => to!(sockets::socket: a b c),
            libc::SYS_accept => to!(sockets::accept: a b c),
            libc::SYS_accept4 => to!(sockets::accept4: a b c d),
            libc::SYS_connect => to!(sockets::connect: a b c),
            libc::SYS_listen => to!(sockets::listen: a b),
            libc::SYS_shutdown => to!(sockets::shutdown: a b),
            libc::SYS_getsockname => to!(sockets::getsockname: a b c),
            libc::SYS_getpeername => to!(sockets::getpeername: a b c),
            libc::SYS_getsockopt => to!(sockets::getsockopt: a b c d e),
            libc::SYS_setsockopt => to!(sockets::setsockopt: a b c d e),
            libc::SYS_close => to!(descriptors::close: a),
            libc::SYS_close_range => to!(descriptors::close_range: a b c),
            libc::SYS_dup => to!(descriptors::dup: a),
            libc::SYS_dup2 => to!(descriptors::dup2: a b),
            libc::SYS_dup3 => to!(descriptors::dup3: a b c),
            libc::SYS_fcntl => to!(descriptors::fcntl: a b c),
            libc::SYS_ioctl => to!(descriptors::ioctl: a b c),
            libc::SYS_poll => to!(poll::poll: a b c),
            libc::SYS_ppoll => to!(poll::ppoll: a b c d),
            libc::SYS_select => to!(select::select: a b c d e),
            libc::SYS_pselect6 => {
                let mask = (f as *const usize).as_ref().copied().unwrap_or(0);
                to!(select::pselect: a b c d e mask)
            }
            libc::SYS_epoll_create => to!(epoll::epoll_create: a),
            libc::SYS_epoll_create1 => to!(epoll::epoll_create1: a),
            libc::SYS_epoll_ctl => to!(epoll::epoll_ctl: a b c d),
            libc::SYS_epoll_wait => to!(epoll::epoll_wait: a b c d),
            libc::SYS_epoll_pwait => to!(epoll::epoll_pwait: a b c d e),
            libc::SYS_epoll_pwait2 => to!(epoll::epoll_pwait2: a b c d e),
            libc::SYS_execve | libc::SYS_execveat => processes::executing(call),
            libc::SYS_fork => processes::forking(0, call),
            libc::SYS_clone | libc::SYS_clone3 => {
                let flags = if number == libc::SYS_clone {
                    a as c_int
                } else {
                    (a as *const c_int).as_ref().copied().unwrap_or(CLONE_THREAD)
                };
                if flags & (CLONE_VM | CLONE_FILES | CLONE_THREAD) == 0 {
                    return processes::forking(flags, call);
                }
                if flags & CLONE_THREAD == 0 {
                    inside::run(|| process::forbid(Reason::UnseenUse));
                }
                call()
            }
            libc::SYS_prctl => to!(limits::prctl: a b c d e),
            libc::SYS_seccomp => {
                // Libraries probe the call with arguments that it refuses.
                if (a as c_uint, b) == (libc::SECCOMP_SET_MODE_STRICT, 0)
                    || (a as c_uint == libc::SECCOMP_SET_MODE_FILTER && c != 0)
                {
                    limits::before_sandboxing();
                }
                call()
            }
            libc::SYS_exit_group => {
                start::before_exit();
                call()
            }
            // libuv only batches `epoll_ctl` through io_uring, and does without where there is none.
            libc::SYS_io_uring_setup if !libc::dlsym(libc::RTLD_DEFAULT, c"uv_version".as_ptr()).is_null() => {
                fail(Errno::NOSYS)
            }
            libc::SYS_io_uring_setup => {
                let ring = call();
                if ring >= 0 {
                    inside::run(|| {
                        start::explain(&Reason::UnseenUse);
                        process::forbid(Reason::UnseenUse);
                    });
                }
                ring
            }
            _ => call(),
        }
    }
}
