//! What is run on fresh networks with two links, and the figures that come of it.

use std::env;
use std::io::Write;
use std::path::Path;
use std::process::{ChildStdin, Stdio};
use std::thread::sleep;
use std::time::Duration;

use clap::ValueEnum;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sidelane_benches::{Figures, median};
use sidelane_testbed::{Host, Network, PATIENCE, Process, Signal, eventually};

use crate::roles::{END, Role, START_A_PROCESS, START_ONE_ASIDE, WARM_UP};

const LIMIT: Duration = Duration::from_secs(600);
/// The datagrams of one second.
const SECOND: u32 = 8000;
/// How many turns each side takes for them.
const TURNS: u32 = 20;
const LATENCY: Option<&str> = Some("latency");

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Case {
    /// From a send to the receive of a subscriber that spins
    Latency,
    /// The time that the subscribers' host spends on a datagram
    Cpu,
    /// The ages of datagrams in an epoll loop with 200 groups on each of two links, under the default profile
    Day,
}

/// The kernel's network, or sidelane's.
struct Side<'a> {
    network: Network,
    sidelane: &'a Path,
    is_accelerated: bool,
}

struct Publisher {
    process: Process,
    input: ChildStdin,
    orders: usize,
}

impl Publisher {
    fn begin(&mut self, phase: u8, count: u32) {
        writeln!(self.input, "{phase} {count}").expect("the publisher runs");
        self.orders += 1;
    }

    /// Returns the median time of a send.
    fn send(&mut self, phase: u8, count: u32) -> f64 {
        self.begin(phase, count);
        // Looking for its answer meanwhile would take a core from what is measured.
        sleep(Duration::from_secs(1) * count / SECOND);
        self.process.await_output(&format!("after {}\n", self.orders - 1));
        last_figures(&self.process.stdout())[0]
    }
}

fn last_figures(output: &str) -> Vec<f64> {
    output.lines().last().into_iter().flat_map(|line| line.split(' ')).map_while(|word| word.parse().ok()).collect()
}

fn figures_of(process: Process) -> Vec<f64> {
    last_figures(&process.wait().success().stdout)
}

/// Runs a case on two networks. Returns the kernel's figures and sidelane's.
pub fn run(sidelane: &Path, case: Case, silence: Duration) -> [Figures; 2] {
    let sides = [false, true].map(|is_accelerated| Side::new(sidelane, is_accelerated));
    // The agents and the tools share the publisher's core, as they would a host's housekeeping cores.
    let (all, mut own) = (sched_getaffinity(None).expect("our CPUs"), CpuSet::new());
    own.set(sides[0].network.client.cpu());
    sched_setaffinity(None, &own).expect("it is one of ours");
    let _agents = sides.each_ref().map(Side::start_agent);
    let figures = match case {
        Case::Latency => latency(&sides),
        Case::Cpu => cpu(&sides),
        Case::Day => sides.each_ref().map(|side| side.day(silence)),
    };
    sched_setaffinity(None, &all).expect("they were ours");
    figures
}

