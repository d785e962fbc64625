//! A socket in its runtime's reactor, and the ways to wait for it.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Context, Poll, ready};

use sidelane_runtime::{Event, Operation, hosted};
use tokio::io::{Interest, Ready};
use tokio::task::coop;

use super::driver::current_reactor;
use super::reactor::{Reactor, abandoned, come_back};
use super::readiness::{ABANDONED, Flags, Place, READ, READER, Readiness, Seen, WATCHED, WRITE, WRITER, flags_of};
use crate::net::handle::Handle;

/// After so many exchanges in lockstep, a future is taken to have nothing to do between a send and its answer.
const LOCKSTEP: u32 = 16;

/// A socket's place in a reactor. Closing the socket takes it out of the epoll set.
pub(super) struct Registration {
    reactor: Arc<Reactor>,
    readiness: Arc<Readiness>,
    key: u64,
    /// Whether its reader has let the runtime's other tasks run since it last got something.
    has_yielded: AtomicBool,
    /// Whether its latest transfer was a send, and how many sends in a row have each followed a receive.
    has_sent: AtomicBool,
    exchanges: AtomicU32,
}

impl Registration {
    /// `handle` must not block.
    #[track_caller]
    pub(super) fn new(handle: &Handle) -> io::Result<Self> {
        let (reactor, readiness) = (current_reactor()?, Arc::new(Readiness::new()));
        let key = reactor.insert(readiness.clone())?;
        let (has_yielded, has_sent, exchanges) = Default::default();
        let registration = Self { reactor, readiness, key, has_yielded, has_sent, exchanges };
        handle.control(&registration.reactor.set.epoll, Operation::Add(Event { events: WATCHED as u32, data: key }))?;
        Ok(registration)
    }

    /// Takes out a socket that stays open.
    pub(super) fn end(self, handle: &Handle) -> io::Result<()> {
        handle.control(&self.reactor.set.epoll, Operation::Delete)
    }

    /// The same, with its socket.
    #[inline]
    pub(super) fn with<'a>(&'a self, handle: &'a Handle) -> Registered<'a> {
        Registered { registration: self, handle }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.reactor.remove(self.key);
    }
}

/// A call's direction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Read,
    Write,
}

impl Way {
    #[inline]
    fn terms(self) -> (Flags, Place) {
        match self {
            Self::Read => (READ, READER),
            Self::Write => (WRITE, WRITER),
        }
    }
}

/// A `call` is made only while the socket may be ready, and nothing is kept of one that would block. That makes every
/// wait safe to cancel.
#[derive(Clone, Copy)]
pub(super) struct Registered<'a> {
    registration: &'a Registration,
    handle: &'a Handle,
}

