//! What only `/proc` tells about this process. After a `chroot` there may be no answer.

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::fs::{CWD, Mode, OFlags, open, readlinkat_raw, stat};

use crate::policy::Usage;

fn read(path: &str) -> Option<String> {
    let file = open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(4096);
        if rustix::io::read(&file, spare_capacity(&mut bytes)).ok()? == 0 {
            return Some(String::from_utf8_lossy(&bytes).into_owned());
        }
    }
}

/// Whether the registration of `fd` in `epoll` asks for any event. A one-shot that has fired keeps only its flags.
pub(crate) fn is_armed(epoll: RawFd, fd: RawFd) -> Option<bool> {
    let (info, fd) = (read(&format!("/proc/thread-self/fdinfo/{epoll}"))?, fd.to_string());
    let mut masks = info.lines().filter_map(|line| match line.split_whitespace().take(4).collect::<Vec<_>>()[..] {
        ["tfd:", number, "events:", mask] if number == fd => u32::from_str_radix(mask, 16).ok(),
        _ => None,
    });
    // A closed descriptor's registration may live on under the same number.
    masks.next().filter(|_| masks.next().is_none()).map(|mask| mask & libc::EPOLLERR as u32 != 0)
}

/// The inodes of the files that are registered in `fd`, which are none unless it is an epoll set.
pub fn inodes_in_set(fd: RawFd) -> Option<Vec<u64>> {
    let info = read(&format!("/proc/thread-self/fdinfo/{fd}"))?;
    let words = info.lines().filter(|line| line.starts_with("tfd:")).flat_map(str::split_whitespace);
    Some(words.filter_map(|word| u64::from_str_radix(word.strip_prefix("ino:")?, 16).ok()).collect())
}

/// The addresses of each mapping, and whether it is of a file of sidelane's or of rings, which the kernel keeps in memory.
pub fn mappings() -> Option<Vec<(Range<usize>, bool)>> {
    const OURS: [&str; 3] = [" /memfd:sidelane-", " socket:[", " anon_inode:bpf-map"];
    let parse = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let addresses = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some((addresses, OURS.iter().any(|name| line.contains(name))))
    };
    read("/proc/thread-self/maps")?.lines().map(parse).collect()
}

/// The scheduler's account of the calling thread.
pub(crate) fn usage() -> Option<Usage> {
    let file = open(c"/proc/thread-self/schedstat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut line = [0; 64];
    let len = rustix::io::read(&file, &mut line).ok()?;
    let mut numbers = str::from_utf8(&line[..len]).ok()?.split_whitespace().flat_map(str::parse);
    let (ran, queued) = (Duration::from_nanos(numbers.next()?), Duration::from_nanos(numbers.next()?));
    Some(Usage { ran, queued, turns: numbers.next()? })
}

/// Whether all other threads have ended. The caller is not the first thread, which stays listed as a zombie, with no
/// executable. Nothing is opened: that would take the program's lowest free descriptor for a moment.
pub(crate) fn is_last_thread() -> bool {
    // The folder has two links, and one more for each thread.
    let has_executable = |path| readlinkat_raw(CWD, path, &mut [0; 1]).is_ok();
    stat(c"/proc/self/task").is_ok_and(|tasks| tasks.st_nlink == 4)
        && !has_executable(c"/proc/self/exe")
        && has_executable(c"/proc/thread-self/exe")
}
