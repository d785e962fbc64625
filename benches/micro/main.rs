//! What each part of the data path costs, and what it costs to enter and leave it.

mod rings;
mod stack;
mod switch;

use std::net::TcpListener;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use criterion::Criterion;
use sidelane_testbed::Network;

/// Holds the address of a listener on the other host, once this program runs inside a network of its own.
const PEER: &str = "MICRO_PEER";

fn main() -> io::Result<ExitCode> {
    let Ok(peer) = env::var(PEER) else { return enter_a_network() };
    let brief = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    let mut criterion = brief.sample_size(50).nresamples(10_000).configure_from_args();
    stack::tcp(&mut criterion);
    stack::udp(&mut criterion);
    stack::checksums(&mut criterion);
    rings::bench(&mut criterion);
    switch::bench(&mut criterion, peer.parse().map_err(io::Error::other)?);
    criterion.final_summary();
    Ok(ExitCode::SUCCESS)
}

/// The runtime attaches in the namespace of the whole process, which must not be the machine's.
fn enter_a_network() -> io::Result<ExitCode> {
    sidelane_benches::require_privilege();
    let Network { client, server } = &Network::new();
    let listener = server.run(|| TcpListener::bind(server.address(0)))?;
    let mut inside = client.command(env::current_exe()?);
    // Criterion would ask cargo for this, which fails without a network.
    if env::var_os("CRITERION_HOME").is_none() {
        inside.env("CRITERION_HOME", concat!(env!("CARGO_TARGET_TMPDIR"), "/../criterion"));
    }
    let status = inside.args(env::args_os().skip(1)).env(PEER, listener.local_addr()?.to_string()).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
