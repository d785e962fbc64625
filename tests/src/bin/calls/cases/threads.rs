//! Several threads.

use std::thread;

use super::prelude::*;
use unsound::{Call, Moment};

cases![
    readers_share_a_socket,
    writers_share_a_socket,
    full_duplex,
    accept_here_serve_there,
    blocked_thread_holds_up_nobody,
    close_during_a_read,
    replaced_during_a_read,
    made_impatient_during_a_read,
    shutdown_during_a_read,
    shutdown_during_a_write,
    shutdown_during_a_poll,
    hand_back_during_a_read,
    cancelled_while_blocked,
    cancelled_before_the_call,
    cancellation_disabled,
];

fn readers_share_a_socket() {
    for open in [accepted, udp] {
        let (s, peer) = open();
        let mut got = thread::scope(|scope| {
            let readers = [(); 4].map(|()| scope.spawn(|| s.read(1).unwrap().0[0]));
            pause();
            b"abcd".chunks(1).for_each(|byte| peer.send(byte));
            readers.map(|reader| reader.join().unwrap())
        });
        got.sort();
        see!(Bytes(got.into()));
        in_lane(s, &peer);
    }
}

fn writers_share_a_socket() {
    let (s, peer) = connect(roomy_socket(), &Peer::listener());
    thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || (0..200).for_each(|serial| assert_eq!(s.write(&[writer, serial, writer]), Ok(3))));
        }
    });
    let stream = peer.recv(4 * 200 * 3).unwrap().0;
    let of = |writer| stream.chunks(3).filter(move |record| record[0] == writer && record[2] == writer);
    see!([0, 1, 2, 3].map(|writer| of(writer).map(|record| record[1]).eq(0..200)));
    in_lane(s, &peer);
}

fn full_duplex() {
    let (s, peer) = accepted();
    let bytes = noise(50_000);
    thread::scope(|scope| {
        scope.spawn(|| bytes.chunks(500).for_each(|piece| assert_eq!(s.write(piece), Ok(500))));
        scope.spawn(|| (0..100).for_each(|_| peer.send(&peer.recv(500).unwrap().0)));
        see!(s.recv(bytes.len(), MSG_WAITALL));
    });
    in_lane(s, &peer);
}

fn accept_here_serve_there() {
    let (listener, address) = listening();
    let peers = [(); 3].map(|()| dial(address));
    let sockets = thread::spawn(move || [(); 3].map(|()| listener.accept(0).unwrap().0)).join().unwrap();
    promoted_by(|| {
        thread::scope(|scope| {
            for (s, peer) in sockets.into_iter().zip(&peers) {
                scope.spawn(move || (0..10).for_each(|_| ping_pong(s, peer)));
            }
        });
    });
    // The threads that drove them have ended.
    sockets.into_iter().zip(&peers).for_each(|(s, peer)| in_lane(s, peer));
}

fn blocked_thread_holds_up_nobody() {
    let ((idle, idle_peer), (s, peer)) = (accepted(), accepted());
    let work_then_wake = || {
        (0..20).for_each(|_| ping_pong(s, &peer));
        idle_peer.send(b"woken");
    };
    see!(during(|| idle.read(9), work_then_wake));
    stayed();
}

/// On Linux the call holds the socket open, and goes on waiting.
fn close_during_a_read() {
    let (s, peer) = accepted();
    let close_then_send = || {
        see!(s.close(), peer.hears_nothing());
        peer.send(b"last");
    };
    see!(during(|| s.read(9), close_then_send), peer.rest());
}

/// The call keeps to the socket that it began on.
fn replaced_during_a_read() {
    for _ in 0..5 {
        let ((s, peer), (other, other_peer)) = (accepted(), accepted());
        other_peer.send(b"other");
        let replace_then_send = || {
            other.dup2(s).unwrap();
            peer.send(b"own");
        };
        see!(during(|| s.read(9), replace_then_send), s.read(9));
        promoted(s, &other_peer);
    }
}

/// A call reads the socket's flags and timeout once.
fn made_impatient_during_a_read() {
    let changes: [&(dyn Fn(Fd) + Sync); 2] =
        [&|s| _ = s.fcntl(F_SETFL, O_NONBLOCK).unwrap(), &|s| s.set_timeout(SO_RCVTIMEO, 1).unwrap()];
    for change in changes {
        let (s, peer) = accepted();
        let change_then_send = || {
            change(s);
            pause();
            peer.send(b"late");
        };
        see!(during(|| s.read(9), change_then_send), s.read(9));
    }
    stayed();
}

fn shutdown_during_a_read() {
    for how in [SHUT_RD, SHUT_RDWR] {
        let (s, _peer) = accepted();
        see!(during(|| s.read(9), || s.shutdown(how).unwrap()));
    }
}

fn shutdown_during_a_write() {
    let (s, peer) = narrow();
    let queued = fill(s);
    see!(during(|| s.send(b"x", MSG_NOSIGNAL), || s.shutdown(SHUT_WR).unwrap()));
    see!(peer.rest().map(|got| got.0.len() == queued));
}

fn shutdown_during_a_poll() {
    let (s, _peer) = accepted();
    see!(during(|| s.await_ready(POLLIN | POLLRDHUP), || s.shutdown(SHUT_RD).unwrap()));
    let (s, _peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN | EPOLLRDHUP);
    see!(during(|| epoll.wait(FOREVER), || s.shutdown(SHUT_RD).unwrap()));
}

fn hand_back_during_a_read() {
    // Even unhandled, it can interrupt `epoll_wait` while `system` blocks it in the other thread.
    signal::mask(&[SIGCHLD]);
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    let waits: [&dyn Fn(); 3] =
        [&|| see!(s.recv(9, MSG_PEEK)), &|| see!(s.await_ready(POLLIN)), &|| see!(epoll.wait(FOREVER))];
    for wait in waits {
        during(wait, || {
            assert_eq!(process::system(c"true"), 0);
            peer.send(b"after");
        });
        see!(s.read(9));
        promoted(s, &peer);
    }
}

fn cancelled_while_blocked() {
    let (s, peer) = accepted();
    for call in Call::ALL {
        see!((call, unsound::cancel(s, call, Moment::WhileBlocked)));
        in_lane(s, &peer);
    }
    see!(s.close(), peer.rest());
}

/// A pending request acts even if the call would not block, and the data stays.
fn cancelled_before_the_call() {
    let (s, peer) = accepted();
    peer.send(b"kept");
    Call::ALL.into_iter().for_each(|call| see!((call, unsound::cancel(s, call, Moment::BeforeTheCall))));
    see!(s.recv(9, MSG_DONTWAIT));
    in_lane(s, &peer);
}

fn cancellation_disabled() {
    let (s, peer) = accepted();
    see!(during(|| unsound::cancel(s, Call::Recv, Moment::WhileDisabled), || peer.send(b"x")));
    in_lane(s, &peer);
}
