//! `cargo xtask soak`: the suite's short soak, made long.

use anyhow::{Context, Result};

use crate::packages::{self, BUILD, DEMO};
use crate::workspace::Workspace;

/// Run churn, forks and kills under both profiles, and check that no byte is lost and nothing grows
#[derive(clap::Args)]
pub struct Soak {
    /// How long the traffic runs
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=10_080))]
    minutes: u32,
}

impl Soak {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        packages::ensure(workspace, &[BUILD, DEMO])?;
        // Tests take turns by locking the product's folder. With a copy of its own, the soak holds none of them up.
        let (product, copy) = (workspace.build_product()?, workspace.shell.create_temp_dir()?);
        for name in ["sidelane", "libsidelane_preload.so"] {
            workspace.shell.copy_file(product.join(name), copy.path())?;
        }
        let mut runner = workspace.root_prefix()?;
        runner
            .extend([format!("PRODUCT_DIR={}", copy.path().display()), format!("SOAK_SECONDS={}", 60 * self.minutes)]);
        let runner = format!("target.'cfg(unix)'.runner={}", serde_json::to_string(&runner)?);
        let test = ["--package", "sidelane-tests", "--test", "soak", "--test", "pipes", "--", "churn", "--nocapture"];
        workspace.cargo().args(["test", "--config", &runner]).args(test).quiet().run().context("the soak failed")
    }
}
