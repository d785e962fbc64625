//! The loop of every send and receive: try, wait, try again, wherever the socket has moved meanwhile.
//!
//! A call that finds its socket in the kernel is left to the caller. One that has begun in a lane is finished here,
//! by system calls that do not wait, so that it keeps its progress, its deadline and its claim to an `EINTR`.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::io::Errno;
use sidelane_flow::Time;
use sidelane_lane::Direction;

use crate::entry::{Entry, Interrupted, Stop, enter};
use crate::lane::{Engine, SlotKey};
use crate::os::bell::Signal;
use crate::os::{clock, sys};
use crate::promotion::promote_if_left;
use crate::state::lane_set::LaneSet;
use crate::state::record::Wreck;
use crate::state::socket::Socket;
use crate::visit::Visit;
use crate::wait::pause::{Awaited, Limit, Spin, Wait, Woken};

/// The kernel's own flag for a datagram that another follows at once. The batch leaves with the first send that
/// lacks it or that the kernel makes.
pub(super) const MSG_BATCH: i32 = 0x40000;
/// Marks a receive that follows another in one call. Its failure goes unreported, so it must leave the socket's error
/// for the next call. The kernel has no flag with this bit, and ignores it.
pub(super) const MSG_FOLLOWING: i32 = 0x1000_0000;
/// Marks a send that only warms the caches. It has the value of Onload's `ONLOAD_MSG_WARM`.
pub const MSG_WARM: i32 = 0x400;
/// The flags that mean nothing to a receive of TCP or UDP. The last is Onload's `ONLOAD_MSG_ONEPKT`.
pub(super) const MSG_IGNORED: i32 = libc::MSG_NOSIGNAL | libc::MSG_CMSG_CLOEXEC | 0x20000;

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
    pub(super) spin: Option<Spin>,
}

impl Begun {
    pub(super) fn now(socket: &Arc<Socket>, direction: Direction, flags: i32) -> Self {
        Self {
            entry: enter(socket),
            since: clock::now(),
            patience: socket.habits.patience(direction, flags),
            spin: None,
        }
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

/// Runs `transfer` until it is complete or may wait no longer.
#[inline(always)]
pub(super) fn transfer<T: Transfer>(
    socket: &Arc<Socket>,
    transfer: &mut T,
    flags: i32,
    begun: Option<Begun>,
) -> Result<(), Stop> {
    let (mut time, terms) = (Clock::default(), begun.as_ref().map(|begun| (begun.since, begun.patience, begun.spin)));
    let entry = match begun.map_or_else(|| enter(socket), |begun| begun.entry) {
        Entry::Kernel(visit) if terms.is_none() && flags & MSG_FOLLOWING == 0 => return Err(Stop::Kernel(visit)),
        Entry::Lane(mut engine, key) => {
            if T::DIRECTION == Direction::Receive {
                engine.note_reader(key, crate::thread::current().shard());
            }
            if transfer.in_lane(socket, &mut engine, key, &mut time)? {
                time.0.inspect(|now| engine.lane().note_driven(*now));
                return Ok(());
            }
            Entry::Lane(engine, key)
        }
        entry => entry,
    };
    let (since, patience, spin) =
        terms.unwrap_or_else(|| (time.now(), socket.habits.patience(T::DIRECTION, flags), None));
    match persist(socket, transfer, flags, Begun { entry, since, patience, spin }, time.now()) {
        Err(Stop::Errno(_) | Stop::Interrupted(_)) if transfer.has_progress() => Ok(()),
        outcome => outcome,
    }
}

/// Goes on from an entry that has been tried if it is a lane's.
fn persist<T: Transfer>(
    socket: &Arc<Socket>,
    transfer: &mut T,
    flags: i32,
    begun: Begun,
    now: Time,
) -> Result<(), Stop> {
    let Begun { mut entry, since, patience, spin } = begun;
    let mut blocked = Blocked::on(socket);
    let mut wait = Wait::new(Limit::counted_from(|| since, patience), now).resuming(spin);
    loop {
        blocked.seen = socket.signal.count();
        // `None` if the socket is about to move, so that there is nothing to wait for.
        let (lanes, visit) = match entry {
            Entry::Wrecked if flags & MSG_FOLLOWING != 0 => return Err(Errno::AGAIN.into()),
            Entry::Kernel(_) if would_hide_error(socket, flags) => return Err(Errno::AGAIN.into()),
            Entry::Wrecked => return Ok(socket.with_wreck(|wreck| transfer.in_wreck(wreck))?),
            Entry::Lane(engine, key) => {
                engine.lane().note_driven(wait.now);
                (engine.slots[key].must_leave().is_none().then(|| engine.lane().set()), None)
            }
            Entry::Kernel(_) if patience != Some(Duration::ZERO) && socket.shutdowns.load(SeqCst) > 0 => {
                (Some(LaneSet::EMPTY), None)
            }
            Entry::Kernel(mut visit) => match transfer.in_kernel(socket, &mut visit)? {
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
            blocked.kernel = visit.as_ref().map(|_| libc::pollfd { fd: socket.fd(), events, revents: 0 });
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
            promote_if_left(socket);
        }
        entry = enter(socket);
        if let Entry::Lane(engine, key) = &mut entry {
            if transfer.in_lane(socket, engine, *key, &mut Clock(Some(wait.now)))? {
                return Ok(());
            }
            wait.refresh();
        }
    }
}

/// Whether a receive from the kernel would take an error that its caller cannot report.
pub(super) fn would_hide_error(socket: &Socket, flags: i32) -> bool {
    flags & MSG_FOLLOWING != 0 && sys::events(socket.fd()) & libc::EPOLLERR as u32 != 0
}
