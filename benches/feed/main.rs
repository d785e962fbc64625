//! A multicast feed, beside the kernel: `cargo bench --bench feed -- [CASE]...`.

mod cases;
mod roles;

use std::time::Duration;

use clap::{Parser, ValueEnum};

use cases::Case;
use roles::Role;

/// Compare a multicast feed of 8,000 datagrams a second with the kernel's
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench feed --")]
struct Arguments {
    /// The cases to run; all if none is named
    cases: Vec<Case>,
    /// How many turns each side gets
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// For how many seconds the feed falls silent
    #[arg(long, default_value_t = 5)]
    silence: u64,
    /// Cargo passes this, except under `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
    /// Be one of the programs that are measured
    #[arg(long, hide = true)]
    role: Option<Role>,
    #[arg(long, hide = true, default_value_t = 0)]
    other_cpu: usize,
}

fn main() -> std::io::Result<()> {
    let Arguments { cases, rounds, silence, role, other_cpu, .. } = Arguments::parse();
    if let Some(role) = role {
        return role.play(other_cpu);
    }
    let sidelane = sidelane_benches::prepare();
    sidelane_benches::print_heading();
    for &case in Case::value_variants().iter().filter(|case| cases.is_empty() || cases.contains(case)) {
        sidelane_benches::compare(rounds, || cases::run(&sidelane, case, Duration::from_secs(silence)));
    }
    Ok(())
}
