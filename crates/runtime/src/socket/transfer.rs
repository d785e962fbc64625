//! The loop of every send and receive: try, wait, try again, wherever the socket has moved meanwhile.
//!
//! A call that finds its socket in the kernel is left to the caller. One that has begun in a lane is finished here,
//! by system calls that do not wait, so that it keeps its progress, its deadline and its claim to an `EINTR`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::io::Errno;
use sidelane_flow::Time;

use super::{Direction, Entry, MSG_FOLLOWING, Socket, Visit, Wreck};
use crate::Stop;
use crate::lane::{Engine, LaneSet, SlotKey};
use crate::os::bell::Signal;
use crate::os::{clock, sys};
use crate::wait::{Awaited, Interrupted, Limit, Wait, Woken};

/// One call's buffers and progress. Each step returns whether the call is complete.
pub(super) trait Transfer {
    const DIRECTION: Direction;

    fn in_lane(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> Result<bool, Errno>;
    /// Gives `None` if only a blocking system call can go on, and nothing has been consumed.
    fn in_kernel(&mut self, socket: &Socket, visit: &mut Visit) -> Result<Option<bool>, Errno>;
    fn in_wreck(&mut self, wreck: &mut Wreck) -> Result<(), Errno>;
    /// Whether the call has moved bytes, and so cannot fail any more.
    fn has_progress(&self) -> bool;
}

/// The time, read only if it is needed.
#[derive(Default)]
pub(super) struct Clock(pub(super) Option<Time>);

impl Clock {
    #[inline]
    pub(super) fn now(&mut self) -> Time {
        *self.0.get_or_insert_with(clock::now)
    }
}

/// A call that is already under way, and so is not left to the caller.
pub(super) struct Begun {
    pub(super) entry: Entry,
    pub(super) since: Time,
    /// How long it may wait from then, if not for ever.
    pub(super) patience: Option<Duration>,
}

impl Begun {
    pub(super) fn now(socket: &Arc<Socket>, direction: Direction, flags: i32) -> Self {
        Self { entry: socket.enter(), since: clock::now(), patience: socket.habits.patience(direction, flags) }
    }
}

/// A call that waits. It keeps the socket's descriptor open.
pub(super) struct Blocked<'a> {
    socket: &'a Socket,
    seen: u32,
    kernel: Option<libc::pollfd>,
}

impl<'a> Blocked<'a> {
    /// To be made while the socket is held, so that a close either finds this call or comes before it.
    #[inline]
    pub(super) fn on(socket: &'a Socket) -> Self {
        socket.waiters.fetch_add(1, SeqCst);
        Self { socket, seen: socket.signal.count(), kernel: None }
    }

    /// Waits from now on for the socket's signal, and for the kernel to have something to read.
    pub(super) fn expect_input(&mut self) {
        self.seen = self.socket.signal.count();
        self.kernel = Some(sys::readable(self.socket.fd()));
    }
}

impl Awaited for Blocked<'_> {
    #[inline]
    fn has_changed(&self) -> bool {
        self.socket.signal.count() != self.seen
    }

    fn each_signal(&self, visit: &mut dyn FnMut(&Signal)) {
        visit(&self.socket.signal);
    }

    #[inline]
    fn kernel_fds(&self) -> &[libc::pollfd] {
        self.kernel.as_slice()
    }
}

impl Drop for Blocked<'_> {
    #[inline]
    fn drop(&mut self) {
        let socket = self.socket;
        if socket.waiters.fetch_sub(1, SeqCst) == 1 && socket.pinned.load(SeqCst) {
            let mut record = socket.record.lock();
            if record.orphan.take().is_some() {
                socket.fd.store(-1, SeqCst);
            }
        }
    }
}

