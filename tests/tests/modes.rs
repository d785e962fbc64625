//! Which mode an interface gets, who decides, and how the operator learns of it.

use serde_json::Value;
use sidelane_testbed::{Link, eventually};
use sidelane_tests::{EAGER, Echoes, PATIENCE, PORT, Rig, start_agent};

fn rig() -> Rig {
    Rig::new().with_program("mirror")
}

/// Asserts what `sidelane status` says of the server's interface, and that the kernel agrees.
#[track_caller]
fn assert_mode(rig: &Rig, mode: &str, why: &str) {
    let mut found = Value::Null;
    let is_shown = eventually(PATIENCE, || {
        let status = rig.start(&rig.server, "./sidelane status --json").wait().success().stdout;
        found = serde_json::from_str::<Value>(&status).unwrap()["interfaces"][0].take();
        found["mode"] == mode && found["why"].as_str().is_some_and(|text| text.contains(why))
    });
    assert!(is_shown, "expected {mode} because {why:?}, in {found}");
    assert_eq!(rig.server.has_xdp(), mode != "tc");
}

#[test]
fn a_veth_gets_tc_named_or_not_and_native_xdp_only_by_asking() {
    for (flags, mtu, mode, why) in [
        ("", 1500, "tc", "its peer's offloads"),
        ("--interface server0", 1500, "tc", "its peer's offloads"),
        ("--interface server0 --mode copy", 1500, "copy", "`--mode` asks"),
        ("--interface server0 --mode zero-copy", 1500, "tc", "offers no zero-copy"),
        ("--interface server0 --mode copy", 9000, "tc", "MTU above 3,046"),
    ] {
        let rig = Rig::with(Link { queues: 1, mtu }).with_program("mirror");
        let _server = rig.mirror(&format!("{EAGER} {flags}"), PORT, "");
        let _pair = rig.bypassing(PORT);
        assert_mode(&rig, mode, why);
    }
}

#[test]
fn an_agents_mode_holds_whatever_its_clients_ask() {
    for (flags, why) in [("--mode tc", "`--mode` asks"), ("--interface server0", "its peer's offloads")] {
        let rig = rig();
        let _agent = start_agent(&rig, &rig.server, flags);
        let _server = rig.mirror(&format!("{EAGER} --interface server0 --mode copy"), PORT, "");
        // First from the agent, and then from the lane.
        assert_mode(&rig, "tc", why);
        let _pair = rig.bypassing(PORT);
        assert_mode(&rig, "tc", why);
    }
}

#[test]
fn a_program_gets_another_mode_only_once_nobody_uses_the_interface() {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, "");
    let asking = format!("{EAGER} --interface server0 --mode copy");
    let first = rig.mirror(EAGER, PORT, "");
    let mut kept = rig.bypassing(PORT);
    let second = rig.mirror(&asking, PORT + 1, "");
    rig.bypassing(PORT + 1).tcp.finish();
    assert_mode(&rig, "tc", "");
    kept.await_bypass(&rig.server);

    drop((first, second));
    let _third = rig.mirror(&asking, PORT + 2, "");
    let _pair = rig.bypassing(PORT + 2);
    assert_mode(&rig, "copy", "");
}

#[test]
fn an_mtu_that_outgrows_the_frames_costs_no_connection() {
    let rig = rig();
    let _server = rig.mirror(&format!("{EAGER} --mode copy"), PORT, "--epoll");
    let mut pair = rig.bypassing(PORT);
    for (mtu, mode, why) in [(3000, "copy", ""), (3300, "tc", "MTU above")] {
        for host in [&rig.server, &rig.client] {
            host.ip(&format!("link set {} mtu {mtu}", host.interface()));
        }
        let is_bypassed_whole = eventually(PATIENCE, || {
            pair.await_bypass(&rig.server);
            let before = rig.server.counters().kernel_packets();
            (0..20).for_each(|_| assert!(pair.udp.is_echoed(mtu - 28, PATIENCE)));
            rig.server.counters().kernel_packets() == before
        });
        assert!(is_bypassed_whole, "at an MTU of {mtu}");
        assert_mode(&rig, mode, why);
    }
    pair.tcp.echo(100);
    pair.tcp.finish();
}

#[test]
fn a_kernel_that_calls_itself_old_is_used_all_the_same() {
    let rig = rig();
    let pretence = "setarch --uname-2.6";
    assert!(rig.start(&rig.server, &format!("{pretence} uname -r")).wait().success().stdout.starts_with("2.6."));
    let mut server = rig.start(&rig.server, &format!("{pretence} ./sidelane run {EAGER} -- ./mirror {PORT}"));
    server.await_output("ready");
    rig.bypassing(PORT).tcp.finish();
    rig.start(&rig.server, &format!("{pretence} ./sidelane doctor")).wait().success();
}

#[test]
fn a_program_that_starts_while_native_xdp_has_the_link_down_is_not_turned_away() {
    let rig = rig();
    let mut agent = start_agent(&rig, &rig.server, "--interface server0 --mode copy");
    agent.await_output("attached");
    rig.client.ip("link set client0 down");
    let server = rig.mirror(&format!("{EAGER} --strict"), PORT, "");
    rig.client.ip("link set client0 up");
    assert!(eventually(PATIENCE, || rig.server.ip("link show server0").contains("state UP")));
    rig.bypassing(PORT).tcp.finish();
    assert_eq!(server.stderr(), "");
}
