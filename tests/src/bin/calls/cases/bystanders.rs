//! Moments at which the program does nothing with its socket, and something else must.

use super::prelude::*;

cases![
    idle_across_a_fork,
    among_many_descriptors,
    shutdown_ends_a_datagram_wait,
    edge_for_the_end,
    polling_under_a_timer
];

/// The flow returns to its lane without any traffic.
fn idle_across_a_fork() {
    let (s, peer) = accepted();
    see!(fork(|| ()).wait());
    std::thread::sleep(std::time::Duration::from_millis(300));
    promoted(s, &peer);
}

fn among_many_descriptors() {
    let (pipe, _) = Fd::pipe();
    while pipe.dup().unwrap().0 < 910 {}
    let (s, peer) = accepted();
    pause();
    see!(fork(|| ()).wait());
    promoted(s, &peer);
}

fn shutdown_ends_a_datagram_wait() {
    let (s, _peer) = udp();
    see!(during(|| s.read(9), || s.shutdown(SHUT_RD).unwrap()), s.recv(9, MSG_DONTWAIT));
}

fn edge_for_the_end() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN | EPOLLET);
    peer.send(b"last");
    see!(epoll.wait(FOREVER), epoll.wait(0));
    peer.shutdown();
    pause();
    see!(s.read(9), epoll.wait(1000), s.read(9));
}

fn polling_under_a_timer() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    let quiet = format!("{:?}", epoll.wait(0));
    signal::catch(SIGALRM, 0);
    signal::tick(200);
    let (mut caught, mut failures) = (0, 0);
    while caught < 200 {
        failures += usize::from(format!("{:?}", epoll.wait(0)) != quiet);
        caught += signal::caught();
    }
    signal::tick(0);
    see!(failures);
    in_lane(s, &peer);
}
