//! The rows that run caches, a broker, name servers and iperf3.

use serde_json::Value;

use crate::loads::requests;
use crate::rig::{AUTO, AUTO_SERVER, PORT, Rig};
use crate::row::{Player, Row, Turn, contenders};

/// The kernel, and the default profile on the server alone and on both ends.
macro_rules! either_end {
    ($work:expr) => {
        contenders!($work, "auto, server only" => AUTO_SERVER, "auto, both ends" => AUTO)
    };
}

pub const ROWS: &[Row] = &[
    Row { name: "redis-1", about: "redis GET on one connection", contenders: either_end!(|rig| redis(rig, 1)) },
    Row { name: "redis-50", about: "redis GET on 50 connections", contenders: either_end!(|rig| redis(rig, 50)) },
    Row { name: "memcached-50", about: "memcached get on 50 connections", contenders: either_end!(memcached) },
    Row { name: "mosquitto", about: "one MQTT message in flight", contenders: contenders!(mosquitto) },
    Row { name: "unbound", about: "DNS queries over UDP; a request is a burst of 8", contenders: contenders!(unbound) },
    Row { name: "bind", about: "the same", contenders: contenders!(bind) },
    Row { name: "bulk", about: "one iperf3 stream", contenders: either_end!(iperf3) },
];

pub fn redis(mut rig: Rig, connections: u32) -> Player {
    // redis-benchmark takes a count and not a time.
    const REQUESTS_PER_MILLISECOND: u128 = 100;
    let host = rig.network.server.ipv4();
    rig.write("redis.conf", format!("port {PORT}\nbind {host}\nprotected-mode no\nsave \"\"\n"));
    rig.serve("redis-server ./redis.conf");
    let benchmark = format!("redis-benchmark -h {host} -p {PORT} --csv");
    // This also gets the interface attached.
    rig.ask(&format!("{benchmark} -t set -c 1 -n 20000"));
    let line = format!("{benchmark} -t get -c {connections} -n {}", rig.turn().as_millis() * REQUESTS_PER_MILLISECOND);
    let turn = move |rig: &Rig| {
        let (output, bypassed) = rig.ask(&line);
        let column = |heading: &str| -> Option<f64> {
            let mut lines = output.lines().rev().map(|line| line.split(',').map(|cell| cell.trim_matches('"')));
            lines.next()?.zip(lines.next()?).find(|(_, name)| *name == heading)?.0.parse().ok()
        };
        let column = |heading| column(heading).unwrap_or_else(|| panic!("redis-benchmark gave no {heading}: {output}"));
        Turn::of_requests(column("rps"), column("p99_latency_ms") * 1000.0, bypassed)
    };
    Box::new(move || Turn::with_client_load(&rig, &turn))
}

fn memcached(mut rig: Rig) -> Player {
    rig.serve(&format!("memcached -u nobody -t 1 -l {} -p {PORT}", rig.network.server.ipv4()));
    Box::new(move || Turn::with_client_load(&rig, |rig| requests(rig, "load", "--connections 50 --memcached", 1)))
}

fn mosquitto(mut rig: Rig) -> Player {
    rig.write(
        "mosquitto.conf",
        format!("listener {PORT}\nallow_anonymous true\nset_tcp_nodelay true\nlog_dest none\n"),
    );
    rig.serve("mosquitto -c mosquitto.conf");
    Box::new(move || requests(&rig, "publish", "", 1))
}

pub fn unbound(mut rig: Rig) -> Player {
    rig.write("unbound.conf", include_str!("../../tests/programs/unbound.conf"));
    rig.serve("unbound -d -c ./unbound.conf");
    Box::new(move || requests(&rig, "resolve", "8", 1))
}

fn bind(mut rig: Rig) -> Player {
    let options = format!("listen-on port {PORT} {{ any; }}; recursion no; pid-file none; session-keyfile none;");
    rig.write(
        "named.conf",
        format!("options {{ {options} }}; controls {{}}; zone test {{ type primary; file \"zone\"; }};"),
    );
    rig.write("zone", "$TTL 60\n@ SOA a a 1 60 60 60 60\n@ NS a\na A 192.0.2.1\n");
    rig.serve(&format!("named -g -n 1 -c {}/named.conf", rig.folder.path().display()));
    Box::new(move || requests(&rig, "resolve", "8", 1))
}

pub fn iperf3(mut rig: Rig) -> Player {
    rig.serve(&format!("iperf3 --server --port {PORT}"));
    let line = format!("iperf3 --client {} --port {PORT} --json -t {}", rig.network.server.ipv4(), rig.seconds());
    Box::new(move || {
        let (output, bypassed) = rig.ask(&line);
        let report: Value = serde_json::from_str(&output).unwrap_or_default();
        let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
        Turn {
            figures: vec![("Gbit/s", rate.unwrap_or_else(|| panic!("iperf3 gave no rate: {output}")) / 1e9)],
            bypassed,
        }
    })
}
