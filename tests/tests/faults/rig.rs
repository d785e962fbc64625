//! The rig of the fault suites, in the mode of the one that is being built.

use sidelane_tests::Rig;

/// The options of `mirror` for each way to wait.
pub const WAITS: [&str; 2] = ["", "--epoll"];

pub fn rig() -> Rig {
    Rig::new().in_mode(crate::MODE).with_program("mirror")
}
