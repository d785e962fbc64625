//! The group ring: what is written once reaches each lane that is owed it, in order with all else.

use std::collections::VecDeque;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use fastrand::Rng;
use rustix::io::Errno;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect};
use sidelane_flow::Mode;
use sidelane_flow::note::{self, Note};
use sidelane_ring::{Descriptors, Rings, Sleep};
use sidelane_testbed::eventually;
use sidelane_xdp::Groups;
use sidelane_xdp::groups::{Audience, Channel, Post, Reader};

use crate::rig::{Lane, PATIENCE, Rig, V4, can_read, in_each_mode, index_of, transport};

struct Feed {
    groups: Groups,
    ring: OwnedFd,
    sender: UdpSocket,
    /// Each lane's post, and its own ring.
    posts: Vec<(Post, OwnedFd)>,
    rig: Rig,
}

fn group(number: usize) -> SocketAddr {
    ([239, 18, 0, number as u8], 7000).into()
}

/// A payload that no other number has, of any length up to `most`.
fn payload(number: u32, most: usize) -> Vec<u8> {
    let mut random = Rng::with_seed(number.into());
    let len = random.usize(12..=most);
    number.to_be_bytes().into_iter().chain(std::iter::repeat_with(|| random.u8(..))).take(len).collect()
}

/// The next payload in a lane, and the latch in its note if it is a group's.
fn receive(lane: &mut Lane) -> Option<(Option<u32>, Vec<u8>)> {
    let frame = lane.rx.receive()?.bytes;
    let latch = Note::of(frame).map(|note| note.latch);
    Some((latch, transport(&frame[..frame.len() - latch.map_or(0, |_| note::LEN)]).1[8..].to_vec()))
}

impl Feed {
    fn new(rig: Rig) -> Self {
        let (server, client, index) = (&rig.network.server, &rig.network.client, index_of(&rig.network.server));
        let (mut groups, ring) = (Groups::load_blind().unwrap(), sidelane_xdp::group_ring().unwrap());
        groups.share_by(ring.try_clone().unwrap()).unwrap();
        let hooker = groups.hooker().unwrap();
        groups.hooks.insert(index, server.run(|| hooker.attach(index)).unwrap());
        let sender = client.run(|| UdpSocket::bind((client.ipv4(), 0)).unwrap());
        Self { groups, ring, sender, posts: Vec::new(), rig }
    }

    /// A lane that has the group ring, and a member in it.
    fn lane(&mut self) -> (Lane, Reader) {
        let Rig { interface, network } = &mut self.rig;
        let (grant, fds) = network.server.run(|| interface.open_lane()).unwrap();
        let (fds, ring) = (Descriptors::new(fds, |fd| fd).unwrap(), self.ring.try_clone().unwrap());
        let Rings { rx, tx, watch } = sidelane_ring::map(&grant, fds, Some(ring)).unwrap();
        let inlet = interface.inlet(grant.lane).unwrap();
        let (own, post) = (inlet[0].try_clone().unwrap(), self.groups.open_post(inlet).unwrap());
        let reader = Reader { cookie: 0, post: post.number, latch: interface.new_latch(false).unwrap() as u16 };
        self.posts.push((post, own));
        (Lane { grant, rx, tx, watch }, reader)
    }

    fn seat(&mut self, number: usize, readers: &[Reader]) {
        let channel = Channel { group: group(number), interface: index_of(&self.rig.network.server) };
        let audience = Audience { readers: readers.to_vec(), is_open: true, ..Audience::default() };
        self.groups.tables.set_audience(channel, None, Some(&audience)).unwrap();
    }

    /// In `tc` mode it returns once the ingress program has had it, as a veth runs that within the send.
    fn send(&self, number: usize, payload: &[u8]) {
        self.sender.send_to(payload, group(number)).unwrap();
    }

    /// Whether the group ring has these bytes, and whether each lane's own has.
    fn places(&self, bytes: &[u8]) -> (bool, Vec<bool>) {
        (can_read(self.ring.as_fd(), bytes), self.posts.iter().map(|(_, own)| can_read(own.as_fd(), bytes)).collect())
    }
}

