//! `sidelane dump`: writes the frames that bypass the kernel, which tcpdump cannot see.

mod filter;
mod headers;
mod output;
mod sources;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use crate::complaint::say;
use crate::interrupt;
use filter::Filter;
use output::Output;
use sources::Sources;

/// A tap holds 4 MiB, so this pause loses nothing below some 30 Gbit/s a lane.
const PAUSE: Duration = Duration::from_millis(1);

const EXAMPLES: &str = "\
Examples:
  sudo sidelane dump -w orders.pcapng tcp port 9000 and host 192.0.2.7
  sudo sidelane dump -w - -c 100 --pid $(pgrep -d, redis-server) | tshark -r -

Only bypassed frames are written: tcpdump sees the rest, such as handshakes. It runs until interrupted.
The exit status is 0 after a capture, 1 if it cannot capture or write, and 2 for a bad filter or argument.";

/// Capture the bypassed frames of both directions as pcapng
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Dump {
    /// The file or FIFO to write, or `-` for the standard output
    #[arg(short, long, value_name = "FILE")]
    write: PathBuf,

    /// Stop after this many frames
    #[arg(short, long, value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Capture only on this interface
    #[arg(short, long, value_name = "NAME")]
    interface: Option<String>,

    /// Capture only these processes; may be repeated
    #[arg(long, value_name = "PID[,PID...]", value_delimiter = ',')]
    pid: Vec<u32>,

    /// As in tcpdump: host, net, port, portrange, src, dst, tcp, udp, ip, ip6, inbound, outbound, and, or, not, ( )
    filter: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("bad filter: {0}")]
    Filter(#[from] filter::Error),
    #[error("there is no interface {0}; see `ip link`")]
    NoInterface(String),
    #[error(transparent)]
    Sources(#[from] sources::Error),
    #[error("cannot write {}: {}", .0.display(), .1)]
    Write(PathBuf, io::Error),
}

#[derive(Default)]
struct Tally {
    written: u64,
    dropped: u64,
}

impl Dump {
    pub fn main(self) -> ExitCode {
        let Err(error) = self.capture() else { return ExitCode::SUCCESS };
        say(&error);
        ExitCode::from(if matches!(error, Error::Filter(_) | Error::NoInterface(_)) { 2 } else { 1 })
    }

    fn capture(&self) -> Result<(), Error> {
        let filter = Filter::parse(&self.filter.join(" "))?;
        let index = |name: &String| output::interface_index(name).ok_or_else(|| Error::NoInterface(name.clone()));
        let interface = self.interface.as_ref().filter(|name| *name != "any").map(index).transpose()?;
        // A refusal must come before the file is emptied, since it may be the other dump's.
        sources::check(&self.pid)?;
        let unwritable = |error| Error::Write(self.write.clone(), error);
        let mut output = Output::create(&self.write).map_err(unwritable)?;

        interrupt::catch();
        let (mut sources, mut tally) = (Sources::start(self.pid.clone())?, Tally::default());
        say("capturing; Ctrl-C ends it");
        let outcome = self.copy(&mut sources, &mut output, &filter, interface, &mut tally);
        say(format_args!("{} frames written, {} dropped for want of room", tally.written, tally.dropped));
        match outcome {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(unwritable(error)),
            _ => Ok(()),
        }
    }

    fn copy(
        &self,
        sources: &mut Sources,
        output: &mut Output,
        filter: &Filter,
        interface: Option<u32>,
        tally: &mut Tally,
    ) -> io::Result<()> {
        let mut batch = Vec::new();
        loop {
            let is_last = interrupt::has_come();
            tally.dropped += sources.drain(|about, frame| {
                if interface.is_none_or(|index| index == about.interface) && filter.matches(frame, about.outbound) {
                    batch.push((about, frame.to_vec()));
                }
            });
            let is_idle = batch.is_empty();
            // Each lane is in order, but the lanes are read one after another.
            batch.sort_by_key(|(about, _)| about.time);
            for (about, frame) in
                batch.drain(..).take(self.count.map_or(usize::MAX, |count| (count - tally.written) as usize))
            {
                output.write(about, &frame)?;
                tally.written += 1;
            }
            output.flush()?;
            if is_last || self.count == Some(tally.written) {
                return Ok(());
            }
            if is_idle {
                thread::sleep(PAUSE);
            }
        }
    }
}
