//! Whole programs on the kernel and on sidelane, in turns: `cargo bench --bench workloads -- [ROW]...`.

mod bystander;
mod databases;
mod exchanges;
mod loads;
mod local;
mod programs;
mod rig;
mod row;
mod servers;
mod ticks;
mod web;

use std::time::Duration;

use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};

use rig::Setup;
use row::{Row, Schedule};

/// Compare whole programs on the kernel and on sidelane
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench workloads --", args_conflicts_with_subcommands = true)]
struct Arguments {
    /// The rows to run; all if none is named
    #[arg(value_parser = PossibleValuesParser::new(rows().map(|row| PossibleValue::new(row.name).help(row.about))))]
    rows: Vec<String>,
    #[command(flatten)]
    schedule: Schedule,
    /// About how long a turn lasts; stock clients round it up to seconds
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u64).range(10..=60_000))]
    millis: u64,
    /// Cargo passes this, except under `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(subcommand)]
    program: Option<programs::Program>,
}

fn rows() -> impl Iterator<Item = &'static Row> {
    [servers::ROWS, web::ROWS, databases::ROWS, loads::ROWS, local::ROWS, exchanges::ROWS, ticks::ROWS]
        .into_iter()
        .flatten()
}

fn main() -> std::io::Result<()> {
    let arguments = Arguments::parse();
    if let Some(program) = arguments.program {
        return program.run();
    }
    let setup = Setup { sidelane: sidelane_benches::prepare(), turn: Duration::from_millis(arguments.millis) };
    let setup = &*Box::leak(Box::new(setup));
    for row in rows().filter(|row| arguments.rows.is_empty() || arguments.rows.iter().any(|name| name == row.name)) {
        row.run(setup, &arguments.schedule);
    }
    Ok(())
}
