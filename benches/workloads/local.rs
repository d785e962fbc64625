//! The rows whose two ends are on one host, and talk over 127.0.0.1.

use std::time::Instant;

use sidelane_testbed::Network;
use sidelane_testbed::sockperf::PingPong;

use crate::loads::{clients, requests};
use crate::rig::{AUTO, AUTO_SERVER, KERNEL, OURS, PORT, Profiles, Rig, Setup};
use crate::row::{Player, Row, Turn, afresh};
use crate::servers::{iperf3, redis, unbound};
use crate::web::quic;

/// The kernel, and the default profile on both ends and on the server alone.
macro_rules! on_one_host {
    ($work:expr) => {
        &[
            ("kernel", |setup| locally(setup, KERNEL, $work)),
            ("auto, both ends", |setup| locally(setup, AUTO, $work)),
            ("auto, server only", |setup| locally(setup, AUTO_SERVER, $work)),
        ]
    };
}

pub const ROWS: &[Row] = &[
    Row {
        name: "local-sockperf",
        about: "half a round trip of stock sockperf over TCP",
        contenders: afresh!(setup:
            "spinning kernel" => sockperf(setup, true, None),
            "latency" => sockperf(setup, true, Some("latency")),
            "auto" => sockperf(setup, true, Some("auto")),
        ),
    },
    Row {
        name: "local-udp",
        about: "the same over UDP",
        contenders: afresh!(setup:
            "spinning kernel" => sockperf(setup, false, None),
            "latency" => sockperf(setup, false, Some("latency")),
            "auto" => sockperf(setup, false, Some("auto")),
        ),
    },
    Row { name: "local-redis", about: "redis GET on one connection", contenders: on_one_host!(|rig| redis(rig, 1)) },
    Row { name: "local-redis-50", about: "the same on 50", contenders: on_one_host!(|rig| redis(rig, 50)) },
    Row { name: "local-dns", about: "unbound, whose port may be shared", contenders: on_one_host!(unbound) },
    Row { name: "local-quic", about: "ngtcp2's HTTP/3 server, likewise", contenders: on_one_host!(quic) },
    Row { name: "local-bulk", about: "one iperf3 stream", contenders: on_one_host!(iperf3) },
    Row {
        name: "local-clients",
        about: "ping-pong from 8 processes on one core",
        contenders: on_one_host!(|rig| clients(rig, 8)),
    },
    Row {
        name: "local-crowded",
        about: "the same, unpinned, to a server with a thread for each",
        contenders: on_one_host!(crowded),
    },
];

/// Adds to each turn of `work` how many segments the kernel carried, which shows whether pipes were used.
fn locally(setup: &'static Setup, profiles: Profiles, work: fn(Rig) -> Player) -> Player {
    let rig = Rig::on(Network::local(), setup, profiles);
    let (host, mut player) = (rig.network.server.clone(), work(rig));
    Box::new(move || {
        let (before, start, mut turn) = (host.counters().kernel_packets(), Instant::now(), player());
        let segments = host.counters().kernel_packets() - before;
        turn.figures.push(("segments/s", segments as f64 / start.elapsed().as_secs_f64()));
        turn
    })
}

fn sockperf(setup: &Setup, tcp: bool, profile: Option<&str>) -> Turn {
    let words = |profile| [setup.sidelane.as_os_str(), "run".as_ref(), "--profile".as_ref(), profile, "--".as_ref()];
    let launcher = &Vec::from_iter(profile.into_iter().flat_map(|it| words(it.as_ref())).map(Into::into));
    let (spin, options) = (profile.is_none(), &["--msg-size", "32"]);
    let run = PingPong { tcp, spin, group: None, client_launcher: launcher, server_launcher: launcher, options };
    let report = run.run(&Network::local());
    let figures = vec![("p50 µs", report.percentile(50.0)), ("p99 µs", report.percentile(99.0))];
    Turn { figures, bypassed: report.client_bypass }
}

fn crowded(mut rig: Rig) -> Player {
    rig.pinned = false;
    rig.serve(&format!("{OURS} echo {PORT} --threads"));
    Box::new(move || requests(&rig, "load", "--threads", 8))
}
