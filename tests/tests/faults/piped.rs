//! The switches and the kills of a wire, for a connection whose two ends keep entering and leaving a pipe.

use sidelane_testbed::Counters;
use sidelane_tests::{EchoClient, PORT, duplex};

use crate::instants::{Carrier, Peer, kill_the_agent_at_each_call, kill_the_program_at_each_call, stall_the_agent};
use crate::rig::rig;

const PIPE: Carrier = Carrier { is_pipe: true };

#[test]
fn five_thousand_switches_at_each_end_keep_every_byte() {
    let rig = rig().with_program("switcher");
    let (server, relay) = PIPE.start(&rig, PORT, 5000);
    let client = EchoClient::new(&rig.client, rig.server.address(PORT));
    let is_done = || [&server].into_iter().chain(&relay).any(|end| end.stdout().contains("switched"));
    let bytes = duplex(&client.stream, 20_000, |_| !is_done()).unwrap() as u64;
    client.finish();
    let carried = rig.server.run(|| Counters::read("lo")).unwrap().get("LinkInBytes");
    let share = 1.0 - carried as f64 / (2 * bytes) as f64;
    eprintln!("{bytes} bytes, {share:.2} bypassed; {}", server.wait().success().stdout);
    assert!(bytes > 10_000_000 && (0.05..0.95).contains(&share));
}

#[test]
fn a_connection_waits_for_an_agent_that_stalls_while_it_ends_a_pipe() {
    stall_the_agent(PIPE, &[(libc::SYS_setsockopt, [libc::SOL_SOCKET, libc::SO_SNDBUFFORCE])]);
}

#[test]
fn a_silent_peer_is_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(PIPE, Peer::Silent);
}

#[test]
fn a_busy_peer_is_served_whenever_the_agent_is_killed() {
    kill_the_agent_at_each_call(PIPE, Peer::Busy);
}

#[test]
fn a_silent_peer_is_told_whenever_the_program_is_killed() {
    kill_the_program_at_each_call(PIPE, Peer::Silent);
}

#[test]
fn a_busy_peer_is_told_whenever_the_program_is_killed() {
    kill_the_program_at_each_call(PIPE, Peer::Busy);
}
