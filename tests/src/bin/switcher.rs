//! Echoes one connection while it promotes it and hands it back without pause, on the runtime itself.
//!
//! If the agent dies, it prints `lost` and echoes on. With `--relay` it does the same to a connection with another switcher
//! on its host, and passes its client's bytes through that.

use std::collections::VecDeque;
use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use clap::Parser;
use fastrand::Rng;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use sidelane_flow::{Mode, Profile, Protocol, Reason, Settings};
use sidelane_runtime::process::{Hooks, epoch, install, join};
use sidelane_runtime::{Destination, Direction, QueueLength, Socket, Status, Stop, calls, launch};

const NAP: Duration = Duration::from_micros(100);
/// In a pipe, should both ends take themselves for the first.
const LONGEST_STAY: Duration = Duration::from_millis(500);

#[derive(Parser)]
struct Options {
    port: u16,
    /// Report after this many hand-backs, and then only echo
    switches: usize,
    /// The port of the other switcher
    #[arg(long)]
    relay: Option<u16>,
}

struct Echo {
    stream: TcpStream,
    socket: Arc<Socket>,
    /// A relay's client, which the kernel carries.
    client: Option<TcpStream>,
    /// Read, and not yet written.
    queue: VecDeque<u8>,
    rng: Rng,
}

fn main() {
    let options = Options::parse();
    let mut settings = Settings::default();
    (settings.profile, settings.keeps_bulk) = (Profile::Latency, true);
    install(settings, Hooks::default());
    let agent = launch::connect_or_start(env::current_exe().ok().as_deref());
    assert_eq!(agent.and_then(join), Ok(None));

    let born = epoch();
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, options.port)).unwrap();
    let (accepted, _) = listener.accept().unwrap();
    accepted.set_nodelay(true).unwrap();
    let (stream, client) = match options.relay {
        Some(port) => (TcpStream::connect((accepted.local_addr().unwrap().ip(), port)).unwrap(), Some(accepted)),
        None => (accepted, None),
    };
    stream.set_nodelay(true).and(stream.set_nonblocking(true)).unwrap();
    let socket = Socket::new(stream.as_raw_fd(), Protocol::Tcp, true, born);
    socket.habits.set_non_blocking(true);
    let mut echo = Echo { stream, socket, client, queue: VecDeque::new(), rng: Rng::new() };

    let (mut switches, mut with_unread, mut with_unacknowledged) = (0, 0, 0);
    let mut has_asked = false;
    while switches < options.switches {
        echo.work();
        // The kernel keeps a connection while it recovers from a loss, and after one while anything is unread.
        let mut outcome = calls::promote(&echo.socket);
        if outcome == Err(Reason::Loss) {
            echo.read(1 << 16);
            outcome = calls::promote(&echo.socket);
        }
        if outcome == Err(Reason::AgentGone) {
            println!("lost");
            break;
        }
        if outcome == Err(Reason::PlainPeer) {
            has_asked = true;
            thread::sleep(NAP);
        }
        let had_asked = outcome.is_ok() && std::mem::take(&mut has_asked);
        let is_left = echo.client.is_some() && outcome == Err(Reason::Closing);
        assert!(is_left || !outcome.is_err_and(Reason::is_lasting), "refused for good: {outcome:?}");
        echo.work();
        let is_piped = echo.is_piped();
        // The end that asked first joins last, and only that one ends the pipe. So both have been in it.
        let joined = Instant::now();
        for turn in 0.. {
            if !echo.is_piped() || (had_asked && turn >= echo.rng.usize(..20)) || joined.elapsed() > LONGEST_STAY {
                break;
            }
            echo.work();
            thread::yield_now();
        }
        let was_promoted = is_piped || matches!(calls::status(&echo.socket), Status::Accelerated(_));
        // Whether the ACK is back by the end of the thaw is up to the scheduler, so this is counted in the lane.
        if echo.rng.bool() {
            echo.read(2000);
            echo.write(2000);
        }
        let in_flight = matches!(calls::queue_length(&echo.socket, QueueLength::Unacknowledged), Ok(1..));
        calls::hand_back(&echo.socket, Reason::UnusualCall);
        if was_promoted && calls::status(&echo.socket) != Status::InKernel(Reason::AgentGone) {
            // The other end may have ended a pipe.
            assert!(is_piped || calls::status(&echo.socket) == Status::InKernel(Reason::UnusualCall));
            switches += 1;
            with_unread += usize::from(echo.kernel_queue(libc::FIONREAD) > 0);
            with_unacknowledged += usize::from(in_flight);
            (switches == 1).then(|| println!("switching"));
        }
    }
    println!("switched {switches} {with_unread} {with_unacknowledged}");
    loop {
        echo.work();
        thread::sleep(NAP);
    }
}

