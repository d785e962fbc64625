//! Lanes, promotion, hand-back and waiting: all that runs inside the application, short of the C ABI.
//!
//! A [`Socket`] follows one kernel socket, and [`calls`] has what can be done with it. The runtime owns none of the
//! application's descriptors.
//!
//! Locks are taken in this order, and none is held across a sleep, or across a spin once another thread asks for it:
//! the agent's link, a lane, a socket's record, an epoll set, the queue of promotions, the stats file's free rows, the
//! list of private descriptors, the allocator.

mod background;
pub mod calls;
mod entry;
mod gate;
mod lane;
mod loan;
mod os;
mod policy;
pub mod process;
mod promotion;
mod runtime;
mod setup;
mod state;
mod stats;
mod switch;
pub mod thread;
mod visit;
mod wait;

pub use calls::{Destination, Hint, MOST_MESSAGES, QueueLength, Status, receive_many, send_many};
pub use entry::{Interrupted, Stop};
pub use os::clock::now;
pub use os::lock::RawLock;
pub use os::private;
pub use os::sys::Event;
pub use sidelane_control::launch;
pub use sidelane_lane::{Direction, Stamp};
pub use sidelane_linux::received::{Arrival, Received, receive_from_kernel};
pub use state::habits::PacketInfo;
pub use state::kernel_set::Operation;
pub use state::socket::{Epoll, Socket};
pub use visit::Visit;
pub use wait::pause::Limit;
pub use wait::poll::{Pollable, poll};
pub use wait::{epoll, hosted};
