//! Other processes that get the socket. Once it is ours alone, it must be promoted again.

use std::ffi::CString;

use super::prelude::*;
use crate::sys::descriptor::Stream;

cases![
    fork_shares_the_stream,
    fork_with_data_queued,
    fork_and_leave_it_to_the_child,
    fork_shares_datagrams,
    fork_then_connect,
    exec_family,
    exec_fails,
    exec_closes,
    by_vfork,
    by_posix_spawn,
    by_system,
    by_popen,
    spawns_beside_close_on_exec,
    spawn_by_a_duplicate,
    passed_to_a_child,
    passed_to_ourselves,
    passed_for_good,
];

/// Reads three bytes, and answers.
const ANSWER: &str = "read -N 3 word; printf '<%s>' $word";

fn answer_on(s: Fd) -> String {
    format!("{{ {ANSWER}; }} <&{0} >&{0}", s.0)
}

/// `child` must take three bytes and answer, between what we read and write ourselves.
#[track_caller]
fn lend(child: impl FnOnce(Fd)) {
    let (s, peer) = accepted();
    peer.send(b"abcdefghi");
    see!(s.read(3), s.write(b"ours "));
    child(s);
    see!(s.read(9), s.write(b" ours"), peer.recv(15));
    promoted(s, &peer);
}

fn fork_shares_the_stream() {
    lend(|s| see!(fork(|| see!(s.read(3), s.write(b"child"))).wait()));

    // While the child lives, the socket must work in both, however chatty the parent is.
    let ((s, peer), (gate, open)) = (accepted(), Fd::pipe());
    let child = fork(|| {
        gate.read(1).unwrap();
        ping_pong(s, &peer);
    });
    for _ in 0..6 {
        ping_pong(s, &peer);
        pause();
    }
    see!(open.write(b"x"), child.wait());
    promoted(s, &peer);
}

fn fork_with_data_queued() {
    let (s, peer) = narrow();
    peer.send(&noise(9000));
    see!(s.write(&noise(BACKLOG)), fork(|| ()).wait(), peer.recv(BACKLOG), s.recv(9000, MSG_WAITALL));
    promoted(s, &peer);
}

fn fork_and_leave_it_to_the_child() {
    let ((s, peer), (gate, open)) = (accepted(), Fd::pipe());
    let child = fork(|| {
        gate.read(1).unwrap();
        promoted(s, &peer);
    });
    see!(s.close(), open.write(b"x"), child.wait(), peer.rest());
}

fn fork_shares_datagrams() {
    let (s, peer) = udp();
    [b"one", b"two", b"end"].into_iter().for_each(|datagram| peer.send(datagram));
    see!(s.read(9), fork(|| see!(s.recv_from(9, 0), s.write(b"child"))).wait(), s.read(9), peer.recv(9));
    promoted(s, &peer);
}

fn fork_then_connect() {
    let (s, peer) = accepted();
    let child = fork(|| {
        accepted();
        udp();
    });
    see!(child.wait());
    promoted(s, &peer);
}

/// The process that holds the promoted connection is itself replaced.
fn exec_family() {
    for way in Exec::ALL {
        let listener = Peer::listener();
        let child = fork(|| {
            let (s, peer) = connect(socket(SOCK_STREAM), &listener);
            peer.send(b"abc");
            see!(way, s.write(b"ours "), peer.fd().fcntl(F_SETFD, 0));
            let script = format!("{}; read -t 4 -N 10 -u {} all; echo $all", answer_on(s), peer.fd().0);
            see!(exec(way, SHELL, &script));
        });
        see!(child.wait());
    }
}

fn exec_fails() {
    let (s, peer) = accepted();
    peer.send(b"unread");
    see!(exec(Exec::Ve, c"/nonexistent", ""), s.read(9));
    promoted(s, &peer);
}

fn exec_closes() {
    let (s, peer) = accepted();
    see!(s.fcntl(F_SETFD, FD_CLOEXEC), process::spawn(&format!("test -e /dev/fd/{}", s.0), None, false).wait());
    promoted(s, &peer);
}

fn by_vfork() {
    lend(|s| see!(unsound::vfork(&answer_on(s), None).wait()));
    lend(|s| see!(unsound::vfork(ANSWER, Some(s)).wait()));
}

fn by_posix_spawn() {
    lend(|s| see!(process::spawn(&answer_on(s), None, false).wait()));
    lend(|s| {
        s.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
        see!(process::spawn(ANSWER, Some(s), true).wait());
    });
}

fn command(s: Fd) -> CString {
    CString::new(format!("bash -c \"{}; echo done; exit 3\"", answer_on(s).replace('$', "\\$"))).unwrap()
}

fn by_system() {
    lend(|s| see!(process::system(&command(s))));
}

fn by_popen() {
    lend(|s| see!(Stream::popen(&command(s))));
}

/// The child gets none of these sockets, so none leaves its lane.
fn spawns_beside_close_on_exec() {
    let ((pipe, _), flows) = (Fd::pipe(), [accepted(), connected(), udp()]);
    for (s, peer) in &flows {
        s.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
        promoted(*s, peer);
    }
    let script = format!("test -e /dev/fd/{}", flows[0].0.0);
    see!(process::spawn(&script, None, false).wait(), process::spawn(&script, Some(pipe), true).wait());
    see!(process::system(c"exit 3"), Stream::popen(c"echo done"), unsound::vfork(&script, None).wait());
    flows.iter().for_each(|(s, peer)| in_lane(*s, peer));
}

/// One descriptor that stays open is enough.
fn spawn_by_a_duplicate() {
    lend(|s| {
        let twin = s.dup().unwrap();
        see!(s.fcntl(F_SETFD, FD_CLOEXEC), process::spawn(&answer_on(twin), None, false).wait());
    });
}

fn passed_to_a_child() {
    let (near, far) = Fd::unix_pair();
    let child = fork(|| {
        let s = far.recv_fd();
        far.read(1).unwrap();
        see!(s.read(9), s.write(b"child"));
    });
    let (s, peer) = accepted();
    peer.send(b"unread");
    see!(s.write(b"ours "), near.send_fd(s), s.close());
    near.write(b"x").unwrap();
    see!(child.wait(), peer.rest());
}

/// The receiver's socket is promoted once the sender has closed its own.
fn passed_for_good() {
    let (near, far) = Fd::unix_pair();
    for open in [accepted, udp] {
        let (s, peer) = open();
        peer.send(b"unread");
        see!(near.send_fd(s), s.close());
        let s = far.recv_fd();
        see!(s.read(9));
        promoted(s, &peer);
    }
}

fn passed_to_ourselves() {
    let (near, far) = Fd::unix_pair();
    for open in [accepted, udp] {
        let (s, peer) = open();
        peer.send(b"unread");
        see!(near.send_fd(s));
        let twin = far.recv_fd();
        see!(twin.read(9));
        [s, twin].into_iter().for_each(|s| in_kernel(s, &peer));
    }
}
