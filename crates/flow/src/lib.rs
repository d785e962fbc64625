//! The vocabulary that every other crate shares: flows, paths, connection snapshots, reasons and settings.
//!
//! It does no I/O and reads no clock.
#![forbid(unsafe_code)]

mod bad_frames;
mod counters;
mod flow;
mod mode;
pub mod note;
mod options;
pub mod port;
mod reason;
pub mod settings;
mod snapshot;
mod stamp;
mod time;

pub use bad_frames::BadFrames;
pub use counters::Counters;
pub use flow::{Flow, Path, Protocol, canonical, group_address, mapped};
pub use mode::{Mode, ModeReason};
pub use options::{KeepAlive, Options, Timestamps};
pub use reason::Reason;
pub use settings::{Profile, Settings};
pub use snapshot::{Ending, Snapshot, WindowScales};
pub use stamp::Stamp;
pub use time::Time;
