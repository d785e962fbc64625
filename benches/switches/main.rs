//! What switches cost the program around them, beside the kernel: `cargo bench --bench switches -- [CASE]...`.

mod cases;
mod peers;

use std::env;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use sidelane_testbed::{Network, Process, allow_files};

use cases::{Case, Subject};

const PORT: u16 = 7000;
const LIMIT: Duration = Duration::from_secs(60);

/// Compare the disturbance of promotions, spawns and forks under `latency` with the kernel
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench switches --")]
struct Arguments {
    /// The cases to run; all if none is named
    cases: Vec<Case>,
    /// How many turns each side gets
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Cargo passes this, except under `cargo test`
    #[arg(long, hide = true)]
    bench: bool,
    /// Be the program that is measured, with this peer
    #[arg(long, hide = true, requires = "interface")]
    peer: Option<SocketAddr>,
    #[arg(long, hide = true)]
    interface: Option<String>,
    #[arg(long, hide = true)]
    accelerated: bool,
}

fn main() -> std::io::Result<()> {
    let Arguments { cases, rounds, peer, interface, accelerated, .. } = Arguments::parse();
    allow_files(cases::CROWD + 1000);
    if let Some((peer, interface)) = peer.zip(interface) {
        let subject = Subject { peer, interface, is_accelerated: accelerated };
        return cases.iter().try_for_each(|case| subject.run(*case));
    }
    let sidelane = sidelane_benches::prepare();
    sidelane_benches::print_heading();
    for &case in Case::value_variants().iter().filter(|case| cases.is_empty() || cases.contains(case)) {
        sidelane_benches::compare(rounds, || [None, Some(sidelane.as_path())].map(|sidelane| turn(case, sidelane)));
    }
    Ok(())
}

/// Runs a case on a fresh network, against a peer on the kernel. Returns its figures, by name.
fn turn(case: Case, sidelane: Option<&Path>) -> Vec<(String, f64)> {
    let Network { client, server } = &Network::new();
    let mut command = client.command("env");
    if let Some(sidelane) = sidelane {
        command.arg(sidelane).args(["run", "--profile", "latency", "--mode", "tc"]);
        command.args(["--interface", client.interface(), "--"]);
    }
    command.arg(env::current_exe().expect("the path of this benchmark"));
    command.arg(case.to_possible_value().expect("no case is skipped").get_name());
    command.args(["--peer", &server.address(PORT).to_string(), "--interface", client.interface()]);
    command.args(sidelane.map(|_| "--accelerated"));
    let output = peers::serve(server, PORT, || Process::spawn(&mut command, LIMIT).wait().success().stdout);
    let figure = |line: &str| line.split_once('\t').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
    output.lines().map(|line| figure(line).expect("a name and a number")).collect()
}

fn median(values: Vec<f64>) -> f64 {
    sidelane_benches::median(values).expect("something was measured")
}
