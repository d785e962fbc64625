//! Ping-pong on the kernel and on each level of sidelane, for `sidelane bench` and `cargo bench`.
//!
//! A [`Plan`] is run as *turns*: one level and protocol, through every size. Each *end* of a turn is a process of its
//! own, so that no level inherits another's state. The process that runs the plan only cues the ends and reads the
//! kernel's counters: it is never accelerated, and knows nothing of how a level works.

mod control;
pub mod end;
mod latencies;
mod orders;
mod pace;
mod plan;
mod progress;
mod report;
mod run;
mod serve;
mod site;

use std::io;

pub use latencies::Spread;
pub use plan::{Level, Payload, Plan, Protocol};
pub use report::{Report, Row, save};
pub use run::{on_veth, with_peer};
pub use serve::serve;
pub use site::Site;

/// Why a measurement could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A step failed on this host.
    #[error("cannot {0}: {1}")]
    Step(String, io::Error),
    /// The message says it all.
    #[error("{0}")]
    Said(String),
}

/// Names the step that an I/O error belongs to.
trait Step<T> {
    fn step(self, name: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, name: impl Into<String>) -> Result<T, Error> {
        self.map_err(|error| Error::Step(name.into(), error.into()))
    }
}
