//! A process's sheet: the state and counters of its sockets, and copies of its frames while somebody asks for them.
//!
//! The sheet is a memfd that the process keeps open. A tool finds it in `/proc/PID/fd` by [`NAME`] and maps it, so
//! reading asks nothing of the process or of the agent. Neither side trusts what the other has written.

mod layout;
mod mapping;
mod tap;

pub use layout::{Counters, LANES, Port, ROWS, Row, Sheet, SocketState, Totals};
pub use mapping::{Mapped, NAME, Taps, create, map_fresh_over};
pub use sidelane_ring::Mode;
pub use tap::{Captured, Tap};
