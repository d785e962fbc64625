//! `sidelane status` and `sidelane dump` on a process that uses every level of the native API.

use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use sidelane::frames::{Filter, Port};
use sidelane_testbed::{Bypass, PATIENCE, Process, Signal, eventually};
use sidelane_tests::{EchoClient, PORT, Rig, start_agent, stop_dump};

const ROUNDS: u64 = 100;
const MESSAGE: u64 = 100;
const FRAME: u64 = 64;

/// The server, and a client of each of its direct and frame sockets.
struct Scene {
    stream: EchoClient,
    datagrams: UdpSocket,
    port: Port,
    server: Process,
    agent: Process,
    rig: Rig,
}

impl Scene {
    fn new() -> Self {
        let rig = Rig::new().with_program("levels");
        let (mut agent, address) = (start_agent(&rig, &rig.server, "--interface server0"), rig.server.address(PORT));
        agent.await_output("attached");
        let mut server = rig.start(&rig.server, &format!("./levels server0 {address}"));
        server.await_output("echoing");
        let datagrams = rig.client.run(|| UdpSocket::bind(rig.client.address(0))).unwrap();
        datagrams.connect(address).and_then(|()| datagrams.set_read_timeout(Some(PATIENCE))).unwrap();
        let mut port = rig.client.run(|| Port::open("client0")).unwrap();
        port.capture(Filter::EtherType(0x88b5)).unwrap();
        // The stack leaves a datagram to the kernel until its peer's Ethernet address is known.
        rig.server.tool("ping", &format!("-c 1 {}", rig.client.ipv4()));
        let mut stream = EchoClient::new(&rig.client, address);
        stream.exchange_sized(1, 1);
        Self { stream, datagrams, port, server, agent, rig }
    }

    /// Has [`ROUNDS`] messages of each kind echoed, none of them by the kernel.
    fn exchange(&mut self) {
        let bypass = Bypass::start(&self.rig.server, &self.rig.client);
        self.stream.exchange_sized(MESSAGE as usize, ROUNDS as usize);
        for round in 0..ROUNDS as u8 {
            self.datagrams.send(&[round; MESSAGE as usize]).unwrap();
            assert_eq!(self.datagrams.recv(&mut [0; 512]).unwrap(), MESSAGE as usize);
            let frame = [&[2, 0, 0, 0, 0, 1], &self.port.address()[..], &[0x88, 0xb5], &[round; FRAME as usize - 14]];
            assert!(self.port.send(&frame.concat()));
            let mut is_back = || {
                self.port.wait(Duration::from_millis(100)).unwrap();
                self.port.receive().unwrap().next_frame().is_some()
            };
            assert!(eventually(PATIENCE, &mut is_back));
        }
        assert!(bypass.frames() >= 3 * ROUNDS && bypass.kernel_packets() == 0);
    }
}

fn census(rig: &Rig) -> Value {
    serde_json::from_str(&rig.status("--json")).unwrap()
}

/// The one process of a report, which is not the child that it has forked.
fn only_process(report: &Value) -> &Value {
    let [process] = &report["processes"].as_array().unwrap()[..] else { panic!("{report:#}") };
    process
}

