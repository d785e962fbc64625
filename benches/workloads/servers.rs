//! The rows that run stock programs.

use serde_json::Value;

use crate::rig::{AUTO, AUTO_SERVER, KERNEL, PORT, Rig};
use crate::row::{Row, Turn};

/// The kernel, and the default profile on the server alone and on both ends.
macro_rules! contenders {
    ($work:expr) => {
        &[
            ("kernel", |setup| $work(&Rig::new(setup, KERNEL))),
            ("auto, server only", |setup| $work(&Rig::new(setup, AUTO_SERVER))),
            ("auto, both ends", |setup| $work(&Rig::new(setup, AUTO))),
        ]
    };
}

pub const ROWS: &[Row] = &[
    Row { name: "redis-1", about: "redis GET on one connection", contenders: contenders!(|rig| redis(rig, 1)) },
    Row { name: "redis-50", about: "redis GET on 50 connections", contenders: contenders!(|rig| redis(rig, 50)) },
    Row { name: "memcached-50", about: "memcached get on 50 connections", contenders: contenders!(memcached) },
    Row {
        name: "nginx-50",
        about: "a 600-byte file from nginx on 50 connections",
        contenders: contenders!(|rig| nginx(rig, true)),
    },
    Row {
        name: "short",
        about: "the same, with one connection per request",
        contenders: contenders!(|rig| nginx(rig, false)),
    },
    Row { name: "bulk", about: "one iperf3 stream", contenders: contenders!(iperf3) },
];

fn whole_seconds(rig: &Rig) -> u128 {
    rig.turn().as_millis().div_ceil(1000)
}

fn redis(rig: &Rig, connections: u32) -> Turn {
    // redis-benchmark takes a count and not a time.
    const REQUESTS_PER_MILLISECOND: u128 = 100;
    let host = rig.network.server.ipv4();
    rig.write("redis.conf", format!("port {PORT}\nbind {host}\nprotected-mode no\nsave \"\"\n"));
    let _redis = rig.serve("redis-server ./redis.conf");
    let benchmark = format!("redis-benchmark -h {host} -p {PORT} --csv");
    // This also gets the interface attached.
    rig.ask(&format!("{benchmark} -t set -c 1 -n 20000"));
    let requests = rig.turn().as_millis() * REQUESTS_PER_MILLISECOND;
    let (output, bypassed) = rig.ask(&format!("{benchmark} -t get -c {connections} -n {requests}"));

    let column = |heading: &str| -> Option<f64> {
        let mut lines = output.lines().rev().map(|line| line.split(',').map(|cell| cell.trim_matches('"')));
        lines.next()?.zip(lines.next()?).find(|(_, name)| *name == heading)?.0.parse().ok()
    };
    let column = |heading| column(heading).unwrap_or_else(|| panic!("redis-benchmark gave no {heading}: {output}"));
    Turn { figures: vec![("requests/s", column("rps")), ("p99 µs", column("p99_latency_ms") * 1000.0)], bypassed }
}

fn memcached(rig: &Rig) -> Turn {
    let _memcached = rig.serve(&format!("memcached -u nobody -t 1 -l {} -p {PORT}", rig.network.server.ipv4()));
    let (outcome, bypassed, _) = rig.load("--connections 50 --memcached");
    Turn { figures: vec![("requests/s", outcome.rate()), ("p99 µs", outcome.p99_micros)], bypassed }
}

fn nginx(rig: &Rig, keep_alive: bool) -> Turn {
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let requests = if keep_alive { u32::MAX } else { 1 };
    let config = format!(
        "daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
         events {{}}
         http {{
             sendfile on; tcp_nopush on; keepalive_requests {requests}; access_log off; {temporary}
             server {{ listen {PORT}; root .; }}
         }}"
    );
    rig.write("nginx.conf", config);
    rig.write("page", [b'x'; 600]);
    let _nginx = rig.serve(&format!("nginx -p {} -c nginx.conf", rig.folder.path().display()));
    let wrk = |seconds| rig.ask(&format!("wrk --latency -t 1 -c 50 -d {seconds} http://{}/page", rig.server_address()));
    // This gets the interface attached.
    wrk(1);
    let (output, bypassed) = wrk(whole_seconds(rig));
    assert!(!output.contains("Socket errors") && !output.contains("Non-2xx"), "requests failed: {output}");

    let after = |label| output.lines().find_map(|line| Some(line.trim().strip_prefix(label)?.trim()));
    let micros = |time: &str| {
        let in_unit = |(unit, scale)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
        [("us", 1.0), ("ms", 1e3), ("s", 1e6)].into_iter().find_map(in_unit)
    };
    match (after("Requests/sec:").and_then(|rate| rate.parse().ok()), after("99%").and_then(micros)) {
        (Some(rate), Some(p99)) => Turn { figures: vec![("requests/s", rate), ("p99 µs", p99)], bypassed },
        _ => panic!("wrk gave no figures: {output}"),
    }
}

fn iperf3(rig: &Rig) -> Turn {
    let _server = rig.serve(&format!("iperf3 --server --one-off --port {PORT}"));
    let host = rig.network.server.ipv4();
    let (output, bypassed) = rig.ask(&format!("iperf3 --client {host} --port {PORT} --json -t {}", whole_seconds(rig)));
    let report: Value = serde_json::from_str(&output).unwrap_or_default();
    let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
    Turn { figures: vec![("Gbit/s", rate.unwrap_or_else(|| panic!("iperf3 gave no rate: {output}")) / 1e9)], bypassed }
}
