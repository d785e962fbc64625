//! `sidelane bounce`, between hosts of its own.

use std::time::{Duration, Instant};

use sidelane::frames::{Filter, Port};
use sidelane_testbed::{Host, Network, Process, Signal, eventually};

const SIDELANE: &str = env!("CARGO_BIN_EXE_sidelane");
const LIMIT: Duration = Duration::from_secs(60);

fn bounce(host: &Host, words: &str) -> Process {
    let mut process = Process::spawn(host.command(SIDELANE).arg("bounce").args(words.split(' ')), LIMIT);
    process.await_output("bouncing");
    process
}

fn port(host: &Host, interface: &str) -> Port {
    let mut port = host.run(|| Port::open(interface)).unwrap();
    port.capture(Filter::EtherType(0x88b5)).unwrap();
    port
}

/// Broadcasts a frame of 64 bytes, and returns it.
fn send(port: &mut Port, mark: u8) -> Vec<u8> {
    let frame = [&[0xff; 6][..], &port.address(), &[0x88, 0xb5], &[mark; 50]].concat();
    assert!(port.send(&frame));
    port.flush();
    frame
}

fn receive(port: &mut Port) -> Vec<u8> {
    let deadline = Instant::now() + LIMIT;
    while Instant::now() < deadline {
        if let Some(frame) = port.receive().unwrap().next_frame() {
            return frame.to_vec();
        }
        port.wait(Duration::from_millis(100)).unwrap();
    }
    panic!("no frame came");
}

#[test]
fn frames_are_reflected_to_their_sender_and_counted() {
    let Network { client, server } = &Network::new();
    let bouncer = bounce(server, "server0 --ether-type 0x88b5 --count 100 --json");
    let mut port = port(client, "client0");
    for mark in 0..100 {
        let (sent, back) = (send(&mut port, mark), receive(&mut port));
        assert_eq!((&back[..6], back[6] & 1, &back[12..]), (&sent[6..12], 0, &sent[12..]));
    }
    let report: serde_json::Value = serde_json::from_str(&bouncer.wait().success().stdout).unwrap();
    assert_eq!(["frames", "bytes", "dropped"].map(|name| report[name].as_u64().unwrap()), [100, 6400, 0]);
    let times = ["min", "p50", "p99", "p99_9", "max"].map(|name| report["inside_ns"][name].as_u64().unwrap());
    assert!(times[0] > 0 && times.is_sorted(), "{report}");
}

#[test]
fn frames_are_forwarded_both_ways_until_an_interrupt() {
    let Network { client, server } = &Network::new();
    client.ip(&format!("link add left index 21 type veth peer name right index 22 netns {}", server.namespace_path()));
    client.ip("link set left up");
    server.ip("link set right up");
    let is_up = |host: &Host, name| host.ip(&format!("link show {name}")).contains("state UP");
    assert!(eventually(LIMIT, || is_up(client, "left") && is_up(server, "right")));
    let bouncer = bounce(server, "server0 right --ether-type 0x88b5");
    let (mut near, mut far) = (port(client, "client0"), port(client, "left"));
    assert_eq!(send(&mut near, 1), receive(&mut far));
    assert_eq!(send(&mut far, 2), receive(&mut near));
    bouncer.signal(Signal::INT);
    assert!(bouncer.wait().success().stdout.starts_with("2 frames, 128 bytes, 0 dropped\ninside, in ns: min "));
}

#[test]
fn a_missing_filter_or_interface_is_named() {
    let host = &Network::new().server;
    let run = |words: &str| Process::spawn(host.command(SIDELANE).args(words.split(' ')), LIMIT).wait();
    let (unfiltered, absent) = (run("bounce server0"), run("bounce absent0 --all"));
    assert!(unfiltered.status.code() == Some(2) && unfiltered.stderr.contains("--ether-type"), "{unfiltered}");
    assert!(absent.status.code() == Some(1) && absent.stderr.contains("absent0"), "{absent}");
}
