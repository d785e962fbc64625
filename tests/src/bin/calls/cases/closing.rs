//! How a connection ends, from either side.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::prelude::*;

cases![
    peer_closes,
    peer_half_closes,
    peer_resets,
    reset_meets_each_call,
    reset_behind_unread_data,
    reset_during_a_write,
    reset_spares_the_other_flows,
    writing_to_a_closed_peer,
    broken_pipe_signal,
    broken_pipe_kills,
    half_close,
    shutdown_for_reading,
    close_with_data_queued,
    close_with_data_unread,
    close_while_corked,
    linger_zero,
    linger_waits,
];

fn peer_closes() {
    let (s, peer) = accepted();
    peer.send(b"last");
    drop(peer);
    see!(s.ready(), s.ioctl(FIONREAD, 0), s.read(9), s.read(9), s.recv(9, MSG_DONTWAIT), s.ready(), s.error());
    stayed();
    see!(s.remote(), s.close());
}

fn peer_half_closes() {
    let (s, peer) = accepted();
    see!(during(|| s.read(9), || peer.shutdown()), s.write(&noise(5000)), peer.recv(5000));
    stayed();
    see!(s.close(), peer.rest(), peer.error());
}

fn peer_resets() {
    let (s, peer) = accepted();
    see!(during(|| s.read(9), || peer.reset()));
    see!(s.read(9), s.send(b"x", MSG_NOSIGNAL), s.ready(), s.error(), s.remote(), s.shutdown(SHUT_RDWR), s.close());
}

/// Whichever call comes first takes the error.
fn reset_meets_each_call() {
    let calls: [fn(Fd); 4] = [
        |s| see!(s.error()),
        |s| see!(s.send(b"x", MSG_NOSIGNAL)),
        |s| see!(s.recv(9, MSG_PEEK)),
        |s| see!(fork(|| see!(s.read(9))).wait()),
    ];
    for call in calls {
        let (s, peer) = accepted();
        peer.reset();
        see!(s.await_ready(POLLIN));
        call(s);
        see!(s.ready(), s.read(9), s.send(b"x", MSG_NOSIGNAL));
    }
}

fn reset_behind_unread_data() {
    let (s, peer) = accepted();
    peer.send(b"unread");
    peer.reset();
    see!(s.ready(), s.read(3), s.read(9), s.read(9), s.read(9));

    // A batch takes an error that is pending, and leaves one that follows its first message to the next call.
    let (s, peer) = accepted();
    peer.send(b"unread");
    peer.reset();
    see!(s.recvmmsg(&[9, 9], 0), s.read(9), s.read(9));
    let (s, peer) = accepted();
    peer.send(b"first");
    let reset_once_read = || {
        while s.ioctl(FIONREAD, 0) != Ok(0) {}
        peer.reset();
    };
    see!(during(|| s.recvmmsg(&[9, 9], 0), reset_once_read), s.read(9), s.read(9));
}

fn reset_during_a_write() {
    let (s, peer) = narrow();
    fill(s);
    see!(during(|| s.send(b"x", MSG_NOSIGNAL), || peer.reset()), s.send(b"x", MSG_NOSIGNAL));
}

fn reset_spares_the_other_flows() {
    let (others, (s, peer)) = ([accepted(), udp()], accepted());
    see!(during(|| s.read(9), || peer.reset()), s.send(b"x", MSG_NOSIGNAL));
    others.iter().for_each(|(other, peer)| undisturbed(*other, peer));
}

fn writing_to_a_closed_peer() {
    let (s, peer) = accepted();
    drop(peer);
    see!(s.write(b"draws a reset"), s.await_ready(0), s.read(9), s.error(), s.send(b"x", MSG_NOSIGNAL));
}

fn broken_pipe_signal() {
    let (s, peer) = accepted();
    signal::catch(SIGPIPE, 0);
    peer.reset();
    see!(s.await_ready(0), s.write(b"x"), signal::caught(), s.write(b"x"), signal::caught());
    see!(s.send(b"x", MSG_NOSIGNAL), signal::caught(), s.writev(&[b"x"], None), signal::caught());
    see!(s.sendmsg(&[b"x"], None, &[], 0), signal::caught(), s.sendfile(Fd::file(b"x"), None, 1), signal::caught());
}

fn broken_pipe_kills() {
    let child = fork(|| {
        let (s, peer) = accepted();
        signal::restore_default(SIGPIPE);
        peer.reset();
        see!(s.read(9), s.write(b"x"));
    });
    see!(child.wait());
}

fn half_close() {
    let (s, peer) = narrow();
    peer.send(b"before");
    see!(s.write(&noise(BACKLOG)), s.shutdown(SHUT_WR), s.send(b"x", MSG_NOSIGNAL), peer.rest());
    peer.send(b" and after");
    see!(s.ready(), s.read(99));
    in_kernel_by(1, || {
        peer.send(b"more");
        assert_eq!(s.read(9).unwrap().0, b"more");
    });
    see!(during(|| s.read(9), || peer.shutdown()), s.ready());
}

fn shutdown_for_reading() {
    let (s, peer) = accepted();
    peer.send(b"unread");
    see!(s.shutdown(7), s.shutdown(SHUT_RD), s.ready(), s.read(9), s.read(9), s.write(b"still"), peer.recv(5));
    in_kernel(s, &peer);
}

fn close_with_data_queued() {
    let (s, peer) = narrow();
    see!(s.write(&noise(BACKLOG)), s.close(), peer.rest());
}

fn close_with_data_unread() {
    let (s, peer) = accepted();
    peer.send(b"unread");
    see!(s.close(), peer.rest());
}

fn close_while_corked() {
    let (s, peer) = accepted();
    see!(s.set(SOL_TCP, TCP_CORK, 1), s.write(b"held"), s.close(), peer.rest());
}

fn linger_zero() {
    let (s, peer) = accepted();
    see!(s.set(SOL_SOCKET, SO_LINGER, linger { l_onoff: 1, l_linger: 0 }));
    promoted(s, &peer);
    see!(s.get_as::<linger>(SOL_SOCKET, SO_LINGER).map(|set| (set.l_onoff, set.l_linger)), s.close(), peer.rest());
}

fn linger_waits() {
    let (s, peer) = narrow();
    let reading = AtomicBool::new(false);
    let read = || {
        reading.store(true, SeqCst);
        assert!(peer.rest() == Ok(Bytes(noise(BACKLOG))));
    };
    see!(s.set(SOL_SOCKET, SO_LINGER, linger { l_onoff: 1, l_linger: 5 }), s.write(&noise(BACKLOG)));
    see!(during(|| (s.close(), reading.load(SeqCst)), read));
}
