//! `select` and `pselect`, by way of `poll`.

use std::ffi::c_int;
use std::time::Duration;

use libc::{POLLERR, POLLHUP, POLLIN, POLLOUT, POLLPRI, fd_set, pollfd, sigset_t, timespec, timeval};
use rustix::io::Errno;
use sidelane_runtime::{Limit, Stop, now};

use super::poll::{limit, wait_inside};
use crate::call::{Served, serve};
use crate::{real, table};

/// For each of the three sets, the event to ask for and those that count.
const EVENTS: [(i16, i16); 3] =
    [(POLLIN, POLLIN | POLLHUP | POLLERR), (POLLOUT, POLLOUT | POLLERR), (POLLPRI, POLLPRI)];

hooks! {
    fn select | __select(count: c_int, read: *mut fd_set, write: *mut fd_set, urgent: *mut fd_set, timeout: *mut timeval) -> c_int {
        let span = |time: &timeval| {
            Duration::from_secs(time.tv_sec.try_into().ok()?).checked_add(Duration::from_micros(time.tv_usec.try_into().ok()?))
        };
        let limit = || timeout.as_ref().map_or(Some(None), |time| span(time).map(Some)).map(Limit::after);
        let Some((result, limit)) = Sets::new(count, [read, write, urgent]).wait(limit) else {
            return real::select(count, read, write, urgent, timeout);
        };
        if let Some(timeout) = timeout.as_mut() {
            let left = limit.deadline.since(now());
            *timeout = timeval { tv_sec: left.as_secs() as _, tv_usec: left.subsec_micros().into() };
        }
        result
    }

    fn pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, urgent: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int {
        let outcome = Sets::new(count, [read, write, urgent]).wait(|| limit(timeout, mask));
        outcome.map_or_else(|| real::pselect(count, read, write, urgent, timeout, mask), |(result, _)| result)
    }
}

/// The program's three sets, each null or of `count` bits.
struct Sets {
    count: usize,
    words: [*mut u64; 3],
}

impl Sets {
    /// # Safety
    /// Each set is null, or has a bit for every open descriptor below `count`.
    unsafe fn new(count: c_int, sets: [*mut fd_set; 3]) -> Self {
        // A program may give its limit on open files with sets of the usual size: the kernel stops at its table's end.
        let usual = table::end().max(libc::FD_SETSIZE as c_int);
        // SAFETY: the command takes no pointer.
        let is_meant =
            count <= usual || unsafe { syscalls::syscall!(syscalls::Sysno::fcntl, count - 1, libc::F_GETFD) }.is_ok();
        Self { count: if is_meant { count.max(0) } else { usual } as usize, words: sets.map(<*mut _>::cast) }
    }

    fn word(&self, set: usize, index: usize) -> u64 {
        // SAFETY: the set has this word.
        if self.words[set].is_null() { 0 } else { unsafe { self.words[set].add(index).read() } }
    }

    fn entries(&self) -> impl Iterator<Item = pollfd> {
        (0..self.count.div_ceil(64)).flat_map(move |index| {
            let words = [0, 1, 2].map(|set| self.word(set, index));
            let mut rest = words[0] | words[1] | words[2];
            std::iter::from_fn(move || {
                let bit =
                    Some(rest.trailing_zeros() as usize).filter(|bit| *bit < 64 && 64 * index + bit < self.count)?;
                rest &= rest - 1;
                let events =
                    (0..3).filter(|set| words[*set] >> bit & 1 != 0).fold(0, |events, set| events | EVENTS[set].0);
                Some(pollfd { fd: (64 * index + bit) as c_int, events, revents: 0 })
            })
        })
    }

    /// The sets in which an entry is ready.
    fn hits(entry: &pollfd) -> impl Iterator<Item = usize> {
        (0..3).filter(|set| entry.events & EVENTS[*set].0 != 0 && entry.revents & EVENTS[*set].1 != 0)
    }

    fn report(&self, entries: &[pollfd]) -> usize {
        for words in self.words.into_iter().filter(|words| !words.is_null()) {
            // SAFETY: the set has this many words.
            unsafe { words.write_bytes(0, self.count.div_ceil(64)) };
        }
        let hits = entries.iter().flat_map(|entry| Self::hits(entry).map(|set| (set, entry.fd as usize)));
        // SAFETY: the bit was set in this set.
        hits.map(|(set, fd)| unsafe { *self.words[set].add(fd / 64) |= 1 << (fd % 64) }).count()
    }

    fn wait_inside(&self, limit: Limit) -> Option<Result<usize, Stop>> {
        let mut entries: Vec<_> = self.entries().collect();
        let mut outcome = wait_inside(&mut entries, limit)?;
        loop {
            match outcome {
                Err(stop) => return Some(Err(stop)),
                Ok(_) if entries.iter().any(|entry| entry.revents & libc::POLLNVAL != 0) => {
                    return Some(Err(Errno::BADF.into()));
                }
                // A hang-up ends a `poll` even where `select` was not asked about it.
                Ok(1..) if entries.iter().all(|entry| Self::hits(entry).next().is_none()) => {
                    entries.retain(|entry| entry.revents == 0);
                    outcome = wait_inside(&mut entries, limit)
                        .unwrap_or_else(|| sidelane_runtime::poll(&mut entries, [], limit));
                }
                Ok(_) => return Some(Ok(self.report(&entries))),
            }
        }
    }

    /// `None` if the call is the kernel's.
    fn wait(&self, limit: impl FnOnce() -> Option<Limit>) -> Option<(c_int, Limit)> {
        let limit = (table::end() > 0 && self.entries().any(|entry| table::is_followed(entry.fd))).then(limit)??;
        match serve(limit.mask, || self.wait_inside(limit)) {
            Served::Returned(result) => Some((result as c_int, limit)),
            Served::Kernel(_) => None,
        }
    }
}
