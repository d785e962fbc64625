//! Ping-pong on the kernel and on each level of sidelane, in each mode that a veth has. `sidelane bench` is the same with options.

use std::env;
use std::error::Error;
use std::process::ExitCode;

use sidelane_flow::Mode;
use sidelane_measure::{Level, Payload, Plan, Protocol, Site};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    // Cargo gives every target the same arguments, and all but `--bench` are meant for criterion.
    if env::args().skip(1).any(|argument| argument != "--bench" && argument != "pingpong") {
        eprintln!("pingpong is left out, since the arguments select microbenchmarks");
        return Ok(ExitCode::SUCCESS);
    }
    let sidelane = sidelane_benches::prepare();
    let plan = Plan {
        levels: <Level as clap::ValueEnum>::value_variants().into(),
        protocols: vec![Protocol::Tcp, Protocol::Udp],
        sizes: vec![32, 256],
        payload: Payload::Read,
        rate: None,
        rounds: 5,
        millis: 100,
    };
    let cpus = Site::two_cpus().ok_or("both ends spin, so they need two CPUs")?;
    let mut has_failed = false;
    for mode in [Mode::Tc, Mode::Copy] {
        let report =
            sidelane_measure::on_veth(&plan, &sidelane, cpus, Some(mode)).map_err(|error| error.to_string())?;
        let folder = format!("{}/pingpong/{mode}", env!("CARGO_TARGET_TMPDIR"));
        match sidelane_measure::save(&report, folder.as_ref()) {
            Ok(()) => eprintln!("JSON, the log and the charts are in {folder}\n"),
            Err(error) => eprintln!("{error}\n"),
        }
        report.failures.iter().for_each(|failure| eprintln!("{failure}"));
        println!("{report}");
        has_failed |= !report.failures.is_empty();
    }
    Ok(if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