impl Echo {
    /// A few reads and writes of random sizes, which as a rule leave something in every queue.
    fn work(&mut self) {
        for _ in 0..self.rng.usize(..8) {
            let longest = 1 << self.rng.u32(4..=13);
            let length = self.rng.usize(1..=longest);
            if self.queue.is_empty() || self.rng.bool() { self.read(length) } else { self.write(2 * length) }
        }
    }

    fn is_piped(&self) -> bool {
        calls::status(&self.socket) == Status::Accelerated(Mode::Pipe)
    }

    fn end(&self) -> ! {
        calls::closing(&self.socket, self.stream.as_raw_fd());
        process::exit(0)
    }

    fn read(&mut self, length: usize) {
        let mut buffer = vec![0; length];
        match self.client.as_ref().map(|client| recv(client, &mut buffer[..], RecvFlags::DONTWAIT)) {
            Some(Ok((0, _))) => self.end(),
            Some(Ok((length, _))) => self.queue.extend(&buffer[..length]),
            None | Some(Err(Errno::AGAIN)) => {}
            Some(Err(error)) => panic!("the client failed: {error}"),
        }
        let outcome = calls::receive(&self.socket, &mut [IoSliceMut::new(&mut buffer)], 0).map(|received| received.len);
        match (complete(outcome, Direction::Receive, || (&self.stream).read(&mut buffer)), &mut self.client) {
            (Some(0), _) => self.end(),
            (Some(length), Some(client)) => client.write_all(&buffer[..length]).unwrap(),
            (length, _) => self.queue.extend(&buffer[..length.unwrap_or(0)]),
        }
    }

    fn write(&mut self, most: usize) {
        let bytes = self.queue.as_slices().0;
        let bytes = &bytes[..most.min(bytes.len())];
        let outcome = calls::send(&self.socket, &[IoSlice::new(bytes)], &Destination::default(), 0);
        let length = complete(outcome, Direction::Send, || (&self.stream).write(bytes));
        self.queue.drain(..length.unwrap_or(0));
    }

    fn kernel_queue(&self, request: libc::Ioctl) -> i32 {
        let mut length = 0;
        // SAFETY: the request writes one integer.
        assert_eq!(unsafe { libc::ioctl(self.stream.as_raw_fd(), request, &raw mut length) }, 0);
        length
    }
}

/// Makes the system call if the runtime asks for it. `None` if it would block.
fn complete(
    outcome: Result<usize, Stop>,
    direction: Direction,
    call: impl FnOnce() -> std::io::Result<usize>,
) -> Option<usize> {
    match outcome {
        Ok(length) => Some(length),
        Err(Stop::Errno(Errno::AGAIN)) => None,
        // The visit is not finished, since that would promote behind our back.
        Err(Stop::Kernel(mut visit)) => match call() {
            Ok(length) => Some(length).inspect(|&length| visit.count(direction, length, None)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Err(error) => panic!("{direction:?} failed: {error}"),
        },
        Err(stop) => panic!("{direction:?} failed: {stop:?}"),
    }
}
