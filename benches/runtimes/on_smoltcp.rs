//! The row of stock smoltcp. It takes every frame, so it has a link of its own.

use std::io::{self, Read, Write};
use std::net::Ipv4Addr;

use sidelane::frames::{Filter, Port};
use sidelane_testbed::Host;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

use crate::game::{Player, SERVER, Seat, turn};

const LINK: &str = "smoltcp0";

pub fn wire(client: &Host, server: &Host) {
    client.ip(&format!("link add {LINK} index 21 type veth peer {LINK} index 22 netns {}", server.namespace_path()));
    for host in [client, server] {
        host.ip(&format!("link set {LINK} up"));
    }
}

pub fn player(seat: &Seat) -> io::Result<Player> {
    let (is_client, mut port) = (seat.is_client(), Port::open(LINK)?);
    port.capture(Filter::All)?;
    let mut interface = Interface::new(Config::new(EthernetAddress(port.address()).into()), &mut port, Instant::now());
    let own = Ipv4Addr::from_bits(SERVER.ip().to_bits() - u32::from(is_client));
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(own.into(), 24)]));
    let mut socket = Socket::new(SocketBuffer::new(vec![0; 1 << 16]), SocketBuffer::new(vec![0; 1 << 16]));
    socket.set_nagle_enabled(false);
    match is_client {
        true => socket.connect(interface.context(), SERVER, 50_000).map_err(io::Error::other)?,
        false => socket.listen(SERVER.port()).map_err(io::Error::other)?,
    }
    let mut sockets = SocketSet::new(Vec::new());
    let mut stream = Stream { handle: sockets.add(socket), sockets, interface, port };
    Ok(Box::new(move || turn!(is_client, stream,)))
}

struct Stream {
    port: Port,
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
}

impl Stream {
    fn spin_until(&mut self, is_ready: impl Fn(&Socket) -> bool) -> &mut Socket<'static> {
        while !is_ready(self.sockets.get(self.handle)) {
            self.interface.poll(Instant::now(), &mut self.port, &mut self.sockets);
        }
        self.sockets.get_mut(self.handle)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.spin_until(|socket| socket.can_recv()).recv_slice(buffer).map_err(io::Error::other)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.spin_until(|socket| socket.can_send()).send_slice(bytes).map_err(io::Error::other)?;
        self.flush().map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.interface.poll_egress(Instant::now(), &mut self.port, &mut self.sockets);
        Ok(())
    }
}
