//! The rows that run this benchmark's own programs.

use std::thread;

use sidelane_flow::Mode;
use sidelane_measure::{Level, Payload, Plan, Protocol, Site};
use sidelane_testbed::{Host, Network};

use crate::bystander;
use crate::rig::{
    AUTO, AUTO_SERVER, KERNEL, LATENCY, LATENCY_CLIENT, LATENCY_SERVER, OURS, PORT, Profiles, Rig, Setup,
};
use crate::row::{Row, Turn, afresh};

pub const ROWS: &[Row] = &[
    Row {
        name: "epoll",
        about: "half a round trip through epoll_wait, with 1,000 idle sockets registered at each end",
        contenders: afresh!(setup:
            "raw frames" => raw_frames(setup),
            "kernel" => among_idle(setup, KERNEL, 1000),
            "latency" => among_idle(setup, LATENCY, 1000),
        ),
    },
    Row {
        name: "idle",
        about: "half a round trip on one accelerated connection, alone and among idle ones",
        contenders: afresh!(setup:
            "alone" => among_idle(setup, LATENCY, 0),
            "among 10,000" => among_idle(setup, LATENCY, 10_000),
        ),
    },
    Row {
        name: "bystander",
        about: "a plain program on a link to which sidelane has attached, against one on another link",
        contenders: afresh!(setup:
            "not attached" => bystander::turn(setup, &[]),
            "tc" => bystander::turn(setup, &[Mode::Tc]),
            "tc, both ends" => bystander::turn(setup, &[Mode::Tc; 2]),
            "copy, both ends" => bystander::turn(setup, &[Mode::Copy; 2]),
        ),
    },
    Row {
        name: "segments",
        about: "a receiver with a buffer of 4 MiB, and a plain sender of 32 datagrams of 32 bytes a call, flat out",
        contenders: afresh!(setup:
            "kernel" => segments(setup, KERNEL),
            "auto" => segments(setup, AUTO_SERVER),
            "latency" => segments(setup, LATENCY_SERVER),
        ),
    },
    Row {
        name: "crowded",
        about: "ping-pong on two threads per core at each end, unpinned",
        contenders: afresh!(setup:
            "kernel" => crowded(setup, KERNEL),
            "auto" => crowded(setup, AUTO),
        ),
    },
    Row {
        name: "foreign",
        about: "calls on a descriptor that is no socket, and what they cost beyond the bare system call",
        contenders: afresh!(setup:
            "libc" => foreign(setup, KERNEL),
            "shim" => foreign(setup, LATENCY_CLIENT),
        ),
    },
    Row {
        name: "loss",
        about: "1,000 exchanges with a plain peer, across a bridge that drops 1% each way",
        contenders: afresh!(setup:
            "kernel" => lossy(setup, KERNEL),
            "latency" => lossy(setup, LATENCY_CLIENT),
        ),
    },
];

/// The floor for the load's 32-byte messages.
fn raw_frames(setup: &'static Setup) -> Turn {
    let plan = Plan {
        levels: vec![Level::Frames],
        protocols: vec![Protocol::Tcp],
        sizes: vec![32],
        payload: Payload::Read,
        rate: None,
        rounds: 1,
        millis: setup.turn.as_millis() as u32,
    };
    // The same two as the hosts of the other contenders have.
    let cpus = *Site::cpus().first_chunk().expect("two CPUs");
    let report = sidelane_measure::on_veth(&plan, &setup.sidelane, cpus, None);
    let report = report.unwrap_or_else(|error| panic!("{error}"));
    let row = report.rows.first().unwrap_or_else(|| panic!("{}", report.failures.concat()));
    let [p50, p99] = [row.nanoseconds.p50, row.nanoseconds.p99].map(|nanos| nanos as f64 / 1000.0);
    Turn { figures: vec![("p50 µs", p50), ("p99 µs", p99)], bypassed: row.bypassed }
}

