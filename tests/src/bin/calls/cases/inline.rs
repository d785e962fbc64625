//! System calls that do not pass through the C library, as rustix makes them, on a socket that is in a lane.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown};

use super::prelude::*;

cases![transfers, closed_and_reused, replaced, shut_down, made_non_blocking, polled, passed];

fn lent(fd: Fd) -> BorrowedFd<'static> {
    // SAFETY: a case closes its descriptors only once it has done with them.
    unsafe { BorrowedFd::borrow_raw(fd.0) }
}

fn read(s: Fd) -> rustix::io::Result<Bytes> {
    let mut buffer = vec![0; 99];
    rustix::io::read(lent(s), &mut buffer[..]).map(|len| Bytes::first(buffer, len))
}

fn transfers() {
    for open in [accepted, udp] {
        let (s, peer) = open();
        peer.send(b"unread");
        see!(read(s), rustix::io::write(lent(s), b"inline"), peer.recv(6));
        see!(during(|| read(s), || peer.send(b"later")));
        promoted(Fd(rustix::io::dup(lent(s)).unwrap().into_raw_fd()), &peer);
    }
}

fn closed_and_reused() {
    let (s, peer) = narrow();
    see!(s.write(&noise(BACKLOG)));
    // SAFETY: the case owns it.
    unsafe { rustix::io::close(s.0) };
    let files: Vec<_> = (0..=s.0).map(|_| Fd::file(b"")).collect();
    see!(files.contains(&s), s.write(b"in the file"), s.seek(SEEK_END), peer.rest());
}

fn replaced() {
    let ((s, peer), (pipe, feed)) = (accepted(), Fd::pipe());
    // SAFETY: the case owns it.
    let mut owned = unsafe { OwnedFd::from_raw_fd(s.0) };
    see!(s.write(b"last"), rustix::io::dup2(lent(feed), &mut owned), s.write(b"piped"), pipe.read(9), peer.rest());
}

fn shut_down() {
    let (s, peer) = accepted();
    see!(s.write(b"last"), rustix::net::shutdown(lent(s), Shutdown::Write), peer.rest(), s.send(b"more", MSG_NOSIGNAL));
}

fn made_non_blocking() {
    let (s, peer) = accepted();
    see!(rustix::io::ioctl_fionbio(lent(s), true), s.read(9), read(s));
    in_lane(s, &peer);
}

fn polled() {
    let (s, peer) = accepted();
    let wait = |tv_sec| {
        let mut entry = [PollFd::from_borrowed_fd(lent(s), PollFlags::IN)];
        (rustix::event::poll(&mut entry, Some(&Timespec { tv_sec, tv_nsec: 1000 })), entry[0].revents())
    };
    see!(wait(0), during(|| wait(4), || peer.send(b"later")), s.read(9));
    in_lane(s, &peer);
}

fn passed() {
    let ((s, peer), (near, far)) = (accepted(), Fd::unix_pair());
    let (mut space, fds) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [lent(s)]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    see!(rustix::net::sendmsg(lent(near), &[IoSlice::new(b"x")], &mut control, SendFlags::empty()));
    in_kernel(far.recv_fd(), &peer);
}
