//! Choosing the core for a spinning thread, and going there.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use sidelane_flow::Settings;
use sidelane_flow::settings::Cpus;

use super::{Cpu, Nic, Root, Topology, cpu_list};
use crate::seccomp;

/// Five of the ticks that `/proc/stat` counts in.
const SAMPLE: Duration = Duration::from_millis(50);

/// CPUs that were asked for and cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum PinError {
    /// These cannot.
    #[error(
        "--cpu (SIDELANE_CPU) names CPU {}, which is absent, offline or outside this process's cpuset; \
         `sidelane doctor` lists the others",
        cpu_list(.0)
    )]
    Unavailable(Vec<usize>),
    /// None can.
    #[error("--cpu (SIDELANE_CPU) needs {0}, which a seccomp filter forbids; in a systemd unit, use `CPUAffinity=`")]
    Forbidden(seccomp::Call),
}

/// Orders the `allowed` CPUs from the best for spinning on `nic` to the worst.
///
/// What matters, most first: that it is idle; that it is on the NIC's node; that it shares an L3 cache with a queue's
/// interrupt; that its SMT siblings are idle; that its core takes none of those interrupts; that it is isolated; that
/// its cache has the most of them; and that it is not on the first core, where the kernel keeps house.
pub fn rank(topology: &Topology, nic: Option<&Nic>, allowed: &[usize], busy: &[usize]) -> Vec<usize> {
    let interrupts = nic.iter().flat_map(|nic| &nic.interrupts);
    let interrupted: Vec<_> =
        interrupts.flat_map(|interrupt| &interrupt.cpus).filter_map(|id| topology.cpu(*id)).collect();
    let cost = |cpu: &Cpu| {
        let shares_core = |other: usize| other == cpu.id || cpu.siblings.contains(&other);
        let in_cache = interrupted.iter().filter(|other| other.l3 == cpu.l3).count();
        (
            busy.contains(&cpu.id),
            nic.and_then(|nic| nic.node).is_some_and(|node| node != cpu.node),
            in_cache == 0,
            cpu.siblings.iter().any(|sibling| busy.contains(sibling)),
            interrupted.iter().any(|other| shares_core(other.id)),
            !cpu.isolated,
            Reverse(in_cache),
            shares_core(0),
        )
    };
    let mut ranked = allowed.to_vec();
    ranked.sort_by_cached_key(|id| topology.cpu(*id).map(cost).ok_or(()));
    ranked
}

/// [`rank`]s the CPUs for a thread that has those in `affinity`. It watches their load for 50 ms.
pub fn best_cpus(root: &Root, topology: &Topology, nic: Option<&Nic>, affinity: &[usize]) -> Vec<usize> {
    // Isolated CPUs are in nobody's affinity at first, so their absence alone is no wish of the operator's.
    let is_free = topology.0.iter().all(|cpu| cpu.isolated || affinity.contains(&cpu.id));
    let allowed = if is_free && !topology.0.is_empty() { topology.select(|_| true) } else { affinity.to_vec() };
    if allowed.len() < 2 {
        return allowed;
    }
    let before = root.text("proc/stat").unwrap_or_default();
    std::thread::sleep(SAMPLE);
    rank(topology, nic, &allowed, &busy(&before, &root.text("proc/stat").unwrap_or_default()))
}

/// The CPUs that worked for more than half the time between two readings of `/proc/stat`.
fn busy(before: &str, after: &str) -> Vec<usize> {
    let row = |line: &str| {
        let (id, columns) = line.strip_prefix("cpu")?.split_once(' ')?;
        let ticks: Vec<u64> = columns.split_whitespace().map_while(|ticks| ticks.parse().ok()).collect();
        let &[user, nice, system, idle, iowait, irq, softirq, ..] = &ticks[..] else { return None };
        Some((id.parse().ok()?, (user + nice + system + irq + softirq, idle + iowait)))
    };
    let before: HashMap<usize, _> = before.lines().filter_map(row).collect();
    let is_busy = |(id, (work, rest)): &(usize, (u64, u64))| {
        before.get(id).is_some_and(|(worked, rested)| work.saturating_sub(*worked) > rest.saturating_sub(*rested))
    };
    after.lines().filter_map(row).filter(is_busy).map(|(id, _)| id).collect()
}

