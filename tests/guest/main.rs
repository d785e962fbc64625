//! Zero-copy mode, between the two virtio NICs of the guest that `cargo xtask qemu` boots.

mod kills;
mod levels;
mod memory;

use std::fs;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use sidelane_testbed::sockperf::PingPong;
use sidelane_testbed::{Host, Network, Process, Signal};
use sidelane_tests::{LATENCY, LIMIT, Rig};

const ZERO_COPY: &str = "in zero-copy mode";
const BUSY_POLLED: &str = "TcpExtBusyPollRxPackets";

/// The guest has one pair of NICs, so the tests take turns on one rig.
fn rig() -> MutexGuard<'static, Rig> {
    static RIG: LazyLock<Mutex<Rig>> = LazyLock::new(|| Rig::on(|| Network::wired_by(give_away_the_nics)).into());
    RIG.lock().unwrap_or_else(PoisonError::into_inner)
}

fn give_away_the_nics(client: &Host, server: &Host) {
    let in_guest = fs::read_to_string("/proc/cmdline").unwrap().contains("sidelane.guest");
    assert!(in_guest, "this test takes the machine's NICs, so it runs only under `cargo xtask qemu`");
    for (nic, host) in [("eth0", client), ("eth1", server)] {
        let mut ip = std::process::Command::new("ip");
        ip.args(["link", "set", nic, "netns", &host.namespace_path(), "name", host.interface()]);
        Process::spawn(&mut ip, LIMIT).wait().success();
    }
}

/// An agent on the first CPU, which is on the first NUMA node. Dropping it waits until it has detached.
struct Agent(Option<Process>);

impl Agent {
    /// Waits until it has attached and logged each of `lines`.
    #[track_caller]
    fn start(rig: &Rig, host: &Host, flags: &str, lines: &[&str]) -> Self {
        let name = host.interface();
        let mut agent = rig.start(host, &format!("taskset 1 ./sidelane agent --interface {name} {flags}"));
        agent.await_output(&format!("attached {name}"));
        lines.iter().for_each(|line| agent.await_output(line));
        Self(Some(agent))
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if let Some(agent) = self.0.take().filter(|_| !std::thread::panicking()) {
            agent.signal(Signal::TERM);
            agent.wait().success();
        }
    }
}

/// Has the host's NIC hold its interrupt back while it is polled, or no longer.
fn defer_interrupts(host: &Host, is_on: bool) {
    for (file, value) in [("napi_defer_hard_irqs", "2"), ("gro_flush_timeout", "20000000")] {
        let path = format!("/sys/class/net/{}/{file}", host.interface());
        host.run(|| fs::write(path, if is_on { value } else { "0" })).unwrap();
    }
}

#[test]
fn the_shim_is_bypassed_at_both_ends_and_only_the_one_that_asks_busy_polls() {
    let rig = &rig();
    let Network { client, server } = &***rig;
    let lines =
        [ZERO_COPY, "busy polling, with a budget of 16", "no hardware steering: its driver has no n-tuple rules"];
    defer_interrupts(server, true);
    let _agents = [
        Agent::start(rig, client, "", &[ZERO_COPY]),
        Agent::start(rig, server, "--busy-poll 16 --hardware-queue 0", &lines),
    ];

    let launcher = &rig.launcher(LATENCY);
    let options = &["--time", "3", "--msg-size", "700", "--data-integrity"];
    let run = PingPong { client_launcher: launcher, server_launcher: launcher, options, ..PingPong::default() };
    for tcp in [true, false] {
        let before = [client, server].map(Host::counters);
        let report = PingPong { tcp, ..run }.run(rig);
        let shares = [report.client_bypass, report.server_bypass];
        assert!(shares.iter().all(|&share| share > 0.9), "not bypassed: {shares:.3?} of the frames missed the kernel");

        let after = [client, server].map(Host::counters);
        let count = |name| [0, 1].map(|end| after[end].get(name) - before[end].get(name));
        let (polled, frames) = (count(BUSY_POLLED), count("LinkInFrames"));
        println!("{polled:?} of {frames:?} frames were busy-polled; median {} µs", report.percentile(50.0));
        assert!(polled[0] == 0 && polled[1] > frames[1] / 2);
    }
    defer_interrupts(server, false);
}
