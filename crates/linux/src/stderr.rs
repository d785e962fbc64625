//! Printing on the standard error of somebody else's program, without harm to it.

use std::env;

use linux_raw_sys::general::{SIG_BLOCK, SIG_SETMASK, SIGPIPE, SIGTTOU, SIGXFSZ};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, FileType, Stat, StatxFlags, fstat, statx};
use rustix::io::{Errno, FdFlags, fcntl_getfd, write};
use rustix::process::{Resource, getrlimit};
use rustix::stdio::stderr;
use syscalls::{Sysno, syscall};

/// A pipe that polls as writable takes this much without blocking.
const PIPE_BUF: usize = 4096;
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// The file that a process was given for its errors.
#[derive(Debug, PartialEq, Eq)]
pub struct Stderr {
    device: u64,
    inode: u64,
    /// A new file may get the inode of one that was deleted.
    birth: Option<(i64, u32)>,
}

impl Stderr {
    /// For use at start-up. `None` if descriptor 2 is no place for a notice.
    pub fn inherited() -> Option<Self> {
        let status = fstat(stderr()).ok()?;
        // What an `exec` would close was opened by this process, for a purpose of its own.
        let is_inherited = !fcntl_getfd(stderr()).ok()?.contains(FdFlags::CLOEXEC);
        // Any socket but systemd's journal may lead to a client, as it does under inetd.
        let is_journal = || env::var("JOURNAL_STREAM") == Ok(format!("{}:{}", status.st_dev, status.st_ino));
        (is_inherited && (kind(&status) != FileType::Socket || is_journal())).then(|| Self::current(&status))
    }

    fn current(status: &Stat) -> Self {
        let times = statx(stderr(), c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok();
        let birth = times.map(|times| (times.stx_btime.tv_sec, times.stx_btime.tv_nsec));
        Self { device: status.st_dev, inode: status.st_ino, birth }
    }

    /// Writes `text`, unless descriptor 2 is another file by now, or the write would block or pass a limit.
    pub fn print(&self, text: &str) {
        let Some(status) = fstat(stderr()).ok().filter(|status| Self::current(status) == *self) else { return };
        let is_too_long = |limit| status.st_size as u64 + text.len() as u64 > limit;
        if kind(&status) == FileType::RegularFile && getrlimit(Resource::Fsize).current.is_some_and(is_too_long) {
            return;
        }
        for part in text.as_bytes().chunks(PIPE_BUF) {
            let mut entry = [PollFd::from_borrowed_fd(stderr(), PollFlags::OUT)];
            let has_room = poll(&mut entry, Some(&AT_ONCE)).is_ok() && entry[0].revents() == PollFlags::OUT;
            if !has_room || write_without_signals(part) != Ok(part.len()) {
                return;
            }
        }
    }
}

fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

/// The checks before a write cannot see a reader that leaves just then, nor a terminal that stops background jobs.
fn write_without_signals(bytes: &[u8]) -> Result<usize, Errno> {
    let bit = |signal: u32| 1u64 << (signal - 1);
    let (blocked, mut saved, mut pending) = (bit(SIGPIPE) | bit(SIGXFSZ) | bit(SIGTTOU), 0u64, 0u64);
    // SAFETY: each set is one word, and the time has the kernel's layout.
    unsafe {
        syscall!(Sysno::rt_sigprocmask, SIG_BLOCK, &raw const blocked, &raw mut saved, 8).map_err(|_| Errno::PERM)?;
        let _ = syscall!(Sysno::rt_sigpending, &raw mut pending, 8);
        let outcome = write(stderr(), bytes);
        let raised = match outcome {
            Err(Errno::PIPE) => bit(SIGPIPE) & !pending,
            Err(Errno::FBIG) => bit(SIGXFSZ) & !pending,
            _ => 0,
        };
        if raised != 0 {
            let _ = syscall!(Sysno::rt_sigtimedwait, &raw const raised, 0, std::ptr::from_ref(&AT_ONCE), 8);
        }
        let _ = syscall!(Sysno::rt_sigprocmask, SIG_SETMASK, &raw const saved, 0, 8);
        outcome
    }
}
