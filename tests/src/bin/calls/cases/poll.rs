//! `poll`, `select` and their forms with a signal mask.

use std::time::{Duration, Instant};

use super::prelude::*;

cases![bits, odd_entries, timeouts, beside_kernel_descriptors, select_sets, select_closed, masks, urgent_data];

fn bits() {
    let (s, peer) = accepted();
    see!(s.ready(), poll(&[(s, POLLIN)], 0), poll(&[(s, 0)], 0), poll(&[(s, POLLWRBAND | POLLRDBAND)], 0));
    see!(during(|| poll(&[(s, POLLIN)], FOREVER), || peer.send(b"ab")), s.ready(), poll(&[(s, POLLRDNORM)], 0));
    see!(s.read(1), s.ready(), s.read(1), s.ready());
    in_lane(s, &peer);
}

fn odd_entries() {
    let (s, peer) = accepted();
    peer.send(b"x");
    see!(poll(&[(s, POLLIN), (Fd(-1), POLLIN), (s, POLLOUT), (Fd(99), POLLIN), (s, POLLPRI)], FOREVER), s.read(1));
    see!(poll(&[(s, POLLIN), (Fd(99), POLLIN)], FOREVER), poll(&[(s, POLLOUT); 300], 0).map(|(ready, _)| ready));
    in_lane(s, &peer);
}

fn timeouts() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    let waits: [&dyn Fn(); 7] = [
        &|| see!(poll(&[(s, POLLIN)], 10)),
        &|| see!(ppoll(&[(s, POLLIN)], 10, &[])),
        &|| see!(select([&[s], &[], &[s]], 10)),
        &|| see!(pselect([&[s], &[], &[]], 10, &[])),
        &|| see!(epoll.wait(10)),
        &|| see!(epoll.pwait(10, &[])),
        &|| see!(epoll.pwait2(10, &[])),
    ];
    for wait in waits {
        let start = Instant::now();
        wait();
        see!(start.elapsed() >= Duration::from_millis(10));
    }
    in_lane(s, &peer);
}

fn beside_kernel_descriptors() {
    let ((s, peer), (pipe, feed), (listener, address)) = (accepted(), Fd::pipe(), listening());
    let all = [(s, POLLIN), (pipe, POLLIN), (listener, POLLIN)];
    see!(during(|| poll(&all, FOREVER), || assert_eq!(feed.write(b"x"), Ok(1))));
    peer.send(b"busy");
    // The kernel's descriptors may be looked at less often than the ring, but a busy socket must not starve them.
    see!((0..100_000).any(|_| poll(&all, 0).unwrap().0 == 2), s.read(9), poll(&all, 0), pipe.read(9));
    in_lane(s, &peer);
    see!(during(|| poll(&all, FOREVER), || drop(dial(address))));
}

fn select_sets() {
    let ((s, peer), (pipe, feed)) = (accepted(), Fd::pipe());
    see!(select([&[s, pipe], &[s], &[s]], 5000));
    see!(during(|| select([&[s, pipe], &[], &[s]], 5000), || peer.send(b"x")), select([&[s]; 3], 0), s.read(1));
    see!(during(|| select([&[s, pipe], &[], &[]], 5000), || assert_eq!(feed.write(b"x"), Ok(1))));
    in_lane(s, &peer);
    peer.reset();
    see!(select([&[s]; 3], 5000));
}

fn select_closed() {
    let (s, peer) = accepted();
    let closed = Fd::file(b"");
    see!(closed.close(), select([&[s, closed], &[], &[]], 5000).0);
    in_lane(s, &peer);
}

fn masks() {
    type Wait<'a> = &'a dyn Fn(&[c_int]);
    let (s, peer) = accepted();
    let (epoll, interrupt) = (Epoll::of(s, EPOLLIN), signal::aimed_here(SIGUSR1));
    let waits: [Wait; 4] = [
        &|mask| see!(ppoll(&[(s, POLLIN)], FOREVER, mask)),
        &|mask| see!(pselect([&[s], &[], &[]], FOREVER, mask)),
        &|mask| see!(epoll.pwait(FOREVER, mask)),
        &|mask| see!(epoll.pwait2(FOREVER, mask)),
    ];
    signal::catch(SIGUSR1, SA_RESTART);
    for wait in waits {
        // The wait lets in a signal that was pending before it, and then one that comes during it.
        signal::mask(&[SIGUSR1]);
        interrupt();
        wait(&[]);
        during(|| wait(&[]), interrupt);
        see!(signal::caught(), signal::mask(&[]));

        let both = || {
            interrupt();
            pause();
            peer.send(b"x");
        };
        during(|| wait(&[SIGUSR1]), both);
        see!(signal::caught(), signal::mask(&[]), s.read(1));
    }
    in_lane(s, &peer);
}

fn urgent_data() {
    let (s, peer) = accepted();
    peer.send_urgent(b"ab!");
    see!(s.await_ready(POLLPRI), s.recv(1, MSG_OOB), s.read(9), s.recv(1, MSG_OOB));
    let (s, peer) = accepted();
    see!(s.send(b"ab!", MSG_OOB), s.write(b"cd"), peer.recv(4));
}
