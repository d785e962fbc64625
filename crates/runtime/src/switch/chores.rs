//! Work for the holder of the link: what the lanes, the agent and forked children ask for, and expiry.

use std::sync::Arc;
use std::time::Duration;

use sidelane_control::{Client, Notice};
use sidelane_flow::{Flow, Profile, Protocol, Reason, Time};
use sidelane_lane::ready;

use super::link::Link;
use super::moves::{hand_back, hand_back_all, leave, let_go};
use super::{grants, moves, pausing, udp};
use crate::lane::{Kind, Lane, Slot, SlotKey};
use crate::loan::Need;
use crate::os::clock::now;
use crate::setup::settings;
use crate::state::lane_set::LaneSet;
use crate::state::set::Member;
use crate::state::socket::Socket;
use crate::{policy, stats};

/// A UDP peer among several is let go after this long without a datagram.
const PEER_IDLE: Duration = Duration::from_secs(30);

/// How many sockets a sweep looks at before it lets the application have the lane.
const SWEEP_STEP: usize = 32;

/// The most silent connections of a lane that one sweep asks the kernel about.
const ASKED_PER_SWEEP: usize = 256;

/// Does what a lane could not do under its own lock.
#[cold]
pub(crate) fn serve_lanes(link: &mut Link) {
    let put_off = std::mem::replace(&mut link.put_off, LaneSet::EMPTY);
    let lanes = if link.lanes.requests.take() { link.lanes.open_set() } else { put_off };
    for lane in link.lanes.among(lanes) {
        // Waiting for it would keep the link from every other flow.
        if lane.is_held_up(now()) {
            link.put_off |= lane.set();
            continue;
        }
        for (socket, reason) in lane.lock().map(|mut engine| engine.take_evicted()).unwrap_or_default() {
            let_go(link, &socket, reason);
        }
        grants::return_strays(link, lane.set());
    }
}

/// Hands back the sockets that forked children have come to use.
pub(crate) fn serve_children(link: &mut Link) {
    while let Some((places, forked_at, need)) = link.inbox.as_ref().and_then(|inbox| inbox.peek()) {
        let socket_at =
            |(lane, key)| Some(link.lanes.all.get(lane).and_then(Lane::lock)?.slots.get(key)?.socket.clone());
        // One that was promoted since has only taken the place of the one that is meant.
        let is_meant = |socket: &Arc<Socket>| socket.record.lock().alone_in < forked_at;
        let sockets = Vec::from_iter(places.into_iter().filter_map(socket_at).filter(is_meant));
        match need {
            Need::Use => sockets.iter().for_each(|socket| moves::displace(link, socket)),
            Need::Exec => moves::share(link, &sockets),
        }
        link.inbox.as_ref().inspect(|inbox| inbox.done());
    }
}

/// Hands back the connections whose agent has gone, once there is a standby to thaw them.
pub(crate) fn rescue(link: &mut Link) {
    if link.has_stranded() && link.can_thaw() {
        moves::let_go_all(link, link.orphans, Reason::AgentGone);
    }
}

pub(crate) fn read_notices(link: &mut Link) {
    while let Some(notice) = link.ask(Client::notice).flatten() {
        match notice {
            Notice::HandBack { flows, reason } => flows.into_iter().for_each(|flow| hand_back_flow(link, flow, reason)),
            Notice::Unfit { lane, latch, refusal } => {
                let engine = link.lanes.drivers(link.lanes_on(Some(lane.interface))).find(|engine| engine.id == lane);
                if let Some(socket) =
                    engine.and_then(|engine| Some(engine.slots[engine.slots.member(latch)?].socket.clone()))
                {
                    stats::note_detail(refusal.reason, &refusal.detail);
                    let_go(link, &socket, refusal.reason);
                }
            }
            Notice::Alone { ticket } => link.end_watch(ticket),
            Notice::Detach { interface } => {
                grants::cancel_order(link);
                let lanes = link.lanes_on(Some(interface));
                hand_back_all(link, lanes, Reason::PathChanged);
                grants::close_empty(link, lanes);
            }
            Notice::Stopping => leave(link),
        }
    }
}

fn hand_back_flow(link: &mut Link, flow: Flow, reason: Reason) {
    let mut engines = link.lanes.drivers(link.lanes_on(None) | link.lanes.with_pipes());
    let Some((engine, key)) = engines.find_map(|engine| engine.find(&flow).map(|key| (engine, key))) else {
        return;
    };
    match flow.protocol() {
        Protocol::Udp => udp::unsteer(link, engine, key, vec![flow], reason),
        Protocol::Tcp => {
            let socket = engine.slots[key].socket.clone();
            drop(engine);
            hand_back(link, &socket, reason);
        }
    }
}

