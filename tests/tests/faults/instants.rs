//! `kill -9` of either side, or a stall of the agent, before each system call with which the agent changes anything in a
//! promotion and a hand-back.

use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use sidelane::Mode;
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{PATIENCE, PORT, Rig, Tracer, connect, duplex, start_agent};

use crate::rig::{ENDINGS, STALL, rig};

/// The calls are the same in every mode, so only one suite tries them all.
const STRIDE: usize = if matches!(crate::MODE, Mode::Tc) { 1 } else { 7 };

/// What the program's connection is promoted to.
#[derive(Clone, Copy)]
pub struct Carrier {
    /// If so, the peer reaches the program through a relay on its host, which switches too.
    pub is_pipe: bool,
}

const WIRE: Carrier = Carrier { is_pipe: false };

impl Carrier {
    /// Lets the agent run up to the making of a pipe, or to the first change that a freeze makes to a socket. Returns how many
    /// calls that took.
    fn run_to_promotion(self, agent: &Tracer) -> usize {
        let filter = [libc::SOL_SOCKET, libc::SO_ATTACH_BPF].map(|word| word as u64);
        let is_there = |(call, arguments): (_, [u64; 6])| match self.is_pipe {
            true => call == libc::SYS_memfd_create,
            false => call == libc::SYS_setsockopt && arguments[1..3] == filter,
        };
        (1..).find(|_| is_there(agent.step_to_change())).unwrap()
    }

    /// Starts the program and any relay, for a peer that connects to `port`. Each makes so many `switches`.
    pub fn start(self, rig: &Rig, port: u16, switches: u64) -> (Process, Option<Process>) {
        let start = |port, options: &str| {
            let process = rig.start(&rig.server, &format!("./switcher {port} {switches} {options}"));
            rig.server.await_port(port);
            process
        };
        let own = if self.is_pipe { port + 2000 } else { port };
        (start(own, ""), self.is_pipe.then(|| start(port, &format!("--relay {own}"))))
    }
}

/// What the peer does meanwhile. A silent one learns of an end only if it is told, having nothing to send again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    Silent,
    Busy,
}

struct Trial {
    agent: Process,
    server: Process,
    relay: Option<Process>,
    carrier: Carrier,
    stream: TcpStream,
    peer: Peer,
}

impl Trial {
    /// Even numbers are over IPv4, and odd ones over IPv6.
    fn new(rig: &Rig, agent: Process, number: usize, (carrier, peer): (Carrier, Peer)) -> Self {
        let port = PORT + number as u16;
        let (mut server, relay) = carrier.start(rig, port, 1_000_000);
        let address = [rig.server.ipv4().into(), rig.server.ipv6().into()][number % 2];
        let stream = connect(&rig.client, SocketAddr::new(address, port));
        server.await_output("switching");
        Self { agent, server, relay, carrier, stream, peer }
    }

    /// Traces the agent from the start of a promotion, once the switches have found their pace. Returns how a busy peer fared.
    fn trace(&self, work: impl FnOnce(Tracer) + Send) -> io::Result<usize> {
        let (agent, carrier) = (self.agent.id(), self.carrier);
        thread::scope(|scope| {
            let tracing = scope.spawn(move || {
                let tracer = Tracer::seize(agent);
                (0..3).for_each(|_| _ = carrier.run_to_promotion(&tracer));
                work(tracer)
            });
            duplex(&self.stream, 30_000, |_| self.peer == Peer::Busy && !tracing.is_finished())
        })
    }

    /// Kills `victim` after that many calls of the agent.
    fn kill(&self, victim: &Process, calls: usize) -> io::Result<usize> {
        self.trace(|tracer| {
            (0..calls).for_each(|_| _ = tracer.step_to_change());
            victim.signal(Signal::KILL);
        })
    }

    /// Waits for the program to find its agent gone.
    fn await_loss(&self, call: usize) {
        let has_noticed = eventually(PATIENCE, || self.server.stdout().contains("lost"));
        assert!(has_noticed, "the program hangs or has failed after call {call}: {}", self.complaints());
    }

    fn complaints(&self) -> String {
        [&self.server].into_iter().chain(&self.relay).map(Process::stderr).collect()
    }

