//! The descriptors whose past is unknown: those that a process is started with, has made before this library's constructor ran,
//! or is passed.
//!
//! A server's helper may get thousands of sockets, and use none. So each is looked at only when a hook is first given it.

use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Mutex, PoisonError};

use libc::STDERR_FILENO;
use rustix::fs::{FileType, Stat, fstat};
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_domain;
use sidelane_flow::Reason;
use sidelane_runtime::{Epoll, Pollable, RawLock, Socket, calls, epoll, private};

use crate::survey::{self, Stranger};
use crate::{inline, table};

/// Makes one step of an adoption. It is taken before any lock of the runtime's.
pub static LOCK: RawLock = RawLock::new();
/// It is only locked under [`LOCK`], which a fork takes.
static REGISTERED: Mutex<Registered> =
    Mutex::new(Registered { inodes: BTreeSet::new(), is_whole: true, has_all_sets: false });

/// What is in the epoll sets that came with such descriptors. Nothing would tell those of a lane's events.
struct Registered {
    inodes: BTreeSet<u64>,
    /// False if an inherited set could not be read, as after a `chroot`.
    is_whole: bool,
    /// Whether every inherited set has been looked at.
    has_all_sets: bool,
}

impl Registered {
    fn locked(work: impl FnOnce(&mut Self)) {
        LOCK.acquire();
        work(&mut REGISTERED.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: it was taken above.
        unsafe { LOCK.release() };
    }

    fn note_inherited(&mut self, fd: RawFd) {
        if has_no_type(fd) {
            let inodes = epoll::inodes_in_set(fd);
            self.is_whole &= inodes.is_some();
            self.inodes.extend(inodes.unwrap_or_default());
        }
    }

    /// Keeps the socket at `fd` in the kernel if it may be in one of them.
    fn judge(&mut self, fd: RawFd, socket: &Socket) {
        if !std::mem::replace(&mut self.has_all_sets, true) {
            inherited().for_each(|fd| self.note_inherited(fd));
        }
        if !self.is_whole || status(fd).is_some_and(|it| self.inodes.contains(&it.st_ino)) {
            calls::hand_back_for(socket, Reason::UnusualEpoll, "one that was inherited or passed");
        }
    }
}

fn inherited() -> impl Iterator<Item = RawFd> {
    (0..table::end()).filter(|fd| table::is_inherited(*fd))
}

/// For the start of a process.
pub fn note_all() {
    // They come in long runs, and one question finds the end of each.
    let mut end_of_run = 0;
    let if_open = |fd| {
        if fd >= end_of_run && survey::is_open(fd) {
            end_of_run = private::next_free(fd).unwrap_or(fd + 1);
        }
        (fd < end_of_run).then_some(fd)
    };
    let open = survey::each_descriptor(1 << 16, if_open).into_iter().flatten();
    table::insert_inherited(open.filter(|fd| *fd > STDERR_FILENO || is_of_ip(*fd) || has_no_type(*fd)), adopt);
    // A socket may be used by inline calls from now on. Without one those go unwatched, and may install a filter that
    // would forbid a later look at the others.
    let has_socket = inherited().any(is_of_ip);
    inherited().take_while(|_| !has_socket).for_each(adopt);
    // liburing makes its calls inline, and a ring can be watched only if it is seen made.
    if has_socket || inline::paths().iter().any(|path| path.contains("/liburing")) {
        survey::catch_inline_calls();
    }
    // The C library uses these unseen.
    (0..=STDERR_FILENO).for_each(|fd| drop(table::get(fd)));
}

fn status(fd: RawFd) -> Option<Stat> {
    // SAFETY: the number is only lent for the call.
    fstat(unsafe { BorrowedFd::borrow_raw(fd) }).ok()
}

/// An epoll set has none. That is far quicker to learn than its name.
fn has_no_type(fd: RawFd) -> bool {
    status(fd).is_some_and(|it| FileType::from_raw_mode(it.st_mode) == FileType::Unknown)
}

fn is_of_ip(fd: RawFd) -> bool {
    // SAFETY: the number is only lent for the call.
    matches!(socket_domain(unsafe { BorrowedFd::borrow_raw(fd) }), Ok(AddressFamily::INET | AddressFamily::INET6))
}

fn adopt(fd: RawFd) {
    match Stranger::at(fd) {
        Some(Stranger::Socket(cookie)) if is_of_ip(fd) => {
            survey::prepare_for_sockets();
            Registered::locked(|registered| _ = table::is_inherited(fd).then(|| adopt_socket(fd, cookie, registered)));
        }
        other => {
            Registered::locked(|registered| registered.note_inherited(fd));
            let set = matches!(other, Some(Stranger::Epoll)).then(|| Epoll::new(fd));
            table::resolve(fd, set.inspect(|set| epoll::escape(set)).map(Pollable::Epoll));
        }
    }
}

fn adopt_socket(fd: RawFd, cookie: u64, registered: &mut Registered) {
    let Some(socket) = calls::adopt(fd) else { return table::resolve(fd, None) };
    registered.judge(fd, &socket);
    let is_twin = |other: &RawFd| matches!(Stranger::at(*other), Some(Stranger::Socket(its)) if its == cookie);
    let twins: Vec<_> = table::with_inode_of(fd).filter(|other| table::is_inherited(*other)).filter(is_twin).collect();
    // It must know of them all before another thread can close one.
    twins.iter().for_each(|twin| socket.duplicated(*twin));
    [fd].into_iter().chain(twins).for_each(|fd| table::resolve(fd, Some(Pollable::Socket(socket.clone()))));
}

/// Follows a descriptor that has come over a Unix socket. It may be a second one of a socket that is followed already.
pub fn adopt_passed(fd: RawFd) {
    table::remove(fd);
    let Some(socket) = calls::adopt_passed(fd) else { return note_passed_set(fd) };
    match table::with_inode_of(fd).find_map(table::socket) {
        Some(twin) => {
            calls::closing(&socket, fd);
            table::insert_duplicate(fd, Pollable::Socket(twin));
        }
        None => {
            Registered::locked(|registered| registered.judge(fd, &socket));
            survey::follow(fd, socket);
        }
    }
}

/// Its sockets may have come before it.
fn note_passed_set(fd: RawFd) {
    let Some(inodes) = has_no_type(fd).then(|| epoll::inodes_in_set(fd)).flatten().filter(|it| !it.is_empty()) else {
        return;
    };
    let adopted =
        (0..table::end()).filter(|fd| !table::is_inherited(*fd)).filter_map(|fd| Some((fd, table::socket(fd)?)));
    Registered::locked(|registered| {
        registered.inodes.extend(inodes);
        adopted.for_each(|(fd, socket)| registered.judge(fd, &socket));
    });
}
