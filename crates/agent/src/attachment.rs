//! Attaches one interface, and gets from its NIC what the settings ask for. It blocks, so it runs on a helper.

use std::time::Duration;

use sidelane_flow::settings::Tuning;
use sidelane_flow::{Mode, ModeReason, Reason};
use sidelane_linux::netdev::Device;
use sidelane_linux::routing::{Link, LinkKind};
use sidelane_linux::topology::{Nic, Root};
use sidelane_xdp::{Error, Interface, Placement, Setup};

use crate::modes::{Driver, Wish, choose, fall_back};
use crate::process::Log;
use crate::rules::{self, Rules};

/// What every interface is attached with.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub tuning: Tuning,
    pub namespace: u64,
    pub log: Log,
}

/// What one attempt to attach an interface goes by.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    pub wish: Wish,
    /// Whether it has lost frames under native XDP.
    pub is_lossy: bool,
    /// How long others may take to close their sockets on a queue.
    pub grace: Duration,
}

pub(crate) struct Attachment {
    /// They are dropped first, while the attachment still keeps other agents away from them.
    pub rules: Option<Rules>,
    pub interface: Interface,
    /// Lines for the log: what was had of the NIC, and why the rest was not.
    pub notes: Vec<String>,
}

impl Attachment {
    pub fn new(link: &Link, attempt: Attempt, Terms { tuning, namespace, log }: Terms) -> Result<Self, Error> {
        let root = Root::default();
        // `/sys` shows the namespace that mounted it, where the name may be another device's.
        let sysfs = (root.number(format!("sys/class/net/{}/ifindex", link.name)) == Some(link.index)).then_some(&root);
        let has_nodes = root.numbered("sys/devices/system/node", "node").len() > 1;
        let node = sysfs.filter(|_| has_nodes).and_then(|root| Nic::read(root, &link.name)?.node);
        let placement = Placement { node, huge_pages: !tuning.small_pages };
        let device = Device::read(link);
        let mut this = Self::in_best_mode(link, &device, attempt, placement)?;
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
            let has_queue = queue < device.queues;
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

    fn in_best_mode(link: &Link, device: &Device, attempt: Attempt, placement: Placement) -> Result<Self, Error> {
        let Attempt { wish, is_lossy, grace } = attempt;
        let rounds_frames = Driver::of(device).is_none_or(|driver| driver.rounds_frames);
        let (unfinished_checksums, mut notes) = (link.kind == LinkKind::Veth, Vec::new());
        let tells_times = device.xdp.is_some_and(|xdp| xdp.timestamps);
        let mut choice = if is_lossy { (Mode::Tc, Some(ModeReason::LostFrames)) } else { choose(wish, link, device) };
        loop {
            let (mode, why) = choice;
            match Interface::attach(
                link.index,
                Setup { mode, why, rounds_frames, unfinished_checksums, tells_times, placement, grace },
            ) {
                Ok(interface) => {
                    notes.extend(
                        interface.why_untimed().map(|why| format!("hardware timestamps come as in tc mode: {why}")),
                    );
                    return Ok(Self { rules: None, interface, notes });
                }
                // Every mode needs the queues.
                Err(error) if error.reason() == Reason::OtherXdpProgram => return Err(error),
                Err(error) => {
                    notes.push(format!("no {mode} mode: {error}"));
                    choice = fall_back(wish, mode).ok_or(error)?;
                }
            }
        }
    }

    /// Says nothing on a host that offers no choice.
    fn describe_memory(&mut self, asked: Placement, has_huge_pages: bool) {
        let (huge, queues) = (self.interface.huge_queues(), self.interface.queues());
        let placed = self.interface.setup().placement;
        if huge == queues {
            self.notes.push("frames are in huge pages".into());
        } else if placed.huge_pages && has_huge_pages {
            let small = queues - huge;
            self.notes.push(format!("too few free huge pages of at most 2 MiB, for {small} of {queues} queues"));
        }
        self.notes.extend(asked.node.map(|node| match placed.node {
            Some(_) => format!("frames are on NUMA node {node}"),
            None => format!("the agent may not place frames on NUMA node {node}"),
        }));
    }

    fn busy_poll(&mut self, budget: u16, name: &str, sysfs: Option<&Root>) {
        match self.interface.prefer_busy_polling(budget) {
            Err(error) => return self.notes.push(format!("no busy polling: {error}")),
            Ok(true) => self.notes.push(format!("busy polling, with a budget of {budget}")),
            Ok(false) => {
                self.notes.push(format!("busy polling, with a budget of {budget}, once its driver names a NAPI"))
            }
        }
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
