//! Processes that die or stop, and limits that are reached.

mod instants;
mod kills;
mod limits;
mod switching;

use sidelane_tests::Rig;

/// The options of `mirror` for each way to wait.
const WAITS: [&str; 2] = ["", "--epoll"];

fn rig() -> Rig {
    Rig::new().with_program("mirror")
}
