//! A network, and the programs on its two hosts.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use sidelane_flow::Mode;
use sidelane_testbed::{Bypass, Host, Network, PATIENCE, Process, eventually};
use tempfile::TempDir;

use crate::programs::stages::{self, Outcome};

pub const PORT: u16 = 7000;
/// The first word of a command line that runs one of [`crate::programs`].
pub const OURS: &str = "workloads";

/// What all turns share.
pub struct Setup {
    pub sidelane: PathBuf,
    pub turn: Duration,
}

/// The profile at each end, or none for the kernel.
#[derive(Clone, Copy)]
pub struct Profiles {
    pub client: Option<&'static str>,
    pub server: Option<&'static str>,
}

pub const KERNEL: Profiles = Profiles { client: None, server: None };
pub const AUTO: Profiles = Profiles { client: Some("auto"), server: Some("auto") };
pub const AUTO_SERVER: Profiles = Profiles { client: None, ..AUTO };
pub const LATENCY: Profiles = Profiles { client: Some("latency"), server: Some("latency") };
pub const AUTO_CLIENT: Profiles = Profiles { server: None, ..AUTO };
pub const LATENCY_SERVER: Profiles = Profiles { client: None, ..LATENCY };
pub const LATENCY_CLIENT: Profiles = Profiles { server: None, ..LATENCY };

/// What makes the rest of a command line run without privilege, as a database insists.
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
/// How long a server may live.
const LIFE: Duration = Duration::from_secs(3600);

pub struct Rig {
    /// They end before the network does.
    servers: Vec<Process>,
    pub network: Network,
    /// Whether each host's programs keep to a core of its own.
    pub pinned: bool,
    pub folder: TempDir,
    setup: &'static Setup,
    profiles: Profiles,
}

impl Rig {
    pub fn new(setup: &'static Setup, profiles: Profiles) -> Self {
        Self::on(Network::new(), setup, profiles)
    }

    pub fn on(network: Network, setup: &'static Setup, profiles: Profiles) -> Self {
        let folder = TempDir::with_prefix("sidelane-").expect("making a folder");
        // Some servers are not root, and the checkout may be closed to them.
        fs::set_permissions(&folder, Permissions::from_mode(0o1777)).expect("opening the folder");
        for name in ["sidelane", "libsidelane_preload.so"] {
            fs::copy(setup.sidelane.with_file_name(name), folder.path().join(name)).expect(name);
        }
        Self { servers: Vec::new(), network, pinned: true, folder, setup, profiles }
    }

    pub fn turn(&self) -> Duration {
        self.setup.turn
    }

