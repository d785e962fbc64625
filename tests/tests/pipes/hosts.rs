//! Which connections get a pipe, and what an operator sees of them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use sidelane_testbed::eventually;
use sidelane_tests::{AS_NOBODY, EAGER, Footprint, PATIENCE, PORT, Rig, start_agent, stop_dump};

use crate::caller::{Caller, rig};

#[test]
fn a_host_without_a_link_has_pipes_under_either_profile() {
    for (flags, options) in [(EAGER, ""), (EAGER, "--epoll"), ("--spin 20", ""), ("--spin 20", "--epoll")] {
        let rig = rig();
        let server = rig.mirror(flags, PORT, options);
        let mut caller = Caller::piped(&rig, flags);
        assert_eq!(caller.does("stream"), 0, "{flags} {options}");
        assert_eq!((server.stderr(), caller.process.stderr()), Default::default());
    }
}

#[test]
fn every_address_of_the_host_will_do_and_any_user_that_is_admitted() {
    let rig = Rig::new().with_program("caller").with_program("mirror");
    let _agent = start_agent(&rig, &rig.server, "--allow-user nobody");
    let _server = rig.mirror(EAGER, PORT, "");
    let loopback: [IpAddr; 2] = [Ipv4Addr::new(127, 1, 2, 3).into(), Ipv6Addr::LOCALHOST.into()];
    for ip in loopback.into_iter().chain([rig.server.ipv4().into(), rig.server.ipv6().into()]) {
        Caller::start(&rig, &format!("{AS_NOBODY} ./sidelane run {EAGER} --"), (ip, PORT).into()).await_pipe();
    }
}

#[test]
fn with_one_end_plain_or_excluded_the_kernel_keeps_it_and_the_agent_holds_nothing() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let mut server = rig.mirror(EAGER, PORT, "");
    let mut plain = Caller::start(&rig, "", rig.server.address(PORT));
    plain.assert_in_kernel();
    assert!(rig.status("").contains("PlainPeer"), "{}", rig.status(""));
    let fds = Footprint::of(agent.id()).fds;
    let mut second = Caller::start(&rig, "", rig.server.address(PORT));
    second.assert_in_kernel();
    assert!(eventually(PATIENCE, || Footprint::of(agent.id()).fds <= fds));
    drop(second);
    server.await_output("ended: closed");
    let excluded = format!("./sidelane run {EAGER} --exclude-interface lo --");
    Caller::start(&rig, &excluded, rig.server.address(PORT)).assert_in_kernel();
}

#[test]
fn the_firewall_is_obeyed_and_a_rule_for_others_changes_nothing() {
    let rig = rig();
    let _server = rig.mirror(EAGER, PORT, "");
    let mut caller = Caller::piped(&rig, EAGER);
    rig.server.nft("table inet guard { chain input { type filter hook input priority 0; tcp dport 22 drop; }; }");
    assert_eq!(caller.does("stream"), 0);

    rig.server.nft(&format!("add rule inet guard input tcp dport {PORT} drop"));
    assert!(eventually(PATIENCE, || rig.status("").contains("Policy")), "{}", rig.status(""));
    caller.tell("chat");
    thread::sleep(Duration::from_millis(300));
    assert_eq!(caller.outcome(), None);
    rig.server.nft("delete table inet guard");
    assert_eq!(caller.answer(), "Ok(0)");
    caller.await_pipe();
}

#[test]
fn status_shows_both_ends_and_dump_both_ways() {
    let rig = rig();
    let _server = rig.mirror(EAGER, PORT, "");
    let mut caller = Caller::piped(&rig, EAGER);
    let report: Value = serde_json::from_str(&rig.status("--json")).unwrap();
    let sockets = report["processes"].as_array().unwrap().iter().flat_map(|it| it["sockets"].as_array().unwrap());
    let ends = Vec::from_iter(sockets.filter(|socket| socket["reason"].is_null()));
    assert!(matches!(ends[..], [first, second] if first["local"] == second["peer"]), "{report:#}");
    assert_eq!(rig.status("").matches("lane: lo").count(), 2, "{}", rig.status(""));

    let capture = rig.dump("-w all.pcapng");
    assert_eq!(caller.does("chat"), 0);
    assert!(stop_dump(capture).contains(" 0 dropped"));
    for end in ["dst", "src"] {
        let frames = rig.tshark("all.pcapng", &format!("tcp.{end}port=={PORT}"), "tcp.payload");
        assert_eq!(frames, vec![["78"]; 200], "{end}");
    }
}
