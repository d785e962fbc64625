//! Churn, forks, and kills of programs and agents, under both profiles, with no lost byte and no growth.
//!
//! It takes seconds in the suite. `cargo xtask soak` sets `SOAK_SECONDS`.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use sidelane::Mode;
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{EAGER, Echoes, Footprint, Frames, PATIENCE, PORT, Pair, Rig, connect, duplex};

const PROFILES: [&str; 2] = [EAGER, "--profile auto --spin 20"];
const WAITS: [&str; 2] = ["", "--epoll"];
/// Long enough for `auto` to hand idle flows back and close its lanes.
const REST: Duration = Duration::from_millis(3500);
/// What allocators may keep beyond the most that they had in the first half, in KiB.
const SLACK: usize = 128;
/// The same for a soak of under ten minutes, whose first half may end before the heaps have reached their working size.
const SHORT_SLACK: usize = 1024;
/// Nor need every bell and every lane's timer have been made by then: each comes with the first sleep that needs it, and stays.
const SHORT_SPARE_ALARMS: usize = 4;

/// A server's threads come by their lanes one by one, up to this many. Each costs at most so many descriptors.
const MOST_LANES: usize = 8;
const LANE_FDS: usize = 10;

struct Server {
    name: String,
    process: Process,
    port: u16,
    lasting: Pair,
    /// The samples of each protocol in which the kernel was bypassed.
    bypassed: [usize; 2],
}

#[derive(Debug, Default)]
struct Totals {
    connections: usize,
    kills: u32,
    messages: usize,
    streamed: usize,
}

struct Soak {
    rig: Rig,
    life: Duration,
    rng: Rng,
    totals: Totals,
}

impl Soak {
    fn start(&self, line: &str) -> Process {
        Process::spawn(&mut self.rig.command(&self.rig.server, line), self.life)
    }

    fn mirror(&self, flags: &str, port: u16, options: &str) -> Process {
        let mut process = self.start(&format!("./sidelane run {flags} -- ./mirror {port} {options}"));
        process.await_output("ready");
        process
    }

    fn connect(&mut self, port: u16) -> Pair {
        let ip = if self.rng.bool() { self.rig.server.ipv4().into() } else { self.rig.server.ipv6().into() };
        self.totals.connections += 1;
        Pair::new(&self.rig.client, SocketAddr::new(ip, port))
    }

    fn chat(&mut self, pair: &mut Pair) {
        let messages = self.rng.usize(1..200);
        pair.echo(messages);
        self.totals.messages += 2 * messages;
        let bytes = self.rng.usize(..100_000);
        self.totals.streamed += duplex(&pair.tcp.stream, 30_000, |read| read < bytes).unwrap();
    }

    fn sample(&mut self, server: &mut Server) {
        let (Pair { tcp, udp }, host) = (&mut server.lasting, &self.rig.server);
        for (client, bypassed) in [tcp as &mut dyn Echoes, udp].into_iter().zip(&mut server.bypassed) {
            client.echo(50);
            *bypassed += usize::from(client.kernel_shares(host).iter().all(|&share| share < 0.5));
        }
    }

    fn kill_one(&mut self) {
        let (flags, options) = (PROFILES[self.rng.usize(..2)], WAITS[self.rng.usize(..2)]);
        let victim = self.mirror(flags, PORT, options);
        let mut pair = self.connect(PORT);
        self.chat(&mut pair);
        let mut fatal = Some(self.rng.usize(..50_000));
        let ending = duplex(&pair.tcp.stream, 30_000, |read| {
            fatal.take_if(|fatal| read >= *fatal).inspect(|_| victim.signal(Signal::KILL));
            true
        });
        let ending = ending.unwrap_err().kind();
        assert!(
            [ErrorKind::ConnectionReset, ErrorKind::UnexpectedEof, ErrorKind::BrokenPipe].contains(&ending),
            "{ending}"
        );
        self.totals.kills += 1;
    }

    /// The peer must get all that the program wrote before its death.
    fn kill_a_writer(&mut self) {
        let flags = PROFILES[self.rng.usize(..2)];
        let victim = self.start(&format!("./sidelane run {flags} -- ./last-words std {PORT} backlog kill"));
        self.rig.server.await_port(PORT);
        let mut peer = connect(&self.rig.client, self.rig.server.address(PORT));
        (0..self.rng.usize(..500)).for_each(|_| peer.write_all(b"x").and_then(|()| peer.read_exact(&mut [0])).unwrap());
        peer.write_all(b".").unwrap();
        victim.wait();
        let mut words = Vec::new();
        peer.read_to_end(&mut words).unwrap();
        assert!(words.iter().copied().eq((0..400_000).map(|at| (at % 251) as u8)), "{} bytes came", words.len());
        self.totals.kills += 1;
    }

    fn agent(&self, mode: Mode) -> Process {
        let mut agent = self.start(&format!("./sidelane agent --interface {}", self.rig.server.interface()));
        agent.await_output(&format!("in {mode} mode"));
        agent
    }

