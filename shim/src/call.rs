//! The course of a call that may block: into the runtime, out for signals and cancellation, and on to the kernel.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_runtime::{Direction, Hint, Interrupted, Socket, Stop, Visit, calls, process, thread};

use crate::delivery::{self, Handled};
use crate::errno::fail;
use crate::inside::{self, Side};
use crate::{real, table};

/// Whether the program has ever cancelled a thread.
pub static CANCELS: AtomicBool = AtomicBool::new(false);
/// Whether any lane is open. Every write reads it, so it lies beside the C library's addresses: asking the runtime takes four
/// more pages, which is 1% of a request on a crowded core.
#[unsafe(link_section = ".data")]
pub static HAS_LANES: AtomicBool = AtomicBool::new(false);

/// How a call went in the runtime.
pub enum Served {
    /// It is over: this is its result, and `errno` is set.
    Returned(isize),
    /// It is the C library's to make.
    Kernel(Trip),
}

/// A call to the C library. It has no destructor, because the call may never return.
pub struct Trip(Option<ManuallyDrop<Visit>>);

impl Trip {
    pub const UNFOLLOWED: Self = Self(None);

    pub fn new(visit: Visit) -> Self {
        Self(Some(ManuallyDrop::new(visit)))
    }

    /// Whether the runtime must be told who sent the datagram.
    #[inline(always)]
    pub fn wants_sender(&self) -> bool {
        let datagrams = self.0.as_ref().filter(|visit| visit.is_for_datagrams());
        datagrams.and_then(|visit| inside::run(|| visit.wants_sender())).unwrap_or(false)
    }

    /// Hands the visit to `end`, inside.
    #[inline]
    pub fn end_with(self, end: impl FnOnce(Visit)) {
        if let Some(visit) = self.0 {
            inside::run(|| end(ManuallyDrop::into_inner(visit)));
        }
    }

    /// Ends a call that has returned `result`, which is given back.
    #[inline]
    pub fn moved(self, direction: Direction, result: isize, peer: impl FnOnce() -> Option<SocketAddr>) -> isize {
        if direction == Direction::Send {
            touch_kernel();
        }
        self.end_with(|mut visit| {
            if let Ok(bytes) = usize::try_from(result) {
                visit.count(direction, bytes, peer());
            }
            visit.finish();
        });
        result
    }
}

/// Notes a write that may have made one of the program's own descriptors ready.
#[inline]
pub fn touch_kernel() {
    if HAS_LANES.load(Relaxed) {
        thread::current().touch_kernel();
    }
}

/// Makes the C library's `call` for a send or a receive that the runtime has no part in, and otherwise `serves` it.
///
/// On a crowded core each line of code and data is a miss, so this much is kept apart from the rest.
#[inline(always)]
pub fn unless_served(
    (fd, flags, direction): (c_int, c_int, Direction),
    call: impl FnOnce() -> isize,
    serves: impl FnOnce() -> isize,
) -> isize {
    #[inline(never)]
    fn apart(serves: impl FnOnce() -> isize) -> isize {
        serves()
    }
    let (pass, is_send) = (table::pass(fd, flags), direction == Direction::Send);
    if pass.is_none() && (table::is_followed(fd) || (is_send && flags & calls::MSG_WARM != 0)) {
        return apart(serves);
    }
    is_send.then(touch_kernel);
    match pass {
        Some(pass) => pass.moved(direction, call()),
        None => call(),
    }
}

enum Step {
    Over(Result<usize, Errno>),
    Kernel(Trip),
    Interrupted(Interrupted),
}

impl Step {
    #[inline(always)]
    fn stopped(stop: Stop) -> Self {
        match stop {
            Stop::Errno(errno) => Self::Over(Err(errno)),
            Stop::Kernel(visit) => Self::Kernel(Trip::new(visit)),
            Stop::Interrupted(how) => Self::Interrupted(how),
        }
    }

    /// What becomes of the call now that these handlers have run; `None` if it starts again.
    #[inline(always)]
    fn conclude(self, handled: Handled, mask: Option<u64>) -> Option<Served> {
        match (self, handled) {
            (Self::Over(result), _) => Some(Served::Returned(result.map_or_else(fail, |count| count as isize))),
            (Self::Kernel(trip), _) => Some(Served::Kernel(trip)),
            // A cancellation: it acts at the next start, unless the thread has it disabled.
            (Self::Interrupted(_), Handled::None) => None,
            (Self::Interrupted(Interrupted { restartable: true }), Handled::Restarting) => None,
            (Self::Interrupted(_), _) => {
                mask.inspect(|mask| delivery::deliver_under(*mask));
                Some(Served::Returned(fail(Errno::INTR)))
            }
        }
    }
}

