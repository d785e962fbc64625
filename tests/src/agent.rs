//! A host's agent, as an operator sees it.

use std::fs;
use std::time::Duration;

use sidelane_testbed::{Host, Process, eventually};

use crate::Rig;

/// The process of the host's agent, if it has one.
#[track_caller]
pub fn agent_pid(host: &Host) -> Option<u32> {
    titled(host, "sidelane\0agent\0").pop()
}

/// The standbys of the host's agent, and of those before it.
#[track_caller]
pub fn standby_pids(host: &Host) -> Vec<u32> {
    titled(host, "sidelane-standby")
}

#[track_caller]
fn titled(host: &Host, title: &str) -> Vec<u32> {
    let has_title = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().contains(title);
    host.pids().into_iter().filter(has_title).collect()
}

/// Starts `sidelane agent FLAGS` on `host`, and waits until clients can reach it.
#[track_caller]
pub fn start_agent(rig: &Rig, host: &Host, flags: &str) -> Process {
    let mut agent = rig.start(host, &format!("./sidelane agent {flags}"));
    let _ = eventually(Duration::from_secs(30), || host.has_agent() || !agent.is_running());
    assert!(host.has_agent(), "the agent did not come up");
    agent
}
