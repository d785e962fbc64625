//! The rows that run web and RPC servers.

use crate::rig::{AUTO, AUTO_SERVER, PORT, Rig};
use crate::row::{Player, Row, Turn, contenders, number_after};

pub const ROWS: &[Row] = &[
    Row {
        name: "nginx-50",
        about: "a 600-byte file from nginx on 50 connections",
        contenders: contenders!(|rig| nginx(rig, true), "auto, server only" => AUTO_SERVER, "auto, both ends" => AUTO),
    },
    Row {
        name: "short",
        about: "the same, with one connection per request",
        contenders: contenders!(|rig| nginx(rig, false)),
    },
    Row {
        name: "proxy-1",
        about: "nginx in front of an upstream on its own host, on one connection",
        contenders: contenders!(|rig| proxy(rig, 1)),
    },
    Row { name: "proxy-50", about: "the same on 50", contenders: contenders!(|rig| proxy(rig, 50)) },
    Row { name: "cluster", about: "two workers of Node's cluster, on 10 connections", contenders: contenders!(node) },
    Row { name: "uvicorn", about: "uvicorn on uvloop, on 10 connections", contenders: contenders!(uvicorn) },
    Row { name: "grpc", about: "unary gRPC calls, one at a time", contenders: contenders!(grpc) },
    Row { name: "quic", about: "HTTP/3 requests to ngtcp2's server, one at a time", contenders: contenders!(quic) },
];

/// Debian's own, which has its packages.
const PYTHON: &str = "/usr/bin/python3";

fn nginx(mut rig: Rig, keep_alive: bool) -> Player {
    let server = configure_nginx(&rig, "nginx", keep_alive, &format!("server {{ listen {PORT}; root .; }}"));
    rig.serve(&server);
    wrk(rig, 50)
}

/// The upstream is another nginx, on the client's core.
fn proxy(mut rig: Rig, connections: u32) -> Player {
    let behind = PORT + 1;
    let upstream = configure_nginx(&rig, "upstream", true, &format!("server {{ listen {behind}; root .; }}"));
    rig.serve_beside(&format!("taskset -c {} {upstream}", rig.network.client.cpu()), behind);
    let site = format!(
        "upstream behind {{ server 127.0.0.1:{behind}; keepalive 64; keepalive_requests {}; }}
         server {{
             listen {PORT};
             location / {{ proxy_pass http://behind; proxy_http_version 1.1; proxy_set_header Connection ''; }}
         }}",
        u32::MAX
    );
    let server = configure_nginx(&rig, "nginx", true, &site);
    rig.serve(&server);
    wrk(rig, connections)
}

/// Returns its command line.
fn configure_nginx(rig: &Rig, name: &str, keep_alive: bool, site: &str) -> String {
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};")).concat();
    let requests = if keep_alive { u32::MAX } else { 1 };
    let config = format!(
        "daemon off; worker_processes 1; pid {name}.pid; error_log stderr;
         events {{}}
         http {{
             sendfile on; tcp_nopush on; keepalive_requests {requests}; access_log off; {temporary}
             {site}
         }}"
    );
    rig.write(&format!("{name}.conf"), config);
    rig.write("page", [b'x'; 600]);
    format!("nginx -p {} -c {name}.conf", rig.folder.path().display())
}

fn node(mut rig: Rig) -> Player {
    rig.write("cluster.js", include_str!("../../tests/programs/cluster.js"));
    rig.serve(&format!("node cluster.js {PORT}"));
    wrk(rig, 10)
}

fn uvicorn(mut rig: Rig) -> Player {
    rig.write("asgi.py", include_str!("../../tests/programs/asgi.py"));
    rig.serve(&format!("{PYTHON} -m uvicorn asgi:app --host 0.0.0.0 --port {PORT} --loop uvloop --log-level error"));
    wrk(rig, 10)
}

fn wrk(rig: Rig, connections: u32) -> Player {
    let line = format!("wrk --latency -t 1 -c {connections} -d {} http://{}/page", rig.seconds(), rig.server_address());
    let turn = move |rig: &Rig| {
        let (output, bypassed) = rig.ask(&line);
        assert!(!output.contains("Socket errors") && !output.contains("Non-2xx"), "requests failed: {output}");
        let p99 = output.lines().find(|line| line.trim().starts_with("99%")).expect("wrk gives percentiles");
        let scale = [("us", 1.0), ("ms", 1e3)].into_iter().find(|(unit, _)| p99.trim().ends_with(unit));
        let micros = number_after(p99, "99%") * scale.map_or(1e6, |(_, scale)| scale);
        Turn::of_requests(number_after(&output, "Requests/sec:"), micros, bypassed)
    };
    // This gets the interface attached.
    turn(&rig);
    Box::new(move || Turn::with_client_load(&rig, &turn))
}

fn grpc(mut rig: Rig) -> Player {
    rig.write("rpc.py", include_str!("../../tests/programs/rpc.py"));
    rig.serve(&format!("{PYTHON} rpc.py serve {PORT}"));
    let line = format!("{PYTHON} rpc.py ask {} {}", rig.server_address(), rig.turn().as_secs_f64());
    let turn = move || {
        let (output, bypassed) = rig.ask(&line);
        Turn::of_requests(number_after(&output, "rate"), number_after(&output, "p99"), bypassed)
    };
    turn();
    Box::new(turn)
}

pub fn quic(mut rig: Rig) -> Player {
    // Its client takes a count and not a time, and does not time single requests.
    const REQUESTS_PER_MILLISECOND: u128 = 20;
    let host = rig.network.server.ipv4();
    rig.write("page", [b'x'; 600]);
    rig.prepare(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -keyout key -out cert",
    );
    rig.serve(&format!("gtlsserver -q --max-streams-bidi 1 {host} {PORT} key cert"));
    let requests = rig.turn().as_millis() * REQUESTS_PER_MILLISECOND;
    let line = format!("gtlsclient -q --exit-on-all-streams-close -n {requests} {host} {PORT} https://a/page");
    let turn = move || {
        let start = std::time::Instant::now();
        let (_, bypassed) = rig.ask(&line);
        Turn { figures: vec![("requests/s", requests as f64 / start.elapsed().as_secs_f64())], bypassed }
    };
    turn();
    Box::new(turn)
}
