//! The rig of the fault suites, in the mode of the one that is being built.

use std::io::ErrorKind;
use std::time::Duration;

use sidelane_tests::Rig;

/// The options of `mirror` for each way to wait.
pub const WAITS: [&str; 2] = ["", "--epoll"];

/// What a peer that keeps sending may meet first once the program has died.
pub const ENDINGS: [ErrorKind; 3] = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];

/// Longer than a client waits for an agent on which no connection depends.
pub const STALL: Duration = Duration::from_millis(5500);

pub fn rig() -> Rig {
    Rig::new().in_mode(crate::MODE).with_program("mirror")
}