#[test]
fn a_datagram_is_written_once_and_a_stopped_lane_keeps_its_own() {
    in_each_mode(|rig| {
        let mut feed = Feed::new(rig);
        let (mut lanes, readers): (Vec<_>, Vec<_>) = (0..3).map(|_| feed.lane()).unzip();
        feed.seat(0, &readers);
        let owed = |reader: usize, number| Some((Some(readers[reader].latch.into()), payload(number, 1400)));
        // Twice as much as the group ring holds.
        let (count, barrier) = (6000, feed.rig.barrier());
        for number in 0..count {
            feed.send(0, &payload(number, 1400));
            barrier();
            for (at, lane) in lanes.iter_mut().enumerate().skip(1) {
                assert_eq!([receive(lane), receive(lane)], [owed(at, number), None]);
                lane.rx.recycle();
            }
            if [0, 500, count - 1].contains(&number) {
                assert_eq!(feed.places(&payload(number, 1400)), (true, vec![number == 500, false, false]));
            }
        }
        let kept = Vec::from_iter(std::iter::from_fn(|| receive(&mut lanes[0])));
        assert_eq!(kept.len() as u32 + lanes[0].rearm(readers[0].latch.into()), count);
        assert!(kept.len() > 1000 && kept.into_iter().zip(0..).all(|(got, number)| Some(got) == owed(0, number)));

        lanes[0].rx.recycle();
        feed.send(0, &payload(count, 1400));
        barrier();
        assert_eq!(receive(&mut lanes[0]), owed(0, count));
        assert_eq!(feed.places(&payload(count, 1400)), (true, vec![false; 3]));
    });
}

#[test]
fn a_lane_that_is_closed_while_it_is_stopped_loses_nothing() {
    let mut feed = Feed::new(Rig::new(Mode::Tc));
    let ((mut first, reader), (mut stopped, other)) = (feed.lane(), feed.lane());
    feed.seat(0, &[reader, other]);
    (0..10).for_each(|number| feed.send(0, &payload(number, 1400)));
    feed.posts.pop();
    feed.rig.interface.close_lane(stopped.grant.lane);

    let (mut next, successor) = feed.lane();
    feed.seat(0, &[reader, successor]);
    for number in 10..1000 {
        feed.send(0, &payload(number, 1400));
        [&mut first, &mut next].into_iter().for_each(|lane| while receive(lane).is_some() {});
    }
    assert!((0..10).all(|number| receive(&mut stopped).unwrap().1 == payload(number, 1400)));
    drop(stopped);
    let inlet = || feed.rig.interface.inlet(next.grant.lane).unwrap();
    assert!(
        eventually(PATIENCE, || feed.groups.open_post(inlet()).unwrap().number == other.post),
        "its post stays taken"
    );
}

/// Whoever has the ring mapped can tell where a datagram will lie, and what the records of later laps will be tagged with.
#[test]
fn an_old_payload_is_never_taken_for_a_record() {
    let mut feed = Feed::new(Rig::new(Mode::Tc));
    let (mut lanes, readers): (Vec<_>, Vec<_>) = (0..2).map(|_| feed.lane()).unzip();
    feed.seat(0, &readers);
    // The first payload begins 6 bytes before the ring's second line. Its lines have the tags of many uses of that block.
    let record =
        |line: u64| [&((line << 15) | (2 * line)).to_ne_bytes()[..], &[0xff; 4], &[100, 0, 1, 0], &[0; 112]].concat();
    let forged = [vec![0; 6 + 64], (1..=10).flat_map(record).collect()].concat();
    // Each of the others takes two lines.
    for payload in [forged].into_iter().chain((0..2000).map(|number| payload(number, 12))) {
        feed.send(0, &payload);
        for lane in &mut lanes {
            assert_eq!(Vec::from_iter((0..2).filter_map(|_| Some(receive(lane)?.1))), [&payload[..]]);
        }
    }
}

#[test]
fn no_lane_can_write_it() {
    let ring = sidelane_xdp::group_ring().unwrap();
    // SAFETY: the kernel chooses the address, and the page is never touched.
    unsafe {
        let map = |access| mmap(std::ptr::null_mut(), 4096, access, MapFlags::SHARED, &ring, 0);
        assert_eq!(map(ProtFlags::WRITE), Err(Errno::PERM));
        assert_eq!(mprotect(map(ProtFlags::READ).unwrap(), 4096, MprotectFlags::WRITE), Err(Errno::ACCESS));
    }
}

