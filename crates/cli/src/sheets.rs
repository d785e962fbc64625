//! Finds the sheets of the processes in this network namespace. It asks nothing of them or of the agent.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use sidelane_sheet::{Mapped, NAME, Sheet};

/// A process under sidelane.
pub struct Owner {
    pub pid: u32,
    /// Its folder in `/proc`.
    pub folder: PathBuf,
    pub file: OwnedFd,
    pub sheet: Mapped<Sheet>,
    /// Tells the sheet from any other, such as the one that the same process has after an `exec`.
    pub inode: u64,
    link: PathBuf,
}

impl Owner {
    /// Whether the process still writes this sheet.
    pub fn is_alive(&self) -> bool {
        fs::metadata(&self.link).is_ok_and(|file| file.ino() == self.inode)
    }

    /// The name of its program.
    pub fn command(&self) -> String {
        let name = fs::read(self.folder.join("comm")).unwrap_or_default();
        // A process names itself, and the name goes to root's terminal.
        String::from_utf8_lossy(&name).trim_end_matches('\n').replace(char::is_control, "?")
    }
}

/// The processes that may be under sidelane, but cannot be shown.
#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Unseen {
    /// Those that this user may not look into.
    pub denied: usize,
    /// Those whose sheet has another layout.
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

/// The processes of which `is_wanted` approves, in the order of their ids.
pub fn find(is_wanted: impl Fn(u32) -> bool) -> io::Result<(Vec<Owner>, Unseen)> {
    let ours = namespace(Path::new("/proc/thread-self"))?;
    let mut pids: Vec<u32> =
        fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    let (mut owners, mut unseen, mut inodes) = (Vec::new(), Unseen::default(), HashSet::new());
    for pid in pids.into_iter().filter(|pid| *pid != std::process::id() && is_wanted(*pid)) {
        let Some((folder, _)) = live_folder(pid).filter(|(_, theirs)| *theirs == ours) else { continue };
        match open(pid, &folder) {
            Ok(Some(owner)) if owner.sheet.is_blank() => {}
            Ok(Some(owner)) if !owner.sheet.is_readable() => unseen.other_release += 1,
            // A child has its parent's sheet between `vfork` and `exec`.
            Ok(Some(owner)) if inodes.insert(owner.inode) => owners.push(owner),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let is_kernel_thread = fs::read(folder.join("cmdline")).is_ok_and(|line| line.is_empty());
                unseen.denied += usize::from(!is_kernel_thread);
            }
            Err(error) if error.kind() == ErrorKind::InvalidInput => unseen.other_release += 1,
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
            _ => {}
        }
    }
    Ok((owners, unseen))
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

fn open(pid: u32, folder: &Path) -> io::Result<Option<Owner>> {
    let name = PathBuf::from(format!("/memfd:{NAME} (deleted)"));
    for entry in fs::read_dir(folder.join("fd"))? {
        let link = entry?.path();
        match fs::read_link(&link) {
            Ok(target) if target == name => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            _ => continue,
        }
        // The number may be a device's by now. So the file is held unopened, and checked again.
        let held = rustix::fs::open(&link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = format!("/proc/self/fd/{}", held.as_raw_fd());
        if fs::read_link(&path)? == name {
            let file = rustix::fs::open(path, OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
            let (sheet, inode) = (Mapped::sheet(file.as_fd())?, rustix::fs::fstat(&file)?.st_ino);
            return Ok(Some(Owner { pid, folder: folder.into(), file, sheet, inode, link }));
        }
    }
    Ok(None)
}
