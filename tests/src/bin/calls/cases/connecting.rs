//! How a connection begins.

use super::prelude::*;

cases![addresses, accept_with_flags, data_before_accept, closed_before_accept, without_blocking, refused, anew];

fn addresses() {
    for open in [accepted, connected] {
        let (s, peer) = open();
        see!(s.local(), s.remote(), peer.address());
        peer.send(b"who");
        see!(s.recv_from(9, 0), s.send_to(b"ignored address", 0, peer.address()), peer.recv(15));
        in_lane(s, &peer);
        see!(s.connect(peer.address()), s.listen(), s.accept(0));
        promoted(s, &peer);
    }
}

fn accept_with_flags() {
    let (listener, address) = listening();
    listener.set(SOL_TCP, TCP_NODELAY, 1).unwrap();
    listener.fcntl(F_SETFL, O_NONBLOCK).unwrap();
    see!(listener.accept(0));
    for flags in [0, SOCK_NONBLOCK | SOCK_CLOEXEC] {
        let peer = dial(address);
        see!(listener.await_ready(POLLIN));
        let (s, from) = listener.accept(flags).unwrap();
        promoted(s, &peer);
        see!(from, s.fcntl(F_GETFL, 0), s.fcntl(F_GETFD, 0), s.get(SOL_TCP, TCP_NODELAY));
        see!(during(|| s.recv(9, 0), || peer.send(b"later")), s.recv(9, MSG_DONTWAIT));
        in_lane(s, &peer);
    }
}

fn data_before_accept() {
    let (listener, address) = listening();
    let peer = dial(address);
    peer.send(&noise(10_000));
    let (s, _) = listener.accept(0).unwrap();
    see!(s.ioctl(FIONREAD, 0), s.ready(), s.recv(20_000, 0));
    promoted(s, &peer);
}

fn closed_before_accept() {
    let (other, other_peer) = accepted();
    let (listener, address) = listening();
    let peer = dial(address);
    peer.send(b"all");
    peer.shutdown();
    let (s, _) = listener.accept(0).unwrap();
    see!(s.ready(), s.recv(9, 0), s.recv(9, 0), s.send(b"reply", 0), s.close(), peer.rest());
    promoted(other, &other_peer);
}

fn without_blocking() {
    let (s, listener) = (socket(SOCK_STREAM | SOCK_NONBLOCK), Peer::listener());
    see!(s.recv(9, 0), s.send(b"early", MSG_NOSIGNAL), s.ready());
    see!(s.connect(listener.address()), s.await_ready(POLLOUT), s.error());
    see!(s.connect(listener.address()), s.connect(listener.address()), s.recv(9, 0));
    promoted(s, &listener.accept());
}

fn refused() {
    let deaf = Peer::new(rustix::net::SocketType::STREAM);
    let s = socket(SOCK_STREAM | SOCK_NONBLOCK);
    see!(s.connect(deaf.address()), s.await_ready(POLLOUT), s.error(), s.error(), s.recv(9, 0));
    let s = socket(SOCK_STREAM);
    see!(s.connect(deaf.address()));
    connect(s, &Peer::listener());
}

fn anew() {
    let (s, peer) = connected();
    see!(s.disconnect(), peer.rest(), s.remote(), s.error());
    connect(s, &Peer::listener());
}
