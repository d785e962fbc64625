//! `poll` and `ppoll`, and the timeouts and masks that every wait takes.

use std::ffi::c_int;
use std::slice;
use std::time::Duration;

use libc::{nfds_t, pollfd, sigset_t, timespec};
use sidelane_runtime::{Limit, Pollable, Stop};

use super::check_room;
use crate::call::{Served, serve};
use crate::{real, table};

hooks! {
    fn poll | __poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
        wait(entries, count, || Some(after_millis(timeout)), || real::poll(entries, count, timeout))
    }

    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        wait(entries, count, || limit(timeout, mask), || real::ppoll(entries, count, timeout, mask))
    }

    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int {
        check_room(count as usize, room / size_of::<pollfd>());
        poll(entries, count, timeout)
    }

    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t, room: usize) -> c_int {
        check_room(count as usize, room / size_of::<pollfd>());
        ppoll(entries, count, timeout, mask)
    }
}

/// `None` for a time that the kernel refuses.
pub fn duration(time: &timespec) -> Option<Duration> {
    let nanos = u32::try_from(time.tv_nsec).ok().filter(|nanos| *nanos < 1_000_000_000)?;
    Some(Duration::new(time.tv_sec.try_into().ok()?, nanos))
}

#[inline]
pub fn after_millis(timeout: c_int) -> Limit {
    Limit::after(u64::try_from(timeout).ok().map(Duration::from_millis))
}

/// # Safety
/// `mask` is null or valid.
#[inline]
pub unsafe fn under(limit: Limit, mask: *const sigset_t) -> Limit {
    // SAFETY: a set's first word holds every signal.
    Limit { mask: unsafe { mask.cast::<u64>().as_ref() }.copied(), ..limit }
}

/// # Safety
/// Each pointer is null or valid.
pub unsafe fn limit(timeout: *const timespec, mask: *const sigset_t) -> Option<Limit> {
    // SAFETY: the caller vouches for them.
    unsafe {
        let timeout = match timeout.as_ref() {
            Some(timeout) => Some(duration(timeout)?),
            None => None,
        };
        Some(under(Limit::after(timeout), mask))
    }
}

/// Waits in the runtime, unless the kernel answers for every entry for good. For use inside.
pub fn wait_inside(entries: &mut [pollfd], limit: Limit) -> Option<Result<usize, Stop>> {
    let is_live = |object: &Pollable| !matches!(object, Pollable::Socket(socket) if socket.is_pinned());
    let follow = |(index, entry): (usize, &pollfd)| Some((index, table::get(entry.fd).filter(is_live)?));
    let followed: Vec<_> = entries.iter().enumerate().filter_map(follow).collect();
    (!followed.is_empty()).then(|| sidelane_runtime::poll(entries, followed, limit))
}

/// # Safety
/// `entries` is null or points to `count` entries.
#[inline(always)]
unsafe fn wait(
    entries: *mut pollfd,
    count: nfds_t,
    limit: impl FnOnce() -> Option<Limit>,
    call: impl FnOnce() -> c_int,
) -> c_int {
    // The kernel refuses a count above the limit on open files, without reading the array.
    if entries.is_null() || count > 1 << 20 {
        return call();
    }
    // SAFETY: the caller vouches for them.
    let entries = unsafe { slice::from_raw_parts_mut(entries, count as usize) };
    let mut followed = entries.iter().map(|entry| entry.fd).filter(|fd| table::is_followed(*fd));
    let Some(first) = followed.next() else { return call() };
    if let Some(pass) = followed.next().is_none().then(|| table::pass(first, 0)).flatten() {
        let result = call();
        pass.end();
        return result;
    }
    match limit().map(|limit| serve(limit.mask, || wait_inside(entries, limit))) {
        Some(Served::Returned(result)) => result as c_int,
        _ => call(),
    }
}
