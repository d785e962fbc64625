//! `sidelane bounce`: reflects or forwards raw frames, and reports the time that they spent inside.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::Serialize;
use sidelane::frames::{Filter, Port};

use crate::complaint::say;
use crate::interrupt;

const EXAMPLE: &str = "\
Examples:
  sudo sidelane bounce eth1 --ether-type 0x88b5 --seconds 10
  sudo sidelane bounce eth1 eth2 --all --json

With one interface, each frame goes back to its sender's Ethernet address. With two, it leaves unchanged by the other;
set both to `promisc on`. It spins until a limit is reached or it is interrupted, and then reports.
A frame is inside from when its batch is seen until the kernel has been asked to send that batch.
The exit status is 0 after a report, 1 if an interface cannot be used, and 2 for a bad argument.";

/// Reflect raw frames on one interface, or forward them between two
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Bounce {
    /// The interface to take frames from
    interface: String,

    /// The interface to forward to, and from
    other: Option<String>,

    #[command(flatten)]
    selection: Selection,

    /// Stop after this many frames, at the end of a batch
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Stop after this many seconds
    #[arg(long, value_name = "N")]
    seconds: Option<u32>,

    /// Spin on this CPU
    #[arg(long, value_name = "N")]
    cpu: Option<usize>,

    /// Report as JSON, with times in nanoseconds
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Selection {
    /// Take the frames of this EtherType, such as 0x88b5; may be repeated
    #[arg(long, value_name = "NUMBER", value_parser = ether_type)]
    ether_type: Vec<u16>,

    /// Take the packets of this IP protocol, such as 17; may be repeated
    #[arg(long, value_name = "NUMBER")]
    protocol: Vec<u8>,

    /// Take every frame, which cuts the host off from the interface
    #[arg(long)]
    all: bool,
}

#[derive(Default, Serialize)]
struct Report {
    frames: u64,
    bytes: u64,
    /// Those that were too long to send, or found the TX ring full.
    dropped: u64,
    /// Absent if no frame was sent.
    inside_ns: Option<Times>,
}

#[derive(Serialize)]
struct Times {
    min: u64,
    p50: u64,
    p99: u64,
    p99_9: u64,
    max: u64,
}

impl Bounce {
    pub fn main(self) -> ExitCode {
        let outcome = self.run().and_then(|report| {
            let text = if self.json { serde_json::to_string(&report)? } else { report.text() };
            writeln!(io::stdout(), "{text}")
        });
        outcome.inspect_err(|error| say(error)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }

    fn run(&self) -> io::Result<Report> {
        if self.other.as_ref() == Some(&self.interface) {
            return Err(io::Error::other("the two interfaces are the same; name it once to reflect frames"));
        }
        interrupt::catch();
        let mut first = self.open(&self.interface)?;
        let mut second = self.other.as_deref().map(|name| self.open(name)).transpose()?;
        self.cpu.map_or(Ok(()), sidelane::pin_thread)?;
        let mut times = Histogram::<u64>::new_with_max(60_000_000_000, 3).map_err(io::Error::other)?;
        let deadline = self.seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
        let mut report = Report::default();
        say(format_args!("bouncing frames in {} mode", first.mode()));
        while !interrupt::has_come() && self.count.is_none_or(|count| report.frames < count) {
            let before = report.frames;
            let seen = report.pass(&mut first, second.as_mut())?;
            if let Some(seen) = seen {
                times.saturating_record_n(seen.elapsed().as_nanos() as u64, report.frames - before);
            }
            if let Some(second) = &mut second {
                std::mem::swap(&mut first, second);
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                break;
            }
        }
        let [p50, p99, p99_9] = [0.5, 0.99, 0.999].map(|quantile| times.value_at_quantile(quantile));
        report.inside_ns = (report.frames > 0).then(|| Times { min: times.min(), p50, p99, p99_9, max: times.max() });
        Ok(report)
    }

    fn open(&self, interface: &str) -> io::Result<Port> {
        let Selection { ether_type, protocol, all } = &self.selection;
        let types = ether_type.iter().copied().map(Filter::EtherType);
        let mut filters = types.chain(protocol.iter().copied().map(Filter::Protocol)).chain(all.then_some(Filter::All));
        let mut port = Port::open(interface)?;
        filters.try_for_each(|filter| port.capture(filter)).map(|()| port)
    }
}

impl Report {
    /// Sends one batch on by `to`, or else back. Returns when it was seen, if any of it was sent.
    fn pass(&mut self, from: &mut Port, mut to: Option<&mut Port>) -> io::Result<Option<Instant>> {
        let (own, before, mut seen) = (from.address(), self.frames, None);
        let mut batch = from.receive()?;
        while let Some(mut frame) = batch.next_frame() {
            seen.get_or_insert_with(Instant::now);
            let len = frame.len() as u64;
            let is_sent = match &mut to {
                Some(to) => to.send(&frame),
                None => {
                    // The destination may have been a group, which cannot be a source.
                    if let Some(destination) = frame.first_chunk_mut() {
                        *destination = own;
                    }
                    frame.swap_addresses();
                    frame.forward()
                }
            };
            if is_sent {
                (self.frames, self.bytes) = (self.frames + 1, self.bytes + len);
            } else {
                self.dropped += 1;
            }
        }
        if let Some(to) = to {
            to.flush();
        }
        Ok(seen.filter(|_| self.frames > before))
    }

    fn text(&self) -> String {
        let counts = format!("{} frames, {} bytes, {} dropped", self.frames, self.bytes, self.dropped);
        let Some(Times { min, p50, p99, p99_9, max }) = self.inside_ns else { return counts };
        format!("{counts}\ninside, in ns: min {min}, p50 {p50}, p99 {p99}, p99.9 {p99_9}, max {max}")
    }
}

fn ether_type(text: &str) -> Result<u16, &'static str> {
    let number = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u16::from_str_radix(digits, 16));
    number.map_err(|_| "it must be a number up to 0xffff")
}
