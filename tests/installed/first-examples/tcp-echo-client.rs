//! Times round trips to an echo server, and refuses to run unaccelerated.
//!
//! `tcp-echo-client 192.0.2.7:7000 10000`

use std::io::{self, Read, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use sidelane::net::TcpStream;

fn measure(address: &str, rounds: NonZeroUsize) -> io::Result<()> {
    let mut stream = TcpStream::connect(address)?;
    let mode = stream.accelerate()?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(Duration::from_secs(5)))?;

    let mut times = Vec::with_capacity(rounds.get());
    for round in 0..rounds.get() {
        let (message, mut answer) = ([round as u8; 32], [0; 32]);
        let sent = Instant::now();
        stream.write_all(&message)?;
        stream.read_exact(&mut answer)?;
        times.push(sent.elapsed());
        if answer != message {
            return Err(io::Error::other(format!("the answer in round {round} is no echo")));
        }
    }
    times.sort_unstable();
    let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("{rounds} round trips in {mode:?} mode: p50 {p50:.1?}, p99 {p99:.1?}");
    Ok(())
}

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let (Some(address), Ok(rounds)) = (arguments.next(), arguments.next().as_deref().unwrap_or("10000").parse()) else {
        eprintln!("usage: tcp-echo-client HOST:PORT [ROUNDS]");
        return ExitCode::from(2);
    };
    measure(&address, rounds)
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
