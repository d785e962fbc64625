//! The rows that load this benchmark's own servers in ways that a lane does not like.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use sidelane_testbed::Middle;

use crate::rig::{AUTO_CLIENT, KERNEL, LATENCY, LATENCY_SERVER, OURS, PORT, Profiles, Rig, Setup};
use crate::row::{Player, Row, Turn, contenders};

pub const ROWS: &[Row] = &[
    Row {
        name: "clients-8",
        about: "ping-pong from 8 processes on one core",
        contenders: contenders!(|rig| clients(rig, 8), "auto, clients only" => AUTO_CLIENT),
    },
    Row {
        name: "clients-40",
        about: "the same from 40",
        contenders: contenders!(|rig| clients(rig, 40), "auto, clients only" => AUTO_CLIENT),
    },
    Row { name: "peers", about: "a UDP server with 2,000 peers in turn", contenders: contenders!(peers) },
    Row {
        name: "bans",
        about: "500 busy connections, while another address joins an nftables set twice a second",
        contenders: contenders!(bans),
    },
    Row { name: "busy-1000", about: "1,000 busy connections", contenders: contenders!(busy) },
    Row {
        name: "echo-10k",
        about: "echoes of 10 KB",
        contenders: contenders!(|rig| long(rig, 10_000), "latency, server only" => LATENCY_SERVER, "latency" => LATENCY),
    },
    Row {
        name: "echo-1m",
        about: "echoes of 1 MB",
        contenders: contenders!(|rig| long(rig, 1 << 20), "latency, server only" => LATENCY_SERVER, "latency" => LATENCY),
    },
    Row {
        name: "echo-far",
        about: "echoes of 4 MB over a round trip of 20 ms",
        contenders: &[
            ("kernel", |setup| far(setup, KERNEL)),
            ("latency, server only", |setup| far(setup, LATENCY_SERVER)),
            ("latency", |setup| far(setup, LATENCY)),
        ],
    },
];

/// A turn of one of this benchmark's clients.
pub fn requests(rig: &Rig, program: &str, options: &str, processes: usize) -> Turn {
    let (outcome, bypassed, _) = rig.stage(program, options, processes);
    Turn::of_requests(outcome.rate, outcome.p99_micros, bypassed)
}

pub fn clients(mut rig: Rig, processes: usize) -> Player {
    rig.serve(&format!("{OURS} echo {PORT}"));
    Box::new(move || requests(&rig, "load", "--threads", processes))
}

fn peers(mut rig: Rig) -> Player {
    rig.serve(&format!("{OURS} echo-datagrams {PORT}"));
    Box::new(move || requests(&rig, "peers", "2000", 1))
}

fn busy(mut rig: Rig) -> Player {
    rig.serve(&format!("{OURS} echo {PORT}"));
    Box::new(move || requests(&rig, "load", "--connections 1000", 1))
}

fn bans(mut rig: Rig) -> Player {
    rig.network.server.nft(
        "table inet guard {
            set banned { type ipv4_addr; }
            chain input { type filter hook input priority 0; ip saddr @banned drop; }
         }",
    );
    rig.serve(&format!("{OURS} echo {PORT}"));
    let mut strangers = (1..).map(|number| std::net::Ipv4Addr::from_bits(0xc613_0000 + number));
    Box::new(move || {
        let ((_is_on, is_over), server) = (mpsc::channel::<()>(), &rig.network.server);
        let strangers = &mut strangers;
        thread::scope(|scope| {
            let _is_on = _is_on;
            scope.spawn(move || {
                while is_over.recv_timeout(Duration::from_millis(500)) == Err(RecvTimeoutError::Timeout) {
                    strangers.next().map(|it| server.nft(&format!("add element inet guard banned {{ {it} }}")));
                }
            });
            requests(&rig, "load", "--connections 500", 1)
        })
    })
}

fn long(mut rig: Rig, len: usize) -> Player {
    rig.serve(&format!("{OURS} echo-long {PORT} {len}"));
    Box::new(move || requests(&rig, "long", &len.to_string(), 1))
}

fn far(setup: &'static Setup, profiles: Profiles) -> Player {
    const LEN: usize = 4 << 20;
    let (network, middle) = Middle::between();
    let mut rig = Rig::on(network, setup, profiles);
    rig.serve(&format!("{OURS} echo-long {PORT} {LEN}"));
    let turn = |rig: &Rig| requests(rig, "long", &LEN.to_string(), 1);
    Box::new(move || middle.delay(&rig.network, Duration::from_millis(10), || turn(&rig)))
}
