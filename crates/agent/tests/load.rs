//! What the agent costs, and how it behaves at its limits. These tests measure or limit the whole process, so they
//! take turns.

#[expect(dead_code, reason = "the protocol's tests use the rest")]
#[path = "protocol/rig.rs"]
mod rig;

use std::fs;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane_control::{Notice, Request};
use sidelane_flow::Reason;
use sidelane_testbed::{Process, eventually};

use crate::rig::*;

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn connections(rig: &Rig, count: usize) -> Vec<(TcpStream, TcpStream)> {
    let listener = rig.network.server.run(|| TcpListener::bind("0.0.0.0:0").unwrap());
    let address = rig.network.server.address(listener.local_addr().unwrap().port());
    let connect = |_| {
        let peer = patient(TcpStream::connect(address).unwrap());
        (patient(listener.accept().unwrap().0), peer)
    };
    rig.network.client.run(|| (0..count).map(connect).collect())
}

fn open_files() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_switch_waits_for_no_timer() {
    let (_turn, rig) = (turn(), Rig::new());
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    let (mut calls, mut freezes, mut thaws) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..5000 {
        assert_talks(&ours, &peer);
        let start = Instant::now();
        let frozen = client.freeze(&ours).unwrap();
        freezes.push(start.elapsed());
        let start = Instant::now();
        client.thaw(frozen);
        thaws.push(start.elapsed());
        let start = Instant::now();
        client.order(&Request::Reinject(Vec::new()));
        calls.push(start.elapsed());
    }
    for (name, mut times) in [("empty request", calls), ("freeze", freezes), ("thaw", thaws)] {
        times.sort();
        let [median, tail] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        println!("{name}: median {median:.0?}, p99 {tail:.0?}");
        // Loose enough for a debug build on a busy machine, and below a grace period or a retransmission.
        assert!(median < Duration::from_millis(5), "a {name} takes {median:?}");
    }
}

#[test]
fn thousands_of_connections_are_recalled_and_finished_and_leave_no_descriptor() {
    const COUNT: usize = 5000;
    let (_turn, rig) = (turn(), Rig::new());
    drop(Client::greet(rig.dial().into(), &[rig.network.server.interface()]));
    let before = open_files();
    let (mut client, pairs) = (rig.client(), connections(&rig, COUNT));
    let peers: Vec<_> = pairs.into_iter().map(|(ours, peer)| client.freeze(ours).map(|_| peer).unwrap()).collect();

    rig.network.server.ip("route add 198.18.0.1 dev server0 mtu 1000");
    let start = Instant::now();
    assert_eq!(client.recalled(Reason::PathChanged).len(), COUNT);
    println!("{COUNT} flows recalled after {:.0?}", start.elapsed());

    let start = Instant::now();
    drop(client);
    for mut peer in &peers {
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    }
    println!("{COUNT} connections finished after {:.0?}", start.elapsed());
    drop(peers);
    assert!(eventually(PATIENCE, || open_files() <= before), "{before} descriptors became {}", open_files());
}

#[test]
fn at_the_limit_on_open_files_flows_stay_in_the_kernel_with_a_reason() {
    let (_turn, rig) = (turn(), Rig::new());
    let (mut client, pairs) = (rig.client(), connections(&rig, 100));
    let mut frozen = vec![client.freeze(&pairs[0].0).unwrap()];
    let limit = getrlimit(Resource::Nofile);
    let highest = pairs.iter().map(|(ours, _)| ours.as_raw_fd() as u64).max().unwrap();
    setrlimit(Resource::Nofile, Rlimit { current: Some(highest + 70), ..limit }).unwrap();
    let refusal = pairs[1..].iter().find_map(|(ours, _)| client.freeze(ours).map(|done| frozen.push(done)).err());
    let lane = client.open_lane(frozen[0].path.interface).err();
    // The thread that opens the first lane's wake-up socket may end only now, and leave room for one more client.
    let mut admitted = Vec::new();
    let newcomer = (0..2).find_map(|_| Client::greet(rig.dial().into(), &[]).map(|client| admitted.push(client)).err());
    frozen.into_iter().for_each(|frozen| client.thaw(frozen));
    setrlimit(Resource::Nofile, limit).unwrap();

    assert_eq!([refusal, lane, newcomer].map(|refusal| Some(refusal?.reason)), [Some(Reason::NoDescriptors); 3]);
    pairs.iter().for_each(|(ours, peer)| assert_talks(ours, peer));
}

fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}

#[test]
fn idle_flows_and_watches_cost_next_to_nothing() {
    let (_turn, rig) = (turn(), Rig::new());
    let (mut client, pairs) = (rig.client(), connections(&rig, 1001));
    client.freeze(&pairs[0].0).unwrap();
    // Unlike the originals, these copies are inherited by the worker.
    let shared: Vec<OwnedFd> = pairs[1..].iter().map(|(ours, _)| rustix::io::dup(ours).unwrap()).collect();
    let worker = Process::spawn(rig.network.server.command("sleep").arg("30"), 2 * PATIENCE);

    for watched in [0..1, 1..shared.len()] {
        for ticket in watched.clone() {
            client
                .ask(&Request::Watch { ticket: ticket as u64, was_passed: false }, &[shared[ticket].as_fd()])
                .unwrap();
        }
        client.assert_no_notice(700);
        let (start, used) = (Instant::now(), cpu_time());
        client.assert_no_notice(2000);
        let share = 100.0 * (cpu_time() - used).as_secs_f64() / start.elapsed().as_secs_f64();
        println!("{} watches: {share:.2}% of a core", watched.end);
        assert!(share < 3.0);
    }
    drop(worker);
    let start = Instant::now();
    (0..shared.len()).for_each(|_| assert!(matches!(client.notice(), Notice::Alone { .. })));
    println!("all alone after {:.0?}", start.elapsed());
}
