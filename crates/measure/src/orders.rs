//! What an end is told, and what it answers.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::pace::Tally;
use crate::plan::Turn;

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