    /// Waits for the end of the connection, without sending.
    fn await_end(&self) -> ErrorKind {
        self.stream.set_nonblocking(false).and(self.stream.set_read_timeout(Some(PATIENCE))).unwrap();
        let length = (&self.stream).read(&mut [0]);
        length.map_or_else(|error| error.kind(), |length| [ErrorKind::UnexpectedEof, ErrorKind::InvalidData][length])
    }
}

/// The median number of calls that the agent makes from one promotion to the next, and the agent. The last of them
/// examine the socket again, so a longer freeze or thaw fits too.
fn measure_cycle(rig: &Rig, scene: (Carrier, Peer)) -> (usize, Process) {
    let (trial, mut cycles) = (Trial::new(rig, start_agent(rig, &rig.server, ""), 999, scene), [0; 21]);
    trial.trace(|tracer| cycles.fill_with(|| scene.0.run_to_promotion(&tracer))).unwrap();
    let median = *cycles.select_nth_unstable(10).1;
    assert!(median > 30, "a cycle of {median} calls has no room for a promotion and a hand-back");
    (median, trial.agent)
}

pub fn kill_the_agent_at_each_call(carrier: Carrier, peer: Peer) {
    let rig = rig().with_program("switcher");
    let (calls, _) = measure_cycle(&rig, (carrier, peer));
    for call in (0..calls).step_by(STRIDE) {
        assert!(eventually(PATIENCE, || !rig.server.is_attached()));
        let trial = Trial::new(&rig, start_agent(&rig, &rig.server, ""), call, (carrier, peer));
        let outcome = trial.kill(&trial.agent, call);
        trial.await_loss(call);
        let outcome = outcome.and_then(|_| duplex(&trial.stream, 1000, |read| read < 10_000));
        assert!(outcome.is_ok(), "{outcome:?} after call {call}: {}", trial.complaints());
    }
}

pub fn kill_the_program_at_each_call(carrier: Carrier, peer: Peer) {
    let rig = rig().with_program("switcher");
    let (calls, mut agent) = measure_cycle(&rig, (carrier, peer));
    for call in (0..calls).step_by(STRIDE) {
        let trial = Trial::new(&rig, agent, call, (carrier, peer));
        let ending = trial.kill(&trial.server, call).map_or_else(|error| error.kind(), |_| trial.await_end());
        // A socket with nothing unread is closed in order.
        let expected = if peer == Peer::Silent { &ENDINGS[..1] } else { &ENDINGS };
        assert!(expected.contains(&ending), "{ending} after call {call}");
        // A relay fails at any other ending than that.
        assert!(peer == Peer::Busy || trial.complaints().is_empty(), "after call {call}: {}", trial.complaints());
        agent = trial.agent;
    }
    assert!(eventually(PATIENCE, || rig.server.tool("ss", "-H --tcp state established").is_empty()));
    assert!(agent.is_running());
}

/// Stalls the agent before each of these calls on an option.
pub fn stall_the_agent(carrier: Carrier, calls: &[(libc::c_long, [i32; 2])]) {
    let rig = rig().with_program("switcher");
    let mut agent = start_agent(&rig, &rig.server, "");
    for (number, &(call, option)) in calls.iter().enumerate() {
        let trial = Trial::new(&rig, agent, number, (carrier, Peer::Busy));
        let stall = |tracer: Tracer| {
            tracer.run_to_option(call, option);
            thread::sleep(STALL);
        };
        trial.trace(stall).and_then(|_| duplex(&trial.stream, 1000, |read| read < 100_000)).unwrap();
        assert!(!trial.server.stdout().contains("lost"));
        agent = trial.agent;
    }
}

#[test]
fn a_connection_waits_for_an_agent_that_stalls_in_a_freeze_or_a_thaw() {
    // A freeze reads the windows, and a thaw sets them. Between the two requests a stalled agent may be given up.
    let windows = [libc::IPPROTO_TCP, libc::TCP_REPAIR_WINDOW];
    stall_the_agent(WIRE, &[(libc::SYS_getsockopt, windows), (libc::SYS_setsockopt, windows)]);
}

#[test]
fn a_silent_peer_is_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(WIRE, Peer::Silent);
}

#[test]
fn a_busy_peer_is_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(WIRE, Peer::Busy);
}

#[test]
fn a_silent_peer_is_told_whenever_the_program_is_killed() {
    kill_the_program_at_each_call(WIRE, Peer::Silent);
}

#[test]
fn a_busy_peer_is_told_whenever_the_program_is_killed() {
    kill_the_program_at_each_call(WIRE, Peer::Busy);
}
