//! Deaths, stops and hand-backs at either end of a pipe, and in the agent.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use rustix::process::{Pid, kill_process};
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{AS_NOBODY, EAGER, Footprint, PATIENCE, PORT, Rig, Tracer, standby_pids, start_agent};

use crate::caller::{Caller, rig, spoil_pipe};

/// What a caller reads of a writer who does `words` while it looks away.
fn last_words(rig: &Rig, words: &str, is_piped: bool, meanwhile: impl FnOnce()) -> String {
    let launcher = if is_piped { format!("./sidelane run {EAGER} --") } else { String::new() };
    let (level, rest) = words.split_once(' ').unwrap();
    // The native crate needs no launcher.
    let prefix = if level == "net" && is_piped { "SIDELANE_SPIN=20" } else { &launcher };
    let level = if is_piped { level } else { "std" };
    let writer = rig.start(&rig.server, &format!("{prefix} ./last-words {level} {PORT} {rest}"));
    let mut caller = Caller::start(rig, &launcher, rig.server.address(PORT));
    if is_piped {
        caller.await_pipe()
    } else {
        caller.assert_in_kernel()
    }
    caller.does("dot");
    if rest.ends_with("stop") {
        let is_stopped = || fs::read_to_string(format!("/proc/{}/stat", writer.id())).unwrap().contains(") T ");
        assert!(eventually(PATIENCE, is_stopped));
        meanwhile();
        writer.signal(Signal::KILL);
    }
    writer.wait();
    caller.ask("rest")
}

#[test]
fn the_peer_of_a_dead_writer_reads_what_the_kernel_would_give_it() {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, "");
    for (words, outcome) in [
        ("std messages kill", "Ok(500)"),
        ("std backlog kill", "Ok(400000)"),
        ("std backlog exec", "Ok(400000)"),
        ("std backlog stop", "Ok(400000)"),
        ("std linger kill", "Err(ConnectionReset)"),
        ("net messages interrupt", "Ok(500)"),
        ("net backlog abort", "Ok(400000)"),
    ] {
        assert_eq!([false, true].map(|is_piped| last_words(&rig, words, is_piped, || ())), [outcome; 2], "{words}");
    }
}

#[test]
fn nothing_is_lost_if_the_agent_dies_before_the_writer() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    assert_eq!(last_words(&rig, "std backlog stop", true, || drop(agent)), "Ok(400000)");
}

#[test]
fn a_private_agent_delivers_the_last_words() {
    assert_eq!(last_words(&rig(), "std backlog kill", true, || ()), "Ok(400000)");
}

#[test]
fn a_hand_back_loses_nothing_while_the_other_end_is_stopped() {
    let rig = rig();
    let server = rig.mirror(EAGER, PORT, "");
    let mut caller = Caller::piped(&rig, EAGER);
    // One batch waits in each ring.
    assert_eq!(caller.does("send"), 0);
    thread::sleep(Duration::from_millis(100));
    server.signal(Signal::STOP);
    assert_eq!(caller.does("send"), 0);
    assert!(caller.does("spawn") > 0);
    server.signal(Signal::CONT);
    assert_eq!([(); 2].map(|()| caller.ask("check")), ["Ok(60000)"; 2]);
    caller.await_pipe();
}

#[test]
fn a_connection_outlives_its_agent_and_gets_a_pipe_from_the_next() {
    let rig = rig();
    let mut agent = start_agent(&rig, &rig.server, "");
    let _server = rig.mirror(EAGER, PORT, "--epoll");
    let mut caller = Caller::piped(&rig, EAGER);
    for (signal, orders) in
        [Signal::KILL, Signal::TERM].into_iter().flat_map(|it| [(it, ["send", "check"]), (it, ["stream"; 2])])
    {
        caller.tell(orders[0]);
        agent.signal(signal);
        agent.wait();
        assert_eq!(caller.answer(), "Ok(0)");
        caller.does(orders[1]);
        agent = start_agent(&rig, &rig.server, "");
        caller.await_pipe();
    }
}

/// Neither end may lift its buffers, and the reader is stopped. So it takes the standby.
#[test]
fn a_full_pipe_is_handed_back_without_an_agent_or_privilege() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "--allow-user nobody");
    let launcher = format!("{AS_NOBODY} ./sidelane run {EAGER} --");
    let mut server = rig.start(&rig.server, &format!("{launcher} ./mirror {PORT}"));
    server.await_output("ready");
    let mut caller = Caller::start(&rig, &launcher, rig.server.address(PORT));
    caller.await_pipe();
    server.signal(Signal::STOP);
    let before = rig.server.counters().kernel_packets();
    let written = caller.ask("fill");
    assert_eq!(rig.server.counters().kernel_packets(), before);
    drop(agent);
    caller.does("finish");
    server.signal(Signal::CONT);
    assert_eq!(caller.ask("rest"), written);
}

#[test]
fn a_pipe_goes_on_while_the_agent_is_stalled_and_its_end_waits() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let _server = rig.mirror(EAGER, PORT, "");
    let mut caller = Caller::piped(&rig, EAGER);
    agent.signal(Signal::STOP);
    assert_eq!(["stream", "send"].map(|order| caller.does(order)), [0; 2]);
    caller.tell("spawn");
    thread::sleep(Duration::from_millis(5500));
    agent.signal(Signal::CONT);
    assert_eq!((caller.answer(), caller.ask("check")), ("Ok(0)".into(), "Ok(60000)".into()));
    caller.await_pipe();
}

