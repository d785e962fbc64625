//! `kill -9` of either side, or a stall of the agent, before each system call that the agent makes in a promotion and a
//! hand-back.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{LIMIT, PATIENCE, PORT, Rig, Tracer, connect, duplex, start_agent};

use crate::rig::{ENDINGS, rig};

const WAITS_FOR_WORK: [libc::c_long; 2] = [libc::SYS_epoll_pwait, libc::SYS_epoll_pwait2];

/// Lets the agent run up to the first change that a freeze makes to a socket. Returns how many calls that took.
fn run_to_freeze(agent: &Tracer) -> usize {
    let begins_freeze = |(call, arguments): (_, [u64; 6])| {
        call == libc::SYS_setsockopt && arguments[1..3] == [libc::SOL_SOCKET as u64, libc::SO_ATTACH_BPF as u64]
    };
    (1..).find(|_| begins_freeze(agent.step())).unwrap()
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

    /// Waits for the program to find its agent gone. Returns whether it has kept the connection.
    fn await_verdict(&self, call: usize) -> bool {
        let has_verdict = || ["kept", "reset"].iter().any(|verdict| self.server.stdout().contains(verdict));
        assert!(eventually(PATIENCE, has_verdict), "the program hangs after call {call}");
        self.server.stdout().contains("kept")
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
    let mut survivors = 0;
    for call in 0..calls {
        assert!(eventually(PATIENCE, || !rig.server.is_attached()));
        let trial = Trial::new(&rig, start_agent(&rig, &rig.server, ""), call, peer);
        let outcome = trial.kill(&trial.agent, call);
        if trial.await_verdict(call) {
            outcome.and_then(|_| duplex(&trial.stream, 1000, |read| read < 10_000)).unwrap();
            survivors += 1;
        } else {
            let ending = outcome.map_or_else(|error| error.kind(), |_| trial.await_end());
            assert_eq!(ending, ErrorKind::ConnectionReset, "after call {call}");
        }
    }
    eprintln!("{survivors} of {calls} connections went on in the kernel");
    assert!(0 < survivors && survivors < calls);
}

fn kill_the_program_at_each_call(peer: Peer) {
    let rig = rig().with_program("switcher");
    let (calls, mut agent) = measure_cycle(&rig, peer);
    for call in 0..calls {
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

/// Each stall lasts until the program gives up, which takes 5 s. So only some calls are tried, unless `STALL_STRIDE` is 1.
#[test]
fn a_peer_is_reset_or_served_whenever_the_agent_stalls() {
    let stride = std::env::var("STALL_STRIDE").map_or(16, |stride| stride.parse().unwrap());
    // One agent lives through all the stalls.
    let rig = rig().with_program("switcher").with_limit(LIMIT + LIMIT * 16 / stride as u32);
    let (calls, mut agent) = measure_cycle(&rig, Peer::Silent);
    let mut verdicts = Vec::new();
    for (number, call) in (0..calls).step_by(stride).enumerate() {
        let mut trial = Trial::new(&rig, agent, number, Peer::Silent);
        let tracer = seize_at_freeze(trial.agent.id());
        (0..call).for_each(|_| _ = tracer.step());
        let is_kept = trial.await_verdict(call);
        if is_kept {
            // A call would fail in the microseconds that it takes the agent to back out.
            trial.server.signal(Signal::STOP);
            while !WAITS_FOR_WORK.contains(&tracer.step().0) {}
            trial.server.signal(Signal::CONT);
            drop(tracer);
            let outcome = duplex(&trial.stream, 1000, |read| read < 100_000);
            assert!(outcome.is_ok() && trial.server.is_running(), "{outcome:?} after call {call}");
        } else {
            assert_eq!(trial.await_end(), ErrorKind::ConnectionReset, "after call {call}");
        }
        verdicts.push(is_kept);
        agent = trial.agent;
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false), "{verdicts:?}");
    assert!(eventually(PATIENCE, || rig.server.tool("ss", "-H --tcp state established").is_empty()));
    assert!(agent.is_running());
}

#[test]
fn a_silent_peer_is_reset_or_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(Peer::Silent);
}

#[test]
fn a_busy_peer_is_reset_or_served_whenever_the_agent_is_killed() {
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
