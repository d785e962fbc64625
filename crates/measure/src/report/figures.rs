//! What a plan came to.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::Serialize;

use crate::latencies::{Latencies, Spread};
use crate::pace::Tally;
use crate::plan::{Burst, Turn};
use crate::{Level, Plan, Protocol};

/// One burst, as it was measured.
#[derive(Debug)]
pub(crate) struct Sample {
    pub turn: Turn,
    pub burst: Burst,
    pub started: SystemTime,
    pub tally: Tally,
    /// How many messages each end received, those of the warm-up included.
    pub messages: u64,
    /// How many packets a kernel's stack received meanwhile, on the host where that was more.
    pub kernel_packets: u64,
}

/// One protocol, size and level, over all rounds.
#[derive(Debug, Serialize)]
pub struct Row {
    /// The protocol.
    pub protocol: Protocol,
    /// The bytes of payload.
    pub size: u16,
    /// The level.
    pub level: Level,
    /// Half round trips.
    pub nanoseconds: Spread,
    /// Its median over that of the blocking kernel, if that was measured.
    pub to_kernel: Option<f64>,
    /// Its median over that of raw frames, if those were measured.
    pub to_frames: Option<f64>,
    /// The share of the messages, from 0 to 1, that no kernel counter accounts for.
    pub bypassed: f64,
    /// How many messages were answered.
    pub answered: u64,
    /// How many were not.
    pub lost: u64,
    /// How many were due at a fixed rate and never got their turn. They count with the time that they had waited.
    pub unsent: u64,
    #[serde(skip)]
    pub(super) latencies: Latencies,
}

impl Row {
    fn new((protocol, size, level): (Protocol, u16, Level), samples: &[&Sample]) -> Self {
        let sum = |count: fn(&Sample) -> u64| samples.iter().map(|sample| count(sample)).sum::<u64>();
        let mut latencies = Latencies::default();
        latencies.extend(samples.iter().flat_map(|sample| sample.tally.latencies.counts()));
        let messages = sum(|sample| sample.messages);
        Self {
            protocol,
            size,
            level,
            nanoseconds: latencies.spread(),
            to_kernel: None,
            to_frames: None,
            bypassed: messages.saturating_sub(sum(|sample| sample.kernel_packets)) as f64 / messages.max(1) as f64,
            answered: sum(|sample| sample.tally.answered),
            lost: sum(|sample| sample.tally.lost),
            unsent: sum(|sample| sample.tally.unsent),
            latencies,
        }
    }
}

/// The outcome of a plan. It displays as a table.
#[derive(Debug, Serialize)]
pub struct Report {
    place: String,
    pub(super) plan: Plan,
    /// By protocol, size and level.
    pub rows: Vec<Row>,
    /// Each level that did not work, with the cause.
    pub failures: Vec<String>,
    #[serde(skip)]
    pub(super) samples: Vec<Sample>,
}

impl Report {
    pub(crate) fn new(plan: &Plan, place: String, samples: Vec<Sample>, failures: Vec<String>) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for sample in &samples {
            groups.entry((sample.turn.protocol, sample.burst.size, sample.turn.level)).or_default().push(sample);
        }
        let mut rows: Vec<Row> = groups.into_iter().map(|(key, samples)| Row::new(key, &samples)).collect();
        for peers in rows.chunk_by_mut(are_peers) {
            let median = |level| peers.iter().find(|row| row.level == level).map(|row| row.nanoseconds.p50);
            let (kernel, frames) = (median(Level::Kernel), median(Level::Frames));
            for row in peers {
                let ratio = |other: u64| row.nanoseconds.p50 as f64 / other as f64;
                (row.to_kernel, row.to_frames) = (kernel.map(ratio), frames.map(ratio));
            }
        }
        Self { place, plan: plan.clone(), rows, failures, samples }
    }

    /// The plan and every row, as JSON.
    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    /// How the figures were got, in a few words.
    pub(super) fn method(&self) -> String {
        let rate = self.plan.rate.map(|rate| format!(", {rate} a second, lateness included")).unwrap_or_default();
        format!("{}, payload {}{rate}", self.place, self.plan.payload)
    }
}

/// Whether two rows differ only in their level.
pub(super) fn are_peers(first: &Row, second: &Row) -> bool {
    (first.protocol, first.size) == (second.protocol, second.size)
}
