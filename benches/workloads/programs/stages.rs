//! The course of a client: it prints a word after each stage and then waits for a line, so that the kernel's counters can
//! be read in between.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use sidelane_benches::median;

/// The connections are open and warm.
pub const READY: &str = "ready";
/// The [`Outcome`] follows on the same line.
pub const MEASURED: &str = "measured";
/// Each idle connection has carried one more exchange.
pub const SWEPT: &str = "swept";

#[derive(clap::Args)]
pub struct Terms {
    pub server: SocketAddr,
    #[arg(long)]
    pub millis: u64,
}

/// Latencies are whole round trips.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub rate: f64,
    pub seconds: f64,
    pub p50_micros: f64,
    pub p99_micros: f64,
    /// How much the idle connections added to the process.
    pub idle_resident_kb: f64,
}

impl Outcome {
    pub fn of(latencies: &Histogram<u64>, start: Instant) -> Self {
        let [p50_micros, p99_micros] = [0.5, 0.99].map(|share| latencies.value_at_quantile(share) as f64 / 1000.0);
        let seconds = start.elapsed().as_secs_f64();
        Self { rate: latencies.len() as f64 / seconds, seconds, p50_micros, p99_micros, ..Self::default() }
    }

    /// The sum of the rates of several processes, and the medians of their other figures.
    pub fn pooled(all: &[Self]) -> Self {
        let middle = |figure: fn(&Self) -> f64| median(all.iter().map(figure)).unwrap_or_default();
        Self {
            rate: all.iter().map(|one| one.rate).sum(),
            seconds: middle(|one| one.seconds),
            p50_micros: middle(|one| one.p50_micros),
            p99_micros: middle(|one| one.p99_micros),
            idle_resident_kb: middle(|one| one.idle_resident_kb),
        }
    }

    pub fn report(&self) -> io::Result<()> {
        pause(&format!("{MEASURED}{}", serde_json::to_string(self)?))
    }
}

impl Terms {
    pub fn span(&self) -> Duration {
        Duration::from_millis(self.millis)
    }

    /// Makes one `exchange` after another: for a turn to warm up, and for a turn that counts.
    pub fn repeat(&self, mut exchange: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        time(|elapsed, _| elapsed < self.span(), &mut exchange)?;
        pause(READY)?;
        let start = Instant::now();
        Outcome::of(&time(|elapsed, _| elapsed < self.span(), exchange)?, start).report()?;
        pause(SWEPT)
    }
}

/// Times one `exchange` after another, while it `goes_on` by the time that has passed and the count so far.
pub fn time(
    goes_on: impl Fn(Duration, u64) -> bool,
    mut exchange: impl FnMut() -> io::Result<()>,
) -> io::Result<Histogram<u64>> {
    let (start, mut latencies) = (Instant::now(), histogram());
    while let sent = Instant::now()
        && goes_on(sent - start, latencies.len())
    {
        exchange()?;
        latencies.saturating_record(sent.elapsed().as_nanos() as u64);
    }
    Ok(latencies)
}

pub fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(Duration::from_secs(60).as_nanos() as u64, 3).expect("valid bounds")
}

pub fn pause(line: &str) -> io::Result<()> {
    println!("{line}");
    io::stdin().read_line(&mut String::new()).map(drop)
}
