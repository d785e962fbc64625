//! How the CPUs, their caches and a NIC lie to each other, and where a spinning thread should run.

mod choice;
mod nic;

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub use choice::{PinError, affinity, best_cpus, pin, rank};
pub use nic::{Interrupt, Nic, Tph};
use sidelane_flow::settings::parse_cpu_list;

/// The folder of the CPUs, from a [`Root`].
pub const CPUS: &str = "sys/devices/system/cpu";

/// A folder that holds `sys` and `proc`: this machine's, or a copy of another's.
#[derive(Clone, Debug)]
pub struct Root(pub PathBuf);

impl Default for Root {
    fn default() -> Self {
        Self("/".into())
    }
}

impl Root {
    /// A file's contents, without the white space around them.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.0.join(path)).ok()?).trim().to_owned())
    }

    /// The number in a file.
    pub fn number<T: FromStr>(&self, path: impl AsRef<Path>) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    /// The list of CPUs in a file.
    pub fn cpus(&self, path: impl AsRef<Path>) -> Option<Vec<usize>> {
        parse_cpu_list(&self.text(path)?)
    }

    /// The numbers of a folder's entries that are named `prefix` and a number, in order.
    pub fn numbered(&self, folder: impl AsRef<Path>, prefix: &str) -> Vec<usize> {
        let entries = fs::read_dir(self.0.join(folder)).into_iter().flatten().flatten();
        let mut numbers: Vec<_> =
            entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()).collect();
        numbers.sort_unstable();
        numbers
    }
}

/// One hardware thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpu {
    /// Its number.
    pub id: usize,
    /// Its socket.
    pub package: usize,
    /// Its NUMA node.
    pub node: usize,
    /// The lowest CPU that shares its L3 cache, if it has one.
    pub l3: Option<usize>,
    /// The other threads of its core.
    pub siblings: Vec<usize>,
    /// Whether the scheduler keeps other tasks off it.
    pub isolated: bool,
}

/// The CPUs that are online, in order.
#[derive(Clone, Debug, Default)]
pub struct Topology(pub Vec<Cpu>);

impl Topology {
    /// Reads it. Where sysfs is not mounted, it is empty.
    pub fn read(root: &Root) -> Self {
        let isolated = [format!("{CPUS}/isolated"), "sys/fs/cgroup/cpuset.cpus.isolated".into()];
        let isolated: Vec<_> = isolated.iter().filter_map(|path| root.cpus(path)).flatten().collect();
        let nodes = root.numbered("sys/devices/system/node", "node").into_iter();
        let nodes: Vec<_> = nodes
            .filter_map(|node| Some((node, root.cpus(format!("sys/devices/system/node/node{node}/cpulist"))?)))
            .collect();
        let read = |id: usize| {
            let home = format!("{CPUS}/cpu{id}");
            let caches = root.numbered(format!("{home}/cache"), "index");
            let mut caches = caches.iter().map(|index| format!("{home}/cache/index{index}"));
            let l3 = caches.find(|cache| root.number(format!("{cache}/level")) == Some(3));
            let threads = root.cpus(format!("{home}/topology/thread_siblings_list")).unwrap_or_default();
            Cpu {
                id,
                package: root.number(format!("{home}/topology/physical_package_id")).unwrap_or(0),
                node: nodes.iter().find(|(_, cpus)| cpus.contains(&id)).map_or(0, |(node, _)| *node),
                l3: l3.and_then(|cache| root.cpus(format!("{cache}/shared_cpu_list"))?.first().copied()),
                siblings: threads.into_iter().filter(|thread| *thread != id).collect(),
                isolated: isolated.contains(&id),
            }
        };
        Self(root.cpus(format!("{CPUS}/online")).unwrap_or_default().into_iter().map(read).collect())
    }

    /// The CPU with this number, if it is online.
    pub fn cpu(&self, id: usize) -> Option<&Cpu> {
        self.0.binary_search_by_key(&id, |cpu| cpu.id).ok().map(|at| &self.0[at])
    }

    /// The numbers of the CPUs that pass `test`.
    pub fn select(&self, test: impl Fn(&Cpu) -> bool) -> Vec<usize> {
        self.0.iter().filter(|cpu| test(cpu)).map(|cpu| cpu.id).collect()
    }
}

/// Writes CPUs that are in order as the kernel does, such as `0-3,8`.
pub fn cpu_list(cpus: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(range).collect::<Vec<_>>().join(",")
}
