//! The levels that have the API of `std::net`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use super::game;
use super::player::{Channel, LOST_AFTER, Player, Timeout};
use crate::orders::Role;
use crate::plan::{Level, MAX_SIZE, Protocol};

/// The same program, on the sockets of one module.
macro_rules! on {
    ($net:path, $player:ident, $demand:expr) => {{
        use $net::{TcpListener, TcpStream, UdpSocket};
        let orders = $player.orders;
        let spins = orders.turn.level == Level::KernelSpin;
        match orders.turn.protocol {
            Protocol::Tcp => {
                let stream = match orders.role {
                    Role::Ping => TcpStream::connect(orders.peer)?,
                    Role::Pong => {
                        let listener = TcpListener::from($player.bind(listen)?);
                        $player.ready()?;
                        listener.accept()?.0
                    }
                };
                stream.set_nodelay(true)?;
                stream.set_nonblocking(spins)?;
                $demand(&stream)?;
                let receive = |buffer: &mut [u8]| match (&stream).read(buffer)? {
                    0 => Err(ErrorKind::UnexpectedEof.into()),
                    len => Ok(len),
                };
                let send = |payload: &[u8]| (&stream).write_all(payload);
                game::play($player, Socket { send, receive, spins, loses: false, buffer: [0; MAX_SIZE] })
            }
            Protocol::Udp => {
                let socket = $player.bind(UdpSocket::bind)?;
                match orders.role {
                    Role::Ping => {
                        socket.connect(orders.peer)?;
                        socket.set_read_timeout(Some(LOST_AFTER))?;
                    }
                    Role::Pong => {
                        $player.ready()?;
                        socket.connect(socket.peek_from(&mut [0])?.1)?;
                    }
                }
                socket.set_nonblocking(spins)?;
                let receive = |buffer: &mut [u8]| socket.recv(buffer);
                let send = |payload: &[u8]| socket.send(payload).map(drop);
                game::play($player, Socket { send, receive, spins, loses: true, buffer: [0; MAX_SIZE] })
            }
        }
    }};
}

/// Its connections end in a reset. One in TIME-WAIT would keep the direct level's turn from the port.
fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    rustix::net::sockopt::set_socket_linger(&listener, Some(Duration::ZERO))?;
    Ok(listener)
}

pub(super) fn on_std(player: &mut Player) -> io::Result<()> {
    on!(std::net, player, |_| io::Result::Ok(()))
}

pub(super) fn on_sidelane(player: &mut Player) -> io::Result<()> {
    sidelane::Config::new().start().map_err(io::Error::other)?;
    on!(sidelane::net, player, |stream: &sidelane::net::TcpStream| stream.accelerate().map_err(io::Error::other))
}

struct Socket<S, R> {
    send: S,
    receive: R,
    spins: bool,
    loses: bool,
    buffer: [u8; MAX_SIZE],
}

impl<S: FnMut(&[u8]) -> io::Result<()>, R: FnMut(&mut [u8]) -> io::Result<usize>> Channel for Socket<S, R> {
    #[inline]
    fn send(&mut self, payload: &[u8]) -> io::Result<()> {
        (self.send)(payload)
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(&[u8])) -> io::Result<bool> {
        let mut timeout = Timeout::default();
        loop {
            match (self.receive)(&mut self.buffer) {
                Ok(len) => {
                    look(&self.buffer[..len]);
                    return Ok(true);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                Err(_) if self.loses && (!self.spins || timeout.is_over()) => return Ok(false),
                Err(_) => {}
            }
        }
    }
}
