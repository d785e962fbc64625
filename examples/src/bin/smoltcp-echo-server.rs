//! A TCP echo server on stock smoltcp, with a `frames::Port` as its device.
//!
//! `smoltcp-echo-server eth1 192.0.2.9/24 7000`
//!
//! smoltcp is a host of its own, with that address. It takes every frame, so the kernel is cut off from the interface
//! until the program ends.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use sidelane::frames::{Filter, Port};
use smoltcp::iface::{Config, Interface, PollResult, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

const CONNECTIONS: usize = 16;
const BUFFER: usize = 64 << 10;
/// How long it spins after a frame before it sleeps.
const SPIN: Duration = Duration::from_millis(10);

fn echo(socket: &mut Socket<'_>, port: u16, spare: &mut [u8]) -> io::Result<()> {
    if !socket.is_open() {
        socket.listen(port).map_err(io::Error::other)?;
    }
    if socket.can_recv() && socket.can_send() {
        let room = socket.send_capacity() - socket.send_queue();
        let len = socket.recv_slice(&mut spare[..room]).map_err(io::Error::other)?;
        socket.send_slice(&spare[..len]).map_err(io::Error::other)?;
    }
    if socket.may_send() && !socket.may_recv() {
        socket.close();
    }
    Ok(())
}

fn serve(name: &str, address: IpCidr, port: u16) -> io::Result<()> {
    let mut device = Port::open(name)?;
    device.capture(Filter::All)?;
    let mut config = Config::new(EthernetAddress(device.address()).into());
    config.random_seed = Instant::now().total_micros().cast_unsigned();
    let mut interface = Interface::new(config, &mut device, Instant::now());
    interface.update_ip_addrs(|addresses| addresses.extend([address]));
    let (mut sockets, mut spare) = (SocketSet::new(Vec::new()), vec![0; BUFFER]);
    let handles = [(); CONNECTIONS].map(|()| {
        let mut socket = Socket::new(SocketBuffer::new(vec![0; BUFFER]), SocketBuffer::new(vec![0; BUFFER]));
        socket.set_nagle_enabled(false);
        sockets.add(socket)
    });
    println!("listening on {}:{port}", address.address());
    let mut last_heard = std::time::Instant::now();
    loop {
        for handle in handles {
            echo(sockets.get_mut(handle), port, &mut spare)?;
        }
        if interface.poll(Instant::now(), &mut device, &mut sockets) == PollResult::SocketStateChanged {
            last_heard = std::time::Instant::now();
        } else if last_heard.elapsed() > SPIN {
            device.wait(interface.poll_delay(Instant::now(), &sockets).map_or(Duration::from_secs(1), Into::into))?;
        }
    }
}

fn main() -> ExitCode {
    if let [name, address, port] = &Vec::from_iter(std::env::args().skip(1))[..]
        && let (Ok(address), Ok(port)) = (address.parse(), port.parse())
    {
        let outcome = serve(name, address, port);
        return outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    eprintln!("usage: smoltcp-echo-server INTERFACE ADDRESS/PREFIX PORT");
    ExitCode::from(2)
}
