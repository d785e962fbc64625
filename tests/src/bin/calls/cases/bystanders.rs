//! Moments at which the program does nothing with its socket, and something else must.

use super::prelude::*;

cases![
    idle_across_a_fork,
    among_many_descriptors,
    shutdown_ends_a_datagram_wait,
    edge_for_the_end,
    polling_under_a_timer,
    promoted_under_a_wait,
    order_while_flows_are_promoted
];

/// The flow returns to its lane without any traffic.
fn idle_across_a_fork() {
    let (s, peer) = accepted();
    see!(fork(|| ()).wait());
    std::thread::sleep(std::time::Duration::from_millis(300));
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
