//! Which cases run on which NIC and kernel. What each must find is the business of `tests/guest`.

use std::fmt;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::kernel::Release;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Nic {
    Igb,
    /// With one queue and no offloads
    Virtio,
    /// With several queues, offloaded checksums and GSO; its taps need root
    VirtioQueues,
    /// At an MTU of 9,000
    VirtioJumbo,
    Vmxnet3,
    E1000e,
}

impl Nic {
    /// Each case is a test of the guest, or a module of them.
    fn cases(self) -> &'static str {
        match self {
            Self::Igb => {
                "unnamed named groups copy tc times interrupts under-vlan vlan active-backup lacp vlan-on-bond bridge macvlan"
            }
            Self::Virtio => "unnamed named groups zero-copy copy times busy-polling levels kills memory",
            Self::VirtioQueues => "unnamed named copy vlan bridge macvlan netfilter ebtables",
            Self::VirtioJumbo => "unnamed named",
            Self::Vmxnet3 => "unnamed named zero-copy",
            Self::E1000e => "unnamed named copy",
        }
    }

    /// Those of its cases that every change must pass.
    fn slice(self, kernel: &Release) -> &'static str {
        match (self, kernel) {
            // An older verifier refuses programs that a newer one takes.
            (Self::Virtio, Release::Stable) => "unnamed named groups times",
            (_, Release::Stable) => "",
            (Self::Igb, _) => "named groups vlan-on-bond",
            (Self::Virtio, _) => "times levels kills",
            _ => "",
        }
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// These are about zero-copy mode, which no driver of the guest has in the stable kernel.
const NEED_ZERO_COPY: [&str; 5] = ["interrupts", "busy-polling", "levels", "kills", "memory"];
/// Only the stable kernel has legacy ebtables.
const NEED_STABLE: [&str; 1] = ["ebtables"];

#[derive(Debug)]
pub struct Cell {
    pub kernel: Release,
    pub nic: Nic,
    pub case: &'static str,
}

impl Cell {
    /// Whether the guest's test of this name is part of it.
    pub fn has_test(&self, test: &str) -> bool {
        test.split("::").any(|segment| segment.replace('_', "-") == self.case)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:14} {:14} {:14}", self.kernel, self.nic, self.case)
    }
}

/// A part of the matrix, and by default all of it.
#[derive(clap::Args, Default)]
pub struct Selection {
    /// Only these kernels: `backports`, `stable`, or a version of Debian's such as `6.18.15+deb13`
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Release>,
    /// Only these NICs
    #[arg(long, value_delimiter = ',')]
    nic: Vec<Nic>,
    /// Only these cases, as `--list` names them
    #[arg(long, value_delimiter = ',')]
    case: Vec<String>,
    /// Only the cells that every change must pass
    #[arg(long)]
    slice: bool,
}

impl Selection {
    /// The cells, with those of one kernel and NIC together.
    pub fn cells(&self) -> Result<Vec<Cell>> {
        let usual = &[Release::Backports, Release::Stable][..];
        let mut cells = Vec::new();
        for kernel in if self.kernel.is_empty() { usual } else { &self.kernel } {
            for &nic in if self.nic.is_empty() { Nic::value_variants() } else { &self.nic } {
                let cases = if self.slice { nic.slice(kernel) } else { nic.cases() }.split_whitespace();
                let impossible = if *kernel == Release::Stable { &NEED_ZERO_COPY[..] } else { &NEED_STABLE };
                let cases = cases.filter(|case| !impossible.contains(case));
                let cases = cases.filter(|case| self.case.is_empty() || self.case.iter().any(|it| it == case));
                cells.extend(cases.map(|case| Cell { kernel: kernel.clone(), nic, case }));
            }
        }
        for case in &self.case {
            ensure!(cells.iter().any(|cell| cell.case == case), "those kernels and NICs have no case `{case}`");
        }
        for nic in &self.nic {
            ensure!(cells.iter().any(|cell| cell.nic == *nic), "none of the chosen cases runs on {nic}");
        }
        Ok(cells)
    }
}

/// Fails unless each of the guest's `tests` is in some cell, and each cell has a test.
pub fn check_coverage(tests: &[String]) -> Result<()> {
    let cells = Selection::default().cells()?;
    for test in tests {
        ensure!(cells.iter().any(|cell| cell.has_test(test)), "no cell runs the guest's test {test}");
    }
    for cell in &cells {
        ensure!(tests.iter().any(|test| cell.has_test(test)), "the guest has no test for the case `{}`", cell.case);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_that_would_run_nothing_is_an_error() {
        let choose = |kernel, nic, case: &str| {
            Selection { kernel: vec![kernel], nic: vec![nic], case: vec![case.into()], slice: false }.cells()
        };
        assert_eq!(choose(Release::Backports, Nic::Igb, "interrupts").unwrap().len(), 1);
        assert!(choose(Release::Stable, Nic::Igb, "interrupts").is_err());
        assert!(choose(Release::Backports, Nic::E1000e, "lacp").is_err());
    }

    #[test]
    fn a_test_without_a_cell_and_a_cell_without_a_test_are_errors() {
        let cells = Selection::default().cells().unwrap();
        let tests: Vec<_> = cells.iter().map(|cell| format!("module::{}", cell.case.replace('-', "_"))).collect();
        check_coverage(&tests).unwrap();
        assert!(check_coverage(&tests[..1]).is_err());
        assert!(check_coverage(&[tests, vec!["module::forgotten".into()]].concat()).is_err());
    }
}
