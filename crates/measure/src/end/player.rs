//! What the ends of every level share.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use crate::control::{Answer, Lines, PATIENCE};
use crate::orders::Orders;
use crate::plan::{MAX_SIZE, Payload};

/// After this long a datagram or frame counts as lost. A reply that came later still would be taken for the next.
pub(super) const LOST_AFTER: Duration = Duration::from_secs(1);

/// One level's way to carry messages.
pub(super) trait Channel {
    fn send(&mut self, payload: &[u8]) -> io::Result<()>;

    /// Waits for something to happen, and shows `look` each message, or part of one on a stream. A channel that can
    /// lose messages gives false after [`LOST_AFTER`].
    fn receive(&mut self, look: impl FnMut(&[u8])) -> io::Result<bool>;

    /// Answers what has come, if anything, with as many bytes. It may use `spare` for them.
    #[inline]
    fn answer(&mut self, payload: Payload, spare: &mut [u8; MAX_SIZE]) -> io::Result<()> {
        let mut len = None;
        self.receive(|bytes| {
            let len = *len.insert(bytes.len().min(MAX_SIZE));
            if payload == Payload::Read {
                spare[..len].copy_from_slice(&bytes[..len]);
            }
        })?;
        len.map_or(Ok(()), |len| self.send(&spare[..len]))
    }
}

/// An end that has its orders.
pub(super) struct Player {
    pub(super) orders: Orders,
    pub(super) site: Lines,
    pub(super) is_ready: bool,
}

impl Player {
    /// Says that the peer may start, or that bursts may be asked for.
    pub(super) fn ready(&mut self) -> io::Result<()> {
        self.is_ready = true;
        self.site.send(&Answer::Ok(()))
    }

    /// Binds by `bind`, waiting for the last turn's end to let go of the port.
    pub(super) fn bind<T>(&self, mut bind: impl FnMut(SocketAddr) -> io::Result<T>) -> io::Result<T> {
        let started = Instant::now();
        loop {
            match bind(self.orders.local) {
                Err(error) if error.kind() == ErrorKind::AddrInUse && started.elapsed() < PATIENCE / 4 => {
                    thread::sleep(Duration::from_millis(10));
                }
                Err(error) => return Err(io::Error::other(format!("binding {}: {error}", self.orders.local))),
                bound => return bound,
            }
        }
    }
}

/// Tells a busy loop when [`LOST_AFTER`] has passed, without reading the clock in a wait of the usual length.
#[derive(Default)]
pub(super) struct Timeout {
    spins: u32,
    since: Option<Instant>,
}

impl Timeout {
    #[inline]
    pub(super) fn is_over(&mut self) -> bool {
        self.spins = self.spins.wrapping_add(1);
        self.spins.is_multiple_of(1 << 14) && self.since.get_or_insert_with(Instant::now).elapsed() > LOST_AFTER
    }
}
