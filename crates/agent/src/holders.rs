//! Finds the processes that hold a socket, in `/proc`.

use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::fs;
use std::os::fd::AsFd;

use rustix::fs::{CWD, Dir, Mode, OFlags, open, readlinkat_raw};
use rustix::io::Errno;

/// How often the list of processes may turn out to have grown before a census gives up.
const ROUNDS: usize = 8;

/// A client and the processes that it forks.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    /// When its first process started, in clock ticks since boot.
    founded: u64,
}

impl Family {
    pub fn founded_by(process: u32) -> Option<Self> {
        start_time(process).map(|founded| Self { founded })
    }
}

/// A descriptor of some process.
#[derive(Clone, Copy)]
pub(crate) struct Holder {
    thread: u32,
    fd: u32,
}

impl Holder {
    pub fn still_holds(self, inode: u64) -> bool {
        socket_at(CWD, format!("/proc/{}/fd/{}", self.thread, self.fd)) == Ok(Some(inode))
    }
}

/// Who held some sockets, at about one time.
pub(crate) struct Census {
    /// By inode, one descriptor for each process.
    holders: HashMap<u64, Vec<Holder>>,
    /// When the youngest process started whose descriptors we may not see.
    hidden: Option<u64>,
    /// The Unix sockets that have yet to be asked for descriptors in their queues.
    carriers: HashSet<u64>,
    /// Whether one has any. What they stand for does not show.
    pub has_in_flight: bool,
}

impl Census {
    /// `None` if `/proc` cannot be read now, or processes come faster than they are read.
    pub fn take(inodes: impl Iterator<Item = u64>, looks_in_flight: bool) -> Option<Self> {
        let table = if looks_in_flight { fs::read("/proc/thread-self/net/unix").ok()? } else { Vec::new() };
        let table = String::from_utf8_lossy(&table);
        let carriers = table.lines().filter_map(|line| line.split_whitespace().nth(6)?.parse().ok()).collect();
        let holders = inodes.map(|inode| (inode, Vec::new())).collect();
        let mut census = Self { holders, hidden: None, carriers, has_in_flight: false };
        let mut seen = HashSet::new();
        // A holder may fork and close before its turn. Its child is in the next list.
        for _ in 0..ROUNDS {
            let new: Vec<u32> = numbers("/proc").ok()?.into_iter().filter(|&process| seen.insert(process)).collect();
            if new.is_empty() {
                return Some(census);
            }
            for process in new {
                match census.visit(process) {
                    Ok(()) | Err(Errno::NOENT | Errno::SRCH) => {}
                    Err(Errno::ACCESS | Errno::PERM) => census.hidden = census.hidden.max(start_time(process)),
                    Err(_) => return None,
                }
            }
        }
        None
    }

    pub fn holders(&self, inode: u64) -> &[Holder] {
        self.holders.get(&inode).map_or(&[], Vec::as_slice)
    }

    /// Whether a process that we cannot look into may be of this family.
    pub fn may_miss(&self, family: Family) -> bool {
        self.hidden >= Some(family.founded)
    }

    fn visit(&mut self, process: u32) -> Result<(), Errno> {
        if !self.visit_thread(process)? {
            // The first thread has no descriptors once it has exited, though others may run on.
            for thread in numbers(&format!("/proc/{process}/task"))? {
                if thread != process && self.visit_thread(thread)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns whether it has any descriptor.
    fn visit_thread(&mut self, thread: u32) -> Result<bool, Errno> {
        let mut folder = folder(&format!("/proc/{thread}/fd"))?;
        let mut any = false;
        while let Some(entry) = folder.read() {
            let entry = entry?;
            let Some(fd) = number(entry.file_name()) else { continue };
            any = true;
            let Some(inode) = socket_at(folder.fd()?, entry.file_name())? else { continue };
            if self.carriers.remove(&inode) {
                let info = fs::read_to_string(format!("/proc/{thread}/fdinfo/{fd}")).unwrap_or_default();
                self.has_in_flight |= info.lines().any(|line| line.starts_with("scm_fds:") && !line.ends_with(" 0"));
            }
            if let Some(holders) = self.holders.get_mut(&inode)
                && holders.last().is_none_or(|last| last.thread != thread)
            {
                holders.push(Holder { thread, fd });
            }
        }
        Ok(any)
    }
}

/// The inode of the socket that a link names. Following the link could block on a remote file system.
fn socket_at(folder: impl AsFd, path: impl rustix::path::Arg) -> Result<Option<u64>, Errno> {
    let mut target = [0u8; 32];
    let length = match readlinkat_raw(folder, path, &mut target[..]) {
        Err(Errno::NOENT | Errno::NAMETOOLONG) => return Ok(None),
        length => length?,
    };
    let digits = target[..length].strip_prefix(b"socket:[").and_then(|rest| rest.strip_suffix(b"]"));
    Ok(digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()))
}

fn folder(path: &str) -> Result<Dir, Errno> {
    Dir::new(open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn numbers(path: &str) -> Result<Vec<u32>, Errno> {
    folder(path)?.filter_map(|entry| entry.map(|entry| number(entry.file_name())).transpose()).collect()
}

fn number(name: &CStr) -> Option<u32> {
    name.to_str().ok()?.parse().ok()
}

/// `None` for a process that has ended, or is the kernel's.
fn start_time(process: u32) -> Option<u64> {
    const KERNEL_THREAD: u64 = 0x0020_0000;
    let status = fs::read(format!("/proc/{process}/stat")).ok()?;
    let status = String::from_utf8_lossy(&status);
    // Fields are numbered as in proc_pid_stat(5). The second is a name in brackets, which may hold anything.
    let fields: Vec<&str> = status.rsplit_once(") ")?.1.split(' ').collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let has_ended = fields[0] == "Z" && field(20)? == 1;
    field(22).filter(|_| !has_ended && field(9).is_some_and(|flags| flags & KERNEL_THREAD == 0))
}
