//! Runs each case of `src/bin/calls` on the kernel and under sidelane. The two transcripts must agree, and the kernel's
//! counters must show the bypass, with frames arriving by `tc` and by AF_XDP.
//!
//! - `--nocapture` prints the transcripts.
//! - `--ignored` runs each case twice on the kernel instead, which shows that it does not depend on timing.
//! - `DIFFERENTIAL_SEEDS=FIRST..END` chooses the seeds of the random cases.

use std::net::IpAddr;
use std::ops::Range;
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fmt, fs};

use libtest_mimic::{Arguments, Failed, Trial};
use sidelane::Mode;
use sidelane_testbed::{Host, Process, eventually};
use sidelane_tests::{LATENCY, Rig};

const LIMIT: Duration = Duration::from_secs(10);
/// Time for a delayed ACK and a retransmission. Connections that take longer to close are left with their network.
const SETTLING: Duration = Duration::from_millis(300);
/// What marks a line as a reading of the kernel's counters.
const READING: &str = "the kernel saw [";

type Family = fn(&Host) -> IpAddr;
const FAMILIES: [(&str, Family); 3] = [
    ("v4", |host| host.ipv4().into()),
    ("v6", |host| host.ipv6().into()),
    ("mapped", |host| host.ipv4().to_ipv6_mapped().into()),
];

/// The cases share a network and its agent, until one fails and may have spoilt them.
static RIG: Mutex<Option<(Mode, Rig)>> = Mutex::new(None);

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Kernel,
    Sidelane,
}

#[derive(Clone)]
struct Case {
    name: String,
    family: Family,
    seed: u64,
    mode: Mode,
    verbose: bool,
}

impl Case {
    fn run(&self, rig: &Rig, side: Side) -> Result<Transcript, Failed> {
        let (local, peer) = ((self.family)(&rig.server), (self.family)(&rig.client));
        let (interface, namespace) = (rig.server.interface(), rig.client.namespace_path());
        let mut line = format!("./calls run {} --seed {} --local {local} --peer {peer}", self.name, self.seed);
        line += &format!(" --interface {interface} --peer-namespace {namespace}");
        if side == Side::Sidelane {
            line = format!("./sidelane run {LATENCY} -- {line} --accelerated");
        }
        let finished = Process::spawn(&mut rig.command(&rig.server, &line), LIMIT).wait();
        if self.verbose {
            println!("\n$ {line}\n{}", finished.stdout);
        }
        if !finished.status.success() {
            return Err(finished.into());
        }
        let lines = finished.stdout.lines().map(str::to_owned);
        let (readings, results) = lines.partition(|line| line.contains(READING));
        Ok(Transcript { side, results, readings, stderr: finished.stderr })
    }

    fn compare(&self, side: Side) -> Result<(), Failed> {
        let kept = RIG.lock().unwrap().take().filter(|(mode, _)| *mode == self.mode);
        let rig = kept.map_or_else(|| new_rig(self.mode), |(_, rig)| rig);
        let expected = self.run(&rig, Side::Kernel)?;
        // A late segment of an earlier run's connection would count against the bypass.
        let rig = if eventually(SETTLING, || is_quiet(&rig)) {
            rig
        } else {
            drop(rig);
            new_rig(self.mode)
        };
        let actual = self.run(&rig, side)?;
        let faults = [actual.differences_from(&expected), expected.wrong_readings(), actual.wrong_readings()].concat();
        if !faults.is_empty() {
            return Err(format!("{}\n{}", faults.join("\n"), actual.stderr).into());
        }
        if side == Side::Sidelane {
            rig.assert_mode();
        }
        *RIG.lock().unwrap() = Some((self.mode, rig));
        Ok(())
    }
}

struct Transcript {
    side: Side,
    results: Vec<String>,
    readings: Vec<String>,
    stderr: String,
}

impl Transcript {
    fn differences_from(&self, expected: &Self) -> Vec<String> {
        let line = |of: &Self, at: usize| format!("{}: {}", of.side, of.results.get(at).map_or("(ended)", |line| line));
        let all = 0..self.results.len().max(expected.results.len());
        let differing = all.filter(|&at| self.results.get(at) != expected.results.get(at));
        differing.take(8).map(|at| format!("{}\n{}\n", line(expected, at), line(self, at))).collect()
    }

    /// The kernel's side is the control: a check that sees nothing there would prove nothing under sidelane.
    fn wrong_readings(&self) -> Vec<String> {
        if self.readings.is_empty() {
            return vec![format!("{}: the case never checks the bypass", self.side)];
        }
        let wrong = self.readings.iter().filter(|line| line.ends_with("[]") != (self.side == Side::Sidelane));
        wrong.take(8).map(|line| format!("{}: {line}", self.side)).collect()
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Kernel { "  kernel" } else { "sidelane" })
    }
}

/// Whether neither host has a TCP connection, those in TIME-WAIT aside.
fn is_quiet(rig: &Rig) -> bool {
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
    let has_none = || read("sockstat").contains("TCP: inuse 0") && read("sockstat6").contains("TCP6: inuse 0");
    rig.server.run(has_none) && rig.client.run(has_none)
}

fn new_rig(mode: Mode) -> Rig {
    let rig = Rig::new().in_mode(mode).with_program("calls");
    rig.write("unsound.c", include_str!("../programs/unsound.c"));
    rig.start(&rig.server, "cc -Wall -Wextra -Werror -shared -fPIC -pthread -o unsound.so unsound.c").wait().success();
    // The errors that one case provokes must not use up those of the next.
    for host in [&rig.client, &rig.server] {
        host.sysctl("net.ipv4.icmp_ratelimit", "0");
        host.sysctl("net.ipv6.icmp.ratelimit", "0");
    }
    rig
}

fn seeds() -> Range<u64> {
    let Ok(seeds) = env::var("DIFFERENTIAL_SEEDS") else { return 0..3 };
    let range = seeds.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.expect("DIFFERENTIAL_SEEDS must be FIRST..END")
}

fn main() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let names = Process::spawn(Command::new(env!("CARGO_BIN_EXE_calls")).arg("list"), LIMIT).wait().success().stdout;
    let mut trials = Vec::new();
    for (mode, name) in [Mode::Tc, Mode::Copy].into_iter().flat_map(|mode| names.lines().map(move |name| (mode, name)))
    {
        let is_random = name.starts_with("random::");
        for seed in if is_random { seeds() } else { 0..1 } {
            for (label, family) in FAMILIES {
                let title = if is_random { format!("{name}::{seed}::{label}") } else { format!("{name}::{label}") };
                let case = Case { name: name.to_owned(), family, seed, mode, verbose: arguments.nocapture };
                let side = if arguments.ignored { Side::Kernel } else { Side::Sidelane };
                trials.push(
                    Trial::test(format!("{mode}::{title}"), move || case.compare(side))
                        .with_ignored_flag(arguments.ignored),
                );
            }
        }
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    // A static is never dropped, and the rig has a folder to remove.
    drop(RIG.lock().unwrap().take());
    conclusion.exit_code()
}
