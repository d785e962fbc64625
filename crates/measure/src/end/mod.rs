//! One end of a turn: a process that pings or pongs on one level. Its standard input is a socket to its [`Site`].
//!
//! [`Site`]: crate::Site

mod direct;
mod frames;
mod game;
mod player;
mod sockets;

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::process::ExitCode;

use self::player::Player;
use crate::control::{Answer, Lines, PATIENCE};
use crate::orders::Role;
use crate::plan::Level;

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
