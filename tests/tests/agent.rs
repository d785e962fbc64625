//! The agent's life, whom it admits, and what it leaves to the host.

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use sidelane_flow::Reason;
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{
    AS_NOBODY, EchoClient, LATENCY, NOBODY, PORT, Rig, Share, Stat, agent_pid, assert_explained, standby_pids,
    start_agent,
};

fn rig() -> Rig {
    Rig::new().with_program("echo-server")
}

/// An accelerated echo server, and a connection to it that is in a lane.
#[track_caller]
fn promoted_echo(rig: &Rig) -> (Process, EchoClient) {
    let server = rig.serve(LATENCY, &format!("./echo-server {PORT}"));
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    rig.exchange(&mut client).assert_bypassed();
    (server, client)
}

#[test]
fn it_starts_on_demand_apart_from_the_program() {
    let rig = rig();
    assert_eq!(agent_pid(&rig.server), None);
    let (server, _client) = promoted_echo(&rig);

    let agent = agent_pid(&rig.server).expect("an agent");
    let (ours, theirs) = (Stat::of(server.id()).unwrap(), Stat::of(agent).unwrap());
    assert_ne!(theirs.parent, server.id());
    assert_ne!(theirs.session, ours.session);
    let link = |name: &str| fs::read_link(format!("/proc/{agent}/{name}")).unwrap();
    assert_eq!(
        ["fd/0", "fd/1", "fd/2", "cwd"].map(link),
        ["/dev/null", "/dev/null", "/dev/null", "/"].map(PathBuf::from)
    );
}

#[test]
fn it_is_gone_within_three_seconds_of_its_last_client() {
    let rig = rig();
    let (server, client) = promoted_echo(&rig);
    assert!(rig.server.is_attached());
    client.finish();
    drop(server);
    let is_clean = || rig.server.pids().is_empty() && !rig.server.is_attached();
    assert!(eventually(Duration::from_secs(3), is_clean), "left behind: {:?}", rig.server.pids());

    // The next program starts another.
    promoted_echo(&rig).1.finish();
}

#[test]
fn programs_that_start_together_share_one() {
    let rig = rig();
    let ports = PORT..PORT + 4;
    let start = |port| rig.launch(&rig.server, LATENCY, &format!("./echo-server {port}"));
    let servers: Vec<Process> = ports.clone().map(start).collect();
    let shares: Vec<Share> = ports.map(|port| rig.echo_session(port)).collect();
    assert!(servers.iter().all(|server| server.stderr().is_empty()));
    Share::assert_all_bypassed(&shares);
    // The others are the agent and its standby.
    assert_eq!(rig.server.pids().len(), servers.len() + 2);
}

#[test]
fn ping_and_plain_traffic_go_on_beside_a_promoted_flow() {
    let rig = rig();
    let _plain = rig.start(&rig.server, &format!("./echo-server {}", PORT + 1));
    let (_server, mut client) = promoted_echo(&rig);

    // This makes the client ask by ARP and neighbour discovery again.
    rig.client.ip("neighbour flush all");
    for address in [rig.server.ipv4().to_string(), rig.server.ipv6().to_string()] {
        let report = rig.client.tool("ping", &format!("-n -q -c 5 -i 0.02 -w 10 {address}"));
        assert!(report.contains(" 0% packet loss"), "{report}");
    }
    rig.echo_session(PORT + 1).assert_in_kernel();
    rig.exchange(&mut client).assert_bypassed();
}

#[test]
fn the_peer_of_a_killed_program_gets_the_end_of_the_stream() {
    let rig = rig();
    let (server, mut client) = promoted_echo(&rig);
    server.signal(Signal::KILL);
    assert_eq!(client.stream.read(&mut [0]).map_err(|error| error.kind()), Ok(0));
}

#[test]
fn a_connection_outlives_an_agent_that_is_told_to_stop() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let (_server, mut client) = promoted_echo(&rig);
    thread::scope(|scope| {
        let stopping = scope.spawn(|| {
            agent.signal(Signal::TERM);
            agent.wait().success()
        });
        while !stopping.is_finished() {
            client.exchange(10);
        }
    });
    client.exchange(100);
    client.finish();
}

/// Serves as an unprivileged user beside an agent with `flags`. Returns the share and the server's errors.
fn serve_as_nobody(flags: &str) -> (Share, String) {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, flags);
    let server = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane run {LATENCY} -- ./echo-server {PORT}"));
    (rig.echo_session(PORT), server.stderr())
}

#[test]
fn an_admitted_user_is_accelerated() {
    let (share, stderr) = serve_as_nobody("--allow-user nobody");
    assert_eq!(stderr, "");
    share.assert_bypassed();
}

#[test]
fn a_member_of_an_admitted_group_is_accelerated() {
    let (share, stderr) = serve_as_nobody(&format!("--allow-group {NOBODY}"));
    assert_eq!(stderr, "");
    share.assert_bypassed();
}

#[test]
fn a_user_who_is_not_admitted_runs_on_the_kernel() {
    let (share, stderr) = serve_as_nobody("--allow-user 1 --allow-group 1");
    share.assert_in_kernel();
    assert_explained(&stderr, &[Reason::NotAdmitted.cause(), "--allow-user"]);
}

#[test]
fn it_does_not_start_without_privilege() {
    let rig = rig();
    for flags in ["", "--on-demand"] {
        let run = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane agent {flags}")).wait();
        assert!(run.status.code() == Some(77) && run.stderr.lines().count() == 1, "{run}");
    }
}

#[test]
fn a_second_agent_gives_way_to_the_first() {
    let rig = rig();
    let first = start_agent(&rig, &rig.server, "");
    assert_eq!(rig.start(&rig.server, "./sidelane agent").wait().status.code(), Some(1));
    rig.start(&rig.server, "./sidelane agent --on-demand").wait().success();
    assert!(eventually(Duration::from_secs(3), || rig.server.pids().len() == 2));
    assert_eq!((agent_pid(&rig.server), standby_pids(&rig.server).len()), (Some(first.id()), 1));
    promoted_echo(&rig).1.finish();
}
