//! `kill -9` of either side, where the driver itself holds the frames and owns the TX ring.

use std::io::{ErrorKind, Read};
use std::thread;
use std::time::Duration;

use sidelane_testbed::Process;
use sidelane_tests::{LATENCY, PATIENCE, PORT, Pair, Rig};

use crate::agent::{Agent, ZERO_COPY};
use crate::machine::rig;

/// An accelerated echo server, and its peer, which has nothing more to send.
fn converse(rig: &Rig, port: u16) -> (Process, Pair) {
    let mut server = rig.launch(&rig.server, LATENCY, &format!("mirror {port}"));
    server.await_output("ready");
    let pair = rig.bypassing(port);
    // Its delayed ACK would draw a reset.
    thread::sleep(Duration::from_millis(300));
    (server, pair)
}

fn ending(pair: &mut Pair) -> Result<usize, ErrorKind> {
    pair.tcp.stream.set_read_timeout(Some(PATIENCE)).unwrap();
    pair.tcp.stream.read(&mut [0]).map_err(|error| error.kind())
}

#[test]
fn a_silent_peer_gets_the_end_of_the_stream_when_the_program_is_killed() {
    let rig = &rig();
    let _agent = Agent::start(rig, &rig.server, "", &[ZERO_COPY]);
    for port in [PORT + 1, PORT + 2] {
        let (server, mut pair) = converse(rig, port);
        drop(server);
        assert_eq!(ending(&mut pair), Ok(0));
    }
}

#[test]
fn a_connection_outlives_a_killed_agent_and_the_next_takes_over() {
    let (rig, port) = (&rig(), PORT + 3);
    let mut agent = Agent::start(rig, &rig.server, "", &[ZERO_COPY]);
    let (_server, mut pair) = converse(rig, port);
    drop(agent.0.take());
    pair.udp.recover();
    pair.echo(50);

    let _agent = Agent::start(rig, &rig.server, "", &[ZERO_COPY]);
    pair.await_bypass(&rig.server);
    pair.tcp.finish();
}
