//! Who has a port, and who gets what comes to it.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{fs, thread};

use rustix::net::{self, AddressFamily, RecvFlags, SocketType, sockopt};

use super::prelude::*;
use crate::transcript::Address;

cases![
    connections_share_ephemeral_ports,
    second_socket_takes_the_flow,
    plain_socket_takes_the_flow,
    port_program,
    order_across_a_spawn,
    a_spawned_child_reads_on_in_a_stream,
    order_across_sudden_hand_backs,
    order_with_a_pending_error,
];

fn connections_share_ephemeral_ports() {
    const RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
    let usual = fs::read(RANGE).unwrap();
    fs::write(RANGE, "20000 20009").unwrap();
    let open_eight = || {
        let listener = Peer::listener();
        [(); 8].map(|()| connect(socket(SOCK_STREAM), &listener))
    };
    // The next ones find the first in their lanes, then handed back, and then in TIME-WAIT.
    let mut open = vec![open_eight(), open_eight()];
    see!(process::system(c"true"));
    open.push(open_eight());
    for (s, peer) in open.into_iter().flatten() {
        see!(s.close(), peer.rest());
    }
    open_eight();
    fs::write(RANGE, usual).unwrap();
}

/// A socket that others may bind beside, with a steered flow.
fn first_socket() -> (Fd, Peer) {
    let (s, address) = bound(SOCK_DGRAM);
    s.set(SOL_SOCKET, SO_REUSEADDR, 1).unwrap();
    let peer = udp_peer(address);
    promoted(s, &peer);
    (s, peer)
}

/// As a DTLS or QUIC server accepts.
fn second_socket_takes_the_flow() {
    let (first, peer) = first_socket();
    let second = socket(SOCK_DGRAM);
    peer.send(b"before");
    see!(second.set(SOL_SOCKET, SO_REUSEADDR, 1), second.bind(first.local().unwrap()), second.connect(peer.address()));
    peer.send(b"after");
    see!([first, second].map(|s| [(); 2].map(|()| s.recv(9, MSG_DONTWAIT))));
    (0..50).for_each(|_| ping_pong(second, &peer));
    see!(second.close());
    promoted(first, &peer);
}

/// The shim never learns of this one.
fn plain_socket_takes_the_flow() {
    let (first, peer) = first_socket();
    let family = if scene().local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let second = net::socket(family, SocketType::DGRAM, None).unwrap();
    sockopt::set_socket_reuseaddr(&second, true).unwrap();
    net::bind(&second, &first.local().unwrap().0).and(net::connect(&second, &peer.address().0)).unwrap();
    for _ in 0..20 {
        peer.send(b"whose");
        see!(net::recv(&second, &mut [0; 9], RecvFlags::DONTWAIT), first.recv(9, MSG_DONTWAIT));
    }
    see!(Fd(second.as_raw_fd()).ready());
    drop(second);
    promoted(first, &peer);
}

/// The port's program chooses by the payload.
fn port_program() {
    let (first, second) = (socket(SOCK_DGRAM), socket(SOCK_DGRAM));
    see!([first, second].map(|s| s.set(SOL_SOCKET, SO_REUSEPORT, 1)), first.bind(Address((scene().local, 0).into())));
    let address = first.local().unwrap().introduce();
    let peer = udp_peer(address);
    promoted(first, &peer);
    let step = |code: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k: 0 };
    let mut by_first_byte = [step(BPF_LD | BPF_B | BPF_ABS), step(BPF_RET | 0x10)];
    let program = sock_fprog { len: 2, filter: by_first_byte.as_mut_ptr() };
    see!(second.bind(address), second.set(SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, program));
    in_kernel_by(2, || {
        for (index, s) in [(0, first), (1, second)] {
            peer.send(&[index]);
            assert_eq!(s.recv(9, 0).unwrap().0, [index]);
        }
    });
}

