//! `cargo xtask installs`: installs sidelane from its packages and by cargo, outside the checkout, and tests each.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Cmd, cmd};

use crate::dist::{self, Packages};
use crate::packages::{self, DEMO, INSTALLS};
use crate::workspace::Workspace;

const GUIDE: &str = "docs/guides/rust-gateway.md";
/// The examples as the first release had them. They are never edited, since programs like them must go on working.
const FIRST_EXAMPLES: &str = "tests/installed/first-examples";

pub fn run(workspace: &Workspace) -> Result<()> {
    packages::ensure(workspace, &[DEMO, INSTALLS])?;
    let Packages { deb, tarball } = dist::run(workspace)?;
    let (shell, cache) = (&workspace.shell, workspace.target()?.join("installs"));
    let scratch = shell.create_temp_dir()?;
    let home = scratch.path();
    cmd!(shell, "dpkg-deb --extract {deb} {home}/deb").run()?;
    cmd!(shell, "tar -xzf {tarball} --strip-components=1 --one-top-level=tarball -C {home}").run()?;

    let url = publish(workspace, &cache.join("sidelane.git"))?;
    let target = cache.join("target");
    // With `--git` cargo builds the same, but takes what a kept folder has of an earlier revision to be up to date.
    let cargo = workspace.cargo().args(["install", "--locked", "--path", "crates/cli"]);
    // The packages have the optimised build, and this would spend minutes on making it again.
    let cargo = cargo.envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_LTO", "off")]);
    cargo.arg("--root").arg(home.join("path")).arg("--target-dir").arg(&target).run()?;
    build_outside(workspace, &url, &home.join("outside"), &target)?;

    let runner = [workspace.root_prefix()?, vec![format!("INSTALLED={}", home.display())]].concat();
    let runner = format!("target.'cfg(unix)'.runner={}", serde_json::to_string(&runner)?);
    let tests = ["test", "--package", "sidelane-tests", "--test", "installed", "--config", &runner];
    workspace.cargo().args(["build", "--package", "sidelane-tests", "--bin", "echo-server"]).run()?;
    workspace.cargo().args(tests).quiet().run().context("an installation failed its tests")
}

/// Commits the work tree, as it is now, to a repository of our own. Returns its URL.
fn publish(workspace: &Workspace, repository: &Path) -> Result<String> {
    let shell = &workspace.shell;
    cmd!(shell, "git init --quiet --bare {repository}").quiet().run()?;
    let git = || cmd!(shell, "git --git-dir={repository} --work-tree=. -c user.name=xtask -c user.email=").quiet();
    git().args(["add", "--all"]).run()?;
    // A new commit is a new source to cargo, which would build it all again.
    if git().args(["diff", "--cached", "--quiet"]).run().is_err() {
        git().args(["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=Snapshot"]).run()?;
    }
    Ok(format!("file://{}", repository.display()))
}

/// Makes a new crate as the gateway's guide says, with the README's program and some examples beside the guide's own.
/// Their executables are left in its folder.
fn build_outside(workspace: &Workspace, url: &str, folder: &Path, target: &Path) -> Result<()> {
    let (shell, programs) = (&workspace.shell, folder.join("src/bin"));
    let block = |page: &str, language: &str| -> Result<String> {
        let text = shell.read_file(page)?;
        let block = text.split_once(&format!("```{language}\n")).and_then(|(_, rest)| rest.split_once("```"));
        Ok(block.with_context(|| format!("{page} has no block of {language}"))?.0.into())
    };
    shell.write_file(programs.join("gateway.rs"), block(GUIDE, "rust")?)?;
    shell.write_file(programs.join("snippet.rs"), block("README.md", "rust")?)?;
    for example in [shell.read_dir(FIRST_EXAMPLES)?, vec!["examples/src/bin/tokio-ping-pong.rs".into()]].concat() {
        shell.copy_file(example, &programs)?;
    }
    let dependencies = block(GUIDE, "toml")?.replace("URL", url) + "libc = \"0.2\"\n";

    let _inside = shell.push_dir(folder);
    let build = |dependencies: &str| -> Result<Cmd<'_>> {
        shell
            .write_file("Cargo.toml", format!("[package]\nname = \"outside\"\nedition = \"2024\"\n\n{dependencies}"))?;
        Ok(workspace.cargo().args(["build", "--target-dir"]).arg(target).env("CARGO_PROFILE_DEV_DEBUG", "false"))
    };
    build(&dependencies)?.run()?;
    for name in shell.read_dir(&programs)?.iter().filter_map(|source| source.file_stem()) {
        shell.copy_file(target.join("debug").join(name), folder)?;
    }
    // Without the default features, nothing may need a compiler for BPF.
    let lean = dependencies.replacen("features", "default-features = false, features", 1);
    build(&lean)?.args(["--bin", "snippet"]).env("CLANG", "false").run()?;
    Ok(shell.copy_file(target.join("debug/snippet"), "lean")?)
}
