//! Busy polling under the preload library.

use std::fs;

use sidelane_testbed::sockperf::PingPong;
use sidelane_testbed::{Host, Network};
use sidelane_tests::LATENCY;

use crate::agent::{Agent, ZERO_COPY};
use crate::machine;

pub const BUSY_POLLED: &str = "TcpExtBusyPollRxPackets";

/// Has the host's NIC hold its interrupt back while it is polled, or no longer.
pub fn defer_interrupts(host: &Host, is_on: bool) {
    for (file, value) in [("napi_defer_hard_irqs", "2"), ("gro_flush_timeout", "20000000")] {
        let path = format!("/sys/class/net/{}/{file}", host.interface());
        host.run(|| fs::write(path, if is_on { value } else { "0" })).unwrap();
    }
}

#[test]
fn the_shim_is_bypassed_at_both_ends_and_only_the_one_that_asks_busy_polls() {
    let rig = &machine::rig();
    let Network { client, server } = &**rig;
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