/// Lanes with overlapping groups, a second member and a flow of their own read, sleep and close their latches at random.
#[test]
fn each_lane_gets_what_it_is_owed_in_the_order_of_arrival() {
    const AUDIENCES: [&[usize]; 5] = [&[0, 1, 2, 3], &[1, 0], &[2, 3], &[1], &[2, 4, 1]];
    let (mut feed, mut random) = (Feed::new(Rig::new(Mode::Tc)), Rng::with_seed(1));
    let (mut lanes, mut readers): (Vec<_>, Vec<_>) = (0..4).map(|_| feed.lane()).unzip();
    readers.push(Reader { latch: feed.rig.interface.new_latch(false).unwrap() as u16, ..readers[2] });
    for (number, members) in AUDIENCES.iter().enumerate() {
        feed.seat(number, &Vec::from_iter(members.iter().map(|member| readers[*member])));
    }
    let flows = Vec::from_iter(lanes.iter().map(|lane| feed.rig.udp(V4, lane)));
    let (mut owed, mut asleep, mut current) = (vec![VecDeque::new(); 4], [false; 4], 0);
    for number in 0..100_000 {
        let (at, payload) = (random.usize(..4), payload(number, if number % 8 == 0 { 1400 } else { 100 }));
        let (lane, latch) = (&mut lanes[at], u32::from(readers[at].latch));
        match random.u8(..100) {
            0..4 => current = random.usize(..AUDIENCES.len()),
            4..6 => {
                flows[at].peer.send(&payload).unwrap();
                owed[at].push_back((None, payload));
            }
            6 => _ = lane.watch.latch(latch).unwrap().fetch_add(1, SeqCst),
            7..14 => _ = lane.rearm(latch),
            14..18 => {
                asleep[at] = lane.rx.arm(Sleep::InEpoll);
                assert_eq!(asleep[at], owed[at].is_empty());
            }
            // The first lane dozes for long stretches.
            18..50 if at == 0 && number % 8000 < 2000 => {}
            18..50 => {
                assert!(!asleep[at] || owed[at].is_empty() || lane.sleep(Sleep::InEpoll, PATIENCE), "nothing woke it");
                asleep[at] &= owed[at].is_empty();
                for _ in 0..random.usize(..16) {
                    assert_eq!(lane.watch.has_backlog(), !owed[at].is_empty());
                    assert_eq!(receive(lane), owed[at].pop_front(), "at step {number}");
                }
                lane.rx.recycle();
            }
            _ => {
                for reader in AUDIENCES[current].iter().map(|member| readers[*member]) {
                    let (at, latch) = (usize::from(reader.post), u32::from(reader.latch));
                    owed[at].extend((lanes[at].count(latch) == 0).then(|| (Some(latch), payload.clone())));
                }
                feed.send(current, &payload);
            }
        }
    }
}

/// Each sender is on a CPU of its own, and never so far ahead that a ring could fill.
#[test]
fn two_cpus_write_while_the_lanes_read_and_sleep() {
    const COUNT: u32 = 30_000;
    let mut feed = Feed::new(Rig::new(Mode::Tc));
    let (lanes, readers): (Vec<_>, Vec<_>) = (0..3).map(|_| feed.lane()).unzip();
    feed.seat(0, &readers);
    let (read, Rig { network, .. }) = (<[[AtomicU32; 2]; 3]>::default(), &feed.rig);
    thread::scope(|scope| {
        for (sender, host) in [&network.client, &network.server].into_iter().enumerate() {
            let (socket, read) = (&feed.sender, &read);
            let send = move |number| {
                let has_room = || read.iter().all(|counts| number < counts[sender].load(SeqCst) + 300);
                assert!(eventually(PATIENCE, has_room), "a lane has stopped");
                socket.send_to(&payload(2 * number + sender as u32, 300), group(0)).unwrap();
            };
            scope.spawn(move || host.run_pinned(|| (0..COUNT).for_each(send)));
        }
        for (mut lane, counts) in lanes.into_iter().zip(&read) {
            scope.spawn(move || {
                while counts.iter().any(|count| count.load(SeqCst) < COUNT) {
                    let Some((_, got)) = receive(&mut lane) else {
                        assert!(
                            !lane.rx.arm(Sleep::InEpoll) || lane.sleep(Sleep::InEpoll, PATIENCE),
                            "nothing woke it"
                        );
                        continue;
                    };
                    let sender = u32::from(got[3] % 2);
                    assert_eq!(got, payload(2 * counts[sender as usize].fetch_add(1, SeqCst) + sender, 300));
                }
            });
        }
    });
}
