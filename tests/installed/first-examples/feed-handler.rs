//! Reads a UDP feed and reports the gaps in its sequence.
//!
//! `feed-handler 0.0.0.0:9000`
//!
//! Each datagram starts with its sequence number, as 8 bytes in network order. An empty one ends the feed.

use std::io;
use std::process::ExitCode;

use sidelane::net::UdpSocket;

#[derive(Default)]
struct Sequence {
    last: Option<u64>,
    received: u64,
    missing: u64,
    stale: u64,
}

impl Sequence {
    fn note(&mut self, number: u64) {
        self.received += 1;
        match self.last {
            // A repeat, or one whose gap has been reported. A real handler has asked for it again by now.
            Some(last) if number <= last => return self.stale += 1,
            Some(last) if number - last > 1 => {
                self.missing += number - last - 1;
                println!("gap: {} to {}", last + 1, number - 1);
            }
            _ => {}
        }
        self.last = Some(number);
    }
}

fn handle(address: &str) -> io::Result<()> {
    let socket = UdpSocket::bind(address)?;
    // Room for the burst that arrives while the first datagram is having the flow promoted.
    socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, 4 << 20)?;
    println!("listening on {}", socket.local_addr()?);

    let (mut sequence, mut malformed, mut buffer) = (Sequence::default(), 0, [0; 1500]);
    while let len @ 1.. = socket.recv(&mut buffer)? {
        match buffer[..len].first_chunk() {
            Some(number) => sequence.note(u64::from_be_bytes(*number)),
            None => malformed += 1,
        }
    }
    let Sequence { received, missing, stale, .. } = sequence;
    println!("{received} received, {missing} missing, {stale} stale, {malformed} malformed");
    match socket.acceleration() {
        Ok(mode) => println!("accelerated, {mode:?} mode"),
        Err(why) => println!("{why}"),
    }
    Ok(())
}

fn main() -> ExitCode {
    let Some(address) = std::env::args().nth(1) else {
        eprintln!("usage: feed-handler ADDRESS:PORT");
        return ExitCode::from(2);
    };
    handle(&address).inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
