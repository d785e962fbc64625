//! Opening, choosing and closing lanes, and asking for pipes.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use sidelane_control::{Client, LaneId, Placed, Refusal, Reply, Request};
use sidelane_flow::{Mode, Reason};
use sidelane_linux::routing::LOOPBACK;
use sidelane_ring::pipe::Pipe;
use sidelane_ring::{Grant, Rings};

use super::delivery::Order;
use super::link::{Granted, Link, lanes_of};
use crate::lane::{Driver, Engine, Lane, PipeBell, Side};
use crate::os::clock::now;
use crate::os::private::PrivateFd;
use crate::os::{bell, sys};
use crate::setup;
use crate::state::lane_set::LaneSet;
use crate::state::socket::Socket;

/// A spin looks at each of a lane's pipes. Each also takes a descriptor, so a low limit on those allows fewer.
const MOST_PIPES: u64 = 256;
const SHARE_OF_FILES: u64 = 16;

/// On whose behalf a flow is promoted.
#[derive(Clone, Copy)]
pub(crate) struct Sponsor {
    pub(crate) shard: u32,
    /// Whether it is a thread of the program's. The background thread receives no descriptors.
    pub(crate) is_caller: bool,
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
    Sponsor { shard, opens_lanes, .. }: Sponsor,
    mut request: impl FnMut(&mut Link, Vec<LaneId>) -> Result<Placed<T>, Refusal>,
) -> Result<(T, Offer), Refusal> {
    let mut offer = Offer(link.granted.iter().filter(|granted| granted.shard == shard).copied().collect());
    // The route may change between two requests, but not for ever.
    for _ in 0..3 {
        let answer = request(link, offer.0.iter().map(|granted| granted.id).collect());
        // A flow may have been steered for a moment before it was refused.
        match answer.inspect_err(|_| return_strays(link, offer.lanes()))? {
            Placed::Done(answer) => return Ok((answer, offer)),
            Placed::NeedsLane(interface) if !opens_lanes => {
                link.wanted = Some(interface);
                return Err(Reason::Attaching.into());
            }
            Placed::NeedsLane(interface) => {
                let shared = link.granted.iter().find(|granted| granted.id.interface == interface).copied();
                offer.0.push(open(link, interface, shard).or_else(|refusal| shared.ok_or(refusal))?);
            }
        }
    }
    Err(Reason::PathChanged.into())
}

fn open(link: &mut Link, interface: u32, shard: u32) -> Result<Granted, Refusal> {
    let side = Side::new().map_err(|_| Reason::NoDescriptors)?;
    let (id, grant, rings) = link.ask(|agent| agent.open_lane(interface)).ok_or(Reason::AgentGone)??;
    install(link, id, shard, &grant, (rings, side))
}

/// Opens the lane that the background thread has ordered, once its descriptors are in hand.
pub(crate) fn unpack(link: &mut Link) {
    let Some(Order { id, grant, shard, fds }) = link.delivery.take() else { return };
    // A caller may have opened one meanwhile, and the agent and the client must not have two to choose from.
    if link.granted.iter().any(|granted| (granted.id.interface, granted.shard) == (id.interface, shard)) {
        return drop(link.call(&Request::CloseLane(id), &[]));
    }
    let open = || {
        let Some((fds, side)) = fds else {
            return link.call(&Request::CloseLane(id), &[]).and(Err(Reason::NoDescriptors.into()));
        };
        let rings = link.ask(|agent| agent.map_lane(id, &grant, Ok(fds))).ok_or(Reason::AgentGone)??;
        install(link, id, shard, &grant, (rings, side))
    };
    if let Err(refusal) = open() {
        setup::explain(&refusal);
        // The flows that wait for it must learn of this, or they would order another.
        link.lanes.are_at_hand.store(false, Relaxed);
    }
}

/// Gives up the lane that the background thread has ordered, if any.
pub(crate) fn cancel_order(link: &mut Link) {
    link.delivery.cancel().inspect(|id| _ = link.call(&Request::CloseLane(*id), &[]));
}

