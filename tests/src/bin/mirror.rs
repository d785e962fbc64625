//! An echo server for TCP and UDP on one port, over IPv4 and IPv6, that outlives any fault of one flow.
//!
//! With `--epoll`, the datagram `doze` has it leave the next ones unread until it accepts a connection.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;
use std::{ptr, thread};

use clap::Parser;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use socket2::SockRef;

#[derive(Parser)]
struct Options {
    port: u16,
    /// Serve all from one thread through epoll, in place of a blocking thread for each socket
    #[arg(long)]
    epoll: bool,
    /// From this message of a socket on, wait in an epoll set that the C library has not seen
    #[arg(long)]
    inline_epoll_from: Option<usize>,
    /// Fork a short-lived child at this interval, in milliseconds
    #[arg(long)]
    fork_every: Option<u64>,
    /// Put a socket at each descriptor that the input names, and at its end count what was sent there
    #[arg(long)]
    trample: bool,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let address = (Ipv6Addr::UNSPECIFIED, options.port);
    let (udp, listener) = (UdpSocket::bind(address)?, TcpListener::bind(address)?);
    SockRef::from(&listener).listen(4096)?;
    if let Some(interval) = options.fork_every {
        thread::spawn(move || keep_forking(Duration::from_millis(interval)));
    }
    if options.trample {
        let pair = UnixDatagram::pair()?;
        thread::spawn(move || trample(pair).expect("trampling"));
    }
    if options.epoll { serve_by_epoll(&listener, &udp) } else { serve_by_threads(&listener, udp, &options) }
}

fn serve_by_threads(listener: &TcpListener, udp: UdpSocket, options: &Options) -> io::Result<()> {
    let mut waiter = InlineWaiter::new(options.inline_epoll_from);
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        loop {
            waiter.wait(&udp);
            echo_datagram(&udp, &mut buffer);
        }
    });
    println!("ready");
    loop {
        let mut waiter = InlineWaiter::new(options.inline_epoll_from);
        let stream = accept(listener)?;
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            waiter.wait(&stream);
            while echo_bytes(&stream, &mut buffer) {
                waiter.wait(&stream);
            }
        });
    }
}

fn serve_by_epoll(listener: &TcpListener, udp: &UdpSocket) -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    let set = check(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) })?;
    let control = |operation: i32, fd: RawFd, flags: i32| {
        let mut event = libc::epoll_event { events: (libc::EPOLLIN | flags) as u32, u64: fd as u64 };
        // SAFETY: the event outlives the call.
        check(unsafe { libc::epoll_ctl(set, operation, fd, &raw mut event) })
    };
    let add = |fd: RawFd| control(libc::EPOLL_CTL_ADD, fd, 0);
    udp.set_nonblocking(true)?;
    add(listener.as_raw_fd()).and(add(udp.as_raw_fd()))?;
    println!("ready");
    let (mut streams, mut buffer, mut is_dozing) = (HashMap::new(), vec![0; 1 << 16], false);
    loop {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 64];
        // SAFETY: there is room for as many events as are asked for.
        let count = match check(unsafe { libc::epoll_wait(set, events.as_mut_ptr(), events.len() as i32, -1) }) {
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            count => count?,
        };
        for fd in events[..count as usize].iter().map(|event| event.u64 as RawFd) {
            if fd == listener.as_raw_fd() {
                let stream = accept(listener)?;
                add(stream.as_raw_fd())?;
                streams.insert(stream.as_raw_fd(), stream);
                if std::mem::take(&mut is_dozing) {
                    control(libc::EPOLL_CTL_MOD, udp.as_raw_fd(), 0)?;
                }
            } else if fd == udp.as_raw_fd() {
                if !is_dozing && echo_datagram(udp, &mut buffer) == Some(b"doze") {
                    control(libc::EPOLL_CTL_MOD, fd, libc::EPOLLET)?;
                    is_dozing = true;
                }
            } else if !echo_bytes(&streams[&fd], &mut buffer) {
                // A forked child may hold the socket, so closing it would not take it out of the set.
                // SAFETY: a deletion reads no event.
                check(unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_DEL, fd, ptr::null_mut()) })?;
                streams.remove(&fd);
            }
        }
    }
}

fn accept(listener: &TcpListener) -> io::Result<TcpStream> {
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true).map(|()| stream)
}

/// Returns whether the connection goes on.
fn echo_bytes(mut stream: &TcpStream, buffer: &mut [u8]) -> bool {
    match stream.read(buffer).and_then(|length| stream.write_all(&buffer[..length]).map(|()| length)) {
        Ok(0) => println!("ended: closed"),
        Err(error) => println!("ended: {:?}", error.kind()),
        Ok(_) => return true,
    }
    false
}

/// Returns what was echoed. An error, such as a firewall's refusal, concerns one datagram.
fn echo_datagram<'a>(socket: &UdpSocket, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let length = socket.recv_from(buffer).and_then(|(length, peer)| socket.send_to(&buffer[..length], peer)).ok()?;
    Some(&buffer[..length])
}

/// Waits for one socket by inline system calls, as programs on rustix do.
struct InlineWaiter {
    from: Option<usize>,
    waits: usize,
    set: Option<OwnedFd>,
}

impl InlineWaiter {
    /// One that waits from the first message on has its set before there is a flow.
    fn new(from: Option<usize>) -> Self {
        Self { from, waits: 0, set: (from == Some(0)).then(Self::new_set) }
    }

    fn new_set() -> OwnedFd {
        epoll::create(CreateFlags::CLOEXEC).expect("making an epoll set")
    }

    fn wait(&mut self, socket: impl AsFd) {
        if self.from == Some(self.waits) {
            let set = self.set.get_or_insert_with(Self::new_set);
            epoll::add(set, socket, EventData::new_u64(0), EventFlags::IN).expect("registering");
        }
        self.waits += 1;
        if let Some(set) = &self.set {
            epoll::wait(set, &mut [MaybeUninit::uninit()], None).expect("waiting");
        }
    }
}

fn keep_forking(interval: Duration) {
    loop {
        thread::sleep(interval);
        let life = fastrand::u32(..20_000);
        // SAFETY: the child only sleeps and exits, and the status may be null.
        unsafe {
            let child = check(libc::fork()).expect("forking");
            if child == 0 {
                libc::usleep(life);
                libc::_exit(0);
            }
            libc::waitpid(child, ptr::null_mut(), 0);
        }
    }
}

fn trample((planted, other_end): (UnixDatagram, UnixDatagram)) -> io::Result<()> {
    for line in io::stdin().lines() {
        let number = line?.parse().map_err(io::Error::other)?;
        println!("trampling");
        // SAFETY: the number is none of this program's.
        check(unsafe { libc::dup2(planted.as_raw_fd(), number) })?;
    }
    other_end.set_nonblocking(true)?;
    println!("strays: {}", std::iter::from_fn(|| other_end.recv(&mut [0]).ok()).count());
    Ok(())
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
