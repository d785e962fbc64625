//! `epoll`.

use std::collections::BTreeSet;
use std::thread;

use super::prelude::*;

cases![
    level,
    edge,
    edge_for_writing,
    one_shot,
    exclusive,
    peer_hangs_up,
    peer_resets,
    refusals,
    registered_before_promotion,
    two_sets,
    duplicated_set,
    duplicated_socket,
    closed_socket,
    changed_during_a_wait,
    takes_turns,
    takes_turns_with_kernel_descriptors,
    few_ready_among_many,
    beside_kernel_descriptors,
    set_in_a_poll,
    set_in_a_set,
    across_hand_back,
];

fn level() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    see!(epoll.wait(0), during(|| epoll.wait(FOREVER), || peer.send(b"ab")), epoll.wait(0));
    see!(s.read(1), epoll.pwait(FOREVER, &[]), epoll.pwait2(FOREVER, &[]));
    see!(epoll.modify(s, EPOLLIN | EPOLLOUT, u64::MAX), epoll.wait(0), s.read(1), epoll.wait(0));
    see!(epoll.delete(s), epoll.wait(0), epoll.add(s, EPOLLOUT | EPOLLWRNORM, 3), epoll.wait(0));
    in_lane(s, &peer);
}

fn edge() {
    let (s, peer) = accepted();
    peer.send(b"before");
    let epoll = Epoll::of(s, EPOLLIN | EPOLLET);
    see!(epoll.wait(0), epoll.wait(0), s.read(1), epoll.wait(0));
    see!(during(|| epoll.wait(FOREVER), || peer.send(b"more")), epoll.wait(0));
    see!(epoll.modify(s, EPOLLIN | EPOLLOUT | EPOLLET, 2), epoll.wait(0), epoll.wait(0), s.read(99), epoll.wait(0));
    see!(epoll.modify(s, EPOLLIN | EPOLLET, 3));
    peer.send(b"read before the wait");
    see!(s.read(99), epoll.wait(0));
    in_lane(s, &peer);
}

fn edge_for_writing() {
    let (s, peer) = narrow();
    let epoll = Epoll::of(s, EPOLLOUT | EPOLLET);
    see!(epoll.wait(0), s.write(b"x"), peer.recv(1), epoll.wait(10));
    let queued = fill(s);
    see!(epoll.wait(0), during(|| epoll.wait(FOREVER), || assert_eq!(peer.recv(queued).unwrap().0.len(), queued)));
    in_lane(s, &peer);
}

fn one_shot() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN | EPOLLONESHOT);
    see!(during(|| epoll.wait(FOREVER), || peer.send(b"a")), epoll.wait(0));
    peer.send(b"b");
    see!(epoll.wait(0), epoll.add(s, EPOLLIN, 2), epoll.modify(s, EPOLLIN | EPOLLONESHOT, 3));
    see!(epoll.wait(0), epoll.wait(0), s.read(9));
    in_lane(s, &peer);
    peer.reset();
    see!(epoll.wait(10));
}

fn exclusive() {
    let (s, peer) = accepted();
    let sets = [(); 2].map(|()| Epoll::of(s, EPOLLIN | EPOLLEXCLUSIVE));
    see!(sets[0].modify(s, EPOLLIN, 1), Epoll::new().add(s, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT, 1));
    // One or more are woken: which is not promised.
    let (woken, wake) = Fd::pipe();
    thread::scope(|scope| {
        for set in sets {
            set.add(woken, EPOLLIN, 2).unwrap();
            scope.spawn(move || set.wait(FOREVER).and_then(|_| wake.write(b"x")).unwrap());
        }
        pause();
        peer.send(b"one");
    });
    see!(s.read(9));
    in_lane(s, &peer);
}

fn peer_hangs_up() {
    let (s, peer) = accepted();
    let sets = [EPOLLRDHUP, EPOLLIN | EPOLLRDHUP | EPOLLET, EPOLLIN, 0].map(|events| Epoll::of(s, events));
    peer.send(b"last");
    see!(sets.map(|set| set.wait(0)), during(|| sets[0].wait(FOREVER), || peer.shutdown()));
    see!(sets.map(|set| set.wait(0)), s.read(9), s.read(9), sets.map(|set| set.wait(0)));
    stayed();
    see!(s.shutdown(SHUT_WR), sets[3].wait(FOREVER), sets[2].wait(0));
}

