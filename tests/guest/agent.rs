//! An agent for a named interface.

use sidelane_testbed::{Host, PATIENCE, Process, Signal, eventually};
use sidelane_tests::Rig;

pub const ZERO_COPY: &str = "in zero-copy mode";

/// An agent on the first CPU, which is on the first NUMA node. Dropping it waits until it has detached.
pub struct Agent(pub Option<Process>);

impl Agent {
    /// Waits until it has attached and logged each of `lines`.
    #[track_caller]
    pub fn start(rig: &Rig, host: &Host, flags: &str, lines: &[&str]) -> Self {
        let name = host.interface();
        let mut agent = rig.start(host, &format!("taskset 1 ./sidelane agent --interface {name} {flags}"));
        for line in [&format!("attached {name} in "), " mode"].iter().chain(lines) {
            let _ = eventually(PATIENCE, || agent.stderr().contains(line) || !agent.is_running());
            assert!(agent.stderr().contains(line), "the agent has not logged {line:?}");
        }
        let agent = Self(Some(agent));
        report(&agent.mode(host));
        agent
    }

    /// The mode that its log names.
    #[track_caller]
    pub fn mode(&self, host: &Host) -> String {
        let log = self.0.as_ref().unwrap().stderr();
        let (_, rest) = log.split_once(&format!("attached {} in ", host.interface())).expect("the agent has attached");
        rest.split(' ').next().unwrap().into()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(agent) = self.0.take().filter(|_| !std::thread::panicking()) {
            agent.signal(Signal::TERM);
            agent.wait().success();
        }
    }
}

/// Puts a mode in the table that `cargo xtask qemu` ends with.
pub fn report(mode: &str) {
    println!("guest: mode {mode}");
}
