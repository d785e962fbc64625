//! What is beyond a limit stays in the kernel, and what is within it stays small.

use std::io::{Read, Write};
use std::net::TcpStream;

use sidelane_flow::{Mode, Reason};
use sidelane_ring::shared::{LANES, XDP_LANES};
use sidelane_testbed::{Process, allow_files, eventually};
use sidelane_tests::{EAGER, EchoClient, Echoes, Footprint, LIMIT, PATIENCE, PORT, Pair, Rig, Share, start_agent};

use crate::MODE;
use crate::rig::rig;

/// `mirror`, whose launcher is started by `confinement`.
fn confined(rig: &Rig, confinement: &str, port: u16) -> Process {
    let mut server =
        rig.start(&rig.server, &format!("{confinement} ./sidelane run {EAGER} -- ./mirror {port} --epoll"));
    server.await_output("ready");
    server
}

#[track_caller]
fn assert_told(server: &Process, reason: Reason) {
    assert!(server.stderr().contains(reason.cause()), "expected {reason:?} in {:?}", server.stderr());
}

#[test]
fn a_program_beyond_the_last_lane_stays_in_the_kernel_until_one_is_free() {
    // The first holder must live until the last has started, which takes minutes on a busy machine.
    let rig = rig().with_limit(5 * LIMIT);
    let lanes = if MODE == Mode::Tc { LANES } else { XDP_LANES };
    allow_files(10 * lanes as usize);
    let serve = |port| {
        let (server, mut pair) = (rig.mirror(EAGER, port, "--epoll"), Pair::new(&rig.client, rig.server.address(port)));
        pair.echo(2);
        (server, pair)
    };
    let mut holders: Vec<_> = (PORT + 1..).take(lanes as usize).map(serve).collect();
    assert!(eventually(PATIENCE, || {
        holders.iter_mut().for_each(|(_, pair)| pair.echo(1));
        serde_json::from_str::<serde_json::Value>(&rig.status("--json")).unwrap()["interfaces"][0]["lanes"] == lanes
    }));
    let last = rig.mirror(EAGER, PORT, "--epoll");
    let mut pair = Pair::new(&rig.client, rig.server.address(PORT));
    pair.assert_in_kernel(&rig.server);
    assert_told(&last, Reason::TooManyLanes);

    holders.pop();
    pair.await_bypass(&rig.server);
    holders.iter_mut().for_each(|(_, pair)| pair.echo(10));
}

/// On the kernel, `mirror` needs eight descriptors for two connections.
#[test]
fn a_program_that_is_short_of_descriptors_is_served_all_the_same() {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, "");
    for (port, limit) in (PORT..).zip([8, 9, 12, 16, 32, 64]) {
        let server = confined(&rig, &format!("prlimit --nofile={limit}"), port);
        let mut first = Pair::new(&rig.client, rig.server.address(port));
        first.echo(200);
        if limit == 8 {
            first.assert_in_kernel(&rig.server);
            assert_told(&server, Reason::NoDescriptors);
        } else if limit == 64 {
            first.await_bypass(&rig.server);
        }
        let mut second = EchoClient::new(&rig.client, rig.server.address(port));
        second.echo(200);
        [first.tcp, second].into_iter().for_each(EchoClient::finish);
    }
}

#[test]
fn an_agent_that_is_short_of_descriptors_leaves_further_flows_in_the_kernel() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let server = rig.mirror(EAGER, PORT, "--epoll");
    let mut first = rig.bypassing(PORT);
    rig.server.tool("prlimit", &format!("--pid {} --nofile={}", agent.id(), Footprint::of(agent.id()).fds + 24));
    let connect = |_| EchoClient::new(&rig.client, rig.server.address(PORT));
    let mut clients: Vec<EchoClient> = (0..40).map(connect).collect();
    clients.iter_mut().for_each(|client| client.echo(10));
    let mut last = clients.pop().unwrap();
    last.assert_in_kernel(&rig.server);
    assert_told(&server, Reason::NoDescriptors);
    first.await_bypass(&rig.server);

    clients.into_iter().for_each(EchoClient::finish);
    last.await_bypass(&rig.server);
}

#[test]
fn a_low_limit_on_locked_memory_leaves_flows_in_the_kernel() {
    let rig = rig();
    let server = confined(&rig, "prlimit --memlock=65536 setpriv --bounding-set -ipc_lock,-sys_resource", PORT);
    let mut pair = Pair::new(&rig.client, rig.server.address(PORT));
    pair.assert_in_kernel(&rig.server);
    assert_told(&server, Reason::NoMemory);
    assert!(!rig.server.is_attached());
}

#[test]
fn ten_thousand_connections_cost_at_most_32_kb_each() {
    const CONNECTIONS: usize = 10_000;
    allow_files(2 * CONNECTIONS);
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let server = rig.mirror(EAGER, PORT, "--epoll");
    let mut first = rig.bypassing(PORT);
    let resident = || [server.id(), agent.id()].map(Footprint::resident);
    let before = resident();
    // Only the rings of native XDP are made whole, and present, before any frame.
    assert!(MODE != Mode::Tc || before[0] < 6 << 10, "{} KiB are resident with one connection", before[0]);

    let exchange = |mut stream: &TcpStream| {
        let (sent, mut echoed) = ([stream.local_addr().unwrap().port().to_be_bytes(); 50], [[0; 2]; 50]);
        stream.write_all(sent.as_flattened()).and_then(|()| stream.read_exact(echoed.as_flattened_mut())).unwrap();
        assert_eq!(sent, echoed);
    };
    let connect = |_| {
        let stream = TcpStream::connect_timeout(&rig.server.address(PORT), PATIENCE).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        exchange(&stream);
        stream
    };
    let streams: Vec<TcpStream> = rig.client.run(|| (0..CONNECTIONS).map(connect).collect());
    // The kernel counts each freeze.
    assert!(eventually(PATIENCE, || rig.server.counters().get("TcpEstabResets") > CONNECTIONS as u64));
    let carried = rig.server.counters().kernel_packets();
    Share::during(&rig.server, &rig.client, || (0..3).for_each(|_| streams.iter().for_each(exchange)))
        .assert_bypassed();
    assert!(rig.server.counters().kernel_packets() - carried < 100, "some connections are in the kernel");
    first.await_bypass(&rig.server);

    let after = resident();
    let [ours, agents] = [0, 1].map(|index| after[index].saturating_sub(before[index]) * 1024 / CONNECTIONS);
    eprintln!("resident for each connection: {ours} bytes in the program, {agents} in the agent");
    assert!(ours + agents <= 32_000);
}
