//! A switch disturbs only its own flow.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::{ChildStdin, Stdio};
use std::time::Duration;

use sidelane_testbed::{Process, Signal, eventually, patient};
use sidelane_tests::{LATENCY, LIMIT, PATIENCE, PORT, Rig, Tracer, start_agent};

/// `bystander.py` on the server, and the far ends of its connections.
struct Scene {
    program: Process,
    input: ChildStdin,
    orders: usize,
    listener: TcpListener,
    agent: Process,
    rig: Rig,
}

impl Scene {
    fn new() -> Self {
        let rig = Rig::new();
        rig.write("bystander.py", include_str!("../programs/bystander.py"));
        let agent = start_agent(&rig, &rig.server, "");
        let listener = rig.client.run(|| TcpListener::bind(rig.client.address(PORT))).unwrap();
        let line = format!("./sidelane run {LATENCY} -- python3 bystander.py {} {PORT}", rig.client.ipv4());
        let mut program = Process::spawn(rig.command(&rig.server, &line).stdin(Stdio::piped()), LIMIT);
        Self { input: program.take_stdin(), program, orders: 0, listener, agent, rig }
    }

    fn order(&mut self, line: &str) {
        writeln!(self.input, "{line}").unwrap();
        self.orders += 1;
    }

    /// Whether the program carries out all of its orders.
    fn obeys(&self, limit: Duration) -> bool {
        eventually(limit, || self.program.stdout().contains(&format!("done {};", self.orders - 1)))
    }

    fn accept(&self) -> TcpStream {
        patient(self.listener.accept().unwrap().0)
    }

    /// Has the program connect by this order, and waits for the freeze, which the kernel counts.
    fn promoted(&mut self, order: &str) -> TcpStream {
        let freezes = |rig: &Rig| rig.server.counters().get("TcpEstabResets");
        let before = freezes(&self.rig);
        self.order(order);
        let stream = self.accept();
        assert!(eventually(PATIENCE, || freezes(&self.rig) > before) && self.obeys(PATIENCE));
        stream
    }

    /// Asserts that the connection of this number echoes, past the kernel.
    #[track_caller]
    fn assert_in_lane(&mut self, number: usize, stream: &mut TcpStream) {
        let before = self.rig.server.counters().get("TcpInSegs");
        stream.write_all(b"ping").unwrap();
        self.await_echo(number, stream, b"ping");
        assert_eq!(self.rig.server.counters().get("TcpInSegs"), before, "the kernel carried it");
    }

    #[track_caller]
    fn await_echo(&mut self, number: usize, stream: &mut TcpStream, sent: &[u8; 4]) {
        let mut echoed = [0; 4];
        self.order(&format!("echo {number}"));
        stream.read_exact(&mut echoed).unwrap();
        assert_eq!(&echoed, sent);
    }
}

fn unacknowledged(stream: &TcpStream) -> i32 {
    let mut length = 0;
    // SAFETY: the request writes one integer.
    assert_eq!(unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut length) }, 0);
    length
}

/// If the ACKs had to wait until the program gave up on its agent, the connection would be reset with them.
#[test]
fn a_slow_agent_holds_up_no_acknowledgement() {
    let mut scene = Scene::new();
    let (mut first, _second) = (scene.promoted("open"), scene.promoted("open"));
    // The agent is awaited by the background thread for a promotion, and by the program's thread for a hand-back.
    for order in ["open", "close 1"] {
        scene.assert_in_lane(0, &mut first);
        scene.agent.signal(Signal::STOP);
        scene.order(order);
        // The background thread turns to the agent's link four times a second.
        std::thread::sleep(Duration::from_millis(600));
        first.write_all(b"more").unwrap();
        assert!(eventually(PATIENCE, || unacknowledged(&first) == 0));
        scene.agent.signal(Signal::CONT);
        scene.await_echo(0, &mut first, b"more");
    }
}

/// A reader spins with its lane locked. While it is held still, whoever asks for that lock waits.
#[test]
fn a_switch_leaves_the_lanes_of_other_threads_alone() {
    let mut scene = Scene::new();
    let _ours = [scene.promoted("open"), scene.promoted("open")];
    let mut theirs = scene.promoted("thread");
    assert!(eventually(PATIENCE, || scene.program.stdout().contains("thread ")));
    let output = scene.program.stdout();
    let reader = output.split("thread ").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap();
    // The background thread looks through every lane now and then, and may get there just as the reader is stopped.
    let is_left_alone = (0..2).any(|number| {
        // For 10 s after another thread has asked for the lock, the reader spins without it.
        std::thread::sleep(Duration::from_secs(11 * number));
        theirs.write_all(b"x").and_then(|()| theirs.read_exact(&mut [0])).unwrap();
        std::thread::sleep(Duration::from_millis(50));
        let _held = Tracer::seize(reader);
        scene.order(&format!("close {number}"));
        scene.obeys(Duration::from_secs(3))
    });
    assert!(is_left_alone);
}

/// If `connect` waited for the agent, the program would give up on it, and reset the first connection.
#[test]
fn connecting_waits_for_no_agent() {
    let mut scene = Scene::new();
    let mut first = scene.promoted("open");
    scene.agent.signal(Signal::STOP);
    let open = |_| {
        scene.order("open");
        scene.accept()
    };
    let mut others: Vec<_> = (0..20).map(open).collect();
    assert!(scene.obeys(PATIENCE));
    scene.assert_in_lane(0, &mut first);
    let last = others.last_mut().unwrap();
    last.write_all(b"soon").unwrap();
    scene.await_echo(20, last, b"soon");

    // All are promoted without any traffic.
    scene.agent.signal(Signal::CONT);
    assert!(eventually(PATIENCE, || scene.rig.server.counters().get("TcpEstabResets") == 21));
    for (number, stream) in (1..).zip(&mut others) {
        scene.assert_in_lane(number, stream);
    }
}
