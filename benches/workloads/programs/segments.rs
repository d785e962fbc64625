//! A sender that packs datagrams with `UDP_SEGMENT`, flat out, and a receiver that counts them.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread;
use std::time::{Duration, Instant};

const SIZE: usize = 32;
const PER_CALL: usize = 32;
const BUFFER: i32 = 4 << 20;

fn set_option(socket: &UdpSocket, level: i32, name: i32, value: i32) -> io::Result<()> {
    // SAFETY: the pointer and the length are those of `value`.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Answers each empty datagram with the count of the others.
pub fn count(port: u16) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?;
    // The kernel doubles it.
    set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER / 2)?;
    let (mut buffer, mut count) = ([0; 2048], 0u64);
    loop {
        match socket.recv_from(&mut buffer)? {
            (0, peer) => _ = socket.send_to(&count.to_be_bytes(), peer)?,
            _ => count += 1,
        }
    }
}

/// Prints how many datagrams it sent, and how many the receiver counted.
pub fn send(receiver: SocketAddr, length: Duration) -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(receiver)?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let ask = || -> io::Result<u64> {
        let mut count = [0; 8];
        socket.send(&[]).and_then(|_| socket.recv(&mut count)).map(|_| u64::from_be_bytes(count))
    };
    // The receiver's flow is promoted meanwhile.
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(500) {
        ask()?;
    }
    set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, SIZE as i32)?;
    let (start, mut sent) = (Instant::now(), 0);
    while start.elapsed() < length {
        sent += socket.send(&[7; SIZE * PER_CALL])? / SIZE;
    }
    // A full buffer would drop the question.
    thread::sleep(Duration::from_millis(100));
    println!("[{sent}, {}]", ask()?);
    Ok(())
}
