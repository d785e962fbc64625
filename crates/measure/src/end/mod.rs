//! One end of a turn: a process that pings or pongs on one level. Its standard input is a socket to its [`Site`].
//!
//! [`Site`]: crate::Site

mod direct;
mod frames;
mod game;
mod sockets;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::control::{Answer, Lines, PATIENCE};
use crate::pace::Tally;
use crate::plan::{Level, MAX_SIZE, Payload, Turn};

/// After this long a datagram or frame counts as lost. A reply that came later still would be taken for the next.
const LOST_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Ping,
    Pong,
}

/// What an end is to do. The pinging end's port is zero.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub role: Role,
    pub turn: Turn,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Orders {
    pub fn new(role: Role, turn: Turn, local: SocketAddr, local_port: u16, peer: SocketAddr, peer_port: u16) -> Self {
        let at = |address: SocketAddr, port| SocketAddr::new(address.ip().to_canonical(), port);
        Self { role, turn, local: at(local, local_port), peer: at(peer, peer_port) }
    }
}

/// The pinging end's answer to a burst.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub tally: Tally,
    /// The exchanges that came before the measured ones.
    pub warm_up: u64,
}

/// One level's way to carry messages.
trait Channel {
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
struct Player {
    orders: Orders,
    site: Lines,
    is_ready: bool,
}

impl Player {
    /// Says that the peer may start, or that bursts may be asked for.
    fn ready(&mut self) -> io::Result<()> {
        self.is_ready = true;
        self.site.send(&Answer::Ok(()))
    }

    /// Binds by `bind`, waiting for the last turn's end to let go of the port.
    fn bind<T>(&self, mut bind: impl FnMut(SocketAddr) -> io::Result<T>) -> io::Result<T> {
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

    fn play(&mut self, channel: impl Channel) -> io::Result<()> {
        match self.orders.role {
            Role::Ping => game::ping(self, channel),
            Role::Pong => game::pong(self.orders.turn.payload, channel),
        }
    }
}

/// Tells a busy loop when [`LOST_AFTER`] has passed, without reading the clock in a wait of the usual length.
#[derive(Default)]
struct Vigil {
    spins: u32,
    since: Option<Instant>,
}

impl Vigil {
    #[inline]
    fn is_over(&mut self) -> bool {
        self.spins = self.spins.wrapping_add(1);
        self.spins.is_multiple_of(1 << 14) && self.since.get_or_insert_with(Instant::now).elapsed() > LOST_AFTER
    }
}

/// Takes its orders and plays until it is killed or its site hangs up.
pub fn main() -> ExitCode {
    let (mut player, cpu) = match enlist() {
        Ok(enlisted) => enlisted,
        Err(error) => {
            eprintln!("sidelane: `bench end` is for `sidelane bench` to run: {error}");
            return ExitCode::FAILURE;
        }
    };
    let pinned = sidelane::pin_thread(cpu).map_err(io::Error::other);
    let outcome = pinned.and_then(|()| match player.orders.turn.level {
        Level::Kernel | Level::KernelSpin | Level::Shim => sockets::on_std(&mut player),
        Level::Sockets => sockets::on_sidelane(&mut player),
        Level::Direct => direct::play(&mut player),
        Level::Frames => frames::play(&mut player),
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let is_hang_up =
        matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::ConnectionRefused);
    // The site listens to a ponging end only until that is ready.
    if player.orders.role == Role::Ping || !player.is_ready {
        let _ = player.site.send(&Answer::<()>::Err(error.to_string()));
    } else if !is_hang_up {
        eprintln!("sidelane: the answering end failed: {error}");
    }
    ExitCode::FAILURE
}

fn enlist() -> io::Result<(Player, usize)> {
    let mut site = Lines::new(io::stdin().as_fd().try_clone_to_owned()?);
    let (orders, cpu) = site.next(PATIENCE)?.ok_or(ErrorKind::UnexpectedEof)?;
    Ok((Player { orders, site, is_ready: false }, cpu))
}
