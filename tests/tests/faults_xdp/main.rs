//! The fault suite again, with frames arriving by AF_XDP.

#[path = "../faults"]
mod suite {
    pub mod deaths;
    pub mod instants;
    pub mod kills;
    pub mod limits;
    pub mod rig;
    pub mod succession;
    pub mod survival;
    pub mod unseen;
}

use sidelane::Mode;
use suite::rig;

const MODE: Mode = Mode::Copy;
