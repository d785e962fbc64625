//! A process's stats file: the state and counters of its sockets, and copies of its frames while somebody asks for them.
//!
//! The stats file is a memfd that the process keeps open. A tool finds it in `/proc/PID/fd` by [`NAME`] and maps it, so
//! reading asks nothing of the process or of the agent. Neither side trusts what the other has written.
//!
//! The runtime has one stats file for all its lanes. Each stack and port of the native API has its own, in a [`Ledger`].

mod detail;
mod layout;
mod ledger;
mod mapping;
mod row;
mod tap;
mod totals;

pub use layout::{Level, Port, ROWS, Stats};
pub use ledger::{Entry, Ledger};
pub use mapping::{Mapped, NAME, Taps, create, map_fresh_over};
pub use row::{LANES, Label, Row, SocketState};
pub use sidelane_flow::Counters;
pub use sidelane_flow::Mode;
pub use tap::{Captured, Tap};
pub use totals::Totals;