fn install(
    link: &mut Link,
    id: LaneId,
    shard: u32,
    grant: &Grant,
    parts: (Rings<PrivateFd>, Side),
) -> Result<Granted, Refusal> {
    let lanes = link.lanes;
    let Some(lane) = lanes.open(Engine::new(id, shard, grant, parts, lanes.requests, now())) else {
        return link.call(&Request::CloseLane(id), &[]).and(Err(Reason::TooManyLanes.into()));
    };
    let granted = Granted { id, shard, lane };
    link.granted.push(granted);
    lanes.are_at_hand.store(true, Relaxed);
    Ok(granted)
}

/// Makes a `request` for a pipe, and has the socket `enter` that. It gets the answer's other descriptors too.
pub(super) fn with_pipe(
    link: &mut Link,
    socket: &Socket,
    sponsor: Sponsor,
    request: &Request,
    enter: impl FnOnce(&mut Link, Reply, (Pipe, PipeBell), Vec<OwnedFd>) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    if !sponsor.is_caller {
        return Err(Reason::InUse.into());
    }
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    if u64::from(link.lanes.pipe_count()) >= MOST_PIPES.min(files / SHARE_OF_FILES) {
        return Err(Reason::TooManyPipes.into());
    }
    let fd = sys::borrow(socket.fd());
    let answer = match link.ask(|agent| agent.call(request, &[fd])).ok_or(Reason::AgentGone)?.map_err(Refusal::from) {
        // With these the agent may have made the pipe.
        Err(refusal) if !matches!(refusal.reason, Reason::NoDescriptors | Reason::AgentGone) => return Err(refusal),
        answer => answer,
    };
    let outcome = answer.and_then(|(reply, mut fds)| {
        let rest = fds.split_off(fds.len().min(2));
        let [file, bell] = fds.try_into().map_err(|_| Reason::Fault)?;
        let (pipe, bell) = (Pipe::map(file.as_fd()).map_err(|error| error.reason())?, PipeBell::new(bell));
        drop(file);
        pipe.populate();
        link.ask(Client::keep_standby).ok_or(Reason::AgentGone)??;
        enter(link, reply, (pipe, bell), rest)
    });
    outcome.inspect_err(|_| _ = link.call(&Request::Unpipe, &[fd]))
}

/// The lane for the pipes of a shard's threads. It needs no interface, and the agent does not know of it.
pub(super) fn lane_for_pipes(link: &Link, shard: u32) -> Result<Driver, Reason> {
    let lanes = link.lanes;
    if let Some(engine) = lanes.drivers(lanes.with_pipes()).find(|engine| engine.shard == shard) {
        return Ok(engine);
    }
    let (grant, rings) = Rings::for_pipes().map_err(|error| error.reason())?;
    let (id, side) = (LaneId { interface: LOOPBACK, number: 0 }, || Side::new().map_err(|_| Reason::NoDescriptors));
    let mut engine = Engine::new(id, shard, &grant, (rings, side()?), lanes.requests, now());
    engine.pipes.bells = Some(side()?);
    lanes.open(engine).and_then(|lane| lanes.all[lane].lock()).ok_or(Reason::TooManyLanes)
}

/// Closes those of `lanes` that have no sockets.
pub(crate) fn close_empty(link: &mut Link, lanes: LaneSet) {
    return_strays(link, lanes);
    for lane in link.lanes.among(lanes).filter(|lane| lane.lock().is_some_and(|engine| engine.slots.is_empty())) {
        close(link, lane);
    }
}

/// Lets go of a lost agent's rings, so that the next agent can bind their queues.
pub(crate) fn release_orphans(link: &mut Link) {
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
    link.granted.retain(|granted| granted.lane != lane.index);
    link.review_lanes_at_hand();
    if let Some(engine) = link.lanes.close(lane).filter(|engine| !engine.orphaned && engine.mode != Mode::Pipe) {
        let _ = link.call(&Request::CloseLane(engine.id), &[]);
    }
    link.shed_lost();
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