impl Registered<'_> {
    pub(super) fn poll_ready(self, cx: &mut Context<'_>, way: Way) -> Poll<io::Result<()>> {
        let (wanted, mut place) = way.terms();
        self.poll_seen(cx, wanted, &mut place).map_ok(drop)
    }

    pub(super) async fn ready(self, interest: Interest) -> io::Result<Ready> {
        let (mut waiter, wanted) = (Waiter(&self.registration.readiness, None), flags_of(interest));
        poll_fn(|cx| self.poll_seen(cx, wanted, &mut waiter.1)).await.map(|seen| seen.ready(interest))
    }

    /// Makes the call once, if the socket may be ready.
    #[inline]
    pub(super) fn try_call<R>(self, way: Way, call: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
        self.try_for(way.terms().0, call)
    }

    pub(super) fn try_io<R>(self, interest: Interest, call: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
        self.try_for(flags_of(interest), call)
    }

    /// Only the waker of the latest such poll in each direction is woken.
    #[inline]
    pub(super) fn poll_call<R>(
        self,
        cx: &mut Context<'_>,
        way: Way,
        call: impl FnMut() -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let (wanted, mut place) = way.terms();
        self.poll_for(cx, wanted, &mut place, call, |_| false)
    }

    /// As [`Self::poll_call`], for a read of a stream into `room` bytes. One that leaves some has emptied the stream,
    /// which saves the call that would find that out.
    #[inline]
    pub(super) fn poll_read(
        self,
        cx: &mut Context<'_>,
        room: usize,
        call: impl FnMut() -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        self.poll_for(cx, READ, &mut { READER }, call, |len| (1..room).contains(len))
    }

    /// Any number of these may wait at once.
    #[inline]
    pub(super) async fn call<R>(self, way: Way, call: impl FnMut() -> io::Result<R>) -> io::Result<R> {
        self.wait_for(way.terms().0, call).await
    }

    pub(super) async fn async_io<R>(self, interest: Interest, call: impl FnMut() -> io::Result<R>) -> io::Result<R> {
        self.wait_for(flags_of(interest), call).await
    }

    #[inline]
    async fn wait_for<R>(self, wanted: Flags, mut call: impl FnMut() -> io::Result<R>) -> io::Result<R> {
        let mut waiter = Waiter(&self.registration.readiness, None);
        poll_fn(|cx| self.poll_for(cx, wanted, &mut waiter.1, &mut call, |_| false)).await
    }

    fn poll_seen(self, cx: &mut Context<'_>, wanted: Flags, place: &mut Place) -> Poll<io::Result<Seen>> {
        let budget = ready!(coop::poll_proceed(cx));
        let seen = ready!(self.look(cx, wanted, place));
        budget.made_progress();
        Poll::Ready(seen)
    }

    #[inline]
    fn look(self, cx: &mut Context<'_>, wanted: Flags, place: &mut Place) -> Poll<io::Result<Seen>> {
        let readiness = &self.registration.readiness;
        let mut seen = readiness.now();
        if !seen.has(wanted | ABANDONED) {
            readiness.enlist(place, wanted, cx.waker());
            seen = readiness.now();
        }
        match seen {
            _ if seen.has(ABANDONED) => Poll::Ready(Err(abandoned())),
            _ if seen.has(wanted) => Poll::Ready(Ok(seen)),
            _ => Poll::Pending,
        }
    }

    #[inline]
    fn try_for<R>(self, wanted: Flags, call: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
        let seen = self.registration.readiness.now();
        if !seen.has(wanted) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let outcome = call();
        match would_block(&outcome) {
            true => self.registration.readiness.clear(seen, wanted),
            false => self.note_traffic(wanted),
        }
        outcome
    }

    #[inline]
    fn poll_for<R>(
        self,
        cx: &mut Context<'_>,
        wanted: Flags,
        place: &mut Place,
        mut call: impl FnMut() -> io::Result<R>,
        is_last: impl Fn(&R) -> bool,
    ) -> Poll<io::Result<R>> {
        let (budget, readiness) = (ready!(coop::poll_proceed(cx)), &self.registration.readiness);
        let outcome = loop {
            let Poll::Ready(seen) = self.look(cx, wanted, place)? else {
                break ready!(self.spin(cx, wanted, &mut call));
            };
            let outcome = call();
            if !would_block(&outcome) {
                if outcome.as_ref().is_ok_and(&is_last) {
                    readiness.clear(seen, wanted);
                }
                break outcome;
            }
            readiness.clear(seen, wanted);
            // What says that it is ready cannot be cleared, and yet the call would block.
            if readiness.now() == seen {
                come_back(cx);
                return Poll::Pending;
            }
        };
        budget.made_progress();
        self.note_traffic(wanted);
        Poll::Ready(outcome)
    }

    /// Spins on a receive, if the socket is the reactor's favourite and all that could run has had its turn.
    #[inline]
    fn spin<R>(
        self,
        cx: &mut Context<'_>,
        wanted: Flags,
        call: &mut impl FnMut() -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let Registration { reactor, key, has_yielded, has_sent, exchanges, .. } = self.registration;
        if wanted != READ || reactor.favourite.load(Relaxed) != *key || !self.is_in_lane() {
            return Poll::Pending;
        }
        reactor.relieve();
        let (may_spin, is_task) = (has_yielded.swap(true, Relaxed), || tokio::task::try_id().is_some());
        // The answer to a send may be here in two microseconds, and a turn of the runtime takes half of that.
        let hurries = !may_spin && has_sent.load(Relaxed) && reactor.may_hurry();
        if hurries && is_task() {
            // The other tasks go first, with no system call. The future of `block_on` cannot have that.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let is_alone = || exchanges.load(Relaxed) >= LOCKSTEP && !reactor.has_tasks.load(Relaxed);
        let receive = || Some(call()).filter(|outcome| !would_block(outcome));
        if (may_spin || (hurries && is_alone()))
            && let Some(outcome) = hosted::spin_on(&reactor.set.epoll, reactor.slice(), receive)
        {
            return Poll::Ready(outcome);
        }
        come_back(cx);
        Poll::Pending
    }

    #[inline]
    fn note_traffic(self, wanted: Flags) {
        let (Registration { reactor, has_yielded, has_sent, exchanges, .. }, is_send) =
            (self.registration, wanted == WRITE);
        if !self.is_in_lane() {
            return;
        }
        if is_send {
            exchanges
                .store(if has_sent.load(Relaxed) { 0 } else { LOCKSTEP.min(exchanges.load(Relaxed) + 1) }, Relaxed);
        }
        has_sent.store(is_send, Relaxed);
        has_yielded.store(false, Relaxed);
        reactor.note_traffic(is_send);
    }

    #[inline]
    fn is_in_lane(self) -> bool {
        self.handle.socket().is_some_and(|socket| hosted::is_in_lane(socket))
    }
}

#[inline]
fn would_block<R>(outcome: &io::Result<R>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// A future's place among a socket's waiters.
struct Waiter<'a>(&'a Readiness, Place);

impl Drop for Waiter<'_> {
    #[inline]
    fn drop(&mut self) {
        self.1.inspect(|place| self.0.leave(*place));
    }
}
