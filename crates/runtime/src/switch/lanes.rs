//! Opening, choosing and closing lanes.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use sidelane_control::{LaneId, Refusal, Reply, Request};
use sidelane_flow::{Protocol, Reason};

use super::link::Link;
use super::{Sponsor, queue};
use crate::lane::{Driver, Engine, Lane, LaneSet};
use crate::os::bell;
use crate::os::clock::now;
use crate::os::private::PrivateFd;

/// A lane that the agent knows.
#[derive(Clone, Copy)]
pub(super) struct Granted {
    id: LaneId,
    seat: u32,
    lane: &'static Lane,
}

fn lanes_of<'a>(granted: impl IntoIterator<Item = &'a Granted>) -> LaneSet {
    granted.into_iter().fold(LaneSet::EMPTY, |lanes, granted| lanes | LaneSet::of(granted.lane))
}

impl Link {
    /// The lanes that the agent knows, on this interface or on any.
    pub(super) fn lanes(&self, interface: Option<u32>) -> LaneSet {
        lanes_of(self.granted.iter().filter(|granted| interface.is_none_or(|index| index == granted.id.interface)))
    }

    pub(super) fn seat_of(&self, lane: &Lane) -> Option<u32> {
        self.granted.iter().find(|granted| granted.lane.index() == lane.index()).map(|granted| granted.seat)
    }

    fn admit_seats(&self) {
        queue::admit(self.granted.iter().map(|granted| granted.seat));
    }

    /// Makes a request that offers the sponsor's lanes, and opens one if the agent says which is missing. Returns the
    /// reply, and the lanes that were offered.
    pub(super) fn call_with_lanes(
        &mut self,
        Sponsor { seat, opens_lanes }: Sponsor,
        request: impl Fn(Vec<LaneId>) -> Request,
        fd: BorrowedFd<'_>,
    ) -> Result<(Reply, Offer), Refusal> {
        let mut offer = Offer(self.granted.iter().filter(|granted| granted.seat == seat).copied().collect());
        // The route may change between two requests, but not for ever.
        for _ in 0..3 {
            let answer = self.call(&request(offer.0.iter().map(|granted| granted.id).collect()), &[fd]);
            // A flow may have been steered for a moment before it was refused.
            match answer.inspect_err(|_| self.return_strays(offer.lanes()))?.0 {
                Reply::NeedLane { .. } if !opens_lanes => return Err(Reason::Attaching.into()),
                Reply::NeedLane { interface } => {
                    let shared = self.granted.iter().find(|granted| granted.id.interface == interface).copied();
                    offer.0.push(self.open_lane(interface, seat).or_else(|refusal| shared.ok_or(refusal))?);
                }
                reply => return Ok((reply, offer)),
            }
        }
        Err(Reason::PathChanged.into())
    }

    fn open_lane(&mut self, interface: u32, seat: u32) -> Result<Granted, Refusal> {
        let (Reply::Lane(grant), fds) = self.call(&Request::OpenLane { interface }, &[])? else {
            return Err(Reason::Fault.into());
        };
        let id = LaneId { interface, number: grant.lane };
        let opened = sidelane_ring::open(&grant, fds, PrivateFd::new)
            .map_err(|error| Refusal { reason: error.reason(), detail: error.to_string() })
            .and_then(|rings| Engine::new(id, seat, &grant, rings, now()).map_err(|_| Reason::NoDescriptors.into()))
            .and_then(|engine| Lane::open(engine).ok_or(Reason::TooManyLanes.into()));
        if opened.is_err() {
            let _ = self.call(&Request::CloseLane(id), &[]);
        }
        let granted = Granted { id, seat, lane: opened? };
        self.granted.push(granted);
        self.admit_seats();
        Ok(granted)
    }

    /// Closes those of `lanes` that have no sockets, and no probes to send.
    pub(crate) fn close_empty(&mut self, lanes: LaneSet) {
        self.return_strays(lanes);
        let is_probing = !self.probes.is_empty();
        let is_done = |engine: Driver| engine.slots.is_empty() && !(engine.orphaned && is_probing);
        for lane in lanes.iter().filter(|lane| lane.lock().is_some_and(is_done)) {
            self.close(lane);
        }
    }

    /// Lets go of a lost agent's rings once the probes are out, so that the next agent can bind their queues.
    pub(crate) fn release_orphans(&mut self) {
        if !self.probes.is_empty() {
            return;
        }
        for lane in self.orphans.iter() {
            if let Some(rings) = lane.vacate() {
                self.vacated.push(rings);
                bell::ring_all();
            }
            if lane.lock().is_none_or(|engine| engine.slots.is_empty()) {
                self.close(lane);
            }
        }
        self.vacated.retain(|rings| Arc::strong_count(rings) > 1);
    }

    /// Whether [`Link::release_orphans`] has rings to let go of, or probes to wait for.
    pub(super) fn has_old_rings(&self) -> bool {
        let has_rings = |lane: &'static Lane| lane.lock().is_some_and(|engine| !engine.is_vacant());
        !self.probes.is_empty() || !self.vacated.is_empty() || self.orphans.iter().any(has_rings)
    }

    fn close(&mut self, lane: &Lane) {
        self.orphans = self.orphans.without(lane);
        self.granted.retain(|granted| granted.lane.index() != lane.index());
        self.admit_seats();
        if let Some(engine) = lane.close().filter(|engine| !engine.orphaned) {
            let _ = self.call(&Request::CloseLane(engine.id), &[]);
        }
    }

    /// Gives the kernel the packets that these lanes have caught for flows that are not in them.
    pub(super) fn return_strays(&mut self, lanes: LaneSet) {
        let mut strays = Vec::new();
        for mut engine in lanes.iter().filter_map(Lane::lock).filter(|engine| !engine.orphaned) {
            engine.drain(now());
            strays.extend(engine.take_strays().into_iter().map(|(_, packet)| packet));
        }
        if !strays.is_empty() {
            let _ = self.call(&Request::Reinject(strays), &[]);
        }
    }

    /// Follows the loss of the agent, without which no connection can go back to the kernel.
    pub(super) fn orphan_lanes(&mut self) {
        let lanes = lanes_of(&std::mem::take(&mut self.granted));
        self.admit_seats();
        for mut engine in lanes.iter().filter_map(Lane::lock) {
            engine.orphaned = true;
            self.orphans |= LaneSet::of(engine.lane());
            engine.drain(now());
            for key in engine.slots.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                match engine.slots[key].socket.protocol() {
                    Protocol::Tcp => self.wreck(&mut engine, key),
                    Protocol::Udp => {
                        let flows: Vec<_> = engine.slots[key].kind.udp().flows().collect();
                        super::udp::dismiss(&mut engine, key, &flows, Reason::AgentGone);
                    }
                }
            }
        }
    }
}

/// The lanes that a request offered.
pub(super) struct Offer(Vec<Granted>);

impl Offer {
    pub(super) fn lanes(&self) -> LaneSet {
        lanes_of(&self.0)
    }

    /// The one that the agent chose.
    pub(super) fn on(&self, interface: u32) -> Result<Driver, Reason> {
        let chosen = self.0.iter().rfind(|granted| granted.id.interface == interface);
        chosen.and_then(|granted| granted.lane.lock()).ok_or(Reason::Fault)
    }
}
