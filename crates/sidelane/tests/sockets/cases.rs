// The body that runs on both `std::net` and `sidelane::net`. What it prints must be the same.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use crate::peer::{CALL_BACK, CLOSED, ECHO, ECHO_V6, RESET, SENT_TO_SINK, SINK, chat, pattern, rounds};

const MOMENT: Duration = Duration::from_millis(100);

pub const CASES: &[crate::Case] = cases! {
    vectored_calls_and_peeking
    options_are_read_back
    timeouts_and_non_blocking_reads
    failures_to_connect_and_bind
    accepted_connections
    ipv6_connections
    clones_carry_bulk_in_two_threads
    shutdown_ends_a_blocked_read
    a_reset_is_reported
    exit_delivers_what_is_queued
    a_forked_child_shares_the_connection
    a_command_leaves_the_connection_alone
    a_descriptor_works_in_other_hands
    datagrams_keep_their_bounds
    datagram_options_and_errors
};

fn chatted(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    chat(&stream);
    in_lane!(stream).unwrap();
    stream
}

fn ping(mut stream: &TcpStream) -> std::io::Result<[u8; 4]> {
    let mut answer = [0; 4];
    stream.write_all(b"ping")?;
    stream.read_exact(&mut answer).map(|()| answer)
}

fn vectored_calls_and_peeking() {
    let mut stream = chatted(ECHO);
    let (mut head, mut tail) = ([0; 3], [0; 8]);
    show!(stream.write_vectored(&[IoSlice::new(b"one "), IoSlice::new(b""), IoSlice::new(b"two")]), stream.flush());
    show!(stream.peek(&mut tail).map(|len| tail[..len].to_vec()));
    show!(stream.read_vectored(&mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)]));
    println!("{head:?} {tail:?}");
    show!(stream.write(b""), stream.write_vectored(&[IoSlice::new(b"x"); 1100]), stream.read_exact(&mut [0; 1024]));
    in_lane!(stream).unwrap();
}

fn options_are_read_back() {
    let stream = chatted(ECHO);
    let local = stream.local_addr().unwrap();
    println!("{}", format!("{stream:?}").replace(&local.to_string(), "HERE").split("fd").next().unwrap());
    show!(stream.peer_addr(), stream.nodelay(), stream.set_nodelay(true), stream.nodelay());
    show!(stream.ttl(), stream.set_ttl(9), stream.ttl(), stream.set_ttl(999), stream.take_error());
    show!(stream.read_timeout(), stream.set_read_timeout(Some(Duration::ZERO)));
    for timeout in [Some(Duration::from_nanos(1)), Some(Duration::MAX), Some(Duration::from_millis(1500)), None] {
        show!(stream.set_write_timeout(timeout), stream.write_timeout());
    }
    show!(ping(&stream));
    in_lane!(stream).unwrap();
}

fn timeouts_and_non_blocking_reads() {
    let mut stream = chatted(ECHO);
    let started = Instant::now();
    show!(stream.set_read_timeout(Some(MOMENT)), stream.read(&mut [0]));
    assert!(started.elapsed() >= MOMENT * 9 / 10);
    show!(stream.set_read_timeout(None), stream.set_nonblocking(true), stream.read(&mut [0]), stream.peek(&mut [0]));
    show!(stream.set_nonblocking(false), ping(&stream));
    in_lane!(stream).unwrap();
}

fn failures_to_connect_and_bind() {
    let (nobody, none) = ("198.18.0.99:7".parse().unwrap(), &[] as &[SocketAddr]);
    show!(TcpStream::connect(CLOSED), TcpStream::connect(none), TcpStream::connect("no port"));
    show!(TcpStream::connect_timeout(&CLOSED, MOMENT * 50), TcpStream::connect_timeout(&nobody, MOMENT));
    show!(TcpStream::connect_timeout(&ECHO, Duration::ZERO), TcpListener::bind(ECHO), UdpSocket::bind(ECHO));
    show!(TcpStream::connect(&[CLOSED, ECHO][..]).and_then(|stream| stream.peer_addr()));
    let stream = TcpStream::connect_timeout(&ECHO, Duration::MAX).unwrap();
    chat(&stream);
    in_lane!(stream).unwrap();
}

fn accepted_connections() {
    let listener = TcpListener::bind("[::]:4000").unwrap();
    show!(listener.local_addr(), listener.set_ttl(7), listener.ttl(), listener.take_error());
    show!(listener.set_nonblocking(true), listener.accept(), listener.set_nonblocking(false));
    TcpStream::connect(CALL_BACK).unwrap().write_all(&4000_u16.to_be_bytes()).unwrap();
    let stream = listener.try_clone().unwrap().incoming().next().unwrap().unwrap();
    chat(&stream);
    show!(stream.local_addr(), stream.peer_addr().map(|peer| peer.ip()), stream.ttl());
    in_lane!(stream).unwrap();
}

fn ipv6_connections() {
    let stream = chatted(ECHO_V6);
    show!(stream.peer_addr(), ping(&stream));
}

