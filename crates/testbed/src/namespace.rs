//! A network namespace that is held only by descriptors, and takes its processes with it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Waits for a line or the end of its input, then kills every process in the namespace that is its descriptor 1.
///
/// It is a process of its own because a killed owner runs no destructor, and the parent-death signal does not reach
/// daemons. Holding the namespace open keeps its inode number from passing to another.
const REAPER: &str = r#"
trap '' HUP INT QUIT TERM
read -r line
rounds=500
while [ $((rounds -= 1)) -gt 0 ]; do
    found=
    for process in /proc/[0-9]*; do
        if [ "$process/ns/net" -ef /proc/$$/fd/1 ]; then found=1; kill -KILL "${process#/proc/}"; fi
    done
    [ "$found" ] || exit 0
    sleep 0.01
done
"#;

pub(crate) struct Namespace {
    handle: Arc<File>,
    reaper: Child,
}

impl Namespace {
    pub(crate) fn new() -> io::Result<Self> {
        let create = || {
            // SAFETY: the descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        };
        let handle = std::thread::spawn(create).join().expect("the thread does not panic")?;
        let reaper = Command::new("/bin/sh")
            .args(["-c", REAPER])
            .env_remove("LD_PRELOAD")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(handle.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { handle: Arc::new(handle), reaper })
    }

    /// A path by which other programs can open it.
    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.handle.as_raw_fd())
    }

    /// A function that moves its calling thread in for good. It only makes system calls, so it may follow a fork.
    pub(crate) fn entrance(&self) -> impl Fn() -> io::Result<()> + Send + Sync + 'static {
        let handle = Arc::clone(&self.handle);
        move || {
            move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network))?;
            // /sys/class/net shows the namespace of whoever mounted it, so the thread gets a mount of its own.
            // SAFETY: the descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
            mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            Ok(mount(c"sysfs", c"/sys", c"sysfs", MountFlags::empty(), None)?)
        }
    }

    pub(crate) fn pids(&self) -> io::Result<Vec<u32>> {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let ours = identity(self.handle.metadata()?);
        let inside = |pid: &u32| fs::metadata(format!("/proc/{pid}/ns/net")).is_ok_and(|file| identity(file) == ours);
        let all = fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Ok(all.filter(inside).collect())
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Closing the pipe is not enough: a forked child of ours may hold it too.
        if let Some(mut input) = self.reaper.stdin.take() {
            let _ = input.write_all(b"\n");
        }
        let _ = self.reaper.wait();
    }
}
