//! Ways to reach a socket past the calls that the lane serves.

use super::prelude::*;
use crate::sys::descriptor::Stream;
use crate::sys::uring;

cases![
    stdio,
    standard_output,
    formatted,
    asynchronous,
    splice_both_ways,
    socket_into_a_pipe,
    positioned,
    by_syscall,
    closed_by_syscall,
    io_uring,
];

fn stdio() {
    let (s, peer) = accepted();
    peer.send(b"ours first\nsecond\n");
    see!(s.read(5), s.write(b"ours "));
    let (input, output) = (s.dup().unwrap().fdopen(c"r"), s.fdopen(c"w"));
    see!(input.line(), input.line(), output.put(c"stdio"), output.flush(), peer.recv(10));
    in_kernel(s, &peer);
    see!(output.put(c"at close"), input.close(), output.close(), peer.rest());
    let files: Vec<_> = (0..=s.0).map(|_| Fd::file(b"a file")).collect();
    see!(files.contains(&s), s.read(9));
}

fn standard_output() {
    let (s, peer) = accepted();
    let (transcript, output) = (Fd(1).dup().unwrap(), Stream::standard_output());
    s.dup2(Fd(1)).unwrap();
    in_kernel(s, &peer);
    let printed = (output.put(c"printed"), output.flush());
    transcript.dup2(Fd(1)).unwrap();
    see!(printed, peer.recv(7));
}

fn formatted() {
    let (s, peer) = accepted();
    see!(s.write(b"a "), s.dprintf(c"printed"), s.write(b" word"), peer.recv(14));
    in_kernel(s, &peer);
}

fn asynchronous() {
    let (s, peer) = accepted();
    see!(s.write(b"a "), s.aio_write(b"queued"), s.write(b" word"), peer.recv(13));
    in_kernel(s, &peer);
}

fn splice_both_ways() {
    let ((s, peer), (pipe, feed)) = (accepted(), Fd::pipe());
    peer.send(b"abcdefghi");
    see!(s.read(3), s.splice_to(feed, 3), s.read(9));
    promoted(s, &peer);
    see!(s.write(b"<"), pipe.splice_to(s, 9), s.write(b">"), peer.recv(5));
    promoted(s, &peer);
    see!(during(|| s.splice_to(feed, 9), || peer.send(b"later")), pipe.read(9));
    promoted(s, &peer);
}

fn socket_into_a_pipe() {
    let ((s, peer), (pipe, feed)) = (accepted(), Fd::pipe());
    peer.send(b"abcdef");
    see!(feed.sendfile(s, None, 3), pipe.read(9), s.read(9));
    promoted(s, &peer);
}

fn positioned() {
    let (s, peer) = accepted();
    peer.send(b"abc");
    see!(s.readv(&[1, 4], Some(0)), s.readv(&[1], Some(RWF_NOWAIT)), s.writev(&[b"d", b"ef"], Some(0)), peer.recv(3));
    see!(s.seek(SEEK_CUR));
    promoted(s, &peer);
}

fn by_syscall() {
    for open in [accepted, udp] {
        let (s, peer) = open();
        peer.send(b"unread");
        see!(s.syscall_read(9), s.syscall_write(b"raw"), peer.recv(3));
        promoted(s, &peer);
        let copy = s.syscall_dup().unwrap();
        promoted(copy, &peer);
        in_lane(s, &peer);
    }
}

fn closed_by_syscall() {
    let (s, peer) = narrow();
    see!(s.write(&noise(BACKLOG)), s.syscall_close(), peer.rest());
    let files: Vec<_> = (0..=s.0).map(|_| Fd::file(b"a file")).collect();
    see!(files.contains(&s), s.read(9));
}

/// Once a ring is used for a socket, all go to the kernel. Where the host allows no ring, they stay.
fn io_uring() {
    let ((s, peer), (other, other_peer), file) = (accepted(), udp(), Fd::file(b""));
    see!(uring::write(file, b"filed"), file.read(9));
    undisturbed(s, &peer);
    see!(s.write(b"a "));
    let ringed = uring::write(s, b"ringed");
    see!(ringed.unwrap_or_else(|| s.write(b"ringed")), s.write(b" word"), peer.recv(13));
    let check = if ringed.is_some() { in_kernel } else { undisturbed };
    check(s, &peer);
    check(other, &other_peer);
}
