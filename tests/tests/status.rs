//! `sidelane status`, as a person, a script and Prometheus read it.

use std::time::Duration;

use serde_json::{Value, json};
use sidelane_testbed::eventually;
use sidelane_tests::{AS_NOBODY, EchoClient, LATENCY, PORT, Rig, agent_pid, start_agent};

fn status(rig: &Rig, flags: &str) -> String {
    rig.start(&rig.server, &format!("./sidelane status {flags}")).wait().success().stdout
}

fn report(rig: &Rig) -> Value {
    serde_json::from_str(&status(rig, "--json")).unwrap()
}

/// Sends `count` messages of 100 bytes, and waits for each to come back.
fn exchange(client: &mut EchoClient, count: usize) {
    use std::io::{Read, Write};
    for _ in 0..count {
        client.stream.write_all(&[7; 100]).and_then(|()| client.stream.read_exact(&mut [0; 100])).unwrap();
    }
}

#[test]
fn each_socket_has_its_counters_or_its_reason() {
    let rig = Rig::new().with_program("echo-server");
    let server = rig.serve(LATENCY, &format!("./echo-server {PORT}"));
    let _elsewhere = rig.launch(&rig.client, LATENCY, "sleep 60");
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    exchange(&mut client, 50);

    let peer = client.stream.local_addr().unwrap().to_string();
    let report = report(&rig);
    let [process] = &report["processes"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&process["pid"], &process["profile"]), (&json!(server.id()), &json!("latency")));
    assert_eq!(
        (&report["interfaces"][0]["name"], &report["interfaces"][0]["mode"]),
        (&json!("server0"), &json!("copy"))
    );
    let sockets = process["sockets"].as_array().unwrap();
    let reasons: Vec<_> = sockets.iter().map(|socket| socket["reason"]["name"].as_str()).collect();
    assert_eq!(reasons, [Some("Listening"), None]);
    assert_eq!((&sockets[1]["local"], &sockets[1]["peer"]), (&json!(rig.server.address(PORT)), &json!(peer)));
    assert_eq!(sockets[1]["counters"]["bytes_out"], 5000, "{report:#}");

    let text = status(&rig, "");
    assert!(text.lines().any(|line| line.contains(&peer) && line.contains("lane: server0")), "{text}");
    assert!(text.contains("Listening: the socket listens"), "{text}");

    drop(client);
    let total = format!("sidelane_process_sent_bytes_total{{pid=\"{}\",command=\"echo-server\"}} 5000\n", server.id());
    assert!(eventually(Duration::from_secs(10), || !status(&rig, "--prometheus").contains(&peer)));
    assert!(status(&rig, "--prometheus").contains(&total), "a closed socket's counts must stay in the total");
}

#[test]
fn watching_gives_rates_and_ends_with_the_process() {
    let rig = Rig::new().with_program("echo-server");
    let server = rig.serve(LATENCY, &format!("./echo-server {PORT}"));
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    let watch = rig.start(&rig.server, &format!("./sidelane status --json --watch 0.2 --pid {}", server.id()));
    let last_rate = || {
        let report: Value = serde_json::from_str(watch.stdout().lines().last()?).ok()?;
        report["processes"][0]["sockets"][1]["rates"]["bytes_in"].as_u64()
    };
    assert!(eventually(Duration::from_secs(20), || {
        exchange(&mut client, 10);
        last_rate() > Some(0)
    }));
    assert!(eventually(Duration::from_secs(20), || last_rate() == Some(0)));
    drop(server);
    assert_eq!(watch.wait().status.code(), Some(1));
}

#[test]
fn it_starts_no_agent_and_shows_an_interface_without_lanes() {
    let rig = Rig::new();
    assert_eq!((&report(&rig)["interfaces"], &report(&rig)["processes"]), (&json!([]), &json!([])));
    assert_eq!(agent_pid(&rig.server), None);
    let mut agent = start_agent(&rig, &rig.client, "--interface client0");
    agent.await_output("attached");
    let text = rig.start(&rig.client, "./sidelane status").wait().success().stdout;
    assert!(text.lines().any(|line| line.split_whitespace().eq(["client0", "attached", "-", "0"])), "{text}");
}

#[test]
fn a_process_shows_its_obstacle_and_those_out_of_reach_are_counted() {
    let rig = Rig::new().with_program("echo-server");
    let _plain = rig.start(&rig.server, "sleep 60");
    let _server = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane run ./echo-server {PORT}"));
    rig.server.await_port(PORT);
    let text = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane status")).wait().success().stdout;
    assert!(text.contains("accelerates nothing (NoPrivilege)") && text.contains("--allow-user"), "{text}");
    assert!(text.contains("cannot be read for lack of privilege"), "{text}");
}
