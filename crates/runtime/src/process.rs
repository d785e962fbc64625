//! What a fork, an exec or an exit asks of a process's sockets.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
pub use sidelane_control::Refusal;
use sidelane_control::launch;
use sidelane_flow::{Reason, Time};
use sidelane_linux::foreign::Credentials;
pub use sidelane_stats::Totals;

pub use crate::gate::Epoch;
use crate::loan::{Inbox, Need};
use crate::os::clock::{self, now};
use crate::os::lock::RawLock;
use crate::os::private::PrivateFd;
pub use crate::os::proc::mappings;
use crate::os::{bell, private};
use crate::runtime::{self, Runtime};
pub use crate::setup::{Hooks, install, settings};
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::state::{kernel_set, set, socket};
pub use crate::stats::{note_detail, show_obstacle, show_refusal, totals};
use crate::switch::{lending, link, moves, pausing};
use crate::wait::poll::Pollable;
use crate::{background, stats, thread};

/// Greets the agent on `stream`. Returns why nothing can be accelerated just now, if so.
pub fn join(stream: OwnedFd) -> Result<Option<Refusal>, Refusal> {
    runtime::current().link.lock().open(stream)
}

/// As [`join`], but the agent is not waited for until [`finish_joining`], a fork or a promotion.
pub fn begin_joining(stream: OwnedFd) -> Result<(), Refusal> {
    runtime::current().link.lock().open_later(stream)
}

/// Follows [`begin_joining`], and tells of what stands in the way. The agent that was met then may have gone.
pub fn finish_joining() {
    let has_gone = runtime::current().link.lock().finish_opening() == Some(Reason::AgentGone);
    if has_gone {
        let rejoined = launch::persist(|| launch::connect_or_start(None).and_then(rejoin));
        rejoined.unwrap_or_else(Some).inspect(link::report);
    }
}

/// Another thread's promotion may have found the next agent meanwhile.
fn rejoin(stream: OwnedFd) -> Result<Option<Refusal>, Refusal> {
    let mut link = runtime::current().link.lock();
    if link.is_up() { Ok(None) } else { link.open(stream) }
}

/// A word for what the agent's answer on `stream` mostly depends on: which agent that is, the user and the settings.
pub fn name_welcome(stream: BorrowedFd<'_>) -> String {
    let (agent, user) = (Credentials::ids_of_peer(stream).ok(), rustix::process::geteuid());
    let terms = BuildHasherDefault::<DefaultHasher>::new().hash_one((agent, user, link::hello()));
    format!("{terms:016x}")
}

/// To be read before the system call that makes a socket.
#[inline]
pub fn epoch() -> Epoch {
    runtime::existing().map_or(Epoch::UNKNOWN, |runtime| runtime.gate.epoch())
}

/// Puts every socket in the kernel and keeps it there until [`release`], for a child that may use any unseen.
pub fn hold() {
    hold_with(Need::Use, |_| true);
}

/// As [`hold`], for an exec. A lent socket that the exec closes stays in its lender's lane.
pub fn hold_for_exec() {
    hold_with(Need::Exec, Socket::stays_open);
}

fn hold_with(need: Need, is_wanted: impl Fn(&Socket) -> bool) {
    let runtime = runtime::current();
    runtime.gate.hold();
    let mut link = runtime.link.lock();
    moves::displace_all(&mut link);
    lending::recall_all(&mut link, need, is_wanted);
}

/// As [`hold`], for a child that does nothing but execute a program. Of the process's `sockets`, it hands back only
/// those which that program gets: by a descriptor that stays open, or by one of those that are `copied` for it.
pub fn hold_for_spawn(sockets: impl Iterator<Item = Arc<Socket>>, copied: &[RawFd]) {
    let runtime = runtime::current();
    let ended = runtime.gate.hold();
    let is_copied =
        |socket: &Socket| !copied.is_empty() && socket.record.lock().fds.iter().any(|fd| copied.contains(fd));
    let share = |mut inherited: Vec<Arc<Socket>>| {
        inherited.retain(|socket| !matches!(socket.place.get(), Place::Kernel | Place::Wrecked));
        (!inherited.is_empty()).then(|| moves::share(&mut runtime.link.lock(), &inherited));
    };
    // A feed goes on while the kernel is asked about each descriptor, and a member that gets a datagram must be handed back.
    let (members, mut others) = sockets.partition(|socket| socket.is_inherited.load(Relaxed) && !is_copied(socket));
    share(members);
    others.retain(|socket| {
        if is_copied(socket) {
            runtime.displace(socket);
        } else if socket.stays_open() {
            return true;
        } else if let mut record = socket.record.lock()
            && record.alone_in == ended
        {
            record.alone_in = ended.next();
        }
        false
    });
    share(others);
}

/// As [`hold_for_spawn`], for a child that shares this process's memory. That must [`borrow`] any other socket.
pub fn hold_for_vfork(sockets: impl Iterator<Item = Arc<Socket>>) {
    let runtime = runtime::current();
    // The child could not ask another process for a socket that is lent to this one.
    if runtime.gate.has_borrowed.load(Relaxed) {
        return hold();
    }
    hold_for_spawn(sockets, &[]);
    runtime.wake();
}

/// Has the parent's background thread hand a socket back, for the child of a `vfork`.
///
/// The child has descriptors of its own, so it must make no call on one of the runtime's. That thread comes unasked.
pub fn borrow(socket: &Socket) {
    socket.record.lock().alone_in = Epoch::UNKNOWN;
    loop {
        match socket.place.get() {
            Place::Lane(lane, key) => runtime::current().lanes.all[lane].evict_unheard(key, socket, Reason::Forked),
            Place::Switching => {}
            _ => return,
        }
        clock::sleep(Duration::from_micros(100));
    }
}