/// Looks after a lane's pipes. Returns when that is next needed, if before the next sweep.
pub(crate) fn review_pipes(link: &mut Link, lane: &'static Lane, now: Time) -> Time {
    let Some(mut engine) = lane.lock() else { return Time::NEVER };
    let (due, keys) = (engine.review_pipes(now), engine.slots.select(|slot| matches!(slot.kind, Kind::Udp(_))));
    let lonely = Vec::from_iter(keys.into_iter().map(|key| (key, engine.lonely_flows(key, now))));
    drop(engine);
    for (key, flows) in lonely.into_iter().filter(|(_, flows)| !flows.is_empty()) {
        lane.lock().into_iter().for_each(|engine| udp::unsteer(link, engine, key, flows.clone(), Reason::PlainPeer));
    }
    due
}

/// Lets go of what has been idle. Returns whether a socket has had something to read since before `neglected`.
pub(crate) fn sweep(link: &mut Link, lane: &'static Lane, number: usize, now: Time, neglected: Time) -> bool {
    let mut sweep = Sweep::default();
    let end = lane.lock().map_or(0, |engine| engine.slots.capacity());
    sweep.turn = (number, end.div_ceil(ASKED_PER_SWEEP));
    for first in (0..end).step_by(SWEEP_STEP) {
        let Some(engine) = lane.lock() else { break };
        for (key, slot) in (first..first + SWEEP_STEP).filter_map(|key| Some((key, engine.slots.get(key)?))) {
            sweep.judge(key, slot, now, neglected);
        }
    }
    for (key, flows) in sweep.expired.into_iter().filter(|(_, flows)| !flows.is_empty()) {
        if let Some(engine) = lane.lock().filter(|engine| !engine.orphaned) {
            udp::unsteer(link, engine, key, flows, Reason::Quiet);
        }
    }
    for (socket, reason) in sweep.leaving {
        let_go(link, &socket, reason);
    }
    sweep.is_neglected
}

#[derive(Default)]
struct Sweep {
    /// The number of this sweep, and how many it takes to ask the kernel about every silent connection.
    turn: (usize, usize),
    leaving: Vec<(Arc<Socket>, Reason)>,
    expired: Vec<(SlotKey, Vec<Flow>)>,
    is_neglected: bool,
}

impl Sweep {
    fn judge(&mut self, key: SlotKey, slot: &Slot, now: Time, neglected: Time) {
        let is_old = slot.last_used < neglected;
        self.is_neglected |= is_old && slot.socket.readiness() & ready::IN != 0;
        let is_member = matches!(&slot.kind, Kind::Udp(udp) if udp.is_member());
        let is_timing = matches!(&slot.kind, Kind::Tcp(tcp) if tcp.connection.is_timing(now));
        match &slot.kind {
            Kind::Udp(udp) if udp.paused_since.is_some_and(|since| now.since(since) > pausing::LONGEST_PAUSE) => {
                self.leaving.push((slot.socket.clone(), Reason::Forked));
            }
            // Its queue could not be put ahead of what the kernel has.
            Kind::Udp(udp) if !udp.queue.is_empty() => {}
            Kind::Udp(udp) if !udp.is_steered() => {
                self.leaving.push((slot.socket.clone(), udp.parting.unwrap_or(Reason::Quiet)));
            }
            _ if !is_member
                && settings().profile == Profile::Auto
                && now.since(slot.last_used) > policy::IDLE
                && !is_timing =>
            {
                self.leaving.push((slot.socket.clone(), Reason::Quiet));
            }
            Kind::Udp(udp) if udp.peers.len() > usize::from(!is_member) => {
                let old = udp.last_uses().filter(|(_, last_used)| now.since(*last_used) > PEER_IDLE);
                self.expired.push((key, old.map(|(flow, _)| flow).collect()));
            }
            // A connection that only receives has no timer to tell it that nothing gets through.
            Kind::Tcp(tcp)
                if is_old
                    && (key + self.turn.0).is_multiple_of(self.turn.1)
                    && tcp.is_missing_packets(&slot.socket) =>
            {
                self.leaving.push((slot.socket.clone(), Reason::Asymmetric));
            }
            _ => {}
        }
    }
}
