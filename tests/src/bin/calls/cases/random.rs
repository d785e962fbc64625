//! A seeded sequence of calls. It knows what is queued, so that it never makes a call that would block for ever.

use std::collections::VecDeque;

use fastrand::Rng;
use rustix::net::SocketType;

use super::prelude::*;

cases![stream_in_lane, stream_with_hand_backs, datagrams_in_lane, datagrams_with_hand_backs];

const STEPS: usize = 400;
/// So little that no window closes and no datagram is dropped, on either stack.
const MOST_UNREAD: usize = 12;

fn stream_in_lane() {
    Walk::new(accepted(), true).run(false);
}

fn stream_with_hand_backs() {
    Walk::new(connected(), true).run(true);
}

fn datagrams_in_lane() {
    Walk::new(udp(), false).run(false);
}

fn datagrams_with_hand_backs() {
    Walk::new(udp(), false).run(true);
}

struct Walk {
    random: Rng,
    s: Fd,
    peer: Peer,
    is_stream: bool,
    epoll: Epoll,
    /// The descriptor that is in the epoll set. It stays open.
    watched: Fd,
    /// A set that must report every arrival. A switch may repeat an edge, so what else it reports is not compared.
    edges: Epoll,
    /// What is left of each message from the peer.
    unread: VecDeque<usize>,
}

impl Walk {
    fn new((s, peer): (Fd, Peer), is_stream: bool) -> Self {
        if is_stream {
            // Else each send may wait for the peer's delayed ACK.
            s.set(SOL_TCP, TCP_NODELAY, 1).unwrap();
        }
        let (random, epoll) = (Rng::with_seed(scene().seed), Epoll::of(s, EPOLLIN));
        let edges = Epoll::of(s, EPOLLIN | EPOLLET);
        Self { random, s: s.dup().unwrap(), peer, is_stream, epoll, watched: s, edges, unread: VecDeque::new() }
    }

    fn run(mut self, hand_backs: bool) {
        for _ in 0..STEPS {
            match self.random.u8(..100) {
                0..22 => self.arrive(),
                22..50 => self.receive(),
                50..65 => self.send(),
                65..85 => self.look(),
                85..89 => self.register(hand_backs),
                89..92 if hand_backs => self.hand_back(),
                92..95 if hand_backs => self.settle(promoted),
                95..97 => self.set_option(),
                _ => self.adjust(),
            }
        }
        self.settle(if hand_backs { promoted } else { in_lane });
        self.end();
    }

