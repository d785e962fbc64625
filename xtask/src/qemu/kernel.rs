//! The guest's kernels and their modules. Only Debian's full flavour has the drivers of physical NICs.

use std::convert::Infallible;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::debian::{self, BACKPORTS, STABLE};
use crate::workspace::Workspace;

/// A kernel, as the command line names it.
#[derive(Clone, Debug, PartialEq)]
pub enum Release {
    Backports,
    Stable,
    /// One that either suite still holds, such as `6.18.15+deb13`.
    Version(String),
}

impl FromStr for Release {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(match name {
            "backports" => Self::Backports,
            "stable" => Self::Stable,
            version => Self::Version(version.into()),
        })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Backports => "backports",
            Self::Stable => "stable",
            Self::Version(version) => version,
        })
    }
}

/// A release's unpacked packages. Delete their folder to get the suite's newest kernel.
pub struct Kernel {
    files: Vec<PathBuf>,
}

/// A module's name, and its uncompressed file.
pub type Module = (String, Vec<u8>);

impl Kernel {
    /// Downloads it into `cache`, unless it is there already.
    pub fn fetch(workspace: &Workspace, cache: &Path, release: &Release) -> Result<Self> {
        let (suites, package) = match release {
            Release::Backports => (&[BACKPORTS][..], "linux-image-amd64".into()),
            Release::Stable => (&[STABLE][..], "linux-image-amd64".into()),
            Release::Version(version) => (&[STABLE, BACKPORTS][..], format!("linux-image-{version}-amd64")),
        };
        let tree = cache.join(format!("linux-{release}"));
        debian::unpack(workspace, &tree, suites, |apt| {
            // The image and its modules come in one versioned package or in several, depending on the release.
            let closure = apt.cache().args(["depends", "--recurse", "--important", &package]).read()?;
            let packages = closure.lines().filter(|line| line.starts_with("linux-") && line.ends_with("-amd64"));
            Ok(apt.get().arg("download").args(packages).run()?)
        })?;
        let files = cmd!(workspace.shell, "find {tree} -type f").read()?;
        Ok(Self { files: files.lines().map(Into::into).collect() })
    }

    pub fn image(&self) -> Result<&Path> {
        self.file(|name| name.starts_with("vmlinuz")).context("the packages hold no kernel image")
    }

    /// The modules with these names and all that they depend on, in the order of loading.
    pub fn modules(&self, shell: &Shell, names: &[&str]) -> Result<Vec<Module>> {
        let mut modules = Vec::new();
        names.iter().try_for_each(|name| self.add_module(shell, name, &mut modules))?;
        Ok(modules)
    }

    fn add_module(&self, shell: &Shell, name: &str, modules: &mut Vec<Module>) -> Result<()> {
        let name = name.replace('-', "_");
        let file = self.file(|file| file.strip_suffix(".ko.xz").is_some_and(|stem| stem.replace('-', "_") == name));
        // One that is built in has no file.
        let Some(file) = file.filter(|_| modules.iter().all(|(known, _)| *known != name)) else { return Ok(()) };
        let module = cmd!(shell, "xz --decompress --stdout {file}").output()?.stdout;
        let list = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
        for dependency in str::from_utf8(list.unwrap_or_default())?.split_terminator(',') {
            self.add_module(shell, dependency, modules)?;
        }
        modules.push((name, module));
        Ok(())
    }

    fn file(&self, is_wanted: impl Fn(&str) -> bool) -> Option<&Path> {
        let name_fits = |file: &&Path| file.file_name().and_then(|name| name.to_str()).is_some_and(&is_wanted);
        self.files.iter().map(PathBuf::as_path).find(name_fits)
    }
}
