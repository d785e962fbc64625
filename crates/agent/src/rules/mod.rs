//! Hardware steering: a rule in the NIC for each promoted connection.
//!
//! Lanes have a socket on every queue, so nothing waits for a rule or relies on one. UDP gets none: datagrams that are
//! still in the old queue would be overtaken, and only TCP puts them back in order.

mod journal;

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::{io, iter};

use sidelane_flow::Flow;
use sidelane_linux::ntuple::{self, Rule, Table};
use sidelane_linux::routing::Link;

use self::journal::Journal;
use crate::process::Log;

/// The most rules in one NIC. The journal is rewritten at each change, and the table is the operator's too.
const MOST_RULES: usize = 1024;

/// Why a connection gets no rule.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Nic(#[from] ntuple::Error),
    #[error("it has no queue {0}")]
    NoQueue(u32),
    #[error("it already has {MOST_RULES} of ours")]
    TooMany,
    #[error("cannot record rules in {folder}: {0}", folder = journal::FOLDER)]
    Journal(#[from] io::Error),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
}

/// Removes the rules that a killed agent left in an interface, and returns their number. The caller must have attached
/// to it, which proves that no other agent uses them.
pub(crate) fn remove_leftovers(namespace: u64, link: &Link) -> Result<usize, Error> {
    let journal = Journal::of(namespace, link.index);
    let recorded = journal.read();
    if recorded.is_empty() {
        return Ok(0);
    }
    let (table, mut removed) = (Table::open(link.index)?, 0);
    for location in table.locations()? {
        if let Some(rule) = table.get(location)?.filter(|rule| recorded.contains(rule)) {
            table.remove(location, &rule)?;
            removed += 1;
        }
    }
    journal.write(iter::empty())?;
    Ok(removed)
}

/// A connection, and whether it should have a rule.
type Wish = (Flow, bool);

/// The thread that edits one NIC's table. Dropping it removes its rules, and waits for that.
pub(crate) struct Rules(Option<(Sender<Wish>, JoinHandle<()>)>);

impl Rules {
    pub fn start(namespace: u64, link: &Link, queue: u32, log: Log) -> Result<Self, Error> {
        let keeper = Keeper {
            table: Table::open(link.index)?,
            journal: Journal::of(namespace, link.index),
            installed: HashMap::new(),
            queue: queue.into(),
            name: link.name.clone(),
            said: HashSet::new(),
            log,
        };
        let (wishes, received) = mpsc::channel();
        let thread = thread::Builder::new().name("sidelane-rules".into()).spawn(move || keeper.run(&received));
        Ok(Self(Some((wishes, thread.map_err(Error::Thread)?))))
    }

    /// Says whether a connection should have a rule. It does not wait.
    pub fn wish(&self, flow: &Flow, is_wanted: bool) {
        let _ = self.0.as_ref().map(|(wishes, _)| wishes.send((*flow, is_wanted)));
    }
}

impl Drop for Rules {
    fn drop(&mut self) {
        if let Some((wishes, thread)) = self.0.take() {
            drop(wishes);
            let _ = thread.join();
        }
    }
}

struct Keeper {
    table: Table,
    journal: Journal,
    /// Our rules, with their locations.
    installed: HashMap<Rule, u32>,
    queue: u64,
    name: String,
    /// Each cause is logged once.
    said: HashSet<String>,
    log: Log,
}

impl Keeper {
    fn run(mut self, wishes: &Receiver<Wish>) {
        while let Ok(first) = wishes.recv() {
            // Only the last wish counts, so a connection that comes and goes while the NIC is busy costs it nothing.
            let latest: HashMap<_, _> = iter::once(first).chain(wishes.try_iter()).collect();
            let queue = self.queue;
            let rules = |kind| latest.iter().filter(move |wish| *wish.1 == kind).map(|(&flow, _)| Rule { flow, queue });
            rules(false).for_each(|rule| self.remove(&rule));
            if let Err(error) = self.add(rules(true).collect()) {
                self.complain("steer a connection in", &error);
            }
            self.record();
        }
        self.installed.keys().copied().collect::<Vec<_>>().iter().for_each(|rule| self.remove(rule));
        self.record();
    }

    fn add(&mut self, mut rules: Vec<Rule>) -> Result<(), Error> {
        rules.retain(|rule| !self.installed.contains_key(rule));
        if rules.is_empty() {
            return Ok(());
        }
        // A driver may drop a rule in favour of a new one for the same packets.
        let ours: HashSet<_> = self.installed.values().collect();
        for location in self.table.locations()?.iter().filter(|location| !ours.contains(location)) {
            if let Some(theirs) = self.table.get(*location)? {
                rules.retain(|rule| rule.flow != theirs.flow);
            }
        }
        let (fitting, excess) = rules.split_at(rules.len().min(MOST_RULES - self.installed.len()));
        // The record comes first, so that no kill leaves a rule without one.
        self.journal.write(self.installed.keys().chain(fitting))?;
        for rule in fitting {
            match self.table.insert(rule) {
                Ok(location) => drop(self.installed.insert(*rule, location)),
                Err(error) => self.complain("steer a connection in", &error.into()),
            }
        }
        if excess.is_empty() { Ok(()) } else { Err(Error::TooMany) }
    }

    /// A rule that the driver will not let go of is tried again at the end.
    fn remove(&mut self, rule: &Rule) {
        let Some(&location) = self.installed.get(rule) else { return };
        match self.table.remove(location, rule) {
            Ok(()) => drop(self.installed.remove(rule)),
            Err(error) => self.complain("remove a rule from", &error.into()),
        }
    }

    fn record(&self) {
        // A record that is too long names rules that are not there, and those are passed over.
        let _ = self.journal.write(self.installed.keys());
    }

    fn complain(&mut self, action: &str, error: &Error) {
        let line = format!("cannot {action} {}: {error}", self.name);
        if self.said.insert(line.clone()) {
            self.log.say(format_args!("{line}"));
        }
    }
}
