//! `poll`, `select` and `epoll`. Timeouts are in milliseconds, and a mask is the list of the signals that it blocks.

use std::ffi::c_int;
use std::ptr;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec};

use super::signal::set_of;
use super::{Fd, Plain, count, done, opened};
use crate::transcript::{Outcome, Ready};

pub const FOREVER: c_int = -1;
/// Every condition that `poll` can be asked for.
pub const ANY: i16 =
    libc::POLLIN | libc::POLLPRI | libc::POLLOUT | libc::POLLRDNORM | libc::POLLWRNORM | libc::POLLRDHUP;

unsafe extern "C" {
    fn __poll_chk(fds: *mut pollfd, len: nfds_t, timeout: c_int, size: usize) -> c_int;
    fn __ppoll_chk(
        fds: *mut pollfd,
        len: nfds_t,
        timeout: *const timespec,
        mask: *const sigset_t,
        size: usize,
    ) -> c_int;
    fn epoll_pwait2(
        fd: c_int,
        out: *mut epoll_event,
        len: c_int,
        timeout: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
}

pub fn timeval(milliseconds: i64) -> libc::timeval {
    libc::timeval { tv_sec: milliseconds / 1000, tv_usec: milliseconds % 1000 * 1000 }
}

fn spec(milliseconds: c_int) -> Option<timespec> {
    let milliseconds = i64::from(milliseconds);
    (milliseconds >= 0).then_some(timespec { tv_sec: milliseconds / 1000, tv_nsec: milliseconds % 1000 * 1_000_000 })
}

fn or_null<T>(value: &Option<T>) -> *const T {
    value.as_ref().map_or(ptr::null(), ptr::from_ref)
}

type Polled = Outcome<(usize, Vec<Ready>)>;

fn polling(asked: &[(Fd, i16)], call: impl FnOnce(*mut pollfd, nfds_t) -> c_int) -> Polled {
    // The call must overwrite what is in `revents`.
    let mut fds: Vec<_> = asked.iter().map(|&(fd, events)| pollfd { fd: fd.0, events, revents: 0x400 }).collect();
    let ready = count(call(fds.as_mut_ptr(), fds.len() as nfds_t))?;
    Ok((ready, fds.iter().map(|fd| Ready(fd.revents.into())).collect()))
}

pub fn poll(asked: &[(Fd, i16)], timeout: c_int) -> Polled {
    // SAFETY: the pointer and the length are a slice's.
    polling(asked, |fds, len| unsafe { libc::poll(fds, len, timeout) })
}

pub fn ppoll(asked: &[(Fd, i16)], timeout: c_int, mask: &[c_int]) -> Polled {
    // SAFETY: the pointer and the length are a slice's, and the rest outlive the call.
    polling(asked, |fds, len| unsafe { libc::ppoll(fds, len, or_null(&spec(timeout)), &set_of(mask)) })
}

/// The caller claims that the array has `capacity` entries.
pub fn poll_chk(asked: &[(Fd, i16)], timeout: c_int, capacity: usize) -> Polled {
    // SAFETY: the pointer and the length are a slice's.
    polling(asked, |fds, len| unsafe { __poll_chk(fds, len, timeout, capacity * size_of::<pollfd>()) })
}

pub fn ppoll_chk(asked: &[(Fd, i16)], timeout: c_int, capacity: usize) -> Polled {
    let (timeout, size) = (spec(timeout), capacity * size_of::<pollfd>());
    // SAFETY: the pointer and the length are a slice's, and the timeout outlives the call.
    polling(asked, |fds, len| unsafe { __ppoll_chk(fds, len, or_null(&timeout), ptr::null(), size) })
}

/// The count, and whether each descriptor is left in its set: to read, to write, and exceptional.
type Selected = Outcome<(usize, [Vec<bool>; 3])>;

fn selecting(asked: [&[Fd]; 3], call: impl FnOnce(c_int, [*mut fd_set; 3]) -> c_int) -> Selected {
    let limit = asked.iter().flat_map(|fds| fds.iter()).map(|fd| fd.0 + 1).max().unwrap_or(0);
    assert!(limit as usize <= libc::FD_SETSIZE);
    let mut sets = [fd_set::zeroed(); 3];
    for (set, fds) in sets.iter_mut().zip(asked) {
        // SAFETY: each descriptor fits the set.
        fds.iter().for_each(|fd| unsafe { libc::FD_SET(fd.0, set) });
    }
    let ready = count(call(limit, sets.each_mut().map(ptr::from_mut)))?;
    // SAFETY: each descriptor fits the set.
    Ok((ready, [0, 1, 2].map(|at| asked[at].iter().map(|fd| unsafe { libc::FD_ISSET(fd.0, &sets[at]) }).collect())))
}

/// Also returns whether `select` has counted its timeout down to nothing.
pub fn select(asked: [&[Fd]; 3], timeout: i64) -> (Selected, bool) {
    let mut left = timeval(timeout);
    // SAFETY: the sets and the timeout are ours.
    let selected =
        selecting(asked, |limit, [read, write, odd]| unsafe { libc::select(limit, read, write, odd, &mut left) });
    (selected, left.tv_sec == 0 && left.tv_usec == 0)
}

pub fn pselect(asked: [&[Fd]; 3], timeout: c_int, mask: &[c_int]) -> Selected {
    let (timeout, mask) = (spec(timeout), set_of(mask));
    // SAFETY: the sets, the timeout and the mask are ours.
    selecting(asked, |limit, [read, write, odd]| unsafe {
        libc::pselect(limit, read, write, odd, or_null(&timeout), &mask)
    })
}

impl Fd {
    /// All that `poll` reports now.
    pub fn ready(self) -> Ready {
        poll(&[(self, ANY)], 0).unwrap().1[0]
    }

    pub fn await_ready(self, events: i16) -> Ready {
        poll(&[(self, events)], 4000).unwrap().1[0]
    }
}

#[derive(Clone, Copy)]
pub struct Epoll(pub Fd);

/// The tag and the bits of each event, sorted by tag.
pub type Events = Outcome<Vec<(u64, Ready)>>;

fn gathering(room: usize, call: impl FnOnce(*mut epoll_event, c_int) -> c_int) -> Events {
    let mut events = vec![epoll_event { events: 0, u64: 0 }; room];
    let ready = count(call(events.as_mut_ptr(), room as c_int))?;
    let mut events: Vec<_> = events[..ready].iter().map(|event| (event.u64, Ready(event.events as i32))).collect();
    events.sort_by_key(|(tag, _)| *tag);
    Ok(events)
}

impl Epoll {
    const ROOM: usize = 64;

    pub fn new() -> Self {
        // SAFETY: no memory is passed.
        Self(opened(unsafe { libc::epoll_create1(0) }).unwrap())
    }

    /// A set that holds `fd` with the tag 1. It is made by the older call.
    pub fn of(fd: Fd, events: c_int) -> Self {
        // SAFETY: no memory is passed.
        let epoll = Self(opened(unsafe { libc::epoll_create(1) }).unwrap());
        epoll.add(fd, events, 1).unwrap();
        epoll
    }

    fn control(self, operation: c_int, fd: Fd, events: c_int, tag: u64) -> Outcome<()> {
        // SAFETY: the event outlives the call.
        done(unsafe {
            libc::epoll_ctl(self.0.0, operation, fd.0, &mut epoll_event { events: events as u32, u64: tag })
        })
    }

    pub fn add(self, fd: Fd, events: c_int, tag: u64) -> Outcome<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, events, tag)
    }

    pub fn modify(self, fd: Fd, events: c_int, tag: u64) -> Outcome<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, events, tag)
    }

    pub fn delete(self, fd: Fd) -> Outcome<()> {
        // SAFETY: deleting takes no event.
        done(unsafe { libc::epoll_ctl(self.0.0, libc::EPOLL_CTL_DEL, fd.0, ptr::null_mut()) })
    }

    pub fn wait_for(self, room: usize, timeout: c_int) -> Events {
        // SAFETY: the pointer and the length are a slice's.
        gathering(room, |events, room| unsafe { libc::epoll_wait(self.0.0, events, room, timeout) })
    }

    pub fn wait(self, timeout: c_int) -> Events {
        self.wait_for(Self::ROOM, timeout)
    }

    pub fn pwait(self, timeout: c_int, mask: &[c_int]) -> Events {
        // SAFETY: the pointer and the length are a slice's, and the mask outlives the call.
        gathering(Self::ROOM, |events, room| unsafe {
            libc::epoll_pwait(self.0.0, events, room, timeout, &set_of(mask))
        })
    }

    pub fn pwait2(self, timeout: c_int, mask: &[c_int]) -> Events {
        let (timeout, mask) = (spec(timeout), set_of(mask));
        // SAFETY: the pointer and the length are a slice's, and the rest outlive the call.
        gathering(Self::ROOM, |events, room| unsafe { epoll_pwait2(self.0.0, events, room, or_null(&timeout), &mask) })
    }
}
