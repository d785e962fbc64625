//! The epoll family.

use std::ffi::c_int;
use std::slice;

use libc::{epoll_event, sigset_t, timespec};
use sidelane_flow::Reason;
use sidelane_runtime::{Epoll, Event, Limit, Operation, Pollable, calls};

use super::poll::{after_millis, limit, under};
use crate::call::{self, Served, serve};
use crate::errno::fail;
use crate::{inside, life, real, table};

hooks! {
    fn epoll_create(size: c_int) -> c_int {
        created(real::epoll_create(size))
    }

    fn epoll_create1(flags: c_int) -> c_int {
        created(real::epoll_create1(flags))
    }

    fn epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int {
        let given = || event.as_ref().map(|event| Event { events: event.events, data: event.u64 });
        let change = match operation {
            _ if !table::is_followed(fd) => None,
            libc::EPOLL_CTL_ADD => given().map(Operation::Add),
            libc::EPOLL_CTL_MOD => given().map(Operation::Modify),
            libc::EPOLL_CTL_DEL => Some(Operation::Delete),
            _ => None,
        };
        let control = |change| match (table::epoll(epoll), table::get(fd)?) {
            (Some(epoll), Pollable::Socket(socket)) => Some(calls::control(&socket, &epoll, fd, change)),
            (Some(epoll), Pollable::Epoll(child)) => Some(sidelane_runtime::epoll::control_child(&epoll, &child, fd, change)),
            (None, object) => {
                // It may be a set that no hook has seen made. Only a set answers this with `ENOENT`.
                let mut probe = epoll_event { events: 0, u64: 0 };
                let unnamed = real::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3);
                real::epoll_ctl(epoll, libc::EPOLL_CTL_MOD, unnamed, &raw mut probe);
                if unnamed < 0 || crate::errno::errno().get() == libc::ENOENT {
                    table::give_up(&object, Reason::UnusualEpoll);
                }
                let _ = syscalls::syscall!(syscalls::Sysno::close, unnamed);
                None
            }
        };
        match change.and_then(|change| inside::run(|| control(change))?) {
            Some(result) => result.map_or_else(fail, |()| 0),
            None => {
                call::touch_kernel();
                real::epoll_ctl(epoll, operation, fd, event)
            }
        }
    }

    fn epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int {
        wait(epoll, events, room, || Some(after_millis(timeout))).unwrap_or_else(|| real::epoll_wait(epoll, events, room, timeout))
    }

    fn epoll_pwait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int {
        wait(epoll, events, room, || Some(under(after_millis(timeout), mask)))
            .unwrap_or_else(|| real::epoll_pwait(epoll, events, room, timeout, mask))
    }

    fn epoll_pwait2(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        wait(epoll, events, room, || limit(timeout, mask)).unwrap_or_else(|| real::epoll_pwait2(epoll, events, room, timeout, mask))
    }
}

fn created(fd: c_int) -> c_int {
    if fd >= 0 && life::is_enabled() {
        inside::run(|| table::insert(fd, Pollable::Epoll(Epoll::new(fd))));
    }
    fd
}

/// `None` if the call is the kernel's.
///
/// # Safety
/// `events` is null or has `room` places.
#[inline]
unsafe fn wait(
    fd: c_int,
    events: *mut epoll_event,
    room: c_int,
    limit: impl FnOnce() -> Option<Limit>,
) -> Option<c_int> {
    let limit = (table::is_followed(fd) && room > 0 && !events.is_null()).then(limit)??;
    // SAFETY: the caller vouches for the array, and `Event` has the layout of its elements.
    let events = unsafe { slice::from_raw_parts_mut(events.cast(), room as usize) };
    match serve(limit.mask, || table::epoll(fd).map(|epoll| sidelane_runtime::epoll::wait(&epoll, fd, events, limit))) {
        Served::Returned(result) => Some(result as c_int),
        Served::Kernel(_) => None,
    }
}