/// Makes `attempt` inside until it ends, or until a handler ends it as the kernel's call would be ended. `mask` is the
/// signal mask of a wait that has one. An attempt gives `None` if the call is none of the runtime's.
#[inline(always)]
pub fn serve(mask: Option<u64>, mut attempt: impl FnMut() -> Option<Result<usize, Stop>>) -> Served {
    loop {
        if CANCELS.load(Relaxed) && inside::border().side.get() == Side::Outside {
            // SAFETY: no value with a destructor is live in any hook at this point.
            unsafe { real::pthread_testcancel() };
        }
        let step = inside::run_noting_signals(|| match attempt() {
            None => Step::Kernel(Trip::UNFOLLOWED),
            Some(outcome) => outcome.map_or_else(Step::stopped, |count| Step::Over(Ok(count))),
        });
        let Some((step, handled)) = step else { return Served::Kernel(Trip::UNFOLLOWED) };
        if let Some(served) = step.conclude(handled, mask) {
            return served;
        }
    }
}

/// Serves a call on `fd` if that is a socket which may be outside the kernel.
#[inline(always)]
pub fn on_socket(fd: c_int, mut attempt: impl FnMut(&Arc<Socket>) -> Result<usize, Stop>) -> Served {
    if !table::is_followed(fd) {
        return Served::Kernel(Trip::UNFOLLOWED);
    }
    borrow(fd);
    serve(None, || table::socket(fd).filter(|socket| !socket.is_pinned()).map(|socket| attempt(&socket)))
}

/// Serves a call on `fd` if that is a socket in the lane where it was last seen. `None`, from here or from
/// `attempt`, means that the call has yet to be made.
#[inline(always)]
pub fn by_hint(fd: c_int, attempt: impl FnOnce(&Hint) -> Option<Result<usize, Stop>>) -> Option<Served> {
    let hint = table::hint(fd).filter(|_| !CANCELS.load(Relaxed))?;
    // What is unusual leaves by another variable, so that a count can stay in a register.
    let mut other = None;
    let (count, handled) = inside::run_noting_signals(
        #[inline(always)]
        || match attempt(hint)? {
            Ok(count) => Some(count),
            Err(stop) => {
                other = Some(Step::stopped(stop));
                None
            }
        },
    )?;
    match count {
        Some(count) => Some(Served::Returned(count as isize)),
        None => other?.conclude(handled, None),
    }
}

/// The short way for a connection that is in the kernel.
#[inline(never)]
pub fn in_kernel(fd: c_int, flags: c_int) -> Option<Trip> {
    if CANCELS.load(Relaxed) {
        return None;
    }
    inside::run(|| match table::socket(fd)? {
        socket if socket.is_pinned() => Some(Trip::UNFOLLOWED),
        socket => {
            table::review_passthrough(fd, &socket);
            calls::visit_stream(socket, flags).map(Trip::new)
        }
    })?
}

/// Runs `work` inside if `fd` is a socket which may be outside the kernel. It is no cancellation point.
#[inline]
pub fn with_socket<R>(fd: c_int, work: impl FnOnce(&Arc<Socket>) -> R) -> Option<R> {
    if !table::is_followed(fd) {
        return None;
    }
    borrow(fd);
    inside::run(|| table::socket(fd).filter(|socket| !socket.is_pinned()).map(|socket| work(&socket)))?
}

/// As [`with_socket`], even if the socket is in the kernel for good.
pub fn with_any_socket<R>(fd: c_int, work: impl FnOnce(&Arc<Socket>) -> R) -> Option<R> {
    borrow(fd);
    table::is_followed(fd).then(|| inside::run(|| table::socket(fd).map(|socket| work(&socket))))??
}

/// In the child of a `vfork`, puts the socket at `fd` in the kernel: the child is about to use it, or to keep it.
#[inline]
pub fn borrow(fd: c_int) {
    if table::is_followed(fd) && inside::border().side.get() == Side::Borrowed && !table::is_inherited(fd) {
        table::socket(fd).inspect(|socket| process::borrow(socket));
    }
}

/// Keeps `fd` in the kernel for a call that the runtime does not model.
pub fn detour(fd: c_int, call: &str) -> Trip {
    with_socket(fd, |socket| Trip::new(calls::detour(socket, call))).unwrap_or(Trip::UNFOLLOWED)
}

/// Keeps `fd` in the kernel for good, because of a `call`.
pub fn pin(fd: c_int, reason: Reason, call: &str) {
    if table::is_followed(fd) {
        inside::run(|| table::socket(fd).into_iter().for_each(|socket| calls::hand_back_for(&socket, reason, call)));
    }
}
