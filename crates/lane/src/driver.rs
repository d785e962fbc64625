//! What a lane needs of its driver, beside frames and the time.

use std::sync::Arc;

use sidelane_flow::Stamp;
use sidelane_stack::Wire;

/// The bits of a socket's readiness. They have the values that `epoll` gives them.
pub mod ready {
    /// There is something to read.
    pub const IN: u32 = 0x41;
    /// There is room to write.
    pub const OUT: u32 = 0x104;
    /// What a UDP socket shows beside [`OUT`].
    pub const OUT_BAND: u32 = 0x200;
    /// An error or a hang-up, which are reported whether or not they were asked for.
    pub const ALWAYS: u32 = 0x18;
    /// The peer will send no more.
    pub const PEER_CLOSED: u32 = 0x2000;
    /// The connection has been reset.
    pub const BROKEN: u32 = IN | OUT | ALWAYS | PEER_CLOSED;
}

/// A lane's way out.
pub trait Port: Wire {
    /// Sends the frames that are queued.
    fn kick(&mut self);

    /// Is shown each frame that the lane takes from its source.
    fn capture_received(&self, frame: &[u8]);

    /// When a frame arrived. It is asked only for a socket that [wants to know](crate::Slot::wants_marks).
    fn arrival(&self, _frame: &[u8]) -> Option<Stamp> {
        None
    }
}

/// The application's side of a slot, and the kernel's socket behind it.
pub trait Socket {
    /// Takes the socket's [readiness](ready). `happened` has the events that are news even if they held before.
    fn publish(&self, readiness: u32, happened: u32);

    /// The [readiness](ready) of the kernel's socket.
    fn kernel_readiness(&self) -> u32;

    /// How many packets have reached the kernel's socket and been dropped there.
    fn kernel_drops(&self) -> u32;

    /// Whether the kernel still holds datagrams that were sent on its socket.
    fn is_kernel_sending(&self) -> bool;
}

impl<S: Socket> Socket for Arc<S> {
    #[inline(always)]
    fn publish(&self, readiness: u32, happened: u32) {
        S::publish(self, readiness, happened);
    }

    fn kernel_readiness(&self) -> u32 {
        S::kernel_readiness(self)
    }

    fn kernel_drops(&self) -> u32 {
        S::kernel_drops(self)
    }

    fn is_kernel_sending(&self) -> bool {
        S::is_kernel_sending(self)
    }
}
