//! Ping-pong on tokio, mio and smoltcp, against blocking sockets and against the same library on the kernel.
//!
//! A copy of this program on each host has a connection for each row. A machine's speed drifts within a second, so the
//! rows take turns of a few milliseconds, and a ratio is between turns of one round.

mod game;
mod on_smoltcp;
mod on_sockets;

use std::time::Duration;
use std::{env, io, thread};

use sidelane_benches::{median, require_privilege};
use sidelane_testbed::{Counters, Host, Network, Process};

use self::game::{EXCHANGES, Figures, Player, Seat};

const SEAT: &str = "RUNTIMES_SEAT";
const LISTENING: &str = "listening";
const ROUNDS: usize = 51;
const LIMIT: Duration = Duration::from_secs(120);
/// A runtime with threads of its own spins for this long after its turn, so the next turn waits for that.
const SPIN: Duration = Duration::from_millis(1);

type Row = (&'static str, fn(&Seat) -> io::Result<Player>);

/// The others are compared with the first two.
const ROWS: [Row; 9] = [
    ("sockets", on_sockets::blocking),
    ("tokio-kernel", on_sockets::tokio_on_kernel::<{ on_sockets::MAIN }>),
    ("tokio", on_sockets::tokio_on_sidelane::<{ on_sockets::MAIN }>),
    ("tokio-task", on_sockets::tokio_on_sidelane::<{ on_sockets::TASK }>),
    ("tokio-workers-kernel", on_sockets::tokio_on_kernel::<{ on_sockets::WORKERS }>),
    ("tokio-workers", on_sockets::tokio_on_sidelane::<{ on_sockets::WORKERS }>),
    ("mio-kernel", on_sockets::mio_on_kernel),
    ("mio", on_sockets::mio_on_sidelane),
    ("smoltcp", on_smoltcp::player),
];

/// The figures of each row in each round.
type Rounds = Vec<Vec<Figures>>;

fn main() -> io::Result<()> {
    if let Ok(role) = env::var(SEAT) {
        println!("{}", serde_json::to_string(&play(role == "client")?)?);
    } else if env::args().skip(1).any(|argument| argument != "--bench" && argument != "runtimes") {
        eprintln!("runtimes is left out, since the arguments select microbenchmarks");
    } else {
        require_privilege();
        report(&measure()?);
    }
    Ok(())
}

fn play(is_client: bool) -> io::Result<Rounds> {
    sidelane::Config::new().spin(SPIN).start()?;
    let seat = Seat::take(is_client)?;
    println!("{LISTENING}");
    let mut players = ROWS.iter().map(|(_, row)| row(&seat)).collect::<io::Result<Vec<_>>>()?;
    let kernel_packets = || Counters::read("lo").map(|counters| counters.kernel_packets());
    let take_turn = |player: &mut Player| {
        thread::sleep(2 * SPIN);
        let before = kernel_packets()?;
        let times = player()?;
        Ok(Figures::of(times, kernel_packets()? - before))
    };
    (0..ROUNDS).map(|_| players.iter_mut().map(take_turn).collect()).collect()
}

/// The client's rounds and the server's.
fn measure() -> io::Result<[Rounds; 2]> {
    let Network { client, server } = &Network::new();
    on_smoltcp::wire(client, server);
    let program = env::current_exe()?;
    let start = |host: &Host, role| Process::spawn(host.pinned_command(&program).env(SEAT, role), LIMIT);
    let mut answering = start(server, "server");
    answering.await_output(LISTENING);
    let read = |end: Process| serde_json::from_str(end.wait().success().stdout.trim_start_matches(LISTENING));
    Ok([read(start(client, "client"))?, read(answering)?])
}

fn report([client, server]: &[Rounds; 2]) {
    println!("Half round trips of 32 bytes over TCP in ns, on a veth pair: the median of {ROUNDS} rounds.\n");
    println!("{:20} {:>7} {:>7} {:>9} {:>13} {:>9}", "row", "p50", "p99", "/sockets", "/tokio-kernel", "bypassed");
    let over_rounds = |figure: &dyn Fn(&Vec<Figures>) -> f64| median(client.iter().map(figure)).unwrap_or_default();
    for (at, (row, _)) in ROWS.iter().enumerate() {
        let (p50, p99) = (over_rounds(&|round| round[at].p50), over_rounds(&|round| round[at].p99));
        let [to_sockets, to_kernel] = [0, 1].map(|base| over_rounds(&|round| round[at].p50 / round[base].p50));
        let [near, far] = [client, server].map(|end| end.iter().map(|round| round[at].kernel_packets).sum::<u64>());
        let bypassed = 100.0 * (1.0 - near.max(far) as f64 / (ROUNDS * EXCHANGES) as f64).max(0.0);
        println!("{row:20} {p50:7.0} {p99:7.0} {to_sockets:9.2} {to_kernel:13.2} {bypassed:8.1}%");
    }
}
