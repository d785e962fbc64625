//! The memory from which the agent can thaw a connection whose program has died.
//!
//! Each lane has one file. It begins with a [`Record`] for each promoted connection, and the rest is [`Block`]s that
//! hold their queues. A record and its blocks are the connection's *checkpoint*. The stack keeps that valid at every
//! instant, a [`Store`] hands out the memory, and [`Saved`] reads it back without trusting it.
//!
//! It does no I/O, and knows nothing of how TCP works.

mod layout;
mod saved;
mod store;

pub use layout::{
    FILE_LEN, Place, Queue, RECORDS, Record, SMALLEST_BLOCK, TABLE_LEN, Ticket, ending_word, switches_word,
};
pub use saved::{File, Saved, is_disowned};
pub use store::{Block, Checkpoint, Pages, Store};
