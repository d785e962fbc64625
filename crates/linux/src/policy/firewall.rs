//! The firewall, as far as judgements have needed it: chains that packets reach, and the keys that they look up.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use sidelane_policy::{Base, Chain, Element, Facts, Rule, Set, Table};

use super::legacy::{self, Image};
use super::nfnetlink::{NFTABLES, Nfnetlink};
use super::opaque::Opaque;
use super::{ipset, nftables, sets};
use crate::netlink::Netlink;

/// The events of a transaction that leaves the rules alone: new, deleted and destroyed elements, and its end.
const OF_ELEMENTS: [u16; 4] = [NFTABLES | 12, NFTABLES | 14, NFTABLES | 30, NFTABLES | 15];

/// How long sets are asked at a stretch.
const STRETCH: Duration = Duration::from_millis(1);

/// Beyond this many keys, and [`KEYS_OF_A_FLOW`] for each flow, most are those of flows that have gone.
const SPARE_KEYS: usize = 1024;
const KEYS_OF_A_FLOW: usize = 16;

type Key = (Arc<Set>, Vec<u8>);

pub struct Firewall {
    socket: Nfnetlink,
    events: Option<Netlink>,
    lists_hooks: bool,
    ruleset: Option<Ruleset>,
    elements: HashMap<Key, Element>,
    /// The keys that this round has yet to ask for again.
    round: Vec<Key>,
}

/// The rules, from one change until the next.
struct Ruleset {
    bases: Arc<[Base]>,
    chains: HashMap<Arc<Chain>, Arc<[Rule]>>,
    legacy: Vec<Image>,
    owned: Vec<Table>,
    opaque: Opaque,
}

impl Firewall {
    pub fn open() -> Result<Self> {
        let events = Netlink::open_optional(rustix::net::netlink::NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        let (ruleset, elements, round) = Default::default();
        Ok(Self { socket: Nfnetlink::open()?, events, lists_hooks: true, ruleset, elements, round })
    }

    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    pub fn bases(&mut self) -> Result<Arc<[Base]>> {
        if let Some(ruleset) = &self.ruleset {
            return Ok(ruleset.bases.clone());
        }
        let owned = nftables::tables(&mut self.socket, nftables::OWNED)?;
        let (mut bases, mut chains) = (nftables::bases(&mut self.socket)?, HashMap::new());
        // It fails if a table is replaced between two calls.
        let legacy = legacy::images().or_else(|_| legacy::images())?;
        for image in &legacy {
            bases.extend(image.decode(&mut self.socket, &mut chains).ok_or(Errno::BADMSG)?);
        }
        bases.sort_by_key(|base| (base.hook, base.priority));
        let opaque = Opaque::read(&mut self.socket, &mut self.lists_hooks);
        Ok(self.ruleset.insert(Ruleset { bases: bases.into(), chains, legacy, owned, opaque }).bases.clone())
    }

    /// Present once the [bases](Self::bases) have been read.
    pub fn opaque(&self) -> Option<&Opaque> {
        self.ruleset.as_ref().map(|ruleset| &ruleset.opaque)
    }

    /// Reads the events that wait. Returns whether the rules may have changed.
    pub fn follow(&mut self) -> bool {
        let mut has_changed = false;
        let note = |kind, _: &[u8]| has_changed |= !OF_ELEMENTS.contains(&kind);
        let is_lost = self.events.as_mut().is_some_and(|events| events.events(note));
        self.forget_if(has_changed || is_lost)
    }

    pub fn is_between_rounds(&self) -> bool {
        self.round.is_empty()
    }

    /// Returns whether flows must be judged again.
    pub fn begin_round(&mut self, flows: usize) -> bool {
        let Some(Ruleset { legacy, owned, opaque, .. }) = &self.ruleset else { return false };
        // What cannot be read now is read in the next round.
        let has_changed = legacy::images().is_ok_and(|now| now != *legacy)
            || Opaque::read(&mut self.socket, &mut self.lists_hooks) != *opaque
            || (!owned.is_empty()
                && nftables::tables(&mut self.socket, nftables::OWNED).is_ok_and(|now| now != *owned));
        let may_change = |(set, _): &Key| !matches!(**set, Set::Nftables { is_constant: true, .. });
        if flows == 0 {
            self.elements.retain(|key, _| !may_change(key));
        }
        self.round = self.elements.keys().filter(|key| may_change(key)).cloned().collect();
        self.forget_if(has_changed || self.elements.len() > SPARE_KEYS + KEYS_OF_A_FLOW * flows)
    }

    /// Returns whether an element has come, gone or changed.
    pub fn continue_round(&mut self) -> bool {
        let (start, mut has_changed) = (Instant::now(), false);
        while let Some(key) = self.round.pop() {
            let element = ask(&mut self.socket, &key);
            has_changed |= self.elements.insert(key, element.clone()) != Some(element);
            if start.elapsed() > STRETCH {
                break;
            }
        }
        has_changed
    }

    fn forget_if(&mut self, is_outdated: bool) -> bool {
        if is_outdated {
            (self.ruleset, self.elements, self.round) = Default::default();
        }
        is_outdated
    }
}

impl Facts for Firewall {
    fn rules(&mut self, chain: &Arc<Chain>) -> Option<Arc<[Rule]>> {
        let chains = &mut self.ruleset.as_mut()?.chains;
        if let Some(rules) = chains.get(chain) {
            return Some(rules.clone());
        }
        let rules = nftables::rules(&mut self.socket, chain).ok()?;
        Some(chains.entry(chain.clone()).or_insert(rules.into()).clone())
    }

    fn element(&mut self, set: &Arc<Set>, key: &[u8]) -> Element {
        self.elements.entry((set.clone(), key.into())).or_insert_with_key(|key| ask(&mut self.socket, key)).clone()
    }
}

fn ask(socket: &mut Nfnetlink, (set, key): &Key) -> Element {
    match &**set {
        Set::Nftables { table, name, .. } => sets::element(socket, table, name, key),
        Set::Ipset { name, kind, address_len } => ipset::element(socket, name, kind, *address_len, key),
    }
}
