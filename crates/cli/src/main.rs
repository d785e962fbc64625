//! The `sidelane` command. Each subcommand is a module that parses its arguments and delegates.

mod agent;
mod bench;
mod bounce;
mod complaint;
mod doctor;
mod dump;
mod generate;
mod inquiry;
mod interrupt;
mod preload;
mod program;
mod run;
mod settings;
mod status;
mod unpack;
mod writers;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

const EXAMPLE: &str = "\
Example:
  sudo sidelane run --profile latency -- sockperf server --tcp";

/// Kernel-bypass TCP and UDP for unmodified programs
#[derive(Parser)]
#[command(name = "sidelane", version, after_help = EXAMPLE)]
enum Command {
    Run(run::Run),
    Agent(agent::Agent),
    Status(status::Status),
    Dump(dump::Dump),
    Doctor(doctor::Doctor),
    Bench(bench::Bench),
    Bounce(bounce::Bounce),
    Generate(generate::Generate),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(run) => run.main(),
        Command::Agent(agent) => agent.main(),
        Command::Status(status) => status.main(),
        Command::Dump(dump) => dump.main(),
        Command::Doctor(doctor) => doctor.main(),
        Command::Bench(bench) => bench.main(),
        Command::Bounce(bounce) => bounce.main(),
        Command::Generate(generate) => generate.main(Command::command()),
    }
}
