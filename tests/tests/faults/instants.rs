//! `kill -9` of either side, or a stall of the agent, before each system call that the agent makes in a promotion and a
//! hand-back.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use sidelane::Mode;
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{PATIENCE, PORT, Rig, Tracer, connect, duplex, start_agent};

use crate::rig::{ENDINGS, STALL, rig};

/// The calls are the same in every mode, so only one suite tries them all.
const STRIDE: usize = if matches!(crate::MODE, Mode::Tc) { 1 } else { 7 };

/// Lets the agent run up to the first change that a freeze makes to a socket. Returns how many calls that took.
fn run_to_freeze(agent: &Tracer) -> usize {
    run_to_option(agent, libc::SYS_setsockopt, [libc::SOL_SOCKET, libc::SO_ATTACH_BPF])
}

/// The same, up to any `call` on the option that has this level and name.
fn run_to_option(agent: &Tracer, call: libc::c_long, option: [i32; 2]) -> usize {
    let is_there = |(made, arguments): (_, [u64; 6])| made == call && arguments[1..3] == option.map(|word| word as u64);
    (1..).find(|_| is_there(agent.step())).unwrap()
}

/// Stops the agent at the start of a freeze, once the switches have found their pace.
fn seize_at_freeze(agent: u32) -> Tracer {
    let tracer = Tracer::seize(agent);
    (0..3).for_each(|_| _ = run_to_freeze(&tracer));
    tracer
}

/// What the peer does meanwhile. A silent one learns of an end only if it is told, having nothing to send again.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Peer {
    Silent,
    Busy,
}

struct Trial {
    agent: Process,
    server: Process,
    stream: TcpStream,
    peer: Peer,
}

impl Trial {
    /// Even numbers are over IPv4, and odd ones over IPv6.
    fn new(rig: &Rig, agent: Process, number: usize, peer: Peer) -> Self {
        let port = PORT + number as u16;
        let mut server = rig.start(&rig.server, &format!("./switcher {port} 1000000"));
        rig.server.await_port(port);
        let address = [rig.server.ipv4().into(), rig.server.ipv6().into()][number % 2];
        let stream = connect(&rig.client, SocketAddr::new(address, port));
        server.await_output("switching");
        Self { agent, server, stream, peer }
    }

    /// Traces the agent from the start of a freeze. Returns how a busy peer fared.
    fn trace(&self, work: impl FnOnce(Tracer) + Send) -> io::Result<usize> {
        let agent = self.agent.id();
        thread::scope(|scope| {
            let tracing = scope.spawn(move || work(seize_at_freeze(agent)));
            duplex(&self.stream, 30_000, |_| self.peer == Peer::Busy && !tracing.is_finished())
        })
    }

    /// Kills `victim` after that many calls of the agent.
    fn kill(&self, victim: &Process, calls: usize) -> io::Result<usize> {
        self.trace(|tracer| {
            (0..calls).for_each(|_| _ = tracer.step());
            victim.signal(Signal::KILL);
        })
    }

    /// Waits for the program to find its agent gone.
    fn await_loss(&self, call: usize) {
        let has_noticed = eventually(PATIENCE, || self.server.stdout().contains("lost"));
        assert!(has_noticed, "the program hangs or has failed after call {call}: {}", self.server.stderr());
    }

    /// Waits for the end of the connection, without sending.
    fn await_end(&self) -> ErrorKind {
        self.stream.set_nonblocking(false).and(self.stream.set_read_timeout(Some(PATIENCE))).unwrap();
        let length = (&self.stream).read(&mut [0]);
        length.map_or_else(|error| error.kind(), |length| [ErrorKind::UnexpectedEof, ErrorKind::InvalidData][length])
    }
}

/// The median number of calls that the agent makes from one freeze to the next, and the agent. The last of them
/// examine the socket again, so a longer freeze or thaw fits too.
fn measure_cycle(rig: &Rig, peer: Peer) -> (usize, Process) {
    let (trial, mut cycles) = (Trial::new(rig, start_agent(rig, &rig.server, ""), 999, peer), [0; 21]);
    trial.trace(|tracer| cycles.fill_with(|| run_to_freeze(&tracer))).unwrap();
    let median = *cycles.select_nth_unstable(10).1;
    assert!(median > 50, "a cycle of {median} calls has no room for a freeze and a thaw");
    (median, trial.agent)
}

fn kill_the_agent_at_each_call(peer: Peer) {
    let rig = rig().with_program("switcher");
    let (calls, _) = measure_cycle(&rig, peer);
    for call in (0..calls).step_by(STRIDE) {
        assert!(eventually(PATIENCE, || !rig.server.is_attached()));
        let trial = Trial::new(&rig, start_agent(&rig, &rig.server, ""), call, peer);
        let outcome = trial.kill(&trial.agent, call);
        trial.await_loss(call);
        let outcome = outcome.and_then(|_| duplex(&trial.stream, 1000, |read| read < 10_000));
        assert!(outcome.is_ok(), "{outcome:?} after call {call}: {}", trial.server.stderr());
    }
}

fn kill_the_program_at_each_call(peer: Peer) {
    let rig = rig().with_program("switcher");
    let (calls, mut agent) = measure_cycle(&rig, peer);
    for call in (0..calls).step_by(STRIDE) {
        let trial = Trial::new(&rig, agent, call, peer);
        let ending = trial.kill(&trial.server, call).map_or_else(|error| error.kind(), |_| trial.await_end());
        // A socket with nothing unread is closed in order.
        let expected = if peer == Peer::Silent { &ENDINGS[..1] } else { &ENDINGS };
        assert!(expected.contains(&ending), "{ending} after call {call}");
        agent = trial.agent;
    }
    assert!(eventually(PATIENCE, || rig.server.tool("ss", "-H --tcp state established").is_empty()));
    assert!(agent.is_running());
}

#[test]
fn a_connection_waits_for_an_agent_that_stalls_in_a_freeze_or_a_thaw() {
    let rig = rig().with_program("switcher");
    let mut agent = start_agent(&rig, &rig.server, "");
    // A freeze reads the windows, and a thaw sets them. Between the two requests a stalled agent may be given up.
    for (number, call) in [libc::SYS_getsockopt, libc::SYS_setsockopt].into_iter().enumerate() {
        let trial = Trial::new(&rig, agent, number, Peer::Busy);
        let stall = |tracer: Tracer| {
            run_to_option(&tracer, call, [libc::IPPROTO_TCP, libc::TCP_REPAIR_WINDOW]);
            thread::sleep(STALL);
        };
        trial.trace(stall).and_then(|_| duplex(&trial.stream, 1000, |read| read < 100_000)).unwrap();
        assert!(!trial.server.stdout().contains("lost"));
        agent = trial.agent;
    }
}

#[test]
fn a_silent_peer_is_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(Peer::Silent);
}

#[test]
fn a_busy_peer_is_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(Peer::Busy);
}

#[test]
fn a_silent_peer_is_told_whenever_the_program_is_killed() {
    kill_the_program_at_each_call(Peer::Silent);
}

#[test]
fn a_busy_peer_is_told_whenever_the_program_is_killed() {
    kill_the_program_at_each_call(Peer::Busy);
}