fn peer_resets() {
    let (s, peer) = accepted();
    let (nothing, all) = (Epoll::of(s, 0), Epoll::of(s, EPOLLIN | EPOLLOUT | EPOLLRDHUP));
    see!(during(|| nothing.wait(FOREVER), || peer.reset()), all.wait(0), s.error(), all.wait(0));
}

fn refusals() {
    let (s, peer) = accepted();
    let epoll = Epoll::new();
    see!(epoll.modify(s, EPOLLIN, 1), epoll.delete(s), epoll.add(s, EPOLLOUT, 1), epoll.add(s, EPOLLIN, 2));
    see!(
        epoll.modify(s, EPOLLIN | EPOLLEXCLUSIVE, 1),
        epoll.wait_for(0, 0),
        epoll.wait(0),
        epoll.delete(s),
        epoll.delete(s)
    );
    see!(Epoll(Fd(99)).add(s, EPOLLIN, 1), Epoll(Fd::pipe().0).add(s, EPOLLIN, 1), Epoll(s).wait(0));
    promoted(s, &peer);
}

fn registered_before_promotion() {
    let s = socket(SOCK_STREAM);
    let (level, edge) = (Epoll::of(s, EPOLLIN), Epoll::of(s, EPOLLIN | EPOLLET));
    let spent = Epoll::of(s, EPOLLOUT | EPOLLONESHOT);
    see!(level.wait(0), edge.wait(0), spent.wait(0));
    let (s, peer) = connect(s, &Peer::listener());
    see!(level.wait(0), during(|| level.wait(FOREVER), || peer.send(b"x")), edge.wait(0), spent.wait(0), s.read(1));
    in_lane(s, &peer);
}

fn two_sets() {
    let (s, peer) = accepted();
    let [first, second] = [(); 2].map(|()| Epoll::of(s, EPOLLIN | EPOLLET));
    peer.send(b"a");
    see!(first.wait(0), second.wait(0), first.0.close(), first.wait(0));
    let third = Epoll::new();
    peer.send(b"b");
    see!(third.wait(0), second.wait(0), s.read(9));
    in_lane(s, &peer);
}

fn duplicated_set() {
    let (s, peer) = accepted();
    let epoll = Epoll::new();
    let copy = Epoll(Fd(epoll.0.fcntl(F_DUPFD_CLOEXEC, 3).unwrap() as c_int));
    see!(copy.add(s, EPOLLIN, 1), epoll.add(s, EPOLLIN, 2), during(|| epoll.wait(FOREVER), || peer.send(b"x")));
    see!(epoll.0.close(), copy.wait(0), s.read(1));
    in_lane(s, &peer);
}

/// An entry belongs to a descriptor's number, but lasts as long as any duplicate.
fn duplicated_socket() {
    let (s, peer) = accepted();
    let (epoll, copy) = (Epoll::of(s, EPOLLIN), s.dup().unwrap());
    peer.send(b"x");
    see!(epoll.delete(copy), epoll.add(copy, EPOLLIN, 2), epoll.wait(0), s.close(), epoll.wait(0), epoll.delete(s));
    see!(copy.read(1));
    in_lane(copy, &peer);
}

fn closed_socket() {
    let ((s, _peer), (other, other_peer)) = (accepted(), accepted());
    let epoll = Epoll::of(s, EPOLLOUT);
    see!(s.close(), epoll.wait(0), other.dup2(s), epoll.wait(0), epoll.add(s, EPOLLOUT, 2), epoll.wait(0));
    promoted(s, &other_peer);
}

fn changed_during_a_wait() {
    let (s, peer) = accepted();
    let epoll = Epoll::new();
    see!(during(|| epoll.wait(FOREVER), || epoll.add(s, EPOLLOUT, 1).unwrap()), epoll.modify(s, EPOLLIN, 2));
    see!(during(|| epoll.wait(FOREVER), || epoll.modify(s, EPOLLOUT, 3).unwrap()), epoll.delete(s));
    let add_then_send = || {
        epoll.add(s, EPOLLIN, 4).unwrap();
        pause();
        peer.send(b"x");
    };
    see!(during(|| epoll.wait(FOREVER), add_then_send), s.read(1));
    let delete_then_send = || {
        epoll.delete(s).unwrap();
        peer.send(b"y");
    };
    see!(during(|| epoll.wait(150), delete_then_send), s.read(1));
    in_lane(s, &peer);
}

