//! Where cgroup v2 is, and this process's place in it.

use std::fs::{self, OpenOptions};
use std::io::Write;

/// Where it is mounted, alone or beside v1.
pub(crate) const MOUNTS: [&str; 2] = ["sys/fs/cgroup", "sys/fs/cgroup/unified"];

/// Moves this process to the topmost cgroup that it sees, if it may write there.
pub fn move_to_top() {
    if fs::read_to_string("/proc/self/cgroup").is_ok_and(|list| list.lines().all(|line| line != "0::/")) {
        let open = |mount| OpenOptions::new().write(true).open(format!("/{mount}/cgroup.procs")).ok();
        MOUNTS.into_iter().find_map(open).map(|mut members| members.write_all(b"0"));
    }
}