fn clones_carry_bulk_in_two_threads() {
    let mut stream = chatted(ECHO);
    let (mut clone, mut echoed) = (stream.try_clone().unwrap(), vec![0; 1 << 20]);
    let writer = thread::spawn(move || clone.write_all(&pattern(1 << 20)));
    show!(stream.read_exact(&mut echoed), writer.join().unwrap());
    assert!(echoed == pattern(1 << 20));
    let heir = stream.try_clone().unwrap();
    drop(stream);
    (0..4).for_each(|_| chat(&heir));
    in_lane!(heir).unwrap();
}

fn shutdown_ends_a_blocked_read() {
    let stream = chatted(ECHO);
    thread::scope(|scope| {
        let reader = scope.spawn(|| std::io::read_to_string(&stream));
        (&stream).write_all(b"last words").unwrap();
        thread::sleep(MOMENT);
        show!(stream.shutdown(Shutdown::Write), reader.join().unwrap(), (&stream).write(b"more"));
    });
}

fn a_reset_is_reported() {
    let mut stream = chatted(RESET);
    show!(stream.write(b"!"), stream.read(&mut [0]), stream.read(&mut [0]), stream.write(b"!"), stream.peer_addr());
}

fn exit_delivers_what_is_queued() {
    let mut stream = chatted(SINK);
    show!(stream.write_all(&pattern(120_000)));
    println!("{SENT_TO_SINK}");
    std::process::exit(0);
}

fn a_forked_child_shares_the_connection() {
    let stream = chatted(ECHO);
    let mut status = 0;
    // SAFETY: the program has one thread of its own, and `status` outlives the wait.
    unsafe {
        match libc::fork() {
            0 => {
                show!(ping(&stream));
                drop(chatted(ECHO));
                std::process::exit(0);
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    println!("the child's status is {status}");
    show!(ping(&stream));
    assert!(sidelane_testbed::eventually(MOMENT * 100, || ping(&stream).is_ok() && in_lane!(stream).is_ok()));
    chat(&stream);
    in_lane!(stream).unwrap();
}

fn a_command_leaves_the_connection_alone() {
    let stream = chatted(ECHO);
    show!(Command::new("true").status(), ping(&stream));
    in_lane!(stream).unwrap();
}

fn a_descriptor_works_in_other_hands() {
    let (mut given, lent) = (chatted(ECHO), chatted(ECHO));
    given.write_all(b"for the child\n").unwrap();
    given.peek(&mut [0]).unwrap();
    show!(Command::new("head").arg("-n1").stdin(OwnedFd::from(given)).status());
    let mut file = std::fs::File::from(lent.as_fd().try_clone_to_owned().unwrap());
    show!(ping(&lent), file.write(b"raw"), (&lent).read(&mut [0; 8]));
}

fn chatted_datagrams() -> UdpSocket {
    let socket = UdpSocket::bind("0.0.0.0:4000").unwrap();
    for round in rounds() {
        let mut answer = [0; 8];
        socket.send_to(&round.to_be_bytes(), ECHO).unwrap();
        assert_eq!((socket.recv_from(&mut answer).unwrap(), u64::from_be_bytes(answer)), ((8, ECHO), round));
    }
    in_lane!(socket).unwrap();
    socket
}

fn datagrams_keep_their_bounds() {
    let (socket, mut buffer) = (chatted_datagrams(), [0; 8000]);
    for len in [0, 1, 1472, 5000, 20] {
        show!(socket.send_to(&pattern(len), ECHO), socket.peek_from(&mut [0; 4]), socket.recv_from(&mut buffer));
        assert!(buffer[..len] == pattern(len));
    }
    show!(socket.send_to(b"too long", ECHO), socket.recv(&mut [0; 3]), socket.send_to(&[0; 70_000], ECHO));
    show!(socket.send(b"nowhere"), socket.peer_addr(), socket.connect(ECHO), socket.peer_addr(), socket.local_addr());
    show!(socket.send(b"here"), socket.try_clone().unwrap().peek(&mut buffer), socket.recv(&mut buffer));
}

fn datagram_options_and_errors() {
    let (socket, group, any) = (chatted_datagrams(), Ipv4Addr::new(239, 1, 2, 3), Ipv4Addr::new(198, 18, 0, 1));
    show!(socket.set_read_timeout(Some(MOMENT)), socket.recv(&mut [0]), socket.set_read_timeout(None));
    show!(socket.set_nonblocking(true), socket.recv_from(&mut [0]), socket.set_nonblocking(false));
    show!(socket.set_broadcast(true), socket.broadcast(), socket.set_multicast_ttl_v4(3), socket.multicast_ttl_v4());
    show!(socket.set_multicast_loop_v4(false), socket.multicast_loop_v4(), socket.multicast_loop_v6());
    show!(socket.leave_multicast_v4(&group, &any), socket.join_multicast_v4(&group, &any));
    show!(socket.leave_multicast_v4(&group, &any), socket.send_to(b"", &[] as &[SocketAddr]));
    show!(socket.connect(CLOSED), socket.send(b"anyone?"), socket.recv(&mut [0]), socket.take_error());
    let (socket, group) = (UdpSocket::bind("[::]:0").unwrap(), "ff12::7".parse().unwrap());
    show!(socket.set_multicast_loop_v6(false), socket.multicast_loop_v6());
    show!(socket.join_multicast_v6(&group, 11), socket.leave_multicast_v6(&group, 11));
}