fn among_idle(setup: &'static Setup, profiles: Profiles, idle: u32) -> Turn {
    let mut rig = Rig::new(setup, profiles);
    rig.serve(&format!("{OURS} echo {PORT}"));
    let (outcome, bypassed, idle_bypassed) = rig.load(&format!("--idle {idle}"));
    let mut figures = vec![("p50 µs", outcome.p50_micros / 2.0), ("p99 µs", outcome.p99_micros / 2.0)];
    if idle > 0 && profiles.client.is_some() {
        figures.push(("KB resident each", outcome.idle_resident_kb / f64::from(idle)));
        figures.push(("% of idle bypassed", idle_bypassed * 100.0));
    }
    Turn { figures, bypassed }
}

fn segments(setup: &'static Setup, profiles: Profiles) -> Turn {
    let mut rig = Rig::new(setup, profiles);
    rig.serve(&format!("{OURS} count-datagrams {PORT}"));
    let (output, _) = rig.ask(&format!("{OURS} send-segments {} {}", rig.server_address(), setup.turn.as_millis()));
    let [sent, read]: [f64; 2] = serde_json::from_str(&output).expect("two counts");
    // A frame on this link is many datagrams, so the share is taken of those.
    let bypassed = (1.0 - rig.network.server.counters().kernel_packets() as f64 / read).max(0.0);
    let figures = vec![("datagrams/s read", read / setup.turn.as_secs_f64()), ("% lost", 100.0 * (1.0 - read / sent))];
    Turn { figures, bypassed }
}

fn crowded(setup: &'static Setup, profiles: Profiles) -> Turn {
    let mut rig = Rig::new(setup, profiles);
    rig.pinned = false;
    let threads = 2 * thread::available_parallelism().map_or(1, usize::from);
    rig.serve(&format!("{OURS} echo {PORT} --threads"));
    let (outcome, bypassed, _) = rig.load(&format!("--connections {threads} --threads"));
    Turn { figures: vec![("exchanges/s", outcome.rate), ("p99 µs", outcome.p99_micros)], bypassed }
}

fn foreign(setup: &'static Setup, profiles: Profiles) -> Turn {
    let mut rig = Rig::new(setup, profiles);
    rig.serve(&format!("{OURS} echo {PORT}"));
    let (output, bypassed) = rig.ask(&format!("{OURS} time-calls {} {}", rig.server_address(), setup.turn.as_millis()));
    let nanos: [f64; 4] = serde_json::from_str(&output).expect("four figures");
    let headings = ["read ns", "ns beyond, read", "write ns", "ns beyond, write"];
    Turn { figures: headings.into_iter().zip(nanos).collect(), bypassed }
}

/// The loss is in a third namespace because TCP learns at once of a drop by its own host.
fn lossy(setup: &'static Setup, profiles: Profiles) -> Turn {
    let Network { client: middle, .. } = Network::new();
    let mut rig = Rig::on(Network::wired_by(|client, server| bridge(&middle, [client, server])), setup, profiles);
    middle.nft(
        "table netdev lossy { chain ports {
            type filter hook ingress devices = { port0, port1 } priority 0
            meta l4proto tcp numgen random mod 100 < 1 counter drop
         }; }",
    );
    let dropped = || -> f64 {
        let rules = middle.nft("list table netdev lossy");
        let count = rules.split_once("counter packets ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        count.expect("the rule has a counter")
    };
    rig.serve(&format!("{OURS} echo {PORT}"));
    let (outcome, bypassed, _) = rig.load("--exchanges 1000");
    let (millis, dropped) = (outcome.seconds * 1000.0, dropped());
    Turn { figures: vec![("ms in all", millis), ("dropped", dropped), ("ms per drop", millis / dropped)], bypassed }
}

fn bridge(middle: &Host, ends: [&Host; 2]) {
    middle.ip("link add name bridge0 up type bridge");
    for (port, end) in ends.into_iter().enumerate() {
        let (name, namespace, index) = (end.interface(), end.namespace_path(), 30 + port);
        middle.ip(&format!("link add name port{port} type veth peer name {name} netns {namespace} index {index}"));
        middle.ip(&format!("link set port{port} master bridge0 up"));
    }
}