/// Pins the calling thread as the settings say, if they do. After an error its CPUs are as they were.
pub fn pin(settings: &Settings) -> Result<(), PinError> {
    if let Some(call) = settings.cpus.as_ref().and_then(|_| seccomp::first_forbidden(&[seccomp::SET_AFFINITY])) {
        return Err(PinError::Forbidden(call));
    }
    match &settings.cpus {
        None => Ok(()),
        Some(Cpus::List(cpus)) => {
            let before = affinity();
            move_to(cpus).inspect_err(|_| _ = move_to(&before))
        }
        Some(Cpus::Auto) => {
            let root = Root::default();
            let interface = settings.interfaces.first().cloned().or_else(|| default_interface(&root));
            let nic = interface.and_then(|interface| Nic::read(&root, &interface));
            // A cpuset may forbid an isolated CPU, but never those that the thread has.
            let ranked = best_cpus(&root, &Topology::read(&root), nic.as_ref(), &affinity());
            ranked.into_iter().find(|cpu| move_to(&[*cpu]).is_ok());
            Ok(())
        }
    }
}

/// The interface of the first IPv4 default route.
fn default_interface(root: &Root) -> Option<String> {
    root.text("proc/thread-self/net/route")?.lines().find_map(|line| {
        let columns: Vec<_> = line.split_whitespace().collect();
        (*columns.get(7)? == "00000000").then(|| columns[0].to_owned())
    })
}

/// The CPUs on which the calling thread may run.
pub fn affinity() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect()
}

/// The kernel takes a set that it can honour in part, so the outcome is read back.
fn move_to(cpus: &[usize]) -> Result<(), PinError> {
    let mut set = CpuSet::new();
    cpus.iter().filter(|cpu| **cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(*cpu));
    let granted = sched_setaffinity(None, &set).map(|()| affinity()).unwrap_or_default();
    let missing: Vec<_> = cpus.iter().copied().filter(|cpu| !granted.contains(cpu)).collect();
    if missing.is_empty() { Ok(()) } else { Err(PinError::Unavailable(missing)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Interrupt;

    /// 96 cores in 12 CCDs and 4 nodes. CPU `n + 96` is the sibling of CPU `n`.
    fn epyc(isolated: &[usize]) -> Topology {
        let cpu = |id: usize| {
            let (core, siblings, isolated) = (id % 96, vec![(id + 96) % 192], isolated.contains(&id));
            Cpu { id, package: 0, node: core / 24, l3: Some(core / 8 * 8), siblings, isolated }
        };
        Topology((0..192).map(cpu).collect())
    }

    fn best(topology: &Topology, interrupt: usize, busy: &[usize]) -> usize {
        let interrupts = vec![Interrupt { number: 200, cpus: vec![interrupt] }];
        let nic = Nic { node: Some(2), interrupts, ..Nic::default() };
        rank(topology, Some(&nic), &topology.select(|_| true), busy)[0]
    }

    #[test]
    fn the_choice_is_beside_the_interrupt_but_not_on_its_core() {
        assert_eq!(best(&epyc(&[]), 56, &[]), 57);
        assert_eq!(best(&epyc(&[]), 56 + 96, &[]), 57);
    }

    #[test]
    fn a_busy_cpu_and_its_sibling_are_avoided() {
        assert_eq!(best(&epyc(&[]), 56, &[57, 58 + 96]), 59);
        let whole_ccd: Vec<_> = (56..64).chain(152..160).collect();
        assert_eq!(best(&epyc(&[]), 56, &whole_ccd), 48);
    }

    #[test]
    fn the_node_comes_before_a_stray_interrupt() {
        assert_eq!(best(&epyc(&[]), 3, &[]), 48);
    }

    #[test]
    fn an_isolated_cpu_wins_only_within_the_cache() {
        assert_eq!(best(&epyc(&[62]), 56, &[]), 62);
        assert_eq!(best(&epyc(&[70]), 56, &[]), 57);
    }

    #[test]
    fn only_allowed_cpus_are_ranked_and_the_first_core_is_last() {
        assert_eq!(rank(&epyc(&[]), None, &[0, 5, 96], &[]), [5, 0, 96]);
        assert_eq!(rank(&Topology::default(), None, &[3, 4], &[]), [3, 4]);
    }

    #[test]
    fn load_is_the_difference_of_two_readings() {
        let before = "cpu  9 0 9 9 0 0 0 0\ncpu0 900 0 0 10 0 0 0 0\ncpu1 5 0 5 900 0 0 0 0\nintr 5";
        let after = "cpu  99 0 9 9 0 0 0 0\ncpu0 901 0 0 14 0 0 0 0\ncpu1 7 0 5 901 0 0 2 0\nintr 9";
        assert_eq!(busy(before, after), [1]);
    }
}
