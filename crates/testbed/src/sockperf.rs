//! Stock sockperf playing ping-pong across a network.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::time::Duration;

use crate::{Bypass, Finished, Host, Network, Process};

const PORT: u16 = 11111;
const LIMIT: Duration = Duration::from_secs(90);

/// One run, with each end pinned to its host's CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct PingPong<'a> {
    /// TCP, or else UDP.
    pub tcp: bool,
    /// Whether both ends spin on non-blocking sockets.
    pub spin: bool,
    /// The multicast group that both ends use, if any.
    pub group: Option<Ipv4Addr>,
    /// What comes before `sockperf` on the client's command line.
    pub client_launcher: &'a [OsString],
    /// The same for the server.
    pub server_launcher: &'a [OsString],
    /// Further options for the client, which by default sends 14 bytes at a time for a second.
    pub options: &'a [&'a str],
}

/// The outcome of a run in which every message came back once and in order.
#[derive(Debug)]
pub struct Report {
    client: Finished,
    /// The share of the frames sent to the client that bypassed its kernel.
    pub client_bypass: f64,
    /// The same for the server.
    pub server_bypass: f64,
}

impl PingPong<'_> {
    /// Starts the server, runs the client to its end, and checks its account.
    pub fn run(&self, Network { client, server }: &Network) -> Report {
        let start = |host: &Host, launcher: &[OsString], role: &str, options: &[&str]| {
            let mut command = host.pinned_command("env");
            command.args(launcher).args(["sockperf", role]).args(options);
            command.args(["--ip", &self.group.unwrap_or(server.ipv4()).to_string(), "--port", &PORT.to_string()]);
            for option in self.group.iter().flat_map(|_| ["--mc-rx-if", "--mc-tx-if"]) {
                command.args([option, &host.ipv4().to_string()]);
            }
            command.args(self.tcp.then_some("--tcp")).args(self.spin.then_some("--nonblocked"));
            Process::spawn(&mut command, LIMIT)
        };
        let _server = start(server, self.server_launcher, "server", &[]);
        server.await_port(PORT);
        let (to_client, to_server) = (Bypass::start(client, server), Bypass::start(server, client));
        // It keeps room for 600,000 messages a second unless it is given a rate, and a pipe is faster than that.
        let rate = if server.is_local() { &["--mps", "6000000"][..] } else { &[] };
        let client = start(client, self.client_launcher, "ping-pong", &[self.options, rate].concat()).wait().success();
        let mut report = Report { client, client_bypass: to_client.share(), server_bypass: to_server.share() };

        // sockperf exits with 0 after most failures. Its timer may end the run with one message in flight.
        let (sent, received) = (report.figure("SentMessages"), report.figure("ReceivedMessages"));
        let faults =
            ["dropped messages", "duplicated messages", "out-of-order messages"].map(|kind| report.figure(kind));
        let complained = report.client.stdout.contains("ERROR");
        assert!(received > 0.0 && sent - received <= 1.0 && faults == [0.0; 3] && !complained, "{}", report.client);
        if server.is_local() {
            let share = (1.0 - to_server.kernel_packets() as f64 / (2.0 * received)).max(0.0);
            (report.client_bypass, report.server_bypass) = (share, share);
        } else {
            let frames = to_server.frames().min(to_client.frames());
            assert!(frames as f64 >= received, "the messages did not cross the link");
        }
        report
    }
}

impl Report {
    /// The least half round trip, in microseconds.
    pub fn minimum(&self) -> f64 {
        self.figure("<MIN> observation")
    }

    /// A percentile of the half round trip in microseconds. It must be one that sockperf prints, such as 50 or 99.9.
    pub fn percentile(&self, percent: f64) -> f64 {
        self.figure(&format!("percentile {percent:.3}"))
    }

    /// The client's errors, among which are its launcher's.
    pub fn client_stderr(&self) -> &str {
        &self.client.stderr
    }

    /// The number in the first `LABEL = NUMBER`.
    fn figure(&self, label: &str) -> f64 {
        let number = self
            .client
            .stdout
            .split_once(label)
            .and_then(|(_, rest)| rest.trim_start_matches([' ', '=']).split([';', ' ', '\n']).next()?.parse().ok());
        number.unwrap_or_else(|| panic!("sockperf printed no {label}: {}", self.client))
    }
}
