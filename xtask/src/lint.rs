//! `cargo xtask lint`. The BPF programs are checked by their build, which makes warnings errors.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::packages::{self, BUILD, LANGUAGES, LINT};
use crate::workspace::Workspace;
use crate::{circles, qemu};

pub fn run(workspace: &Workspace) -> Result<()> {
    packages::ensure(workspace, &[BUILD, LANGUAGES, LINT])?;
    workspace.cargo().args(["fmt", "--all", "--check"]).run()?;
    // The guest's test is outside `--all-targets`, since it cannot run on the host, and so are the slow workloads.
    for targets in
        [&["--all-targets"][..], &["--test", qemu::GUEST_TEST, "--test", "installed", "--bench", "workloads"]]
    {
        workspace.cargo().args(["clippy", "--workspace"]).args(targets).args(["--", "-D", "warnings"]).run()?;
    }
    // The tests have turned every feature of the crate on.
    workspace
        .cargo()
        .args(["clippy", "--package", "sidelane", "--no-default-features", "--", "-D", "warnings"])
        .run()?;
    for manifest in crate::nightly::MANIFESTS {
        let cargo = |command| workspace.cargo().args([command, "--manifest-path", manifest]);
        cargo("fmt").arg("--check").run()?;
        cargo("clippy").args(["--all-targets", "--", "-D", "warnings"]).run()?;
    }

    let shell = &workspace.shell;
    let files = |pattern: &str| -> Result<Vec<PathBuf>> {
        let listed = cmd!(shell, "git ls-files --cached --others --exclude-standard {pattern}").read()?;
        Ok(listed.lines().map(PathBuf::from).collect())
    };
    for root in [files("crates/*/src/lib.rs")?, files("crates/*/src/main.rs")?, files("shim/src/lib.rs")?].concat() {
        circles::check(&shell.current_dir().join(root))?;
    }
    let scratch = shell.create_temp_dir()?;
    let (scratch, go) = (scratch.path(), &files("*.go")?);
    cmd!(shell, "shellcheck .ci/run").args(files("*.sh")?).run()?;
    cmd!(shell, "flake8 --max-line-length 120").args(files("*.py")?).run()?;
    cmd!(shell, "eslint --format unix").args(files("*.js")?).env("NODE_PATH", "/usr/share/nodejs").run()?;
    cmd!(shell, "javac -Xlint:all -Werror -d {scratch}").args(files("*.java")?).run()?;
    cmd!(shell, "gcc -fsyntax-only -Wall -Wextra -Werror -Iinclude")
        .args([files("tests/*.c")?, files("examples/*.c")?].concat())
        .run()?;
    cmd!(shell, "go vet {go...}").run()?;
    let changes = cmd!(shell, "gofmt -d {go...}").ignore_status().read()?;
    ensure!(changes.is_empty(), "gofmt would change:\n{changes}");
    Ok(())
}
