//! `syscall()` and inline system calls: those that have hooks go to them, and all others straight to the kernel.

use std::ffi::{CString, c_int, c_long, c_uint};
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLONE_FILES, CLONE_SETTLS, CLONE_THREAD, CLONE_VM};
use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_runtime::now;
use sidelane_runtime::process::{self, Refusal};

use super::{descriptors, detours, epoll, limits, poll, processes, receive, select, send, sockets};
use crate::call::CANCELS;
use crate::errno::{errno, fail};
use crate::inline::{self, Call};
use crate::real::{self, Entry};
use crate::{inside, life, survey, uring};

hooks! {
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long {
        // Allocators, locks and signal handlers come here, and must not meet thread-local storage.
        let makes_descriptor = [libc::SYS_socket, libc::SYS_epoll_create, libc::SYS_epoll_create1].contains(&number);
        if !(makes_descriptor || inline::matters(number as u32)) || !life::is_enabled() {
            return raw(number, [a, b, c, d, e, f]);
        }
        // libuv only batches `epoll_ctl` through io_uring, and does without where there is none.
        if number == libc::SYS_io_uring_setup && has_libuv() {
            return fail(Errno::NOSYS);
        }
        route(number, [a, b, c, d, e, f])
    }
}

/// It may be inside a module that was loaded with `RTLD_LOCAL`, as uvloop's is.
fn has_libuv() -> bool {
    // SAFETY: the names are C strings. Nothing is loaded, and the count that opening adds is taken back.
    let exports = |handle| unsafe { !libc::dlsym(handle, c"uv_version".as_ptr()).is_null() };
    let has_it = |path: CString| {
        // SAFETY: as above.
        let handle = unsafe { real::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        // SAFETY: as above.
        !handle.is_null() && (exports(handle), unsafe { libc::dlclose(handle) }).0
    };
    let in_any = || inline::paths().into_iter().flat_map(CString::new).any(has_it);
    exports(libc::RTLD_DEFAULT) || inside::run(in_any) == Some(true)
}

fn give_up_for_uring() {
    inside::run(|| survey::give_up(Refusal { reason: Reason::UnseenUse, detail: "io_uring".into() }));
}

/// Serves a call that was caught on its way to the kernel, unless it has to be made where it stands.
///
/// # Safety
/// The system call's own contract is kept.
pub unsafe fn serve_inline(call: &mut Call) -> bool {
    let number = c_long::from(call.rax as c_int);
    if !life::is_enabled() {
        return false;
    }
    // SAFETY: the caller vouches for the call.
    let flags = unsafe { clone_flags(number, &call.arguments) };
    let keeps_stack = number == libc::SYS_fork || (number == libc::SYS_clone && call.arguments[1] == 0);
    let is_fork = |flags| keeps_stack && flags & (CLONE_VM | CLONE_FILES | CLONE_THREAD | CLONE_SETTLS) == 0;
    if let Some(flags) = flags.filter(|flags| !is_fork(*flags)) {
        // The child goes on from the instruction, perhaps on another stack, and no hook learns of it.
        // Nothing is printed, since leak checkers do this at every exit.
        if flags & CLONE_THREAD == 0 {
            inside::run(|| process::forbid(Reason::UnseenUse));
        }
        return false;
    }
    let saved = errno().get();
    // SAFETY: the caller vouches for the call.
    let result = unsafe { route(number, call.arguments) };
    call.rax = if result == -1 { -c_long::from(errno().get()) } else { result };
    errno().set(saved);
    true
}

/// What a call shares with the thread or process that it makes, if it makes one.
///
/// # Safety
/// The system call's own contract is kept.
unsafe fn clone_flags(number: c_long, [first, ..]: &[usize; 6]) -> Option<c_int> {
    match number {
        libc::SYS_fork => Some(0),
        libc::SYS_vfork => Some(CLONE_VM),
        libc::SYS_clone => Some(*first as c_int),
        // SAFETY: the argument is null, or begins with the flags.
        libc::SYS_clone3 => Some(unsafe { (*first as *const c_int).as_ref() }.copied().unwrap_or(CLONE_THREAD)),
        _ => None,
    }
}

/// Makes a wait whose C function hides what the system call does: leave in `timeout` what remains of it.
///
/// # Safety
/// `timeout` is zero, or the address of a `timespec`.
unsafe fn counting_down(timeout: usize, wait: impl FnOnce() -> c_long) -> c_long {
    let timeout = timeout as *mut libc::timespec;
    // SAFETY: the caller vouches for it.
    let given = unsafe { timeout.as_ref() }.and_then(poll::duration).filter(|given| !given.is_zero());
    let Some(given) = given else { return wait() };
    let (start, result) = (now(), wait());
    let left = given.saturating_sub(now().since(start));
    // Unlike a store, the kernel's copy bears a timeout in memory that is read-only.
    // SAFETY: the caller vouches for it, and it is only written if the kernel could.
    unsafe {
        if syscalls::syscall!(syscalls::Sysno::clock_gettime, libc::CLOCK_MONOTONIC, timeout).is_ok() {
            *timeout = libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
        }
    }
    result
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
    const CANCEL_DISABLE: c_int = 1;
    // Unlike the hooks, a system call is no cancellation point.
    let (cancels, mut state) = (CANCELS.load(Relaxed), 0);
    // SAFETY: the caller vouches for the call, and the state is a live integer.
    unsafe {
        cancels.then(|| real::pthread_setcancelstate(CANCEL_DISABLE, &raw mut state));
        let result = Entry::SystemCall.lead_to(|| dispatch(number, arguments));
        cancels.then(|| real::pthread_setcancelstate(state, &raw mut state));
        result
    }
}

/// # Safety
/// The system call's own contract is kept.
unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> c_long {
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
            libc::SYS_bind => to!(sockets::bind: a b c),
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
            libc::SYS_ppoll => counting_down(c, || to!(poll::ppoll: a b c d)),
            libc::SYS_select => to!(select::select: a b c d e),
            libc::SYS_pselect6 => {
                let mask = (f as *const usize).as_ref().copied().unwrap_or(0);
                counting_down(e, || to!(select::pselect: a b c d e mask))
            }
            libc::SYS_epoll_create => to!(epoll::epoll_create: a),
            libc::SYS_epoll_create1 => to!(epoll::epoll_create1: a),
            libc::SYS_epoll_ctl => to!(epoll::epoll_ctl: a b c d),
            libc::SYS_epoll_wait => to!(epoll::epoll_wait: a b c d),
            libc::SYS_epoll_pwait => to!(epoll::epoll_pwait: a b c d e),
            libc::SYS_epoll_pwait2 => to!(epoll::epoll_pwait2: a b c d e),
            libc::SYS_execve | libc::SYS_execveat => processes::executing(call),
            libc::SYS_fork | libc::SYS_clone | libc::SYS_clone3 => {
                let flags = clone_flags(number, &arguments).unwrap_or(CLONE_THREAD);
                if flags & (CLONE_VM | CLONE_FILES | CLONE_THREAD) == 0 {
                    return processes::forking(flags, call);
                }
                if flags & CLONE_THREAD == 0 {
                    inside::run(|| process::forbid(Reason::UnseenUse));
                }
                call()
            }
            libc::SYS_mlockall => to!(limits::mlockall: a),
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
                life::before_exit();
                call()
            }
            libc::SYS_io_uring_setup => {
                let ring = call();
                if ring >= 0 && !uring::watch(ring as c_int, &*(b as *const _)) {
                    give_up_for_uring();
                }
                ring
            }
            libc::SYS_io_uring_enter | libc::SYS_io_uring_register => {
                let is_harmless = || match number {
                    libc::SYS_io_uring_enter => uring::may_enter(a as _, b as _, d as _),
                    _ => uring::may_register(b as _, c, d as _),
                };
                if !(survey::has_given_up() || is_harmless()) {
                    give_up_for_uring();
                }
                call()
            }
            _ => call(),
        }
    }
}
