//! The descriptors that a process is started with, or has made before this library's constructor ran.
//!
//! A server's helper may get thousands of sockets, and use none. So each is looked at only when a hook is first given it.

use std::os::fd::{BorrowedFd, RawFd};

use libc::STDERR_FILENO;
use rustix::fs::{FileType, fstat};
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_domain;
use sidelane_runtime::{Epoll, Pollable, RawLock, calls};

use crate::survey::{self, Stranger};
use crate::{inline, table};

/// Makes one step of adopting all descriptors of a socket. It is taken before any lock of the runtime's.
pub static LOCK: RawLock = RawLock::new();

/// For the start of a process.
pub fn note_all() {
    let open = survey::each_descriptor(1 << 16, |fd| survey::is_open(fd).then_some(fd)).into_iter().flatten();
    table::insert_inherited(open.filter(|fd| *fd > STDERR_FILENO || may_matter(*fd)), adopt);
    let inherited = || (0..table::end()).filter(|fd| table::is_inherited(*fd));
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

/// Whether it is a socket, or has no type, as an epoll set has none. That is far quicker to learn than its name.
fn may_matter(fd: RawFd) -> bool {
    // SAFETY: the number is only lent for the call.
    let status = fstat(unsafe { BorrowedFd::borrow_raw(fd) });
    status.is_ok_and(|it| matches!(FileType::from_raw_mode(it.st_mode), FileType::Socket | FileType::Unknown))
}

fn is_of_ip(fd: RawFd) -> bool {
    // SAFETY: the number is only lent for the call.
    matches!(socket_domain(unsafe { BorrowedFd::borrow_raw(fd) }), Ok(AddressFamily::INET | AddressFamily::INET6))
}

fn adopt(fd: RawFd) {
    match Stranger::at(fd) {
        Some(Stranger::Epoll) => {
            let epoll = Epoll::new(fd);
            sidelane_runtime::epoll::escape(&epoll);
            table::resolve(fd, Some(Pollable::Epoll(epoll)));
        }
        Some(Stranger::Socket(cookie)) if is_of_ip(fd) => {
            survey::prepare_for_sockets();
            LOCK.acquire();
            table::is_inherited(fd).then(|| adopt_socket(fd, cookie));
            // SAFETY: it was taken above.
            unsafe { LOCK.release() };
        }
        _ => table::resolve(fd, None),
    }
}

fn adopt_socket(fd: RawFd, cookie: u64) {
    let Some(socket) = calls::adopt(fd) else { return table::resolve(fd, None) };
    let is_twin = |other: &RawFd| matches!(Stranger::at(*other), Some(Stranger::Socket(its)) if its == cookie);
    let twins: Vec<_> = table::with_inode_of(fd).filter(|other| table::is_inherited(*other)).filter(is_twin).collect();
    // It must know of them all before another thread can close one.
    twins.iter().for_each(|twin| socket.duplicated(*twin));
    [fd].into_iter().chain(twins).for_each(|fd| table::resolve(fd, Some(Pollable::Socket(socket.clone()))));
}
