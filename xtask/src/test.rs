//! `cargo xtask test`.

use anyhow::{Context, Result};

use crate::packages::{self, BUILD, DEMO, LANGUAGES, QEMU, TEST};
use crate::qemu;
use crate::workspace::Workspace;

/// Run every test: the workspace's, the doc tests and the QEMU run
#[derive(clap::Args)]
pub struct Test {
    /// Arguments for `cargo test`, to run only some: `cargo xtask test --test servers nginx`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    selection: Vec<String>,
}

impl Test {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        let everything = self.selection.is_empty();
        packages::ensure(workspace, &[BUILD, DEMO, LANGUAGES, TEST, if everything { QEMU } else { &[] }])?;
        workspace.build_product()?;

        // Cargo builds as the user, and starts each test executable through the runner. JSON's lists are TOML's too.
        let runner = format!("target.'cfg(unix)'.runner={}", serde_json::to_string(&workspace.root_prefix()?)?);
        let names_package = self.selection.iter().any(|word| word.starts_with("-p") || word.starts_with("--package"));
        let cargo = workspace.cargo().args(["test", "--no-fail-fast", "--config", &runner]).quiet();
        let tests = cargo.args((!names_package).then_some("--workspace")).args(&self.selection).run();
        let guest = if everything { qemu::run(workspace) } else { Ok(()) };
        match (tests.context("some tests failed"), guest) {
            (Err(tests), Err(guest)) => Err(tests.context(format!("{guest:#}"))),
            (tests, guest) => tests.and(guest),
        }
    }
}
