//! Duplicates, flags, and programs that trample on descriptors that they know nothing of.

use super::prelude::*;

cases![
    duplicates,
    duplicate_onto_itself,
    replaced,
    number_reused,
    non_blocking,
    lowest_number,
    closing_a_range,
    closing_the_unknown,
    replacing_the_unknown,
];

fn duplicates() {
    let (s, peer) = accepted();
    let by_fcntl = |command| Fd(s.fcntl(command, 40).unwrap() as c_int);
    let copies = [
        s.dup().unwrap(),
        s.dup2(Fd(30)).unwrap(),
        s.dup3(Fd(31), O_CLOEXEC).unwrap(),
        by_fcntl(F_DUPFD),
        by_fcntl(F_DUPFD_CLOEXEC),
    ];
    peer.send(b"abcde");
    see!(s.close(), s.read(1), s.close());
    for copy in copies {
        see!(copy.fcntl(F_GETFD, 0), copy.ready(), copy.read(1), copy.write(b"x"), peer.recv(1));
    }
    copies[1..].iter().for_each(|copy| see!(copy.close()));
    in_lane(copies[0], &peer);
    see!(copies[0].close(), peer.rest());
}

fn duplicate_onto_itself() {
    let (s, peer) = accepted();
    see!(s.dup2(s), s.dup3(s, 0), s.dup2(Fd(-1)), s.fcntl(F_SETFD, FD_CLOEXEC), s.fcntl(F_GETFD, 0));
    in_lane(s, &peer);
    see!(Fd(99).dup2(s));
    promoted(s, &peer);
}

fn replaced() {
    let ((first, first_peer), (second, second_peer)) = (narrow(), accepted());
    see!(first.write(&noise(BACKLOG)), second.dup2(first), first_peer.rest());
    // Else its delayed ACK of our FIN could reach the kernel during the next check.
    drop(first_peer);
    promoted(first, &second_peer);
    let file = Fd::file(b"a file");
    see!(file.dup2(first), first.read(9), first.recv(9, 0));
    in_lane(second, &second_peer);
}

fn number_reused() {
    let (s, peer) = accepted();
    see!(s.close(), peer.rest());
    let files: Vec<_> = (0..=s.0).map(|_| Fd::file(b"a file")).collect();
    see!(files.contains(&s), s.read(9), s.ready(), s.close());
    accepted();
}

fn non_blocking() {
    let (s, peer) = accepted();
    let copy = s.dup().unwrap();
    let ways: [&dyn Fn(bool); 3] = [
        &|on| see!(s.fcntl(F_SETFL, if on { O_NONBLOCK } else { 0 })),
        &|on| see!(s.fcntl64(F_SETFL, if on { O_NONBLOCK } else { 0 })),
        &|on| see!(s.ioctl(FIONBIO, on.into())),
    ];
    for set in ways {
        set(true);
        see!(copy.fcntl(F_GETFL, 0), copy.read(9), copy.recv(9, MSG_WAITALL));
        set(false);
        see!(copy.fcntl(F_GETFL, 0), during(|| copy.read(9), || peer.send(b"waited")));
    }
    in_lane(s, &peer);
}

/// POSIX gives out the lowest free number, so sidelane's own descriptors must not be among the low ones.
fn lowest_number() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    see!(epoll.wait(1), s.0, epoll.0.0, [(); 20].map(|()| Fd::file(b"").0));
    in_lane(s, &peer);
}

fn closing_a_range() {
    let (s, peer) = narrow();
    see!(s.close_range(s.0 as u32, CLOSE_RANGE_CLOEXEC), s.fcntl(F_GETFD, 0));
    in_lane(s, &peer);
    see!(s.write(&noise(BACKLOG)), s.close_range(s.0 as u32, 0), s.read(1), peer.rest());
}

fn closing_the_unknown() {
    let (s, peer) = accepted();
    let above = Fd(s.max(peer.fd()).0 + 1);
    see!(above.close_range(u32::MAX, 0));
    in_lane(s, &peer);
    above.closefrom();
    in_lane(s, &peer);
    see!((above.0..4096).filter(|&number| Fd(number).close().is_ok()).count());
    in_lane(s, &peer);
    accepted();
}

fn replacing_the_unknown() {
    let (s, peer) = accepted();
    let file = Fd::file(b"");
    let numbers = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let open: Vec<_> = numbers.map(|name| Fd(name.to_str().unwrap().parse().unwrap())).collect();
    let unknown: Vec<_> = open.into_iter().filter(|fd| fd.0 > 2 && ![s, peer.fd(), file].contains(fd)).collect();
    see!(unknown.iter().all(|&fd| file.dup2(fd) == Ok(fd)), during(|| s.read(9), || peer.send(b"still")));
    in_lane(s, &peer);
    see!(file.seek(SEEK_END), unknown.iter().all(|fd| fd.write(b"x") == Ok(1) && fd.close().is_ok()));
    see!(s.close(), peer.rest());
}
