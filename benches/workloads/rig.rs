//! A fresh network for one turn, and the programs on its two hosts.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use sidelane_flow::Mode;
use sidelane_testbed::{Bypass, Host, Network, Process, eventually};
use tempfile::TempDir;

use crate::programs::load::{self, Outcome};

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
pub const LATENCY_CLIENT: Profiles = Profiles { server: None, ..LATENCY };

pub struct Rig<'a> {
    pub network: Network,
    /// Whether each host's programs keep to a core of its own.
    pub pinned: bool,
    pub folder: TempDir,
    setup: &'a Setup,
    profiles: Profiles,
}

impl<'a> Rig<'a> {
    pub fn new(setup: &'a Setup, profiles: Profiles) -> Self {
        Self::on(Network::new(), setup, profiles)
    }

    pub fn on(network: Network, setup: &'a Setup, profiles: Profiles) -> Self {
        let folder = TempDir::with_prefix("sidelane-").expect("making a folder");
        // nginx's workers are not root.
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).expect("opening the folder");
        Self { network, pinned: true, folder, setup, profiles }
    }

    pub fn turn(&self) -> Duration {
        self.setup.turn
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.folder.path().join(name);
        fs::write(&path, content).and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o644))).expect(name);
    }

    /// `line` is split at white space.
    fn command(&self, host: &Host, profile: Option<&str>, line: &str) -> Command {
        let mut command = if self.pinned { host.pinned_command("env") } else { host.command("env") };
        if let Some(profile) = profile {
            command.arg(&self.setup.sidelane).args(["run", "--profile", profile, "--"]);
        }
        let ours = env::current_exe().expect("the path of this benchmark");
        command.args(line.split_whitespace().map(|word| if word == OURS { ours.as_os_str() } else { word.as_ref() }));
        command.current_dir(&self.folder);
        command
    }

    fn spawn(&self, command: &mut Command) -> Process {
        Process::spawn(command, Duration::from_secs(60) + 4 * self.turn())
    }

    /// Starts a server, and waits until it has opened [`PORT`].
    pub fn serve(&self, line: &str) -> Process {
        let mut server = self.spawn(&mut self.command(&self.network.server, self.profiles.server, line));
        let is_up = || self.network.server.has_port(PORT);
        let _ = eventually(Duration::from_secs(10), || is_up() || !server.is_running());
        assert!(is_up(), "`{line}` did not come up");
        server
    }

    /// Runs a client to its end. Returns its output and the share bypassed.
    pub fn ask(&self, line: &str) -> (String, f64) {
        let mut command = self.command(&self.network.client, self.profiles.client, line);
        self.share_during(|| self.spawn(&mut command).wait().success().stdout)
    }

    /// Runs [`load`] with `options`. Returns its outcome, and the shares bypassed of its busy and its idle connections.
    pub fn load(&self, options: &str) -> (Outcome, f64, f64) {
        let line = format!("{OURS} load {} --millis {} {options}", self.server_address(), self.turn().as_millis());
        let mut client =
            self.spawn(self.command(&self.network.client, self.profiles.client, &line).stdin(Stdio::piped()));
        let mut cue = client.take_stdin();
        client.await_output(load::READY);
        let mut step = |quiet: Duration, until: &str| {
            cue.write_all(b"\n").expect("cueing the client");
            // Looking for its output would take a core from it.
            thread::sleep(quiet);
            client.await_output(until);
        };
        let ((), busy) = self.share_during(|| step(self.turn(), load::MEASURED));
        let ((), idle) = self.share_during(|| step(Duration::ZERO, load::SWEPT));
        let output = client.stdout();
        let outcome = output.lines().find_map(|line| serde_json::from_str(line.strip_prefix(load::MEASURED)?).ok());
        (outcome.expect("the client prints its outcome"), busy, idle)
    }

    /// Has sidelane attach to a host's end of the link, for as long as the result lives.
    pub fn attach(&self, host: &Host, mode: Mode) -> Process {
        let mut command = self.command(host, Some("auto"), "sleep infinity");
        let holder = self.spawn(command.env("SIDELANE_INTERFACE", host.interface()).env("SIDELANE_MODE", mode.name()));
        let is_attached = || host.is_attached() && host.has_xdp() == (mode != Mode::Tc);
        assert!(eventually(Duration::from_secs(10), is_attached), "sidelane did not attach");
        holder
    }

    pub fn server_address(&self) -> std::net::SocketAddr {
        self.network.server.address(PORT)
    }

    /// Runs `work`, and gives its result and the share bypassed meanwhile.
    pub fn share_during<T>(&self, work: impl FnOnce() -> T) -> (T, f64) {
        let Network { client, server } = &self.network;
        let (to_client, to_server) = (Bypass::start(client, server), Bypass::start(server, client));
        let outcome = work();
        let share = match (self.profiles.client, self.profiles.server) {
            (Some(_), None) => to_client.share(),
            (None, Some(_)) => to_server.share(),
            _ => to_client.share().min(to_server.share()),
        };
        (outcome, share)
    }
}
