//! The other end of every case, on the kernel.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use mio::net::TcpListener;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use sidelane_testbed::Host;

/// The flows of a feed.
pub const FLOWS: usize = 400;
/// The datagrams of each.
pub const DATAGRAMS: usize = 20;
/// Asks for a feed to the sender's one socket, from many.
pub const TO_ONE_SOCKET: &[u8] = b"one";
/// Asks for a feed to many sockets, whose ports begin at [`FIRST_PORT`].
pub const TO_MANY_SOCKETS: &[u8] = b"many";
pub const FIRST_PORT: u16 = 10_000;

const GAP: Duration = Duration::from_micros(20);
const LISTENER: Token = Token(usize::MAX);
const DATAGRAM: Token = Token(usize::MAX - 1);

/// Echoes TCP and UDP on `port`, and sends the feeds that are asked for, for the length of `work`.
pub fn serve<T>(host: &Host, port: u16, work: impl FnOnce() -> T) -> T {
    /// Ends the peer even if `work` panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| host.run(|| answer(host.address(port), &is_over)).expect("serving"));
        host.await_port(port);
        work()
    })
}

fn answer(address: SocketAddr, is_over: &AtomicBool) -> io::Result<()> {
    let (udp, mut listener) = (UdpSocket::bind(address)?, TcpListener::bind(address)?);
    rustix::net::listen(&listener, i32::MAX)?;
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    udp.set_nonblocking(true)?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    poll.registry().register(&mut SourceFd(&udp.as_raw_fd()), DATAGRAM, Interest::READABLE)?;
    let (mut streams, mut buffer) = (Vec::new(), [0; 64]);
    while !is_over.load(Relaxed) {
        poll.poll(&mut events, Some(Duration::from_millis(50)))?;
        for event in &events {
            match event.token() {
                LISTENER => {
                    while let Ok((mut stream, _)) = listener.accept() {
                        poll.registry().register(&mut stream, Token(streams.len()), Interest::READABLE)?;
                        streams.push(stream);
                    }
                }
                DATAGRAM => {
                    while let Ok((len, from)) = udp.recv_from(&mut buffer) {
                        match &buffer[..len] {
                            TO_ONE_SOCKET => feed(|_| from)?,
                            TO_MANY_SOCKETS => feed(|flow| (from.ip(), FIRST_PORT + flow as u16).into())?,
                            message => _ = udp.send_to(message, from)?,
                        }
                    }
                }
                Token(index) => {
                    if let Ok(len @ 1..) = streams[index].read(&mut buffer) {
                        streams[index].write_all(&buffer[..len])?;
                    }
                }
            }
        }
    }
    Ok(())
}

/// Sends on each flow in turn. A datagram holds the time at which it left.
fn feed(to: impl Fn(usize) -> SocketAddr) -> io::Result<()> {
    let sockets = (0..FLOWS).map(|_| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))).collect::<io::Result<Vec<_>>>()?;
    for (flow, socket) in sockets.iter().enumerate().cycle().take(FLOWS * DATAGRAMS) {
        socket.send_to(&sidelane_runtime::now().0.to_ne_bytes(), to(flow))?;
        thread::sleep(GAP);
    }
    Ok(())
}
