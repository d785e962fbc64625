//! `kill -9` of the application and of the agent, and a process that is stopped.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{
    EAGER, EchoClient, Echoes, Footprint, Frames, PATIENCE, PORT, Pair, connect, duplex, random_bytes, start_agent,
};

use crate::rig::{ENDINGS, WAITS, rig};

/// Keeps the connection busy, and kills `victim` at a random instant. Returns how and how much later that ended it.
fn kill_under_traffic(victim: &Process, stream: &TcpStream, goes_on: Duration) -> (io::Result<usize>, Duration) {
    let fatal = Instant::now() + Duration::from_micros(fastrand::u64(..20_000));
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(fatal.saturating_duration_since(Instant::now()));
            victim.signal(Signal::KILL);
        });
        (duplex(stream, 30_000, |_| fatal.elapsed() < goes_on), fatal.elapsed())
    })
}

/// There are more kills than an interface has lanes, so one that is not reclaimed shows.
#[test]
fn a_killed_program_has_its_peer_told_and_leaves_nothing() {
    const KILLS: u32 = 80;
    let rig = rig().with_program("switcher");
    let agent = start_agent(&rig, &rig.server, "");
    let frames = Frames::watch(&rig.server);
    let _bystander = rig.mirror(EAGER, PORT + 1, "--epoll");
    let mut witness = rig.bypassing(PORT + 1);
    // A closed lane's frames leave circulation only as traffic brings them back.
    let mut held = || {
        witness.echo(500);
        (Footprint::of(agent.id()).fds, frames.ready())
    };
    let before = held();
    let mut delays = Vec::new();
    for kill in 0..KILLS {
        // Most of the switcher's time is spent in mid-switch.
        let (victim, stream) = if kill % 4 == 0 {
            (rig.mirror(EAGER, PORT, WAITS[kill as usize / 4 % 2]), rig.bypassing(PORT).tcp.stream)
        } else {
            let mut victim = rig.start(&rig.server, &format!("./switcher {PORT} 1000000"));
            rig.server.await_port(PORT);
            let stream = connect(&rig.client, rig.server.address(PORT));
            victim.await_output("switching");
            (victim, stream)
        };
        let (ending, delay) = kill_under_traffic(&victim, &stream, PATIENCE);
        // A socket with nothing unread is closed in order, and reset at the peer's next bytes.
        let ending = ending.expect_err("the peer was not told").kind();
        assert!(ENDINGS.contains(&ending), "{ending}");
        delays.push(delay);
    }
    delays.sort();
    let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    eprintln!("from the kill to the end: {median:?} median, {longest:?} at most; {} frames lost", frames.missing());
    assert!(median < Duration::from_millis(100) && longest < Duration::from_secs(3));

    // A kill may cost the one frame in the victim's hand, which the agent replaces from its reserve.
    let is_reclaimed = || {
        let (fds, ready) = held();
        fds <= before.0 && ready.abs_diff(before.1) <= KILLS && frames.missing() <= KILLS
    };
    assert!(eventually(PATIENCE, is_reclaimed), "(fds, frames) went from {before:?} to {:?}", held());
    assert!(!rig.server.has_port(PORT));
    witness.await_bypass(&rig.server);
    assert_eq!(rig.server.tool("ss", &format!("-H --tcp state established sport = :{PORT}")), "");
    let _successor = rig.mirror(EAGER, PORT, "");
    rig.bypassing(PORT).tcp.finish();
}

#[test]
fn a_killed_programs_datagrams_reach_the_next_owner_of_the_port() {
    let rig = rig();
    let victim = rig.mirror(EAGER, PORT, "");
    let Pair { mut udp, .. } = rig.bypassing(PORT);
    drop(victim);
    let _plain = rig.start(&rig.server, &format!("./mirror {PORT}"));
    udp.recover();
    udp.assert_in_kernel(&rig.server);
}

#[test]
fn a_killed_agent_ends_no_connection() {
    for options in WAITS {
        let rig = rig();
        let agent = start_agent(&rig, &rig.server, "");
        let mut server = rig.mirror(EAGER, PORT, options);
        let (mut busy, mut idle) = (rig.bypassing(PORT), rig.bypassing(PORT));

        let (ending, _) = kill_under_traffic(&agent, &busy.tcp.stream, Duration::from_millis(300));
        ending.and_then(|_| duplex(&idle.tcp.stream, 1000, |read| read < 10_000)).unwrap();
        for udp in [&mut busy.udp, &mut idle.udp] {
            udp.recover();
            udp.echo(200);
        }
        drop((busy, idle));
        let has_noticed = || server.stdout().matches("ended").count() == 2;
        assert!(eventually(PATIENCE, has_noticed), "{options}: a call hangs");

        let mut later = Pair::new(&rig.client, rig.server.address(PORT));
        later.assert_in_kernel(&rig.server);
        assert!(eventually(PATIENCE, || !rig.server.is_attached()));
        let _successor = start_agent(&rig, &rig.server, "");
        later.await_bypass(&rig.server);
        assert!(server.is_running());
    }
}

#[test]
fn a_stopped_program_stalls_no_other_and_loses_no_byte() {
    let rig = rig();
    let (stopped, _other) = (rig.mirror(EAGER, PORT, ""), rig.mirror(EAGER, PORT + 1, ""));
    let (mut held, mut going) = (rig.bypassing(PORT), rig.bypassing(PORT + 1));
    stopped.signal(Signal::STOP);
    // More frames than the whole queue has.
    (0..20_000).for_each(|_| _ = held.udp.socket.send(&[0; 100]).unwrap());
    let sent = random_bytes(20_000);
    held.tcp.stream.write_all(&sent).unwrap();
    going.await_bypass(&rig.server);

    // The agent now asks every client to hand back, and one does not answer.
    rig.server.nft("table inet t { chain c { type filter hook input priority 0; quota over 99 mbytes drop; }; }");
    assert!(eventually(PATIENCE, || going.udp.kernel_shares(&rig.server)[0] > 0.9));
    rig.server.nft("flush ruleset");
    going.await_bypass(&rig.server);
    let mut newcomer = EchoClient::new(&rig.client, rig.server.address(PORT + 1));
    newcomer.await_bypass(&rig.server);

    stopped.signal(Signal::CONT);
    let mut echoed = vec![0; sent.len()];
    held.tcp.stream.read_exact(&mut echoed).unwrap();
    assert!(echoed == sent);
    held.udp.recover();
    held.await_bypass(&rig.server);
}
