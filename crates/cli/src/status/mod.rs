//! `sidelane status`: what is accelerated in this network namespace, and why the rest is not.

mod census;
mod endpoints;
mod prometheus;
mod text;
mod unlisted;
mod why;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use crate::complaint::say;
use census::Census;

const NOT_FOUND: u8 = 1;
const FAILED: u8 = 2;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

const EXAMPLES: &str = "\
Examples:
  sudo sidelane status
  sudo sidelane status --watch --pid $(pgrep -d, redis-server)
  sudo sidelane status --json | jq '.processes[].sockets[] | select(.accelerated | not)'

It shows this network namespace, and starts no agent. The counters are of bypassed traffic only.
The exit status is 0 after a report, 1 if a process named by --pid is not in it, and 2 if the host cannot be read.";

/// Show each accelerated interface, process and socket, and why the other sockets are in the kernel
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    /// Show only these processes
    #[arg(long, value_name = "PID", num_args = 1.., value_delimiter = ',')]
    pid: Vec<u32>,

    /// Report again at this interval, with rates in place of totals
    #[arg(short, long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", value_parser = interval)]
    watch: Option<Duration>,

    /// Print JSON; with --watch, one report a line
    #[arg(long)]
    json: bool,

    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

fn interval(seconds: &str) -> Result<Duration, &'static str> {
    let interval = seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    interval.filter(|interval| interval.as_millis() >= 100).ok_or("it must be a number of seconds, at least 0.1")
}

impl Status {
    pub fn main(self) -> ExitCode {
        match self.report() {
            Ok(true) => ExitCode::SUCCESS,
            Ok(false) => ExitCode::from(NOT_FOUND),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
            Err(error) => {
                say(format_args!("cannot report the status: {error}"));
                ExitCode::from(FAILED)
            }
        }
    }

    /// Returns whether every process that was asked for was found.
    fn report(&self) -> io::Result<bool> {
        let mut census = Census::take(&self.pid)?;
        let Some(interval) = self.watch else {
            self.print(&census)?;
            return Ok(self.is_complete(&census));
        };
        while self.is_complete(&census) {
            thread::sleep(interval);
            census = Census::take(&self.pid)?.with_rates_since(&census);
            self.print(&census)?;
        }
        Ok(false)
    }

    fn is_complete(&self, census: &Census) -> bool {
        let missing = self.pid.iter().filter(|pid| census.processes.iter().all(|process| process.pid != **pid));
        missing
            .inspect(|pid| say(format_args!("no process {pid} is seen under sidelane in this network namespace")))
            .count()
            == 0
    }

    fn print(&self, census: &Census) -> io::Result<()> {
        let text = match self {
            Self { prometheus: true, .. } => prometheus::render(census),
            Self { json: true, watch: None, .. } => serde_json::to_string_pretty(census)? + "\n",
            Self { json: true, .. } => serde_json::to_string(census)? + "\n",
            Self { watch: None, .. } => text::render(census),
            _ if io::stdout().is_terminal() => format!("{CLEAR_SCREEN}{}", text::render(census)),
            _ => text::render(census) + "\n",
        };
        io::stdout().write_all(text.as_bytes())
    }
}
