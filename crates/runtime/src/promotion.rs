//! Who promotes a flow that has earned a lane, and when.
//!
//! As a rule the flow is [queued](crate::switch::queue) for the background thread, and the call goes on. The caller
//! promotes it itself if only it can pick the moment, if that thread cannot do it, or if there is no such thread yet
//! and perhaps no use for one. In that last case it opens no lane, which can take tens of milliseconds.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use sidelane_flow::{Profile, Protocol, Reason};

use crate::os::clock::{self, now};
use crate::runtime::{self, Runtime};
use crate::setup::{self, settings};
use crate::state::socket::Socket;
use crate::switch::grants::Sponsor;
use crate::switch::moves;
use crate::{background, thread};

/// If a queued socket earns its lane this many times more while the queue has stalled, its caller promotes it.
const OVERDUE: u32 = 16;
const NAP: Duration = Duration::from_micros(50);

/// Notes that a connection may just have been established, or that a socket may now get its groups' datagrams. Those are
/// promoted at once, and so is a connection under `latency`.
pub fn established(socket: &Arc<Socket>) {
    if socket.has_joined() || (socket.protocol() == Protocol::Tcp && settings().profile == Profile::Latency) {
        try_promotion(socket, None);
    }
}

/// Promotes a connection or a UDP socket's groups now, whatever the profile and however lately it was refused.
pub fn promote(socket: &Arc<Socket>) -> Result<(), Reason> {
    if socket.protocol() == Protocol::Tcp || socket.has_joined() {
        promote_here(socket, None, true, true)
    } else {
        Err(Reason::NotConnected)
    }
}

#[cold]
fn promote_here(
    socket: &Arc<Socket>,
    peer: Option<SocketAddr>,
    opens_lanes: bool,
    is_patient: bool,
) -> Result<(), Reason> {
    let runtime = runtime::current();
    let sponsor = Sponsor { shard: thread::current().shard(), is_caller: true, opens_lanes };
    let (outcome, needs_tending) =
        runtime.promote(socket, peer, sponsor, is_patient && settings().profile == Profile::Latency);
    if needs_tending {
        start_thread(runtime)?;
    }
    if outcome == Err(None) && socket.enter_queue(peer) {
        socket.record.lock().note_wait();
        enqueue(runtime, socket, peer, sponsor.shard);
    }
    outcome.map_err(|reason| reason.unwrap_or(Reason::Queued))
}

fn start_thread(runtime: &Runtime) -> Result<(), Reason> {
    if background::start(runtime) {
        return Ok(());
    }
    setup::explain(&Reason::NoThread.into());
    runtime.forbid(Reason::NoThread);
    moves::leave(&mut runtime.link.lock());
    Err(Reason::NoThread)
}

/// Has the flow with `peer` promoted soon, unless it was lately refused.
pub(crate) fn try_promotion(socket: &Arc<Socket>, peer: Option<SocketAddr>) {
    let is_left = peer.is_none() && socket.has_joined() && {
        let record = socket.record.lock();
        record.pending.is_callers || record.deferred
    };
    if !is_left || runtime::current().queue.is_callers_turn() {
        attempt(socket, peer);
    }
}

