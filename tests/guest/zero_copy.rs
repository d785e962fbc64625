//! Zero-copy mode, between the two virtio NICs of the guest that `cargo xtask qemu` boots.

use std::fs;

use sidelane_testbed::sockperf::PingPong;
use sidelane_testbed::{Host, Network};
use sidelane_tests::{LATENCY, LIMIT, Rig, start_agent};

fn give_away_the_nics(client: &Host, server: &Host) {
    let in_guest = fs::read_to_string("/proc/cmdline").unwrap().contains("sidelane.guest");
    assert!(in_guest, "this test takes the machine's NICs, so it runs only under `cargo xtask qemu`");
    for (nic, host) in [("eth0", client), ("eth1", server)] {
        let mut ip = std::process::Command::new("ip");
        ip.args(["link", "set", nic, "netns", &host.namespace_path(), "name", host.interface()]);
        sidelane_testbed::Process::spawn(&mut ip, LIMIT).wait().success();
    }
}

#[test]
fn tcp_and_udp_are_bypassed_in_zero_copy_mode() {
    let rig = Rig::on(|| Network::wired_by(give_away_the_nics));
    let hosts = [&rig.client, &rig.server];
    let mut agents = hosts.map(|host| start_agent(&rig, host, &format!("--interface {}", host.interface())));
    for (agent, host) in agents.iter_mut().zip(hosts) {
        agent.await_output(host.interface());
    }

    let launcher = &rig.launcher(LATENCY);
    let options = &["--time", "3", "--msg-size", "700", "--data-integrity"];
    let run = PingPong { client_launcher: launcher, server_launcher: launcher, options, ..PingPong::default() };
    let reports = [true, false].map(|tcp| PingPong { tcp, ..run }.run(&rig));

    for (agent, host) in agents.iter().zip(hosts) {
        let log = agent.stderr();
        let modes: Vec<&str> =
            log.lines().filter(|line| line.contains(host.interface()) && line.contains("copy")).collect();
        assert!(
            !modes.is_empty() && modes.iter().all(|line| line.contains("zero-copy")),
            "not in zero-copy mode: {log}"
        );
    }
    for report in reports {
        let shares = [report.client_bypass, report.server_bypass];
        assert!(shares.iter().all(|&share| share > 0.9), "not bypassed: {shares:.3?} of the frames missed the kernel");
    }
}
