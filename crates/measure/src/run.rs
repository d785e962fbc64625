//! The asking host: runs a plan, turn by turn.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::thread::{CapabilitySet, capabilities};
use sidelane_flow::Mode;
use sidelane_testbed::Network;

use crate::control::{Count, Lines, Opening, PATIENCE, VERSION};
use crate::orders::{Orders, Outcome, Role};
use crate::plan::{Burst, Turn};
use crate::progress::Progress;
use crate::report::Sample;
use crate::{Error, Plan, Report, Site, Step, serve, site};

const CONNECTING: Duration = Duration::from_secs(10);
/// How long a turn waits for both hosts to promote its flow. After that it is measured as it is, and its row shows it.
const PROMOTING: Duration = Duration::from_secs(3);

/// Runs `plan` against [`serve`](crate::serve) on another host.
pub fn with_peer(plan: &Plan, site: &Site, server: SocketAddr) -> Result<Report, Error> {
    run(plan, format!("to {}", server.ip()), |turn, bursts| Ok(take_turn(connect(server)?, site, turn, bursts)))
}

/// Runs `plan` on a veth pair, in namespaces that last for one turn each, with the ends on `cpus`.
///
/// `command` and `mode` are as for a [`Site`].
pub fn on_veth(plan: &Plan, command: &Path, cpus: [usize; 2], mode: Option<Mode>) -> Result<Report, Error> {
    const PORT: u16 = 7000;
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    if !capabilities(None).is_ok_and(|held| held.effective.contains(needed)) {
        return Err(Error::Said("making a veth pair needs root; use sudo, or --privileged for a container".into()));
    }
    if cpus[0] == cpus[1] {
        return Err(Error::Said("both ends spin, so they need two different CPUs".into()));
    }
    let has_ip = ["ip", "/usr/sbin/ip", "/sbin/ip"].iter().any(|ip| Command::new(ip).arg("-V").output().is_ok());
    has_ip.then_some(()).ok_or_else(|| Error::Said("making a veth pair needs `ip`; install iproute2".into()))?;

    let [client_site, server_site] = cpus.map(|cpu| Site { command: command.into(), cpu, mode });
    let place = mode.map_or("on a veth pair".into(), |mode| format!("on a veth pair in {mode} mode"));
    run(plan, place, |turn, bursts| {
        let Network { client, server } = &Network::new();
        let listener = server.run(|| TcpListener::bind(server.address(PORT))).step("listen")?;
        let asking = client.run(|| connect(server.address(PORT)))?;
        let (answering, _) = listener.accept().step("accept a connection")?;
        Ok(thread::scope(|scope| {
            // The client hears of whatever goes wrong there.
            scope.spawn(|| server.run(|| serve::one_turn(answering, &server_site, drop)));
            client.run(|| take_turn(asking, &client_site, turn, bursts))
        }))
    })
}

/// The samples of one turn, or why its level does not work here.
type Taken = Result<Vec<Sample>, Error>;

/// `take` fails only if no other turn could succeed either.
fn run(plan: &Plan, place: String, take: impl Fn(Turn, &[Burst]) -> Result<Taken, Error>) -> Result<Report, Error> {
    let turns = plan.turns();
    let (mut samples, mut failures) = (Vec::new(), Vec::<(Turn, String)>::new());
    let mut progress = Progress::new(turns.len());
    for turn in turns {
        progress.begin(&format!("{} {}", turn.protocol, turn.level));
        if failures.iter().any(|(failed, _)| (failed.level, failed.protocol) == (turn.level, turn.protocol)) {
            continue;
        }
        match take(turn, &plan.bursts(turn.protocol))? {
            Ok(taken) => samples.extend(taken),
            Err(error) => failures.push((turn, error.to_string())),
        }
    }
    let failures = failures.iter().map(|(turn, error)| format!("{} {}: {error}", turn.protocol, turn.level));
    Ok(Report::new(plan, place, samples, failures.collect()))
}

fn connect(server: SocketAddr) -> Result<TcpStream, Error> {
    let advice =
        |error| Error::Said(format!("cannot reach {server}: {error}; is `sidelane bench serve` running there?"));
    TcpStream::connect_timeout(&server, CONNECTING).map_err(advice)
}

fn take_turn(control: TcpStream, site: &Site, turn: Turn, bursts: &[Burst]) -> Taken {
    const ASK: &str = "use the server";
    let (local, peer) = (control.local_addr().step(ASK)?, control.peer_addr().step(ASK)?);
    let mut server = Lines::try_from(control).step(ASK)?;
    let burst = bursts.iter().map(|burst| burst.duration).max().unwrap_or_default();
    server.send(&Opening { version: VERSION.into(), turn, burst }).step(ASK)?;
    // The server may spend all its own patience on its end.
    let port = server.answer(2 * PATIENCE).step(ASK)?;
    let mut end = site.start(&Orders::new(Role::Ping, turn, local, 0, peer, port))?;

    let mut count = || -> Result<[u64; 2], Error> {
        let theirs = server.send(&Count).and_then(|()| server.answer(PATIENCE)).step(ASK)?;
        Ok([site::kernel_packets()?, theirs])
    };
    let mut before = count()?;
    let mut measure = |burst: &Burst| -> Result<Sample, Error> {
        let started = SystemTime::now();
        let outcome = end.lines.send(burst).and_then(|()| end.lines.answer(PATIENCE + burst.duration));
        let Outcome { tally, warm_up } = outcome.step(format!("measure {} bytes", burst.size))?;
        let after = count()?;
        let kernel_packets = (after[0] - before[0]).max(after[1].saturating_sub(before[1]));
        before = after;
        Ok(Sample { turn, burst: *burst, started, messages: tally.answered + warm_up, kernel_packets, tally })
    };
    // Promotion is done in the background, so no count of exchanges says that it is over. The kernels' counters do.
    let began = Instant::now();
    while let Some(&first) = bursts.first().filter(|_| !turn.level.is_kernel() && began.elapsed() < PROMOTING) {
        let trial = measure(&Burst { duration: Duration::ZERO, rate: None, ..first })?;
        if 2 * trial.kernel_packets < trial.messages {
            break;
        }
    }
    bursts.iter().map(measure).collect()
}
