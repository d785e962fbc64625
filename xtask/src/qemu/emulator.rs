//! QEMU, and the machine that it emulates. It is Debian's stable one on every host, since older ones have no igb.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::debian::{self, STABLE};
use super::matrix::Nic;
use crate::workspace::Workspace;

/// virtio-net offers zero-copy only where it uses the DMA API, as behind an IOMMU.
const VIRTIO: &str = "virtio-net-pci,disable-legacy=on,iommu_platform=on";
/// The guest finds the client's NICs and the server's by this byte of their addresses.
const SIDES: [u8; 2] = [1, 2];
/// How long a test may take. A guest gets as long again to boot.
const TEST_SECONDS: usize = 150;

/// The module that drives it.
pub fn driver(nic: Nic) -> &'static str {
    match nic {
        Nic::Igb => "igb",
        Nic::Virtio | Nic::VirtioQueues | Nic::VirtioJumbo => "virtio_net",
        Nic::Vmxnet3 => "vmxnet3",
        Nic::E1000e => "e1000e",
    }
}

/// The folder that holds QEMU and all of its libraries.
pub struct Emulator(PathBuf);

/// One run of a guest.
pub struct Boot<'a> {
    pub image: &'a Path,
    pub initramfs: &'a Path,
    pub nic: Nic,
    pub tests: &'a [&'a str],
}

impl Emulator {
    /// Downloads it into `cache`, unless it is there already.
    pub fn fetch(workspace: &Workspace, cache: &Path) -> Result<Self> {
        let tree = cache.join("emulator");
        let install = ["install", "--download-only", "--no-install-recommends", "qemu-system-x86"];
        debian::unpack(workspace, &tree, &[STABLE], |apt| Ok(apt.get().args(install).run()?))?;
        Ok(Self(tree))
    }

    /// The command whose output is the guest's console.
    pub fn command(&self, workspace: &Workspace, boot: &Boot) -> Result<Command> {
        let shell = &workspace.shell;
        let start = match boot.nic {
            Nic::VirtioQueues => workspace.as_root()?.args(["unshare", "--net", "sh", "xtask/src/qemu/taps.sh"]),
            _ => shell.cmd("env"),
        };
        let mut qemu = Command::from(start);
        qemu.args(["timeout", "--foreground", "--kill-after=5", &(TEST_SECONDS * (1 + boot.tests.len())).to_string()]);
        // This machine's C library may be too old for it.
        let libraries = self.0.join("usr/lib/x86_64-linux-gnu");
        qemu.arg(libraries.join("ld-linux-x86-64.so.2")).arg("--library-path").arg(&libraries);
        qemu.arg(self.0.join("usr/bin/qemu-system-x86_64"));
        for firmware in ["usr/share/qemu", "usr/share/seabios"] {
            qemu.arg("-L").arg(self.0.join(firmware));
        }
        qemu.args("-nodefaults -no-reboot -display none -serial stdio -accel tcg -cpu max,la57=off".split(' '));
        qemu.arg("-kernel").arg(boot.image).arg("-initrd").arg(boot.initramfs).arg("-append").arg(parameters(boot));
        qemu.args(board().iter().chain(&nics(boot.nic)).flat_map(|line| line.split(' ')));
        Ok(qemu)
    }
}

/// The kernel gives init the parameters that it does not know as variables, and those after `--` as arguments.
fn parameters(Boot { nic, tests, .. }: &Boot) -> String {
    // The check of the timer fails on a host that is short of CPU time.
    let kernel = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check";
    format!(
        "{kernel} GUEST_SECONDS={TEST_SECONDS} GUEST_NIC={nic} GUEST_DRIVER={} -- {}",
        driver(*nic),
        tests.join(" ")
    )
}

/// Two NUMA nodes with a CPU each. The second has a host bridge of its own.
fn board() -> Vec<String> {
    let mut lines = vec!["-machine q35 -smp 2,sockets=2 -m 2048".to_owned()];
    for node in 0..2 {
        lines.push(format!("-object memory-backend-ram,id=memory{node},size=1024M"));
        lines.push(format!("-numa node,nodeid={node},cpus={node},memdev=memory{node}"));
    }
    lines.push("-device pxb-pcie,id=far,bus=pcie.0,bus_nr=128,numa_node=1".into());
    lines
}

/// Each cable joins a NIC of the client, on the first node, to one of the server, on the second, and to nothing else.
fn nics(nic: Nic) -> Vec<String> {
    let (model, cables) = match nic {
        Nic::Igb => ("igb".into(), 2),
        Nic::Virtio | Nic::VirtioJumbo => (VIRTIO.into(), 1),
        Nic::VirtioQueues => (format!("{VIRTIO},mq=on,vectors=10"), 1),
        Nic::Vmxnet3 => ("vmxnet3".into(), 1),
        Nic::E1000e => ("e1000e".into(), 1),
    };
    let mut lines = Vec::new();
    for cable in 0..cables {
        for (side, bus) in SIDES.into_iter().zip(["pcie.0", "far"]) {
            let id = format!("{side}{cable}");
            lines.push(match nic {
                // The driver starts with a queue for each CPU, and takes the other two when XDP is attached.
                Nic::VirtioQueues => {
                    format!("-netdev tap,id=net{id},ifname=tap{side},queues=4,script=no,downscript=no")
                }
                _ => format!("-netdev hubport,id=net{id},hubid={cable}"),
            });
            // On one bus, two igbs would claim the same slots for their virtual functions.
            lines.push(format!("-device pcie-root-port,id=port{id},bus={bus},chassis={id}"));
            lines
                .push(format!("-device {model},netdev=net{id},bus=port{id},mac=02:00:00:00:0{side}:0{cable},romfile="));
        }
    }
    lines
}
