//! A program that dies without handing back. Its peer must see what the kernel would have shown it.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::process::{Pid, kill_process};
use sidelane_testbed::{Process, Signal, eventually, patient};
use sidelane_tests::{AUTO, Cgroup, EAGER, PATIENCE, PORT, Rig, Share, agent_pid, connect, start_agent};

/// What the program does last, what its peer sends last, and how many bytes and what ending the peer then gets.
type Case = (&'static str, &'static str, (usize, Option<ErrorKind>));

const MESSAGES: Case = ("messages", ".", (500, None));
/// The peer reads none of it while the program lives.
const BACKLOG: Case = ("backlog", ".", (400_000, None));
const LINGER: Case = ("linger", ".", (0, Some(ErrorKind::ConnectionReset)));
const UNREAD: Case = ("nothing", ".unread", (0, Some(ErrorKind::ConnectionReset)));
const CASES: [Case; 4] = [MESSAGES, BACKLOG, LINGER, UNREAD];

struct Trials {
    rig: Rig,
    port: u16,
}

impl Trials {
    fn new() -> Self {
        Self { rig: crate::rig::rig().with_program("last-words"), port: PORT }
    }

    /// Even ports are over IPv4, and odd ones over IPv6. `meanwhile` runs while the connection is in its lane.
    fn run(&mut self, launcher: &str, level: &str, case: Case, death: &str, meanwhile: impl FnOnce(&Rig)) {
        self.port += 1;
        let (Self { rig, port }, (deed, last, expected)) = (&*self, case);
        let line = format!("{launcher} ./last-words {level} {port} {deed} {death}");
        let program = rig.start(&rig.server, &line);
        rig.server.await_port(*port);
        let address = [rig.server.ipv4().into(), rig.server.ipv6().into()][usize::from(port % 2)];
        let mut peer = &patient(connect(&rig.client, SocketAddr::new(address, *port)));
        let mut chat = || {
            let exchange = |_| peer.write_all(b"x").and_then(|()| peer.read_exact(&mut [0])).unwrap();
            Share::during(&rig.server, &rig.client, || (0..300).for_each(exchange))
        };
        if (launcher, level) == ("", "std") {
            chat().assert_in_kernel();
        } else {
            assert!(eventually(PATIENCE, || chat().is_bypassed()), "`{line}` stays in the kernel");
        }
        meanwhile(rig);
        peer.write_all(last.as_bytes()).unwrap();
        let finished = program.wait();
        assert_eq!(finished.status.code(), (death == "exec").then_some(0), "{finished}");

        let mut words = Vec::new();
        let ending = peer.read_to_end(&mut words).err().map(|error| error.kind());
        assert_eq!((words.len(), ending), expected, "`{line}`");
        assert!(words.iter().enumerate().all(|(at, &byte)| byte == (at % 251) as u8), "`{line}` sent wrong bytes");
    }
}

#[test]
fn a_killed_programs_peer_gets_what_the_kernel_would_give() {
    let mut trials = Trials::new();
    let (_agent, interface) = (start_agent(&trials.rig, &trials.rig.server, ""), trials.rig.server.interface());
    let [auto, eager] = [AUTO, EAGER].map(|flags| format!("./sidelane run {flags} --"));
    for (launcher, level) in [("", "std"), (&eager, "std"), ("", "net"), ("", interface)] {
        // The direct level reads all that comes.
        for case in CASES.into_iter().filter(|&case| (level, case) != (interface, UNREAD)) {
            trials.run(launcher, level, case, "kill", |_| {});
        }
    }
    trials.run(&auto, "std", MESSAGES, "kill", |_| {});
}

#[test]
fn a_program_that_dies_after_its_agent_loses_nothing() {
    let rig = crate::rig::rig().with_program("last-words");
    let addresses = [rig.server.ipv4().into(), rig.server.ipv6().into()];
    for (port, (signal, address)) in (PORT..).zip([Signal::KILL, Signal::TERM].into_iter().zip(addresses)) {
        let agent = start_agent(&rig, &rig.server, "");
        let program = rig.launch(&rig.server, EAGER, &format!("./last-words std {port} backlog stop"));
        dies_with_a_backlog(&rig, program, SocketAddr::new(address, port), || {
            agent.signal(signal);
            agent.wait();
        });
    }
}

