//! The programs that are measured. They reach their sockets through the C library, and print their figures on one line.

use std::io::{self, BufRead};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use mio::{Events, Interest, Poll, Token};
use rustix::net::sockopt::set_socket_recv_buffer_size_force;
use rustix::thread::{CpuSet, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, Socket, Type};

/// Of each line.
const GROUPS: u8 = 200;
const PORT: u16 = 7000;
/// 8,000 datagrams a second.
const INTERVAL: u64 = 125_000;
const SIZE: usize = 64;
/// What a datagram's ninth byte says, beside the number of the phase that it counts for.
pub const WARM_UP: u8 = 100;
pub const START_A_PROCESS: u8 = 101;
pub const START_ONE_ASIDE: u8 = 102;
pub const END: u8 = 103;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Sends to one group. Each line of input is a phase and a count, and is answered with the median time of a send
    Publisher,
    /// The same, to every group of both lines in turn. It sleeps between datagrams
    WidePublisher,
    /// Spins on one group
    Subscriber,
    /// The same, but gives up its core whenever it finds nothing
    Yielder,
    /// Waits for every group of both lines in one epoll set
    Handler,
}

fn now() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).expect("a time since boot").as_nanos() as u64
}

fn quantile(values: &mut [u64], share: f64) -> u64 {
    values.sort_unstable();
    values.get(((values.len() as f64 - 1.0) * share) as usize).copied().unwrap_or(0)
}

/// Each group, with the line that it is on.
fn groups() -> impl Iterator<Item = (u8, SocketAddr)> + Clone {
    (1..=GROUPS).flat_map(|number| [0, 1].map(|line| (line, ([239, 18, line, number], PORT).into())))
}

fn subscribe((line, group): (u8, SocketAddr)) -> io::Result<UdpSocket> {
    let (socket, SocketAddr::V4(group)) = (Socket::new(Domain::IPV4, Type::DGRAM, None)?, group) else {
        unreachable!()
    };
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    // The usual buffer overflows when a virtual core is stopped for 30 ms.
    set_socket_recv_buffer_size_force(&socket, 4 << 20)?;
    // As a C program has it, so a new process inherits it.
    socket.set_cloexec(false)?;
    socket.bind(&group.into())?;
    socket.join_multicast_v4(group.ip(), &Ipv4Addr::new(198, 18, line, 2))?;
    Ok(socket.into())
}

fn age(datagram: &[u8; SIZE], at: u64) -> u64 {
    at - u64::from_ne_bytes(*datagram.first_chunk().expect("it begins with a time"))
}

impl Role {
    pub fn play(self, other_cpu: usize) -> io::Result<()> {
        match self {
            Self::Publisher => publish(1, |_| {}),
            Self::WidePublisher => publish(2 * usize::from(GROUPS), |nanos| thread::sleep(Duration::from_nanos(nanos))),
            Self::Subscriber => spin(|| {}),
            Self::Yielder => spin(thread::yield_now),
            Self::Handler => handle(other_cpu),
        }
    }
}

fn publish(width: usize, pause: fn(u64)) -> io::Result<()> {
    let lines = [UdpSocket::bind("198.18.0.1:0")?, UdpSocket::bind("198.18.1.1:0")?];
    let mut groups = groups().take(width).cycle();
    for (serial, order) in io::stdin().lock().lines().enumerate() {
        let order: Vec<usize> = order?.split(' ').map(|word| word.parse().expect("a number")).collect();
        let (mut datagram, mut times, mut due) = ([order[0] as u8; SIZE], Vec::with_capacity(order[1]), now());
        for (line, group) in groups.by_ref().take(order[1]) {
            due = now().max(due + INTERVAL);
            pause(due.saturating_sub(now()));
            while now() < due {}
            let start = now();
            datagram[..8].copy_from_slice(&start.to_ne_bytes());
            lines[usize::from(line)].send_to(&datagram, group)?;
            times.push(now() - start);
        }
        println!("{} after {serial}", quantile(&mut times, 0.5));
    }
    Ok(())
}

/// Prints the count of datagrams, the median and the 99th percentile of their ages, and the median time of a receive.
fn spin(pause: fn()) -> io::Result<()> {
    let (socket, mut datagram) = (subscribe(groups().next().expect("a group"))?, [0; SIZE]);
    let (mut ages, mut times) = (Vec::with_capacity(1 << 20), Vec::with_capacity(1 << 20));
    println!("ready");
    while datagram[8] != END {
        let start = now();
        if socket.recv(&mut datagram).is_err() {
            pause();
        } else if let (end, ..WARM_UP) = (now(), datagram[8]) {
            ages.push(age(&datagram, end));
            times.push(end - start);
        }
    }
    let (median, tail) = (quantile(&mut ages, 0.5), quantile(&mut ages, 0.99));
    println!("{} {median} {tail} {}", ages.len(), quantile(&mut times, 0.5));
    Ok(())
}

fn start_a_process() {
    // SAFETY: it is a C string.
    unsafe { libc::system(c"true".as_ptr()) };
}

/// Prints how long it took to join, and then for each phase the count of datagrams, their median, 99th percentile and
/// greatest age. Those that were sent before it had joined all groups do not count.
fn handle(other_cpu: usize) -> io::Result<()> {
    let (orders, ordered) = mpsc::channel();
    thread::spawn(move || {
        let mut cpus = CpuSet::new();
        cpus.set(other_cpu);
        sched_setaffinity(None, &cpus).map(|()| ordered.into_iter().for_each(|()| start_a_process()))
    });
    let (mut poll, mut events, start) = (Poll::new()?, Events::with_capacity(64), now());
    let open = |(index, group)| {
        let mut socket = mio::net::UdpSocket::from_std(subscribe(group)?);
        poll.registry().register(&mut socket, Token(index), Interest::READABLE).map(|()| socket)
    };
    let sockets = groups().enumerate().map(open).collect::<io::Result<Vec<_>>>()?;
    let (mut phases, mut datagram, ready) = ([0; 6].map(|_| Vec::with_capacity(1 << 20)), [0; SIZE], now());
    println!("ready");
    while datagram[8] != END {
        // The end of the other thread's child may interrupt it.
        poll.poll(&mut events, None)
            .or_else(|error| (error.kind() == io::ErrorKind::Interrupted).then_some(()).ok_or(error))?;
        for event in &events {
            while datagram[8] != END && sockets[event.token().0].recv(&mut datagram).is_ok() {
                let (now, phase) = (now(), datagram[8]);
                if phase == START_A_PROCESS {
                    start_a_process();
                } else if phase == START_ONE_ASIDE {
                    orders.send(()).expect("the other thread waits");
                } else if let Some(ages) = phases.get_mut(usize::from(phase)) {
                    ages.extend(Some(age(&datagram, now)).filter(|age| now - age > ready));
                }
            }
        }
    }
    print!("{}", ready - start);
    for ages in &mut phases {
        print!(" {} {} {} {}", ages.len(), quantile(ages, 0.5), quantile(ages, 0.99), quantile(ages, 1.0));
    }
    println!();
    Ok(())
}
