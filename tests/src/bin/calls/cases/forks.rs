//! A fork leaves every socket in its lane, until the child has a use for it.

use super::prelude::*;

cases![
    unused,
    uses_one_of_many,
    closed_by_an_exec,
    kept_across_an_exec,
    grandchild_uses_it,
    child_waits_on_the_set,
    set_outlives_the_parents_descriptors,
    deleted_by_the_parent,
    child_changes_the_socket,
    place_is_taken_by_another,
    parent_is_killed,
];

/// Flows of every kind, with the counters watched from here on.
fn flows() -> [(Fd, Peer); 3] {
    let flows = [accepted(), connected(), udp()];
    flows.iter().for_each(|(s, peer)| promoted(*s, peer));
    flows
}

/// Runs `work` in a child, once the parent has done `first`.
fn fork_after(first: impl FnOnce(), work: impl FnOnce()) -> String {
    let (gate, open) = Fd::pipe();
    let child = fork(|| {
        gate.read(1).unwrap();
        work();
    });
    first();
    open.write(b"x").unwrap();
    child.wait()
}

fn unused() {
    let flows = flows();
    let epoll = Epoll::of(flows[0].0, EPOLLIN);
    see!(fork(|| ()).wait(), fork(|| see!(flows[0].0.close(), flows[2].0.close(), epoll.0.close())).wait());
    see!(fork_after(|| flows.iter().for_each(|(s, peer)| in_lane(*s, peer)), || ()));
    flows.iter().for_each(|(s, peer)| in_lane(*s, peer));
}

fn uses_one_of_many() {
    let [(used, peer), others @ ..] = flows();
    let (done, tell) = Fd::pipe();
    let (gate, open) = Fd::pipe();
    peer.send(b"unread");
    let child = fork(|| see!(used.read(9), used.write(b"child"), tell.write(b"x"), gate.read(1)));
    done.read(1).unwrap();
    peer.recv(5).unwrap();
    pause();
    // The child lives, so a flow that had left its lane could not be back.
    others.iter().for_each(|(s, peer)| undisturbed(*s, peer));
    in_kernel(used, &peer);
    open.write(b"x").unwrap();
    see!(child.wait());
    promoted(used, &peer);
}

fn closed_by_an_exec() {
    let flows = flows();
    flows.iter().for_each(|(s, _)| see!(s.fcntl(F_SETFD, FD_CLOEXEC)));
    see!(fork(|| see!(exec(Exec::Ve, SHELL, &format!("test -e /dev/fd/{}", flows[0].0.0)))).wait());
    flows.iter().for_each(|(s, peer)| in_lane(*s, peer));
}

fn kept_across_an_exec() {
    let (s, peer) = accepted();
    peer.send(b"abc");
    see!(s.fcntl(F_SETFD, FD_CLOEXEC));
    let script = format!("read -N 3 -u {0} word; printf '<%s>' $word >&{0}", s.0);
    see!(fork(|| see!(s.fcntl(F_SETFD, 0), exec(Exec::Ve, SHELL, &script))).wait(), peer.recv(5));
    promoted(s, &peer);
}

fn grandchild_uses_it() {
    for open in [accepted, udp] {
        let (s, peer) = open();
        peer.send(b"unread");
        let child = fork(|| {
            let (own, its_peer) = accepted();
            see!(fork(|| see!(s.read(9), s.write(b"far"), own.write(b"near"))).wait(), its_peer.recv(4));
        });
        see!(child.wait(), peer.recv(3));
        promoted(s, &peer);
    }
}

fn child_waits_on_the_set() {
    let (s, peer) = accepted();
    let inner = Epoll::of(s, EPOLLIN);
    let outer = Epoll::of(inner.0, EPOLLIN);
    let waits: [&dyn Fn(); 3] =
        [&|| see!(inner.wait(FOREVER)), &|| see!(outer.wait(FOREVER)), &|| see!(poll(&[(inner.0, POLLIN)], FOREVER))];
    for wait in waits {
        see!(fork_after(|| peer.send(b"news"), wait), inner.wait(0), s.read(9), inner.wait(0));
        promoted(s, &peer);
    }
}

fn set_outlives_the_parents_descriptors() {
    for closes_set in [false, true] {
        let (s, peer) = accepted();
        let epoll = Epoll::of(s, EPOLLIN);
        let close = || {
            see!(if closes_set { epoll.0.close() } else { s.close() });
            peer.send(b"news");
        };
        see!(fork_after(close, || see!(epoll.wait(FOREVER), s.read(9))));
    }
}

/// The set is shared, and the child must not put back what the parent has taken out.
fn deleted_by_the_parent() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    peer.send(b"unread");
    see!(fork_after(|| see!(epoll.delete(s)), || see!(s.read(3), epoll.wait(0))), epoll.wait(0), s.read(9));
}

fn child_changes_the_socket() {
    let (s, _peer) = accepted();
    see!(fork(|| see!(s.fcntl(F_SETFL, O_NONBLOCK))).wait(), s.read(9));
    let (s, peer) = accepted();
    see!(s.write(b"last"), fork(|| see!(s.shutdown(SHUT_WR))).wait(), peer.rest());
}

/// The child asks for a socket that has long left its lane.
fn place_is_taken_by_another() {
    let ((s, peer), mut next) = (accepted(), None);
    let replace = || {
        see!(s.close());
        next = Some(accepted());
    };
    see!(fork_after(replace, || see!(s.local().is_ok())));
    let (next, its_peer) = next.unwrap();
    see!(peer.rest());
    pause();
    undisturbed(next, &its_peer);
}

fn parent_is_killed() {
    let (listener, (done, tell)) = (Peer::listener(), Fd::pipe());
    let parent = fork(|| {
        let ((s, peer), (gate, open)) = (connect(socket(SOCK_STREAM), &listener), Fd::pipe());
        let epoll = Epoll::of(s, EPOLLIN);
        s.write(b"parent ").unwrap();
        let _orphan = fork(|| {
            open.close().unwrap();
            gate.read(1).unwrap();
            pause();
            peer.send(b"news");
            see!(epoll.wait(FOREVER), s.read(9), s.write(b"child"), peer.recv(12));
        });
        signal::kill(SIGKILL);
    });
    tell.close().unwrap();
    done.read(1).unwrap();
    see!(parent.wait());
}
