//! Attaches one interface, and gets from its NIC what the settings ask for. It blocks, so it runs on a helper.

use std::time::Duration;

use sidelane_flow::settings::Tuning;
use sidelane_linux::routing::Link;
use sidelane_linux::topology::{Nic, Root};
use sidelane_xdp::{Error, Interface, Kind, Placement};

use crate::process::Log;
use crate::rules::{self, Rules};

/// What every interface is attached with.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub tuning: Tuning,
    pub namespace: u64,
    pub log: Log,
}

pub(crate) struct Attachment {
    /// They are dropped first, while the attachment still keeps other agents away from them.
    pub rules: Option<Rules>,
    pub interface: Interface,
    /// Lines for the log: what was had of the NIC, and why the rest was not.
    pub notes: Vec<String>,
}

impl Attachment {
    pub fn new(
        link: &Link,
        kind: Kind,
        grace: Duration,
        Terms { tuning, namespace, log }: Terms,
    ) -> Result<Self, Error> {
        let root = Root::default();
        // `/sys` shows the namespace that mounted it, where the name may be another device's.
        let sysfs = (root.number(format!("sys/class/net/{}/ifindex", link.name)) == Some(link.index)).then_some(&root);
        let has_nodes = root.numbered("sys/devices/system/node", "node").len() > 1;
        let node = sysfs.filter(|_| has_nodes).and_then(|root| Nic::read(root, &link.name)?.node);
        let placement = Placement { node, huge_pages: !tuning.small_pages };
        let interface = Interface::attach_placed(link.index, &link.name, kind, placement, grace)?;

        let mut this = Self { rules: None, interface, notes: Vec::new() };
        this.describe_memory(placement, root.number("proc/sys/vm/nr_hugepages").is_some_and(|pages: u64| pages > 0));
        if let Some(budget) = tuning.busy_poll {
            this.busy_poll(budget, &link.name, sysfs);
        }
        match rules::remove_leftovers(namespace, link) {
            Ok(0) => {}
            Ok(count) => this.notes.push(format!("removed the rules that a killed agent left: {count}")),
            Err(error) => this.notes.push(format!("cannot remove the rules that a killed agent left: {error}")),
        }
        if let Some(queue) = tuning.hardware_queue {
            let rules = Rules::start(namespace, link, queue, log);
            let has_queue = queue < this.interface.queues();
            match rules.and_then(|rules| has_queue.then_some(rules).ok_or(rules::Error::NoQueue(queue))) {
                Ok(rules) => {
                    this.rules = Some(rules);
                    this.notes.push(format!("steering connections to queue {queue}"));
                }
                Err(error) => this.notes.push(format!("no hardware steering: {error}")),
            }
        }
        Ok(this)
    }

    /// Says nothing on a host that offers no choice.
    fn describe_memory(&mut self, asked: Placement, has_huge_pages: bool) {
        let (huge, queues) = (self.interface.huge_queues(), self.interface.queues());
        if huge == queues {
            self.notes.push("frames are in huge pages".into());
        } else if asked.huge_pages && has_huge_pages {
            let small = queues - huge;
            self.notes.push(format!("too few free huge pages of at most 2 MiB, for {small} of {queues} queues"));
        }
        self.notes.extend(asked.node.map(|node| match self.interface.node() {
            Some(_) => format!("frames are on NUMA node {node}"),
            None => format!("the agent may not place frames on NUMA node {node}"),
        }));
    }

    fn busy_poll(&mut self, budget: u16, name: &str, sysfs: Option<&Root>) {
        if let Err(error) = self.interface.prefer_busy_polling(budget) {
            return self.notes.push(format!("no busy polling: {error}"));
        }
        self.notes.push(format!("busy polling, with a budget of {budget}"));
        // These outlive a killed agent and delay the host's own packets, so they are the operator's to set.
        let is_unset = |file| sysfs.and_then(|root| root.number(format!("sys/class/net/{name}/{file}"))) == Some(0u64);
        if ["napi_defer_hard_irqs", "gro_flush_timeout"].into_iter().any(is_unset) {
            self.notes.push(format!(
                "interrupts still compete with busy polling; in /sys/class/net/{name}, write 2 to napi_defer_hard_irqs \
                 and 200000 to gro_flush_timeout"
            ));
        }
    }
}
