//! Moving bytes over TCP, all in the lane.

use std::thread;
use std::time::{Duration, Instant};

use super::prelude::*;
use crate::sys::wait::{poll_chk, ppoll_chk};

cases![
    plain,
    empty_buffers,
    vectored,
    messages,
    batched,
    peek,
    wait_all,
    more,
    discard,
    full_buffer,
    large_blocking_transfers,
    receive_timeout,
    send_timeout,
    from_a_file,
    large_file,
    queue_lengths,
    fortified,
    fortified_overflow,
];

fn plain() {
    let (s, peer) = accepted();
    peer.send(b"one ");
    peer.send(b"two three");
    see!(s.read(2), s.recv(4, 0), s.read(99), s.recv(9, MSG_DONTWAIT));
    see!(s.write(b"a"), s.send(b"bc", MSG_NOSIGNAL | MSG_DONTWAIT), peer.recv(3));
    see!(during(|| s.read(99), || peer.send(b"later")));
    in_lane(s, &peer);
}

fn empty_buffers() {
    let (s, peer) = accepted();
    see!(s.read(0), s.recv(0, MSG_DONTWAIT), s.write(b""), s.send(b"", 0), s.writev(&[], None), s.readv(&[], None));
    peer.send(b"kept");
    see!(s.read(0), s.recv(0, 0), s.readv(&[0, 0], None), s.read(9), peer.hears_nothing());
    in_lane(s, &peer);
}

fn vectored() {
    let (s, peer) = accepted();
    peer.send(b"abcdefghij");
    see!(s.readv(&[1, 0, 3], None), s.readv(&[4, 4, 4], None));
    see!(s.writev(&[b"a", b"", b"bcd"], None), peer.recv(4));
    see!(s.writev(&[&noise(3000), &noise(1), &noise(5000)], None), peer.recv(8001));
    see!(s.writev(&[&b"x"[..]; 1024], None), peer.recv(1024));
    see!(s.writev(&[&b"x"[..]; 1025], None), s.readv(&[1; 1025], None));
    in_lane(s, &peer);
}

fn messages() {
    let (s, peer) = accepted();
    peer.send(b"abcdefghij");
    see!(s.recvmsg(&[2, 2], 64, MSG_PEEK), s.recvmsg(&[3, 0, 9], 64, 0), s.recvmsg(&[1], 0, MSG_DONTWAIT));
    see!(s.sendmsg(&[b"ab", b"cd"], None, &[], MSG_NOSIGNAL), peer.recv(4));
    in_lane(s, &peer);
}

fn batched() {
    let (s, peer) = accepted();
    see!(s.sendmmsg(&[(b"one", None), (b"", None), (b"three", None)], 0), peer.recv(8));
    peer.send(b"abcdefg");
    see!(s.recvmmsg(&[3, 3, 3, 3], MSG_WAITFORONE), s.recvmmsg(&[3], MSG_DONTWAIT));
    in_lane(s, &peer);
}

fn peek() {
    let (s, peer) = accepted();
    see!(s.recv(9, MSG_PEEK | MSG_DONTWAIT), during(|| s.recv(9, MSG_PEEK), || peer.send(b"abc")));
    see!(during(|| s.recv(6, MSG_PEEK | MSG_WAITALL), || peer.send(b"def")), s.recv(2, 0), s.recv(9, MSG_PEEK));
    peer.send(&noise(9000));
    see!(s.recv(9999, MSG_PEEK), s.recv(9999, 0));
    in_lane(s, &peer);
}

fn wait_all() {
    let (s, peer) = accepted();
    peer.send(b"abc");
    see!(during(|| s.recv(5, MSG_WAITALL), || peer.send(b"defg")), s.recv(5, MSG_WAITALL | MSG_DONTWAIT));
    peer.send(b"abc");
    see!(during(|| s.recvmsg(&[2, 2, 2], 0, MSG_WAITALL), || peer.send(b"def")));
    in_lane(s, &peer);
    peer.send(b"short");
    see!(during(|| s.recv(9, MSG_WAITALL), || peer.shutdown()));
}

fn more() {
    let (s, peer) = accepted();
    s.set(SOL_TCP, TCP_NODELAY, 1).unwrap();
    see!(s.send(b"head ", MSG_MORE), peer.hears_nothing(), s.send(b"tail", 0), peer.recv(9));
    in_lane(s, &peer);
}

fn discard() {
    let (s, peer) = accepted();
    peer.send(b"abcdefgh");
    see!(s.recv_from(3, MSG_TRUNC | MSG_PEEK), s.recv_from(3, MSG_TRUNC), s.recv(2, 0), s.recv_from(9, MSG_TRUNC));
    in_lane(s, &peer);
}

fn full_buffer() {
    let (s, peer) = narrow();
    let queued = fill(s);
    see!(s.ready(), s.send(b"x", MSG_DONTWAIT));
    see!(during(|| s.await_ready(POLLOUT), || assert_eq!(peer.recv(queued).unwrap().0.len(), queued)));
    in_lane(s, &peer);
}

