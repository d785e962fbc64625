use std::time::{Duration, SystemTime};

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

use super::*;
use crate::pace::Tally;
use crate::plan::{Burst, Turn};
use crate::{Level, Payload, Plan, Protocol};

fn sample(level: Level, size: u16, nanos: u64, messages: u64, kernel_packets: u64) -> Sample {
    Sample {
        turn: Turn { level, protocol: Protocol::Udp, payload: Payload::Read },
        burst: Burst { size, duration: Duration::from_millis(1), rate: None },
        started: SystemTime::now(),
        tally: Tally { latencies: vec![(nanos, messages)].into(), answered: messages, ..Tally::default() },
        messages,
        kernel_packets,
    }
}

fn report() -> Report {
    let (levels, protocols, sizes) = (Vec::new(), Vec::new(), Vec::new());
    let plan = Plan { levels, protocols, sizes, payload: Payload::Read, rate: None, rounds: 2, millis: 1 };
    let samples = vec![
        sample(Level::Shim, 32, 600, 900, 0),
        sample(Level::Frames, 32, 500, 1000, 0),
        sample(Level::Kernel, 32, 2000, 1000, 1003),
        sample(Level::Shim, 64, 700, 1, 0),
        sample(Level::Shim, 32, 1600, 100, 100),
    ];
    Report::new(&plan, "on paper".into(), samples, Vec::new())
}

#[test]
fn rounds_are_pooled_and_compared_within_their_size() {
    let table = report().to_string();
    let rows: Vec<String> =
        table.lines().skip(3).map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "udp 32 kernel 2000 2000 2000 2000 2000 0 1.00 4.00 0.0%",
        "udp 32 shim 600 600 1600 1600 1600 1000 0.30 1.20 90.0%",
        "udp 32 frames 500 500 500 500 500 0 0.25 1.00 100.0%",
        "",
        "udp 64 shim 700 700 700 700 700 0 - - 100.0%",
    ];
    assert_eq!(rows, expected);
}

#[test]
fn the_log_has_a_tagged_interval_for_each_burst() {
    let log = log::write(&report().samples).unwrap();
    let intervals = IntervalLogIterator::new(log.as_bytes()).filter_map(|entry| match entry.unwrap() {
        LogEntry::Interval(interval) => Some(format!("{} {}", interval.tag()?.as_str(), interval.max())),
        _ => None,
    });
    let expected =
        ["udp-32-shim 600", "udp-32-frames 500", "udp-32-kernel 2000", "udp-64-shim 700", "udp-32-shim 1600"];
    assert_eq!(intervals.collect::<Vec<_>>(), expected);
}

#[test]
fn charts_are_drawn_even_of_a_single_message() {
    let charts = charts::draw(&report()).unwrap();
    let names: Vec<&str> = charts.iter().map(|(name, _)| name.as_str()).collect();
    assert_eq!(names, ["udp-by-size.svg", "udp-32-by-percentile.svg", "udp-64-by-percentile.svg"]);
    assert!(charts.iter().all(|(_, svg)| svg.contains("shim") && svg.trim_end().ends_with("</svg>")));
}
