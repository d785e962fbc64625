//! Moments at which the program does nothing with its socket, and something else must.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::prelude::*;

cases![
    idle_across_a_fork,
    among_many_descriptors,
    shutdown_ends_a_datagram_wait,
    edge_for_the_end,
    polling_under_a_timer,
    promoted_under_a_wait,
    order_while_flows_are_promoted,
    reported_once_while_promoted,
    options_while_flows_are_promoted
];

/// The flow returns to its lane without any traffic.
fn idle_across_a_fork() {
    let (s, peer) = accepted();
    see!(fork(|| see!(s.recv(9, MSG_DONTWAIT))).wait());
    std::thread::sleep(Duration::from_millis(300));
    promoted(s, &peer);
}

/// The wait begins as soon as the connection is made, and is not in the way of its promotion.
fn promoted_under_a_wait() {
    let _first = accepted();
    let waits: [fn(Fd); 3] =
        [|_| (), |s| see!(poll(&[(s, POLLIN)], FOREVER)), |s| see!(Epoll::of(s, EPOLLIN).wait(FOREVER))];
    for wait in waits {
        let (listener, address) = listening();
        let peer = dial(address);
        let (s, _) = listener.accept(0).unwrap();
        let receive = || {
            wait(s);
            s.read(9)
        };
        let send = || {
            await_freeze();
            peer.send(b"first");
        };
        see!(during(receive, send));
        stayed();
    }
}

/// Each peer numbers its datagrams, and they are read while the background thread steers one peer after another.
fn order_while_flows_are_promoted() {
    let _first = accepted();
    let (s, address) = bound(SOCK_DGRAM);
    let peers: Vec<_> = (0..40).map(|_| udp_peer(address)).collect();
    let burst = || {
        for (index, peer) in (0..).zip(&peers) {
            for numbers in (0..60).step_by(4).map(|first| first..first + 4) {
                numbers.clone().for_each(|number| peer.send(&[index, number]));
                numbers.for_each(|number| assert_eq!(s.recv(9, 0).unwrap().0, [index, number]));
            }
        }
    };
    promoted_by(burst);
}

/// A level is reported by every wait, and once by each, whichever step of its promotion the socket has reached.
fn reported_once_while_promoted() {
    let _first = accepted();
    let (listener, address) = listening();
    let mut connections = Vec::new();
    for _ in 0..20 {
        let peer = dial(address);
        let (s, _) = listener.accept(0).unwrap();
        let epoll = Epoll::of(s, EPOLLOUT);
        let reports: BTreeSet<_> = (0..500).map(|_| format!("{:?}", epoll.wait(0))).collect();
        see!(reports);
        connections.push((s, peer));
    }
    promoted_by(|| connections.iter().for_each(|(s, peer)| ping_pong(*s, peer)));
}

/// Each change comes at another moment of a new peer's promotion.
fn options_while_flows_are_promoted() {
    let (s, address) = bound(SOCK_DGRAM);
    let first = udp_peer(address);
    promoted(s, &first);
    let (level, name) = if scene().carries_ipv4() { (SOL_IP, IP_TTL) } else { (SOL_IPV6, IPV6_UNICAST_HOPS) };
    for hops in 1..=60 {
        let peer = udp_peer(address);
        // Each direction is steered by itself, and only the last reading of the options stays.
        promoted_by(|| {
            for _ in 0..32 {
                peer.send(b"in");
                assert_eq!(s.recv(9, 0).unwrap().0, b"in");
            }
        });
        see!(s.send_to(b"out", 0, peer.address()));
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(5 * hops as u64) {}
        see!(s.set(level, name, hops), peer.recv(9));
        promoted(s, &peer);
        see!(peer.header_of(|| see!(s.send_to(b"look", 0, peer.address()))));
    }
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