/// As when a service manager loses patience with a service, which has started its own agent.
#[test]
fn killing_the_whole_cgroup_of_a_program_and_its_agent_loses_nothing() {
    let (cgroup, rig) = (Cgroup::new(), crate::rig::rig().with_program("last-words"));
    // To the program, the test's cgroup is the topmost.
    let (outer, inner) = (cgroup.entry("."), "echo $$ >/sys/fs/cgroup/inner/cgroup.procs");
    let program = format!("./sidelane run {EAGER} -- ./last-words std {PORT} backlog stop");
    rig.write("service", format!("set -e; mount -t cgroup2 none /sys/fs/cgroup; {inner}; exec {program}"));
    rig.write("manager", format!("set -e; {outer}; exec unshare --cgroup --mount sh service"));
    dies_with_a_backlog(&rig, rig.start(&rig.server, "sh manager"), rig.server.address(PORT), || {
        let members = fs::read_to_string(cgroup.0.join("inner/cgroup.procs")).unwrap();
        assert!(members.lines().any(|pid| pid == agent_pid(&rig.server).unwrap().to_string()));
        fs::write(cgroup.0.join("inner/cgroup.kill"), "1").unwrap();
    });
}

/// As when a container that has its own agent is killed. Neither that nor its standby gets to run again.
#[test]
fn the_end_of_a_pid_namespace_loses_nothing() {
    let rig = crate::rig::rig().with_program("last-words");
    for (port, (deed, len)) in (PORT..).zip([("messages", 500), ("trickle", 400_000)]) {
        rig.write(
            "init",
            format!("./sidelane run --profile latency --spin 20 -- ./last-words std {port} {deed} stop; exit"),
        );
        let container = rig.start(&rig.server, "unshare --pid --fork --mount-proc --kill-child sh init");
        let peer = chat_and_end(&rig, rig.server.address(port));
        assert!(eventually(PATIENCE, || rig.server.pids().into_iter().any(is_stopped)));
        rig.server
            .pids()
            .into_iter()
            .for_each(|pid| _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::STOP));
        drop(container);
        assert!(eventually(PATIENCE, || rig.server.pids().is_empty()));
        assert_words(peer.take(len as u64), len);
    }
}

fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("(stopped)"))
}

#[track_caller]
fn assert_words(mut peer: impl Read, len: usize) {
    let mut words = Vec::new();
    peer.read_to_end(&mut words).unwrap();
    assert!(words.iter().copied().eq((0..len).map(|at| (at % 251) as u8)), "{} bytes came", words.len());
}

/// Chats with a program that is about to listen at `address` until that is bypassed, and then has it say its last words.
fn chat_and_end(rig: &Rig, address: SocketAddr) -> TcpStream {
    rig.server.await_port(address.port());
    let mut peer = patient(connect(&rig.client, address));
    let mut exchange = |_| peer.write_all(b"x").and_then(|()| peer.read_exact(&mut [0])).unwrap();
    let chat = || Share::during(&rig.server, &rig.client, || (0..300).for_each(&mut exchange)).is_bypassed();
    assert!(eventually(PATIENCE, chat));
    peer.write_all(b".").unwrap();
    peer
}

/// Has such a program queue its backlog and stop. It is killed after `meanwhile`.
fn dies_with_a_backlog(rig: &Rig, program: Process, address: SocketAddr, meanwhile: impl FnOnce()) {
    let peer = chat_and_end(rig, address);
    assert!(eventually(PATIENCE, || is_stopped(program.id())));
    meanwhile();
    drop(program);
    assert_words(&peer, 400_000);
    assert!(eventually(PATIENCE, || rig.server.pids().is_empty()) && !rig.server.is_attached());
}

#[test]
fn a_private_agent_outlives_its_program_to_finish_and_then_leaves_nothing() {
    let mut trials = Trials::new();
    fs::remove_file(trials.rig.path("sidelane")).unwrap();
    let deaths = ["kill", "interrupt", "terminate", "abort", "exec"];
    deaths.iter().for_each(|death| trials.run("", "std", BACKLOG, death, |_| {}));
    let on_net = deaths.map(|death| ("net", death));
    for (level, death) in on_net.into_iter().chain([(trials.rig.server.interface(), "interrupt")]) {
        trials.run("PATH=/nowhere", level, BACKLOG, death, |rig| assert_eq!(agent_pid(&rig.server), None));
        let server = &trials.rig.server;
        assert!(eventually(PATIENCE, || server.pids().is_empty()) && !server.is_attached());
    }
}
