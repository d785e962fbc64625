//! The program that is measured. It reaches its sockets through the C library, and prints a figure on each line.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use mio::{Events, Interest, Poll, Token};
use sidelane_testbed::{Counters, eventually};

use crate::median;
use crate::peers::{DATAGRAMS, FIRST_PORT, FLOWS, TO_MANY_SOCKETS, TO_ONE_SOCKET};

pub const CROWD: usize = 10_000;
const REPEATS: usize = 21;
const PATIENCE: Duration = Duration::from_secs(20);
/// Between repeats, so that each finds the last one over.
const REST: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Case {
    /// The age of datagrams while 400 sockets are promoted
    Sockets,
    /// The same, for 400 peers of one socket
    Peers,
    /// `connect`, with the interface attached
    Connect,
    /// A new flow's first messages
    Messages,
    /// Opening 10,000 connections
    Crowd,
    /// `posix_spawn` beside 100 close-on-exec connections
    Spawn,
    /// `fork` beside 10,000 connections
    Fork,
}

pub struct Subject {
    pub peer: SocketAddr,
    pub interface: String,
    pub is_accelerated: bool,
}

impl Subject {
    pub fn run(&self, case: Case) -> io::Result<()> {
        match case {
            Case::Sockets => self.feed(FLOWS, TO_MANY_SOCKETS, "400 UDP sockets"),
            Case::Peers => self.feed(1, TO_ONE_SOCKET, "400 UDP peers"),
            Case::Connect => self.connect(),
            Case::Messages => self.first_messages(),
            Case::Crowd => self.crowd(),
            Case::Spawn => self.spawn(),
            Case::Fork => self.fork(),
        }
    }

