//! Ping-pong on tokio, mio and smoltcp, against blocking sockets and against the same library on the kernel.
//!
//! Each turn is a new network and a pair of copies of this program, pinned to a core each.

mod ends;
mod game;
mod on_smoltcp;

use std::env;
use std::time::Duration;

use sidelane_benches::{median, require_privilege};
use sidelane_testbed::{Bypass, Host, Network, Process};

use self::ends::ROWS;
use self::game::{Figures, Seat};

const END: &str = "RUNTIMES_END";
const ROUNDS: usize = 5;
const LIMIT: Duration = Duration::from_secs(30);
/// The rows that the others are compared with.
const BASES: [&str; 2] = ["sockets", "tokio-kernel"];

/// The client's figures, and the lesser of the two ends' shares that bypassed their kernel.
type Turn = (Figures, f64);

fn main() {
    if let Ok(orders) = env::var(END) {
        let (row, seat) = orders.split_once(' ').expect("a row and a seat");
        let (_, play) = ROWS.iter().find(|(name, _)| *name == row).expect("a known row");
        return play(serde_json::from_str(seat).expect("a seat")).expect("playing");
    }
    let asked = Vec::from_iter(env::args().skip(1).filter(|word| word != "--bench"));
    let is_asked = |name: &&str| asked.is_empty() || BASES.contains(name) || asked.iter().any(|word| word == name);
    if !asked.iter().all(|word| ROWS.iter().any(|(name, _)| name == word)) {
        return eprintln!("runtimes is left out, since the arguments select none of its rows");
    }
    require_privilege();
    let rows = Vec::from_iter(ROWS.iter().map(|(name, _)| *name).filter(is_asked));
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| Vec::from_iter(rows.iter().map(|row| take_turn(row)))));

    println!(
        "Half round trips of 32 bytes over TCP in ns, on a veth pair: the median of {ROUNDS} alternating rounds.\n"
    );
    println!("{:20} {:>7} {:>7} {:>9} {:>13} {:>9}", "row", "p50", "p99", "/sockets", "/tokio-kernel", "bypassed");
    for (at, row) in rows.iter().enumerate() {
        let over_rounds = |figure: &dyn Fn(&[Turn]) -> f64| median(rounds.iter().map(|it| figure(it))).unwrap();
        let [to_sockets, to_kernel] = BASES.map(|base| {
            let base = rows.iter().position(|row| *row == base).expect("a base is always measured");
            over_rounds(&|round| round[at].0.p50 / round[base].0.p50)
        });
        let (p50, p99) = (over_rounds(&|round| round[at].0.p50), over_rounds(&|round| round[at].0.p99));
        let bypassed = 100.0 * over_rounds(&|round| round[at].1);
        println!("{row:20} {p50:7.0} {p99:7.0} {to_sockets:9.2} {to_kernel:13.2} {bypassed:8.1}%");
    }
}

fn take_turn(row: &str) -> Turn {
    let Network { client, server } = &Network::new();
    let start = |host: &Host, is_client| {
        let seat =
            Seat { is_client, interface: host.interface().into(), own: host.ipv4(), server: server.address(7000) };
        let orders = format!("{row} {}", serde_json::to_string(&seat).unwrap());
        Process::spawn(host.pinned_command(env::current_exe().unwrap()).env(END, orders), LIMIT)
    };
    let mut answering = start(server, false);
    answering.await_output(game::LISTENING);
    let bypasses = [Bypass::start(client, server), Bypass::start(server, client)];
    let figures = serde_json::from_str(&start(client, true).wait().success().stdout).expect("the client's figures");
    (figures, bypasses[0].share().min(bypasses[1].share()))
}
