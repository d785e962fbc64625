//! The answering host: one control connection for each turn.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use crate::control::{Answer, Count, Lines, Opening, PATIENCE, VERSION};
use crate::orders::{Orders, Role};
use crate::site::{self, End};
use crate::{Error, Site, Step};

/// The longest burst that a plan allows. It bounds how long a silent client keeps an end spinning.
const LONGEST_BURST: Duration = Duration::from_secs(600);

/// Serves turns, one at a time, until it cannot accept. `log` is told of each.
///
/// The messages go to the port after the listener's.
pub fn serve(listener: &TcpListener, site: &Site, log: impl Fn(String)) -> Result<Infallible, Error> {
    loop {
        let (stream, client) = listener.accept().step("accept a connection")?;
        if let Err(error) = one_turn(stream, site, &log) {
            log(format!("{}: {error}", client.ip()));
        }
    }
}

pub(crate) fn one_turn(stream: TcpStream, site: &Site, log: impl Fn(String)) -> Result<(), Error> {
    const HEAR: &str = "hear the client";
    let (local, peer) = (stream.local_addr().step(HEAR)?, stream.peer_addr().step(HEAR)?);
    let mut lines = Lines::try_from(stream).step(HEAR)?;
    let Some(opening) = lines.next::<Opening>(PATIENCE).step(HEAR)? else { return Ok(()) };
    log(format!("{}: {} {}", peer.ip(), opening.turn.protocol, opening.turn.level));

    let started = start(&opening, local, peer, site);
    lines.send(&answer(started.as_ref().map(|(_, port)| port))).step("answer the client")?;
    let _end = started?;
    while let Some(Count) = lines.next(2 * PATIENCE + opening.burst.min(LONGEST_BURST)).step(HEAR)? {
        lines.send(&answer(site::kernel_packets())).step("answer the client")?;
    }
    Ok(())
}

fn start(opening: &Opening, local: SocketAddr, peer: SocketAddr, site: &Site) -> Result<(End, u16), Error> {
    if opening.version != VERSION {
        return Err(Error::Said(format!("the server runs sidelane {VERSION}; use the same release on both hosts")));
    }
    let port =
        local.port().checked_add(1).ok_or_else(|| Error::Said("the server's port must be below 65535".into()))?;
    let orders = Orders::new(Role::Pong, opening.turn, local, port, peer, 0);
    Ok((site.start(&orders)?, port))
}

fn answer<T>(outcome: Result<T, impl ToString>) -> Answer<T> {
    outcome.map_err(|error| error.to_string())
}
