//! Both ends on stock smoltcp, which spins on a port that takes every frame.

use std::io;
use std::net::SocketAddr;

use sidelane::frames::{Filter, Port};
use smoltcp::iface::{Config, Interface, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

use crate::game::{LISTENING, Message, Pinger, Seat};

pub fn play(seat: Seat) -> io::Result<()> {
    let SocketAddr::V4(server) = seat.server else { unreachable!("the rows use IPv4") };
    let mut port = Port::open(&seat.interface)?;
    port.capture(Filter::All)?;
    let mut interface = Interface::new(Config::new(EthernetAddress(port.address()).into()), &mut port, Instant::now());
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(seat.own.into(), 24)]));
    let mut socket = Socket::new(SocketBuffer::new(vec![0; 1 << 16]), SocketBuffer::new(vec![0; 1 << 16]));
    socket.set_nagle_enabled(false);
    if seat.is_client {
        socket.connect(interface.context(), server, 50_000).map_err(io::Error::other)?;
    } else {
        socket.listen(server.port()).map_err(io::Error::other)?;
        println!("{LISTENING}");
    }
    let mut sockets = SocketSet::new(Vec::new());
    let (handle, mut pinger, mut message) = (sockets.add(socket), Pinger::new(), Message::default());
    let mut is_due = seat.is_client;
    loop {
        interface.poll(Instant::now(), &mut port, &mut sockets);
        let socket: &mut Socket = sockets.get_mut(handle);
        if socket.recv_queue() >= message.len() {
            socket.recv_slice(&mut message).map_err(io::Error::other)?;
            seat.is_client.then(|| pinger.pong(&message));
            is_due = true;
        }
        if is_due && socket.can_send() {
            let Some(message) = (if seat.is_client { pinger.ping() } else { Some(message) }) else { return Ok(()) };
            socket.send_slice(&message).map_err(io::Error::other)?;
            interface.poll_egress(Instant::now(), &mut port, &mut sockets);
            is_due = false;
        }
    }
}