fn order_across_a_spawn() {
    const DATAGRAMS: u32 = 2000;
    let (s, peer) = udp();
    s.set(SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20).and(s.set_timeout(SO_RCVTIMEO, 2000)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..DATAGRAMS {
                peer.send(&number.to_be_bytes());
                (number % 4 == 0).then(|| thread::sleep(Duration::from_micros(20)));
            }
        });
        let is_misplaced = |number: &u32| {
            (number % 500 == 100).then(|| process::system(c"true"));
            s.read(9).unwrap().0 != number.to_be_bytes()
        };
        see!((0..DATAGRAMS).filter(is_misplaced).count());
    });
    promoted(s, &peer);
}

fn a_spawned_child_reads_on_in_a_stream() {
    let (s, peer) = udp();
    s.set(SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20).unwrap();
    peer.send(b"oldest");
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..5000).take_while(|_| !is_over.load(SeqCst)) {
                peer.send(b"newer");
                thread::sleep(Duration::from_micros(20));
            }
        });
        let line = format!("bash -c 'test $(dd count=1 status=none <&{}) = oldest'", s.0);
        see!(process::system(&CString::new(line).unwrap()), s.read(9));
        is_over.store(true, SeqCst);
    });
    while s.recv(9, MSG_DONTWAIT).is_ok() {}
    promoted(s, &peer);
}

/// Each hand-back finds more unread than a ring holds, and a sender that never pauses.
fn order_across_sudden_hand_backs() {
    const UNREAD: u32 = 6000;
    let (s, peer) = udp();
    s.set(SOL_SOCKET, SO_RCVBUFFORCE, 256 << 20).and(s.set_timeout(SO_RCVTIMEO, 2000)).unwrap();
    let causes: [&dyn Fn(); 2] =
        [&|| see!(s.connect(peer.address())), &|| see!(fork(|| see!(s.recv(9, MSG_PEEK))).wait())];
    for (unread, cause) in [50, UNREAD].into_iter().flat_map(|unread| causes.map(|cause| (unread, cause))) {
        let is_over = AtomicBool::new(false);
        (0..unread).for_each(|number| peer.send(&number.to_be_bytes()));
        let sent = thread::scope(|scope| {
            let numbers = (unread..unread + 10_000).take_while(|_| !is_over.load(SeqCst));
            let sender = scope.spawn(|| numbers.inspect(|number| peer.send(&number.to_be_bytes())).count() as u32);
            cause();
            is_over.store(true, SeqCst);
            unread + sender.join().unwrap()
        });
        see!((0..sent).find(|number| s.read(9).map(|bytes| bytes.0) != Ok(number.to_be_bytes().into())), s.ready());
        promoted(s, &peer);
    }
}

/// The lane has the first datagrams, and the kernel the fragmented one, all that follow, and an error.
fn order_with_a_pending_error() {
    let (level, name) = if scene().carries_ipv4() { (SOL_IP, IP_RECVERR) } else { (SOL_IPV6, IPV6_RECVERR) };
    for (open, wants_errors) in [(udp as fn() -> _, 0), (udp, 1), (udp_unconnected, 1)] {
        let (s, peer) = open();
        see!(s.set(level, name, wants_errors));
        promoted(s, &peer);
        let (gone, size) = (peer.address(), s.get(SOL_SOCKET, SO_RCVBUF));
        [1, 2, 3000, 4, 5].into_iter().for_each(|len| peer.send(&noise(len)));
        drop(peer);
        see!(s.send_to(b"lost", 0, gone), fork(|| see!(poll(&[(s, 0)], FOREVER))).wait());
        (0..7).for_each(|_| see!(s.recv(4000, MSG_DONTWAIT).map(|bytes| bytes.0.len())));
        (0..2).for_each(|_| see!(s.recv(9, MSG_ERRQUEUE)));
        see!(s.get(SOL_SOCKET, SO_RCVBUF) == size);
    }
}
