//! An agent that starts just after another has ended, while the programs still hold the old one's sockets.

use std::time::Instant;

use sidelane_flow::Reason;
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{EAGER, EchoClient, Echoes, LATENCY, PATIENCE, PORT, Pair, Rig, start_agent};

use crate::rig::{WAITS, rig};

/// An agent that has attached at its first attempt.
#[track_caller]
fn attached_agent(rig: &Rig) -> Process {
    let name = rig.server.interface();
    let agent = start_agent(rig, &rig.server, &format!("--interface {name}"));
    let _ = eventually(PATIENCE, || agent.stderr().contains("attach"));
    assert!(agent.stderr().starts_with(&format!("sidelane: attached {name}")), "{}", agent.stderr());
    agent
}

#[track_caller]
fn replace(rig: &Rig, agent: Process, signal: Signal) -> Process {
    let start = Instant::now();
    agent.signal(signal);
    agent.wait();
    let next = attached_agent(rig);
    eprintln!("from {signal:?} to the next attachment: {} ms", start.elapsed().as_millis());
    next
}

#[test]
fn the_next_agent_attaches_at_once() {
    for options in WAITS {
        let rig = rig();
        let mut agent = attached_agent(&rig);
        // A program that names the interface waits for the attachment when it greets the next agent.
        let _server = rig.mirror(&format!("{EAGER} --interface {}", rig.server.interface()), PORT, options);
        let mut pair = rig.bypassing(PORT);
        for signal in [Signal::KILL, Signal::TERM] {
            agent = replace(&rig, agent, signal);
            pair.udp.recover();
            pair.udp.await_bypass(&rig.server);
            pair = rig.bypassing(PORT);
        }
    }
}

#[test]
fn unread_datagrams_neither_keep_the_next_agent_out_nor_are_lost() {
    const UNREAD: u8 = 20;
    // The first waits asleep, and the second spinning.
    for flags in [EAGER, LATENCY] {
        let rig = rig();
        let agent = attached_agent(&rig);
        let _server = rig.mirror(flags, PORT, "--epoll");
        let mut pair = rig.bypassing(PORT);
        let (socket, mut buffer) = (&pair.udp.socket, [0; 8]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(socket.send(b"doze").and_then(|_| socket.recv(&mut buffer)).unwrap(), 4);
        let in_kernel = || rig.server.tool("ss", &format!("-H --udp --all --numeric sport = :{PORT}"));
        let empty = in_kernel();
        (0..UNREAD).for_each(|number| _ = socket.send(&[number]).unwrap());
        pair.tcp.echo(10);
        assert_eq!(in_kernel(), empty, "the datagrams are not in the lane");

        let _agent = replace(&rig, agent, Signal::KILL);
        (UNREAD..2 * UNREAD).for_each(|number| _ = socket.send(&[number]).unwrap());
        let mut tcp = EchoClient::new(&rig.client, rig.server.address(PORT));
        for number in 0..2 * UNREAD {
            assert_eq!(socket.recv(&mut buffer).map(|length| &buffer[..length]).unwrap(), [number]);
        }
        tcp.await_bypass(&rig.server);
        pair.udp.await_bypass(&rig.server);
    }
}

#[test]
fn a_stopped_program_keeps_the_others_in_the_kernel_until_it_wakes() {
    let rig = rig();
    let agent = attached_agent(&rig);
    let (stopped, _other) = (rig.mirror(EAGER, PORT, ""), rig.mirror(EAGER, PORT + 1, ""));
    let _held = rig.bypassing(PORT);
    stopped.signal(Signal::STOP);
    drop(agent);
    let mut agent = start_agent(&rig, &rig.server, &format!("--interface {}", rig.server.interface()));
    agent.await_output(Reason::OtherXdpProgram.cause());
    let mut going = Pair::new(&rig.client, rig.server.address(PORT + 1));
    going.assert_in_kernel(&rig.server);

    stopped.signal(Signal::CONT);
    going.await_bypass(&rig.server);
    rig.bypassing(PORT).tcp.finish();
}