#[test]
fn status_counts_each_socket_of_each_level() {
    let mut scene = Scene::new();
    scene.exchange();
    let Scene { rig, stream, .. } = &scene;
    let (local, peer) = (rig.server.address(PORT), stream.stream.local_addr().unwrap());
    let next = rig.server.address(PORT + 1);
    let mut plain = EchoClient::new(&rig.client, next);
    plain.exchange_sized(7, 1);
    let expected = json!([
        ["direct", "tcp", local, null, 0, 0],
        ["direct", "udp", local, null, ROUNDS * MESSAGE, ROUNDS * MESSAGE],
        ["direct", "tcp", local, peer, ROUNDS * MESSAGE + 1, ROUNDS * MESSAGE + 1],
        ["frames", "raw", null, null, ROUNDS * FRAME, ROUNDS * FRAME],
    ]);
    let owned = |report: &Value| -> Value {
        let sockets = only_process(report)["sockets"].as_array().unwrap().iter();
        let row = |it: &Value| {
            let counters = &it["counters"];
            json!([it["level"], it["protocol"], it["local"], it["peer"], counters["bytes_in"], counters["bytes_out"]])
        };
        sockets.filter(|socket| socket["level"] != "sockets").map(row).collect()
    };
    assert!(eventually(PATIENCE, || owned(&census(rig)) == expected), "{:#}", census(rig));
    assert_eq!(only_process(&census(rig))["pid"], scene.server.id());

    let text = rig.status("");
    let has =
        |words: &str| text.lines().any(|line| line.split_whitespace().collect::<Vec<_>>().join(" ").contains(words));
    assert!(has("server0 none tc 3") && has("lane: server0") && has(&format!("{peer} direct: server0")), "{text}");
    assert!(has("raw * * frames: server0 100 100 6400 6400") && has("* direct: server0 100 100 10000 10000"), "{text}");
    assert!(has(&format!("{next} * kernel: Listening")), "{text}");
    let metrics = rig.status("--prometheus");
    let mut series: Vec<_> = metrics.lines().filter_map(|line| line.split_once("} ")).map(|(name, _)| name).collect();
    series.sort_unstable();
    assert!(series.windows(2).all(|pair| pair[0] != pair[1]) && metrics.contains("path=\"direct\""), "{metrics}");

    let Scene { stream, rig, server: _server, agent: _agent, .. } = scene;
    let total = || only_process(&census(&rig))["counters"]["bytes_out"].clone();
    let before = total();
    stream.finish();
    assert!(eventually(PATIENCE, || !rig.status("").contains(&peer.to_string())));
    assert_eq!(total(), before, "a closed stream's counts must stay in the total");
}

#[test]
fn status_counts_what_a_stopped_reader_has_lost() {
    const FLOOD: u64 = 10_000;
    let mut scene = Scene::new();
    scene.exchange();
    scene.server.signal(Signal::STOP);
    let frame = [&[2, 0, 0, 0, 0, 1], &scene.port.address()[..], &[0x88, 0xb5], &[0; FRAME as usize - 14]].concat();
    for _ in 0..FLOOD {
        scene.datagrams.send(&[0; MESSAGE as usize]).unwrap();
        assert!(scene.port.send(&frame));
        scene.port.flush();
    }
    scene.server.signal(Signal::CONT);

    let counters = |protocol: &str| {
        let report = census(&scene.rig);
        let mut sockets = only_process(&report)["sockets"].as_array().unwrap().iter();
        let counters = &sockets.find(|socket| socket["protocol"] == protocol).unwrap()["counters"];
        ["packets_out", "drops"].map(|name| counters[name].as_u64().unwrap())
    };
    for protocol in ["udp", "raw"] {
        let adds_up = || matches!(counters(protocol), [echoed, drops] if drops > 0 && echoed + drops == ROUNDS + FLOOD);
        assert!(eventually(PATIENCE, adds_up), "{protocol}: {:?}", counters(protocol));
    }
}

#[test]
fn dump_has_each_frame_once_and_no_rehearsal() {
    let mut scene = Scene::new();
    let capture = scene.rig.dump("-w levels.pcapng");
    // The stack and the port are asleep when their first frames come.
    thread::sleep(Duration::from_millis(100));
    scene.exchange();
    assert!(stop_dump(capture).contains(" 0 dropped"));

    let tshark = |filter: &str, fields| scene.rig.tshark("levels.pcapng", filter, fields);
    let fields = "frame.packet_flags_direction frame.interface_name tcp.payload data.data";
    // A loaded machine makes either end probe for a lost tail.
    for kind in ["tcp.len==100&&!tcp.analysis.retransmission", "udp.length==108", "eth.type==0x88b5"] {
        let frames = tshark(kind, fields);
        assert_eq!(frames.len() as u64, 2 * ROUNDS, "{kind}");
        for pair in frames.chunks(2) {
            assert_eq!([&pair[0][0], &pair[1][0], &pair[0][1]], ["0x00000001", "0x00000002", "server0"], "{kind}");
            assert_eq!(pair[0][1..], pair[1][1..]);
        }
    }
    assert_eq!(tshark("tcp.analysis.lost_segment||tcp.analysis.ack_lost_segment", "frame.number").len(), 0);

    let maps = format!("/proc/{}/maps", scene.server.id());
    scene.exchange();
    assert_eq!(std::fs::read_to_string(maps).unwrap().matches("sidelane-stats").count(), 3, "it is still copying");
}

#[test]
fn a_port_whose_agent_has_stopped_is_not_shown_as_accelerated() {
    let scene = Scene::new();
    scene.agent.signal(Signal::TERM);
    assert!(eventually(PATIENCE, || !scene.rig.status("").contains("server0")), "{}", scene.rig.status(""));
}
