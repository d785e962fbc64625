//! The guest's kernel, from Debian's backports: virtio-net in the stable release has no zero-copy mode.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::workspace::Workspace;

/// The keys that the archive's index must be signed with.
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const DEFAULT_MIRROR: &str = "http://deb.debian.org/debian";
const SUITE: &str = "trixie-backports";
/// This flavour has virtio and BTF, at a third of the usual one's size.
const METAPACKAGE: &str = "linux-image-cloud-amd64";
/// In the order of loading. Those that are built in have no file.
const MODULES: [&str; 3] = ["failover", "net_failover", "virtio_net"];

/// A folder that holds `vmlinuz` and `modules`. Delete it to get the newest kernel.
pub struct Kernel(PathBuf);

impl Kernel {
    /// Downloads it into `cache`, unless it is there already.
    pub fn fetch(workspace: &Workspace, cache: &Path) -> Result<Self> {
        let (shell, kernel) = (&workspace.shell, Self(cache.join("kernel")));
        if kernel.0.exists() {
            return Ok(kernel);
        }
        let has_apt = ["apt-get", "dpkg-deb"].iter().all(|program| workspace.find(program).is_some());
        ensure!(has_apt, "it is a Debian package: install apt and dpkg, which other distributions offer too");

        let scratch = cache.join("download");
        shell.remove_path(&scratch)?;
        let (tree, staged) = (scratch.join("tree"), Self(scratch.join("kernel")));
        for package in download(shell, &scratch)? {
            cmd!(shell, "dpkg-deb --extract {package} {tree}").quiet().run()?;
        }
        let find = |name: &str| -> Result<Option<String>> {
            Ok(cmd!(shell, "find {tree} -type f -name {name}").read()?.lines().next().map(Into::into))
        };
        shell.create_dir(staged.modules())?;
        shell.copy_file(find("vmlinuz*")?.context("the packages hold no kernel image")?, staged.image())?;
        for (order, name) in MODULES.iter().enumerate() {
            let Some(module) = find(&format!("{name}.ko.xz"))? else { continue };
            let module = cmd!(shell, "xz --decompress --stdout {module}").output()?.stdout;
            shell.write_file(staged.modules().join(format!("{order}-{name}.ko")), module)?;
        }
        // In one step, so that an interrupted download is never taken for a kernel.
        fs::rename(&staged.0, &kernel.0)?;
        shell.remove_path(&scratch)?;
        Ok(kernel)
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("vmlinuz")
    }

    /// The folder of modules, whose names sort in the order of loading.
    pub fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }
}

/// Fetches the packages with an apt state of their own. Only the system's proxies and the like carry over.
fn download(shell: &Shell, scratch: &Path) -> Result<Vec<PathBuf>> {
    let known = cmd!(shell, "apt-get indextargets --format $(REPO_URI)").args(["Origin: Debian", "Label: Debian"]);
    let known = known.ignore_status().read()?;
    let mirror = known.lines().next().unwrap_or(DEFAULT_MIRROR);

    for folder in ["lists/partial", "archives/partial"] {
        shell.create_dir(scratch.join(folder))?;
    }
    let source = format!("deb [arch=amd64 target=Packages signed-by={KEYRING}] {mirror} {SUITE} main\n");
    shell.write_file(scratch.join("sources.list"), source)?;
    let (config, here) = (scratch.join("apt.conf"), scratch.display());
    let settings = format!(
        r#"Dir::State "{here}";
        Dir::State::status "/dev/null";
        Dir::Cache "{here}";
        Dir::Etc::SourceList "{here}/sources.list";
        Dir::Etc::SourceParts "/dev/null";
        #clear APT::Update::Pre-Invoke;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        "#
    );
    shell.write_file(&config, settings)?;
    cmd!(shell, "apt-get -c {config} update --error-on=any").run()?;

    // The image and its modules come in one versioned package or in several, depending on the release.
    let closure = cmd!(shell, "apt-cache -c {config} depends --recurse --important {METAPACKAGE}").read()?;
    let packages = closure.lines().filter(|line| line.starts_with("linux-") && line.ends_with("-cloud-amd64"));
    let folder = shell.create_dir(scratch.join("packages"))?;
    let _inside = shell.push_dir(&folder);
    cmd!(shell, "apt-get -c {config} download {packages...}").run()?;
    Ok(shell.read_dir(&folder)?)
}
