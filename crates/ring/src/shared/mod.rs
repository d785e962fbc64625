//! The memory that the kernel, the agent and the clients share, and the rules by which each may change it.
//!
//! Only the driver needs this module. Any client can write any of this memory, so every index that is read from it
//! is masked or checked, and every loop over it is bounded.

mod board;
mod layout;
mod mapping;
pub(crate) mod pool;
mod ring;

pub use board::{Board, Copies, Gauge, Gauges, LaneWords};
pub use layout::Layout;
pub(crate) use mapping::Mapping;
pub use mapping::{Atomics, Shared};
pub use pool::{Ledger, Pool};
pub use ring::{Descriptor, Ring};

/// The bytes of the smaller of the two sizes of frame. The other is twice that.
pub const FRAME: usize = 2048;
/// The kernel's `XDP_PACKET_HEADROOM`: where in its frame a received packet starts.
pub const HEADROOM: usize = 256;
/// The largest page that a UMEM is made of.
pub const LARGEST_PAGE: usize = 2 << 20;
/// The most lanes that an interface has in `tc` mode.
pub const LANES: u32 = 512;
/// The most that it has in the other modes, where each lane is a socket on every queue.
pub const XDP_LANES: u32 = 32;
/// The most queues that an interface may have in those modes.
pub const QUEUES: u32 = 256;
/// The most latches that an interface has.
pub const LATCHES: u32 = 65_536;
/// The most frames that a lane transmits from, and the size of its TX ring.
pub const TX_FRAMES: u32 = u128::BITS;
/// The most frames that a UMEM may have.
pub const MAX_FRAMES: u32 = 65_536;

pub(crate) use mapping::prefetch;
