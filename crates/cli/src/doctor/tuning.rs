//! How the CPUs and the memory are set up for latency.

use std::collections::BTreeSet;

use sidelane_linux::topology::{CPUS, Cpu, Root, Topology, cpu_list};

use super::report::{Check, Finding, counted};

const ONLINE: Check = Check { name: "cpus", why: "each spinning thread needs a core of its own" };
const GOVERNOR: Check =
    Check { name: "governor", why: "a core that scales its clock with its load meets each burst at a low one" };
const BOOST: Check = Check { name: "boost", why: "a message's time in software falls with the core's clock" };
const C_STATES: Check = Check {
    name: "c-states",
    why: "the core that takes the NIC's interrupt sleeps between frames, and each frame waits for it to wake",
};
const SMT: Check =
    Check { name: "smt", why: "a busy sibling takes execution units and L1 and L2 cache from a spinning thread" };
const ISOLATION: Check = Check {
    name: "isolation",
    why: "other tasks and the timer tick preempt a spinning thread, which shows in the tail",
};
const HUGE_PAGES: Check =
    Check { name: "huge-pages", why: "buffers in huge pages take fewer TLB misses than those in 4 KiB pages" };
const NUMA: Check = Check {
    name: "numa",
    why: "with one node a socket, an EPYC interleaves memory over all its quadrants and hides which cores are near \
          the NIC",
};
const L3: Check = Check { name: "l3", why: "a cache line takes several times as long to cross between L3 domains" };

/// The longest wake-up, in microseconds, that is small beside a round trip. It admits C1.
const SHALLOW: u32 = 2;
const UNSEEN: &str = "not this kernel's to set: the hypervisor or the BIOS decides";

pub fn findings(root: &Root, topology: &Topology) -> Vec<Finding> {
    if topology.0.is_empty() {
        return vec![
            ONLINE.advice("sysfs does not list them, so tuning was not examined", "mount -t sysfs sysfs /sys"),
        ];
    }
    let cpuinfo = root.text("proc/cpuinfo").unwrap_or_default();
    let field = |name| cpuinfo.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()));
    let is_guest = field("flags").is_some_and(|flags| flags.split(' ').any(|flag| flag == "hypervisor"));
    let model = field("model name").unwrap_or("unnamed");
    let guest = if is_guest { ", in a virtual machine" } else { "" };
    vec![
        ONLINE.note(format!("{} online: {model}{guest}", cpu_list(&topology.select(|_| true)))),
        governor(root, topology),
        boost(root),
        c_states(root, topology),
        smt(topology, is_guest),
        isolation(root, topology),
        huge_pages(root),
        numa(topology, model.contains("EPYC") && !is_guest),
        l3(topology),
    ]
}

fn governor(root: &Root, topology: &Topology) -> Finding {
    let read = |cpu: &Cpu| root.text(format!("{CPUS}/cpu{}/cpufreq/scaling_governor", cpu.id));
    let mut names: BTreeSet<_> = topology.0.iter().filter_map(read).collect();
    if names.is_empty() {
        return GOVERNOR.note(UNSEEN);
    }
    names.remove("performance");
    if names.is_empty() {
        return GOVERNOR.ok("performance");
    }
    let cpus = cpu_list(&topology.select(|cpu| read(cpu).is_some_and(|name| names.contains(&name))));
    GOVERNOR.advice(
        format!("{} on CPU {cpus}", Vec::from_iter(names).join(", ")),
        format!("echo performance | tee /{CPUS}/cpu*/cpufreq/scaling_governor"),
    )
}

fn boost(root: &Root) -> Finding {
    let switches = [("cpufreq/boost", "1"), ("intel_pstate/no_turbo", "0"), ("cpu0/cpufreq/boost", "1")];
    match switches.into_iter().find_map(|(file, on)| Some((file, on, root.text(format!("{CPUS}/{file}"))?))) {
        None => BOOST.note(UNSEEN),
        Some((_, on, value)) if value == on => BOOST.ok("on"),
        Some((file, on, _)) => BOOST.advice(
            "off",
            format!(
                "echo {on} | tee /{CPUS}/{}  # or BIOS: Core Performance Boost, Turbo Mode",
                file.replace("cpu0", "cpu*")
            ),
        ),
    }
}

