//! The course of a call that may block: into the runtime, out for signals and cancellation, and on to the kernel.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use sidelane_runtime::{Direction, Interrupted, Socket, Stop, Visit, process, thread};

use crate::inside::{self, Handled};
use crate::{real, signals, table};

/// Whether the program has ever cancelled a thread.
pub static CANCELS: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn errno() -> &'static Cell<c_int> {
    // SAFETY: the location lives as long as the thread, and a `Cell` does not leave its thread.
    unsafe { &*libc::__errno_location().cast() }
}

/// Sets `errno` and gives -1.
pub fn fail<R: From<i8>>(error: Errno) -> R {
    errno().set(error.raw_os_error());
    R::from(-1)
}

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
    #[inline]
    pub fn wants_sender(&self) -> bool {
        self.0.as_ref().and_then(|visit| inside::run(|| visit.wants_sender())).unwrap_or(false)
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
    if process::has_lanes() {
        thread::current().touch_kernel();
    }
}

enum Step {
    Over(Result<usize, Errno>),
    Kernel(Trip),
    Interrupted(Interrupted),
}

/// Makes `attempt` inside until it ends, or until a handler ends it as the kernel's call would be ended. `mask` is the
/// signal mask of a wait that has one. An attempt gives `None` if the call is none of the runtime's.
#[inline(always)]
pub fn serve(mask: Option<u64>, mut attempt: impl FnMut() -> Option<Result<usize, Stop>>) -> Served {
    loop {
        if CANCELS.load(Relaxed) && inside::border().side.get() == inside::Side::Outside {
            // SAFETY: no value with a destructor is live in any hook at this point.
            unsafe { real::pthread_testcancel() };
        }
        let step = inside::run_noting_signals(|| match attempt() {
            None => Step::Kernel(Trip::UNFOLLOWED),
            Some(Ok(count)) => Step::Over(Ok(count)),
            Some(Err(Stop::Errno(errno))) => Step::Over(Err(errno)),
            Some(Err(Stop::Kernel(visit))) => Step::Kernel(Trip::new(visit)),
            Some(Err(Stop::Interrupted(how))) => Step::Interrupted(how),
        });
        match step {
            None => return Served::Kernel(Trip::UNFOLLOWED),
            Some((Step::Over(result), _)) => return Served::Returned(result.map_or_else(fail, |count| count as isize)),
            Some((Step::Kernel(trip), _)) => return Served::Kernel(trip),
            // A cancellation: it acts at the top of the loop, unless the thread has it disabled.
            Some((Step::Interrupted(_), Handled::None)) => {}
            Some((Step::Interrupted(Interrupted { restartable: true }), Handled::Restarting)) => {}
            Some((Step::Interrupted(_), _)) => {
                mask.inspect(|mask| signals::deliver_under(*mask));
                return Served::Returned(fail(Errno::INTR));
            }
        }
    }
}

/// Serves a call on `fd` if that is a socket which may be outside the kernel.
#[inline(always)]
pub fn on_socket(fd: c_int, mut attempt: impl FnMut(&Arc<Socket>) -> Result<usize, Stop>) -> Served {
    if !table::is_followed(fd) {
        return Served::Kernel(Trip::UNFOLLOWED);
    }
    serve(None, || table::socket(fd).filter(|socket| !socket.is_pinned()).map(|socket| attempt(&socket)))
}

/// Runs `work` inside if `fd` is a socket which may be outside the kernel. It is no cancellation point.
#[inline]
pub fn with_socket<R>(fd: c_int, work: impl FnOnce(&Arc<Socket>) -> R) -> Option<R> {
    if !table::is_followed(fd) {
        return None;
    }
    inside::run(|| table::socket(fd).filter(|socket| !socket.is_pinned()).map(|socket| work(&socket)))?
}

/// Keeps `fd` in the kernel for a call that the runtime does not model.
pub fn detour(fd: c_int) -> Trip {
    with_socket(fd, |socket| Trip::new(socket.detour())).unwrap_or(Trip::UNFOLLOWED)
}
