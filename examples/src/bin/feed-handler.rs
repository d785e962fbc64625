//! Reads a UDP feed from one line, or from an A and a B line, and reports the gaps that no line has filled.
//!
//! `feed-handler 0.0.0.0:9000 239.1.1.1@192.0.2.1 239.2.1.1@198.51.100.1`
//!
//! A line is a group, and the address of the interface that it comes by. Without any, the feed is sent to this host.
//! Each datagram starts with its sequence number, as 8 bytes in network order. An empty one ends the feed.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::process::ExitCode;

use sidelane::net::UdpSocket;

/// With so many messages held up by a gap, a line that has not yet passed it is taken to be down.
const WINDOW: usize = 64;

/// Takes each message from the line that has it first, and lets them go in order.
#[derive(Default)]
struct Arbiter {
    lines: usize,
    /// The highest number from each line's sender.
    highest: HashMap<IpAddr, u64>,
    next: Option<u64>,
    held: BTreeSet<u64>,
    received: u64,
    missing: u64,
    stale: u64,
}

impl Arbiter {
    fn note(&mut self, sender: IpAddr, number: u64) {
        self.received += 1;
        self.highest.entry(sender).and_modify(|highest| *highest = number.max(*highest)).or_insert(number);
        // The other line's copy, or one whose gap has been reported. A real handler has asked for that again by now.
        self.stale += u64::from(number < *self.next.get_or_insert(number) || !self.held.insert(number));
        self.release(WINDOW);
    }

    fn release(&mut self, window: usize) {
        while let Some((&first, next)) = self.held.first().zip(self.next) {
            if first > next {
                let past_it = self.highest.values().filter(|highest| **highest >= first).count();
                if past_it < self.lines && self.held.len() <= window {
                    return;
                }
                self.missing += first - next;
                println!("gap: {next} to {}", first - 1);
            }
            // Here a real handler updates its book.
            self.next = self.held.pop_first().map(|first| first.saturating_add(1));
        }
    }
}

fn handle(address: &str, lines: &[(Ipv4Addr, Ipv4Addr)]) -> io::Result<()> {
    let socket = UdpSocket::bind(address)?;
    // Room for a burst that arrives while this thread is busy.
    socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, 4 << 20)?;
    lines.iter().try_for_each(|(group, interface)| socket.join_multicast_v4(group, interface))?;
    println!("listening on {}", socket.local_addr()?);

    let (mut arbiter, mut malformed, mut buffer) = (Arbiter { lines: lines.len(), ..Arbiter::default() }, 0, [0; 1500]);
    while let (len @ 1.., sender) = socket.recv_from(&mut buffer)? {
        match buffer[..len].first_chunk() {
            Some(number) => arbiter.note(sender.ip(), u64::from_be_bytes(*number)),
            None => malformed += 1,
        }
    }
    arbiter.release(0);
    let Arbiter { received, missing, stale, .. } = arbiter;
    println!("{received} received, {missing} missing, {stale} stale, {malformed} malformed");
    match socket.acceleration() {
        Ok(mode) => println!("accelerated, {mode:?} mode"),
        Err(why) => println!("{why}"),
    }
    Ok(())
}

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let line = |word: String| word.split_once('@').and_then(|(group, at)| group.parse().ok().zip(at.parse().ok()));
    let Some((address, lines)) = arguments.next().zip(arguments.map(line).collect::<Option<Vec<_>>>()) else {
        eprintln!("usage: feed-handler ADDRESS:PORT [GROUP@INTERFACE_ADDRESS]...");
        return ExitCode::from(2);
    };
    let outcome = handle(&address, &lines);
    outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
