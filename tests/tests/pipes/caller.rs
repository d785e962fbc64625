//! The `caller` program, and the kernel's word on who carries its connection.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::process::{ChildStdin, Stdio};

use sidelane_testbed::{Host, Network, Process, eventually};
use sidelane_tests::{PATIENCE, PORT, Rig};

/// The segments of a chat that the kernel carries.
const SEGMENTS: u64 = 400;

/// A host with no link.
pub fn rig() -> Rig {
    Rig::on(Network::local).with_program("caller").with_program("mirror").with_program("last-words")
}

/// Overwrites the words of a process's pipe. Unless it `closes` them, the ways stay open.
pub fn spoil_pipe(process: &Process, seed: u64, closes: bool) {
    let (id, mut words) = (process.id(), [0; 512]);
    let maps = fs::read_to_string(format!("/proc/{id}/maps")).unwrap();
    let range = maps.lines().find(|line| line.contains("sidelane-pipe")).unwrap().split(' ').next().unwrap();
    let pipe = fs::File::options().write(true).open(format!("/proc/{id}/map_files/{range}")).unwrap();
    fastrand::Rng::with_seed(seed).fill(&mut words);
    words.iter_mut().step_by(128).for_each(|flags| *flags &= !u8::from(!closes));
    pipe.write_all_at(&words, 0).unwrap();
}

pub struct Caller {
    pub process: Process,
    host: Host,
    input: ChildStdin,
    orders: usize,
}

impl Caller {
    /// Starts `PREFIX ./caller ADDRESS` on the server's host.
    pub fn start(rig: &Rig, prefix: &str, address: SocketAddr) -> Self {
        rig.server.await_port(address.port());
        Self::run(rig, &rig.server, &format!("{prefix} ./caller {address}"))
    }

    /// Starts any program that takes orders so.
    pub fn run(rig: &Rig, host: &Host, line: &str) -> Self {
        let mut process = Process::spawn(rig.command(host, line).stdin(Stdio::piped()), rig.limit);
        Self { input: process.take_stdin(), process, host: host.clone(), orders: 0 }
    }

    /// One that is launched with `flags`, and whose connection to [`PORT`] is in a pipe.
    #[track_caller]
    pub fn piped(rig: &Rig, flags: &str) -> Self {
        let mut caller = Self::start(rig, &format!("./sidelane run {flags} --"), rig.server.address(PORT));
        caller.await_pipe();
        caller
    }

    pub fn tell(&mut self, order: &str) {
        writeln!(self.input, "{order}").unwrap();
        self.orders += 1;
    }

    /// The outcome of the last order, if it has one yet.
    pub fn outcome(&self) -> Option<String> {
        Some(self.process.stdout().lines().nth(self.orders - 1)?.split_once(": ")?.1.strip_suffix('.')?.into())
    }

    #[track_caller]
    pub fn answer(&mut self) -> String {
        let _ = eventually(PATIENCE, || self.outcome().is_some() || !self.process.is_running());
        self.outcome().unwrap_or_else(|| panic!("no answer to order {}: {}", self.orders, self.process.stderr()))
    }

    #[track_caller]
    pub fn ask(&mut self, order: &str) -> String {
        self.tell(order);
        self.answer()
    }

    /// Has it carry out an order, and returns how many segments the kernel saw.
    #[track_caller]
    pub fn does(&mut self, order: &str) -> u64 {
        let before = self.host.counters().kernel_packets();
        let answer = self.ask(order);
        assert!(answer.starts_with("Ok"), "{order}: {answer}");
        self.host.counters().kernel_packets() - before
    }

    #[track_caller]
    pub fn await_pipe(&mut self) {
        assert!(eventually(PATIENCE, || self.does("chat") == 0), "the connection stays in the kernel");
    }

    #[track_caller]
    pub fn assert_in_kernel(&mut self) {
        assert!((0..10).all(|_| self.does("chat") >= SEGMENTS), "the connection has left the kernel");
    }
}
