//! `sidelane status`, as a person, a script and Prometheus read it.

use std::time::Duration;

use serde_json::{Value, json};
use sidelane_testbed::eventually;
use sidelane_tests::{AS_NOBODY, EchoClient, LATENCY, PORT, Rig, agent_pid, start_agent};

fn census(rig: &Rig) -> Value {
    serde_json::from_str(&rig.status("--json")).unwrap()
}

#[test]
fn each_socket_has_its_counters_or_its_reason() {
    let rig = Rig::new().with_program("echo-server");
    let server = rig.serve(LATENCY, &format!("./echo-server {PORT}"));
    let _elsewhere = rig.launch(&rig.client, LATENCY, "sleep 60");
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    client.exchange_sized(100, 50);

    let peer = client.stream.local_addr().unwrap().to_string();
    let report = census(&rig);
    let [process] = &report["processes"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!((&process["pid"], &process["profile"]), (&json!(server.id()), &json!("latency")));
    assert_eq!((&report["interfaces"][0]["name"], &report["interfaces"][0]["mode"]), (&json!("server0"), &json!("tc")));
    let sockets = process["sockets"].as_array().unwrap();
    let reasons: Vec<_> = sockets.iter().map(|socket| socket["reason"]["name"].as_str()).collect();
    assert_eq!(reasons, [Some("Listening"), None]);
    assert_eq!((&sockets[1]["local"], &sockets[1]["peer"]), (&json!(rig.server.address(PORT)), &json!(peer)));
    assert_eq!(sockets[1]["counters"]["bytes_out"], 5000, "{report:#}");

    let text = rig.status("");
    assert!(text.lines().any(|line| line.contains(&peer) && line.contains("lane: server0")), "{text}");
    assert!(text.contains("Listening: the socket listens"), "{text}");

    drop(client);
    let total = format!("sidelane_process_sent_bytes_total{{pid=\"{}\",command=\"echo-server\"}} 5000\n", server.id());
    assert!(eventually(Duration::from_secs(10), || !rig.status("--prometheus").contains(&peer)));
    assert!(rig.status("--prometheus").contains(&total), "a closed socket's counts must stay in the total");
}

#[test]
fn a_reason_names_the_option_and_the_summary_the_program() {
    let rig = Rig::new();
    let line = format!("socat TCP-LISTEN:{PORT},setsockopt-int=6:16:1 PIPE");
    let server = rig.serve(&format!("{LATENCY} --summary"), &line);
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    client.exchange_sized(100, 50);
    let status = rig.status("");
    client.finish();
    for text in [status, server.wait().success().stderr] {
        assert!(
            ["socat", "UnusualOption", "TCP_THIN_LINEAR_TIMEOUTS"].iter().all(|word| text.contains(word)),
            "{text}"
        );
    }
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
        client.exchange_sized(100, 10);
        last_rate() > Some(0)
    }));
    assert!(eventually(Duration::from_secs(20), || last_rate() == Some(0)));
    drop(server);
    assert_eq!(watch.wait().status.code(), Some(1));
}

#[test]
fn it_starts_no_agent_and_shows_an_interface_without_lanes() {
    let rig = Rig::new();
    assert_eq!((&census(&rig)["interfaces"], &census(&rig)["processes"]), (&json!([]), &json!([])));
    assert_eq!(agent_pid(&rig.server), None);
    let mut agent = start_agent(&rig, &rig.client, "--interface client0");
    agent.await_output("attached");
    let text = rig.start(&rig.client, "./sidelane status").wait().success().stdout;
    assert!(text.lines().any(|line| line.split_whitespace().eq(["client0", "none", "tc", "0"])), "{text}");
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

#[test]
fn a_process_in_which_the_library_has_not_started_is_listed_with_the_cause() {
    let rig = Rig::new().with_program("echo-server");
    let preload = format!("LD_PRELOAD={}", rig.path("libsidelane_preload.so").display());
    let _plain = rig.start(&rig.server, "SIDELANE_DISABLE=1 sleep 60");
    for (launcher, name, words) in [
        ("./sidelane run --disable --".into(), "Disabled", "SIDELANE_DISABLE"),
        (format!("{preload} SIDELANE_PROFIEL=latency"), "BadSetting", "SIDELANE_PROFIEL is not a setting"),
        (format!("{preload} SIDELANE_SPIN=long"), "BadSetting", "(SIDELANE_SPIN) is \"long\""),
        ("prlimit --nofile=32 ./sidelane run --".into(), "NotStarted", "short of files"),
    ] {
        let server = rig.start(&rig.server, &format!("{launcher} ./echo-server {PORT}"));
        rig.echo_session(PORT).assert_in_kernel();
        let report = census(&rig);
        let [process] = &report["processes"].as_array().unwrap()[..] else { panic!("{report:#}") };
        assert_eq!((&process["pid"], &process["obstacle"]["name"]), (&json!(server.id()), &json!(name)));
        let text = rig.status("");
        assert!(text.contains(&format!("accelerates nothing ({name})")) && text.contains(words), "{text}");
    }
    let _static = rig.launch(&rig.server, "", "busybox sleep 60");
    assert!(eventually(Duration::from_secs(10), || rig.status("").contains("the program is statically linked")));
}
