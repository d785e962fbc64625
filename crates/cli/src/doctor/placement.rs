//! Where an interface's frames land, and which core should read them.

use sidelane_linux::topology::{self, Nic, Root, Topology, Tph, cpu_list};

use super::report::{Check, Finding, counted};

const INTERRUPTS: Check = Check {
    name: "interrupts",
    why: "the interrupt's CPU fills the ring, so it should be on the NIC's node and share an L3 cache with the reader",
};
const IRQBALANCE: Check =
    Check { name: "irqbalance", why: "it moves interrupts away from where they were put, and onto spinning cores" };
const TPH: Check = Check {
    name: "tph",
    why: "with PCIe TPH a platform that has cache injection writes a frame into the cache of the interrupt's CPU, not \
          to memory",
};
const CPU: Check = Check { name: "cpu", why: "a spinning thread needs an idle core near the NIC" };

pub fn findings(root: &Root, topology: &Topology, name: &str, nic: Option<&Nic>) -> Vec<Finding> {
    let mut findings = match nic {
        Some(nic) => vec![interrupts(topology, nic), tph(root, nic)],
        None => vec![INTERRUPTS.note("none, as it is no PCI device")],
    };
    if nic.is_some() && root.numbered("proc", "").iter().any(|pid| is_irqbalance(root, *pid)) {
        findings.push(IRQBALANCE.advice("running", "systemctl disable --now irqbalance"));
    }
    // This process's own affinity says nothing about a copy of another machine's files.
    let is_live = root.0 == Root::default().0;
    let affinity = if is_live { topology::affinity() } else { topology.select(|_| true) };
    if let Some(cpu) = topology::best_cpus(root, topology, nic, &affinity).first() {
        findings.push(CPU.note(format!("`sidelane run --interface {name} --cpu auto` would now pick CPU {cpu}")));
    }
    findings
}

fn is_irqbalance(root: &Root, pid: usize) -> bool {
    root.text(format!("proc/{pid}/comm")).is_some_and(|name| name == "irqbalance")
}

fn interrupts(topology: &Topology, nic: &Nic) -> Finding {
    let takers = topology.select(|cpu| nic.interrupts.iter().any(|interrupt| interrupt.cpus.contains(&cpu.id)));
    let Some(first) = takers.first().and_then(|id| topology.cpu(*id)) else {
        return INTERRUPTS.note("none for a receive queue was found");
    };
    let found = format!("{} on CPU {}", counted(nic.interrupts.len(), "receive interrupt"), cpu_list(&takers));
    // A node may have memory and devices but no CPU.
    let node = nic.node.filter(|node| topology.0.iter().any(|cpu| cpu.node == *node));
    let is_local = |cpu: &topology::Cpu| node.is_none_or(|node| node == cpu.node);
    let cpus = || takers.iter().filter_map(|id| topology.cpu(*id));
    let flaw = match node {
        Some(node) if !cpus().all(is_local) => format!("but the NIC is on node {node}"),
        _ if cpus().any(|cpu| cpu.l3 != first.l3) => "spread over several L3 domains".into(),
        _ => return INTERRUPTS.ok(found),
    };
    // Beside an isolated CPU if there is one, as that is where the reader will be.
    let is_beside_isolated = |l3| topology.0.iter().any(|cpu| cpu.isolated && cpu.l3 == l3);
    let local = topology.0.iter().filter(|cpu| is_local(cpu));
    let target = local.min_by_key(|cpu| (!is_beside_isolated(cpu.l3), cpu.isolated)).unwrap_or(first).id;
    let numbers: Vec<_> = nic.interrupts.iter().map(|interrupt| interrupt.number.to_string()).collect();
    let fix = format!("for i in {}; do echo {target} >/proc/irq/$i/smp_affinity_list; done", numbers.join(" "));
    INTERRUPTS.advice(format!("{found}, {flaw}"), fix)
}

fn tph(root: &Root, nic: &Nic) -> Finding {
    let is_forbidden =
        root.text("proc/cmdline").is_some_and(|words| words.split([' ', '=', ',']).any(|w| w == "notph"));
    match nic.tph() {
        None => TPH.note("only root can read it"),
        Some(Tph::Absent) => TPH.note("the NIC has no TPH capability"),
        Some(Tph::Enabled) => TPH.ok("enabled"),
        Some(Tph::Disabled) if is_forbidden => TPH.advice("turned off at boot", "remove `notph` from the boot line"),
        Some(Tph::Disabled) => TPH.advice(
            "the NIC has it, but it is not enabled",
            "BIOS: enable cache injection (SDCI on EPYC); and use a kernel with CONFIG_PCIE_TPH and a driver that asks for it",
        ),
    }
}
