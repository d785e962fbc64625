//! What the kernel says of a process.

use std::fs;

/// Some fields of `/proc/PID/stat`.
pub struct Stat {
    /// The pid of its parent.
    pub parent: u32,
    /// Its session.
    pub session: u32,
    /// The CPU time of all its threads, in hundredths of a second.
    pub ticks: u32,
}

impl Stat {
    /// Reads those of a process, unless it is gone.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        // The name, which is field 2 in proc_pid_stat(5), may hold anything.
        let after_name = stat.rsplit_once(") ")?.1;
        let field = |number: usize| after_name.split(' ').nth(number - 3).unwrap().parse::<u32>().unwrap();
        Some(Self { parent: field(4), session: field(6), ticks: field(14) + field(15) })
    }
}