    /// Ends the flow in one way or another with some of it unread, and goes on using what is left.
    fn end(mut self) {
        (0..self.random.u8(..4)).for_each(|_| self.arrive());
        let (s, how, way) = (self.s, self.pick(&[SHUT_RD, SHUT_WR, SHUT_RDWR]), self.random.u8(..5));
        let Self { mut random, peer, is_stream, watched, .. } = self;
        let mut peer = Some(peer);
        match way {
            0 => see!((how, s.shutdown(how))),
            1 => see!(s.disconnect()),
            2 if is_stream => peer.iter().for_each(Peer::shutdown),
            3 if is_stream => peer.take().into_iter().for_each(Peer::reset),
            _ => {}
        }
        // A send does not wait for a frame that has only just come.
        std::thread::sleep(std::time::Duration::from_millis(1));
        for _ in 0..12 {
            let len = random.usize(1..2000);
            match random.u8(..5) {
                0 => see!(s.ready(), s.ioctl(FIONREAD, 0)),
                1 => see!(s.send(b"late", MSG_NOSIGNAL | MSG_DONTWAIT)),
                2 => see!(s.recvmmsg(&[len, len], MSG_DONTWAIT)),
                _ => see!(s.recv(len, MSG_DONTWAIT)),
            }
        }
        while s.recv(1 << 16, MSG_DONTWAIT).is_ok_and(|bytes| !bytes.0.is_empty()) {}
        see!(s.error(), watched.close(), s.close());
        peer.filter(|_| is_stream).inspect(|peer| see!(peer.rest()));
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn len(&mut self) -> usize {
        let most = self.pick(&[8, 100, if self.is_stream { 3000 } else { 1400 }]);
        self.random.usize(1..=most)
    }

    fn arrive(&mut self) {
        if self.unread.len() < MOST_UNREAD {
            let len = self.len();
            self.edges.wait(0).unwrap();
            self.peer.send(&noise(len));
            see!(self.edges.wait(1000));
            self.unread.push_back(len);
        }
    }

    fn consume(&mut self, mut len: usize) {
        while let Some(first) = self.unread.pop_front() {
            if self.is_stream && first > len {
                self.unread.push_front(first - len);
            }
            if !self.is_stream || first >= len {
                return;
            }
            len -= first;
        }
    }

    fn receive(&mut self) {
        let (s, len) = (self.s, self.len());
        let cut = self.random.usize(..=len);
        let mut flags = self.pick(&[0, 0, 0, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, MSG_DONTWAIT]);
        if self.unread.is_empty() || (flags == MSG_WAITALL && self.unread.iter().sum::<usize>() < len) {
            flags |= MSG_DONTWAIT;
        }
        match self.random.u8(..if flags == 0 { 6 } else { 3 }) {
            0 => see!((len, flags, s.recv(len, flags))),
            1 => see!((len, flags, s.recv_from(len, flags))),
            2 => see!((len, flags, s.recvmsg(&[cut, len - cut], 64, flags))),
            3 => see!((len, s.read(len))),
            4 => see!((len, s.readv(&[cut, len - cut], None))),
            _ => see!((len, s.recvmmsg(&[len], 0))),
        }
        if flags & MSG_PEEK == 0 {
            self.consume(len);
        }
    }

    fn send(&mut self) {
        let (s, bytes) = (self.s, noise(self.len()));
        let (head, tail) = bytes.split_at(self.random.usize(..=bytes.len()));
        let flags = self.pick(&[0, MSG_DONTWAIT, MSG_NOSIGNAL]);
        match self.random.u8(..if self.is_stream { 7 } else { 5 }) {
            0 => see!(s.write(&bytes)),
            1 => see!(s.send(&bytes, flags)),
            2 => see!(s.writev(&[head, tail], None)),
            3 => see!(s.sendmsg(&[head, tail], None, &[], flags)),
            4 => see!(s.sendmmsg(&[(&bytes, None)], flags)),
            5 => see!(s.send(&bytes[1..], MSG_MORE), s.send(&bytes[..1], flags)),
            _ => {
                let file = Fd::file(&bytes);
                see!(s.sendfile(file, None, bytes.len()), file.close());
            }
        }
        see!(self.peer.recv(bytes.len()));
    }

    fn look(&mut self) {
        let (s, events) = (self.s, self.pick(&[POLLIN, POLLOUT, ANY]));
        match self.random.u8(..6) {
            0 => see!(poll(&[(s, events)], 0)),
            1 => see!(select([&[s]; 3], 0)),
            2 => see!(s.ioctl(FIONREAD, 0), s.error()),
            _ => see!(self.epoll.wait(0)),
        }
    }

    fn register(&mut self, hand_backs: bool) {
        // A switch may repeat an edge, and the kernel gives edges for room to write at moments of its own.
        let edge = if hand_backs { EPOLLIN } else { EPOLLIN | EPOLLET };
        let events = self.pick(&[EPOLLIN, edge, edge, EPOLLIN | EPOLLOUT, EPOLLIN | EPOLLONESHOT, EPOLLRDHUP]);
        let (epoll, watched, tag) = (self.epoll, self.watched, self.random.u64(..));
        match self.random.u8(..5) {
            0 => see!(epoll.delete(watched)),
            1 | 2 => see!((events, epoll.add(watched, events, tag))),
            _ => see!((events, epoll.modify(watched, events, tag))),
        }
    }

    fn adjust(&mut self) {
        let (s, on) = (self.s, self.random.bool());
        match self.random.u8(..5) {
            4 if self.unread.is_empty() => {
                see!(
                    s.set_timeout(SO_RCVTIMEO, 1),
                    s.read(9),
                    s.set_timeout(SO_RCVTIMEO, 0),
                    self.edges.wait(1).is_ok()
                )
            }
            0 => see!(s.ioctl(FIONBIO, on.into()), s.fcntl(F_GETFL, 0)),
            1 => see!(s.get(SOL_SOCKET, SO_KEEPALIVE), s.set(SOL_SOCKET, SO_KEEPALIVE, c_int::from(on))),
            2 => see!(s.set_timeout(SO_RCVTIMEO, if on { 3000 } else { 0 })),
            _ => {
                self.s = s.dup().unwrap();
                see!(s.close());
            }
        }
    }

    /// Sets one that a lane honours.
    fn set_option(&mut self) {
        let (level, hops, class) =
            if scene().carries_ipv4() { (SOL_IP, IP_TTL, IP_TOS) } else { (SOL_IPV6, IPV6_UNICAST_HOPS, IPV6_TCLASS) };
        let options = [
            (level, hops, 2..255),
            (level, class, 0..64),
            (SOL_SOCKET, SO_SNDBUF, 50_000..100_000),
            (SOL_SOCKET, SO_RCVBUF, 100_000..200_000),
            (SOL_TCP, TCP_KEEPIDLE, 100..999),
            (SOL_TCP, TCP_KEEPINTVL, 100..999),
            (SOL_TCP, TCP_KEEPCNT, 1..9),
            (SOL_TCP, TCP_USER_TIMEOUT, 20_000..99_000),
            (SOL_TCP, TCP_NOTSENT_LOWAT, 10_000..99_000),
        ];
        let (level, name, values) = options[self.random.usize(..if self.is_stream { 9 } else { 4 })].clone();
        // The lowest bits of the traffic class are ECN's.
        let value = self.random.i32(values) << if name == class && level != SOL_TCP { 2 } else { 0 };
        see!((level, name, self.s.set(level, name, value), self.s.get(level, name)));
    }

    fn hand_back(&mut self) {
        let (s, len) = (self.s, self.len());
        match self.random.u8(..if self.is_stream { 4 } else { 7 }) {
            0 => see!(s.syscall_write(&noise(len)), self.peer.recv(len)),
            1 if !self.unread.is_empty() => {
                see!(fork(|| see!(s.read(len))).wait());
                self.consume(len);
            }
            2 => see!(s.recvmsg(&[len], 128, MSG_ERRQUEUE | MSG_DONTWAIT)),
            4 => self.second_socket(),
            5 => self.provoke_error(),
            6 => {
                see!(s.disconnect(), s.write(b"nowhere"), s.connect(self.peer.address()));
                self.peer.reconnect(s.local().unwrap().introduce());
            }
            _ => see!(fork(|| ()).wait()),
        }
    }

    fn second_socket(&mut self) {
        let (s, second) = (self.s, socket(SOCK_DGRAM));
        see!([s, second].map(|it| it.set(SOL_SOCKET, SO_REUSEADDR, 1)), second.bind(s.local().unwrap()));
        if self.random.bool() {
            see!(second.connect(self.peer.address()));
        }
        self.peer.send(b"whose");
        let taken = second.recv(9, MSG_DONTWAIT);
        self.unread.extend(taken.is_err().then_some(5));
        // A socket that may share its port has no pipes.
        see!(taken, second.close(), s.set(SOL_SOCKET, SO_REUSEADDR, c_int::from(!scene().piped)));
    }

    /// Writes while the peer's port is closed.
    fn provoke_error(&mut self) {
        let (s, port, queues) = (self.s, self.peer.address().0.port(), c_int::from(self.random.bool()));
        let (level, name) = if scene().carries_ipv4() { (SOL_IP, IP_RECVERR) } else { (SOL_IPV6, IPV6_RECVERR) };
        if s.get(level, name) != Ok(queues) {
            see!(s.set(level, name, queues));
        }
        self.peer = Peer::listener();
        see!(s.write(b"lost"), s.await_ready(0), s.recvmsg(&[9], 128, MSG_ERRQUEUE), s.error());
        self.peer = Peer::on_port(SocketType::DGRAM, port).connect(s.local().unwrap());
    }

    fn settle(&mut self, check: fn(Fd, &Peer)) {
        while let Some(len) = self.unread.pop_front() {
            see!(self.s.read(len));
        }
        check(self.s, &self.peer);
    }
}
