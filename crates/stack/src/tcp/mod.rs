//! A TCP connection: established, and the opening and closing of one that the kernel never sees.

mod buffer;
mod closing;
mod commit;
mod connection;
mod cubic;
mod info;
mod opening;
mod rack;
mod reassembly;
mod receiver;
mod recovery;
mod round_trip;
mod scoreboard;
mod sender;
mod sequence;
#[cfg(test)]
mod tests;
mod timers;
mod timestamps;
mod transmitter;

pub use self::closing::{Closing, TIME_WAIT, TimeWait};
pub use self::connection::Connection;
pub use self::info::{Info, Trouble};
pub use self::opening::{Handshake, Opening, refuse};
