//! Reads numbered datagrams more slowly than they come, and fails if one is out of order.
//!
//! A datagram that holds only its number asks how many have been read, and is answered with both.

use std::net::{Ipv6Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{io, thread};

use clap::Parser;

#[derive(Parser)]
struct Options {
    port: u16,
    /// The size of the socket's receive buffer
    buffer: i32,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, options.port))?;
    let (fd, size) = (socket.as_raw_fd(), &raw const options.buffer);
    // SAFETY: the option is an integer.
    assert_eq!(unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, size.cast(), 4) }, 0);
    println!("ready");
    let (mut buffer, mut last) = ([0; 4096], 0);
    for count in 1u32.. {
        let (length, peer) = socket.recv_from(&mut buffer)?;
        let number = u32::from_be_bytes(*buffer.first_chunk().unwrap());
        assert!(number > last, "datagram {number} came after {last}");
        assert!(buffer[4..length].iter().all(|&byte| byte == number as u8), "datagram {number} is damaged");
        last = number;
        if length == 4 {
            socket.send_to([number, count].map(u32::to_be_bytes).as_flattened(), peer)?;
        } else if count % 8 == 0 {
            thread::sleep(Duration::from_micros(100));
        }
    }
    Ok(())
}
