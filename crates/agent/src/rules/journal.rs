//! The record of our rules in one NIC. A rule has no owner and outlives `kill -9`, so only this tells the next agent
//! which of them are not the operator's.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sidelane_flow::{Flow, Protocol};
use sidelane_linux::ntuple::Rule;

/// Like the rules, it is gone after a reboot.
pub(super) const FOLDER: &str = "/run/sidelane";

/// A file with a line for each rule: its local end, its remote end and its queue. There is none without rules.
pub(super) struct Journal(PathBuf);

impl Journal {
    /// The kernel never gives two namespaces the same cookie.
    pub fn of(namespace: u64, interface: u32) -> Self {
        Self(Path::new(FOLDER).join(format!("rules-{namespace}-{interface}")))
    }

    pub fn read(&self) -> HashSet<Rule> {
        let rule = |line: &str| {
            let mut words = line.split(' ');
            let flow = Flow::new(Protocol::Tcp, words.next()?.parse().ok()?, words.next()?.parse().ok()?);
            Some(Rule { flow, queue: words.next()?.parse().ok()? })
        };
        fs::read_to_string(&self.0).unwrap_or_default().lines().filter_map(rule).collect()
    }

    /// Replaces the record in one step.
    pub fn write<'a>(&self, rules: impl Iterator<Item = &'a Rule>) -> io::Result<()> {
        let line = |Rule { flow, queue }: &Rule| format!("{} {} {queue}\n", flow.local(), flow.remote());
        let (text, draft) = (rules.map(line).collect::<String>(), self.0.with_extension("new"));
        if text.is_empty() {
            let _ = fs::remove_file(draft);
            return fs::remove_file(&self.0).or_else(|e| if e.kind() == ErrorKind::NotFound { Ok(()) } else { Err(e) });
        }
        DirBuilder::new().recursive(true).mode(0o700).create(FOLDER)?;
        fs::write(&draft, text)?;
        fs::rename(draft, &self.0)
    }
}
