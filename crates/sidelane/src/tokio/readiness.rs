//! What one socket was last reported ready for, and the tasks that wait for more.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use libc::{EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP};
use slab::Slab;
use tokio::io::{Interest, Ready};

/// A set of `EPOLL*` flags.
pub(super) type Flags = i32;

/// What a socket is registered for.
pub(super) const WATCHED: Flags = EPOLLIN | EPOLLOUT | EPOLLRDHUP | libc::EPOLLET;
/// Reported to every waiter when the runtime shuts down. The kernel never reports this flag.
pub(super) const ABANDONED: Flags = libc::EPOLLONESHOT;
/// What lets a read or a write go ahead.
pub(super) const READ: Flags = EPOLLIN | EPOLLRDHUP | EPOLLHUP | EPOLLERR;
pub(super) const WRITE: Flags = EPOLLOUT | EPOLLHUP | EPOLLERR;
/// These hold for good.
const FINAL: Flags = EPOLLRDHUP | EPOLLHUP | ABANDONED;

/// Each of tokio's kinds of readiness, the flags that mean it, and the interest that asks for it.
const MEANINGS: [(Ready, Flags, Interest); 5] = [
    (Ready::READABLE, EPOLLIN, Interest::READABLE),
    (Ready::READ_CLOSED, EPOLLRDHUP | EPOLLHUP, Interest::READABLE),
    (Ready::WRITABLE, EPOLLOUT, Interest::WRITABLE),
    (Ready::WRITE_CLOSED, EPOLLHUP, Interest::WRITABLE),
    (Ready::ERROR, EPOLLERR, Interest::ERROR),
];

pub(super) fn flags_of(interest: Interest) -> Flags {
    let asked = MEANINGS.iter().filter(|(.., asker)| interest.add(*asker) == interest);
    asked.fold(0, |all, (_, flags, _)| all | flags)
}

/// The flags at one moment, in the low half, and the count of reports until then.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Seen(u64);

impl Seen {
    #[inline]
    pub(super) fn has(self, flags: Flags) -> bool {
        self.0 as Flags & flags != 0
    }

    pub(super) fn ready(self, interest: Interest) -> Ready {
        let met = MEANINGS.iter().filter(|(_, flags, asker)| self.has(*flags) && interest.add(*asker) == interest);
        met.fold(Ready::EMPTY, |all, (ready, ..)| all | *ready)
    }
}

/// Where a waiter keeps its waker. All `poll_*` calls of one direction share a place, and each future has its own.
pub(super) type Place = Option<usize>;
pub(super) const READER: Place = Some(0);
pub(super) const WRITER: Place = Some(1);

pub(super) struct Readiness {
    state: AtomicU64,
    waiters: Mutex<Slab<(Flags, Option<Waker>)>>,
}

impl Readiness {
    pub(super) fn new() -> Self {
        Self { state: AtomicU64::new(0), waiters: Mutex::new((0..2).map(|place| (place, (0, None))).collect()) }
    }

    #[inline]
    pub(super) fn now(&self) -> Seen {
        Seen(self.state.load(Acquire))
    }

    /// Adds `flags`, and moves the wakers of those who wait for them to `woken`.
    pub(super) fn report(&self, flags: Flags, woken: &mut Vec<Waker>) {
        let add = |state: u64| Some(state.wrapping_add(1 << 32) | u64::from(flags.cast_unsigned()));
        let _ = self.state.fetch_update(AcqRel, Acquire, add);
        let mut waiters = self.waiters();
        let met = waiters.iter_mut().filter(|(_, (wanted, _))| (wanted | ABANDONED) & flags != 0);
        woken.extend(met.filter_map(|(_, (_, waker))| waker.take()));
    }

    /// Forgets `flags`, which a call has used up, unless there has been a report since it began with `seen`.
    #[inline]
    pub(super) fn clear(&self, seen: Seen, flags: Flags) {
        let kept = !u64::from((flags & !FINAL).cast_unsigned());
        let _ = self.state.fetch_update(AcqRel, Acquire, |state| (state >> 32 == seen.0 >> 32).then_some(state & kept));
    }

    /// Has `waker` woken at the next report of `wanted`. The caller must then look again.
    pub(super) fn enlist(&self, place: &mut Place, wanted: Flags, waker: &Waker) {
        let mut waiters = self.waiters();
        let place = *place.get_or_insert_with(|| waiters.insert((0, None)));
        let (flags, kept) = &mut waiters[place];
        *flags = wanted;
        if kept.as_ref().is_none_or(|kept| !kept.will_wake(waker)) {
            let former = kept.replace(waker.clone());
            // Dropping a waker may drop a future that waits here.
            drop((waiters, former));
        }
    }

    /// Gives up a future's place.
    pub(super) fn leave(&self, place: usize) {
        let waiter = self.waiters().remove(place);
        drop(waiter);
    }

    fn waiters(&self) -> MutexGuard<'_, Slab<(Flags, Option<Waker>)>> {
        self.waiters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(readiness: &Readiness, flags: Flags) -> usize {
        let mut woken = Vec::new();
        readiness.report(flags, &mut woken);
        woken.len()
    }

    #[test]
    fn a_report_that_comes_during_a_call_is_not_cleared_with_the_one_before() {
        let readiness = Readiness::new();
        report(&readiness, EPOLLIN);
        let before = readiness.now();
        report(&readiness, EPOLLIN | EPOLLRDHUP);
        readiness.clear(before, READ);
        assert_eq!(readiness.now().ready(Interest::READABLE), Ready::READABLE | Ready::READ_CLOSED);
        readiness.clear(readiness.now(), READ);
        assert_eq!(readiness.now().ready(Interest::READABLE), Ready::READ_CLOSED);
    }

    #[test]
    fn each_waiter_is_woken_once_and_only_for_what_it_wants() {
        let (readiness, mut places) = (Readiness::new(), [READER, None, None, WRITER]);
        for (place, wanted) in places.iter_mut().zip([READ, READ, READ, WRITE]) {
            readiness.enlist(place, wanted, Waker::noop());
        }
        readiness.leave(places[1].unwrap());
        assert_eq!([EPOLLIN, EPOLLIN, ABANDONED].map(|flags| report(&readiness, flags)), [2, 0, 1]);
    }
}
