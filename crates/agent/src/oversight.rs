//! Keeps the flows that the host's policy would touch out of lanes, and remembers why.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use sidelane_flow::{Flow, Reason};
use sidelane_policy::{Direction, Subject};

use crate::error::Refused;
use crate::flows::{Cast, Tracked, Way};
use crate::host::Host;
use crate::process::Log;

/// How often the parts of the policy that announce no change are looked at.
const PERIOD: Duration = Duration::from_millis(100);

/// After looking, the agent rests this many times as long.
const REST: u32 = 9;

/// The most objections that are remembered. Beyond that all are forgotten, and busy flows soon meet theirs again.
const MOST: usize = 16_384;

pub(crate) struct Oversight {
    ignores_policy: bool,
    objections: HashMap<Flow, String>,
    logged: HashSet<String>,
    log: Log,
    due: Instant,
    rested: Instant,
}

impl Oversight {
    pub fn new(ignores_policy: bool, log: Log) -> Self {
        let now = Instant::now();
        Self { ignores_policy, objections: HashMap::new(), logged: HashSet::new(), log, due: now, rested: now }
    }

    /// Judges a flow as a whole, even if the lane is to carry only one way of it for now.
    pub fn check(&mut self, host: &mut Host, flow: &Flow, way: &Way, tracked: Option<Tracked>) -> Result<(), Refused> {
        let Way { query, cast, path, cgroup, .. } = *way;
        let subject = Subject {
            flow: *flow,
            directions: match cast {
                Cast::Unicast => &[Direction::In, Direction::Out],
                Cast::Published { .. } => &[Direction::Out],
            },
            owner: query.user,
            mark: query.mark,
            traffic_class: query.traffic_class,
            is_symmetric: (cast, query.mark) == (Cast::Unicast, 0)
                || host.routing.leaves_by(flow.remote().ip(), path.interface),
            connection: tracked.map(|tracked| tracked.entry.connection),
        };
        self.heed(flow, host.policy.judge(&subject, path.interface, cgroup))
    }

    /// Judges what a source sends to a group, for a socket in this cgroup. If the source or its port is zero, for any, an
    /// objection is not worth telling: each flow may yet pass.
    pub fn check_feed(
        &mut self,
        host: &mut Host,
        flow: &Flow,
        interface: u32,
        cgroup: Option<u64>,
    ) -> Result<(), Refused> {
        let source = flow.remote();
        let is_symmetric = !source.ip().is_unspecified() && host.routing.leaves_by(source.ip(), interface);
        let (directions, connection) = (&[Direction::In], None);
        let subject =
            Subject { flow: *flow, directions, owner: 0, mark: 0, traffic_class: 0, is_symmetric, connection };
        match host.policy.judge(&subject, interface, cgroup) {
            Err(_) if source.port() == 0 => Err(Reason::Policy.into()),
            verdict => self.heed(flow, verdict),
        }
    }

    fn heed(&mut self, flow: &Flow, verdict: Result<(), String>) -> Result<(), Refused> {
        let Err(objection) = verdict else {
            self.objections.remove(flow);
            return Ok(());
        };
        if self.objections.len().max(self.logged.len()) >= MOST {
            self.objections.clear();
            self.logged.retain(|logged| *logged == objection);
        }
        if self.logged.insert(objection.clone()) {
            let outcome = if self.ignores_policy { "skips the policy" } else { "stays in the kernel" };
            self.log.say(format_args!("{flow} {outcome}: {objection}"));
        }
        if self.ignores_policy {
            return Ok(());
        }
        self.objections.insert(*flow, objection.clone());
        Err(Refused::new(Reason::Policy, objection))
    }

    pub fn objections(&self) -> Vec<(Flow, String)> {
        self.objections.clone().into_iter().collect()
    }

    /// When to [poll](Oversight::poll) next.
    pub fn due(&self) -> Instant {
        self.due.max(self.rested)
    }

    /// Has the next poll come as soon as the agent has rested.
    pub fn hasten(&mut self) {
        self.due = Instant::now();
    }

    /// Looks for changes that are not announced, if that is due. With no flow promoted, only a new one needs it.
    pub fn poll(&mut self, host: &mut Host, flows: usize) {
        let start = Instant::now();
        if start >= if flows == 0 { self.due } else { self.due() } {
            let is_over = host.policy.poll(flows);
            self.due = if is_over { start + PERIOD } else { start };
            self.rested = Instant::now() + REST * start.elapsed();
        }
    }
}
