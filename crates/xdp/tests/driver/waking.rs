//! Ending a reader's sleep, by the bell and by the wake-up socket.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use sidelane_flow::Mode;
use sidelane_ring::shared::Shared;
use sidelane_ring::{Control, Sleep};
use sidelane_testbed::eventually;

use crate::rig::{Lane, PATIENCE, Rig, Udp, V4, V6, in_each_mode};

#[test]
fn a_sleeper_is_woken_by_a_frame_and_by_nothing_else() {
    in_each_mode(|mut rig| {
        let mut lane = rig.lane();
        let udp = rig.udp(V4, &lane);
        // More rings than the bell has room for.
        for sleep in [Sleep::InEpoll, Sleep::InPoll].repeat(500) {
            assert!(lane.rx.arm(sleep) && !lane.sleep(sleep, Duration::ZERO));
            udp.peer.send(b"wake").unwrap();
            assert!(lane.sleep(sleep, PATIENCE) && lane.watch.pending());
            assert!(lane.rx.receive().is_some() && !lane.watch.pending());
        }

        // A frame that came before the sleep either forbids it or ends it.
        udp.deliver(&mut lane, b"rung for");
        udp.peer.send(b"early").unwrap();
        lane.await_frame();
        assert!(!lane.rx.arm(Sleep::InPoll) || lane.sleep(Sleep::InPoll, Duration::ZERO));
    });
}

/// A lane whose wake-up socket is in use.
struct Sleeper {
    lane: Lane,
    ring: Shared<Control>,
}

impl Sleeper {
    fn on(rig: &mut Rig) -> Self {
        let (grant, fds) = rig.network.server.run(|| rig.interface.open_lane()).unwrap();
        let this = Self { ring: Shared::map(fds[2].as_fd(), 0, "the ring").unwrap(), lane: Lane::map(grant, fds) };
        rig.interface.use_wakeups(true);
        assert!(eventually(PATIENCE, || (rig.interface.tend(), this.room()).1 > 0), "the socket did not open");
        this
    }

    fn sent(&self) -> u32 {
        self.ring.wakeups.sent.load(SeqCst)
    }

    fn room(&self) -> i32 {
        self.ring.wakeups.limit.load(SeqCst).wrapping_sub(self.sent()) as i32
    }

    /// Sends a datagram once a thread is blocked, and then calls `afterwards`. The thread must be woken: at its time
    /// limit, it would find the bell too.
    #[track_caller]
    fn wake(&mut self, sleep: Sleep, udp: &Udp, afterwards: impl FnOnce()) {
        assert!(self.lane.rx.arm(sleep));
        let (start, (tell, told)) = (Instant::now(), std::sync::mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(|| {
                tell.send(rustix::thread::gettid().as_raw_pid()).unwrap();
                assert!(self.lane.sleep(sleep, PATIENCE));
            });
            let path = format!("/proc/self/task/{}/stat", told.recv().unwrap());
            assert!(eventually(PATIENCE, || fs::read_to_string(&path).unwrap().contains(") S ")));
            udp.peer.send(b"wake").unwrap();
            afterwards();
        });
        assert!(start.elapsed() < PATIENCE, "nothing woke it");
        assert!(self.lane.next().ends_with(b"wake"));
    }
}