/// Feeds so many subscribers on each side. The machine's speed changes from one second to the next, so the sides take short
/// turns, between which their subscribers are stopped. Returns the median time of a send, and each one's figures.
fn feed(sides: &[Side<'_>; 2], publishers: &mut [Publisher; 2], role: Role, count: usize) -> [(f64, Vec<Vec<f64>>); 2] {
    let signal = |subscribers: &[Process], signal| subscribers.iter().for_each(|it| it.signal(signal));
    let mut feeds = [0, 1].map(|side| {
        let subscribers: Vec<_> = (0..count).map(|_| sides[side].subscriber(role, LATENCY)).collect();
        publishers[side].send(WARM_UP, SECOND);
        signal(&subscribers, Signal::STOP);
        (subscribers, sides[side].read_from_kernel(), Vec::new())
    });
    for _ in 0..TURNS {
        for ((subscribers, _, sends), publisher) in feeds.iter_mut().zip(&mut *publishers) {
            signal(subscribers, Signal::CONT);
            publisher.send(WARM_UP, SECOND / TURNS / 10);
            sends.push(publisher.send(0, SECOND / TURNS));
            signal(subscribers, Signal::STOP);
        }
    }
    let mut others = sides.iter().zip(publishers);
    feeds.map(|(subscribers, before, sends)| {
        let (side, publisher) = others.next().expect("there are two of each");
        let share = (side.read_from_kernel() - before) as f64 / f64::from(SECOND) / count as f64;
        assert!(if side.is_accelerated { share < 0.01 } else { share > 0.9 }, "{share} came by the kernel");
        signal(&subscribers, Signal::CONT);
        publisher.send(END, 1);
        let figures: Vec<_> = subscribers.into_iter().map(figures_of).collect();
        assert!(figures.iter().all(|figures| figures[0] == f64::from(SECOND)), "datagrams were lost: {figures:?}");
        (median(sends).expect("there were turns"), figures)
    })
}

fn latency(sides: &[Side<'_>; 2]) -> [Figures; 2] {
    let mut rows = [const { Figures::new() }; 2];
    for (name, is_always) in [("an accelerated publisher", true), ("a publisher of the same kind", false)] {
        let start =
            |side: &Side<'_>| side.publisher(Role::Publisher, LATENCY.filter(|_| is_always || side.is_accelerated));
        for (rows, (_, figures)) in
            rows.iter_mut().zip(feed(sides, &mut sides.each_ref().map(start), Role::Subscriber, 1))
        {
            rows.extend(
                [("p50", 1), ("p99", 2)].map(|(what, at)| (format!("from {name}, {what}, ns"), figures[0][at])),
            );
        }
    }
    rows
}

/// On a veth the receiving host's kernel runs within the send. So one figure has all of that, and one leaves out what a
/// send takes when that host drops it on arrival. The subscribers share a core, and their spinning is not counted.
fn cpu(sides: &[Side<'_>; 2]) -> [Figures; 2] {
    let mut publishers = sides.each_ref().map(|side| side.publisher(Role::Publisher, LATENCY));
    let bare = [0, 1].map(|side| sides[side].time_dropped_send(&mut publishers[side]));
    let (bare, mut rows) = (bare[0].min(bare[1]), [const { Figures::new() }; 2]);
    for count in [1, 8] {
        for (rows, (send, figures)) in rows.iter_mut().zip(feed(sides, &mut publishers, Role::Yielder, count)) {
            let all = send + figures.iter().map(|figures| figures[3]).sum::<f64>();
            let times =
                [("CPU time for a datagram", all), ("without the publisher's", all - bare), ("in the send", send)];
            rows.extend(times.map(|(what, time)| (format!("with {count} subscribing, {what}, ns"), time)));
        }
    }
    rows
}

impl<'a> Side<'a> {
    fn new(sidelane: &'a Path, is_accelerated: bool) -> Self {
        let network = Network::new();
        network.add_second_link();
        network.server.sysctl("net.ipv4.igmp_max_memberships", "1000");
        Self { network, sidelane, is_accelerated }
    }

    fn start_agent(&self) -> Process {
        let agent = Process::spawn(self.network.server.command(self.sidelane).arg("agent"), LIMIT);
        assert!(eventually(PATIENCE, || self.network.server.has_agent()), "the agent did not start");
        agent
    }

    /// Starts a program, under the launcher if it has a profile.
    fn start(&self, host: &Host, role: Role, profile: Option<&str>) -> Process {
        let mut command = host.pinned_command("env");
        // The loader of each child would search Cargo's folders, which a user's program does not have.
        command.env_remove("LD_LIBRARY_PATH");
        // A datagram would age while the agent or a tool had taken the core from its sender.
        command.args(matches!(role, Role::WidePublisher).then_some(["chrt", "--fifo", "1"]).into_iter().flatten());
        if let Some(profile) = profile {
            command.arg(self.sidelane).args(["run", "--profile", profile, "--"]);
        }
        command.arg(env::current_exe().expect("the path of this benchmark"));
        command.args(["--role", role.to_possible_value().expect("no role is skipped").get_name()]);
        command.args(["--other-cpu", &self.network.client.cpu().to_string()]);
        Process::spawn(command.stdin(Stdio::piped()), LIMIT)
    }

    fn publisher(&self, role: Role, profile: Option<&str>) -> Publisher {
        let mut process = self.start(&self.network.client, role, profile);
        Publisher { input: process.take_stdin(), process, orders: 0 }
    }

    fn subscriber(&self, role: Role, profile: Option<&str>) -> Process {
        let mut process = self.start(&self.network.server, role, profile.filter(|_| self.is_accelerated));
        process.await_output("ready");
        process
    }

    fn read_from_kernel(&self) -> u64 {
        self.network.server.counters().get("UdpInDatagrams")
    }

    fn time_dropped_send(&self, publisher: &mut Publisher) -> f64 {
        let server = &self.network.server;
        let hook = format!("type filter hook ingress device {} priority 0; policy drop;", server.interface());
        server.nft(&format!("add table netdev t; add chain netdev t c {{ {hook} }}"));
        publisher.send(WARM_UP, SECOND);
        let time = publisher.send(WARM_UP, SECOND / 2);
        server.nft("flush ruleset");
        time
    }

    fn day(&self, silence: Duration) -> Figures {
        let (server, mut publisher) = (&self.network.server, self.publisher(Role::WidePublisher, None));
        publisher.begin(0, SECOND);
        let handler = self.subscriber(Role::Handler, Some("auto"));
        sleep(Duration::from_secs(1));
        publisher.send(0, 1);
        let before = self.read_from_kernel();
        publisher.send(WARM_UP, SECOND);
        sleep(silence);
        publisher.send(1, SECOND);
        publisher.begin(2, SECOND);
        sleep(Duration::from_millis(300));
        let chain = "add chain inet t c { type filter hook input priority 0; }; add rule inet t c tcp dport 23 drop";
        server.nft(&format!("flush ruleset; add table inet t; {chain}"));
        sleep(Duration::from_millis(700));
        let read_from_kernel = self.read_from_kernel() - before;
        for (order, phase) in [(START_ONE_ASIDE, 3), (START_A_PROCESS, 4)] {
            publisher.begin(order, 1);
            publisher.send(phase, SECOND);
        }
        let mut second = self.start(server, Role::Handler, None);
        second.await_output("ready");
        publisher.send(5, SECOND);
        publisher.send(END, 1);

        let figures = figures_of(handler);
        let phases = [
            "at start-up",
            "after the silence",
            "across a firewall reload",
            "across a system() on another thread",
            "across a system() in the loop",
            "beside a plain twin",
        ];
        let mut rows = vec![("joining 400 groups, µs".into(), figures[0] / 1000.0)];
        for (index, (phase, figures)) in phases.into_iter().zip(figures[1..].chunks(4)).enumerate() {
            assert!(index == 0 || figures[0] == f64::from(SECOND), "{} datagrams came {phase}", figures[0]);
            let ages = [("p50", 1), ("p99", 2), ("oldest", 3)];
            rows.extend(ages.map(|(what, at)| (format!("age {phase}, {what}, µs"), figures[at] / 1000.0)));
        }
        rows.push(("of the 24,000 datagrams after start-up, read from the kernel".into(), read_from_kernel as f64));
        rows
    }
}
