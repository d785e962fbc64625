//! `cargo xtask qemu`: zero-copy mode without a NIC. A veth has only copy mode, but virtio-net has both.
//!
//! The checks are an ordinary test executable, which runs inside the guest. Nothing here needs root or KVM.

mod initramfs;
mod kernel;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::packages::{self, BUILD, DEMO, QEMU};
use crate::workspace::Workspace;
use kernel::Kernel;

pub use kernel::KEYRING;

/// The test target that runs in the guest.
pub const GUEST_TEST: &str = "zero_copy";
/// What init.sh prints if that succeeds.
const PASSED: &str = "guest exit status: 0";
const TIME_LIMIT_SECONDS: &str = "300";

pub fn run(workspace: &Workspace) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's executables, and is x86-64 only");
    packages::ensure(workspace, &[BUILD, DEMO, QEMU])?;
    let product = workspace.build_product()?;
    let test = build_guest_test(workspace)?;
    let folder = workspace.shell.create_dir(workspace.target()?.join("qemu"))?;
    let kernel = Kernel::fetch(workspace, &folder).context("cannot fetch the guest's kernel")?;
    let initramfs = initramfs::build(workspace, &folder, &kernel, &product, &test)?;
    eprintln!("     Running {GUEST_TEST} in QEMU");
    boot(&kernel.image(), &initramfs)
}

fn build_guest_test(workspace: &Workspace) -> Result<PathBuf> {
    let build = ["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics", "--test", GUEST_TEST];
    let messages = workspace.cargo().args(build).read()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let artifact = messages.find(|message| message["target"]["name"] == GUEST_TEST);
    artifact.and_then(|it| Some(it["executable"].as_str()?.into())).context("cargo built no test for the guest")
}

fn boot(kernel: &Path, initramfs: &Path) -> Result<()> {
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", "--kill-after=5", TIME_LIMIT_SECONDS, "qemu-system-x86_64"]);
    qemu.args("-nodefaults -no-reboot -display none -serial stdio -machine q35 -accel tcg -smp 2 -m 1536".split(' '));
    qemu.args(["-cpu", "max,la57=off", "-append", "console=ttyS0 quiet panic=-1 mitigations=off sidelane.guest"]);
    qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs);
    for node in 0..2 {
        qemu.args(["-object", &format!("memory-backend-ram,id=memory{node},size=768M")]);
        qemu.args(["-numa", &format!("node,nodeid={node},cpus={node},memdev=memory{node}")]);
    }
    // The second NIC is behind a host bridge of the second node.
    qemu.args(["-device", "pxb-pcie,id=bridge,bus=pcie.0,bus_nr=128,numa_node=1"]);
    qemu.args(["-device", "pcie-root-port,id=far,bus=bridge,chassis=1"]);
    // The NICs reach only each other. The driver offers zero-copy only where it uses the DMA API, as behind an IOMMU.
    for (nic, bus) in [("a", "pcie.0"), ("b", "far")] {
        qemu.args(["-netdev", &format!("hubport,id={nic},hubid=0")]);
        let device = format!("virtio-net-pci,netdev={nic},bus={bus},disable-legacy=on,iommu_platform=on,romfile=");
        qemu.args(["-device", &device]);
    }
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;

    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == PASSED;
        println!("{line}");
    }
    let status = qemu.wait()?;
    ensure!(status.code() != Some(124), "the guest was still running after {TIME_LIMIT_SECONDS} s");
    ensure!(status.success(), "QEMU ended with {status}");
    ensure!(passed, "the test in the guest failed");
    Ok(())
}