/// It lifts a socket's limits while it gives that the unread bytes.
#[test]
fn an_agent_that_is_killed_while_it_ends_a_pipe_leaves_the_buffers_as_they_were() {
    let (rig, launcher) = (rig(), format!("{AS_NOBODY} ./sidelane run {EAGER} --"));
    for (calls, port) in (1..8).zip(PORT..) {
        let agent = start_agent(&rig, &rig.server, "--allow-user nobody");
        let server = rig.start(&rig.server, &format!("{launcher} ./mirror {port}"));
        let mut caller = Caller::start(&rig, &launcher, rig.server.address(port));
        caller.await_pipe();
        server.signal(Signal::STOP);
        assert_eq!(caller.does("send"), 0);
        let tracer = Tracer::seize(agent.id());
        caller.tell("spawn");
        tracer.run_to_option(libc::SYS_setsockopt, [libc::SOL_SOCKET, libc::SO_SNDBUFFORCE]);
        (0..calls).for_each(|_| _ = tracer.step());
        agent.signal(Signal::KILL);
        server.signal(Signal::CONT);
        assert_eq!((caller.answer(), caller.ask("check")), ("Ok(0)".into(), "Ok(60000)".into()));
        let memory = rig.server.tool("ss", "-H --tcp --memory state established");
        let sizes = memory.split(',').filter_map(|field| field.strip_prefix("rb").or(field.strip_prefix("tb")));
        let are_usual = Vec::from_iter(sizes.map(|size| size.parse::<u32>().unwrap() < 64 << 20));
        assert_eq!(are_usual, [true; 4], "after {calls} calls: {memory}");
    }
}

#[test]
fn ends_that_started_before_any_agent_find_one_and_outlive_it_with_its_standby() {
    let (rig, launcher) = (rig(), format!("{AS_NOBODY} ./sidelane run {EAGER} --"));
    let server = rig.start(&rig.server, &format!("{launcher} ./mirror {PORT}"));
    let mut caller = Caller::start(&rig, &launcher, rig.server.address(PORT));
    caller.assert_in_kernel();
    for _ in 0..2 {
        let agent = start_agent(&rig, &rig.server, "--allow-user nobody");
        caller.await_pipe();
        server.signal(Signal::STOP);
        assert_eq!(caller.does("send"), 0);
        let [standby] = standby_pids(&rig.server)[..] else { panic!("there is not one standby") };
        kill_process(Pid::from_raw(standby as i32).unwrap(), Signal::KILL).unwrap();
        drop(agent);
        server.signal(Signal::CONT);
        assert_eq!(caller.ask("check"), "Ok(60000)");
        caller.does("stream");
    }
}

#[test]
fn a_program_or_an_agent_that_is_short_of_descriptors_leaves_further_connections_in_the_kernel() {
    for is_agent in [false, true] {
        let rig = rig();
        let (agent, server) = (start_agent(&rig, &rig.server, ""), rig.mirror(EAGER, PORT, "--epoll"));
        let (mut first, short) = (Caller::piped(&rig, EAGER), if is_agent { &agent } else { &server }.id());
        let mut second = Caller::piped(&rig, EAGER);
        let has_number = |fd: &u32| fs::symlink_metadata(format!("/proc/{short}/fd/{fd}")).is_ok();
        for spare in 0..4 {
            let limit = (0..).filter(|fd| !has_number(fd)).nth(spare).unwrap();
            rig.server.tool("prlimit", &format!("--pid {short} --nofile={limit}:"));
            ["send", "spawn", "check", "chat", "stream"].into_iter().for_each(|order| _ = second.does(order));
            second.assert_in_kernel();
            // The kernel delays the second's last ACK.
            assert!(first.does("chat") <= 1, "with {spare} to spare");
        }
        rig.server.tool("prlimit", &format!("--pid {short} --nofile=1024:"));
        second.await_pipe();
    }
}

#[test]
fn garbage_in_a_pipe_harms_no_other_connection() {
    let rig = rig();
    let mut server = rig.mirror(EAGER, PORT, "");
    let mut bystander = Caller::piped(&rig, EAGER);
    for seed in 0..12 {
        let mut victim = Caller::piped(&rig, EAGER);
        victim.tell("flood");
        spoil_pipe(&victim.process, seed, seed % 4 == 0);
        bystander.does("stream");
        drop(victim);
        bystander.await_pipe();
    }
    assert!(server.is_running() && server.stderr().is_empty(), "{}", server.stderr());
}

/// `cargo xtask soak` sets `SOAK_SECONDS`.
#[test]
fn churn_forks_and_kills_lose_no_byte_and_leave_nothing() {
    let seconds = env::var("SOAK_SECONDS").map_or(4, |seconds| seconds.parse().expect("SOAK_SECONDS"));
    let rig = rig().with_limit(Duration::from_secs(seconds) + 6 * PATIENCE);
    let (agent, server) = (start_agent(&rig, &rig.server, ""), rig.mirror(EAGER, PORT, "--epoll --fork-every 70"));
    let fds = || [&agent, &server].map(|process: &Process| Footprint::of(process.id()).fds);
    let (first, before) = (Caller::piped(&rig, EAGER), fds());
    drop(first);
    let (mut rng, end) = (Rng::with_seed(1), Instant::now() + Duration::from_secs(seconds));
    while Instant::now() < end {
        let mut caller = Caller::piped(&rig, EAGER);
        for _ in 0..rng.usize(..4) {
            let orders = rng.choice([&["stream"][..], &["send", "spawn", "check"], &["chat"]]).unwrap();
            orders.iter().for_each(|order| _ = caller.does(order));
        }
        caller.tell("flood");
        thread::sleep(Duration::from_micros(rng.u64(..5000)));
    }
    let has_not_grown = || fds().into_iter().zip(before).all(|(now, then)| now <= then);
    assert!(eventually(PATIENCE, has_not_grown), "grown from {before:?} to {:?}", fds());
}
