//! Follows the guides, with the commands and the programs that their pages have.

use std::time::Duration;

use sidelane_testbed::{Host, PATIENCE, Process, Signal, eventually};
use sidelane_tests::{AS_NOBODY, LIMIT, Rig, Share};

fn blocks<const N: usize>(page: &str, language: &str) -> [String; N] {
    let opening = format!("```{language}\n");
    let blocks = page.split(&opening).skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned());
    blocks.collect::<Vec<_>>().try_into().expect("the test follows every block")
}

/// Runs a guide's line as root if it has `sudo`, and otherwise as nobody.
fn follow(rig: &Rig, host: &Host, line: &str) -> Process {
    let line = line.strip_prefix("sudo ").map_or_else(|| format!("{AS_NOBODY} {line}"), Into::into);
    let line = line.replace("192.0.2.1", &rig.server.ipv4().to_string()).replace("eth1", rig.server.interface());
    let line = line.replace("192.0.2.7", &rig.client.ipv4().to_string());
    // Each host has a core of its own, as a machine would.
    let mut shell = rig.command(host, &format!("USER=nobody taskset -c {} sh -c", host.cpu()));
    Process::spawn(shell.arg(format!("PATH=$PWD:/usr/bin:/usr/sbin; exec {line}")), LIMIT)
}

#[test]
fn speed_up_a_server() {
    let [doctor, server, benchmark, status] = blocks(include_str!("../../docs/guides/server.md"), "sh");
    let rig = Rig::new();
    follow(&rig, &rig.server, &doctor).wait().success();
    let mut server = follow(&rig, &rig.server, &server);
    server.await_output("Ready to accept connections");
    let share = Share::during(&rig.server, &rig.client, || {
        let benchmark = follow(&rig, &rig.client, &benchmark);
        assert!(eventually(PATIENCE, || {
            // One `status` after another would crowd the server's core.
            std::thread::sleep(Duration::from_millis(200));
            let text = follow(&rig, &rig.server, &status).wait().success().stdout;
            text.contains("lane: server0") && text.contains("Listening")
        }));
        assert!(benchmark.wait().success().stdout.contains("requests per second"));
    });
    server.signal(Signal::INT);
    assert!(server.wait().success().stderr.contains("accelerated"));
    share.assert_bypassed();
}

#[test]
fn run_a_feed_handler() {
    let page = include_str!("../../docs/guides/feed-handler.md");
    let ([agent, handler, status, publisher], programs) = (blocks(page, "sh"), blocks::<2>(page, "python"));
    let rig = Rig::new();
    ["handler.py", "publisher.py"].into_iter().zip(programs).for_each(|(name, text)| rig.write(name, text));
    let _agent = follow(&rig, &rig.server, &agent);
    assert!(eventually(PATIENCE, || rig.server.has_agent()));
    let handlers = [0; 2].map(|_| follow(&rig, &rig.server, &handler));
    let in_lanes = || follow(&rig, &rig.server, &status).wait().success().stdout.matches("lane: server0").count();
    assert!(eventually(PATIENCE, || in_lanes() == 2));
    follow(&rig, &rig.client, &publisher).wait().success();
    for handler in handlers {
        assert_eq!(handler.wait().success().stdout, "joined\n5000 ticks, 0 gaps\n");
    }
    assert_eq!(rig.server.counters().get("UdpInDatagrams"), 0);
}