fn c_states(root: &Root, topology: &Topology) -> Finding {
    let (mut deep, mut is_controlled) = (BTreeSet::new(), false);
    for cpu in &topology.0 {
        let folder = format!("{CPUS}/cpu{}/cpuidle", cpu.id);
        for state in root.numbered(&folder, "state") {
            let file = |name| format!("{folder}/state{state}/{name}");
            let latency = root.number(file("latency")).unwrap_or(0);
            is_controlled = true;
            if latency > SHALLOW && root.number(file("disable")) != Some(1) {
                deep.insert((latency, root.text(file("name")).unwrap_or_default()));
            }
        }
    }
    let deep: Vec<_> = deep.iter().map(|(latency, name)| format!("{name} takes {latency} µs to wake")).collect();
    match &deep[..] {
        _ if !is_controlled => C_STATES.note(UNSEEN),
        [] => C_STATES.ok(format!("none that is enabled takes over {SHALLOW} µs to wake")),
        _ => C_STATES.advice(deep.join(", "), format!("cpupower idle-set --disable-by-latency {}", SHALLOW + 1)),
    }
}

fn smt(topology: &Topology, is_guest: bool) -> Finding {
    let shared: Vec<_> = topology.0.iter().filter(|cpu| !cpu.siblings.is_empty()).collect();
    let is_isolated = |id: &usize| topology.cpu(*id).is_none_or(|cpu| cpu.isolated);
    let mut isolated = shared.iter().filter(|cpu| cpu.isolated).peekable();
    if shared.is_empty() {
        if is_guest { SMT.note("none is shown, but the host may share its cores") } else { SMT.ok("off") }
    } else if isolated.peek().is_some() && isolated.all(|cpu| cpu.siblings.iter().all(is_isolated)) {
        SMT.ok("on, and the siblings of the isolated CPUs are isolated too")
    } else {
        SMT.advice("on", format!("echo off >/{CPUS}/smt/control  # or isolate both threads of each spinning core"))
    }
}

fn isolation(root: &Root, topology: &Topology) -> Finding {
    let isolated = topology.select(|cpu| cpu.isolated);
    let tickless = root.cpus(format!("{CPUS}/nohz_full")).unwrap_or_default();
    let ticking: Vec<_> = isolated.iter().copied().filter(|cpu| !tickless.contains(cpu)).collect();
    let list = cpu_list(&isolated);
    if isolated.is_empty() {
        ISOLATION.advice(
            "no CPU is isolated",
            "boot with isolcpus=managed_irq,domain,LIST nohz_full=LIST, where LIST is the CPUs that will spin",
        )
    } else if ticking.is_empty() {
        ISOLATION.ok(format!("CPU {list}, without the tick"))
    } else {
        let found = format!("CPU {list}, but {} still has the timer tick", cpu_list(&ticking));
        ISOLATION.advice(found, format!("boot with nohz_full={list}"))
    }
}

fn huge_pages(root: &Root) -> Finding {
    const TRANSPARENT: &str = "sys/kernel/mm/transparent_hugepage/enabled";
    let reserved = root.number("proc/sys/vm/nr_hugepages").unwrap_or(0_usize);
    let modes = root.text(TRANSPARENT).unwrap_or_default();
    let mode = modes.split(['[', ']']).nth(1);
    let found = format!("{reserved} reserved; transparent: {}", mode.unwrap_or("absent"));
    match mode {
        Some("never") if reserved == 0 => HUGE_PAGES.advice(found, format!("echo madvise >/{TRANSPARENT}")),
        None if reserved == 0 => HUGE_PAGES.advice(found, "sysctl vm.nr_hugepages=128"),
        _ => HUGE_PAGES.ok(found),
    }
}

fn distinct<T: Ord>(topology: &Topology, key: impl Fn(&Cpu) -> T) -> usize {
    topology.0.iter().map(key).collect::<BTreeSet<_>>().len()
}

fn numa(topology: &Topology, is_epyc: bool) -> Finding {
    let (nodes, sockets) = (distinct(topology, |cpu| cpu.node), distinct(topology, |cpu| cpu.package));
    let found = format!("{} on {}", counted(nodes, "node"), counted(sockets, "socket"));
    if is_epyc && nodes <= sockets && distinct(topology, |cpu| cpu.l3) >= 4 * sockets {
        NUMA.advice(found, "BIOS: set NUMA nodes per socket to NPS4")
    } else if nodes < sockets {
        Check { why: "memory is interleaved over the sockets, so half of it is far from the NIC", ..NUMA }
            .advice(found, "BIOS: turn node interleaving off")
    } else {
        NUMA.ok(found)
    }
}

fn l3(topology: &Topology) -> Finding {
    let first = topology.0[0].l3;
    match distinct(topology, |cpu| cpu.l3) {
        1 if first.is_none() => L3.note("no L3 cache is shown"),
        1 => L3.ok("all CPUs share one"),
        domains => L3.note(format!(
            "{domains} domains, the first of CPU {}; keep a program in the one that takes its interrupts, as \
             `--cpu auto` does",
            cpu_list(&topology.select(|cpu| cpu.l3 == first))
        )),
    }
}