fn crowd(count: u64, epoll: Epoll) -> Vec<(Fd, Peer)> {
    let listener = Peer::listener();
    let pairs: Vec<_> = (0..count).map(|_| connect(socket(SOCK_STREAM), &listener)).collect();
    pairs.iter().zip(0..).for_each(|((s, _), tag)| epoll.add(*s, EPOLLIN, tag).unwrap());
    pairs
}

fn takes_turns() {
    let epoll = Epoll::new();
    let pairs = crowd(6, epoll);
    pairs.iter().for_each(|(_, peer)| peer.send(b"x"));
    see!((0..3).flat_map(|_| epoll.wait_for(2, 0).unwrap()).map(|(tag, _)| tag).collect::<BTreeSet<_>>());
    stayed();
}

fn takes_turns_with_kernel_descriptors() {
    let epoll = Epoll::new();
    let pairs = crowd(6, epoll);
    pairs.iter().for_each(|(_, peer)| peer.send(b"x"));
    for (tag, (pipe, feed)) in (10..13).map(|tag| (tag, Fd::pipe())) {
        see!(feed.write(b"x"), epoll.add(pipe, EPOLLIN, tag));
    }
    see!((0..4).flat_map(|_| epoll.wait_for(4, 0).unwrap()).map(|(tag, _)| tag).collect::<BTreeSet<_>>());
    stayed();
}

fn few_ready_among_many() {
    let epoll = Epoll::new();
    let pairs = crowd(40, epoll);
    [3, 17, 39].into_iter().for_each(|at| pairs[at].1.send(b"x"));
    see!(epoll.wait(0), pairs[17].0.read(1), epoll.wait(0));
    stayed();
}

fn beside_kernel_descriptors() {
    let ((s, peer), (pipe, feed)) = (accepted(), Fd::pipe());
    let epoll = Epoll::of(s, EPOLLIN);
    see!(epoll.add(pipe, EPOLLIN, 2), during(|| epoll.wait(FOREVER), || assert_eq!(feed.write(b"x"), Ok(1))));
    peer.send(b"busy");
    // Even with room for one event, neither starves the other.
    see!([1, 2, 1, 2].map(|tag| (0..100_000).any(|_| epoll.wait_for(1, 0).unwrap()[0].0 == tag)));
    see!(s.read(9), epoll.wait(0));
    in_lane(s, &peer);
}

fn set_in_a_poll() {
    let (s, peer) = accepted();
    let epoll = Epoll::of(s, EPOLLIN);
    see!(epoll.0.ready(), during(|| epoll.0.await_ready(POLLIN), || peer.send(b"x")), epoll.wait(0), s.read(1));
    see!(epoll.0.ready(), during(|| select([&[epoll.0], &[], &[]], 4000), || peer.send(b"y")), s.read(1));
    in_lane(s, &peer);
}

fn set_in_a_set() {
    let (s, peer) = accepted();
    let inner = Epoll::of(s, EPOLLIN);
    let outer = Epoll::of(inner.0, EPOLLIN);
    see!(outer.wait(0), during(|| outer.wait(4000), || peer.send(b"x")), inner.wait(0), s.read(1), outer.wait(0));
    in_lane(s, &peer);
}

fn across_hand_back() {
    let (s, peer) = accepted();
    let sets = [EPOLLIN, EPOLLIN | EPOLLET, EPOLLIN | EPOLLONESHOT].map(|events| Epoll::of(s, events));
    let (spent, deleted) = (Epoll::of(s, EPOLLOUT | EPOLLONESHOT), Epoll::of(s, EPOLLOUT));
    see!(spent.wait(0), deleted.delete(s), sets[0].modify(s, EPOLLIN | EPOLLOUT, 2));
    peer.send(b"unread");
    see!(fork(|| ()).wait(), sets.map(|set| set.wait(0)), spent.wait(0), deleted.wait(0), s.read(9));
    promoted(s, &peer);
    peer.send(b"again");
    see!(sets.map(|set| set.wait(0)), spent.wait(0), deleted.wait(0));
}