    /// Kills it while one connection streams and the others rest, and returns its successor.
    fn kill_agent(&mut self, agent: Process, mode: Mode, servers: &mut [Server]) -> Process {
        let busy = &mut servers[self.rng.usize(..servers.len())].lasting.tcp;
        busy.await_bypass(&self.rig.server);
        let (fatal, mut agent) = (self.rng.usize(..50_000), Some(agent));
        let stream = |read| {
            agent.take_if(|_| read >= fatal);
            read < 2 * fatal || agent.is_some()
        };
        self.totals.streamed += duplex(&busy.stream, 30_000, stream).unwrap();
        for server in servers {
            server.lasting.udp.recover();
            self.chat(&mut server.lasting);
        }
        self.agent(mode)
    }

    fn act(&mut self, server: &mut Server) {
        match self.rng.u8(..10) {
            0 if self.rng.bool() => self.kill_one(),
            0 => self.kill_a_writer(),
            1..4 => self.sample(server),
            4..6 => self.chat(&mut server.lasting),
            _ => {
                let mut pair = self.connect(server.port);
                self.chat(&mut pair);
                pair.tcp.finish();
            }
        }
    }
}

#[test]
fn churn_forks_and_kills_lose_no_byte_and_leave_nothing() {
    [Mode::Tc, Mode::Copy].into_iter().for_each(soak_in);
}

fn soak_in(mode: Mode) {
    let seconds: u32 = env::var("SOAK_SECONDS").map_or(6, |seconds| seconds.parse().expect("SOAK_SECONDS"));
    let (rounds, length) = ((seconds / 60).max(2), Duration::from_secs(seconds.into()));
    let life = 2 * length + 10 * PATIENCE;
    let rig = Rig::new().in_mode(mode).with_program("mirror").with_program("last-words");
    let mut soak = Soak { rig, life, rng: Rng::new(), totals: Totals::default() };
    let mut agent = soak.agent(mode);
    let frames = Frames::watch(&soak.rig.server);
    let kinds = PROFILES.into_iter().flat_map(|flags| WAITS.map(|options| (flags, options)));
    let serve = |((flags, options), port)| {
        let process = soak.mirror(flags, port, &format!("{options} --fork-every 900"));
        Server { name: format!("{flags} {options}"), process, port, lasting: soak.connect(port), bypassed: [0; 2] }
    };
    let mut servers: Vec<Server> = kinds.zip(PORT + 1..).map(serve).collect();
    let pids: Vec<u32> = servers.iter().map(|server| server.process.id()).chain([agent.id()]).collect();
    let measure = || pids.iter().map(|&pid| Footprint::of(pid)).collect::<Vec<_>>();

    let mut history = Vec::new();
    for round in 1..=rounds {
        let end = Instant::now() + length / rounds;
        while Instant::now() < end {
            let (began, chosen) = (Instant::now(), soak.rng.usize(..servers.len()));
            soak.act(&mut servers[chosen]);
            // A long soak idles for three quarters of the time, to leave the machine usable.
            thread::sleep(began.elapsed() * if seconds >= 60 { 3 } else { 0 });
        }
        if round < rounds {
            thread::sleep(REST);
        }
        let now = measure();
        let held: Vec<_> = now.iter().map(|one| (one.anonymous, one.fds)).collect();
        eprintln!("round {round} of {rounds}: {:?}, (KiB, fds) {held:?}, {} frames out", soak.totals, frames.missing());
        history.push(now);
    }

    let early = &history[..history.len() / 2];
    let (slack, spare) = if seconds >= 600 { (SLACK, 0) } else { (SHORT_SLACK, SHORT_SPARE_ALARMS) };
    // A fork under way holds a socket pair for a moment, so the last look may be repeated.
    let has_not_grown = |(index, now): (usize, &Footprint)| {
        early.iter().any(|then| now.anonymous <= then[index].anonymous + slack)
            && early.iter().map(|then| then[index]).any(|then| {
                let new_alarms = now.alarms.saturating_sub(then.alarms).min(spare);
                now.fds <= then.fds + new_alarms + LANE_FDS * now.lanes.saturating_sub(then.lanes)
            })
    };
    let is_steady = eventually(PATIENCE, || {
        let now = measure();
        let (agent, servers) = now.split_last().unwrap();
        // The one more is that which watches the frames.
        agent.lanes == 1 + servers.iter().map(|server| server.lanes).sum::<usize>()
            && servers.iter().all(|server| server.lanes <= MOST_LANES)
            && now.iter().enumerate().all(has_not_grown)
    });
    assert!(is_steady, "grown from {early:?} to {:?}", measure());
    eprintln!("at rest: {:?}, {} frames out", measure(), frames.missing());
    // A kill may cost the one frame in the victim's hand, which the agent replaces from its reserve.
    // The frames in the last victim's rings come back some tens of milliseconds after its lane has closed.
    assert!(eventually(PATIENCE, || frames.missing() <= soak.totals.kills), "{} frames are lost", frames.missing());

    drop(frames);
    for _ in 0..rounds {
        agent = soak.kill_agent(agent, mode, &mut servers);
    }

    for mut server in servers {
        eprintln!("{}: bypassed in {:?} samples of TCP and UDP", server.name, server.bypassed);
        assert!(seconds < 60 || !server.bypassed.contains(&0), "{} was never bypassed", server.name);
        server.lasting.await_bypass(&soak.rig.server);
        server.lasting.tcp.finish();
        assert!(server.process.is_running());
        assert_eq!(server.process.stderr(), "");
    }
}