#[test]
fn the_wake_up_socket_ends_its_own_lanes_poll_and_the_host_sees_nothing() {
    let mut rig = Rig::new(Mode::Tc);
    let mut sleepers = [Sleeper::on(&mut rig), Sleeper::on(&mut rig)];
    let flows = [(0, V4), (1, V4), (1, V6)].map(|(which, family)| (which, rig.udp(family, &sleepers[which].lane)));
    let seen = |rig: &Rig| {
        let read = |name| fs::read_to_string(format!("/sys/class/net/server0/statistics/{name}")).unwrap();
        (rig.network.server.counters().kernel_packets(), rig.network.server.run(|| read("rx_dropped")))
    };
    let before = seen(&rig);
    for (which, udp) in &flows {
        sleepers[*which].wake(Sleep::InPoll, udp, || {});
        sleepers[*which].wake(Sleep::InEpoll, udp, || {});
    }
    assert_eq!((sleepers.each_ref().map(Sleeper::sent), seen(&rig)), ([1, 2], before));

    // A link that goes down must not leave the set readable.
    ["down", "up"].iter().for_each(|state| drop(rig.network.server.ip(&format!("link set server0 {state}"))));
    assert!(sleepers[0].lane.rx.arm(Sleep::InPoll) && !sleepers[0].lane.sleep(Sleep::InPoll, Duration::ZERO));
}

#[test]
fn the_bell_takes_over_while_the_wake_up_socket_is_full() {
    let mut rig = Rig::new(Mode::Tc);
    let mut sleeper = Sleeper::on(&mut rig);
    let (udp, room) = (rig.udp(V4, &sleeper.lane), sleeper.room() as u32);
    for lap in 1..=3 {
        while sleeper.room() > 1 {
            assert!(sleeper.lane.rx.arm(Sleep::InPoll));
            udp.deliver(&mut sleeper.lane, b"fill");
        }
        (0..100).for_each(|_| sleeper.wake(Sleep::InPoll, &udp, || {}));
        assert_eq!(sleeper.sent(), lap * room);
        rig.interface.tend();
    }
}

#[test]
fn a_lost_wake_up_is_made_up_for_and_is_the_last() {
    for is_announced in [true, false] {
        let mut rig = Rig::new(Mode::Tc);
        let mut sleeper = Sleeper::on(&mut rig);
        let udp = rig.udp(V4, &sleeper.lane);
        rig.network
            .server
            .nft("table netdev t { chain c { type filter hook ingress device server0 priority 0; drop; }; }");
        let watch = sleeper.lane.watch.clone();
        sleeper.wake(Sleep::InPoll, &udp, || {
            assert!(eventually(PATIENCE, || watch.pending()));
            match is_announced {
                true => rig.interface.use_wakeups(false),
                false => (0..2).for_each(|_| _ = rig.interface.tend()),
            }
        });
        rig.interface.tend();
        sleeper.wake(Sleep::InPoll, &udp, || {});
        assert_eq!(sleeper.sent(), 1);
    }
}

#[test]
fn a_frame_that_comes_while_the_poll_begins_ends_it() {
    let mut rig = Rig::new(Mode::Tc);
    let mut sleeper = Sleeper::on(&mut rig);
    let (udp, idle) = (rig.udp(V4, &sleeper.lane), eventfd(0, EventfdFlags::CLOEXEC).unwrap());
    let (watch, armed) = (sleeper.lane.watch.clone(), AtomicU32::new(0));
    let wakers = Vec::from_iter(watch.wakers(Sleep::InPoll));
    // These give the frame time to come between the looks at the two.
    let fds = [&wakers[..1], &[&idle; 900], &wakers[1..]].concat();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut random = fastrand::Rng::with_seed(1);
            for round in 1..=500 {
                let start = Instant::now();
                while armed.load(SeqCst) != round {
                    assert!(start.elapsed() < PATIENCE);
                    thread::yield_now();
                }
                let due = Instant::now() + Duration::from_micros(random.u64(..60));
                while Instant::now() < due {}
                udp.peer.send(b"wake").unwrap();
            }
        });
        for round in 1..=500 {
            let (mut fds, start) =
                (Vec::from_iter(fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN))), Instant::now());
            assert!(sleeper.lane.rx.arm(Sleep::InPoll));
            armed.store(round, SeqCst);
            poll(&mut fds, Some(&PATIENCE.try_into().unwrap())).unwrap();
            assert!(start.elapsed() < PATIENCE, "nothing woke it");
            sleeper.lane.next();
        }
    });
}
