//! Processes that die or stop, and limits that are reached.

mod instants;
mod kills;
mod limits;
mod probes;
mod succession;
mod switching;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane_tests::Rig;

/// The options of `mirror` for each way to wait.
const WAITS: [&str; 2] = ["", "--epoll"];

fn rig() -> Rig {
    Rig::new().with_program("mirror")
}

/// Raises the limit on open files, for the test and what it starts.
fn allow_files(count: usize) {
    let enough = getrlimit(Resource::Nofile).maximum.map(|most| most.max(count as u64));
    setrlimit(Resource::Nofile, Rlimit { current: enough, maximum: enough }).unwrap();
}
