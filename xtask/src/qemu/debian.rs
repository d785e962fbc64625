//! Debian's packages, unpacked in a folder of ours. Nothing is installed, and the system's apt state is left alone.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::workspace::Workspace;

/// The keys that the archive's index must be signed with.
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
pub const STABLE: &str = "trixie";
pub const BACKPORTS: &str = "trixie-backports";
const DEFAULT_MIRROR: &str = "http://deb.debian.org/debian";

/// An apt that knows only some suites, and takes nothing for installed.
pub struct Apt<'a> {
    shell: &'a Shell,
    state: PathBuf,
}

impl<'a> Apt<'a> {
    /// Only the system's mirror, proxies and the like carry over.
    fn open(shell: &'a Shell, state: &Path, suites: &[&str]) -> Result<Self> {
        let known = cmd!(shell, "apt-get indextargets --format $(REPO_URI)").args(["Origin: Debian", "Label: Debian"]);
        let known = known.ignore_status().read()?;
        let mirror = known.lines().next().unwrap_or(DEFAULT_MIRROR);
        let source = |suite| format!("deb [arch=amd64 target=Packages signed-by={KEYRING}] {mirror} {suite} main\n");
        shell.write_file(state.join("sources.list"), suites.iter().map(source).collect::<String>())?;

        let here = state.display();
        let settings = format!(
            r#"Dir::State "{here}";
            Dir::State::status "/dev/null";
            Dir::Cache "{here}";
            Dir::Cache::archives "{here}/archives";
            Dir::Etc::SourceList "{here}/sources.list";
            Dir::Etc::SourceParts "/dev/null";
            APT::Sandbox::User "root";
            #clear APT::Update;
            #clear DPkg;
            "#
        );
        shell.write_file(state.join("apt.conf"), settings)?;
        for folder in ["lists/partial", "archives/partial"] {
            shell.create_dir(state.join(folder))?;
        }
        let apt = Self { shell, state: state.into() };
        apt.get().args(["update", "--error-on=any"]).run()?;
        Ok(apt)
    }

    pub fn get(&self) -> Cmd<'a> {
        self.shell.cmd("apt-get").arg("-qq").arg("-c").arg(self.state.join("apt.conf")).quiet()
    }

    pub fn cache(&self) -> Cmd<'a> {
        self.shell.cmd("apt-cache").arg("-c").arg(self.state.join("apt.conf"))
    }
}

/// Fills `tree` with the files of the packages that `download` fetches from `suites`, unless it exists already.
pub fn unpack(
    workspace: &Workspace,
    tree: &Path,
    suites: &[&str],
    download: impl FnOnce(&Apt) -> Result<()>,
) -> Result<()> {
    if tree.exists() {
        return Ok(());
    }
    let has_apt = ["apt-get", "dpkg-deb"].iter().all(|program| workspace.find(program).is_some());
    ensure!(has_apt, "it is a Debian package: install apt and dpkg, which other distributions offer too");
    eprintln!("    Fetching {}", tree.display());

    let (shell, state) = (&workspace.shell, tree.with_file_name("download"));
    shell.remove_path(&state)?;
    let apt = Apt::open(shell, &state, suites)?;
    let (archives, staged) = (state.join("archives"), state.join("tree"));
    let inside = shell.push_dir(&archives);
    download(&apt)?;
    drop(inside);
    for package in shell.read_dir(&archives)?.iter().filter(|file| file.extension().is_some_and(|it| it == "deb")) {
        cmd!(shell, "dpkg-deb --extract {package} {staged}").quiet().run()?;
    }
    // In one step, so that an interrupted download is never taken for a whole one.
    fs::rename(&staged, tree).context("no package was downloaded")?;
    Ok(shell.remove_path(&state)?)
}
