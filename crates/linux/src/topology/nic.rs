//! Where a NIC is plugged in, and where its interrupts go.

use std::fs;
use std::path::PathBuf;

use super::Root;

/// The PCI function behind an interface.
#[derive(Clone, Debug, Default)]
pub struct Nic {
    /// Its folder in sysfs.
    pub device: PathBuf,
    /// Its NUMA node, if the firmware names one.
    pub node: Option<usize>,
    /// The interrupts of its receive queues.
    pub interrupts: Vec<Interrupt>,
}

/// The interrupt of a receive queue.
#[derive(Clone, Debug)]
pub struct Interrupt {
    /// Its number in `/proc/irq`.
    pub number: usize,
    /// The CPUs that take it.
    pub cpus: Vec<usize>,
}

/// Whether a device tells the platform into whose cache to write, by PCIe TLP Processing Hints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tph {
    /// It cannot.
    Absent,
    /// It could.
    Disabled,
    /// It does.
    Enabled,
}

impl Nic {
    /// Reads that of `interface`, unless it is virtual or on another bus.
    pub fn read(root: &Root, interface: &str) -> Option<Self> {
        let device = fs::canonicalize(root.0.join(format!("sys/class/net/{interface}/device"))).ok()?;
        // A virtio device is a child of its PCI function.
        let device = device.ancestors().take(2).find(|folder| folder.join("config").exists())?.to_owned();
        let mut numbers = root.numbered(device.join("msi_irqs"), "");
        let table = root.text("proc/interrupts").unwrap_or_default();
        let named = table.lines().filter_map(|line| {
            let number: usize = line.split_once(':')?.0.trim().parse().ok()?;
            (numbers.contains(&number) && receives(line.split_whitespace().last()?, interface)).then_some(number)
        });
        let named: Vec<_> = named.collect();
        if !named.is_empty() {
            numbers = named;
        }
        let interrupt = |number| {
            let list = |name| root.cpus(format!("proc/irq/{number}/{name}")).filter(|cpus| !cpus.is_empty());
            Some(Interrupt { number, cpus: list("effective_affinity_list").or_else(|| list("smp_affinity_list"))? })
        };
        let interrupts = numbers.into_iter().filter_map(interrupt).collect();
        Some(Self { node: root.number(device.join("numa_node")), interrupts, device })
    }

    /// Reads the state of TPH. Only root is shown enough of the configuration space.
    pub fn tph(&self) -> Option<Tph> {
        tph(&fs::read(self.device.join("config")).ok()?)
    }
}

/// Drivers name a receive queue's interrupt like `ice-eth0-TxRx-3`, `mlx5_comp3`, `virtio2-input.0` or `eth0-3`.
fn receives(name: &str, interface: &str) -> bool {
    let numbered = name.strip_prefix(interface).and_then(|rest| rest.strip_prefix('-'));
    let name = name.replace(interface, "").to_lowercase();
    ["rx", "_comp", "input"].iter().any(|word| name.contains(word))
        || numbered.is_some_and(|queue| queue.parse::<u32>().is_ok())
}

/// Walks the extended capabilities. The numbers are those of `linux/pci_regs.h`.
fn tph(config: &[u8]) -> Option<Tph> {
    const FIRST_EXTENDED: usize = 0x100;
    const ID_TPH: u32 = 0x17;
    const CONTROL: usize = 8;
    const REQUESTER_ENABLED: u32 = 0x300;
    if config.len() < FIRST_EXTENDED {
        return None;
    }
    let word = |at: usize| config.get(at..)?.first_chunk().copied().map(u32::from_le_bytes);
    let next = |at: &usize| Some((word(*at)? >> 20) as usize & !3).filter(|next| *next >= FIRST_EXTENDED);
    // Bounded, since a faulty device can link its list into a loop.
    let mut capabilities = std::iter::successors(Some(FIRST_EXTENDED), next).take(config.len() / 4);
    let found = capabilities.find(|at| word(*at).is_some_and(|header| header & 0xffff == ID_TPH));
    Some(match found.and_then(|at| word(at + CONTROL)) {
        None => Tph::Absent,
        Some(control) if control & REQUESTER_ENABLED == 0 => Tph::Disabled,
        Some(_) => Tph::Enabled,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interrupts_of_receive_queues_count() {
        let queues = ["ice-eth0-TxRx-3", "mlx5_comp3@pci:0000:41:00.0", "virtio2-input.0", "eth0-3", "eth0-Tx-Rx-1"];
        assert_eq!(queues.map(|name| receives(name, "eth0")), [true; 5]);
        let others = ["mlx5_async0@pci:0000:41:00.0", "virtio2-output.0", "virtio2-config", "eth0", "eth0-tx-0"];
        assert_eq!(others.map(|name| receives(name, "eth0")), [false; 5]);
    }

    #[test]
    fn a_short_or_looping_configuration_space_is_survived() {
        assert_eq!(tph(&[0; 64]), None);
        assert_eq!(tph(&[0; 256]), Some(Tph::Absent));
        assert_eq!(tph(&[0xff; 4096]), Some(Tph::Absent));
    }
}
