//! Accelerated servers on a host and a network that change under them.

mod changes;
mod distance;
mod firewall;
mod links;
mod policy;
mod wire;

use sidelane_testbed::Process;
use sidelane_tests::{EAGER, PORT, Rig};

/// An accelerated `mirror` on the rig's server.
#[track_caller]
fn serve(rig: Rig) -> (Rig, Process) {
    let rig = rig.with_program("mirror");
    let server = rig.mirror(EAGER, PORT, "");
    (rig, server)
}
