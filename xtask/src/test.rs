//! `cargo xtask test`.

use anyhow::{Context, Result};

use crate::packages::{self, BUILD, DEMO, LANGUAGES, TEST};
use crate::workspace::Workspace;

/// Run the workspace's tests and the doc tests
#[derive(clap::Args)]
pub struct Test {
    /// Arguments for `cargo test`, to run only some: `cargo xtask test --test servers nginx`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    selection: Vec<String>,
}

impl Test {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        packages::ensure(workspace, &[BUILD, DEMO, LANGUAGES, TEST])?;
        workspace.build_product()?;

        // Cargo builds as the user, and starts each test executable through the runner. JSON's lists are TOML's too.
        let runner = format!("target.'cfg(unix)'.runner={}", serde_json::to_string(&workspace.root_prefix()?)?);
        let names_package = self.selection.iter().any(|word| word.starts_with("-p") || word.starts_with("--package"));
        let cargo = workspace.cargo().args(["test", "--no-fail-fast", "--config", &runner]).quiet();
        let tests = cargo.args((!names_package).then_some("--workspace")).args(&self.selection).run();
        tests.context("some tests failed")
    }
}
