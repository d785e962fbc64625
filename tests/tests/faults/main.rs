//! Processes that die or stop, and limits that are reached, with frames arriving by `tc`.

mod deaths;
mod instants;
mod kills;
mod limits;
mod piped;
mod rig;
mod succession;
mod survival;
mod switching;
mod unseen;

use sidelane::Mode;

const MODE: Mode = Mode::Tc;
