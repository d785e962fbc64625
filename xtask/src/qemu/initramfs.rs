//! The guest's whole file system: busybox, our executables, and this machine's copies of the tools that they run.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use super::kernel::Kernel;
use crate::workspace::Workspace;

/// `ip` is iproute2's, since busybox's knows nothing of namespaces or XDP.
const TOOLS: [&str; 4] = ["busybox", "ethtool", "ip", "sockperf"];
/// Besides the NIC's driver. The guest loads none on demand.
const MODULES: [&str; 8] = ["virtio_pci", "8021q", "bonding", "bridge", "macvlan", "tcp_diag", "udp_diag", "xsk_diag"];
/// Those that a test loads by itself.
const SPARE_MODULES: [&str; 2] = ["nfnetlink_hook", "ebtable_filter"];
const PRODUCT: [&str; 2] = ["sidelane", "libsidelane_preload.so"];

/// Makes the archive in `folder`, and returns its path.
pub fn build(
    workspace: &Workspace,
    folder: &Path,
    kernel: &Kernel,
    driver: &str,
    product: &Path,
    test: &Path,
) -> Result<PathBuf> {
    let (shell, root) = (&workspace.shell, folder.join("root"));
    let copy = |from: &Path, to: &Path| -> Result<()> {
        let to = root.join(to.strip_prefix("/")?);
        shell.create_dir(to.parent().context("a file has no folder")?)?;
        Ok(shell.copy_file(from, to)?)
    };

    let programs = test.ancestors().nth(2).context("the test is in no target folder")?;
    let mut executables = vec![("guest-test", test.to_owned())];
    executables.extend(["mirror", "subscriber"].map(|name| (name, programs.join(name))));
    executables.extend(PRODUCT.map(|name| (name, product.join(name))));
    for name in TOOLS {
        executables.push((name, workspace.find(name).with_context(|| format!("{name} is not installed"))?));
    }
    for (name, path) in executables {
        copy(&path, &Path::new("/usr/bin").join(name))?;
        // ldd fails on a static executable, which needs nothing.
        let libraries = cmd!(shell, "ldd {path}").ignore_status().ignore_stderr().read()?;
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new) {
            copy(library, library)?;
        }
    }
    let spare = SPARE_MODULES.map(|name| (format!("spare/{name}"), vec![name]));
    for (place, names) in spare.into_iter().chain([("modules".into(), [&MODULES[..], &[driver]].concat())]) {
        for (order, (name, module)) in kernel.modules(shell, &names)?.iter().enumerate() {
            shell.write_file(root.join(format!("{place}/{order:02}-{name}.ko")), module)?;
        }
    }
    shell.write_file(root.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(root.join("init"), Permissions::from_mode(0o755))?;

    let archive = folder.join("initramfs.cpio");
    let _inside = shell.push_dir(&root);
    let names = cmd!(shell, "find .").read()?;
    cmd!(shell, "cpio --quiet --create --format=newc --owner=0:0 -O {archive}").stdin(names).quiet().run()?;
    Ok(archive)
}
