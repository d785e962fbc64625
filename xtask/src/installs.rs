//! `cargo xtask installs`: installs sidelane in each of the documented ways, outside the checkout, and tests each.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::cmd;

use crate::dist::{self, Packages};
use crate::packages::{self, DEMO, INSTALLS};
use crate::workspace::Workspace;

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
    for (name, source) in [("path", &["--path", "crates/cli"][..]), ("git", &["--git", &url, "sidelane-cli"])] {
        let cargo = workspace.cargo().args(["install", "--locked"]).args(source);
        // The packages have the optimised build, and these would spend minutes on making it again.
        let cargo = cargo.envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_LTO", "off")]);
        cargo.arg("--root").arg(home.join(name)).arg("--target-dir").arg(&target).run()?;
    }
    build_snippet(workspace, &url, &home.join("snippet"), &target)?;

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

/// Makes a new crate of the README's Rust program, and leaves its executable in the crate's folder.
fn build_snippet(workspace: &Workspace, url: &str, folder: &Path, target: &Path) -> Result<()> {
    let shell = &workspace.shell;
    let readme = shell.read_file("README.md")?;
    let program = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
    shell.write_file(folder.join("src/main.rs"), program.context("the README has no Rust program")?.0)?;
    let package = "[package]\nname = \"snippet\"\nedition = \"2024\"";
    shell.write_file(folder.join("Cargo.toml"), format!("{package}\n\n[dependencies]\nsidelane.git = {url:?}\n"))?;
    let _inside = shell.push_dir(folder);
    workspace.cargo().args(["build", "--target-dir"]).arg(target).run()?;
    Ok(shell.copy_file(target.join("debug/snippet"), folder)?)
}
