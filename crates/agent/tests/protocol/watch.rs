//! Telling when a socket is left in one process.

use std::net::UdpSocket;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::time::{Duration, Instant};

use sidelane_control::{Notice, Request};
use sidelane_testbed::Process;

use crate::rig::*;

fn share(rig: &Rig, socket: &UdpSocket, script: &str) -> Process {
    let mut command = rig.network.server.command("bash");
    Process::spawn(
        command.args(["-c", script]).stdin(Stdio::from(OwnedFd::from(socket.try_clone().unwrap()))),
        PATIENCE,
    )
}

fn watch(client: &mut Client, socket: &UdpSocket, ticket: u64) {
    client.ask(&Request::Watch { ticket, was_passed: false }, &[socket.as_fd()]).unwrap();
}

#[track_caller]
fn alone(client: &mut Client) -> u64 {
    match client.notice() {
        Notice::Alone { ticket } => ticket,
        other => panic!("{other:?} came"),
    }
}

#[test]
fn the_notice_comes_within_100_ms_of_the_last_other_holder() {
    let rig = Rig::new();
    let (mut client, socket) = (rig.client(), rig.udp(V4).0);
    let _copy = socket.try_clone().unwrap();
    let mut times = [1, 2, 3, 4, 5].map(|ticket| {
        let [first, second] = [(); 2].map(|()| share(&rig, &socket, "exec sleep 20"));
        watch(&mut client, &socket, ticket);
        client.assert_no_notice(100);
        drop(first);
        client.assert_no_notice(100 + 10 * ticket);
        drop(second);
        let start = Instant::now();
        assert_eq!(alone(&mut client), ticket);
        start.elapsed()
    });
    times.sort();
    println!("alone after {times:.0?}");
    assert!(times[2] < Duration::from_millis(100), "{times:?}");
    client.assert_no_notice(100);
}

#[test]
fn a_socket_is_followed_from_child_to_grandchild_and_from_number_to_number() {
    let rig = Rig::new();
    let (mut client, (socket, peer)) = (rig.client(), rig.udp(V4));
    // Each shell moves the socket, leaves it to a child and exits. The last waits for a datagram.
    let relay = "relay() {
        exec 7<&0 0</dev/null; exec 0<&7 7<&-
        if [ $1 = 0 ]; then echo ready; head -c 1; else relay $(($1 - 1)) <&0 & fi
    }; relay 200";
    let shell = share(&rig, &socket, relay);
    watch(&mut client, &socket, 1);
    assert!(sidelane_testbed::eventually(PATIENCE, || shell.stdout().contains("ready")));
    client.assert_no_notice(200);
    peer.send(b"x").unwrap();
    assert_eq!(alone(&mut client), 1);
}
