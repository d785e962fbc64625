//! The level that polls a stack of its own, with connections made in user space.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use sidelane::direct::{Backlog, Event, Listener, Sockets, Stack, Stream, Udp};

use super::game;
use super::player::{Channel, Player, Timeout};
use crate::orders::Role;
use crate::plan::{MAX_SIZE, Payload, Protocol};
use crate::site;

pub(super) fn play(player: &mut Player) -> io::Result<()> {
    let orders = player.orders;
    let mut stack = Stack::open(&site::way(orders.local, orders.peer)?.0.name)?;
    let peer = match (orders.turn.protocol, orders.role) {
        (Protocol::Tcp, Role::Ping) => {
            stack.connect(orders.peer)?;
            Peer::Tcp(connected(&mut stack)?)
        }
        (Protocol::Tcp, Role::Pong) => {
            let listener = player.bind(|local| stack.listen(local, Backlog::default()))?;
            player.ready()?;
            Peer::Tcp(accepted(&mut stack, listener)?)
        }
        (Protocol::Udp, role) => {
            let socket = player.bind(|local| stack.bind(local))?;
            if role == Role::Pong {
                player.ready()?;
            }
            Peer::Udp(socket, orders.peer)
        }
    };
    game::play(player, Direct { stack, peer })
}

fn connected(stack: &mut Stack) -> io::Result<Stream> {
    let mut stream = None;
    loop {
        stack.poll(|_, event| {
            match event {
                Event::Connected(connected) => stream = Some(connected),
                Event::Failed { error, .. } => return Err(error),
                _ => {}
            }
            Ok(())
        })?;
        if let Some(stream) = stream {
            return Ok(stream);
        }
    }
}

/// It accepts between polls, so that the first message comes to a handler that answers it.
fn accepted(stack: &mut Stack, listener: Listener) -> io::Result<Stream> {
    loop {
        stack.poll(|_, _| Ok(()))?;
        if let Some(stream) = stack.accept(listener) {
            return Ok(stream);
        }
    }
}

#[derive(Clone, Copy)]
enum Peer {
    Tcp(Stream),
    Udp(Udp, SocketAddr),
}

impl Peer {
    #[inline]
    fn send(self, sockets: &mut Sockets, payload: &[u8]) -> io::Result<()> {
        match self {
            Self::Tcp(stream) if sockets.send(stream, payload)? == payload.len() => Ok(()),
            Self::Tcp(_) => Err(ErrorKind::WriteZero.into()),
            Self::Udp(socket, to) => sockets.send_to(socket, payload, to),
        }
    }
}

struct Direct {
    stack: Stack,
    peer: Peer,
}

impl Direct {
    /// Polls once, and gives `take` each message with its sender.
    #[inline]
    fn poll(&mut self, mut take: impl FnMut(&mut Sockets, Peer, &[u8]) -> io::Result<()>) -> io::Result<usize> {
        self.stack.poll(|sockets, event| match event {
            Event::Data { stream, bytes } => take(sockets, Peer::Tcp(stream), bytes),
            Event::Datagram { socket, from, bytes } => take(sockets, Peer::Udp(socket, from), bytes),
            Event::Finished(_) => Err(ErrorKind::UnexpectedEof.into()),
            Event::Failed { error, .. } => Err(error),
            _ => Ok(()),
        })
    }
}

impl Channel for Direct {
    #[inline]
    fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        self.peer.send(&mut self.stack, payload)
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(&[u8])) -> io::Result<bool> {
        let (mut timeout, loses) = (Timeout::default(), matches!(self.peer, Peer::Udp(..)));
        let mut take = |_: &mut Sockets, _, bytes: &[u8]| {
            look(bytes);
            Ok(())
        };
        while self.poll(&mut take)? == 0 {
            if loses && timeout.is_over() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline]
    fn answer(&mut self, payload: Payload, spare: &mut [u8; MAX_SIZE]) -> io::Result<()> {
        let reply = |sockets: &mut Sockets, peer: Peer, bytes: &[u8]| match payload {
            Payload::Read => peer.send(sockets, bytes),
            Payload::Unread => peer.send(sockets, &spare[..bytes.len().min(MAX_SIZE)]),
        };
        self.poll(reply).map(drop)
    }
}
