//! The memory that the kernel, the agent and the clients share, and the rules by which each may change it.
//!
//! Only the driver needs this module. Any client can write any of this memory, so every index that is read from it
//! is masked or checked, and every loop over it is bounded.

mod board;
mod layout;
mod mapping;
pub(crate) mod pool;
mod ring;

pub use board::{Board, Gauge, LaneWords, SharedBoard};
pub use layout::Layout;
pub(crate) use mapping::Mapping;
pub use pool::{Ledger, Pool};
pub use ring::{Descriptor, Ring};

/// The bytes of a frame.
pub const FRAME: usize = 2048;
/// The largest page that a UMEM is made of.
pub const LARGEST_PAGE: usize = 2 << 20;
/// The most lanes that an interface has.
pub const LANES: u32 = 32;
/// The most queues that an interface may have.
pub const QUEUES: u32 = 64;
/// The most latches that an interface has.
pub const LATCHES: u32 = 65_536;
/// The frames that each lane transmits from, and the size of its TX ring.
pub const TX_FRAMES: u32 = u128::BITS;
/// The most frames that a UMEM may have.
pub const MAX_FRAMES: u32 = 65_536;