fn attempt(socket: &Arc<Socket>, peer: Option<SocketAddr>) {
    let (runtime, shard) = (runtime::current(), thread::current().shard());
    // A group may be silent for hours, so no later call can be counted on. The background thread cannot call an agent.
    let is_for_groups = peer.is_none() && socket.protocol() == Protocol::Udp;
    if is_for_groups && socket.record.lock().may_try() {
        runtime.link.mutex.try_lock().map(|mut link| link.admit());
    }
    // While a process is being started, a queued flow would only be refused.
    let may_queue = is_for_groups || (runtime.lanes.are_at_hand.load(Relaxed) && !runtime.gate.is_held());
    let mut record = socket.record.lock();
    if !record.may_try() {
        return;
    }
    // Hundreds of threads may each want a pipe, and none is to queue for the agent behind the others.
    let is_local = !is_for_groups && record.is_local(peer);
    if is_local && runtime.link.mutex.try_lock().is_none() {
        record.is_owed_a_try = true;
        return;
    }
    // After a loss the moment is just after a receive, and for a one-shot just before it is armed.
    // A pipe comes with descriptors.
    let is_timed = record.deferred || record.has_seen_loss || is_local;
    let (start, is_paid) = (now(), is_for_groups || record.pending.is_callers || record.pending.queued.contains(&peer));
    let admits =
        if is_paid || (peer.is_some() && !is_local) { Some(true) } else { thread::current().admits(settings(), start) };
    if admits == Some(false) {
        return record.refuse(Reason::Crowded);
    }
    // An attempt that only found its interface being attached has been paid for.
    let is_paid = is_paid || record.listing.reason() == Reason::Attaching;
    if admits.is_none() || !(is_paid || settings().profile == Profile::Latency || runtime.lanes.afford_promotion(start))
    {
        record.is_owed_a_try = true;
        return record.note_wait();
    }
    let pending = &mut record.pending;
    let is_callers = std::mem::take(&mut pending.is_callers) || is_timed;
    if !is_callers && may_queue {
        pending.last_earned = start;
        if socket.note_queued(pending, peer) {
            record.note_wait();
            drop(record);
            return enqueue(runtime, socket, peer, shard);
        }
        pending.reminders = if runtime.queue.is_stalled(start) { pending.reminders + 1 } else { 0 };
        if pending.reminders < OVERDUE {
            return;
        }
    }
    pending.reminders = 0;
    drop(record);
    // The thread that is in the way may be the only one that can do it, between two of its calls.
    let opens_lanes = is_callers || may_queue || settings().profile == Profile::Latency;
    // A member's interface is waited for in the queue.
    let outcome = promote_here(socket, peer, opens_lanes, !is_for_groups);
    is_for_groups.then(|| runtime.queue.rest_callers(start));
    match outcome {
        Err(Reason::InUse) => socket.record.lock().pending.is_callers = true,
        Err(Reason::Attaching) if is_for_groups => {
            socket.record.lock().forgive();
            if socket.enter_queue(None) {
                enqueue(runtime, socket, None, shard);
            }
        }
        _ => {}
    }
}

/// Gives the background thread a flow that its socket has noted as queued.
fn enqueue(runtime: &Runtime, socket: &Arc<Socket>, peer: Option<SocketAddr>, shard: u32) {
    runtime.delivery.provide();
    if runtime.queue.push(socket, peer, shard, now()) {
        runtime.wake();
    }
    if !runtime.background.is_running.load(SeqCst) && start_thread(runtime).is_err() {
        socket.leave_queue(peer, || socket.refuse(Reason::NoThread));
    }
}

/// As [`try_promotion`], on this thread.
pub(crate) fn try_promotion_here(socket: &Arc<Socket>, peer: Option<SocketAddr>) {
    socket.record.lock().pending.is_callers = true;
    attempt(socket, peer);
}

/// Makes the promotion that was left to a caller, if any. The caller has no visit.
pub(crate) fn promote_if_left(socket: &Arc<Socket>) {
    let record = socket.record.lock();
    let (is_left, peer) = (record.pending.is_callers, record.ripe);
    drop(record);
    if is_left && (peer.is_some() == (socket.protocol() == Protocol::Udp) || socket.has_joined()) {
        try_promotion(socket, peer);
    }
}

/// Returns once every flow that has earned a lane is in one, or has been refused.
pub(crate) fn finish_promotions(socket: &Arc<Socket>) {
    while socket.is_queued() {
        let next = socket.record.lock().pending.queued.iter().next().copied();
        match next {
            Some(peer) => socket.leave_queue(peer, || _ = promote_here(socket, peer, true, true)),
            None => clock::sleep(NAP),
        }
    }
    promote_if_left(socket);
}
