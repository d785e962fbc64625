//! TCP, UDP and framing over IPv4 and IPv6: frames and time in, frames out.
//!
//! It knows nothing of Linux, clocks or threads. `docs/contributing/stack.md` describes what its TCP does.

mod checksum;
mod expected;
mod framing;
mod offloads;
mod packet;
mod segment;
mod tcp;
mod udp;

pub use checksum::Sum;
pub use expected::Expected;
pub use framing::framed;
pub use offloads::{Splitter, finish_checksum};
pub use packet::{Body, Checksums, Malformed, Packet, alleged_flow, parse};
pub use segment::Segment;
pub use tcp::{Closing, Connection, Handshake, Info, Opening, TIME_WAIT, TimeWait, Trouble, refuse};
pub use udp::{Datagrams, udp_packet};

/// The longest frame that is sent. Longer ones are received.
pub const MAX_FRAME: usize = 2048;

/// Where frames go.
pub trait Wire {
    /// Queues one Ethernet frame of `len` bytes, at most [`MAX_FRAME`], all of which `fill` writes.
    ///
    /// Returns false, without calling `fill`, if there is no room.
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool;

    /// Whether it discards frames, so that a send only warms the caches. A connection forgets such a send.
    #[inline(always)]
    fn is_rehearsal(&self) -> bool {
        false
    }
}
