//! `cargo xtask demo`.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sidelane_testbed::Network;
use sidelane_testbed::sockperf::{PingPong, Report};

use crate::packages::{self, BUILD, DEMO};
use crate::workspace::Workspace;

/// Below this share, the figures in sidelane's columns are not sidelane's.
const LEAST_BYPASS: f64 = 0.9;

/// A row of the table: its label, how to read it from a run, and its unit.
type Row = (&'static str, fn(&Report) -> f64, &'static str);

const ROWS: [Row; 7] = [
    ("min", Report::minimum, "µs"),
    ("p50", median_latency, "µs"),
    ("p90", |report| report.percentile(90.0), "µs"),
    ("p99", |report| report.percentile(99.0), "µs"),
    ("p99.9", |report| report.percentile(99.9), "µs"),
    ("p99 - min", |report| report.percentile(99.0) - report.minimum(), "µs"),
    ("bypassed", |report| 100.0 * bypass(report), "%"),
];

/// Compare stock sockperf on the kernel and on sidelane, between two network namespaces
#[derive(clap::Args)]
pub struct Demo {
    /// How many times each contender runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// The bytes in each message
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(14..=1400))]
    size: u16,

    /// Only measure, with this `sidelane` command: the step that needs root
    #[arg(long, hide = true)]
    measure: Option<PathBuf>,
}

impl Demo {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        if let Some(sidelane) = &self.measure {
            return self.measure(sidelane);
        }
        packages::ensure(workspace, &[BUILD, DEMO])?;
        let sidelane = workspace.build_product()?.join("sidelane");
        let options = [format!("--rounds={}", self.rounds), format!("--size={}", self.size)];
        let again = workspace.as_root()?.arg(env::current_exe()?).arg("demo").args(options);
        again.arg("--measure").arg(sidelane).run().ok().context("the demo failed")
    }

    fn measure(&self, sidelane: &Path) -> Result<()> {
        let cpus = rustix::thread::sched_getaffinity(None)?.count();
        ensure!(cpus >= 2, "the demo needs two CPUs, one for each end to spin on");
        let [tc, copy] = ["tc", "copy"].map(|mode| {
            let words = ["run", "--profile", "latency", "--mode", mode, "--"].map(OsString::from);
            [&[sidelane.into()], &words[..]].concat()
        });
        let size = self.size.to_string();
        let kernel = PingPong { options: &["--msg-size", &size], ..PingPong::default() };
        let contenders = [
            ("kernel", kernel),
            ("spinning kernel", PingPong { spin: true, ..kernel }),
            ("sidelane, tc", PingPong { client_launcher: &tc, server_launcher: &tc, ..kernel }),
            ("sidelane, copy", PingPong { client_launcher: &copy, server_launcher: &copy, ..kernel }),
        ];

        // The contenders take turns, so that a noisy moment cannot favour one.
        let piped = [contenders[0], contenders[1], ("sidelane, pipe", contenders[2].1)];
        let mut protocols = [
            ("TCP", true, Network::new as fn() -> Network, &contenders[..]),
            ("UDP", false, Network::new, &contenders),
            ("local TCP", true, Network::local, &piped),
            ("local UDP", false, Network::local, &piped),
        ]
        .map(|table| (table, Vec::from_iter(table.3.iter().map(|_| Vec::new()))));
        for round in 1..=self.rounds {
            for ((protocol, tcp, network, contenders), columns) in &mut protocols {
                for ((name, contender), column) in contenders.iter().zip(columns) {
                    let report = PingPong { tcp: *tcp, ..*contender }.run(&network());
                    let (rounds, p50) = (self.rounds, median_latency(&report));
                    eprint!("round {round} of {rounds}: {protocol}, {name}: {p50:.2} µs\n{}", report.client_stderr());
                    column.push(report);
                }
            }
        }

        println!(
            "\nHalf round trip of stock sockperf with {size}-byte messages; the median of {} rounds.",
            self.rounds
        );
        for ((protocol, .., contenders), columns) in &protocols {
            println!("\n{protocol:10}{}", String::from_iter(contenders.iter().map(|(name, _)| format!("{name:>18}"))));
            for (label, read, unit) in ROWS {
                let cells = columns.iter().map(|column| format!("{:15.2} {unit:2}", median(column, read)));
                println!("{label:10}{}", String::from_iter(cells).trim_end());
            }
        }
        println!(
            "\nThe link is a veth pair between two network namespaces: there is no NIC or wire in these figures.\n\
             Frames arrive by a tc ingress program, the default, or by native XDP and an AF_XDP socket in copy mode.\n\
             The local rows go over 127.0.0.1, where sidelane puts them through a pipe of shared memory.\n\
             \"bypassed\" is the share of frames that the kernel's stack never saw, by its own counters."
        );

        let mut ours = protocols.iter().flat_map(|(_, columns)| &columns[2..]);
        let accelerated = ours.all(|column| median(column, bypass) >= LEAST_BYPASS);
        ensure!(accelerated, "sidelane did not bypass the kernel, so a column of its shows the kernel's latency");
        Ok(())
    }
}

fn median_latency(report: &Report) -> f64 {
    report.percentile(50.0)
}

fn bypass(report: &Report) -> f64 {
    report.client_bypass.min(report.server_bypass)
}

fn median(reports: &[Report], read: fn(&Report) -> f64) -> f64 {
    let mut values: Vec<f64> = reports.iter().map(read).collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