impl Socket {
    /// Runs `transfer` until it is complete or may wait no longer.
    #[inline(always)]
    pub(super) fn transfer<T: Transfer>(
        self: &Arc<Self>,
        transfer: &mut T,
        flags: i32,
        begun: Option<Begun>,
    ) -> Result<(), Stop> {
        let (mut time, terms) = (Clock::default(), begun.as_ref().map(|begun| (begun.since, begun.patience)));
        let entry = match begun.map_or_else(|| self.enter(), |begun| begun.entry) {
            Entry::Kernel(visit) if terms.is_none() && flags & MSG_FOLLOWING == 0 => return Err(Stop::Kernel(visit)),
            Entry::Lane(mut engine, key) => {
                if T::DIRECTION == Direction::Receive {
                    engine.note_reader(key, crate::thread::current().seat());
                }
                if transfer.in_lane(self, &mut engine, key, &mut time)? {
                    time.0.inspect(|now| engine.lane().note_driven(*now));
                    return Ok(());
                }
                Entry::Lane(engine, key)
            }
            entry => entry,
        };
        let (since, patience) = terms.unwrap_or_else(|| (time.now(), self.habits.patience(T::DIRECTION, flags)));
        match self.persist(transfer, flags, Begun { entry, since, patience }, time.now()) {
            Err(Stop::Errno(_) | Stop::Interrupted(_)) if transfer.has_progress() => Ok(()),
            outcome => outcome,
        }
    }

    /// Goes on from an entry that has been tried if it is a lane's.
    fn persist<T: Transfer>(
        self: &Arc<Self>,
        transfer: &mut T,
        flags: i32,
        begun: Begun,
        now: Time,
    ) -> Result<(), Stop> {
        let Begun { mut entry, since, patience } = begun;
        let mut blocked = Blocked::on(self);
        let mut wait = Wait::new(Limit::counted_from(|| since, patience), now).since(since);
        loop {
            blocked.seen = self.signal.count();
            // `None` if the socket is about to move, so that there is nothing to wait for.
            let (lanes, visit) = match entry {
                Entry::Wrecked if flags & MSG_FOLLOWING != 0 => return Err(Errno::AGAIN.into()),
                Entry::Kernel(_) if self.would_hide_error(flags) => return Err(Errno::AGAIN.into()),
                Entry::Wrecked => return Ok(self.salvage(transfer)?),
                Entry::Lane(engine, key) => {
                    engine.lane().note_driven(wait.now);
                    (engine.slots[key].must_leave().is_none().then(|| LaneSet::of(engine.lane())), None)
                }
                Entry::Kernel(_) if patience != Some(Duration::ZERO) && self.shutdowns.load(SeqCst) > 0 => {
                    (Some(LaneSet::EMPTY), None)
                }
                Entry::Kernel(mut visit) => match transfer.in_kernel(self, &mut visit)? {
                    None => return Err(Stop::Kernel(visit)),
                    Some(false) => (Some(LaneSet::EMPTY), Some(visit)),
                    Some(true) => {
                        visit.finish();
                        return Ok(());
                    }
                },
            };
            if let Some(lanes) = lanes {
                let events = if T::DIRECTION == Direction::Send { libc::POLLOUT } else { libc::POLLIN };
                blocked.kernel = visit.as_ref().map(|_| libc::pollfd { fd: self.fd(), events, revents: 0 });
                if wait.is_over() {
                    return Err(Errno::AGAIN.into());
                }
                match wait.pause(lanes, &blocked) {
                    Woken::Interrupted => {
                        return Err(Stop::Interrupted(Interrupted { restartable: patience.is_none() }));
                    }
                    Woken::Lane | Woken::Kernel | Woken::TimedOut => {}
                }
            }
            if visit.map(drop).is_some() {
                self.promote_if_left();
            }
            entry = self.enter();
            if let Entry::Lane(engine, key) = &mut entry {
                if transfer.in_lane(self, engine, *key, &mut Clock(Some(wait.now)))? {
                    return Ok(());
                }
                wait.refresh();
            }
        }
    }

    /// Whether a receive from the kernel would take an error that its caller cannot report.
    pub(super) fn would_hide_error(&self, flags: i32) -> bool {
        flags & MSG_FOLLOWING != 0 && sys::events(self.fd()) & libc::EPOLLERR as u32 != 0
    }

    #[cold]
    fn salvage(&self, transfer: &mut impl Transfer) -> Result<(), Errno> {
        self.with_wreck(|wreck| transfer.in_wreck(wreck))
    }

    pub(super) fn with_wreck<R>(&self, act: impl FnOnce(&mut Wreck) -> R) -> R {
        let mut record = self.record.lock();
        let outcome = act(&mut record.wreck);
        if record.wreck.error.is_none() {
            self.readiness.fetch_and(!(libc::EPOLLERR as u32), SeqCst);
        }
        outcome
    }
}
