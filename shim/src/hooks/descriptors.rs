//! Closing, duplicating and controlling descriptors.

use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_runtime::{QueueLength, calls, private, process};
use syscalls::{Sysno, syscall};

use super::sockets::steadily;
use crate::call::{self, Trip, with_socket};
use crate::errno::fail;
use crate::inside::Side;
use crate::{inside, life, real, table, uring};

const SIOCOUTQNSD: c_ulong = 0x894b;
/// `SIOCGSTAMP` and `SIOCGSTAMPNS`, by the old and the new numbers.
const LAST_STAMP: [c_ulong; 4] = [0x8906, 0x8907, 0x8010_8906, 0x8010_8907];
/// The requests about interfaces and routes, for which any socket will do.
const DEVICE_REQUESTS: std::ops::RangeInclusive<c_ulong> = 0x8910..=0x89ff;

hooks! {
    fn close | __close(fd: c_int) -> c_int {
        // The C library's `close` acts on a cancellation, which must not meet the runtime's locks.
        if call::CANCELS.load(Relaxed) && inside::border().side.get() == Side::Inside {
            return syscall!(Sysno::close, fd).map_or(-1, |_| 0);
        }
        if table::is_followed(fd) {
            inside::run(|| table::remove(fd));
        } else if private::may_be(fd) && inside::run(|| !private::within(fd, fd).is_empty()) == Some(true) {
            return fail(Errno::BADF);
        }
        uring::closing(fd);
        call::touch_kernel();
        real::close(fd)
    }

    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int {
        let close = |first: c_uint, last: c_uint| syscall!(Sysno::close_range, first, last, flags).map(drop);
        let closes = flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 && first <= last && life::is_enabled();
        let result = closes.then(|| inside::run(|| close_around_ours(first, last, close))).flatten();
        result.unwrap_or_else(|| close(first, last)).map_or_else(|error| fail(Errno::from_raw_os_error(error.into_raw())), |()| 0)
    }

    fn closefrom(first: c_int) {
        if !life::is_enabled() || close_range(first.max(0) as c_uint, c_uint::MAX, 0) != 0 {
            real::closefrom(first);
        }
    }

    fn dup(fd: c_int) -> c_int {
        duplicated(fd, real::dup(fd))
    }

    fn dup2 | __dup2(fd: c_int, target: c_int) -> c_int {
        replace(fd, target, || real::dup2(fd, target))
    }

    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int {
        let call = || real::dup3(fd, target, flags);
        if flags & !libc::O_CLOEXEC == 0 { replace(fd, target, call) } else { call() }
    }

    fn fcntl | fcntl64 | __fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
        let call = || real::fcntl(fd, command, argument);
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicated(fd, call()),
            libc::F_SETFL if table::is_followed(fd) => {
                let trip = if argument as c_int & libc::O_ASYNC != 0 { call::detour(fd, "O_ASYNC") } else { Trip::UNFOLLOWED };
                let result = set_non_blocking(fd, call(), || argument as c_int & libc::O_NONBLOCK != 0);
                trip.end_with(drop);
                result
            }
            libc::F_SETFD if argument as c_int & libc::FD_CLOEXEC == 0 => {
                call::borrow(fd);
                call()
            }
            libc::F_SETFD => set_close_on_exec(fd, call()),
            _ => call(),
        }
    }

    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
        let call = || real::ioctl(fd, request, argument);
        if !table::is_followed(fd) {
            return call();
        }
        // The kernel looks at the low half only.
        let which = match c_ulong::from(request as u32) {
            libc::FIONBIO => return set_non_blocking(fd, call(), || *argument.cast::<c_int>() != 0),
            libc::FIOCLEX => return set_close_on_exec(fd, call()),
            libc::FIONREAD if !argument.is_null() => Some(QueueLength::Unread),
            libc::TIOCOUTQ if !argument.is_null() => Some(QueueLength::Unacknowledged),
            SIOCOUTQNSD if !argument.is_null() => Some(QueueLength::Unsent),
            libc::FIOASYNC => None,
            other if LAST_STAMP.contains(&other) => {
                call::pin(fd, Reason::UnusualOption, "SIOCGSTAMP");
                return call();
            }
            other if DEVICE_REQUESTS.contains(&other) => return call(),
            _ => return steadily(fd, call),
        };
        let length = which.and_then(|which| with_socket(fd, |socket| calls::queue_length(socket, which).map_err(Trip::new)));
        match length.unwrap_or_else(|| Err(call::detour(fd, "ioctl"))) {
            Ok(length) => {
                argument.cast::<c_int>().write_unaligned(length as c_int);
                0
            }
            Err(trip) => {
                let result = call();
                trip.end_with(drop);
                result
            }
        }
    }
}

fn set_non_blocking(fd: c_int, result: c_int, on: impl FnOnce() -> bool) -> c_int {
    if result == 0 {
        with_socket(fd, |socket| calls::steadily(socket, || socket.habits.set_non_blocking(on())));
    }
    result
}

fn set_close_on_exec(fd: c_int, result: c_int) -> c_int {
    if table::is_followed(fd) && !table::is_inherited(fd) {
        inside::run(|| table::socket(fd).map(|socket| socket.note_close_on_exec()));
    }
    result
}

fn duplicated(fd: c_int, copy: c_int) -> c_int {
    if copy >= 0 && table::is_followed(fd) {
        call::borrow(fd);
        inside::run(|| {
            // The program may go on with the copy alone.
            table::socket(fd).inspect(|socket| table::end_passthrough(fd, socket));
            table::get(fd).into_iter().for_each(|object| table::insert_duplicate(copy, object));
        });
    }
    copy
}

/// Makes a call that puts a duplicate of `fd` at `target`.
fn replace(fd: c_int, target: c_int, call: impl FnOnce() -> c_int) -> c_int {
    if fd == target {
        return call();
    }
    if table::is_followed(target) || private::may_be(target) {
        // SAFETY: the command takes no pointer.
        let is_open = unsafe { syscall!(Sysno::fcntl, fd, libc::F_GETFD) }.is_ok();
        let clear = || {
            table::remove(target);
            process::vacate(target)
        };
        if let Some(Err(errno)) = is_open.then(|| inside::run(clear)).flatten() {
            return fail(errno);
        }
    }
    duplicated(fd, call())
}

fn close_around_ours<E>(
    mut first: c_uint,
    last: c_uint,
    close: impl Fn(c_uint, c_uint) -> Result<(), E>,
) -> Result<(), E> {
    let number = |fd: c_uint| c_int::try_from(fd).unwrap_or(c_int::MAX);
    (number(first)..table::end()).take_while(|fd| *fd <= number(last)).for_each(table::remove);
    for ours in private::within(number(first), number(last)).into_iter().map(|fd| fd as c_uint) {
        if first < ours {
            close(first, ours - 1)?;
        }
        first = ours + 1;
    }
    if first <= last { close(first, last) } else { Ok(()) }
}
