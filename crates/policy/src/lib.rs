//! Judges whether a host's policy would pass every packet of a flow untouched.
//!
//! A rule is tried on a packet of which only some bits are known, so it matches, does not, or may. Both ways are followed
//! from one that may, and the flow passes if neither leads to harm. Counting and logging are no harm.
//!
//! It does no I/O, and knows nothing of how the kernel encodes its rules: sidelane-linux reads them into these types.

mod bits;
mod control;
mod judge;
mod packet;
mod rule;
mod truth;
mod walk;

pub use control::{Cgroup, Control, Device};
pub use judge::{Setup, judge};
pub use packet::{Connection, Subject};
pub use rule::{Base, Chain, Direction, Element, End, Field, Hook, Rule, Set, Step, Table, Test, Tool, Value, Verdict};
pub use walk::Facts;
