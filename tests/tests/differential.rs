//! Runs each case of `src/bin/calls` on the kernel and under sidelane. The two transcripts must agree, and the kernel's
//! counters must show the bypass, with frames arriving by `tc` and by AF_XDP, through a pipe, and under both profiles. Bulk stays in lanes
//! under `latency`, and is handed back under `auto`.
//!
//! - `--nocapture` prints the transcripts.
//! - `--ignored` runs each case twice on the kernel instead, which shows that it does not depend on timing.
//! - `DIFFERENTIAL_SEEDS=FIRST..END` chooses the seeds of the random cases. Each takes the next mix of case, family and
//!   set-up.
//! - `DIFFERENTIAL_FAMILIES=all` runs each case in every family under every set-up.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fmt, fs};

use libtest_mimic::{Arguments, Failed, Trial};
use sidelane::Mode;
use sidelane_testbed::{Host, Process, eventually};
use sidelane_tests::Rig;

const LIMIT: Duration = Duration::from_secs(15);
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

const SETUPS: [(Mode, &str); 4] =
    [(Mode::Tc, "latency"), (Mode::Tc, "auto"), (Mode::Copy, "latency"), (Mode::Pipe, "latency")];

/// The cases, by how their names begin, that cannot run with both ends in a pipe.
const NOT_PIPED: [&str; 9] = [
    "groups::",
    // A socket that is bound to a device or may share its port has no pipes.
    "datagrams::bound_to_the_device",
    "ports::second_socket",
    "ports::plain_socket",
    "ports::port_program",
    // The peers would use up the range.
    "ports::connections_share",
    // A pipe has no segments to stamp or to count.
    "timestamps::",
    "options::counts_go_on",
    // The peer is in the parent too.
    "children::fork_and_leave_it",
];
/// Those in which the kernel has a part between two readings: it carries a pipe's end, or a pipe is made anew.
const PARTLY_PIPED: [&str; 14] = [
    // Only the kernel tells the peer a hop limit.
    "datagrams::header_fields",
    "datagrams::traffic_class_of_each",
    "closing::peer_closes",
    "closing::peer_half_closes",
    "epoll::peer_hangs_up",
    "bystanders::promoted_under_a_wait",
    "threads::made_impatient",
    "threads::readers_share",
    "options::identity",
    "signals::interrupt",
    "signals::restart",
    "side_doors::by_syscall",
    "descriptors::duplicates",
    "epoll::duplicated_socket",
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
    profile: &'static str,
    verbose: bool,
}

impl Case {
    fn run(&self, rig: &Rig, side: Side) -> Result<Transcript, Failed> {
        let (mut local, mut peer) = ((self.family)(&rig.server), (self.family)(&rig.client));
        let is_piped = self.mode == Mode::Pipe;
        if is_piped {
            // The mapped family keeps the host's own address.
            local = match local {
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(ip) if ip.to_ipv4_mapped().is_none() => Ipv6Addr::LOCALHOST.into(),
                own => own,
            };
            peer = local;
        }
        let (interface, namespace) = (rig.server.interface(), rig.client.namespace_path());
        let mut line = format!("./calls run {} --seed {} --local {local} --peer {peer}", self.name, self.seed);
        line += &format!(" --interface {interface} --peer-namespace {namespace}");
        line += if is_piped { " --piped" } else { "" };
        if side == Side::Sidelane {
            let bulk = if self.profile == "latency" { "--keep-bulk" } else { "" };
            line = format!("./sidelane run --profile {} {bulk} -- {line} --accelerated", self.profile);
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
        let may_leave = self.profile == "auto" || is_among(self.mode, &self.name, &PARTLY_PIPED);
        let faults =
            [actual.differences_from(&expected), expected.wrong_readings(false), actual.wrong_readings(may_leave)]
                .concat();
        if !faults.is_empty() {
            return Err(format!("{}\n{}", faults.join("\n"), actual.stderr).into());
        }
        if side == Side::Sidelane && self.mode != Mode::Pipe {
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
    ///
    /// Where a flow `may_leave`, as under `auto`, one reading that shows the bypass is enough.
    fn wrong_readings(&self, may_leave: bool) -> Vec<String> {
        if self.readings.is_empty() {
            return vec![format!("{}: the case never checks the bypass", self.side)];
        }
        if may_leave && self.side == Side::Sidelane && self.readings.iter().any(|line| line.ends_with("[]")) {
            return Vec::new();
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

fn is_among(mode: Mode, name: &str, piped_cases: &[&str]) -> bool {
    mode == Mode::Pipe && piped_cases.iter().any(|start| name.starts_with(start))
}

/// Whether neither host has a TCP connection, those in TIME-WAIT aside.
fn is_quiet(rig: &Rig) -> bool {
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap();
    let has_none = || read("sockstat").contains("TCP: inuse 0") && read("sockstat6").contains("TCP6: inuse 0");
    rig.server.run(has_none) && rig.client.run(has_none)
}

fn new_rig(mode: Mode) -> Rig {
    let rig = Rig::new().in_mode(if mode == Mode::Pipe { Mode::Tc } else { mode }).with_program("calls");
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
    let Ok(seeds) = env::var("DIFFERENTIAL_SEEDS") else { return 0..144 };
    let range = seeds.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.expect("DIFFERENTIAL_SEEDS must be FIRST..END")
}

fn main() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let names = Process::spawn(Command::new(env!("CARGO_BIN_EXE_calls")).arg("list"), LIMIT).wait().success().stdout;
    let (random, fixed): (Vec<_>, Vec<_>) = names.lines().partition(|name| name.starts_with("random::"));
    let mut trials = Vec::new();
    for (setup, (mode, profile)) in SETUPS.into_iter().enumerate() {
        // Each case meets another family in each set-up.
        let is_exhaustive = env::var_os("DIFFERENTIAL_FAMILIES").is_some_and(|families| families == "all");
        let fixed = fixed.iter().enumerate().flat_map(|(number, &name)| {
            let families = (0..FAMILIES.len()).filter(move |family| is_exhaustive || *family == (number + setup) % 3);
            families.map(move |family| (name, name.to_owned(), family, 0))
        });
        let random = seeds().filter(|seed| *seed as usize / FAMILIES.len() % SETUPS.len() == setup).map(|seed| {
            let name = random[seed as usize % random.len()];
            (name, format!("{name}::{seed}"), seed as usize % FAMILIES.len(), seed)
        });
        for (name, title, family, seed) in fixed.chain(random).filter(|case| !is_among(mode, case.0, &NOT_PIPED)) {
            let (label, family) = FAMILIES[family];
            let case = Case { name: name.to_owned(), family, seed, mode, profile, verbose: arguments.nocapture };
            let side = if arguments.ignored { Side::Kernel } else { Side::Sidelane };
            let trial = Trial::test(format!("{mode}::{profile}::{title}::{label}"), move || case.compare(side));
            trials.push(trial.with_ignored_flag(arguments.ignored));
        }
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    // A static is never dropped, and the rig has a folder to remove.
    drop(RIG.lock().unwrap().take());
    conclusion.exit_code()
}
