//! Looks through the descriptors that the process has, for those that no hook has seen made.

use std::os::fd::RawFd;

use rustix::fs::{readlink, stat};
use rustix::process::{Resource, getrlimit};
use sidelane_flow::Reason;
use sidelane_runtime::{Epoll, Pollable, calls, private};

use crate::table;

const EPOLL: &[u8] = b"anon_inode:[eventpoll]";
const IO_URING: &[u8] = b"anon_inode:[io_uring]";

/// Each descriptor below `end` that is neither followed nor the runtime's, with what `/proc` calls it.
///
/// The folder is not opened. From the background thread, that would take a number that the program has just closed.
fn strangers(end: RawFd) -> Option<Vec<(RawFd, Vec<u8>)>> {
    let ours = private::within(0, RawFd::MAX);
    // The folder's size is the count of open descriptors, on a kernel that gives it one.
    let (end, theirs) = match stat(c"/proc/self/fd").ok()?.st_size as usize {
        0 => (getrlimit(Resource::Nofile).current.map_or(end, |limit| limit.min(end as u64) as RawFd), usize::MAX),
        count => (end, count.saturating_sub(ours.len())),
    };
    let look = |fd| match table::is_followed(fd) {
        true => Some(None),
        false => Some(Some((fd, readlink(format!("/proc/self/fd/{fd}"), Vec::new()).ok()?.into_bytes()))),
    };
    Some((0..end).filter(|fd| ours.binary_search(fd).is_err()).filter_map(look).take(theirs).flatten().collect())
}

/// Follows what the process has inherited, or has made before this library's constructor ran.
pub fn adopt_inherited() {
    let mut sockets: Vec<(Vec<u8>, Pollable)> = Vec::new();
    for (fd, name) in strangers(1 << 16).unwrap_or_default() {
        if name == EPOLL {
            let epoll = Epoll::new(fd);
            sidelane_runtime::epoll::escape(&epoll);
            table::insert(fd, Pollable::Epoll(epoll));
        } else if let Some((_, socket)) = sockets.iter().find(|(other, _)| *other == name) {
            table::insert_duplicate(fd, socket.clone());
        } else if let Some(socket) = name.starts_with(b"socket:").then(|| calls::adopt(fd)).flatten() {
            table::insert(fd, Pollable::Socket(socket.clone()));
            sockets.push((name, Pollable::Socket(socket)));
        }
    }
}

/// Whether the process has an epoll set or an io_uring that it made without the C library.
pub fn find_unseen_use() -> Option<Reason> {
    let look = || {
        strangers(table::end() + 1024)?.into_iter().find_map(|(fd, name)| match &name[..] {
            EPOLL if !private::is_lane_epoll(fd) => Some((fd, Reason::UnusualEpoll)),
            IO_URING => Some((fd, Reason::UnseenUse)),
            _ => None,
        })
    };
    // Another thread may be between making a set and entering it in the table.
    let first = look()?;
    let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 10_000_000 });
    look().filter(|second| *second == first).map(|(_, reason)| reason)
}
