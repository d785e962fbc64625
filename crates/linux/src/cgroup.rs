//! Where cgroup v2 is, and this process's place in it.

use std::fs::{self, File, OpenOptions};
use std::io::Write;

/// Where it is mounted, alone or beside v1.
pub(crate) const MOUNTS: [&str; 2] = ["sys/fs/cgroup", "sys/fs/cgroup/unified"];

/// Whether this process is below the topmost cgroup that it sees.
fn is_below_top() -> bool {
    fs::read_to_string("/proc/self/cgroup").is_ok_and(|list| list.lines().all(|line| line != "0::/"))
}

fn members_of_top() -> Option<File> {
    MOUNTS.into_iter().find_map(|mount| OpenOptions::new().write(true).open(format!("/{mount}/cgroup.procs")).ok())
}

/// Moves this process to the topmost cgroup, if it may write there.
pub fn move_to_top() {
    is_below_top().then(members_of_top).flatten().map(|mut members| members.write_all(b"0"));
}

/// Whether that would fail.
pub fn is_held_below() -> bool {
    is_below_top() && members_of_top().is_none()
}
