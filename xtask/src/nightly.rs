//! The chores that need a nightly compiler: `cargo xtask fuzz` and `cargo xtask miri`.

use anyhow::{Result, ensure};
use xshell::{Cmd, cmd};

use crate::workspace::Workspace;

/// Their packages, which are outside the workspace.
pub const MANIFESTS: [&str; 2] = ["fuzz/Cargo.toml", MIRI_MANIFEST];

const MIRI_MANIFEST: &str = "tests/miri/Cargo.toml";
const TARGETS: [&str; 2] = ["frames", "protocol"];

/// Fuzz the input of frames and the agent's protocol
#[derive(clap::Args)]
pub struct Fuzz {
    /// How long each target runs
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_080))]
    minutes: u32,
    /// The targets to run, if not all
    #[arg(value_parser = TARGETS, default_values = TARGETS, hide_default_value = true)]
    targets: Vec<String>,
}

impl Fuzz {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        install(workspace, &[])?;
        if workspace.find("cargo-fuzz").is_none() {
            workspace.cargo().args(["install", "--locked", "cargo-fuzz"]).run()?;
        }
        let limit = format!("-max_total_time={}", 60 * self.minutes);
        for target in &self.targets {
            cargo(workspace).args(["fuzz", "run", target, "--", &limit]).run()?;
        }
        Ok(())
    }
}

/// Run the shared rings and the runtime's locks and signals under Miri
#[derive(clap::Args)]
pub struct Miri {
    /// How many schedules of the threads to try
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    seeds: u32,
}

impl Miri {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        install(workspace, &["miri", "rust-src"])?;
        // Ten times Miri's usual rate of preemption, since the windows of these races are a few instructions wide.
        let flags = format!("-Zmiri-many-seeds=0..{} -Zmiri-preemption-rate=0.1", self.seeds);
        let test = || cargo(workspace).args(["miri", "test", "--lib"]);
        test().args(["--manifest-path", MIRI_MANIFEST, "races"]).env("MIRIFLAGS", &flags).run()?;
        // The aliasing model would visit each of the board's 400,000 atomics whenever the board is borrowed.
        let flags = format!("{flags} -Zmiri-disable-stacked-borrows -Zmiri-disable-validation");
        Ok(test().args(["--package", "sidelane-ring", "shared::pool"]).env("MIRIFLAGS", flags).run()?)
    }
}

fn install(workspace: &Workspace, components: &[&str]) -> Result<()> {
    ensure!(workspace.find("rustup").is_some(), "this needs a nightly compiler, and rustup is not installed");
    let shell = &workspace.shell;
    if cargo(workspace).arg("--version").quiet().ignore_stdout().ignore_stderr().run().is_err() {
        cmd!(shell, "rustup toolchain install nightly --profile minimal").run()?;
    }
    if !components.is_empty() {
        cmd!(shell, "rustup component add --toolchain nightly {components...}").run()?;
    }
    Ok(())
}

fn cargo(workspace: &Workspace) -> Cmd<'_> {
    cmd!(workspace.shell, "rustup run nightly cargo")
}
