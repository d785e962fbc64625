//! The rows that time a UDP tick in until its TCP order is out.

use crate::rig::{KERNEL, LATENCY, LATENCY_SERVER, OURS, PORT, Profiles, Rig, Setup};
use crate::row::{Row, Turn, afresh};

macro_rules! row {
    ($name:literal, $about:literal, $gap_millis:literal, $options:literal) => {
        Row {
            name: $name,
            about: $about,
            contenders: afresh!(setup:
                "spinning kernel" => turn(setup, KERNEL, $options, $gap_millis),
                "trader only" => turn(setup, LATENCY_SERVER, $options, $gap_millis),
                "both ends" => turn(setup, LATENCY, $options, $gap_millis),
                "both, warmed" => turn(setup, LATENCY, concat!($options, " --warm"), $gap_millis),
            ),
        }
    };
}

pub const ROWS: &[Row] = &[
    row!("ticks-1000", "a UDP tick in and a TCP order out, 1,000 times a second", 1, ""),
    row!("ticks-cold", "the same, with a trader that reads 4 MB after each order", 1, "--book 4000000"),
    row!("ticks-10", "as the first, 10 times a second", 100, ""),
    row!("ticks-rare", "the same, after 2 s of silence", 2000, ""),
];

fn turn(setup: &'static Setup, profiles: Profiles, options: &str, gap_millis: u64) -> Turn {
    let mut rig = Rig::new(setup, profiles);
    rig.serve(&format!("{OURS} trade {PORT} {options}"));
    let (outcome, bypassed, _) = rig.stage("tick", &gap_millis.to_string(), 1);
    Turn { figures: vec![("p50 µs", outcome.p50_micros), ("p99 µs", outcome.p99_micros)], bypassed }
}