    fn feed(&self, sockets: usize, request: &[u8], name: &str) -> io::Result<()> {
        let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(64));
        let open = |index| {
            let mut socket = mio::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, FIRST_PORT + index as u16).into())?;
            // Room for a whole feed, so that a stall shows as age and not as loss.
            rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, (8 << 20) / sockets + (64 << 10))?;
            poll.registry().register(&mut socket, Token(index), Interest::READABLE).map(|()| socket)
        };
        let sockets = (0..sockets).map(open).collect::<io::Result<Vec<_>>>()?;
        sockets[0].send_to(request, self.peer)?;
        let (mut ages, mut sent) = (Vec::with_capacity(FLOWS * DATAGRAMS), [0; 8]);
        while ages.len() < FLOWS * DATAGRAMS {
            poll.poll(&mut events, Some(PATIENCE))?;
            assert!(!events.is_empty(), "only {} datagrams came", ages.len());
            for event in &events {
                while sockets[event.token().0].recv_from(&mut sent).is_ok() {
                    ages.push((sidelane_runtime::now().0 - u64::from_ne_bytes(sent)) as f64 / 1000.0);
                }
            }
        }
        let bypassed = ages.len() as f64 - self.counter("UdpInDatagrams") as f64;
        ages.sort_by(f64::total_cmp);
        println!("{name} are promoted: the oldest datagram, µs\t{}", ages[ages.len() - 1]);
        println!("  the 99th percentile, µs\t{}", ages[ages.len() * 99 / 100]);
        println!("  bypassed, %\t{}", 100.0 * bypassed / ages.len() as f64);
        Ok(())
    }

    fn connect(&self) -> io::Result<()> {
        // This is when the program's code is searched for inline system calls.
        println!("a process's first socket, µs\t{}", timed(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).map(drop))?);
        let mut streams = Vec::new();
        let times = repeat(|| timed(|| TcpStream::connect(self.peer).map(|stream| streams.push(stream))))?;
        self.await_promotions(&streams);
        println!("  its first connect, µs\t{}", times[0]);
        println!("  its later ones, µs\t{}", median(times[1..].to_vec()));
        Ok(())
    }

    fn first_messages(&self) -> io::Result<()> {
        fn report(name: &str, flows: &[Vec<f64>]) {
            let slowest = |count| median(flows.iter().map(|times| slowest(&times[..count])).collect());
            println!("a new {name} flow: the slowest of its first four messages, µs\t{}", slowest(4));
            println!("  of its first 200, µs\t{}", slowest(200));
        }
        let (mut streams, mut sockets, mut message) = (Vec::new(), Vec::new(), [0; 32]);
        let flows = repeat(|| {
            let mut stream = TcpStream::connect(self.peer)?;
            let exchange = |_| timed(|| stream.write_all(&message).and_then(|()| stream.read_exact(&mut message)));
            (0..200).map(exchange).collect::<io::Result<_>>().inspect(|_| streams.push(stream))
        })?;
        self.await_promotions(&streams);
        report("TCP", &flows);
        let flows = repeat(|| {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.connect(self.peer)?;
            let exchange = |_| timed(|| socket.send(&message).and_then(|_| socket.recv(&mut message)).map(drop));
            (0..200).map(exchange).collect::<io::Result<_>>().inspect(|_| sockets.push(socket))
        })?;
        report("UDP", &flows);
        println!("  bypassed, %\t{}", 100.0 - 100.0 * self.counter("UdpInDatagrams") as f64 / (200 * REPEATS) as f64);
        Ok(())
    }

    fn crowd(&self) -> io::Result<()> {
        let start = Instant::now();
        let streams = self.open(CROWD)?;
        println!("opening 10,000 connections, ms\t{}", start.elapsed().as_millis());
        self.await_promotions(&streams);
        println!("  until all are ready, ms\t{}", start.elapsed().as_millis());
        Ok(())
    }

    fn spawn(&self) -> io::Result<()> {
        let streams = self.open(100)?;
        self.await_promotions(&streams);
        let before = self.counter(SWITCHES);
        let times = repeat(|| {
            let start = Instant::now();
            let mut child = Command::new("/bin/true").env_remove("LD_PRELOAD").spawn()?;
            let time = micros_since(start);
            // Long enough for whatever was handed back to return.
            thread::sleep(Duration::from_millis(100));
            child.wait().map(|_| time)
        })?;
        println!("posix_spawn beside 100 close-on-exec connections, µs\t{}", median(times));
        println!("  switches that it caused\t{}", self.counter(SWITCHES) - before);
        Ok(())
    }

    fn fork(&self) -> io::Result<()> {
        let streams = self.open(CROWD)?;
        self.await_promotions(&streams);
        let before = self.counter(SWITCHES);
        let times = repeat(|| {
            let start = Instant::now();
            // SAFETY: the child only exits.
            let child = unsafe { libc::fork() };
            let time = micros_since(start);
            match child {
                -1 => Err(io::Error::last_os_error()),
                // SAFETY: it ends the process, and runs none of the parent's handlers.
                0 => unsafe { libc::_exit(0) },
                _ => Ok(rustix::process::wait(rustix::process::WaitOptions::empty())
                    .map(|_| (time, micros_since(start)))?),
            }
        })?;
        let (calls, lives): (Vec<_>, Vec<_>) = times.into_iter().unzip();
        println!("the slowest fork beside 10,000 connections, µs\t{}", slowest(&calls));
        println!("  until a child that only exits has ended, µs\t{}", median(lives));
        println!("  switches that it caused\t{}", self.counter(SWITCHES) - before);
        Ok(())
    }

    fn open(&self, count: usize) -> io::Result<Vec<TcpStream>> {
        (0..count).map(|_| TcpStream::connect(self.peer)).collect()
    }

    /// A process's first lane opens at a call on one of its sockets, so this makes some.
    fn await_promotions(&self, streams: &[TcpStream]) {
        let count = streams.len();
        let is_done =
            || !self.is_accelerated || streams[0].take_error().is_ok() && self.counter(SWITCHES) >= count as u64;
        assert!(eventually(PATIENCE, is_done), "{} of {count} connections were promoted", self.counter(SWITCHES));
    }

    fn counter(&self, name: &str) -> u64 {
        Counters::read(&self.interface).expect("reading the kernel's counters").get(name)
    }
}

/// A freeze and a thaw each take the socket out of the established state, which the kernel counts.
const SWITCHES: &str = "TcpEstabResets";

fn repeat<T>(mut work: impl FnMut() -> io::Result<T>) -> io::Result<Vec<T>> {
    (0..REPEATS).map(|_| work().inspect(|_| thread::sleep(REST))).collect()
}

fn timed(work: impl FnOnce() -> io::Result<()>) -> io::Result<f64> {
    let start = Instant::now();
    work().map(|()| micros_since(start))
}

fn micros_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

fn slowest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}
