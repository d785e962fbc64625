//! Finds the stats files of the processes in this network namespace. It asks nothing of them or of the agent.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, SealFlags};
use sidelane_stats::{Mapped, NAME, Stats};

/// A process of this network namespace.
#[derive(Clone)]
pub struct Resident {
    pub pid: u32,
    /// Its folder in `/proc`.
    pub folder: PathBuf,
}

impl Resident {
    /// The name of its program.
    pub fn command(&self) -> String {
        let name = fs::read(self.folder.join("comm")).unwrap_or_default();
        printable(String::from_utf8_lossy(&name).trim_end_matches('\n'))
    }

    /// Its id in its own PID namespace.
    fn own_pid(&self) -> Option<u32> {
        let status = fs::read(self.folder.join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("NStgid:"))?.split_whitespace().last()?.parse().ok()
    }
}

/// What a process says of itself goes to root's terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// A stats file, and the process that writes it.
pub struct Owner {
    pub process: Resident,
    pub file: OwnedFd,
    pub stats: Mapped<Stats>,
    /// Tells the stats file from any other, such as the one that the same process has after an `exec`.
    pub inode: u64,
    link: PathBuf,
}

impl Owner {
    /// Whether the process still writes this stats file.
    pub fn is_alive(&self) -> bool {
        fs::metadata(&self.link).is_ok_and(|file| file.ino() == self.inode)
    }
}

/// The processes that may be under sidelane, but cannot be shown.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Unseen {
    /// Those that this user may not look into.
    pub denied: usize,
    /// Those whose stats file has another layout.
    pub other_release: usize,
}

impl Unseen {
    /// What the operator should know.
    pub fn notes(self) -> impl Iterator<Item = String> {
        let denied = "cannot be read for lack of privilege; run this as root, with CAP_SYS_PTRACE";
        let other_release = "cannot be read by this release of sidelane; use the command that started them";
        [(self.denied, denied), (self.other_release, other_release)]
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, why)| format!("{count} of this network namespace's processes {why}"))
    }
}

/// The outcome of a search. Both lists are in the order of the processes' ids.
#[derive(Default)]
pub struct Found {
    pub owners: Vec<Owner>,
    /// The processes that hold no stats file.
    pub others: Vec<Resident>,
    pub unseen: Unseen,
}

/// Searches the processes with these ids, or all if there are none.
pub fn find(wanted: &[u32]) -> io::Result<Found> {
    let ours = namespace(Path::new("/proc/thread-self"))?;
    let mut pids: Vec<u32> =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.retain(|pid| *pid != std::process::id() && (wanted.is_empty() || wanted.contains(pid)));
    pids.sort_unstable();
    let (mut found, mut inodes) = (Found::default(), HashSet::new());
    for pid in pids {
        let Some((folder, _)) = live_folder(pid).filter(|(_, theirs)| *theirs == ours) else { continue };
        let process = Resident { pid, folder };
        match open_all(&process) {
            Ok(owners) if owners.is_empty() => found.others.push(process),
            Ok(owners) if owners.iter().any(|owner| !owner.stats.is_blank() && !owner.stats.is_readable()) => {
                found.unseen.other_release += 1;
            }
            // A child has its parent's stats files between `vfork` and `exec`, and those of stacks and ports after a fork.
            Ok(owners) => found.owners.extend(owners.into_iter().filter(|owner| {
                owner.stats.is_readable()
                    && owner.stats.owner().is_none_or(|pid| process.own_pid() == Some(pid))
                    && inodes.insert(owner.inode)
            })),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let is_kernel_thread = fs::read(process.folder.join("cmdline")).is_ok_and(|line| line.is_empty());
                found.unseen.denied += usize::from(!is_kernel_thread);
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput => found.unseen.other_release += 1,
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
            Err(_) => {}
        }
    }
    Ok(found)
}

/// Each network namespace has its own files under `net`. Unlike `ns/net`, they are open to every user.
fn namespace(folder: &Path) -> io::Result<u64> {
    Ok(fs::metadata(folder.join("net/dev"))?.ino())
}

/// The folder of a thread that lives, which the first one need not, and its namespace.
fn live_folder(pid: u32) -> Option<(PathBuf, u64)> {
    let with_namespace = |folder: PathBuf| namespace(&folder).ok().map(|inode| (folder, inode));
    with_namespace(format!("/proc/{pid}").into()).or_else(|| {
        fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten().find_map(|task| with_namespace(task.path()))
    })
}

fn open_all(process: &Resident) -> io::Result<Vec<Owner>> {
    let mut owners = Vec::new();
    for entry in fs::read_dir(process.folder.join("fd"))? {
        match open(process, entry?.path()) {
            // The descriptor has been closed meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            owner => owners.extend(owner?),
        }
    }
    Ok(owners)
}

/// The stats file that `link` in `/proc` leads to, if it is one.
fn open(process: &Resident, link: PathBuf) -> io::Result<Option<Owner>> {
    let is_stats = |link: &Path| match fs::read_link(link) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error),
        target => Ok(target.is_ok_and(|target| target == Path::new(&format!("/memfd:{NAME} (deleted)")))),
    };
    if !is_stats(&link)? {
        return Ok(None);
    }
    // The number may be a device's by now. So the file is held unopened, and checked again.
    let held = rustix::fs::open(&link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
    if !is_stats(&path)? {
        return Ok(None);
    }
    let file = rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    // It is being made.
    if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
        return Ok(None);
    }
    let (stats, inode) = (Mapped::stats(file.as_fd())?, rustix::fs::fstat(&file)?.st_ino);
    Ok(Some(Owner { process: process.clone(), file, stats, inode, link }))
}
