//! A cgroup of a test's own.

use std::fs;
use std::path::PathBuf;

use sidelane_testbed::eventually;

use crate::PATIENCE;

/// It has one cgroup within it, named `inner`. Both are removed when it is dropped.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    /// A process can have one at a time.
    #[expect(clippy::new_without_default, reason = "it needs root, which a default value should not")]
    pub fn new() -> Self {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let mount = mounts.lines().find(|line| line.contains(" cgroup2 ")).expect("cgroup v2 is not mounted");
        let path = format!("{}/sidelane-test-{}", mount.split(' ').nth(1).unwrap(), std::process::id());
        fs::create_dir_all(format!("{path}/inner")).unwrap();
        Self(path.into())
    }

    /// The command by which a shell enters the cgroup of this relative `path`. A host's own `/sys` has no cgroups.
    pub fn entry(&self, path: &str) -> String {
        format!("echo $$ >/proc/{}/root{}/{path}/cgroup.procs", std::process::id(), self.0.display())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for folder in [&self.0.join("inner"), &self.0] {
            let _ = eventually(PATIENCE, || fs::remove_dir(folder).is_ok());
        }
    }
}