/// Ends a [`hold`] of any kind.
pub fn release() {
    runtime::current().gate.release();
    runtime::current().wake();
}

/// A [`hold_for_spawn`] that lapses by itself, for a call that starts a process at once and then waits for it.
pub struct BriefHold(Option<Time>);

impl BriefHold {
    /// Hands back those of `sockets` that stay open across an exec.
    pub fn begin(sockets: impl Iterator<Item = Arc<Socket>>) -> Self {
        hold_for_spawn(sockets, &[]);
        let until = now() + Duration::from_millis(250);
        // Where two overlap, neither may end the other early.
        let is_alone = runtime::current().gate.hold_until(until);
        // The background thread is not woken: it has nothing to do yet, and may have to do that on the child's core.
        runtime::current().gate.release();
        Self(is_alone.then_some(until))
    }

    /// Ends it before its time, once the process is known to have started.
    pub fn end(self) {
        self.0.inspect(|until| runtime::current().gate.release_early(*until));
        runtime::current().wake();
    }
}

/// Puts every socket in the kernel, and promotes none from now on.
pub fn forbid(reason: Reason) {
    runtime::current().forbid(reason);
}

/// As [`forbid`], and returns only once the runtime has stopped making system calls of its own.
pub fn withdraw(reason: Reason) {
    forbid(reason);
    moves::leave(&mut runtime::current().link.lock());
    background::stop(runtime::current());
}

/// Starts the background thread now, and keeps it even while there is nothing to look after.
pub fn keep_thread() {
    background::keep(runtime::current());
}

/// Every lock but the link's, in their order.
fn locks(runtime: &'static Runtime) -> impl DoubleEndedIterator<Item = &'static RawLock> {
    let last = [
        &runtime.queue.entries.raw,
        &runtime.delivery.state.raw,
        &kernel_set::KNOCKER.raw,
        &thread::CANCELLED.raw,
        &stats::BOOK.raw,
        &private::NUMBERS.raw,
    ];
    runtime
        .lanes
        .all
        .iter()
        .map(|lane| &lane.engine.raw)
        .chain(&socket::LOCKS.locks)
        .chain(&set::LOCKS.locks)
        .chain(last)
}

/// Moves the runtime's descriptor away from `fd`, if one is there, so that `dup2` may replace it.
///
/// A thread that has read the old number may be about to use it. Each does so under a lock, which is waited for here.
/// The only calls that are made without one are a poll and a peek, which do the program's file no harm.
pub fn vacate(fd: RawFd) -> Result<(), Errno> {
    if private::renumber(fd)? {
        drop(runtime::current().link.lock());
        for lock in locks(runtime::current()).chain(bell::locks()) {
            lock.acquire();
            // SAFETY: it has just been taken.
            unsafe { lock.release() };
        }
        // A sleeper knows the old number.
        bell::ring_all();
    }
    Ok(())
}

/// Takes every lock. The same thread then forks, and calls [`after_fork_in_parent`] or [`after_fork_in_child`].
///
/// The sockets stay in their lanes, and are lent to the child. So the fork must return without waiting for the child,
/// unless a [`hold`] has come first.
pub fn before_fork() {
    let runtime = runtime::current();
    let forked_at = runtime.gate.hold().next();
    let mut link = runtime.link.lock();
    pausing::expect_exec(&mut link);
    if link.inbox.is_none() && !link.lanes.open_set().is_empty() {
        link.inbox = Inbox::open().inspect_err(|_| moves::displace_all(&mut link)).ok();
    }
    link.inbox.iter_mut().for_each(|inbox| inbox.forked_at = forked_at);
    link.bequeath();
    std::mem::forget(link);
    locks(runtime).for_each(RawLock::acquire);
}

/// # Safety
/// This thread has called [`before_fork`], and nothing else of the runtime since.
unsafe fn unlock(runtime: &'static Runtime) {
    // SAFETY: `before_fork` took these.
    locks(runtime).rev().chain([&runtime.link.mutex.raw]).for_each(|lock| unsafe { lock.release() });
}

/// Ends a fork.
///
/// # Safety
/// This thread has called [`before_fork`], and nothing else of the runtime since.
pub unsafe fn after_fork_in_parent() {
    // SAFETY: the caller vouches for it.
    unsafe { unlock(runtime::current()) };
    runtime::current().link.lock().bequest = None;
    release();
}

/// Begins the life of a forked child, which has these sockets and epoll sets.
///
/// # Safety
/// As for [`after_fork_in_parent`].
pub unsafe fn after_fork_in_child(objects: impl Iterator<Item = Pollable>) {
    let parent = runtime::current();
    // SAFETY: the caller vouches for it.
    unsafe { unlock(parent) };
    bell::forget_inherited();
    thread::CANCELLED.lock().clear();
    let lender = parent.link.lock().inbox.as_mut().and_then(Inbox::lender);
    let mut link = parent.succeed().link.lock();
    let mut kept: Vec<_> =
        [stats::reopen(), link.admission.as_ref().map(PrivateFd::number)].into_iter().flatten().collect();
    for object in objects {
        match object {
            Pollable::Epoll(epoll) => epoll.forked(),
            Pollable::Socket(socket) => {
                let Some(lender) = socket.forked(lender.as_ref()) else { continue };
                runtime::current().gate.has_borrowed.store(true, Relaxed);
                link.borrowed.push(Arc::downgrade(&socket));
                kept.extend(Some(lender.fd()).filter(|fd| !kept.contains(fd)));
            }
        }
    }
    private::close_inherited(&kept);
}
