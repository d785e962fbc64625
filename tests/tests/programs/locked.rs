//! A program that locks its future memory is not given all the room that is set aside for its connections.

use std::fs;

use sidelane_testbed::{Process, eventually};
use sidelane_tests::{EchoClient, LATENCY, PATIENCE, PORT, Rig};

use crate::rig::compile;

fn serve(rig: &Rig) -> Process {
    compile(rig, "echo.c locker.c");
    rig.serve(LATENCY, &format!("./a.out {PORT}"))
}

/// The KiB that are present of a process's mappings of the file with this `name`.
fn resident(process: &Process, name: &str) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/smaps", process.id())).unwrap();
    let first_size = |rest: &str| rest.split("Rss:").nth(1)?.split_whitespace().next()?.parse::<u64>().ok();
    maps.split(name).skip(1).map(|rest| first_size(rest).unwrap()).sum()
}

#[test]
fn in_a_lane() {
    let rig = Rig::new();
    let server = serve(&rig);
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    assert!(eventually(PATIENCE, || rig.exchange(&mut client).is_bypassed()));
    let kib = resident(&server, "sidelane-checkpoints");
    assert!((1..1024).contains(&kib), "{kib} KiB");
}

#[test]
fn in_a_pipe() {
    let rig = Rig::new();
    let server = serve(&rig);
    let connect = format!("import socket; s = socket.create_connection(('127.0.0.1', {PORT}))");
    rig.write("client.py", format!("{connect}\nwhile s.send(b'x') and s.recv(1): pass"));
    let _client = rig.launch(&rig.server, LATENCY, "python3 client.py");
    assert!(eventually(PATIENCE, || resident(&server, "sidelane-pipe") > 0), "{}", rig.status(""));
    let kib = resident(&server, "sidelane-pipe");
    assert!(kib < 1024, "{kib} KiB");
}
