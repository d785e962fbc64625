//! Looks through the descriptors that the process has, for those that no hook has seen made.

use std::os::fd::{AsRawFd, RawFd};

use rustix::fs::{Dir, Mode, OFlags, open, readlinkat};
use sidelane_flow::Reason;
use sidelane_runtime::{Epoll, Pollable, Socket, private};

use crate::table;

const EPOLL: &[u8] = b"anon_inode:[eventpoll]";
const IO_URING: &[u8] = b"anon_inode:[io_uring]";

/// Each descriptor that is neither followed nor the runtime's, with what `/proc` calls it.
fn strangers() -> Option<Vec<(RawFd, Vec<u8>)>> {
    let folder = open("/proc/self/fd", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let entries: Vec<_> = Dir::read_from(&folder).ok()?.flatten().collect();
    let stranger = |entry: &rustix::fs::DirEntry| {
        let fd = entry.file_name().to_str().ok()?.parse().ok().filter(|fd| *fd != folder.as_raw_fd())?;
        let is_known = || table::is_followed(fd) || !private::within(fd, fd).is_empty();
        let name = (!is_known()).then(|| readlinkat(&folder, entry.file_name(), Vec::new()))?.ok()?;
        Some((fd, name.into_bytes()))
    };
    Some(entries.iter().filter_map(stranger).collect())
}

/// Follows what the process has inherited, or has made before this library's constructor ran.
pub fn adopt_inherited() {
    let mut sockets: Vec<(Vec<u8>, Pollable)> = Vec::new();
    for (fd, name) in strangers().unwrap_or_default() {
        if name == EPOLL {
            let epoll = Epoll::new(fd);
            epoll.escape();
            table::insert(fd, Pollable::Epoll(epoll));
        } else if let Some((_, socket)) = sockets.iter().find(|(other, _)| *other == name) {
            table::insert_duplicate(fd, socket.clone());
        } else if let Some(socket) = name.starts_with(b"socket:").then(|| Socket::adopt(fd)).flatten() {
            table::insert(fd, Pollable::Socket(socket.clone()));
            sockets.push((name, Pollable::Socket(socket)));
        }
    }
}

/// Whether the process has an epoll set or an io_uring that it made without the C library.
pub fn find_unseen_use() -> Option<Reason> {
    let look = || {
        strangers()?.into_iter().find_map(|(fd, name)| match &name[..] {
            EPOLL => Some((fd, Reason::UnusualEpoll)),
            IO_URING => Some((fd, Reason::UnseenUse)),
            _ => None,
        })
    };
    // Another thread may be between making a set and entering it in the table.
    let first = look()?;
    let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 10_000_000 });
    look().filter(|second| *second == first).map(|(_, reason)| reason)
}
