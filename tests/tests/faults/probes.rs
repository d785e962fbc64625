//! Peers that miss the reset which a lane sends when it loses its agent.
//!
//! That reset is void unless it has just the number that the peer expects, and it may be lost.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use sidelane_testbed::{Signal, allow_files, eventually};
use sidelane_tests::{EAGER, EchoClient, Echoes, LATENCY, PATIENCE, PORT, Rig, Share, connect, start_agent};

/// A peer's delayed ACK would draw a reset too.
const SETTLING: Duration = Duration::from_millis(250);

/// The client drops the first reset. Those that answer a probe have no ACK of their own.
fn rig() -> Rig {
    let rig = crate::rig::rig();
    rig.client.nft(
        "add table inet test; add chain inet test input { type filter hook input priority 0; }; \
         add rule inet test input tcp flags rst,ack / rst,ack counter drop",
    );
    rig
}

#[track_caller]
fn assert_reset(rig: &Rig, streams: &[TcpStream]) {
    for mut stream in streams {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let ending = stream.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(ending, Err(ErrorKind::ConnectionReset), "{stream:?}");
    }
    assert!(!rig.client.nft("list ruleset").contains("packets 0 "), "no reset was missed");
}

#[test]
fn a_silent_peer_that_misses_the_first_reset_gets_another() {
    let rig = rig();
    rig.write("echo.c", include_str!("../../programs/echo.c"));
    rig.start(&rig.server, "gcc -o echo echo.c").wait().success();
    // One program goes on after the error, and the other exits at once.
    let cases = [
        ("mirror", rig.server.ipv4().into()),
        ("mirror", rig.server.ipv6().into()),
        ("echo", rig.server.ipv4().into()),
    ];
    for (port, (program, address)) in (PORT..).zip(cases) {
        let agent = start_agent(&rig, &rig.server, "");
        let _server = rig.launch(&rig.server, LATENCY, &format!("./{program} {port}"));
        rig.server.await_port(port);
        let mut client = EchoClient::new(&rig.client, SocketAddr::new(address, port));
        client.await_bypass(&rig.server);
        thread::sleep(SETTLING);
        drop(agent);
        assert_reset(&rig, &[client.stream]);
    }
}

/// There are more of them than a ring has room for, over IPv4 and IPv6.
fn reset_a_crowd(signal: Signal) {
    const CONNECTIONS: usize = 5000;
    allow_files(2 * CONNECTIONS);
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let _server = rig.mirror(EAGER, PORT, "--epoll");
    let _first = rig.bypassing(PORT);
    let exchange = |mut stream: &TcpStream| stream.write_all(b"x").and_then(|()| stream.read_exact(&mut [0])).unwrap();
    let open = |number: usize| {
        let address = [rig.server.ipv4().into(), rig.server.ipv6().into()][number % 2];
        let stream = connect(&rig.client, SocketAddr::new(address, PORT));
        exchange(&stream);
        stream
    };
    let streams: Vec<_> = (0..CONNECTIONS).map(open).collect();
    let is_bypassed = || {
        let before = rig.server.counters().kernel_packets();
        let share = Share::during(&rig.server, &rig.client, || streams.iter().for_each(exchange));
        share.is_bypassed() && rig.server.counters().kernel_packets() == before
    };
    assert!(eventually(PATIENCE, is_bypassed), "some connections stay in the kernel");
    thread::sleep(SETTLING);
    agent.signal(signal);
    // A stopped agent is missed only once there is something to ask of it.
    let _newcomer = open(0);
    assert_reset(&rig, &streams);
}

#[test]
fn every_peer_of_a_crowd_is_reset_when_the_agent_is_killed() {
    reset_a_crowd(Signal::KILL);
}

#[test]
fn every_peer_of_a_crowd_is_reset_when_the_agent_stalls() {
    reset_a_crowd(Signal::STOP);
}
