//! What only `/proc` tells about this process. After a `chroot` there may be no answer.

use std::os::fd::RawFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags, open};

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

/// Whether all other threads have ended. The caller is not the first thread, which stays listed as a zombie.
pub(crate) fn is_last_thread() -> bool {
    let status = read("/proc/self/stat").unwrap_or_default();
    let fields: Vec<_> = status.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    fields.first() == Some(&"Z") && fields.get(17) == Some(&"2")
}
