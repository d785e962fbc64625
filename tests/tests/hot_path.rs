//! Under the preload library, a message costs one system call, the kick, and other work keeps out of its thread's way.

use std::time::Duration;
use std::{fs, thread};

use sidelane_testbed::{Process, eventually};
use sidelane_tests::{AUTO, EchoClient, LATENCY, PATIENCE, PORT, Rig};

/// An echo server that is launched by a `wrapper`, and a client whose connection has been bypassed.
fn converse(wrapper: &str, flags: &str) -> (Rig, Process, EchoClient) {
    let rig = Rig::new();
    rig.write("echo.c", include_str!("../programs/echo.c"));
    rig.start(&rig.server, "gcc -o echo echo.c").wait().success();
    let server = rig.start(&rig.server, &format!("{wrapper} ./sidelane run {flags} -- ./echo {PORT}"));
    rig.server.await_port(PORT);
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    (flags != LATENCY).then(|| eventually(PATIENCE, || rig.exchange(&mut client).is_bypassed()));
    rig.exchange(&mut client).assert_bypassed();
    (rig, server, client)
}

/// The system calls of that server's own thread.
fn trace(flags: &str) -> String {
    let (rig, server, client) = converse("strace -o trace", flags);
    client.finish();
    server.wait().success();
    fs::read_to_string(rig.path("trace")).unwrap()
}

#[test]
fn an_exchange_makes_no_system_call_but_the_kick() {
    let trace = trace(LATENCY);
    let is_kick = |call: &&str| call.starts_with("sendto(") && call.contains(r#""", 0,"#);
    let steady: Vec<_> = trace.lines().skip_while(|call| !is_kick(call)).skip(200).take(2500).collect();
    // A tracer that stalls the program lets the background thread take over, and it is then woken to let go.
    let is_handover = |call: &&str| call.starts_with("futex(") || call.contains(r#""\1\0\0\0\0\0\0\0", 8)"#);
    // A client that loses its core makes the lane probe, and then ask whether the answers went to the kernel.
    let is_after_a_stall = |call: &&str| call.contains("SO_MEMINFO");
    let others: Vec<_> =
        steady.iter().filter(|call| !is_kick(call) && !is_handover(call) && !is_after_a_stall(call)).collect();
    assert!(others.is_empty(), "{others:#?}");
    assert!(steady.iter().copied().filter(is_kick).count() > 2000, "{steady:#?}");
}

#[test]
fn the_default_profile_starts_the_background_thread_before_it_opens_a_lane() {
    let trace = trace(&format!("{AUTO} --spin 100"));
    let loaded = &trace[trace.rfind("execve(").unwrap()..];
    let before_the_thread = &loaded[..loaded.find("CLONE_THREAD").expect("it has started a thread")];
    assert!(!before_the_thread.contains("SOL_XDP"), "{before_the_thread}");
}

#[test]
fn the_background_thread_has_no_tick_on_the_only_cpu_of_a_program_that_spins() {
    let cpu = rustix::thread::sched_getcpu();
    let (_rig, server, _client) = converse(&format!("taskset -c {cpu}"), LATENCY);
    let tasks = fs::read_dir(format!("/proc/{}/task", server.id())).unwrap().map(|task| task.unwrap().path());
    let background = tasks.into_iter().find(|task| fs::read(task.join("comm")).unwrap() == b"sidelane\n").unwrap();
    let turns = || -> u64 {
        let account = fs::read_to_string(background.join("schedstat")).unwrap();
        account.split_whitespace().last().unwrap().parse().unwrap()
    };
    // A tick would make 31.
    assert!(eventually(PATIENCE, || {
        let before = turns();
        thread::sleep(Duration::from_millis(500));
        turns() - before < 10
    }));
}