    /// The turn, for a client that counts in seconds.
    pub fn seconds(&self) -> u128 {
        self.turn().as_millis().div_ceil(1000)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::write(&path, content).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o644))).expect(name);
    }

    /// `line` is split at white space.
    fn command(&self, host: &Host, line: &str) -> Command {
        let mut command = if self.pinned { host.pinned_command("env") } else { host.command("env") };
        let ours = env::current_exe().expect("the path of this benchmark");
        command.args(line.split_whitespace().map(|word| if word == OURS { ours.as_os_str() } else { word.as_ref() }));
        command.current_dir(&self.folder);
        command
    }

    fn spawn(&self, command: &mut Command) -> Process {
        Process::spawn(command, Duration::from_secs(60) + 4 * self.turn())
    }

    /// Starts a server, and waits until it has opened [`PORT`].
    pub fn serve(&mut self, line: &str) {
        self.serve_beside(line, PORT);
    }

    /// The same, for a server that has another `port`.
    pub fn serve_beside(&mut self, line: &str, port: u16) {
        self.start(&launch(self.profiles.server, line), port);
    }

    /// The same, without privilege.
    pub fn serve_as_nobody(&mut self, line: &str) {
        if self.profiles.server.is_some() {
            let mut agent = self.command(&self.network.server, "./sidelane agent --allow-user nobody");
            self.servers.push(Process::spawn(&mut agent, LIFE));
            assert!(eventually(PATIENCE, || self.network.server.has_agent()), "the agent did not come up");
        }
        self.start(&format!("{AS_NOBODY} {}", launch(self.profiles.server, line)), PORT);
    }

    /// Starts a plain server without privilege, for another to use.
    pub fn serve_behind(&mut self, line: &str, port: u16) {
        self.start(&format!("{AS_NOBODY} {line}"), port);
    }

    fn start(&mut self, line: &str, port: u16) {
        let mut server = Process::spawn(&mut self.command(&self.network.server, line), LIFE);
        let is_up = || self.network.server.has_port(port);
        let _ = eventually(Duration::from_secs(20), || is_up() || !server.is_running());
        assert!(is_up(), "`{line}` did not come up");
        self.servers.push(server);
    }

    /// Runs a step of a server's set-up, without privilege.
    pub fn prepare(&self, line: &str) {
        self.spawn(&mut self.command(&self.network.server, &format!("{AS_NOBODY} {line}"))).wait().success();
    }

    /// Runs a client to its end. Returns its output and the share bypassed.
    pub fn ask(&self, line: &str) -> (String, f64) {
        let mut command = self.command(&self.network.client, &launch(self.profiles.client, line));
        self.share_during(|| self.spawn(&mut command).wait().success().stdout)
    }

    /// Runs the `load` program with `options`. Returns its outcome, and the shares bypassed of its busy and its idle
    /// connections.
    pub fn load(&self, options: &str) -> (Outcome, f64, f64) {
        self.stage("load", options, 1)
    }

    /// The same for any program that goes by [`stages`], in so many `processes`.
    pub fn stage(&self, program: &str, options: &str, processes: usize) -> (Outcome, f64, f64) {
        let line = format!("{OURS} {program} {} --millis {} {options}", self.server_address(), self.turn().as_millis());
        let mut command = self.command(&self.network.client, &launch(self.profiles.client, &line));
        let mut clients: Vec<_> = (0..processes).map(|_| self.spawn(command.stdin(Stdio::piped()))).collect();
        let mut cues: Vec<_> = clients.iter_mut().map(Process::take_stdin).collect();
        clients.iter_mut().for_each(|client| client.await_output(stages::READY));
        let mut step = |quiet: Duration, until: &str| {
            cues.iter_mut().for_each(|cue| cue.write_all(b"\n").expect("cueing a client"));
            // Looking for their output would take a core from them.
            thread::sleep(quiet);
            clients.iter_mut().for_each(|client| client.await_output(until));
        };
        let ((), busy) = self.share_during(|| step(self.turn(), stages::MEASURED));
        let ((), idle) = self.share_during(|| step(Duration::ZERO, stages::SWEPT));
        let outcome = |client: &Process| -> Outcome {
            let output = client.stdout();
            let json = output.lines().find_map(|line| line.strip_prefix(stages::MEASURED));
            json.and_then(|json| serde_json::from_str(json).ok()).expect("a client prints its outcome")
        };
        (Outcome::pooled(&Vec::from_iter(clients.iter().map(outcome))), busy, idle)
    }

    /// Has sidelane attach to a host's end of the link, for as long as the result lives.
    pub fn attach(&self, host: &Host, mode: Mode) -> Process {
        let mut command = self.command(host, &launch(Some("auto"), "sleep infinity"));
        let holder = self.spawn(command.env("SIDELANE_INTERFACE", host.interface()).env("SIDELANE_MODE", mode.name()));
        let is_attached = || host.is_attached() && host.has_xdp() == (mode != Mode::Tc);
        assert!(eventually(Duration::from_secs(10), is_attached), "sidelane did not attach");
        holder
    }

    pub fn server_address(&self) -> std::net::SocketAddr {
        self.network.server.address(PORT)
    }

    /// Runs `work`, and gives its result and the share bypassed meanwhile. On one host there are no frames to tell that by.
    pub fn share_during<T>(&self, work: impl FnOnce() -> T) -> (T, f64) {
        let Network { client, server } = &self.network;
        let (to_client, to_server) = (Bypass::start(client, server), Bypass::start(server, client));
        let outcome = work();
        let share = match (self.profiles.client, self.profiles.server) {
            _ if server.is_local() => f64::NAN,
            (Some(_), None) => to_client.share(),
            (None, Some(_)) => to_server.share(),
            _ => to_client.share().min(to_server.share()),
        };
        (outcome, share)
    }
}

fn launch(profile: Option<&str>, line: &str) -> String {
    profile.map_or_else(|| line.into(), |profile| format!("./sidelane run --profile {profile} -- {line}"))
}
