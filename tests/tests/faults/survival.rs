//! Connections outlive their agent, however it ends.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use rustix::process::{Pid, kill_process};
use sidelane_testbed::{Signal, allow_files, eventually};
use sidelane_tests::{
    AS_NOBODY, AUTO, EAGER, EchoClient, Echoes, LATENCY, PATIENCE, PORT, Pair, Share, connect, random_bytes,
    standby_pids, start_agent,
};

use crate::rig::{STALL, WAITS, rig};

#[test]
fn a_program_that_sleeps_in_a_read_goes_on_in_the_kernel_and_then_with_the_next_agent() {
    let rig = rig();
    rig.write("echo.c", include_str!("../../programs/echo.c"));
    rig.start(&rig.server, "gcc -o echo echo.c").wait().success();
    let (v4, v6) = (rig.server.ipv4().into(), rig.server.ipv6().into());
    let mut agent = start_agent(&rig, &rig.server, "");
    for (port, (flags, program, address)) in (PORT..).zip([(LATENCY, "mirror", v6), (AUTO, "echo", v4)]) {
        let _server = rig.launch(&rig.server, flags, &format!("./{program} {port}"));
        rig.server.await_port(port);
        let mut client = EchoClient::new(&rig.client, SocketAddr::new(address, port));
        client.await_bypass(&rig.server);
        drop(agent);
        client.echo(10);
        client.assert_in_kernel(&rig.server);
        agent = start_agent(&rig, &rig.server, "");
        client.await_bypass(&rig.server);
        client.finish();
    }
}

#[test]
fn a_crowd_outlives_a_killed_agent() {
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
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        exchange(&stream);
        stream
    };
    let streams: Vec<_> = (0..CONNECTIONS).map(open).collect();
    let round = || Share::during(&rig.server, &rig.client, || streams.iter().for_each(exchange));
    let is_bypassed = || {
        let before = rig.server.counters().kernel_packets();
        round().is_bypassed() && rig.server.counters().kernel_packets() == before
    };
    assert!(eventually(PATIENCE, is_bypassed), "some connections stay in the kernel");
    drop(agent);
    streams.iter().for_each(exchange);
    round().assert_in_kernel();
    assert!(eventually(PATIENCE, || standby_pids(&rig.server).is_empty() && !rig.server.is_attached()));
}

#[test]
fn a_stalled_agent_is_waited_for() {
    let rig = rig();
    let agent = start_agent(&rig, &rig.server, "");
    let _server = rig.mirror(EAGER, PORT, "");
    let mut first = rig.bypassing(PORT);
    agent.signal(Signal::STOP);
    // The program asks for this one to be frozen.
    let mut second = EchoClient::new(&rig.client, rig.server.address(PORT));
    second.stream.write_all(b"early").unwrap();
    thread::sleep(STALL);
    first.echo(100);

    agent.signal(Signal::CONT);
    let mut echoed = [0; 5];
    second.stream.read_exact(&mut echoed).unwrap();
    assert_eq!(&echoed, b"early");
    second.await_bypass(&rig.server);
    first.await_bypass(&rig.server);
}

#[test]
fn a_paused_program_loses_nothing_to_an_agent_that_ends_meanwhile() {
    for (signal, options) in [Signal::TERM, Signal::KILL].into_iter().zip(WAITS) {
        let rig = rig();
        let agent = start_agent(&rig, &rig.server, "");
        let server = rig.mirror(EAGER, PORT, options);
        let mut tcp = rig.bypassing(PORT).tcp;
        server.signal(Signal::STOP);
        let sent = random_bytes(20_000);
        tcp.stream.write_all(&sent[..10_000]).unwrap();
        agent.signal(signal);
        agent.wait();
        tcp.stream.write_all(&sent[10_000..]).unwrap();

        server.signal(Signal::CONT);
        let mut echoed = vec![0; sent.len()];
        tcp.stream.set_read_timeout(Some(PATIENCE)).and_then(|()| tcp.stream.read_exact(&mut echoed)).unwrap();
        assert!(echoed == sent);
        let _successor = start_agent(&rig, &rig.server, "");
        tcp.await_bypass(&rig.server);
    }
}

/// As when a service manager kills all of a unit.
#[test]
fn the_next_agent_serves_if_the_standby_is_killed_too() {
    // A program that may start an agent needs nobody to do it.
    for user in [AS_NOBODY, ""] {
        let rig = rig();
        let agent = start_agent(&rig, &rig.server, "--allow-user nobody");
        let mut server = rig.start(&rig.server, &format!("{user} ./sidelane run {EAGER} -- ./mirror {PORT}"));
        server.await_output("ready");
        let mut tcp = rig.bypassing(PORT).tcp;
        let [standby] = standby_pids(&rig.server)[..] else { panic!("there is not one standby") };
        kill_process(Pid::from_raw(standby as i32).unwrap(), Signal::KILL).unwrap();
        drop(agent);
        tcp.stream.write_all(b"meanwhile").unwrap();

        let _successor = (user == AS_NOBODY).then(|| start_agent(&rig, &rig.server, "--allow-user nobody"));
        let mut echoed = [0; 9];
        tcp.stream.set_read_timeout(Some(PATIENCE)).and_then(|()| tcp.stream.read_exact(&mut echoed)).unwrap();
        assert_eq!(&echoed, b"meanwhile");
        tcp.echo(200);
        tcp.finish();
    }
}

#[test]
fn a_program_that_started_before_any_agent_finds_one() {
    let rig = rig();
    let mut server = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane run {EAGER} -- ./mirror {PORT}"));
    server.await_output("ready");
    let mut pair = Pair::new(&rig.client, rig.server.address(PORT));
    pair.assert_in_kernel(&rig.server);
    let _agent = start_agent(&rig, &rig.server, "--allow-user nobody");
    pair.await_bypass(&rig.server);
}

#[test]
fn a_program_without_a_free_descriptor_keeps_its_connection_and_its_unread_datagrams() {
    let rig = rig();
    rig.write("bereft.py", include_str!("../../programs/bereft.py"));
    let agent = start_agent(&rig, &rig.server, "");
    let mut server = rig.launch(&rig.server, EAGER, &format!("python3 bereft.py {PORT}"));
    server.await_output("ready");
    let Pair { mut tcp, udp } = rig.bypassing(PORT);
    udp.socket.send(b"").unwrap();
    server.await_output("full");
    let before = rig.server.counters().kernel_packets();
    (0..20).for_each(|number| _ = udp.socket.send(&[number]).unwrap());
    assert_eq!(rig.server.counters().kernel_packets(), before);

    drop(agent);
    assert!(eventually(PATIENCE, || rig.server.counters().get("TcpEstabResets") >= 2));
    tcp.stream.write_all(b"x").unwrap();
    let mut unread = Vec::new();
    tcp.stream.read_to_end(&mut unread).unwrap();
    assert_eq!(unread, Vec::from_iter(0..20));
}
