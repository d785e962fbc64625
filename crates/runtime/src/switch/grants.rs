//! Opening, choosing and closing lanes.

use std::sync::Arc;

use sidelane_control::{LaneId, Placed, Refusal, Request};
use sidelane_flow::Reason;

use super::link::{Granted, Link, lanes_of};
use crate::lane::{Driver, Engine, Lane};
use crate::os::bell;
use crate::os::clock::now;
use crate::state::lane_set::LaneSet;

/// On whose behalf a flow is promoted.
#[derive(Clone, Copy)]
pub(crate) struct Sponsor {
    pub(crate) shard: u32,
    /// If not, a flow that needs a new lane is refused with [`Reason::Attaching`].
    pub(crate) opens_lanes: bool,
}

/// The lanes that a request offered.
pub(super) struct Offer(Vec<Granted>);

impl Offer {
    pub(super) fn lanes(&self) -> LaneSet {
        lanes_of(&self.0)
    }

    /// The one that the agent chose.
    pub(super) fn on(&self, link: &Link, interface: u32) -> Result<Driver, Reason> {
        let chosen = self.0.iter().rfind(|granted| granted.id.interface == interface);
        chosen.and_then(|granted| link.lanes.all[granted.lane].lock()).ok_or(Reason::Fault)
    }
}

/// Makes a `request` that offers the sponsor's lanes, and opens one if the agent says which is missing.
pub(super) fn offer<T>(
    link: &mut Link,
    Sponsor { shard, opens_lanes }: Sponsor,
    mut request: impl FnMut(&mut Link, Vec<LaneId>) -> Result<Placed<T>, Refusal>,
) -> Result<(T, Offer), Refusal> {
    let mut offer = Offer(link.granted.iter().filter(|granted| granted.shard == shard).copied().collect());
    // The route may change between two requests, but not for ever.
    for _ in 0..3 {
        let answer = request(link, offer.0.iter().map(|granted| granted.id).collect());
        // A flow may have been steered for a moment before it was refused.
        match answer.inspect_err(|_| return_strays(link, offer.lanes()))? {
            Placed::Done(answer) => return Ok((answer, offer)),
            Placed::NeedsLane(_) if !opens_lanes => return Err(Reason::Attaching.into()),
            Placed::NeedsLane(interface) => {
                let shared = link.granted.iter().find(|granted| granted.id.interface == interface).copied();
                offer.0.push(open(link, interface, shard).or_else(|refusal| shared.ok_or(refusal))?);
            }
        }
    }
    Err(Reason::PathChanged.into())
}

fn open(link: &mut Link, interface: u32, shard: u32) -> Result<Granted, Refusal> {
    let (id, grant, rings) = link.ask(|agent| agent.open_lane(interface)).ok_or(Reason::AgentGone)??;
    let lanes = link.lanes;
    let opened = Engine::new(id, shard, &grant, rings, (lanes.requests, lanes.crowd), now())
        .map_err(|_| Reason::NoDescriptors)
        .and_then(|engine| lanes.open(engine).ok_or(Reason::TooManyLanes));
    if opened.is_err() {
        let _ = link.call(&Request::CloseLane(id), &[]);
    }
    let granted = Granted { id, shard, lane: opened? };
    link.change_grants(|all| all.push(granted));
    Ok(granted)
}

/// Closes those of `lanes` that have no sockets, and no probes to send.
pub(crate) fn close_empty(link: &mut Link, lanes: LaneSet) {
    return_strays(link, lanes);
    let is_probing = !link.probes.is_empty();
    let is_done = |engine: Driver| engine.slots.is_empty() && !(engine.orphaned && is_probing);
    for lane in link.lanes.among(lanes).filter(|lane| lane.lock().is_some_and(is_done)) {
        close(link, lane);
    }
}

/// Lets go of a lost agent's rings once the probes are out, so that the next agent can bind their queues.
pub(crate) fn release_orphans(link: &mut Link) {
    if !link.probes.is_empty() {
        return;
    }
    for lane in link.lanes.among(link.orphans) {
        if let Some(rings) = lane.vacate() {
            link.vacated.push(rings);
            bell::ring_all();
        }
        if lane.lock().is_none_or(|engine| engine.slots.is_empty()) {
            close(link, lane);
        }
    }
    link.vacated.retain(|rings| Arc::strong_count(rings) > 1);
}

fn close(link: &mut Link, lane: &Lane) {
    link.orphans = link.orphans.without(lane.index);
    link.change_grants(|all| all.retain(|granted| granted.lane != lane.index));
    if let Some(engine) = link.lanes.close(lane).filter(|engine| !engine.orphaned) {
        let _ = link.call(&Request::CloseLane(engine.id), &[]);
    }
    // The background thread may now end, and nobody would answer.
    if link.lanes.open_set().is_empty() {
        link.close_inbox();
    }
}

/// Gives the kernel the packets that these lanes have caught for flows that are not in them.
pub(super) fn return_strays(link: &mut Link, lanes: LaneSet) {
    let mut strays = Vec::new();
    for mut engine in link.lanes.drivers(lanes).filter(|engine| !engine.orphaned) {
        engine.drain(now());
        strays.extend(engine.take_strays().into_iter().map(|(_, packet)| packet));
    }
    if !strays.is_empty() {
        let _ = link.call(&Request::Reinject(strays), &[]);
    }
}
