//! `cargo xtask test`.

use anyhow::{Context, Result, ensure};

use crate::packages::{self, BUILD, DEMO, LANGUAGES, QEMU, TEST};
use crate::qemu::Qemu;
use crate::workspace::Workspace;

/// Run the workspace's tests, the doc tests and a slice of the QEMU matrix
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
        let mut outcomes = vec![tests.context("some tests failed")];
        if everything {
            outcomes.push(Qemu::slice().run(workspace));
        }
        let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
        ensure!(failures.is_empty(), "{}", failures.join("; "));
        Ok(())
    }
}
