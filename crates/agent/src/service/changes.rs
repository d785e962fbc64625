//! Follows the host, recalls the flows that a change affects, and keeps the kernel's entries for the rest alive.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use sidelane_control::Notice;
use sidelane_flow::{Flow, Reason};

use super::Service;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Kind, Promoted};
use crate::host::Host;
use crate::oversight::Oversight;

/// How often fill rings are looked at.
const TICK: Duration = Duration::from_millis(100);

/// How often neighbours and conntrack entries are looked at.
const SWEEP: Duration = Duration::from_secs(1);

/// After checking every flow the agent rests this many times as long, so that a storm of changes leaves it time.
const REST: u32 = 4;

impl Service {
    /// Does what is due. Returns when to call again.
    pub fn tend(&mut self, now: Instant) -> Option<Instant> {
        for id in std::mem::take(&mut self.unfinished) {
            self.serve(id, false);
        }
        if self.chores.paths_in_doubt && self.chores.paths <= now {
            self.check_paths();
        }
        if self.has_flows() {
            self.oversight.poll(&mut self.host, self.flows.len() + self.roll.len());
        }
        self.note_policy_change();
        if self.chores.policy_in_doubt && self.chores.policy <= now {
            self.check_policy();
        }
        let ticks = self.interfaces.any_attached() || self.has_flows();
        if ticks && self.chores.tick <= now {
            self.chores.tick = now + TICK;
            self.tick(now);
        }
        if self.chores.census_is_owed && self.chores.census <= now {
            self.take_census();
        }
        let due = [
            self.chores.census_is_owed.then_some(self.chores.census),
            (!self.unfinished.is_empty()).then_some(now),
            self.chores.paths_in_doubt.then_some(self.chores.paths),
            self.chores.policy_in_doubt.then_some(self.chores.policy),
            self.has_flows().then(|| self.oversight.due()),
            ticks.then_some(self.chores.tick),
        ];
        due.into_iter().flatten().min()
    }

    fn tick(&mut self, now: Instant) {
        let starved = self.interfaces.tend();
        self.evict(&starved);
        self.detach_retired(now);
        self.chores.census_is_owed |= self.roll.len() > 0;
        if self.chores.sweep <= now {
            self.chores.sweep = now + SWEEP;
            self.sweep(now);
            self.shed_snapshots();
            if let Some(groups) = self.driver.get() {
                self.roll.make_room(groups);
                groups.free_posts();
            }
        }
    }

    pub fn follow_routing(&mut self) {
        let changes = self.host.routing.changes();
        self.chores.paths_in_doubt |= changes.paths;
        if changes.links || changes.traffic_control {
            self.host.policy.forget_devices();
        }
        if changes.links {
            self.review_links();
        }
    }

    pub fn follow_firewall(&mut self) {
        self.host.policy.follow_nftables();
        self.oversight.hasten();
    }

    pub fn follow_ipsec(&mut self) {
        self.chores.paths_in_doubt |= self.host.ipsec.changed();
    }

    pub(super) fn note_policy_change(&mut self) {
        if self.host.policy.take_change() {
            self.host.conntrack.forget_settings();
            self.chores.policy_in_doubt = true;
        }
    }

    fn check_policy(&mut self) {
        let start = Instant::now();
        if self.interfaces.any_attached() {
            self.interfaces.use_wakeups(self.host.policy.leaves_ingress_alone());
        }
        self.recall(|host, oversight, flow, promoted| {
            // A reserved port is past the policy, as its user has asked.
            let is_judged = !promoted.recalled && !matches!(promoted.kind, Kind::Routed);
            (is_judged && oversight.check(host, flow, &promoted.way, promoted.tracked).is_err())
                .then_some(Reason::Policy)
        });
        self.review_groups();
        (self.chores.policy_in_doubt, self.chores.policy) = (false, Instant::now() + REST * start.elapsed());
    }

    fn check_paths(&mut self) {
        let start = Instant::now();
        self.recall(|host, _, flow, Promoted { way, kind, .. }| {
            let is_piped = matches!(kind, Kind::Piped { .. });
            match if is_piped { host.local_way(&way.query) } else { host.way(&way.query, way.cast) } {
                Ok((route, path)) if route.flow == *flow && path == way.path => {
                    way.neighbour = route.neighbour;
                    None
                }
                Err(Refused(refusal)) if matches!(refusal.reason, Reason::Ipsec | Reason::LoopbackDown) => {
                    Some(refusal.reason)
                }
                _ => Some(Reason::PathChanged),
            }
        });
        self.review_sources();
        (self.chores.paths_in_doubt, self.chores.paths) = (false, Instant::now() + REST * start.elapsed());
    }

    /// Does for the promoted flows what their packets would have done in the kernel.
    fn sweep(&mut self, now: Instant) {
        let mut neighbours = HashSet::new();
        self.recall(|host, _, flow, promoted| {
            if !matches!(promoted.kind, Kind::Piped { .. }) && neighbours.insert(promoted.way.neighbour) {
                host.routing.use_neighbour(promoted.way.neighbour);
            }
            // It may be a whole sweep before the next look.
            let tracked = promoted.tracked.as_mut().filter(|tracked| tracked.due <= now + SWEEP)?;
            tracked.renewed(now);
            (!host.conntrack.refresh(flow, &tracked.entry)).then_some(Reason::FirewallChanged)
        });
    }

    /// Has the flows for which `verdict` gives a reason handed back. A flow's client is told once.
    pub(super) fn recall(
        &mut self,
        mut verdict: impl FnMut(&mut Host, &mut Oversight, &Flow, &mut Promoted) -> Option<Reason>,
    ) {
        let mut recalled: HashMap<(ClientId, Reason), Vec<Flow>> = HashMap::new();
        for (flow, promoted) in self.flows.iter_mut() {
            if let Some(reason) = verdict(&mut self.host, &mut self.oversight, flow, promoted)
                && !std::mem::replace(&mut promoted.recalled, true)
            {
                recalled.entry((promoted.client, reason)).or_default().push(*flow);
            }
        }
        for ((id, reason), flows) in recalled {
            self.clients[id].notify(&Notice::HandBack { flows, reason });
        }
    }

    pub(super) fn review_links(&mut self) {
        let unfit = self.interfaces.review(|index| self.host.routing.link(index).cloned());
        self.evict(&unfit);
    }

    /// Tells the clients of these interfaces to leave them.
    fn evict(&mut self, interfaces: &[u32]) {
        for &interface in interfaces {
            let tenants = self.clients.values_mut();
            tenants
                .filter(|client| client.lanes.iter().any(|lane| lane.interface == interface))
                .for_each(|client| client.notify(&Notice::Detach { interface }));
            for (_, promoted) in self.flows.iter_mut() {
                promoted.recalled |= promoted.way.path.interface == interface;
            }
        }
    }

    /// A connection that is still frozen stays so, and can be thawed later.
    fn detach_retired(&mut self, now: Instant) {
        let in_use = |index| self.clients.values().flat_map(|client| &client.lanes).any(|lane| lane.interface == index);
        let detached = self.interfaces.detach_retired(now, in_use);
        for &index in &detached {
            self.standby.entrust(index, Vec::new());
            self.flows.displace(index);
            self.release_lanes(|lane| lane.interface == index);
            self.clients.values_mut().for_each(|client| client.lanes.retain(|lane| lane.interface != index));
        }
        if !detached.is_empty() {
            self.attach_named();
            self.welcome_the_waiting();
        }
    }
}
