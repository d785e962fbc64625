//! `sidelane dump`, judged by tshark.

use std::io::{Read, Write};
use std::thread;
use std::time::{Duration, SystemTime};

use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{EchoClient, LATENCY, PORT, Rig, stop_dump};

/// An accelerated server, and a connection that has carried a message.
fn connected(rig: &Rig, port: u16) -> (Process, EchoClient) {
    let server = rig.launch(&rig.server, "--profile latency --spin 100", &format!("./echo-server {port}"));
    rig.server.await_port(port);
    let mut client = EchoClient::new(&rig.client, rig.server.address(port));
    client.exchange(1);
    (server, client)
}

#[test]
fn both_directions_are_captured_whole_with_their_times() {
    let rig = Rig::new().with_program("echo-server");
    let (_server, mut client) = connected(&rig, PORT);
    let clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (start, capture) = (clock(), rig.dump("-w all.pcapng"));
    // The lane is asleep when the first frame comes.
    thread::sleep(Duration::from_millis(100));
    let numbers: Vec<u32> = (0..200).collect();
    for number in &numbers {
        client.stream.write_all(&number.to_be_bytes()).and_then(|()| client.stream.read_exact(&mut [0; 4])).unwrap();
    }
    assert!(stop_dump(capture).contains(" 0 dropped"));

    let fields = "frame.packet_flags_direction tcp.dstport tcp.payload frame.time_epoch frame.interface_name";
    let frames = rig.tshark("all.pcapng", "tcp.len==4", fields);
    for (direction, is_to_server) in [("0x00000001", true), ("0x00000002", false)] {
        let frames: Vec<_> = frames.iter().filter(|frame| frame[0] == direction).collect();
        assert!(frames.iter().all(|frame| (frame[1] == PORT.to_string()) == is_to_server && frame[4] == "server0"));
        let mut payloads: Vec<_> = frames.iter().map(|frame| u32::from_str_radix(&frame[2], 16).unwrap()).collect();
        // A loaded machine makes either end probe for a lost tail.
        payloads.dedup();
        assert_eq!(payloads, numbers);
    }
    assert!(frames.iter().all(|frame| (start..clock()).contains(&frame[3].parse().unwrap())));
    assert!(frames.iter().any(|frame| !frame[3].ends_with("000")), "the times have no nanoseconds");
    assert_eq!(
        rig.tshark("all.pcapng", "_ws.expert.severity==error||tcp.analysis.lost_segment", "frame.number").len(),
        0
    );
}

#[test]
fn a_later_process_is_found_and_filtered() {
    let rig = Rig::new().with_program("echo-server");
    let mut capture = rig.dump("-w some.pcapng -c 50 -i server0 tcp dst port 7001 and not ( host 192.0.2.1 )");
    let ((_first, mut unwanted), (_second, mut wanted)) = (connected(&rig, PORT), connected(&rig, 7001));
    assert!(eventually(Duration::from_secs(30), || {
        unwanted.exchange(5);
        wanted.exchange(5);
        !capture.is_running()
    }));
    capture.wait().success();
    assert_eq!(rig.tshark("some.pcapng", "frame", "tcp.dstport"), vec![["7001"]; 50]);
}

#[test]
fn udp_goes_down_a_pipe() {
    let rig = Rig::new();
    let address = format!("--ip {} --port {PORT}", rig.server.ipv4());
    let server = rig.serve(LATENCY, &format!("sockperf server {address}"));
    let _client = rig.start(&rig.client, &format!("sockperf ping-pong {address} --mps 200 --time 60"));
    rig.write("pipe.sh", format!("./sidelane dump -w - -c 20 --pid {} udp | cat >udp.pcapng", server.id()));
    rig.start(&rig.server, "sh pipe.sh").wait().success();
    assert_eq!(rig.tshark("udp.pcapng", &format!("udp.port=={PORT}"), "udp.length").len(), 20);
}

#[test]
fn a_second_dump_is_refused_until_the_first_is_killed() {
    let rig = Rig::new().with_program("echo-server");
    let (server, mut client) = connected(&rig, PORT);
    let first = rig.dump("-w first.pcapng");
    let second = rig.start(&rig.server, "./sidelane dump -w second.pcapng").wait();
    assert!(second.status.code() == Some(1) && second.stderr.contains("another `sidelane dump`"), "{second}");
    assert!(!rig.path("second.pcapng").exists());

    // The stats file is one mapping, and the lane has another of the same file while it copies.
    let maps = format!("/proc/{}/maps", server.id());
    let mut is_copying = || {
        client.exchange(5);
        std::fs::read_to_string(&maps).unwrap().matches("sidelane-stats").count() > 1
    };
    assert!(is_copying());
    drop(first);
    assert!(eventually(Duration::from_secs(10), || !is_copying()));
    let third = rig.dump("-w third.pcapng");
    assert!(is_copying());
    stop_dump(third);
    assert!(!is_copying());
}

#[test]
fn a_stalled_reader_costs_frames_and_the_program_nothing() {
    let rig = Rig::new().with_program("echo-server");
    let (_server, mut client) = connected(&rig, PORT);
    rig.server.tool("mkfifo", rig.path("fifo").to_str().unwrap());
    let mut capture = rig.start(&rig.server, "./sidelane dump -w fifo");
    let mut fifo = std::fs::File::open(rig.path("fifo")).unwrap();
    capture.await_output("capturing;");
    client.exchange(15_000);
    capture.signal(Signal::INT);
    let mut bytes = Vec::new();
    fifo.read_to_end(&mut bytes).unwrap();
    rig.write("late.pcapng", bytes);
    let (run, written) = (capture.wait().success(), rig.tshark("late.pcapng", "frame", "frame.number").len());
    assert!(run.stderr.contains(&format!(" {written} frames written")) && !run.stderr.contains(" 0 dropped"), "{run}");
}

#[test]
fn an_empty_capture_is_valid_and_mistakes_are_named() {
    let rig = Rig::new();
    stop_dump(rig.dump("-w empty.pcapng"));
    assert_eq!(rig.tshark("empty.pcapng", "frame", "frame.number").len(), 0);
    for (words, status, text) in [
        ("-w x prot 80", 2, "`prot`"),
        ("-w x -i eth9", 2, "no interface eth9"),
        ("-w x --pid 1", 1, "no process 1"),
        ("-w absent/x", 1, "cannot write absent/x"),
    ] {
        let run = rig.start(&rig.server, &format!("./sidelane dump {words}")).wait();
        assert!(run.status.code() == Some(status) && run.stderr.contains(text), "{run}");
    }
}
