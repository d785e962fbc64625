//! A host's agent, as an operator sees it.

use std::fs;
use std::time::Duration;

use sidelane_testbed::{Host, Process, eventually};

use crate::Rig;

/// The process of the host's agent, if it has one.
#[track_caller]
pub fn agent_pid(host: &Host) -> Option<u32> {
    let is_agent = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.contains("sidelane\0agent\0")
    };
    host.pids().into_iter().find(is_agent)
}

/// Starts `sidelane agent FLAGS` on `host`, and waits until clients can reach it.
#[track_caller]
pub fn start_agent(rig: &Rig, host: &Host, flags: &str) -> Process {
    let mut agent = rig.start(host, &format!("./sidelane agent {flags}"));
    let address = format!(" @{}\n", String::from_utf8_lossy(sidelane_control::ADDRESS));
    let listens = || host.run(|| fs::read_to_string("/proc/thread-self/net/unix").unwrap().contains(&address));
    let _ = eventually(Duration::from_secs(30), || listens() || !agent.is_running());
    assert!(listens(), "the agent did not come up");
    agent
}
