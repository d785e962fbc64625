//! The checkout: a shell at its root, its builds, and the way to root.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

/// The variables that a command keeps when it goes through sudo, besides `PATH`. The tests read them.
const KEPT_PREFIXES: [&str; 6] = ["RUST_", "PROPTEST_", "PRODUCT_DIR", "DIFFERENTIAL_", "STACK_", "SOAK_"];

pub struct Workspace {
    pub shell: Shell,
}

impl Workspace {
    pub fn open() -> Result<Self> {
        let shell = Shell::new()?;
        shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("xtask is not in a workspace")?);
        // Servers and network tools live in sbin, which an ordinary user's PATH lacks.
        shell.set_var("PATH", format!("{}:/usr/local/sbin:/usr/sbin:/sbin", shell.var("PATH")?));
        Ok(Self { shell })
    }

    /// Cargo, as the user would run it.
    pub fn cargo(&self) -> Cmd<'_> {
        // Build scripts watch variables that `cargo run` has set for us, and would run again at each change.
        let ours = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        variables().map(|(name, _)| name).filter(ours).fold(cmd!(self.shell, "cargo"), Cmd::env_remove)
    }

    /// Cargo's folder for what it builds, where our caches go too.
    pub fn target(&self) -> Result<PathBuf> {
        let metadata = self.cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
        let metadata: Value = serde_json::from_str(&metadata)?;
        Ok(metadata["target_directory"].as_str().context("cargo named no target directory")?.into())
    }

    /// Builds the command and the libraries for release, and returns their folder.
    pub fn build_product(&self) -> Result<PathBuf> {
        self.cargo().args(["build", "--release"]).run()?;
        Ok(self.target()?.join("release"))
    }

    /// Where `program` is on the search path.
    pub fn find(&self, program: &str) -> Option<PathBuf> {
        let folders = self.shell.var_os("PATH")?;
        env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| path.is_file())
    }

    /// The words that make the command after them run as root. They keep the user's `PATH`, since the tests must
    /// find the same node, java, go and python that we did.
    pub fn root_prefix(&self) -> Result<Vec<String>> {
        if rustix::process::geteuid().is_root() {
            return Ok(vec!["env".into()]);
        }
        ensure!(self.find("sudo").is_some(), "this step needs root, and sudo is not installed");
        let kept = variables().filter(|(name, _)| survives_sudo(name));
        let assignments = kept.chain([("PATH".into(), self.shell.var("PATH")?)]);
        let assignments = assignments.map(|(name, value)| format!("{name}={value}"));
        Ok(["sudo".into(), "env".into()].into_iter().chain(assignments).collect())
    }

    /// A command that runs its arguments as root.
    pub fn as_root(&self) -> Result<Cmd<'_>> {
        let prefix = self.root_prefix()?;
        Ok(self.shell.cmd(&prefix[0]).args(&prefix[1..]).quiet())
    }
}

fn survives_sudo(name: &str) -> bool {
    KEPT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn variables() -> impl Iterator<Item = (String, String)> {
    env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::survives_sudo;

    #[test]
    fn only_the_variables_that_steer_the_tests_go_through_sudo() {
        for name in ["PRODUCT_DIR", "DIFFERENTIAL_SEEDS", "STACK_SEEDS", "SOAK_SECONDS", "RUST_BACKTRACE"] {
            assert!(survives_sudo(name), "{name}");
        }
        for name in ["LD_PRELOAD", "HOME", "SIDELANE_PROFILE"] {
            assert!(!survives_sudo(name), "{name}");
        }
    }
}