fn large_blocking_transfers() {
    let (s, peer) = connect(roomy_socket(), &Peer::listener());
    let bytes = noise(2_000_000);
    see!(during(|| s.write(&bytes), || assert!(peer.recv(bytes.len()).unwrap().0 == bytes)));
    see!(during(|| s.recv(bytes.len(), MSG_WAITALL), || peer.send(&bytes)));
    // A burst may overrun a ring, and loss is a reason to hand back.
    promoted(s, &peer);
}

fn receive_timeout() {
    let (s, peer) = accepted();
    s.set_timeout(SO_RCVTIMEO, 40).unwrap();
    let start = Instant::now();
    see!(s.read(9), start.elapsed() >= Duration::from_millis(30));
    peer.send(b"part");
    see!(s.recv(9, MSG_WAITALL), s.set_timeout(SO_RCVTIMEO, 0));
    let late = || {
        pause();
        peer.send(b"late");
    };
    see!(during(|| s.read(9), late));
    in_lane(s, &peer);
}

fn send_timeout() {
    let (s, peer) = narrow();
    s.set_timeout(SO_SNDTIMEO, 20).unwrap();
    let sent = s.write(&vec![0; 4 << 20]).unwrap();
    let queued = sent + fill(s);
    see!((1..4 << 20).contains(&sent), s.write(b"x"), peer.recv(queued).map(|got| got.0.len() == queued));
    in_lane(s, &peer);
}

fn from_a_file() {
    let (s, peer) = accepted();
    let file = Fd::file(b"0123456789");
    see!(s.sendfile(file, None, 3), s.sendfile(file, Some(7), 99), s.sendfile64(file, 1, 2), file.seek(SEEK_CUR));
    see!(s.sendfile(file, Some(10), 5), s.sendfile(file, None, 0), s.sendfile(file, None, 99), peer.recv(15));
    in_lane(s, &peer);
    see!(s.sendfile(Fd(-1), None, 1), s.sendfile(file, Some(-1), 1));
    promoted(s, &peer);
}

/// As nginx sends a response.
fn large_file() {
    let (s, peer) = narrow();
    let content = noise(600_000);
    let file = Fd::file(&content);
    see!(s.set(SOL_TCP, TCP_CORK, 1), s.writev(&[b"head", b"er"], None), s.fcntl(F_SETFL, O_NONBLOCK));
    thread::scope(|scope| {
        let reader = scope.spawn(|| peer.recv(6 + content.len()));
        let mut offset = 0;
        while offset < content.len() as i64 {
            s.await_ready(POLLOUT);
            offset = s.sendfile64(file, offset, content.len()).map_or(offset, |(_, offset)| offset);
        }
        see!(s.set(SOL_TCP, TCP_CORK, 0), reader.join().unwrap());
    });
    in_lane(s, &peer);
}

fn queue_lengths() {
    const SIOCOUTQNSD: Ioctl = 0x894b;
    let (s, peer) = accepted();
    peer.send(b"12345");
    see!(s.ioctl(FIONREAD, 0), s.read(2), s.ioctl(FIONREAD, 0), s.read(9), s.ioctl(FIONREAD, 0), s.ioctl(TIOCOUTQ, 0));
    see!(s.set(SOL_TCP, TCP_CORK, 1), s.write(b"held"), s.ioctl(TIOCOUTQ, 0), s.ioctl(SIOCOUTQNSD, 0));
    see!(s.set(SOL_TCP, TCP_CORK, 0), peer.recv(4));
    peer.send(b"ack");
    see!(s.read(9), s.ioctl(TIOCOUTQ, 0));
    in_lane(s, &peer);
}

fn fortified() {
    let (s, peer) = accepted();
    peer.send(b"abcdefghi");
    see!(poll_chk(&[(s, POLLIN)], FOREVER, 1), ppoll_chk(&[(s, POLLIN)], FOREVER, 1));
    see!(s.read_chk(3, 3), s.recv_chk(3, 8, MSG_PEEK), s.recv_chk(3, 8, 0), s.recv_from_chk(8, 8));
    see!(poll_chk(&[(s, POLLIN)], 0, 1), ppoll_chk(&[(s, POLLIN)], 1, 1));
    in_lane(s, &peer);
}

/// The checks that the variants exist for must still abort the program.
fn fortified_overflow() {
    let overflows: [fn(Fd); 5] = [
        |s| see!(s.read_chk(9, 8)),
        |s| see!(s.recv_chk(9, 8, 0)),
        |s| see!(s.recv_from_chk(9, 8)),
        |s| see!(poll_chk(&[(s, POLLIN); 2], 0, 1)),
        |s| see!(ppoll_chk(&[(s, POLLIN); 2], 0, 1)),
    ];
    for overflow in overflows {
        let child = fork(|| {
            let (s, peer) = accepted();
            peer.send(b"123456789");
            process::forgo_core_dump();
            overflow(s);
        });
        see!(child.wait());
    }
}
