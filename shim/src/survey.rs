//! Looks for what no hook would see: descriptors that none saw made, and system calls that pass through none.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{readlink, stat};
use rustix::process::{Resource, getrlimit};
use sidelane_flow::Reason;
use sidelane_linux::socket::cookie;
use sidelane_runtime::process::{self, Refusal};
use sidelane_runtime::{Pollable, Socket, private};

use crate::{inline, notice, table, uring};

static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

/// A descriptor that is neither known nor the runtime's.
pub enum Stranger {
    /// A socket, by its cookie.
    Socket(u64),
    Epoll,
    IoUring,
    Other,
}

impl Stranger {
    pub fn at(fd: RawFd) -> Option<Self> {
        // SAFETY: the number is only lent for the call, which fails if it is not open.
        match cookie(unsafe { BorrowedFd::borrow_raw(fd) }) {
            Ok(cookie) => return Some(Self::Socket(cookie)),
            Err(error) if error.raw_os_error() == Some(libc::EBADF) && !is_open(fd) => return None,
            Err(_) => {}
        }
        // A name takes ten times as long to read.
        Some(match readlink(format!("/proc/self/fd/{fd}"), Vec::new()).ok()?.as_bytes() {
            b"anon_inode:[eventpoll]" => Self::Epoll,
            b"anon_inode:[io_uring]" => Self::IoUring,
            _ => Self::Other,
        })
    }
}

/// One that was opened with `O_PATH` fails other calls as if it were not.
pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: the number is only lent for the call.
    rustix::io::fcntl_getfd(unsafe { BorrowedFd::borrow_raw(fd) }).is_ok()
}

/// What `look` makes of each of the program's descriptors below `end`. It gives `None` for a number that is not open.
///
/// The folder is not opened. From the background thread, that would take a number that the program has just closed.
pub fn each_descriptor<T>(end: RawFd, look: impl FnMut(RawFd) -> Option<T>) -> Option<impl Iterator<Item = T>> {
    let ours = private::within(0, RawFd::MAX);
    // The folder's size is the count of open descriptors, on a kernel that gives it one.
    let (end, theirs) = match stat(c"/proc/self/fd").ok()?.st_size as usize {
        0 => (getrlimit(Resource::Nofile).current.map_or(end, |limit| limit.min(end as u64) as RawFd), usize::MAX),
        count => (end, count.saturating_sub(ours.len())),
    };
    Some((0..end).filter(move |fd| ours.binary_search(fd).is_err()).filter_map(look).take(theirs))
}

/// Follows a new socket.
pub fn follow(fd: RawFd, socket: Arc<Socket>) {
    prepare_for_sockets();
    table::insert(fd, Pollable::Socket(socket));
}

/// Does what a process without sockets is spared. Once it has one, a thread may be in an inline call on that.
pub fn prepare_for_sockets() {
    static HAS_JOINED: AtomicBool = AtomicBool::new(false);
    if !inline::has_begun() {
        catch_inline_calls();
    }
    if !HAS_JOINED.load(Relaxed) && !HAS_JOINED.swap(true, Relaxed) {
        process::finish_joining();
    }
}

/// Searches the code for a child that could not: another thread may hold the loader's lock at the fork.
pub fn before_fork() {
    unsafe extern "C" {
        static __libc_single_threaded: AtomicBool;
    }
    // SAFETY: it is a byte that holds 0 or 1.
    if !inline::has_begun() && !unsafe { __libc_single_threaded.load(Relaxed) } {
        catch_inline_calls();
    }
}

/// Searches the code that has been loaded since the last time.
pub fn watch_code() {
    // Its constructors have run unwatched.
    if catch_inline_calls() > 0 {
        find_strange_descriptor().inspect(|reason| give_up((*reason).into()));
    }
}

/// Returns how many more places are watched.
pub fn catch_inline_calls() -> usize {
    if has_given_up() {
        return 0;
    }
    let missed = |detail| give_up(Refusal { reason: Reason::InlineCalls, detail });
    inline::catch_up().map_err(|error| missed(error.to_string())).unwrap_or(0)
}

/// Whether [`give_up`] has done its work.
pub fn has_given_up() -> bool {
    HAS_GIVEN_UP.load(Acquire)
}

/// Leaves the whole process to the kernel, and says why.
pub fn give_up(refusal: Refusal) {
    notice::explain(&refusal);
    process::note_detail(refusal.reason, &refusal.detail);
    process::forbid(refusal.reason);
    HAS_GIVEN_UP.store(true, Release);
}

/// Whether the process may use its sockets in a way that is not seen.
pub fn find_unseen_use() -> Option<Reason> {
    // A `dlopen` may have been under way at the first search, and the C library loads modules without one.
    if !inline::is_inherited() {
        catch_inline_calls();
    }
    find_strange_descriptor()
}

/// Whether the process has an epoll set or an io_uring that it made without the C library.
fn find_strange_descriptor() -> Option<Reason> {
    let is_known = |fd| table::is_followed(fd) && !table::is_inherited(fd);
    let stranger = |fd| if is_known(fd) { Some(None) } else { Some(Some((fd, Stranger::at(fd)?))) };
    let look = || {
        each_descriptor(table::end() + 1024, stranger)?.flatten().find_map(|(fd, stranger)| match stranger {
            Stranger::Epoll if !(table::is_followed(fd) || private::is_lane_epoll(fd)) => {
                Some((fd, Reason::UnusualEpoll))
            }
            Stranger::IoUring if !uring::is_watched(fd) => Some((fd, Reason::UnseenUse)),
            _ => None,
        })
    };
    // Another thread may be between making a set and entering it in the table.
    let first = look()?;
    let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 10_000_000 });
    let (_, reason) = look().filter(|second| *second == first)?;
    process::note_detail(reason, if reason == Reason::UnseenUse { "io_uring" } else { "one made by an inline call" });
    Some(reason)
}
