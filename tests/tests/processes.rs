//! Many processes on an interface with one queue, and what daemons do to themselves.

use std::collections::HashSet;
use std::time::Duration;
use std::{fs, thread};

use sidelane_testbed::{Host, Process, eventually};
use sidelane_tests::{AUTO, EchoClient, LATENCY, LIMIT, NOBODY, PORT, Rig, Share, Stat};

/// Promotes at once, but lets waiting servers sleep: there may be more of them than cores.
const SHARING: &str = "--profile latency --spin 200";

fn rig() -> Rig {
    Rig::new().with_program("echo-server")
}

fn workers_that_served(server: &Process) -> usize {
    server.stdout().lines().filter(|line| line.starts_with("served by")).collect::<HashSet<_>>().len()
}

/// Holds a connection to each of `ports`, and uses them in turn and then all at once. Returns the shares of each, and
/// of all.
fn use_together(rig: &Rig, ports: &[u16]) -> Vec<Share> {
    let mut clients: Vec<_> =
        ports.iter().map(|&port| EchoClient::new(&rig.client, rig.server.address(port))).collect();
    let mut shares: Vec<_> = clients.iter_mut().map(|client| rig.exchange(client)).collect();
    shares.push(Share::during(&rig.server, &rig.client, || {
        thread::scope(|scope| clients.iter_mut().for_each(|client| _ = scope.spawn(|| client.exchange(1000))));
    }));
    clients.into_iter().for_each(EchoClient::finish);
    shares
}

#[test]
fn prefork_workers_share_a_listener() {
    let rig = rig();
    let server = rig.serve(SHARING, &format!("./echo-server {PORT} --workers 3 --user {NOBODY}"));
    let shares = use_together(&rig, &[PORT; 3]);
    assert_eq!(workers_that_served(&server), 3);
    Share::assert_all_bypassed(&shares);
}

#[test]
fn reuse_port_workers_share_a_port() {
    let rig = rig();
    let server = rig.serve(SHARING, &format!("./echo-server {PORT} --workers 3 --reuse-port"));
    assert!(eventually(LIMIT, || server.stdout().matches("ready").count() == 3));
    // The kernel chooses by a hash, so 60 connections miss one of three workers once in ten billion runs.
    let share = Share::during(&rig.server, &rig.client, || {
        for _ in 0..60 {
            let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
            client.exchange(1500);
            client.finish();
        }
    });
    assert_eq!(workers_that_served(&server), 3);
    share.assert_bypassed();
}

#[test]
fn unrelated_programs_share_the_interface() {
    let rig = rig().with_program("tokio-echo");
    let ports = [PORT, PORT + 1, PORT + 2];
    let start = |(program, port)| rig.launch(&rig.server, SHARING, &format!("{program} {port}"));
    let _servers: Vec<_> =
        ["./echo-server", "./tokio-echo", "./echo-server"].into_iter().zip(ports).map(start).collect();
    ports.iter().for_each(|&port| rig.server.await_port(port));
    Share::assert_all_bypassed(&use_together(&rig, &ports));
}

/// The server does these things before its first flow, and so before it has a lane.
fn assert_accelerated_after(habits: &str) {
    let rig = rig();
    fs::create_dir(rig.path("empty")).unwrap();
    let _server = rig.serve(LATENCY, &format!("./echo-server {PORT} {habits}"));
    Share::assert_all_bypassed(&[rig.echo_session(PORT), rig.echo_session(PORT)]);
}

#[test]
fn acceleration_goes_on_after_setuid() {
    assert_accelerated_after(&format!("--user {NOBODY}"));
}

#[test]
fn acceleration_goes_on_after_chroot() {
    assert_accelerated_after("--chroot empty");
}

#[test]
fn acceleration_goes_on_after_daemonising() {
    assert_accelerated_after("--daemon");
}

#[test]
fn acceleration_goes_on_under_a_lowered_limit_on_open_files() {
    assert_accelerated_after("--open-files 64");
}

#[test]
fn acceleration_goes_on_after_all_of_these_in_a_worker() {
    assert_accelerated_after(&format!("--daemon --workers 1 --open-files 64 --chroot empty --user {NOBODY}"));
}

/// Asserts that the processes of `host`, its agent included, use at most 1% of a core once they have settled.
#[track_caller]
fn assert_idle(host: &Host) {
    let ticks = || host.pids().into_iter().map(|pid| Stat::of(pid).unwrap().ticks).sum::<u32>();
    thread::sleep(Duration::from_millis(500));
    let before = ticks();
    thread::sleep(Duration::from_secs(3));
    let used = ticks() - before;
    assert!(used <= 3, "{used}0 ms of CPU were used in 3 s of idleness");
}

#[test]
fn an_idle_connection_costs_no_cpu_under_auto() {
    let rig = rig();
    let _server = rig.serve(AUTO, &format!("./echo-server {PORT}"));
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    let mut chat = || Share::during(&rig.server, &rig.client, || client.exchange(30_000));
    // The kernel carries the flow for as long as the interface takes to attach.
    assert!(eventually(LIMIT, || chat().is_bypassed()));
    let before = chat();
    assert_idle(&rig.server);
    Share::assert_all_bypassed(&[before, chat()]);
}

#[test]
fn an_idle_listener_costs_no_cpu_under_latency() {
    let rig = rig().with_program("tokio-echo");
    let _blocking = rig.serve(LATENCY, &format!("./echo-server {PORT}"));
    let _epoll = rig.launch(&rig.server, LATENCY, &format!("./tokio-echo {}", PORT + 1));
    let shares = [rig.echo_session(PORT), rig.echo_session(PORT + 1)];
    assert_idle(&rig.server);
    Share::assert_all_bypassed(&shares);
}

/// Under round robin a thread that is woken waits for the end of the other's time slice.
#[test]
fn a_spinning_reader_gives_way_to_a_writer_on_its_own_core() {
    let rig = Rig::new();
    rig.write("relay.py", include_str!("../programs/relay.py"));
    let _server = rig.serve(&format!("{LATENCY} --cpu 0"), &format!("chrt --rr 1 python3 relay.py {PORT}"));
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    client.exchange(1);
    let before = rig.server.counters().get("TcpInSegs");
    client.exchange(5);
    assert_eq!(rig.server.counters().get("TcpInSegs"), before, "the kernel carried some");
}

#[test]
fn waiters_that_crowd_a_core_go_to_the_kernel_and_come_back() {
    let rig = rig();
    let _server = rig.serve(&format!("{AUTO} --cpu 0"), &format!("./echo-server {PORT} --workers 8"));
    let mut clients: Vec<_> = (0..8).map(|_| EchoClient::new(&rig.client, rig.server.address(PORT))).collect();
    let is_bypassed = |client: &mut EchoClient| {
        eventually(LIMIT, || Share::during(&rig.server, &rig.client, || client.exchange(5000)).is_bypassed())
    };
    assert!(is_bypassed(&mut clients[0]));

    let is_handed_back = eventually(LIMIT, || {
        let before = rig.server.counters().get("TcpInSegs");
        let is_explained = thread::scope(|scope| {
            let crowd: Vec<_> = clients.iter_mut().map(|client| scope.spawn(|| client.exchange(5000))).collect();
            let is_busy = || !crowd.iter().all(|client| client.is_finished());
            std::iter::from_fn(|| is_busy().then(|| rig.status(""))).any(|status| status.contains("Crowded"))
        });
        is_explained && rig.server.counters().get("TcpInSegs") - before > 100
    });
    assert!(is_handed_back, "{}", rig.status(""));
    assert!(is_bypassed(&mut clients[0]), "{}", rig.status(""));
}
