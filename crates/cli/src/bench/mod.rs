//! `sidelane bench`: ping-pong on the kernel and on each level of sidelane, between two hosts or on a veth pair.

mod address;

use std::error::Error;
use std::io::{self, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use sidelane_measure::{Plan, Report, Site};

use crate::complaint::say;

const EXAMPLES: &str = "\
Examples:
  sudo sidelane bench                                   on a veth pair, in namespaces of its own
  sudo sidelane bench --protocols udp --sizes 32,256 --rate 100000 --out results
  sudo sidelane bench serve 192.0.2.7                   on one host,
  sudo sidelane bench ping 192.0.2.7 --out results      and this on the other

The exit status is 0 if every level was measured, 1 if not, and 2 for a bad option.";

const SERVE_EXAMPLE: &str = "\
Example:
  sudo sidelane bench serve 192.0.2.7 --cpu 3

It takes orders on TCP port 7470 and answers messages on TCP and UDP port 7471, or on PORT and the port after it.
Whoever reaches it can make it attach to the interface and spin on one core, so stop it when you are done.";

const PING_EXAMPLE: &str = "\
Example:
  sudo sidelane bench ping 192.0.2.7 --cpu 3 --sizes 32,256 --out results";

/// Compare the latency of the kernel and of each level of sidelane
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
pub struct Bench {
    #[command(subcommand)]
    role: Option<Role>,

    #[command(flatten)]
    options: Options,

    /// The CPUs of the two ends of the veth pair; by default, the last two
    #[arg(long, value_name = "CPU,CPU", value_parser = two_cpus)]
    cpus: Option<[usize; 2]>,
}

#[derive(clap::Subcommand)]
enum Role {
    /// Answer `sidelane bench ping` from another host
    #[command(after_help = SERVE_EXAMPLE)]
    Serve {
        /// This host's address on the link to measure
        #[arg(value_name = "ADDRESS[:PORT]")]
        address: String,
        #[command(flatten)]
        placement: Placement,
    },
    /// Measure against `sidelane bench serve` on another host
    #[command(after_help = PING_EXAMPLE)]
    Ping {
        /// The other host
        #[arg(value_name = "HOST[:PORT]")]
        server: String,
        #[command(flatten)]
        placement: Placement,
        #[command(flatten)]
        options: Options,
    },
    #[command(hide = true)]
    End,
}

#[derive(clap::Args)]
struct Placement {
    /// The CPU for this end; by default, the last. `sidelane doctor` names a good one
    #[arg(long, value_parser = cpu)]
    cpu: Option<usize>,
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    plan: Plan,

    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,

    /// Write JSON, an HdrHistogram log and SVG charts into this folder
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

type Outcome<T> = Result<T, Box<dyn Error>>;

impl Bench {
    pub fn main(self) -> ExitCode {
        self.run().inspect_err(|error| say(error)).unwrap_or(ExitCode::FAILURE)
    }

    fn run(self) -> Outcome<ExitCode> {
        match self.role {
            None => {
                let cpus = self.cpus.or_else(Site::two_cpus).ok_or("both ends spin, so they need two CPUs")?;
                self.options.measure(|plan| Ok(sidelane_measure::on_veth(plan, &env::current_exe()?, cpus, None)?))
            }
            Some(Role::Ping { server, placement, options }) => {
                let (server, site) = (address::resolve(&server)?, placement.site()?);
                options.measure(|plan| Ok(sidelane_measure::with_peer(plan, &site, server)?))
            }
            Some(Role::Serve { address, placement }) => {
                let (address, site) = (address::resolve(&address)?, placement.site()?);
                let listener =
                    TcpListener::bind(address).map_err(|error| format!("cannot listen on {address}: {error}"))?;
                say(format_args!("serving on {}, with CPU {}", listener.local_addr()?, site.cpu));
                match sidelane_measure::serve(&listener, &site, say)? {}
            }
            Some(Role::End) => Ok(sidelane_measure::end::main()),
        }
    }
}

impl Placement {
    fn site(&self) -> Outcome<Site> {
        let cpu = self.cpu.or_else(|| Site::cpus().pop()).ok_or("cannot tell which CPUs may be used")?;
        Ok(Site { command: env::current_exe()?, cpu, mode: None })
    }
}

impl Options {
    fn measure(&self, run: impl FnOnce(&Plan) -> Outcome<Report>) -> Outcome<ExitCode> {
        // Better to fail now than after the wait.
        if let Some(folder) = &self.out {
            fs::create_dir_all(folder).map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
        }
        let report = run(&self.plan)?;
        let saved = self.out.as_ref().map_or(Ok(()), |folder| sidelane_measure::save(&report, folder));
        report.failures.iter().for_each(say);
        if self.json || !report.rows.is_empty() {
            let text = if self.json { report.json() } else { report.to_string() };
            match io::stdout().write_all(text.as_bytes()) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(format!("cannot print: {error}"))?,
                _ => {}
            }
        }
        saved?;
        Ok(if report.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

/// Any CPU that exists will do: an isolated one is outside the affinity that a process starts with.
fn cpu(text: &str) -> Result<usize, &'static str> {
    let exists = |cpu: &usize| fs::exists(format!("/sys/devices/system/cpu/cpu{cpu}")).unwrap_or(false);
    text.trim().parse().ok().filter(exists).ok_or("this host has no such CPU")
}

fn two_cpus(text: &str) -> Result<[usize; 2], &'static str> {
    let (first, second) = text.split_once(',').ok_or("give two, such as `2,3`")?;
    Ok([cpu(first)?, cpu(second)?])
}
