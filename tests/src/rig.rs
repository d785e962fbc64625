//! A network with sidelane installed on both hosts.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, ops};

use sidelane::Mode;
use sidelane_testbed::{Host, Link, Middle, Network, Process};
use tempfile::TempDir;

/// The launcher's flags for the default profile.
pub const AUTO: &str = "";
/// The launcher's flags for the `latency` profile.
pub const LATENCY: &str = "--profile latency";
/// The same, with bulk in lanes too.
pub const KEEP_BULK: &str = "--profile latency --keep-bulk";
/// The port that servers use unless there are several.
pub const PORT: u16 = 7000;
/// How long any program may live.
pub const LIMIT: Duration = Duration::from_secs(90);
/// The id of a user and a group without privilege.
pub const NOBODY: u32 = 65534;
/// What makes the rest of a command line run as [`NOBODY`].
pub const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// A [`Network`], and a folder that holds sidelane and is the working directory of every program.
///
/// Only one exists at a time, even across processes: spinning programs need the cores, and the default profile
/// declines to accelerate on a crowded machine.
pub struct Rig {
    network: Network,
    folder: TempDir,
    /// How long the programs that it starts may run.
    pub limit: Duration,
    mode: Option<Mode>,
    _turn: File,
}

impl ops::Deref for Rig {
    type Target = Network;

    fn deref(&self) -> &Network {
        &self.network
    }
}

impl Rig {
    /// A rig on a veth pair with one queue.
    #[expect(clippy::new_without_default, reason = "it needs root, which a default value should not")]
    pub fn new() -> Self {
        Self::with(Link::default())
    }

    /// A rig on a veth pair of the given shape.
    pub fn with(link: Link) -> Self {
        Self::on(|| Network::with(link))
    }

    /// A rig on a network with a host in the middle, as [`Middle::between`] or [`Middle::routing`] makes it.
    pub fn around(make: fn() -> (Network, Middle)) -> (Self, Middle) {
        let (network, middle) = make();
        (Self::on(|| network), middle)
    }

    /// A rig on any network.
    pub fn on(network: impl FnOnce() -> Network) -> Self {
        let product = env::var_os("PRODUCT_DIR").map_or_else(|| built().with_file_name("release"), PathBuf::from);
        let unbuilt = |error| format!("no sidelane in {}: {error}; run `cargo xtask test`", product.display());
        let turn = File::open(&product).map_err(unbuilt).unwrap();
        turn.lock().unwrap();

        // A copy, because the checkout may be closed to the users that the tests become.
        let folder = TempDir::with_prefix("sidelane-").unwrap();
        let rig = Self { network: network(), folder, limit: LIMIT, mode: None, _turn: turn };
        fs::set_permissions(&rig.folder, Permissions::from_mode(0o755)).unwrap();
        for name in ["sidelane", "libsidelane_preload.so"] {
            rig.install(&product.join(name)).map_err(unbuilt).unwrap();
        }
        rig
    }

    fn install(&self, file: &Path) -> std::io::Result<()> {
        let copy = self.folder.path().join(file.file_name().unwrap());
        fs::copy(file, &copy)?;
        fs::set_permissions(copy, Permissions::from_mode(0o755))
    }

    /// Copies one of this package's executables into the folder, to be run as `./NAME`.
    pub fn with_program(self, name: &str) -> Self {
        self.install(&built().join(name)).unwrap_or_else(|error| panic!("{name} is not built: {error}"));
        self
    }

    /// Lets the programs that it starts run for `limit` instead of [`LIMIT`].
    pub fn with_limit(mut self, limit: Duration) -> Self {
        self.limit = limit;
        self
    }

    /// Has every agent and program that it starts ask for `mode`.
    pub fn in_mode(mut self, mode: Mode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Asserts that the server's frames arrive as [`in_mode`](Self::in_mode) asked, if it did.
    #[track_caller]
    pub fn assert_mode(&self) {
        self.mode.inspect(|mode| assert_eq!(self.server.has_xdp(), *mode != Mode::Tc, "the mode is not {mode}"));
    }

    /// The path of `name` in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in the folder that everyone may read.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
        fs::set_permissions(self.path(name), Permissions::from_mode(0o644)).unwrap();
    }

    /// The words `sidelane run FLAGS --`.
    pub fn launcher(&self, flags: &str) -> Vec<OsString> {
        let rest = ["run"].into_iter().chain(flags.split_whitespace()).chain(["--"]);
        [self.path("sidelane").into()].into_iter().chain(rest.map(Into::into)).collect()
    }

    /// The command for `line`, split at white space, on `host`. There `./sidelane` is the command under test.
    pub fn command(&self, host: &Host, line: &str) -> Command {
        let mut command = host.command("env");
        command.args(line.split_whitespace()).current_dir(&self.folder);
        command.envs(self.mode.map(|mode| ("SIDELANE_MODE", mode.name())));
        command
    }

    /// Starts [`command`](Self::command).
    pub fn start(&self, host: &Host, line: &str) -> Process {
        Process::spawn(&mut self.command(host, line), self.limit)
    }

    /// Starts `line` under `sidelane run FLAGS`.
    pub fn launch(&self, host: &Host, flags: &str, line: &str) -> Process {
        self.start(host, &format!("./sidelane run {flags} -- {line}"))
    }

    /// Launches `line` on the server, and waits until it has opened [`PORT`].
    #[track_caller]
    pub fn serve(&self, flags: &str, line: &str) -> Process {
        let process = self.launch(&self.server, flags, line);
        self.server.await_port(PORT);
        process
    }
}

/// The folder of the profile that the running test was built in.
fn built() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// Asserts that `stderr` is the one line that says why a program runs on the kernel, and holds each of `parts`.
#[track_caller]
pub fn assert_explained(stderr: &str, parts: &[&str]) {
    let is_one_line = stderr.starts_with("sidelane: running on the kernel: ") && stderr.lines().count() == 1;
    assert!(
        is_one_line && parts.iter().all(|part| stderr.contains(part)),
        "expected {parts:?} in one line: {stderr:?}"
    );
}
